"""Typed tables, class labels and table writers, which the rest of `nnspec.data` builds on."""
