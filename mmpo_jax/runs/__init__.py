"""The run folder: its record, metrics, checkpoints and trajectories."""
