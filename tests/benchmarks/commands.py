"""The time of each command, as a process with a warm cache, and of each Python call, on two tables."""

import logging
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import nnspec
from nnspec.spec.writing import write_spec
from tests.benchmarks.harness import (
    NNSPEC,
    compile_bytecode,
    get_data_directory,
    measure_min_seconds,
    print_table,
    run_process,
)
from tests.interop.helpers import write_graph, write_property

# The table, its target column, and the layer widths of an ONNX network of similar size.
CASES = [
    ("as-published/penguins.csv", "species", (4, 8, 3)),
    ("splits/mnist-train.parquet", "digit", (784, 256, 10)),
]


def write_verification_instance(directory, input_size, hidden_size, output_size):
    """Write an ONNX network, and the property that its first output is below 1 near the origin."""
    rng = np.random.default_rng(0)
    shapes = {"A": (input_size, hidden_size), "B": (hidden_size, output_size)}
    weights = {name: rng.normal(size=shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    body = "h = MatMul(x, A)  r = Relu(h)  y = MatMul(r, B)"
    onnx_path = write_graph(directory / "network.onnx", body, f"float[N, {input_size}] x", **weights)
    box = [(-0.001, 0.001)] * input_size
    property_path = directory / "property.vnnlib"
    return onnx_path, write_property(property_path, input_size, output_size, "(>= Y_0 1)", box=box)


def measure_commands(table_path, target, directory, onnx_path, property_path):
    spec_path, model_path = directory / "spec.yaml", directory / "model.safetensors"
    examples_directory = directory / "examples"

    def measure_command(*command):
        def run_command_once():
            shutil.rmtree(examples_directory, ignore_errors=True)
            return run_process(command, NNSPEC_CACHE=directory).seconds

        return min(run_command_once() for _ in range(3))

    durations = {
        "`init`": measure_command(*NNSPEC, "init", table_path, "--target", target, "-o", spec_path, "--force")
    }
    claims = {"better than chance": {"measured": "auc > 0.5", "split": "train"}}
    write_spec(nnspec.load_spec(spec_path, {"training.epochs": 2, "claims": claims}), spec_path)
    commands = {
        "`validate`": ["validate", spec_path],
        "`schema`": ["schema"],
        "`examples`": ["examples", examples_directory],
        "`train`": ["train", spec_path, "-o", model_path],
        "`tune`": ["tune", spec_path, "--folds", 2],
        "`show`": ["show", model_path],
        "`check` a model": ["check", model_path],
        "`check` a spec": ["check", spec_path],
        "`evaluate`": ["evaluate", model_path, table_path],
        "`predict`": ["predict", model_path, table_path, "-o", directory / "predicted.csv"],
        "`report`": ["report", model_path, "-o", directory / "report.html"],
        "`export`": ["export", model_path, "-o", directory / "exported.onnx"],
        "`import`": ["import", onnx_path, "-o", directory / "imported.safetensors"],
        "`verify`": ["verify", onnx_path, property_path],
    }
    durations |= {name: measure_command(*NNSPEC, *arguments) for name, arguments in commands.items()}
    pytest_seconds = measure_command(sys.executable, "-m", "pytest", spec_path, "--rootdir", directory)
    return durations | {"pytest on that spec": pytest_seconds}


def measure_calls(table_path, target, directory, onnx_path):
    spec, model_path = nnspec.load_spec(directory / "spec.yaml"), directory / "model.safetensors"
    model, network = nnspec.load_model(model_path), nnspec.compile(spec)
    frame = (pd.read_csv if table_path.suffix == ".csv" else pd.read_parquet)(table_path)
    x, y = frame.drop(columns=target), frame[target]
    single_row, numeric_targets = x[:1], pd.factorize(y)[0]
    inputs, targets = network.encode(table_path)
    params = network.init(jax.random.key(0))
    classifier, regressor = nnspec.NnspecClassifier(epochs=2), nnspec.NnspecRegressor(epochs=2)
    calls = {
        "`validate`": lambda: nnspec.load_spec(directory / "spec.yaml"),
        "`train`": lambda: nnspec.train(spec),
        "`tune`": lambda: nnspec.tune(spec, folds=2),
        "`check` a model": lambda: nnspec.check(model_path),
        "`check` a spec": lambda: nnspec.check(spec),
        "`evaluate`": lambda: model.evaluate(table_path),
        "`predict`": lambda: model.predict(table_path),
        "`export`": lambda: nnspec.export_onnx(model, directory / "exported.onnx"),
        "`import`": lambda: nnspec.import_onnx(onnx_path),
        "`train_runs`, two": lambda: nnspec.train_runs(spec, 2),
        "`save`": lambda: model.save(directory / "copy.safetensors"),
        "`load_model`": lambda: nnspec.load_model(model_path),
        "a model in a notebook": model._repr_html_,
        "`compile`": lambda: nnspec.compile(spec),
        "`Network.encode`": lambda: network.encode(table_path),
        "`Network.init`": lambda: jax.block_until_ready(network.init(jax.random.key(0))),
        "`Network.apply`, without `jit`": lambda: jax.block_until_ready(network.apply(params, inputs)),
        "`Network.loss`, without `jit`": lambda: float(network.loss(params, inputs, targets)),
        "`NnspecClassifier.fit`": lambda: classifier.fit(x, y),
        "`NnspecClassifier.predict`": lambda: classifier.predict(x),
        "`NnspecClassifier.predict`, one row": lambda: classifier.predict(single_row),
        "`NnspecRegressor.fit`": lambda: regressor.fit(x, numeric_targets),
    }
    return {name: measure_min_seconds(call, 3) for name, call in calls.items()}


def main():
    compile_bytecode()
    logging.getLogger("nnspec").setLevel(logging.ERROR)
    columns = []
    for relative_path, target, widths in CASES:
        with tempfile.TemporaryDirectory() as directory_name:
            table_path, directory = get_data_directory() / relative_path, Path(directory_name)
            onnx_path, property_path = write_verification_instance(directory, *widths)
            commands = measure_commands(table_path, target, directory, onnx_path, property_path)
            calls = measure_calls(table_path, target, directory, onnx_path)
        columns += [{name: f"{seconds:.2f}" for name, seconds in commands.items()}]
        columns += [{name: f"{seconds:.3f}" for name, seconds in calls.items()}]
    rows = [(name, *(column.get(name, "") for column in columns)) for name in commands | calls]
    print_table(("Seconds", "Penguins, command", "Python", "MNIST, command", "Python"), rows)


if __name__ == "__main__":
    main()
