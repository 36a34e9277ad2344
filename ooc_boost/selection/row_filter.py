"""Compiling an expression in the syntax of pandas' `query`, and finding the rows for which it is true."""

import ast
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

import numpy as np

from ooc_boost.data.batch import Strings, Targets
from ooc_boost.errors import InputError
from ooc_boost.kernels.jit import Array
from ooc_boost.selection.columns import ColumnIndex, ColumnReader, ColumnReference
from ooc_boost.selection.operands import Operand, OperandCompiler
from ooc_boost.selection.operations import (
    FALSE,
    NULL,
    SIGNIFICANT_DIGITS,
    TRUE,
    UNDECIDED,
    Intervals,
    Numbers,
    Operator,
    Text,
    Truth,
    compare_numbers,
    compare_text,
    match_numbers,
    match_text,
)
from ooc_boost.selection.syntax import parse_expression

# Each comparison, and its equivalent for swapped operands.
_COMPARISONS: dict[type, tuple[Operator, Operator]] = {
    ast.Eq: (operator.eq, operator.eq),
    ast.NotEq: (operator.ne, operator.ne),
    ast.Lt: (operator.lt, operator.gt),
    ast.LtE: (operator.le, operator.ge),
    ast.Gt: (operator.gt, operator.lt),
    ast.GtE: (operator.ge, operator.le),
}
_BETWEEN_OPERATORS: dict[object, list[ast.cmpop]] = {
    "both": [ast.LtE(), ast.LtE()],
    "neither": [ast.Lt(), ast.Lt()],
    "left": [ast.LtE(), ast.Lt()],
    "right": [ast.Lt(), ast.LtE()],
}
_TEMPORARY_COLUMN_COUNT = 24  # of float64, while one operation is evaluated

type _Evaluator = Callable[[ColumnReader], Truth]


class RowFilter:
    """The expression `text` of the setting `flag`, over the columns of `index`. Thread-safe."""

    def __init__(self, text: str, flag: str, index: ColumnIndex) -> None:
        self.text = text
        self.flag = flag
        operands = OperandCompiler(index, flag)
        tree = parse_expression(text, flag)
        try:
            with np.errstate(all="ignore"):
                self._condition = _ConditionCompiler(operands).compile(tree)
        except RecursionError:
            raise InputError(f"The expression of {flag} is nested too deeply. Simplify it.") from None
        self.columns = list(operands.columns.values())
        operation_count = sum(isinstance(node, ast.BinOp) for node in ast.walk(tree))
        self.bytes_per_row = 8 * (_TEMPORARY_COLUMN_COUNT + len(self.columns) + 2 * operation_count)

    def select_rows(
        self, reader: ColumnReader, locate: Callable[[int], str], row_mask: Array | None = None
    ) -> Array:
        """Return bool[rows]: where the expression is true. `locate` describes a row for an error.

        Rows outside `row_mask` need not be decidable.
        """
        with np.errstate(all="ignore"):
            truth = self._condition.estimate(reader)
            if truth.low < TRUE == truth.high:
                truth = self._condition.evaluate(reader)
        is_selected = np.broadcast_to(truth.low == TRUE, reader.row_count)
        is_undecided = (truth.high == TRUE) & ~is_selected & (True if row_mask is None else row_mask)
        if is_undecided.any():
            row = int(is_undecided.argmax())
            values = ", ".join(
                f"{column.name!r} is {numbers.values[row]:.9g}"
                for column in self.columns
                if isinstance(numbers := reader.read(column), Numbers)
            )
            raise InputError(
                f"{locate(row)}: {self.flag} {self.text!r} cannot be decided{values and ' where '}{values}. "
                f"Numbers are kept to {SIGNIFICANT_DIGITS} significant digits, and integers below 2^53, and "
                "the result depends on the digits beyond. Compare a column with a shorter number, compute "
                "the condition as a column of the sources, or ingest large ids as categories and quote them."
            )
        return is_selected


@dataclass(frozen=True)
class _Condition:
    evaluate: _Evaluator  # for each row
    estimate: _Evaluator  # bounds for all rows at once, from the reader's probes


class _ProbeReader(ColumnReader):
    """Gives `probe` for the only column of a condition."""

    def __init__(self, column: ColumnReference, probe: Numbers | Text) -> None:
        super().__init__(0)
        self._columns[column] = probe

    @property
    def targets(self) -> Targets:
        return Targets()

    def _read_feature(self, column: ColumnReference) -> tuple[Array, Strings]:
        raise KeyError(column.name)


def _create_leaf(evaluate: _Evaluator, subject: Operand, others: Sequence[Operand] = ()) -> _Condition:
    """Return a condition on `subject` and `others`. It has an estimate if those are a column and literals."""
    column = subject.column
    if column is None or any(other.literal is None for other in others):
        return _Condition(evaluate, lambda _: UNDECIDED)
    literals = np.array([other.literal for other in others if isinstance(other.literal, float)])

    def estimate(reader: ColumnReader) -> Truth:
        if (probe := reader.read_probe(column, literals)) is None:
            return UNDECIDED
        truth = evaluate(_ProbeReader(column, probe))
        return Truth(truth.low.min(), truth.high.max())

    return _Condition(evaluate, estimate)


def _negate(condition: _Condition) -> _Condition:
    return _Condition(
        lambda reader: condition.evaluate(reader).negate(), lambda reader: condition.estimate(reader).negate()
    )


def _combine(conditions: Sequence[_Condition], *, is_conjunction: bool) -> _Condition:
    function, final_value = (np.minimum, FALSE) if is_conjunction else (np.maximum, TRUE)

    def evaluate(reader: ColumnReader) -> Truth:
        truths = (condition.evaluate(reader) for condition in conditions)
        return reduce(lambda left, right: left.combine(right, function), truths)

    def estimate(reader: ColumnReader) -> Truth:
        truth = Truth(TRUE - final_value, TRUE - final_value)
        for condition in conditions:
            truth = truth.combine(condition.estimate(reader), function)
            if truth.low == truth.high == final_value:
                break
        return truth

    return _Condition(evaluate, estimate)


class _ConditionCompiler:
    def __init__(self, operands: OperandCompiler) -> None:
        self._operands = operands

    def compile(self, node: ast.expr) -> _Condition:
        match node:
            case ast.BoolOp():
                conditions = list(map(self.compile, node.values))
                return _combine(conditions, is_conjunction=isinstance(node.op, ast.And))
            case ast.UnaryOp(op=ast.Not() | ast.Invert()):
                return _negate(self.compile(node.operand))
            case ast.Compare():
                pairs = zip(node.ops, pairwise([node.left, *node.comparators]), strict=True)
                conditions = [self._compile_comparison(comparison, *pair) for comparison, pair in pairs]
                return _combine(conditions, is_conjunction=True)
            case ast.Call(func=ast.Attribute(value=subject, attr=method)):
                if condition := self._compile_method(subject, method, node):
                    return condition
        return self._compile_boolean(node)

    def _compile_method(self, subject: ast.expr, method: str, call: ast.Call) -> _Condition | None:
        match method, [*call.args, *(keyword.value for keyword in call.keywords if method != "between")]:
            case "isna" | "isnull", []:
                return self._compile_missing_test(subject)
            case "notna" | "notnull", []:
                return _negate(self._compile_missing_test(subject))
            case "isin", [items]:
                return self._compile_comparison(ast.In(), subject, items)
            case "between", [low, high, *rest]:
                options = [
                    *rest,
                    *(item.value if item.arg == "inclusive" else None for item in call.keywords),
                ]
                match options or [ast.Constant("both")]:
                    case [ast.Constant(value=inclusive)] if inclusive in _BETWEEN_OPERATORS:
                        return self.compile(ast.Compare(low, _BETWEEN_OPERATORS[inclusive], [subject, high]))
        return None

    def _compile_comparison(
        self, comparison: ast.cmpop, left_node: ast.expr, right_node: ast.expr
    ) -> _Condition:
        if isinstance(comparison, ast.Is | ast.IsNot):
            raise self._operands.create_error("'is' cannot compare columns. Use == or COLUMN.isna().")
        if isinstance(left_node, ast.List | ast.Tuple | ast.Set) and isinstance(right_node, ast.Name):
            left_node, right_node = right_node, left_node
        is_list = isinstance(right_node, ast.List | ast.Tuple | ast.Set)
        if isinstance(comparison, ast.In | ast.NotIn) or (
            is_list and isinstance(comparison, ast.Eq | ast.NotEq)
        ):
            condition = self._compile_membership(left_node, right_node)
            return condition if isinstance(comparison, ast.In | ast.Eq) else _negate(condition)
        function, swapped_function = _COMPARISONS[type(comparison)]
        left, right = map(self._operands.compile, (left_node, right_node))
        if left.literal is not None:
            left, right, function = right, left, swapped_function
        self._require_column(left)
        left, right = self._operands.unify(left, right)
        compare = compare_text if left.kind == "category" else compare_numbers
        return _create_leaf(
            lambda reader: compare(function, left.evaluate(reader), right.evaluate(reader)), left, [right]
        )

    def _require_column(self, operand: Operand) -> None:
        if operand.literal is not None:
            raise self._operands.create_error(
                f"the condition on {operand.text} has no column. Write column names without quotes, "
                "or in backticks."
            )

    def _compile_membership(self, subject_node: ast.expr, items_node: ast.expr) -> _Condition:
        operands = self._operands
        subject = operands.compile(subject_node)
        self._require_column(subject)
        nodes = items_node.elts if isinstance(items_node, ast.List | ast.Tuple | ast.Set) else [items_node]
        items = list(map(operands.compile, nodes))
        if any(item.literal is None for item in items) or len({item.kind for item in items}) > 1:
            raise operands.create_error(
                "'in' needs a list of numbers or of quoted text, such as ('DE', 'FR')."
            )
        pairs = [operands.unify(subject, item) for item in items]
        subject = pairs[0][0] if pairs else subject
        items = [item for _, item in pairs]
        if subject.kind == "category":
            return _create_leaf(
                lambda reader: match_text(
                    subject.evaluate(reader), [item.evaluate(reader) for item in items]
                ),
                subject,
                items,
            )
        literals = np.array([item.literal for item in items], np.float64)

        def evaluate(reader: ColumnReader) -> Truth:
            if not isinstance(numbers := subject.evaluate(reader), Intervals):
                return match_numbers(numbers, literals)
            truths = (compare_numbers(operator.eq, numbers, item.evaluate(reader)) for item in items)
            return reduce(lambda left, right: left.combine(right, np.maximum), truths, Truth(FALSE, FALSE))

        return _create_leaf(evaluate, subject, items)

    def _compile_missing_test(self, node: ast.expr) -> _Condition:
        subject = self._operands.compile(node)
        if subject.column is None:
            raise self._operands.create_error(f"isna() and notna() apply to a column, not to {subject.text}.")
        if subject.column.absent_is_zero:
            raise self._operands.create_error(
                f"the missing values of {subject.text} cannot be told from zeros, since the data was read "
                "with --absent zero. Compare it with 0."
            )

        def evaluate(reader: ColumnReader) -> Truth:
            values = subject.evaluate(reader)
            return Truth.from_booleans(
                values.codes < 0 if isinstance(values, Text) else np.isnan(values.values)
            )

        return _create_leaf(evaluate, subject)

    def _compile_boolean(self, node: ast.expr) -> _Condition:
        """A missing boolean is neither true nor false, as in pandas' nullable type."""
        subject = self._operands.convert(self._operands.compile(node), "number")
        message = f"{subject.text} is not a condition or a boolean column. Compare it with a value."
        if subject.column is None or subject.kind != "number":
            raise self._operands.create_error(message)

        def evaluate(reader: ColumnReader) -> Truth:
            values = subject.evaluate(reader).values
            is_missing = np.isnan(values)
            if not np.all(is_missing | (values == 0) | (values == 1)):
                raise self._operands.create_error(message)
            truth = np.where(is_missing, NULL, (values == 1) * TRUE)
            return Truth(truth, truth)

        return _Condition(evaluate, lambda _: UNDECIDED)
