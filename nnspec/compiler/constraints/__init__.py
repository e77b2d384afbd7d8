"""Enforced claims by construction: from their expressions to constraint layers and weight signs."""
