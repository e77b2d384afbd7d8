"""A trace as tables, for the terminal and the page. Their size is bounded for a network of any size."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from nnspec.claims.core.results import pluralize
from nnspec.errors import escape_controls
from nnspec.ir.arrays import Array, Params
from nnspec.pipeline.tracing.steps import Trace, TraceStep
from nnspec.report.core.figure import format_cell, truncate_label
from nnspec.report.teaching.labels import list_parameter_elements, list_unit_labels
from nnspec.report.text_table import format_table

MAX_ROWS, MAX_UNITS, MAX_INPUTS, MAX_LISTED_PARAMETERS = 6, 8, 12, 100
MAX_PERCEPTRON_PARAMETERS = 6
"""Up to this many, all steps of the perceptron rule share one table."""

type Rows = list[list[str]]
"""A table whose first row is its header."""


def describe_trace(trace: Trace) -> str:
    config, network = trace.config, trace.network
    method = "the perceptron rule" if config.rule == "perceptron" else config.optimizer
    losses = ", ".join(dict.fromkeys(loss for _, loss in network.architecture.losses))
    title = f"{network.spec.name}: {method}" + ("" if config.rule == "perceptron" else f" on {losses}")
    blocks = ["\n".join(map(escape_controls, (title, *trace.notes)))]
    if _fits_perceptron_table(trace):
        blocks.append(_format_numeric_table(_tabulate_perceptron_steps(trace)))
    else:
        for step in trace.steps:
            blocks += [describe_step(trace, step), *map(_format_numeric_table, tabulate_step(trace, step))]
    if trace.is_complete:
        blocks.append(f"Training ends with the weights of step {len(trace.steps):,}.")
    return "\n\n".join(blocks)


def describe_step(trace: Trace, step: TraceStep) -> str:
    details = [f"loss {format_value(step.loss)}"]
    if step.learning_rate is not None:
        details.append(f"learning rate {format_value(step.learning_rate)}")
    if step.mistakes is not None:
        details.append(f"{len(step.mistakes):,} of {pluralize(len(step.rows), 'row')} misclassified")
    elif len(step.rows) > 1 or trace.row_weight != 1:
        details.append(f"each row counts {format_value(trace.row_weight)}")
    if len(step.rows) > MAX_ROWS:
        details.append(f"{MAX_ROWS} of {len(step.rows):,} rows shown")
    return f"step {step.step:,} (epoch {step.epoch:,}): {', '.join(details)}"


def tabulate_step(trace: Trace, step: TraceStep) -> list[Rows]:
    """Return the forward and backward pass, with a column for each row of the batch, and then the update."""
    passes = [["", *(f"row {row}" for row in step.rows[:MAX_ROWS])]]
    for label, values in _list_pass_values(trace, step):
        cells = list(map(format_value, values[:MAX_ROWS]))
        passes.append([label, *(cells or ["..."] * (len(passes[0]) - 1))])
    lists_parameters = trace.network.parameter_count <= MAX_LISTED_PARAMETERS
    return [passes, _tabulate_update(trace, step) if lists_parameters else _tabulate_norms(trace, step)]


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value + 0.0:.6g}"
    return truncate_label(format_cell(value))


def _list_pass_values(trace: Trace, step: TraceStep) -> Iterator[tuple[str, Any]]:
    """Yield each quantity's label and its value in each row, in the order in which they are computed."""

    def list_units(role: str, layer: str, values: Array) -> Iterator[tuple[str, Any]]:
        labels = list_unit_labels(trace.network, layer)
        return _limit_entries(role, dict(zip(labels, values.T, strict=True)), MAX_UNITS)

    yield from _limit_entries("input", _split_vectors(step.inputs), MAX_INPUTS)
    graph = trace.network.architecture.graph
    for layer, activations in step.activations.items():
        if layer in step.pre_activations:
            yield from list_units("sum", layer, step.pre_activations[layer])
            if activations.shape == step.pre_activations[layer].shape:
                yield from list_units("activation", layer, activations)
        elif any(node.name == layer for node in graph.nodes):
            yield from list_units(f"after {type(graph[layer].op).__name__}", layer, activations)
        else:
            yield from list_units("activation", f"activations.{layer}", activations)
    yield from _limit_entries("target", _split_vectors(step.targets), MAX_UNITS)
    if step.mistakes is not None:
        yield "mistake", ["yes" if row in step.mistakes else "no" for row in step.rows[:MAX_ROWS]]
    yield "loss", step.row_losses
    for layer, error_signals in reversed(step.error_signals.items()):
        yield from list_units("error signal", layer, error_signals)


def _limit_entries(role: str, entries: Mapping[str, Any], max_count: int) -> Iterator[tuple[str, Any]]:
    for label, values in list(entries.items())[:max_count]:
        yield f"{role} {label}", values
    if len(entries) > max_count:
        yield f"{role}: {len(entries) - max_count:,} more", []


def _split_vectors(columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Return `columns` with a column for each element of a vector."""
    split: dict[str, Any] = {}
    for name, values in columns.items():
        if isinstance(values[0], list):
            elements = zip(*values, strict=True)
            split |= {f"{name}[{index}]": column for index, column in enumerate(elements)}
        else:
            split[name] = values
    return split


def _get_update_columns(trace: Trace, step: TraceStep) -> dict[str, Params]:
    return {
        "before": trace.get_parameters_before(step),
        "gradient": step.gradients,
        "update": step.updates,
        "after": step.parameters,
    }


def _tabulate_update(trace: Trace, step: TraceStep) -> Rows:
    columns = _get_update_columns(trace, step)
    rows = [["", *columns]]
    for name, index, label in list_parameter_elements(trace.network, step.parameters):
        cells = (format_value(arrays[name][index]) if name in arrays else "-" for arrays in columns.values())
        rows.append([label, *cells])
    return rows


def _tabulate_norms(trace: Trace, step: TraceStep) -> Rows:
    columns = _get_update_columns(trace, step)
    rows = [["Euclidean norm of", *columns]]
    for name in step.gradients:
        rows.append([name, *(format_value(np.linalg.norm(arrays[name])) for arrays in columns.values())])
    return rows


def _fits_perceptron_table(trace: Trace) -> bool:
    is_small = trace.network.parameter_count <= MAX_PERCEPTRON_PARAMETERS and not trace.network.spec.hidden
    return trace.config.rule == "perceptron" and trace.config.batch_size == 1 and is_small


def _tabulate_perceptron_steps(trace: Trace) -> Rows:
    """Return a line for each step: its row, whether that was a mistake, and the weights after it."""
    parameters = list_parameter_elements(trace.network, trace.network.parameters)
    rows = []
    for step in trace.steps:
        entries = [("step", step.step), ("epoch", step.epoch), ("row", step.rows[0])]
        for label, values in _list_pass_values(trace, step):
            if label.startswith(("input", "sum", "target", "mistake")):
                entries.append((label.removeprefix("input "), values[0]))
        entries += ((label, step.parameters[name][index]) for name, index, label in parameters)
        rows.append([format_value(value) for _, value in entries])
    initial_cells = [format_value(trace.initial_parameters[name][index]) for name, index, _ in parameters]
    initial_row = ["start", *[""] * (len(entries) - len(parameters) - 1), *initial_cells]
    return [[label for label, _ in entries], initial_row, *rows]


def _format_numeric_table(rows: Rows) -> str:
    return format_table(rows, right_aligned=range(1, len(rows[0])))
