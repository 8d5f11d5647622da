"""Finding the syntax tree of a function, and making sure that it is the code that would run."""

import __future__

import ast
import linecache
import os
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from types import CodeType
from typing import NamedTuple

from arrkernel.errors import CompileError

FunctionNode = ast.FunctionDef | ast.Lambda
# IPython's magics find the cell's variables by counting frames, wherever it is installed.
_PACKAGE_FOLDERS = ("site-packages", "dist-packages", os.path.join("", "IPython", "core", ""))


class Definition(NamedTuple):
    node: FunctionNode
    file: str
    lines: Sequence[str]


def definition_of(code: CodeType) -> Definition:
    """Raises `CompileError` if the source is missing, or has been edited since it was run."""
    return _definition_of(code, code.co_filename)


def is_installed(code: CodeType) -> bool:
    """Whether code belongs to Python or to an installed package, and so is not the user's."""
    file = code.co_filename
    return file.startswith(_library_folders()) or any(name in file for name in _PACKAGE_FOLDERS)


@cache
def _library_folders() -> tuple[str, ...]:
    return "<frozen ", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@lru_cache(maxsize=1024)
def _definition_of(code: CodeType, file: str) -> Definition:
    """Code objects from different files can be equal, so the file is part of the key."""
    if not linecache.getlines(file):
        raise CompileError(
            f"Python has kept no source for {code.co_name}(); define it in a cell or in a file"
        )
    found = _search(code, file)
    if found is None:
        linecache.checkcache(file)  # The module may have been edited and then reloaded.
        found = _search(code, file)
    if found is None:
        raise CompileError(
            f"the source of {code.co_name}() is not the code that runs; if {file} has been "
            "edited, reload it"
        )
    return found


def _search(code: CodeType, file: str) -> Definition | None:
    lines = linecache.getlines(file)
    module = _parse("".join(lines))
    for statement in module.body if module else ():
        if not _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            continue
        nodes = [node for node in ast.walk(statement) if _may_define(node, code)]
        # A notebook compiles each statement alone, and that gives other bytecode than a module.
        if nodes and module and (_yields([statement], code) or _yields(module.body, code)):
            return Definition(nodes[-1], file, lines)  # type: ignore[arg-type]
    return None


@lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except SyntaxError:
        return None


def _first_line(node: ast.stmt) -> int:
    return min([node.lineno, *(line.lineno for line in getattr(node, "decorator_list", ()))])


def _may_define(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        return node.name == code.co_name and _first_line(node) == code.co_firstlineno
    if not isinstance(node, ast.Lambda) or code.co_name != "<lambda>":
        return False
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    places = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    inside = [start <= first and last <= end for first, last in places]  # type: ignore[operator]
    # The instruction that returns may be placed at the whole lambda.
    return node.lineno == code.co_firstlineno and any(inside) and all(inside[:-1])


def _yields(statements: list[ast.stmt], code: CodeType) -> bool:
    """Whether compiling the statements gives this very code."""
    flags = code.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled = compile(ast.Module(statements, []), "", "exec", flags, dont_inherit=True)
    except SyntaxError:
        return False
    # pytest rewrites a test module's assertions, but not their meaning.
    is_rewritten = any("@pytest_ar" in each.co_names for each in (code, *_nested(code)))
    return is_rewritten or code in _nested(compiled)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
