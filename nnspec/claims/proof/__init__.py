"""Proofs of claims: their translation into queries for `nnspec.verification`, and sign analysis."""
