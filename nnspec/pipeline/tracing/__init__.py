"""The steps of a training, as a student would work them by hand."""
