"""A network with its weights: prediction, metrics and serialization."""
