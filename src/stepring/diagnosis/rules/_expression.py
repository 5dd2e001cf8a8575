"""Arithmetic from rule files, turned into closures. No user's text is ever run as code.

Every value is a float. NaN means "not known": it spreads through arithmetic and comparisons,
and is neither true nor false.
"""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from math import isfinite, nan
from typing import NamedTuple

MAX_LENGTH = 1000
MAX_TERMS = 200
MAX_DEPTH = 32

Evaluate = Callable[[Mapping[str, float]], float]

_ARITHMETIC: dict[type[ast.operator], Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # which, unlike **, never gives a complex number
}
_COMPARISONS: dict[type[ast.cmpop], Callable[[float, float], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_SIGNS: dict[type[ast.unaryop], Callable[[float], float]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: lambda x: x if x != x else float(not x),
}
_OF_ONE: dict[str, Callable[[float], float]] = {
    "abs": abs,
    "clip01": lambda x: 0.0 if x < 0 else 1.0 if x > 1 else x,
    "fillna0": lambda x: x if x == x else 0.0,
}
_OF_MANY: dict[str, Callable[[list[float]], float]] = {"min": min, "max": max}
_TRUTHS = {"true": 1.0, "false": 0.0}
RESERVED = frozenset({*_OF_ONE, *_OF_MANY, *_TRUTHS})
_FOREIGN = re.compile(r"[^a-z0-9_.,()+\-*/%<>=! ]")


class Expression(NamedTuple):
    evaluate: Evaluate  # needs a value, finite or NaN, for each of `names`
    names: tuple[str, ...]
    terms: int


def holds(value: float) -> bool:
    return value != 0 and value == value


def parse_expression(text: str) -> Expression:
    """Raises ValueError with the cause."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is over {MAX_LENGTH:,} characters long; use derived_metrics")
    source = " ".join(text.lower().split())
    if foreign := _FOREIGN.search(source):
        raise ValueError(f"{foreign[0]!r} has no meaning in an expression")
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of `1if`
            tree = ast.parse(source, mode="eval")
    except SyntaxError as error:
        raise ValueError(f"{source[:80]!r} is not an expression ({error.msg})") from None
    except (RecursionError, MemoryError):
        raise ValueError(f"it nests more than {MAX_DEPTH} deep") from None
    builder = _Builder(source)
    return Expression(builder.build(tree.body, 1), tuple(builder.names), builder.terms)


class _Builder:
    def __init__(self, source: str) -> None:
        self._source = source
        self.names: dict[str, None] = {}
        self.terms = 0

    def build(self, node: ast.expr, depth: int) -> Evaluate:
        self.terms += 1
        if self.terms > MAX_TERMS:
            raise ValueError(f"it has over {MAX_TERMS} terms; use derived_metrics")
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep; use derived_metrics")

        def parts(*nodes: ast.expr) -> list[Evaluate]:
            return [self.build(part, depth + 1) for part in nodes]

        match node:
            case ast.Constant(int() | float() as number):
                return _constant(number)
            case ast.Name(name) if name in _TRUTHS:
                return _constant(_TRUTHS[name])
            case ast.Name(name):
                self.names[name] = None
                return operator.itemgetter(name)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _arithmetic(_ARITHMETIC[type(op)], *parts(left, right))
            case ast.UnaryOp(op, operand) if type(op) in _SIGNS:
                return _of_one(_SIGNS[type(op)], *parts(operand))
            case ast.BoolOp(op, values):
                return _logic(isinstance(op, ast.Or), parts(*values))
            case ast.Compare(left, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
                sides = parts(left, *rest)
                return _chain([_COMPARISONS[type(op)] for op in ops], sides)
            case ast.IfExp(test, body, otherwise):
                return _choice(*parts(test, body, otherwise))
            case ast.Call(ast.Name(name), arguments, []):
                return _call(name, parts(*arguments))
        raise ValueError(f"{self._source[node.col_offset : node.end_col_offset]!r} is not allowed")


def _constant(number: float) -> Evaluate:
    if number > 1e308:
        raise ValueError("a number in it is too large")
    value = float(number)
    return lambda _: value


def _arithmetic(op: Callable[[float, float], float], left: Evaluate, right: Evaluate) -> Evaluate:
    def evaluate(values: Mapping[str, float]) -> float:
        a, b = left(values), right(values)
        try:
            result = op(a, b)
        except (ArithmeticError, ValueError):
            return nan
        return result if isfinite(result) and a == a and b == b else nan  # NaN ** 0 is 1

    return evaluate


def _of_one(function: Callable[[float], float], operand: Evaluate) -> Evaluate:
    return lambda values: function(operand(values))


def _logic(decisive: bool, operands: list[Evaluate]) -> Evaluate:
    """`or`, which one true operand decides, or `and`, which one false operand does."""
    decided, undecided = float(decisive), float(not decisive)

    def evaluate(values: Mapping[str, float]) -> float:
        result = undecided
        for operand in operands:
            value = operand(values)
            if value != value:
                result = nan
            elif (value != 0) is decisive:
                return decided
        return result

    return evaluate


def _chain(ops: list[Callable[[float, float], bool]], sides: list[Evaluate]) -> Evaluate:
    first, links = sides[0], list(zip(ops, sides[1:], strict=True))

    def evaluate(values: Mapping[str, float]) -> float:
        result, a = 1.0, first(values)
        for op, side in links:
            b = side(values)
            if a != a or b != b:
                result = nan
            elif not op(a, b):
                return 0.0
            a = b
        return result

    return evaluate


def _choice(test: Evaluate, body: Evaluate, otherwise: Evaluate) -> Evaluate:
    def evaluate(values: Mapping[str, float]) -> float:
        chosen = test(values)
        return nan if chosen != chosen else body(values) if chosen else otherwise(values)

    return evaluate


def _call(name: str, arguments: list[Evaluate]) -> Evaluate:
    if name in _OF_ONE:
        if len(arguments) != 1:
            raise ValueError(f"{name}() takes one argument")
        return _of_one(_OF_ONE[name], *arguments)
    if name not in _OF_MANY:
        raise ValueError(f"{name}() is not one of {', '.join([*_OF_MANY, *_OF_ONE])}")
    if len(arguments) < 2:
        raise ValueError(f"{name}() takes two arguments or more")
    function = _OF_MANY[name]

    def evaluate(values: Mapping[str, float]) -> float:
        numbers = [argument(values) for argument in arguments]
        return nan if any(map(math.isnan, numbers)) else function(numbers)

    return evaluate
