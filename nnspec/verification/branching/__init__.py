"""Branch and bound, on input dimensions and on neurons."""
