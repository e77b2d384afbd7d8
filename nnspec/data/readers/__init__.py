"""Readers of files, frames and rows: `sources` yields untyped batches, and `tables` types them by a spec."""
