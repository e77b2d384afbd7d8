"""Checks the claims of a given model: `core` < `falsification`, `proof` < `kinds`."""
