"""The data of the explorer: a small network's graph, sliders, plot, truth table and training steps."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from nnspec.claims.core.domain import format_date, to_json_number
from nnspec.claims.core.space import Points
from nnspec.data.preprocessing_state import CategoricalStats, get_binary_levels
from nnspec.ir.ops.linear import Dense
from nnspec.model.model import Model
from nnspec.pipeline.tracing.steps import Trace
from nnspec.report.core.figure import CLASS_COLORS, format_cell, format_number, truncate_label
from nnspec.report.core.sweeper import InputDimension, ModelSweeper
from nnspec.report.figures.output_plots import REFERENCE_NOTE, pad_dimensions
from nnspec.report.figures.tables import enumerate_truth_points
from nnspec.report.teaching.graph_json import export_graph
from nnspec.report.teaching.labels import list_unit_labels
from nnspec.report.teaching.sliders import WeightSliders
from nnspec.report.teaching.trace_tables import describe_step, tabulate_step
from nnspec.spec.auxiliary_columns import get_exposure_columns

MAX_PARAMETERS, MAX_STEPS, MAX_TRACED_ROWS = 40, 32, 10_000


class Explorer(NamedTuple):
    data: dict[str, Any]
    """The JSON that `templates/explorer.js` reads."""
    trace: Trace | None


def trace_small_model(model: Model) -> Trace | None:
    """Return the first steps of a `model` that was just trained from its spec, if it is small enough."""
    if model.record is None or model.record.streamed or model.spec.has_text:
        return None
    if model.network.parameter_count > MAX_PARAMETERS or model.record.row_counts["train"] > MAX_TRACED_ROWS:
        return None
    from nnspec.pipeline.tracing.trace import trace_model  # It imports optax.

    trace = trace_model(model, MAX_STEPS)
    return trace if trace.steps[0].gradients else None


def build_explorer(model: Model, trace: Trace | None) -> Explorer | None:
    """Return `None` if `model` is too large, or has a layer that the page cannot run."""
    network = model.network
    if network.parameter_count > MAX_PARAMETERS or (nodes := export_graph(model.inference.graph)) is None:
        return None
    dense_layers = {node.name for node in network.architecture.graph.find_nodes(Dense)}
    if any(name.rpartition(".")[0] not in dense_layers for name in network.parameters):
        return None
    sweeper, sliders = ModelSweeper(model, next(iter(model.spec.outputs))), WeightSliders(model)
    plot, truth_table = _export_plot(sweeper), _export_truth_table(sweeper)
    if plot is None and truth_table is None:
        return None
    visited_params = [trace.initial_parameters, *(step.parameters for step in trace.steps)] if trace else []
    data = {
        "nodes": nodes,
        **sliders.to_json(visited_params),
        "outputs": [_export_output(model, name) for name in model.spec.outputs],
        "plot": plot,
        "truthTable": truth_table,
        "steps": _export_steps(trace, sliders) if trace else [],
    }
    return Explorer(data, trace)


def _export_output(model: Model, name: str) -> dict[str, Any]:
    head, stats = model.inference.heads[name], model.fitted.outputs[name]
    exposure = get_exposure_columns(model.spec).get(name)
    suffix = f" per {exposure.name}" if exposure else ""
    return {
        "name": name,
        "labels": [label + suffix for label in list_unit_labels(model.network, f"outputs.{name}")],
        "classes": list(map(str, stats.classes)) if isinstance(stats, CategoricalStats) else None,
        "isThreshold": head.effective_activation in ("step", "sign"),
        "start": head.start,
        "stop": head.stop,
        "cutoff": float(head.cutoff),
        "center": head.center.tolist(),
        "scale": head.scale.tolist(),
    }


def _export_inputs(sweeper: ModelSweeper, points: Points) -> list[dict[str, Any]]:
    """Return the graph's inputs for each point, with `None` for a missing number."""
    numbers, codes = sweeper.domain.encode_arrays(points)
    return [
        {"numbers": list(map(to_json_number, row_numbers)), "codes": row_codes}
        for row_numbers, row_codes in zip(numbers.tolist(), codes.tolist(), strict=True)
    ]


def _export_truth_table(sweeper: ModelSweeper) -> dict[str, Any] | None:
    if (points := enumerate_truth_points(sweeper)) is None:
        return None
    names = list(sweeper.model.spec.inputs)
    cells = [[format_cell(row[name]) for name in names] for row in sweeper.domain.to_rows(points)]
    return {"header": names, "cells": cells, "inputs": _export_inputs(sweeper, points)}


def _export_plot(sweeper: ModelSweeper) -> dict[str, Any] | None:
    """Return the first output's plot over its one or two most influential input dimensions."""
    ranked = sweeper.rank_dimensions(sweeper.reference_point)
    if not ranked or len(sweeper.classes) > len(CLASS_COLORS):
        return None
    table = sweeper.sample_rows("train")
    points = np.zeros((0, len(sweeper.domain.space))) if table is None else sweeper.domain.to_points(table)
    dimensions = pad_dimensions(sorted(ranked[:2], key=lambda dimension: dimension.index), points)
    rows = np.zeros((0, len(dimensions) + 1))
    if table is not None and sweeper.output_name not in get_exposure_columns(sweeper.model.spec):
        targets = np.reshape(sweeper.get_targets(table), (len(table), -1))[:, :1]
        rows = np.hstack([points[:, [dimension.index for dimension in dimensions]], targets])
    offsets = sweeper.model.fitted.float64_offset
    return {
        "axes": [_export_axis(dimension, offsets[dimension.index]) for dimension in dimensions],
        "base": _export_inputs(sweeper, sweeper.reference_point[None])[0],
        "classes": [truncate_label(label, 20) for label in sweeper.classes],
        "colors": CLASS_COLORS,
        "rows": rows[np.isfinite(rows).all(axis=1)].tolist(),
        "note": REFERENCE_NOTE if sweeper.degrees_of_freedom > len(dimensions) else "",
    }


def _export_axis(dimension: InputDimension, offset: float) -> dict[str, Any]:
    lower, upper = float(dimension.lower), float(dimension.upper)
    if dimension.classes:
        ticks = list(zip(get_binary_levels(dimension.classes), dimension.classes, strict=True))
    elif dimension.is_date:
        ticks = [(value, str(format_date(value))[:10]) for value in dimension.make_grid(5)[1::2].tolist()]
    else:
        values = np.asarray(MaxNLocator(4).tick_values(lower, upper)).tolist()
        ticks = [(value, format_number(value, 6)) for value in values if lower <= value <= upper]
    return {
        "label": truncate_label(dimension.label, 32),
        "index": dimension.index,
        "offset": float(offset),
        "range": (lower, upper),
        "ticks": [(value, truncate_label(label, 10)) for value, label in ticks],
    }


def _export_steps(trace: Trace, sliders: WeightSliders) -> list[dict[str, Any]]:
    """Return the state before training, and then each step."""
    start = {"title": "before training", "tables": [], "values": sliders.get_values(trace.initial_parameters)}
    steps = (
        {
            "title": describe_step(trace, step),
            "tables": tabulate_step(trace, step),
            "values": sliders.get_values(step.parameters),
        }
        for step in trace.steps
    )
    return [start, *steps]
