"""Figures of a model, each a self-contained SVG or a table."""
