"""Prices a recipe before it runs. docs/internals/planner.md describes the method."""
