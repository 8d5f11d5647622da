"""From the text of a cell to Python, as IPython itself would take it."""

import ast
import functools
import re
import sys
from typing import Any

from arrkernel.frontend.fragments import ANNOTATIONS_FLAG
from arrkernel.frontend.syntax import at, call, load
from arrkernel.runtime.cells import Cell

_BLANK_LINES = re.compile(r"(?:[^\S\n]*\n)*")


def prepared(
    shell: Any, text: str, outputs: frozenset[str] | None, may_await: bool = False
) -> tuple[Cell, bool]:
    """The cell, and whether its last expression should go undisplayed."""
    settings = shell.compile.flags, shell.ast_node_interactivity, tuple(shell.ast_transformers)
    cell, is_silent = _prepared(shell, text, outputs, may_await, settings)
    if shell.compile.get_code_name(text, cell.source, _prompt_number(shell)) == cell.file:
        shell.compile.cache(cell.source, _prompt_number(shell), text)  # For "Cell In[n]".
    return cell, is_silent


@functools.lru_cache(maxsize=64)
def _prepared(
    shell: Any,
    text: str,
    outputs: frozenset[str] | None,
    may_await: bool,
    settings: tuple[Any, ...],
) -> tuple[Cell, bool]:
    plain = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    blank = _BLANK_LINES.match(plain)[0]  # type: ignore[index]
    # IPython drops blank lines at the top, and we count lines as the user sees them.
    source = "\n" * blank.count("\n") + shell.transform_cell(plain[len(blank) :])
    file = shell.compile.cache(source, _prompt_number(shell), text)
    tree = shell.transform_ast(compile(source, file, "exec", ast.PyCF_ONLY_AST))
    mode = shell.ast_node_interactivity
    tree.body = _displaying(tree.body, mode)
    is_silent = mode == "none" or shell.displayhook.semicolon_at_end_of_expression(source)
    flags = shell.compile.flags & ANNOTATIONS_FLAG | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT * may_await
    return Cell(source, file, tree, flags, outputs), bool(is_silent)


def _prompt_number(shell: Any) -> int:
    return shell.displayhook.prompt_count


def _displaying(body: list[ast.stmt], mode: str) -> list[ast.stmt]:
    """A cell's value is its last expression. IPython can be set to display more than that."""
    match body[-1:], mode:
        case (
            [ast.Assign(targets=[ast.Name(id=name)]) | ast.AugAssign(target=ast.Name(id=name))],
            "last_expr_or_assign",
        ):
            return [*body, at(body[-1], ast.Expr(load(name)))]
        case _, "all":
            module = lambda: call(load("__import__"), ast.Constant(sys.__name__))
            hook = lambda: ast.Attribute(module(), "displayhook", ast.Load())
            shown = lambda node: at(node, ast.Expr(call(hook(), node.value)))
            return [shown(s) if isinstance(s, ast.Expr) else s for s in body[:-1]] + body[-1:]
    return body
