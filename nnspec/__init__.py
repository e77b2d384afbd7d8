"""A compiler and test suite for neural networks.

Names are imported on first use, so that validating a spec never waits for JAX.
"""

from typing import TYPE_CHECKING, Any

from nnspec import display
from nnspec.errors import NnspecError

if TYPE_CHECKING:
    from nnspec import strategies
    from nnspec.compiler.network import Network, compile
    from nnspec.interop.estimators import NnspecClassifier, NnspecRegressor
    from nnspec.interop.onnx.exporter import export_onnx
    from nnspec.interop.onnx.importer import import_onnx
    from nnspec.model.model import Model, load_model
    from nnspec.pipeline.bound import bound
    from nnspec.pipeline.check import check
    from nnspec.pipeline.errors import EnforcementError
    from nnspec.pipeline.tracing.trace import trace
    from nnspec.pipeline.train import train, train_runs
    from nnspec.spec.loading import load_spec
    from nnspec.spec.schema.spec import Spec
    from nnspec.training.options import EpochResult
    from nnspec.training.tuning import tune
else:

    def __getattr__(name: str) -> Any:
        # ruff: disable[F401]
        match name:
            case "Spec":
                from nnspec.spec.schema.spec import Spec
            case "load_spec":
                from nnspec.spec.loading import load_spec
            case "Network" | "compile":
                from nnspec.compiler.network import Network, compile
            case "Model" | "load_model":
                from nnspec.model.model import Model, load_model
            case "train" | "train_runs":
                from nnspec.pipeline.train import train, train_runs
            case "EnforcementError":
                from nnspec.pipeline.errors import EnforcementError
            case "EpochResult":
                from nnspec.training.options import EpochResult
            case "trace":
                from nnspec.pipeline.tracing.trace import trace
            case "tune":
                from nnspec.training.tuning import tune
            case "bound":
                from nnspec.pipeline.bound import bound
            case "check":
                from nnspec.pipeline.check import check
            case "export_onnx":
                from nnspec.interop.onnx.exporter import export_onnx
            case "import_onnx":
                from nnspec.interop.onnx.importer import import_onnx
            case "NnspecClassifier" | "NnspecRegressor":
                from nnspec.interop.estimators import NnspecClassifier, NnspecRegressor
            case "strategies":
                import nnspec.strategies as strategies
            case _:
                raise AttributeError(f"module 'nnspec' has no attribute {name!r}")
        # ruff: enable[F401]
        return locals()[name]


__all__ = [
    "EnforcementError",
    "EpochResult",
    "Model",
    "Network",
    "NnspecClassifier",
    "NnspecError",
    "NnspecRegressor",
    "Spec",
    "bound",
    "check",
    "compile",
    "export_onnx",
    "import_onnx",
    "load_model",
    "load_spec",
    "strategies",
    "trace",
    "train",
    "train_runs",
    "tune",
]


def __dir__() -> list[str]:
    return __all__


def _render_html(value: Any) -> str | None:
    from nnspec.report.notebook import render_html

    return render_html(value)


display.set_renderer(_render_html)
