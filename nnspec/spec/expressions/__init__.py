"""The claim language: a subset of Python expressions, parsed into a typed tree and never executed."""
