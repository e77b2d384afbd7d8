"""The training loop, with its input pipeline, checkpoints, data parallelism and tuning."""
