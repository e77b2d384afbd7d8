"""The operators, by family. Each is written once and runs on NumPy and on JAX."""
