"""Making and changing syntax trees. The user's own trees are shared, so they are never mutated."""

import ast
import copy
from collections.abc import Callable
from typing import Any


def is_template(node: ast.AST) -> bool:
    """Whether this is a t-string."""
    return type(node).__name__ == "TemplateStr"


def changed[Node: ast.AST](node: Node, **fields: Any) -> Node:
    """A shallow copy of a node, at the same place in the source, with other fields."""
    kept = {name: getattr(node, name) for name in node._fields if hasattr(node, name)}
    return ast.copy_location(type(node)(**kept | fields), node)


def rewritten(node: Any, rule: Callable[[ast.AST], ast.AST | None]) -> Any:
    """Replace each node for which `rule` gives another, without looking inside either."""
    if isinstance(node, list):
        items = [rewritten(item, rule) for item in node]
        return node if all(new is old for new, old in zip(items, node)) else items
    if not isinstance(node, ast.AST):
        return node
    if (replacement := rule(node)) is not None:
        return replacement
    fields = {}
    for name, old in ast.iter_fields(node):
        if (new := rewritten(old, rule)) is not old:
            fields[name] = new
    return changed(node, **fields) if fields else node


def at[Node: ast.AST](place: ast.AST, node: Node) -> Node:
    """Put a new node, and the new nodes inside it, where `place` is in the source."""
    pending: list[ast.AST] = [node]
    while pending:
        part = pending.pop()
        if not hasattr(part, "lineno"):
            ast.copy_location(part, place)
            pending += ast.iter_child_nodes(part)
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def call(function: ast.expr, *arguments: ast.expr) -> ast.Call:
    return ast.Call(function, list(arguments), [])


def method_call(receiver: ast.expr, method: str, *arguments: ast.expr) -> ast.Call:
    return call(ast.Attribute(receiver, method, ast.Load()), *arguments)


def in_context[Node: ast.AST](node: Node, context: ast.expr_context) -> Node:
    other = copy.copy(node)
    other.ctx = context  # type: ignore[attr-defined]
    return other
