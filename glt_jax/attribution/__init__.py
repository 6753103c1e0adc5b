"""The source and rate of a leak, from a plume model in a hidden Markov filter."""
