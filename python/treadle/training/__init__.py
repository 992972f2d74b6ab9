"""A training run: its launch, the step loop, and a file for each task."""
