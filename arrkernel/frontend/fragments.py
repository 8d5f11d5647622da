"""Code objects for the pieces of a cell or a function that CPython runs.

A *fragment* is a few statements, compiled under the user's file name and line numbers, so that
tracebacks, warnings and debuggers see the user's own code. A cell's fragment is module code, run in
the notebook's namespace. A function's locals live in closure cells, and each of its fragments is a
function over those cells.

Hidden temporaries are items of one `Temporaries` dictionary. Their last use pops them, so that they
die as early as Python's own temporaries do, and NumPy can still reuse their memory.
"""

import __future__

import ast
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

from arrkernel.frontend.names import (
    COMPREHENSIONS,
    SCOPES,
    blocks_of,
    is_hidden,
    usage_of_block,
    walk_scope,
)
from arrkernel.frontend.syntax import at, call, changed, load, method_call, rewritten

ANNOTATIONS_FLAG = __future__.annotations.compiler_flag
FELL_THROUGH = "\0the fragment did not return"
_PLACEHOLDER = "\0the temporaries"
_HOLDER = ".temporaries"  # A closure is sorted by name, and this comes first.
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_INSPECTS_ITS_FRAME = frozenset(["locals", "vars", "dir", "exec", "_getframe", "currentframe"])
# These look variables up by names in strings, as `eval`, pandas and numexpr do, or in a debugger.
_READS_BY_NAME = frozenset(["eval", "query", "evaluate", "breakpoint", "set_trace"])


class Temporaries(dict[str, Any]):
    """Hashed by identity, because it is a constant of code objects."""

    __slots__ = ()
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    @property
    def itself(self) -> "Temporaries":
        return self


def cell_fragment(
    statements: Sequence[ast.stmt],
    spent: frozenset[str],
    file: str,
    flags: int,
    temporaries: Temporaries,
) -> CodeType:
    """Module code. `spent` are the temporaries that nothing needs afterwards."""
    # The attribute keeps the compiler from warning that a string is indexed by a string.
    holder = lambda: ast.Attribute(ast.Constant(_PLACEHOLDER), "itself", ast.Load())
    body = _with_temporaries(statements, spent, holder)
    code = compile(ast.Module(body, []), file, "exec", flags, dont_inherit=True)
    return _with_constant(code, temporaries)


class FunctionFragments:
    """The fragments of one function. Each has the temporaries and then `variables` as its closure,
    and returns `FELL_THROUGH` unless the user's code returns."""

    def __init__(self, code: CodeType, definition: ast.FunctionDef | ast.Lambda) -> None:
        self._code = code
        self._arguments = definition.args
        if isinstance(definition, ast.Lambda):
            body: list[ast.stmt] = [at(definition.body, ast.Return(definition.body))]
        else:
            body = definition.body
        nodes = [node for statement in body for node in walk_scope(statement)]
        self._globals = sorted({n for g in nodes if isinstance(g, ast.Global) for n in g.names})
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        # Comprehensions are inlined, so their variables are among a code object's own.
        named = {*code.co_freevars, *_parameters(definition.args), *usage_of_block(body).binds}
        self.variables = tuple(sorted(own & named))
        self.shared = frozenset([*code.co_cellvars, *code.co_freevars, *self._globals])
        if not _READS_BY_NAME.isdisjoint(code.co_names):
            self.shared |= frozenset(self.variables)
        self.body: list[ast.stmt] = rewritten(body, self._simplify)
        self._place = definition

    def _simplify(self, node: ast.AST) -> ast.AST | None:
        """Spell out what depends on being in the function's own frame."""
        match node:
            case _ if isinstance(node, SCOPES):
                return node
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                return at(node, ast.Pass())
            case ast.AnnAssign(value=ast.expr() as value):
                return at(node, ast.Assign([node.target], rewritten(value, self._simplify)))
            case ast.Call(func=ast.Name(id="super"), args=[]) if "__class__" in self.variables:
                first = _parameters(self._arguments)[0]
                return at(node, call(node.func, load("__class__"), load(first)))
        return None

    def binder(self) -> CodeType:
        """Code with the function's signature and closure that returns a closure over `variables`.
        So CPython binds the arguments, and complains about them in its usual words."""
        parameters = _parameters(self._arguments)
        free = self._code.co_freevars
        own = [name for name in self.variables if name not in free and name not in parameters]
        everything = ast.Tuple([load(name) for name in self.variables], ast.Load())
        body: list[ast.stmt] = [ast.Return(ast.Lambda(_signature([]), everything))]
        body += [ast.Assign([ast.Name(name, ast.Store())], ast.Constant(None)) for name in own]
        unadorned = rewritten(
            changed(
                self._arguments, defaults=[], kw_defaults=[None] * self._code.co_kwonlyargcount
            ),
            lambda node: changed(node, annotation=None) if isinstance(node, ast.arg) else None,
        )
        return self._nested(unadorned, body, free, self._place)

    def fragment(self, statements: Sequence[ast.stmt], spent: frozenset[str]) -> CodeType:
        body = _with_temporaries(statements, spent, lambda: load(_HOLDER))
        body.append(at(statements[-1], ast.Return(ast.Constant(FELL_THROUGH))))
        return self._nested(_signature([]), body, (_HOLDER, *self.variables), statements[0])

    def _nested(
        self, signature: ast.arguments, body: list[ast.stmt], free: Sequence[str], place: ast.AST
    ) -> CodeType:
        """Compile a function inside another, whose parameters become its free variables."""
        original = self._code
        declarations: list[ast.stmt] = [ast.Nonlocal(list(free))] if free else []
        declarations += [ast.Global(self._globals)] if self._globals else []
        # A function that is declared global is its own qualified name, which those inside extend.
        name = original.co_qualname + " " * (original.co_qualname in free)
        inner = _function(name, signature, declarations + body)
        outer = at(place, _function("outer", _signature(free), [ast.Global([name]), inner]))
        flags = original.co_flags & ANNOTATIONS_FLAG
        code = compile(ast.Module([outer], []), original.co_filename, "exec", flags, True)
        for _ in range(2):
            code = next(part for part in code.co_consts if isinstance(part, CodeType))
        return code.replace(co_name=original.co_name)


def why_indivisible(code: CodeType, definition: ast.AST) -> str | None:
    """Why a function cannot be run as fragments, if it cannot."""
    if code.co_flags & _SUSPENDS:
        return "it is a generator or a coroutine; move the array work into a plain function"
    if inspectors := _INSPECTS_ITS_FRAME.intersection(code.co_names):
        return f"it uses `{min(inspectors)}`, which needs a frame of its own"
    is_method = "." in code.co_qualname.removesuffix(f"<locals>.{code.co_name}")
    for node in ast.walk(definition) if is_method else ():
        name = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "arg", "")
        if name and name.startswith("__") and not name.endswith("__"):
            return f"it uses the class-private name `{name}`; give that one leading underscore"
    return None


def _parameters(arguments: ast.arguments) -> list[str]:
    parts = [*arguments.posonlyargs, *arguments.args, arguments.vararg, *arguments.kwonlyargs]
    return [part.arg for part in [*parts, arguments.kwarg] if part]


def _signature(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _function(name: str, signature: ast.arguments, body: list[ast.stmt]) -> ast.FunctionDef:
    return ast.FunctionDef(name, signature, body, decorator_list=[], type_params=[])


def _with_temporaries(
    statements: Sequence[ast.stmt], spent: frozenset[str], holder: Callable[[], ast.expr]
) -> list[ast.stmt]:
    """The statements, with each hidden name replaced by an item of `holder()`."""
    trees = [list(ast.walk(statement)) for statement in statements]
    hidden = [[n for n in tree if isinstance(n, ast.Name) and is_hidden(n.id)] for tree in trees]
    uses = Counter(node.id for nodes in hidden for node in nodes if isinstance(node.ctx, ast.Load))
    body = []
    for statement, tree, nodes in zip(statements, trees, hidden):
        repeats = bool(blocks_of(statement)) or any(isinstance(n, COMPREHENSIONS) for n in tree)

        def as_item(node: ast.AST, repeats: bool = repeats) -> ast.AST | None:
            if not (isinstance(node, ast.Name) and is_hidden(node.id)):
                return None
            base, key = holder(), ast.Constant(node.id)
            is_last_use = node.id in spent and uses[node.id] == 1 and not repeats
            if is_last_use and isinstance(node.ctx, ast.Load):
                return at(node, method_call(base, "pop", key))
            return at(node, ast.Subscript(base, key, node.ctx))

        body.append(rewritten(statement, as_item) if nodes else statement)
    return body


def _with_constant(code: CodeType, temporaries: Temporaries) -> CodeType:
    constants = [
        _with_constant(constant, temporaries)
        if isinstance(constant, CodeType)
        else (temporaries if type(constant) is str and constant == _PLACEHOLDER else constant)
        for constant in code.co_consts
    ]
    is_same = all(new is old for new, old in zip(constants, code.co_consts))
    return code if is_same else code.replace(co_consts=tuple(constants))
