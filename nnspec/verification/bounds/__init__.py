"""Bounds on a network over boxes of inputs."""
