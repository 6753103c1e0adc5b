"""Whole jobs and their output directories."""
