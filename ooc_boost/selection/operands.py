"""Compiling the operands of comparisons: columns, literals and arithmetic."""

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc_boost.errors import InputError
from ooc_boost.selection.columns import ColumnIndex, ColumnReader, ColumnReference
from ooc_boost.selection.literals import convert_names, parse_seconds
from ooc_boost.selection.operations import (
    Numbers,
    Operator,
    apply_arithmetic,
    compute_magnitudes,
    negate_numbers,
    to_intervals,
)

_ARITHMETIC: dict[type, Operator] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
# The kind of each result, by the operator and the kinds of its operands.
_RESULT_KINDS: dict[tuple[type, str, str], str] = {
    **{(node_type, "number", "number"): "number" for node_type in _ARITHMETIC},
    **{
        (node_type, kind, "duration"): kind
        for node_type in (ast.Add, ast.Sub)
        for kind in ("timestamp", "duration")
    },
    (ast.Sub, "timestamp", "timestamp"): "duration",
}
_DESCRIPTIONS = {"number": "a number", "category": "text", "timestamp": "a date or timestamp"}


@dataclass(frozen=True)
class Operand:
    text: str  # for messages
    kind: str  # as in `Column`, with "timestamp" for dates too
    evaluate: Callable[[ColumnReader], Any]  # gives `Numbers`, `Intervals`, `Text` or bytes
    column: ColumnReference | None = None  # if the operand is only this column
    literal: float | str | None = None

    @classmethod
    def from_literal(cls, text: str, value: float | str, kind: str = "number") -> Operand:
        if isinstance(value, str):
            encoded = value.encode(errors="surrogatepass")
            return cls(text, "category", lambda _: encoded, literal=value)
        numbers = Numbers(np.array([value]))
        return cls(text, kind, lambda _: numbers, literal=value)

    def describe(self) -> str:
        return f"{self.text} is {_DESCRIPTIONS.get(self.kind, f'a {self.kind}')}"


class OperandCompiler:
    """Compiles operands over the columns of `index`, and records those in `columns`."""

    def __init__(self, index: ColumnIndex, flag: str) -> None:
        self._index = index
        self._flag = flag
        self.columns: dict[str, ColumnReference] = {}

    def create_error(self, cause: str) -> InputError:
        return InputError(f"In {self._flag}, {cause}")

    def compile(self, node: ast.expr) -> Operand:
        text = ast.unparse(node)
        match node:
            case ast.Constant(value=str(value)):
                return Operand.from_literal(text, value)
            case ast.Constant(value=int(number) | float(number)) if abs(number) < 2**1023:
                return Operand.from_literal(text, float(number))
            case ast.Constant(value=None):
                raise self.create_error("None is not a value. Find missing values with COLUMN.isna().")
            case ast.Name(id="inf" | "Inf" as name) if self._index.find(name) is None:
                return Operand.from_literal(text, math.inf)
            case ast.Name(id=name):
                return self._compile_column(name)
            case ast.UnaryOp(op=ast.UAdd(), operand=inner):
                return self._compile_unary(text, inner, lambda numbers: numbers)
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                return self._compile_unary(text, inner, negate_numbers)
            case (
                ast.Call(func=ast.Name(id="abs"), args=[inner], keywords=[])
                | ast.Call(func=ast.Attribute(value=inner, attr="abs"), args=[], keywords=[])
            ):
                return self._compile_unary(text, inner, compute_magnitudes)
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                return self._compile_arithmetic(text, node)
        raise self.create_error(
            f"{text!r} is not supported. Use columns, numbers, quoted text, arithmetic, comparisons, in, "
            "and, or, not, abs(), isna(), notna(), isin() and between()."
        )

    def _compile_column(self, name: str) -> Operand:
        column = self.columns[name] = self._index.require(name, self._flag)
        if column.role == "group" or (column.role == "offset" and self._index.schema.has_exposure):
            stored = "a hash of each query id" if column.role == "group" else "the logarithm of each exposure"
            raise self.create_error(
                f"{name!r} cannot be compared, since only {stored} is kept. "
                "Add a copy of the column to the sources, and use that."
            )
        kind = "timestamp" if column.kind == "date" else column.kind
        return Operand(repr(name), kind, lambda reader: reader.read(column), column)

    def _compile_unary(self, text: str, node: ast.expr, function: Callable[[Any], Any]) -> Operand:
        inner = self.convert(self.compile(node), "number")
        if inner.kind not in ("number", "duration"):
            raise self.create_error(f"{text!r} needs a number, and {inner.describe()}.")
        if inner.literal is not None:
            return Operand.from_literal(text, function(Numbers(np.array([inner.literal]))).values.item())
        return Operand(text, inner.kind, lambda reader: function(inner.evaluate(reader)))

    def _compile_arithmetic(self, text: str, node: ast.BinOp) -> Operand:
        left, right = (self.convert(self.compile(side), "number") for side in (node.left, node.right))
        if (kind := _RESULT_KINDS.get((type(node.op), left.kind, right.kind))) is None:
            raise self.create_error(f"{text!r} has no meaning: {left.describe()}, and {right.describe()}.")
        function = _ARITHMETIC[type(node.op)]
        if left.literal is not None and right.literal is not None:
            return Operand.from_literal(text, float(function(np.float64(left.literal), right.literal)))

        def evaluate(reader: ColumnReader) -> Any:
            return apply_arithmetic(
                function, *(to_intervals(side.evaluate(reader)) for side in (left, right))
            )

        return Operand(text, kind, evaluate)

    def convert(self, operand: Operand, kind: str) -> Operand:
        """Return `operand` as `kind` if it is text that can represent that kind, and else unchanged."""
        if operand.kind != "category" or kind == "category":
            return operand
        if isinstance(operand.literal, str):
            if kind == "number":
                return operand
            try:
                return Operand.from_literal(operand.text, parse_seconds(operand.literal, kind), kind)
            except ValueError as error:
                raise self.create_error(str(error)) from None

        def evaluate(reader: ColumnReader) -> Numbers:
            try:
                return convert_names(operand.evaluate(reader))
            except ValueError as error:
                raise self.create_error(f"{operand.text} is used as a number, but {error}") from None

        return Operand(operand.text, kind, evaluate, operand.column) if kind == "number" else operand

    def unify(self, left: Operand, right: Operand) -> tuple[Operand, Operand]:
        """Return the operands of a comparison as one kind. If only one is a literal, it is `right`."""
        left, right = self.convert(left, right.kind), self.convert(right, left.kind)
        if left.kind != right.kind:
            hint = (
                " Dates, times and durations are quoted." if "category" not in (left.kind, right.kind) else ""
            )
            raise self.create_error(
                f"{left.describe()} and {right.describe()}, so they cannot be compared.{hint}"
            )
        missing_value = self._index.schema.missing_value
        is_feature = left.column is not None and left.column.role == "feature" and left.kind == "number"
        if is_feature and missing_value is not None and right.literal == missing_value:
            raise self.create_error(
                f"{left.text} is compared with {right.text}, which was read as missing. Use isna()."
            )
        return left, right
