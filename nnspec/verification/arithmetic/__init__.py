"""Satisfiability of small formulas in linear real arithmetic."""
