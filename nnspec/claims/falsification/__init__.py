"""Searches for counterexamples, and shrinks and reports them."""
