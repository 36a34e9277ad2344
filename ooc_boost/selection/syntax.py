"""Parsing the syntax of pandas' `query` into a Python syntax tree, which is never executed."""

import ast
import re
import warnings

from ooc_boost.errors import InputError

_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`(?:[^`]|``)*`|[&|@\n\r]""")
# As in pandas, & and | have the precedence of `and` and `or`.
_REPLACEMENTS = {"&": " and ", "|": " or ", "\n": " ", "\r": " "}


def parse_expression(text: str, flag: str) -> ast.expr:
    """Return the tree of `text`, the value of `flag`. Backticks and dotted names become `ast.Name` nodes."""
    prefix = "_" * (len(text) + 1)  # No name in `text` can start with it.
    quoted_names: dict[str, str] = {}

    def replace_token(match: re.Match[str]) -> str:
        token = match[0]
        if token == "@":
            raise InputError(f"{flag} {text!r} refers to a variable with @. Write its value instead.")
        if token.startswith("`"):
            placeholder = f"{prefix}{len(quoted_names)}"
            quoted_names[placeholder] = token[1:-1].replace("``", "`")
            return f" {placeholder} "
        return _REPLACEMENTS.get(token, token)

    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            tree = ast.parse(_TOKEN.sub(replace_token, text).strip(), mode="eval")
        return _NameResolver(quoted_names).resolve(tree.body)
    except SyntaxError as error:
        raise InputError(
            f"{flag} {text!r} is not a valid expression: {error.msg}. "
            "Compare with ==, quote text and dates, and put unusual column names in backticks."
        ) from None
    except RecursionError, MemoryError:
        raise InputError(f"The expression of {flag} is nested too deeply. Simplify it.") from None


def list_names(tree: ast.expr) -> list[str]:
    """Return the distinct names in `tree` that may be columns."""
    functions = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in functions)
    return list(dict.fromkeys(names))


class _NameResolver(ast.NodeTransformer):
    def __init__(self, quoted_names: dict[str, str]) -> None:
        self._quoted_names = quoted_names

    def resolve(self, node: ast.expr) -> ast.expr:
        resolved: ast.expr = self.visit(node)
        return resolved

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Name(self._quoted_names.get(node.id, node.id))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        """The fields of a struct are columns with dotted names."""
        parent = self.resolve(node.value)
        if isinstance(parent, ast.Name):
            return ast.Name(f"{parent.id}.{node.attr}")
        return ast.Attribute(parent, node.attr)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func
        if isinstance(function, ast.Attribute):
            function = ast.Attribute(self.resolve(function.value), function.attr)
        return ast.Call(function, list(map(self.resolve, node.args)), list(map(self.visit, node.keywords)))
