"""Loading, validating and writing specs. Imports run one way: `schema` < `expressions` < this package."""
