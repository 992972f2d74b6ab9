"""The run folder: its lock, its checkpoints, its history of settings and its exports."""
