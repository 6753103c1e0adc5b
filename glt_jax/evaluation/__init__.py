"""Computes scores from arrays. It never runs a model."""
