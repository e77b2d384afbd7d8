"""Proof of an `always` claim from the constraint layers alone, whatever the layers before them compute.

The saved operators are encoded exactly, as a formula of linear arithmetic with a variable for each element
that the claim depends on. Each sum may be off by its float32 rounding error. Every earlier node is only known
to lie in its interval, which also shows that nothing overflows.
"""

from contextlib import suppress
from functools import partial

import numpy as np

from nnspec.claims.core.domain import Domain
from nnspec.claims.proof.node_ranges import bound_nodes
from nnspec.claims.proof.value_ranges import UNBOUNDED, ValueRange, bound_expression
from nnspec.compiler.constraint_layers import PREFIX
from nnspec.compiler.constraints.exact_units import is_exact_column
from nnspec.compiler.constraints.translation import StrictInequality, ViolationTranslator
from nnspec.compiler.constraints.variables import InputSpace, Variable, list_states
from nnspec.compiler.features import FEATURES
from nnspec.compiler.lowering import LOGITS
from nnspec.data.core.classes import MISSING, UNSEEN
from nnspec.data.preprocessing_state import NumericStats, get_binary_levels
from nnspec.ir.graph import Node
from nnspec.ir.ops import encoding
from nnspec.ir.ops.linear import LinearOp
from nnspec.ir.ops.nonlinear import ACTIVATIONS, Maximum, Minimum
from nnspec.model.model import Model
from nnspec.spec.claim_parser import ParsedClaim
from nnspec.spec.expressions import tree
from nnspec.spec.expressions.terms import split_index
from nnspec.verification.arithmetic.formulas import (
    FALSE,
    Affine,
    AllOf,
    AnyOf,
    Formula,
    Inequality,
    build_any,
    sum_forms,
    walk_inequalities,
)
from nnspec.verification.bounds.intervals import Interval
from nnspec.verification.bounds.rounding import (
    FLOAT32_UNIT_ROUNDOFF,
    SMALLEST_NORMAL,
    UNDERFLOW_ERROR,
    compute_gamma,
)
from nnspec.verification.errors import UnsupportedClaimError

MAX_SPLIT_OUTPUTS = 8
FLOAT64_ERROR = 2.0**-44
"""Covers, relative to their magnitudes, the float64 arithmetic of `predict`, the claim and this encoding."""


def prove_by_constraint_layers(model: Model, parsed_claim: ParsedClaim, domain: Domain) -> bool:
    """Return whether the graph's last operators imply the claim on `domain`."""
    box = domain.space
    is_number = np.arange(len(box)) < len(model.fitted.float64_offset)
    is_empty = is_number & (box.lower > box.upper)  # Such a number is always missing, so any value will do.
    lower, upper = (np.where(is_empty, box.origin, end) for end in (box.lower, box.upper))
    space = InputSpace(model.fitted, lower, upper, box.allows_missing)
    with suppress(UnsupportedClaimError, RecursionError), np.errstate(all="ignore"):
        violation = ViolationTranslator(model.fitted, model.inference.heads).translate_violation(parsed_claim)
        intervals = bound_nodes(model, domain.space)
        return all(
            _GraphEncoder(model, space, intervals).refute_formula(case) for case in _list_cases(violation)
        )
    return False


def _list_cases(formula: Formula) -> list[Formula]:
    """Split the last disjunction of `formula`, so that each case encodes only the outputs that it reads."""
    match formula:
        case AnyOf(operands):
            return [case for operand in operands for case in _list_cases(operand)]
        case AllOf((*others, last)):
            return [AllOf((*others, case)) for case in _list_cases(last)]
    return [formula]


class _GraphEncoder:
    """Encodes, on demand, the elements of nodes as forms of variables that `definitions` constrain."""

    def __init__(self, model: Model, space: InputSpace, intervals: dict[str, Interval]) -> None:
        self._model, self._space, self._intervals = model, space, intervals
        self._graph, self._params = model.inference.graph, model.inference.params
        self._bounds: dict[Variable, tuple[float, float]] = {}
        self._definitions: list[Formula] = []
        self._guard_definitions: list[Formula] = []
        """Of the ReLUs. They are split first, since the claim's region decides most of them at once."""
        self._magnitudes: dict[Variable, Formula] = {}
        self._forms: dict[tuple[str, int], Affine] = {}
        self._constant_clamps: dict[Affine, tuple[Affine, Affine]] = {}
        """For each minimum or maximum with a constant: that constant, and the other operand."""

    def refute_formula(self, formula: Formula) -> bool:
        """Return whether no float32 run satisfies `formula`."""
        variables = (variable for atom in walk_inequalities(formula) for variable in atom.form.variables)
        heads = self._model.inference.heads
        exact_logits = {
            variable.position: self._encode_element(LOGITS, variable.position)
            for variable in variables
            if variable.kind == "value" and is_exact_column(heads[variable.name], variable.position)
        }
        return self._refute_case(formula, exact_logits, list(exact_logits)[:MAX_SPLIT_OUTPUTS])

    def _refute_case(self, formula: Formula, exact_logits: dict[int, Affine], pending: list[int]) -> bool:
        """Refute `formula`, if necessary by cases on which operand each logit of `pending` takes."""
        encoded = self._encode_formula(formula, exact_logits)
        definitions = [*self._definitions, *self._guard_definitions]
        constraints = (encoded, *reversed(definitions), *self._magnitudes.values())
        if self._space.find_point(AllOf(constraints), self._bounds) is None:
            return True
        if not pending:
            return False
        column, *pending = pending
        logit, operands = exact_logits[column], [exact_logits[column]]
        while operands[-1] in self._constant_clamps:
            operands[-1:] = self._constant_clamps[operands[-1]]
        return all(
            self._refute_case(
                AllOf((formula, Inequality(logit - operand), Inequality(operand - logit))),
                exact_logits | {column: logit if operand.terms else operand},
                pending,
            )
            for operand in operands
        )

    def _encode_formula(self, formula: Formula, exact_logits: dict[int, Affine]) -> Formula:
        """Encode each inequality, and drop the strict ones that the ranges of their operands rule out."""
        if not isinstance(formula, Inequality):
            return type(formula)(tuple(self._encode_formula(item, exact_logits) for item in formula.operands))
        if isinstance(formula, StrictInequality):
            lower, _ = bound_expression(formula.difference, partial(self._bound_leaf, exact_logits))
            if lower >= 0:
                return FALSE
        return Inequality(formula.form.substitute(self._encode_variable))

    def _bound_leaf(self, exact_logits: dict[int, Affine], node: tree.Expr) -> ValueRange:
        """Return the range in raw units of a numeric input, or of an output in `exact_logits`."""
        reference, element = split_index(node)
        if not isinstance(reference, tree.Value):
            return UNBOUNDED
        index, head = element or 0, self._model.inference.heads.get(reference.name)
        if head is None:
            column = self._model.fitted.column_slices[reference.name].start + index
            return float(self._space.lower[column]), float(self._space.upper[column])
        if (logit := exact_logits.get(head.start + index)) is None:
            return UNBOUNDED
        ends = np.array(self._bound_form(logit)) * head.scale[index]
        lower, upper = np.where(np.float32(ends) == ends, ends, UNBOUNDED).tolist()
        return lower, upper

    def _encode_variable(self, variable: Variable) -> Affine:
        if variable.is_input or variable.kind == "node":
            return variable.form
        logit = self._encode_element(LOGITS, variable.position)
        if variable.kind == "value" and variable not in self._bounds:
            head = self._model.inference.heads[variable.name]
            stats = self._model.fitted.outputs[variable.name]
            index = variable.position - head.start
            is_float64 = isinstance(stats, NumericStats) and stats.float64_offset.any()
            magnitude = self._bound_magnitude(logit) + abs(head.center[index] / head.scale[index])
            underflow = SMALLEST_NORMAL / abs(head.scale[index])
            self._define_sum(
                variable,
                logit,
                magnitude * (FLOAT64_ERROR + FLOAT32_UNIT_ROUNDOFF * (not is_float64)) + underflow,
            )
        return variable.form if variable.kind == "value" else logit

    def _encode_element(self, name: str, index: int) -> Affine:
        if (name, index) not in self._forms:
            self._forms[name, index] = self._encode_node(self._graph[name], index)
        return self._forms[name, index]

    def _encode_node(self, node: Node, index: int) -> Affine:
        op, variable, params = node.op, Variable("node", node.name, index), self._params
        is_encoded = node.name.startswith(PREFIX) or node.name in (LOGITS, FEATURES)
        match op:
            case LinearOp() if is_encoded:
                return self._encode_sum(node, op, variable)
            case Minimum() | Maximum() if is_encoded:
                operands = [self._encode_element(name, index) for name in node.inputs]
                sign = 1 if isinstance(op, Maximum) else -1
                self._definitions += self._define_extremum(variable, operands, sign)
            case _ if is_encoded and op == ACTIVATIONS["relu"]:
                operands = [Affine(), self._encode_element(node.inputs[0], index)]
                self._guard_definitions += self._define_extremum(variable, operands, 1)
            case encoding.Standardize(shift, gain):
                self._define_number(variable, float(params[shift][index]), float(params[gain][index]))
            case encoding.MissingIndicator(columns):
                name, element = self._find_number(int(params[columns][index]))
                if self._model.fitted.numeric_inputs[name].classes:
                    return list_states(self._model.fitted, name)[-2].form
                return Variable("missing", name, element).form
            case encoding.OneHot(columns):
                name, stats = list(self._model.fitted.categorical_inputs.items())[params[columns][index]]
                codes = np.array([*range(len(stats.classes)), MISSING, UNSEEN])
                values = op.apply(params, np.tile(codes[:, None], len(self._model.fitted.categorical_inputs)))
                return Affine.from_terms(
                    zip(list_states(self._model.fitted, name), values[:, index], strict=True)
                )
            case _:
                self._bounds[variable] = self._get_interval(variable)
        return variable.form

    def _encode_sum(self, node: Node, op: LinearOp, variable: Variable) -> Affine:
        rows = op.get_coefficients(
            self._params, np.array([variable.position]), *self._graph.get_input_types(node)
        )
        terms = [
            (self._encode_element(name, index), float(row[0, index]))
            for name, row in zip(node.inputs, rows, strict=True)
            for index in np.flatnonzero(row[0]).tolist()
        ]
        terms = [(form, coefficient) for form, coefficient in terms if form != Affine()]
        biases = op.get_bias(self._params)
        bias = 0.0 if biases is None else float(biases[variable.position])
        total = sum_forms(form * coefficient for form, coefficient in terms) + bias
        if not terms or (len(terms) == 1 and abs(terms[0][1]) == 1 and not bias):
            return total
        magnitude = sum_forms(self._bound_magnitude(form) * abs(coefficient) for form, coefficient in terms)
        gamma = float(compute_gamma((len(terms) + 1) * FLOAT32_UNIT_ROUNDOFF)) + FLOAT64_ERROR
        self._define_sum(
            variable,
            total,
            (magnitude + abs(bias)) * gamma + UNDERFLOW_ERROR * (1 + sum(abs(c) for _, c in terms)),
        )
        return variable.form

    def _define_number(self, variable: Variable, shift: float, gain: float) -> None:
        """Define a standardized feature: a cast to float32, a difference and a product."""
        fitted, column = self._model.fitted, variable.position
        name, element = self._find_number(column)
        stats = fitted.numeric_inputs[name]
        if stats.classes:
            levels = [*get_binary_levels(stats.classes), stats.get_fill_value(0)]
            raw = Affine.from_terms(zip(list_states(fitted, name), levels, strict=False))
        else:
            raw = Variable("number", name, element).form * stats.scale[element] + stats.center[element]
        origin = float(fitted.float64_offset[column])
        feature = (raw - origin - shift) * gain
        magnitude = self._bound_magnitude(feature) + abs(shift * gain)
        absolute_error = (FLOAT64_ERROR * abs(origin) + UNDERFLOW_ERROR) * abs(gain) + UNDERFLOW_ERROR
        self._define_sum(variable, feature, magnitude * (4 * FLOAT32_UNIT_ROUNDOFF) + absolute_error)

    def _define_sum(self, variable: Variable, total: Affine, error: Affine) -> None:
        self._bounds[variable] = self._bound_form(total - error)[0], self._bound_form(total + error)[1]
        self._definitions += [Inequality((variable.form - total) * sign - error) for sign in (1, -1)]

    def _define_extremum(self, variable: Variable, operands: list[Affine], sign: int) -> list[Formula]:
        """Return formulas that make `variable` the maximum (`sign` 1) or minimum (-1) of `operands`."""
        lower, upper = zip(*map(self._bound_form, operands), strict=True)
        self._bounds[variable] = (max(lower), max(upper)) if sign > 0 else (min(lower), min(upper))
        first, second = sorted(operands, key=lambda operand: len(operand.terms))
        if not first.terms:
            self._constant_clamps[variable.form] = first, second
        excesses = [(variable.form - operand) * sign for operand in operands]
        return [*(Inequality(-excess) for excess in excesses), build_any(map(Inequality, excesses))]

    def _bound_magnitude(self, form: Affine) -> Affine:
        """Return a form that can reach the sum of the magnitudes of the terms of `form`."""

        def bound_variable(variable: Variable) -> Affine:
            lower, upper = self._get_bounds(variable)
            if lower >= 0 or upper <= 0:
                return variable.form * (1 if lower >= 0 else -1)
            magnitude = Variable("magnitude", f"{variable.kind}.{variable.name}", variable.position)
            self._bounds[magnitude] = 0.0, max(-lower, upper)
            chord = (variable.form - lower) * ((upper + lower) / (upper - lower)) - lower
            sides = build_any(Inequality(magnitude.form - variable.form * sign) for sign in (1, -1))
            below_chord = Inequality(magnitude.form - chord - FLOAT64_ERROR * (upper - lower))
            self._magnitudes[magnitude] = AllOf((below_chord, sides))
            return magnitude.form

        terms = (bound_variable(variable) * abs(value) for variable, value in form.terms)
        return sum_forms(terms) + abs(form.constant)

    def _bound_form(self, form: Affine) -> tuple[float, float]:
        match form:
            case Affine((), constant):
                return constant, constant
            case Affine(((variable, 1),), 0):
                return self._get_bounds(variable)
        ends = np.array(
            [sorted(end * value for end in self._get_bounds(variable)) for variable, value in form.terms]
        ).reshape(-1, 2)
        lower, upper = ends.sum(axis=0) + form.constant
        errors = FLOAT64_ERROR * (abs(ends).sum(axis=0) + abs(form.constant))
        return float(lower - errors[0]), float(upper + errors[1])

    def _get_bounds(self, variable: Variable) -> tuple[float, float]:
        return self._space.get_bounds(variable) if variable.is_input else self._bounds[variable]

    def _get_interval(self, variable: Variable) -> tuple[float, float]:
        lower, upper = self._intervals[variable.name]
        return float(lower[0, variable.position]), float(upper[0, variable.position])

    def _find_number(self, column: int) -> tuple[str, int]:
        """Return the input and the element at `column` of the graph's numbers."""
        name, columns = next(
            item for item in self._model.fitted.column_slices.items() if column < item[1].stop
        )
        return name, column - columns.start
