"""For each import rule, no prover excludes an output that onnxruntime gives. No attack can intervene."""

import numpy as np
import pytest

from nnspec.interop.onnx.reader import read_onnx
from nnspec.verification.bounds.boxes import InputDomain
from nnspec.verification.bounds.hyperplanes import LinearSpecification
from nnspec.verification.bounds.rounding import FLOAT32_UNIT_ROUNDOFF
from nnspec.verification.bounds.screening import screen_boxes
from nnspec.verification.constraints.formulas import RowConstraint
from nnspec.verification.constraints.query import VerificationQuery
from tests.interop.onnx.test_operators import CASES, write_case
from tests.verification.helpers import bound_boxes, prove_by_neuron_splitting, set_constants

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RADIUS = 2.0**-10
"""Small enough that the bounds are nearly exact, and that the gradient points to the minimising corner."""


@pytest.mark.parametrize("name", [name for name in CASES if name != "hidden Softmax"])
def test_bounds_are_tight_and_enclose_onnxruntime(name, tmp_path):
    rng, file = np.random.default_rng(0), read_onnx(write_case(tmp_path, *CASES[name]))
    network = file.build_bounded_network(FLOAT32_UNIT_ROUNDOFF)
    center, weights = (
        np.round(rng.normal(size=(1, file.input_size)) * 256) / 256,
        rng.normal(size=(1, file.output_size)),
    )
    corner = center - RADIUS * np.sign(
        network.compute_input_gradient(network.evaluate_points(center), weights)
    )
    outputs = file.run_onnxruntime(corner)
    domain = InputDomain.from_bounds(center[0] - RADIUS, center[0] + RADIUS)
    rows = LinearSpecification(weights, 0 * center, -weights @ outputs)
    query, root = VerificationQuery(network, domain, rows, RowConstraint(0)), domain.root_box

    assert bound_boxes(query, root).lower <= 0
    for substitutes_lines in (False, True):
        assert screen_boxes(network, rows, root, substitutes_lines).lower <= 0
    assert not prove_by_neuron_splitting(query, root, 1e8)
    margin = 4 * RADIUS * abs(weights).sum()
    assert prove_by_neuron_splitting(set_constants(query, rows.constant + margin), root, 1e10)
