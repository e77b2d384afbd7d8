"""Bounds an expression over the domain of a model or a spec."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nnspec.claims.bounding import Bounds, compute_bounds
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.data.fitted_scope import build_fitted_scope
from nnspec.errors import NnspecError
from nnspec.model.model import Model
from nnspec.pipeline.context import CheckContext
from nnspec.spec.auxiliary_columns import validate_exposures
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions.parser import parse_condition, parse_expression
from nnspec.spec.expressions.scope import Scope, build_scope
from nnspec.spec.expressions.syntax import ExpressionError, quote_expression
from nnspec.spec.expressions.terms import to_number
from nnspec.spec.loading import SpecLike
from nnspec.spec.schema.claims import Always


def bound(
    source: Model | SpecLike,
    expression: str,
    where: str | None = None,
    *,
    seed: int = 0,
    effort: float = 1.0,
    overrides: Mapping[str, Any] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
) -> Bounds:
    """Return proved bounds on a scalar `expression`, and its extreme values, on the inputs that meet `where`.

    `source` is a model, a model file, or a spec, which is trained if necessary. `seed` seeds the search, and
    `effort` multiplies the budgets of the search and of the proofs.
    """
    context = CheckContext(source, SearchConfig(seed, effort), overrides, data_dir)
    # An error must not wait for training.
    nodes = _parse_arguments(expression, where, build_scope(context.spec)).nodes
    with _convert_expression_error("the expression"):
        validate_exposures(context.spec, nodes)
    parsed = _parse_arguments(expression, where, build_fitted_scope(context.spec, context.model.fitted))
    with _convert_expression_error("the expression"):
        return compute_bounds(context, context.model, parsed)


def _parse_arguments(expression: str, where: str | None, scope: Scope) -> ParsedClaim:
    with _convert_expression_error("the expression"):
        value = replace(to_number(parse_expression(expression, scope)), text=" ".join(expression.split()))
        if value.size is not None:
            message = f"{quote_expression(expression)} is a vector, and a bound needs a scalar"
            raise ExpressionError(message, "Select an element, or use `min`, `max` or `sum`.")
    with _convert_expression_error("where"):
        condition = None if where is None else parse_condition(where, replace(scope, exact_inputs=True))
    return ParsedClaim(Always(always=expression, where=where), condition, value)


@contextmanager
def _convert_expression_error(subject: str) -> Iterator[None]:
    try:
        yield
    except ExpressionError as error:
        raise NnspecError(f"{subject}: {error.message}", error.hint) from None
