"""The parser of VNN-LIB 1 and 2.0: linear constraints on inputs and outputs, under `and`, `or` and `not`."""

import re
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import NamedTuple

from nnspec.errors import Location, NnspecError
from nnspec.interop.onnx.compression import read_text
from nnspec.interop.vnnlib.declarations import Declarations, NetworkDeclaration
from nnspec.interop.vnnlib.formulas import BooleanFormula, Formula, LinearConstraint, Variable
from nnspec.interop.vnnlib.s_expressions import SExpression, parse_s_expressions

VARIABLE = re.compile(r"([XY])_(\d{1,9})")
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
VERSION = re.compile(r"<?2\.\d+>?")
IGNORED_COMMANDS = ("set-logic", "set-info", "set-option", "check-sat", "get-model", "exit")
ZERO, ONE = Fraction(0), Fraction(1)

type LinearSum = dict[Variable | None, Fraction]
"""The coefficient of each variable, and the constant term under the key `None`."""


class VnnlibProperty(NamedTuple):
    formula: Formula
    """The conjunction of the file's assertions."""
    networks: list[NetworkDeclaration]
    """Empty in version 1, which is about one unnamed network."""
    sizes: dict[str, int]
    """In version 1, the numbers of declared variables `X` and `Y`."""


def read_vnnlib(path: Path) -> VnnlibProperty:
    parser, assertions, sizes = _Parser(str(path)), [], {"X": 0, "Y": 0}
    declarations = parser.declarations
    for items, line in parse_s_expressions(read_text(path), str(path)):
        match items:
            case ["assert", formula]:
                assertions.append(parser.parse_formula(formula, line))
            case ["declare-const", str(name), "Real"] if match := VARIABLE.fullmatch(name):
                kind, index = parser.variables[name] = match[1], int(match[2])
                sizes[kind] = max(sizes[kind], index + 1)
            case ["declare-network", str(name), *tensors]:
                declarations.declare_network(name, tensors, Location(str(path), line))
            case ["vnnlib-version", str(version)]:
                if not VERSION.fullmatch(version):
                    raise parser.make_error(f"expected the version <2.0>, got {version[:40]!r}", line)
            case _ if not items or items[0] not in IGNORED_COMMANDS:
                message = "expected (declare-const X_0 Real), (declare-network ...) or (assert ...)"
                raise parser.make_error(message, line)
    if parser.variables and declarations.networks:
        raise parser.make_error("declare-const and declare-network cannot be mixed", None, "Use one version.")
    if not assertions:
        raise parser.make_error("this property asserts nothing", None, "Add (assert ...) lines.")
    return VnnlibProperty(
        BooleanFormula(True, tuple(assertions)), list(declarations.networks.values()), sizes
    )


class _Parser:
    def __init__(self, file: str) -> None:
        self.file, self.declarations = file, Declarations()
        self.variables: dict[str, Variable] = {}
        """Those of version 1."""
        self._comparisons: dict[tuple[object, ...], Formula] = {}
        """Large properties repeat most of their comparisons of two tokens."""

    def make_error(self, message: str, line: int | None, hint: str = "") -> NnspecError:
        return NnspecError(message, hint, Location(self.file, line))

    def parse_formula(self, node: SExpression | str, line: int, is_negated: bool = False) -> Formula:
        """Return `node` in negation normal form."""
        items, line = node if isinstance(node, SExpression) else ([], line)
        match items:
            case ["<=" | "<" | ">=" | ">" as relation, str(left), str(right)]:
                if (key := (relation, left, right, is_negated)) not in self._comparisons:
                    self._comparisons[key] = self._parse_comparison(relation, items[1:], line, is_negated)
                return self._comparisons[key]
            case ["<=" | "<" | ">=" | ">" | "=" | "==" as relation, *operands] if len(operands) > 1:
                return self._parse_comparison(relation, operands, line, is_negated)
            case ["!=", left, right]:
                return self._parse_comparison("=", [left, right], line, not is_negated)
            case ["and" | "or" as connective, *operands]:
                formulas = tuple(self.parse_formula(operand, line, is_negated) for operand in operands)
                return BooleanFormula((connective == "and") != is_negated, formulas)
            case ["not", operand]:
                return self.parse_formula(operand, line, not is_negated)
        message = "expected a comparison (<=, >=, <, >, ==, !=), or `and`, `or` or `not` of them"
        raise self.make_error(message, line)

    def _parse_comparison(
        self, relation: str, operands: list[SExpression | str], line: int, is_negated: bool
    ) -> Formula:
        is_strict, constraints = ("=" in relation) == is_negated, []
        for left, right in pairwise([self._parse_sum(operand, line) for operand in operands]):
            orders = {"<": [(left, right)], ">": [(right, left)], "=": [(left, right), (right, left)]}
            for smaller, larger in orders[relation[0]]:
                terms = _subtract_sums(larger, smaller) if is_negated else _subtract_sums(smaller, larger)
                coefficients = {variable: weight for variable, weight in terms.items() if variable and weight}
                constraints.append(LinearConstraint(coefficients, terms.get(None, ZERO), is_strict))
        return constraints[0] if len(constraints) == 1 else BooleanFormula(not is_negated, tuple(constraints))

    def _parse_sum(self, node: SExpression | str, line: int) -> LinearSum:
        if isinstance(node, str):
            return self._parse_token(node, line)
        operands = [self._parse_sum(operand, node.line) for operand in node.items[1:]]
        match node.items[:1], operands:
            case ["+"], _:
                return _add_sums(operands)
            case ["-"], [operand]:
                return _subtract_sums({}, operand)
            case ["-"], [minuend, *subtrahends]:
                return _subtract_sums(minuend, _add_sums(subtrahends))
            case ["*"], [_, *_]:
                *factors, terms = sorted(operands, key=_has_variable)
                if not any(map(_has_variable, factors)):
                    scale = prod(factor.get(None, ZERO) for factor in factors)
                    return {variable: scale * weight for variable, weight in terms.items()}
        raise self.make_error("expected a linear term: +, - or * by a number", node.line)

    def _parse_token(self, token: str, line: int) -> LinearSum:
        if token in self.variables:
            return {self.variables[token]: ONE}
        if NUMBER.fullmatch(token) and len(token) < 1000 and abs(float(token)) < 1e300:
            return {None: Fraction(Decimal(token))}
        if variable := self.declarations.find_variable(token, Location(self.file, line)):
            return {variable: ONE}
        message = f"{token[:40]!r} is neither a finite number nor declared"
        raise self.make_error(message, line, "Declare each variable before the assertions that use it.")


def _has_variable(terms: LinearSum) -> bool:
    return any(variable and weight for variable, weight in terms.items())


def _add_sums(sums: list[LinearSum]) -> LinearSum:
    total: LinearSum = {}
    for terms in sums:
        for variable, weight in terms.items():
            total[variable] = total[variable] + weight if variable in total else weight
    return total


def _subtract_sums(minuend: LinearSum, subtrahend: LinearSum) -> LinearSum:
    return _add_sums([minuend, {variable: -weight for variable, weight in subtrahend.items()}])
