"""Constraints on a network's inputs and outputs, and their evaluation on bounds."""
