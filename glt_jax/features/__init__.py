"""Scaling, screening and the network's inputs."""
