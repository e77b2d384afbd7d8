"""α,β-CROWN on one box, over a network that is reduced to its unstable neurons."""
