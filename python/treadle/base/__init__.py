"""What every other package may use: errors, files, the hub, progress and signals."""
