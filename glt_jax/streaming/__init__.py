"""Turns rows into records, with restartable state and no network I/O."""
