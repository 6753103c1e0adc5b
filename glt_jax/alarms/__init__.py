"""The alarm state machine and class voting."""
