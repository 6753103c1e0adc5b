"""Parses files and data frames into a `Series`."""
