"""Serialised prediction functions."""
