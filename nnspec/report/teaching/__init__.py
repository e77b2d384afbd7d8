"""Views of how a small network learns: trace tables, and the interactive explorer."""
