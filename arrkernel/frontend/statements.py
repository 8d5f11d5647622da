"""Statements and blocks. A jump sets flags, and what it would skip runs only if they are clear."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.frontend import expressions, iteration, loops, matching, objects
from arrkernel.frontend.branches import branch, nothing
from arrkernel.frontend.interface import UNBOUND
from arrkernel.frontend.names import usage_of_block
from arrkernel.frontend.state import FINISHED, LEAVING, RESULT, STOPPED
from arrkernel.ir import FALSE, TRUE, Const
from arrkernel.library import Either, Tensor, WouldRaise, type_of

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_ERRORS = ("all", "divide", "over", "under", "invalid")
_NOUNS = {
    ast.Import: "an import",
    ast.ImportFrom: "an import",
    ast.AnnAssign: "annotating a global",
    ast.ClassDef: "a class definition",
    ast.TypeAlias: "a type statement",
    ast.Try: "a try statement",
    ast.With: "a with statement",
}


def run_block(ev: Evaluator, block: Sequence[ast.stmt], start: int = 0) -> None:
    for position in range(start, len(block)):
        leaving, statement = ev.flag(LEAVING), block[position]
        if leaving != FALSE:
            branch(ev, leaving, nothing, lambda at=position: _resume(ev, block, at))  # type: ignore[misc]
            return
        if not isinstance(statement, ast.If):
            with ev.executing(statement):
                _execute(ev, statement)
        elif _run_if(ev, statement, block, position + 1):
            return


def _resume(ev: Evaluator, block: Sequence[ast.stmt], position: int) -> None:
    ev.clear_jumps()
    run_block(ev, block, position)


def _run_if(ev: Evaluator, node: ast.If, block: Sequence[ast.stmt], following: int) -> bool:
    """Where one arm ends in a jump, the rest of the block joins the other. Says if it did."""
    with ev.executing(node):
        test = ev.b.decided(ev.condition(node.test))
    takes_rest = not isinstance(test, Const) and (_jumps(node.body) or _jumps(node.orelse))

    def arm(statements: Sequence[ast.stmt]) -> None:
        with ev.executing(node):
            run_block(ev, statements)
        if takes_rest:
            run_block(ev, block, following)

    with ev.at(ev.frame.span(node.lineno)), ev.blaming(node):
        branch(ev, test, lambda: arm(node.body), lambda: arm(node.orelse))
    return takes_rest


def _jumps(block: Sequence[ast.stmt]) -> bool:
    """Whether the end of a block is never reached."""
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _jumps(last.body) and _jumps(last.orelse)
    return isinstance(last, (ast.Return, ast.Break, ast.Continue))


def _execute(ev: Evaluator, node: ast.stmt) -> None:
    match node:
        case ast.Assign():
            value = ev.evaluate(node.value)
            for target in node.targets:
                bind(ev, target, value)
        case ast.AugAssign():
            _update(ev, node)
        case ast.Expr():
            ev.evaluate(node.value)
        case ast.For():
            loops.run_for(ev, node)
        case ast.While():
            loops.run_while(ev, node)
        case ast.Return():
            ev.assign((ev.frame, RESULT), node.value and ev.evaluate(node.value))
            for flag in (LEAVING, STOPPED, FINISHED):
                ev.set_flag(flag, TRUE)
        case ast.Break():
            ev.set_flag(LEAVING, TRUE)
            ev.set_flag(STOPPED, TRUE)
        case ast.Continue():
            ev.set_flag(LEAVING, TRUE)
        case ast.Assert():
            if __debug__:
                ev.require(ev.condition(node.test), "an assertion fails")
        case ast.Raise():
            raise WouldRaise("an exception is raised")
        case ast.FunctionDef(type_params=[_, *_]) if _uses_type_parameters(node):
            raise CompileError("defining a function that uses its type parameters does not compile")
        case ast.FunctionDef(decorator_list=[]):
            ev.write(node.name, expressions.closure(ev, node))
        case ast.FunctionDef():
            raise CompileError("defining a decorated function does not compile")
        case ast.AnnAssign() if ev.functions or getattr(node.target, "id", "") in ev.frame.names:
            if node.value:
                bind(ev, node.target, ev.evaluate(node.value))
        case ast.Import() | ast.ImportFrom(level=0) if ev.functions:
            _import(ev, node)
        case ast.With(items=[ast.withitem(context_expr=ast.Call(args=[]), optional_vars=None)]):
            _with_errstate(ev, node)
        case ast.Match():
            matching.run_cases(ev, ev.evaluate(node.subject), node.cases)
        case ast.Delete():
            for target in node.targets:
                _delete(ev, target)
        case ast.Pass() | ast.Global() | ast.Nonlocal():
            pass
        case _:
            raise CompileError(f"{_NOUNS.get(type(node), 'this statement')} does not compile")


def _uses_type_parameters(node: Any) -> bool:
    """Outside its annotations, which are never evaluated."""
    return any(each.name in usage_of_block(node.body).reads for each in node.type_params)


def bind(ev: Evaluator, target: ast.expr, value: Any) -> None:
    with ev.within(target):
        match target:
            case ast.Name():
                ev.write(target.id, value)
            case ast.Subscript():
                _set_item(ev, ev.evaluate(target.value), ev.evaluate(target.slice), value)
            case ast.Attribute():
                _set_attribute(ev, ev.evaluate(target.value), target.attr, value)
            case ast.Tuple() | ast.List():
                targets = target.elts
                values = ev.given(value, lambda chosen: _match(ev, targets, chosen))
                for each, item in zip(targets, values):
                    bind(ev, each.value if isinstance(each, ast.Starred) else each, item)


def _match(ev: Evaluator, targets: Sequence[ast.expr], value: Any) -> tuple[Any, ...]:
    """One value for each target, of which one may be starred."""
    before = next((k for k, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    if before is None:
        return tuple(iteration.unpack(ev, value, len(targets)))
    values = iteration.unpack(ev, value)
    end = len(values) - (len(targets) - before - 1)
    if end < before:
        raise WouldRaise("there are too few values to unpack")
    return *values[:before], ev.own(values[before:end]), *values[end:]


def _set_item(ev: Evaluator, container: Any, key: Any, value: Any) -> None:
    wide = ev.widened.get(value) if isinstance(value, Either) else None
    is_real_array = isinstance(container, Tensor) and container.dtype.kind == "f"
    if wide is not None and is_real_array and container.dtype == type_of(wide):
        value = wide
    ev.given(container, lambda chosen: objects.set_item(ev, chosen, key, value))


def _set_attribute(ev: Evaluator, target: Any, name: str, value: Any) -> None:
    ev.given(target, lambda chosen: objects.set_attribute(ev, chosen, name, value))


def _update(ev: Evaluator, node: ast.AugAssign) -> None:
    def updated(old: Any) -> Any:
        change = ev.evaluate(node.value)
        return ev.given(old, lambda x: expressions.combine(ev, node.op, x, change, in_place=True))

    match target := node.target:
        case ast.Name():
            ev.write(target.id, updated(ev.evaluate(target)))
        case ast.Subscript():
            container, key = ev.evaluate(target.value), ev.evaluate(target.slice)
            _set_item(ev, container, key, updated(expressions.get_item(ev, container, key)))
        case ast.Attribute():
            owner = ev.evaluate(target.value)
            old = expressions.get_attribute(ev, owner, target.attr)
            _set_attribute(ev, owner, target.attr, updated(old))


def _delete(ev: Evaluator, target: ast.expr) -> None:
    match target:
        case ast.Name():
            ev.read(ev.frame.place(target.id))
            ev.write(target.id, UNBOUND)
        case ast.Tuple() | ast.List():
            for each in target.elts:
                _delete(ev, each)
        case _:
            raise CompileError("deleting an item or an attribute does not compile")


def _import(ev: Evaluator, node: ast.Import | ast.ImportFrom) -> None:
    """Importing a module that is loaded only binds names."""

    def loaded(name: str) -> Any:
        modules = ev.inputs.namespace(sys.modules, ev.guards.constant(sys.modules))
        module = ev.inputs.original((modules, name))
        if not isinstance(module, ModuleType):
            raise CompileError(f"{name} has yet to be imported; import it outside the function")
        return module

    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            value = objects.get_attribute(ev, loaded(node.module or ""), alias.name)
        else:
            value = loaded(alias.name)
            value = value if alias.asname else loaded(alias.name.partition(".")[0])
        ev.write(alias.asname or alias.name.partition(".")[0], value)


def _with_errstate(ev: Evaluator, node: ast.With) -> None:
    """Compiled code never warns, so silencing NumPy's warnings changes nothing."""
    manager: Any = node.items[0].context_expr
    is_silencing = all(
        keyword.arg in _ERRORS and getattr(keyword.value, "value", None) == "ignore"
        for keyword in manager.keywords
    )
    if not is_silencing or ev.evaluate(manager.func) is not np.errstate:
        raise CompileError("a with statement does not compile")
    ev.run(node.body)
