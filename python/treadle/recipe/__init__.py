"""A run's settings: their schema, their files, and what each task needs."""
