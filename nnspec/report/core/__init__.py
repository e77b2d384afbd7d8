"""What figures and views are built from: the figure type, templates and input sweeps."""
