"""Untrained models, and claims that go straight to the verifier without the falsifier."""

from unittest.mock import patch

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.core.evaluation import BatchEvaluator
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.claims.proof.prove import prove_claim
from nnspec.claims.proof.translation import ClaimTranslator
from nnspec.compiler.network import Network
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.splits import DataSources
from nnspec.model.model import Model
from nnspec.pipeline.context import CheckContext
from nnspec.spec.loading import load_spec
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.self_composition import build_product_network
from nnspec.verification.budget import CostBudget
from nnspec.verification.constraints.builder import ConstraintBuilder
from nnspec.verification.constraints.formulas import TRUE
from nnspec.verification.constraints.term_table import LinearTermTable
from nnspec.verification.numpy_context import configure_numpy


def build_random_model(document, seed=0, data=None):
    spec = load_spec(document)
    fitted = fit_preprocessing(spec, DataSources(spec, data).load_splits(0).train)
    rng, params = np.random.default_rng(seed), {}
    for name, parameter in Network(spec, fitted).parameters.items():
        shape = parameter.initial_value.shape
        values = rng.normal(0, 1.5 / np.sqrt(shape[0]) if len(shape) > 1 else 0.5, shape)
        params[name] = abs(values) + 0.1 if name.endswith("variance") else values
    return Model(spec, fitted, params)


def build_model(document, parameters, preprocessing=None):
    """Parameters that are not listed are 0. `preprocessing` replaces fitted fields, by input or output."""
    spec, preprocessing = load_spec(document), preprocessing or {}
    fitted = fit_preprocessing(spec)
    for side in ("inputs", "outputs"):
        replaced = {
            name: stats.model_copy(update=preprocessing.get(name))
            for name, stats in getattr(fitted, side).items()
        }
        fitted = type(fitted)(**dict(fitted) | {side: replaced})
    declared = Network(spec, fitted).parameters
    arrays = {name: np.zeros(parameter.initial_value.shape) for name, parameter in declared.items()}
    arrays |= {name: np.reshape(values, arrays[name].shape) for name, values in parameters.items()}
    return Model(spec, fitted, arrays)


def parse_claim(model, claim):
    spec = load_spec(model.spec, {"claims": {"claim": claim}})
    context = CheckContext(Model(spec, model.fitted, model.params, network=model.network), SearchConfig())
    return context.parse_claim("claim", model)


def parse_expression(model, expression):
    return parse_claim(
        model, {"ignores": {"output": expression, "input": next(iter(model.spec.inputs))}}
    ).output


def build_domain(model):
    return Domain.from_spec(model.spec, model.fitted)


def sample_points(model, count, seed=0):
    """Return points of the domain. Some lie on its faces, and some have missing values if it allows them."""
    rng, space = np.random.default_rng(seed), build_domain(model).space
    points = space.project_points(space.lower + space.width * rng.uniform(-0.1, 1.1, (count, len(space))))
    return np.where(space.allows_missing & (rng.random(points.shape) < 0.15), np.nan, points)


def evaluate_expression(model, expression, points):
    return BatchEvaluator(model, build_domain(model), points).evaluate_node(
        parse_expression(model, expression)
    )[:, 0]


def prove_without_falsifier(model, **claim):
    """No counterexample is ever confirmed, so only unsound bounds can prove a false claim."""
    with patch("nnspec.claims.proof.prove.SHORT_BOX_COUNT", 0):
        return prove_claim(model, parse_claim(model, claim), build_domain(model), lambda rows: False)


def is_proved(model, **claim):
    return prove_without_falsifier(model, **claim).is_proved


@configure_numpy()
def bound_expression(model, expression, points, copies_network=False):
    """Return lower and upper bounds `[points]` on a scalar expression. `points` are NaN for a missing value.

    `copies_network` bounds the product network that `robust` and relational claims use.
    """
    domain = build_domain(model)
    verifier_model = VerifierModel.from_model(model, domain.space)
    network, dimension_count = verifier_model.network, len(domain.space)
    if copies_network:
        network = build_product_network([network], [np.arange(dimension_count)], dimension_count)
    builder = ConstraintBuilder(LinearTermTable(network, verifier_model.domain))
    translator = ClaimTranslator(model, domain, verifier_model, builder)
    (atom,) = map(builder.to_atom, translator.translate_values(parse_expression(model, expression)))
    coordinates = verifier_model.encode_points(points)
    return atom(
        builder.build_query(TRUE).bound_boxes(Boxes(coordinates, coordinates), CostBudget(np.inf))
    ).interval
