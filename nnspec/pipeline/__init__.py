"""From a spec to a checked model."""
