"""Batched CEEMDAN with a fixed number of sifts."""
