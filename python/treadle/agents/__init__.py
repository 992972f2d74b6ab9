"""Clients of the sampler that talk: an OpenAI-compatible endpoint, and episodes for training."""
