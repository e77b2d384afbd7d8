"""ReLU networks as sparse matrices, for zonotope bounds and linear programs."""
