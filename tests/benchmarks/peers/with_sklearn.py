"""Runs a training job with scikit-learn."""

import pickle
import warnings
from pathlib import Path

from sklearn.neural_network import MLPClassifier

from tests.benchmarks.peers.job import read_job

if __name__ == "__main__":
    job = read_job()
    warnings.simplefilter("ignore")
    for seed in range(job.seed_count):
        model = MLPClassifier(
            job.hidden_widths,
            alpha=0,
            batch_size=job.batch_size,
            max_iter=job.epoch_count,
            n_iter_no_change=job.epoch_count,
            random_state=seed,
        ).fit(job.x, job.y)
        Path(job.model_path).write_bytes(pickle.dumps(model))
    print(model.loss_)
