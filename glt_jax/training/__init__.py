"""Data preparation, the pmapped training step, the epoch loop, checkpoints and calibration."""
