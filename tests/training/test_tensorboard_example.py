"""The manual's TensorBoard example. `tests/test_docs.py` skips its last block, which needs `tensorboardX`."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

import nnspec
from tests.test_docs import CODE_BLOCK_PATTERN, ROOT


def test_example_logs_both_losses_of_each_epoch(monkeypatch):
    scalars = []
    writer = SimpleNamespace(add_scalar=lambda tag, value, step: scalars.append((tag, value, step)))
    module = SimpleNamespace(SummaryWriter=lambda directory: nullcontext(writer))
    monkeypatch.setitem(sys.modules, "tensorboardX", module)
    spec = {"inputs": {"x": "number"}, "hidden": [2], "outputs": {"y": "number"}}
    namespace = {"nnspec": nnspec, "spec": spec, "melons": {"x": np.arange(60), "y": np.arange(60) % 7}}
    for _, _, code in CODE_BLOCK_PATTERN.findall((ROOT / "docs/python.md").read_text(encoding="utf-8")):
        if "log_to_tensorboard" in code:
            exec(code, namespace)
    history = nnspec.train(namespace["short_spec"], namespace["melons"]).record.history
    for name, losses in ("loss/train", history.loss), ("loss/validation", history.validation_loss):
        logged = [(step, value) for tag, value, step in scalars if tag == name]
        np.testing.assert_allclose(logged, list(enumerate(losses, 1)), rtol=1e-5)
