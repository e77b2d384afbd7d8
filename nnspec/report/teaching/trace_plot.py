"""The figure of a trace."""

from matplotlib.ticker import MaxNLocator

from nnspec.pipeline.tracing.steps import Trace
from nnspec.report.core.figure import CLASS_COLORS, Figure
from nnspec.report.figures.chart import create_chart
from nnspec.report.teaching.labels import list_parameter_elements

MAX_LABELED_LINES = 4


def plot_trace(trace: Trace) -> Figure:
    """Plot each learned parameter against the step. If there are many, each layer has one color."""
    states = [trace.initial_parameters, *(step.parameters for step in trace.steps)]
    elements = list_parameter_elements(trace.network, trace.steps[0].gradients)
    colors: dict[str, str] = {}
    with create_chart("step", "value") as chart:
        chart.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for name, index, label in elements:
            group = label if len(elements) <= MAX_LABELED_LINES else name.rpartition(".")[0]
            color = colors.setdefault(group, CLASS_COLORS[len(colors) % len(CLASS_COLORS)])
            (line,) = chart.axes.plot([state[name][index] for state in states], color=color, linewidth=1.4)
            if len(colors) <= len(CLASS_COLORS):
                chart.add_legend_entry(line, group)
        extent = "over the whole training" if trace.is_complete else f"in the first {len(trace.steps)} steps"
        return chart.to_figure("Trace of the weights", f"Each weight and bias {extent}, in raw units.")
