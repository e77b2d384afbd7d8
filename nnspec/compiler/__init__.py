"""From a spec to a graph: the encoder, layers, initialisation, output heads and losses."""
