"""Runs a training job with Keras. Requires KERAS_BACKEND=jax."""

import keras

from tests.benchmarks.peers.job import read_job

if __name__ == "__main__":
    job = read_job()
    losses = keras.losses
    for seed in range(job.seed_count):
        keras.utils.set_random_seed(seed)
        hidden = [keras.layers.Dense(units, "relu") for units in job.hidden_widths]
        model = keras.Sequential([keras.Input(job.x.shape[1:]), *hidden, keras.layers.Dense(job.output_size)])
        loss = losses.SparseCategoricalCrossentropy if job.output_size > 1 else losses.BinaryCrossentropy
        model.compile(keras.optimizers.Adam(1e-3), loss(from_logits=True), steps_per_execution=32)
        history = model.fit(job.x, job.y, batch_size=job.batch_size, epochs=job.epoch_count, verbose=0)
        model.save(f"{job.model_path}.keras")
    print(history.history["loss"][-1])
