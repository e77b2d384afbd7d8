"""One checker for each kind of claim, which combines falsification and proof into a verdict."""
