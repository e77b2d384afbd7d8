"""Parses a peer's job from its command line, and preprocesses the rows as nnspec does."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl


def read_job():
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    frame = pl.read_parquet(job.data_path)
    classes, job.y = np.unique(frame.drop_in_place(job.target).to_numpy(), return_inverse=True)
    job.output_size = 1 if len(classes) == 2 else len(classes)
    numeric = frame.select(pl.selectors.numeric()).cast(pl.Float32).to_numpy(order="c", writable=True)
    sample = numeric[:: max(1, len(numeric) // 2500)]
    scale = np.sqrt(sample.var(axis=0).mean()) if job.is_image else sample.std(axis=0)
    numeric -= sample.mean(axis=0)
    numeric /= scale
    categorical = frame.select(pl.selectors.string())
    job.x = np.hstack([numeric, categorical.to_dummies().to_numpy()]) if categorical.width else numeric
    return job
