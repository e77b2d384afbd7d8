"""The spec's Pydantic models."""
