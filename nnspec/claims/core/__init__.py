"""Domains, properties and their evaluation at points."""
