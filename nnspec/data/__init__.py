"""Read tables, split them, fit their preprocessing and encode them as arrays."""
