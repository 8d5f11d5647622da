"""Expressions. Operators, indexing and most calls are the library's; this is the rest of syntax."""

from __future__ import annotations

import ast
import enum
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from arrkernel import ir, library
from arrkernel.errors import CompileError
from arrkernel.frontend import comprehensions, iteration, limits, objects, widening
from arrkernel.frontend.advice import Opaque
from arrkernel.frontend.branches import branch, distribute
from arrkernel.frontend.inputs import MAPPINGS
from arrkernel.frontend.source import FunctionNode
from arrkernel.frontend.state import Live
from arrkernel.frontend.syntax import is_template
from arrkernel.frontend.values import Closure
from arrkernel.ir import FALSE, Atom, Const
from arrkernel.library import Either, Scalar, Tensor, WouldRaise

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_NAMES = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.LShift: "lshift",
    ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_NOUNS = {
    ast.JoinedStr: "an f-string",
    ast.Set: "a set",
    ast.SetComp: "a set",
    ast.GeneratorExp: "a generator that is kept for later",
}


def evaluate(ev: Evaluator, node: ast.expr) -> Any:
    match node:
        case ast.Name():
            return ev.lookup(node.id)
        case ast.Constant():
            return node.value
        case ast.BinOp():
            return combine(ev, node.op, ev.evaluate(node.left), ev.evaluate(node.right))
        case ast.Subscript():
            parts = [ev.evaluate(node.value), ev.evaluate(node.slice)]
            return get_item(ev, *parts)
        case ast.Attribute():
            return get_attribute(ev, ev.evaluate(node.value), node.attr)
        case ast.Call():
            return _call(ev, node)
        case ast.Tuple():
            return tuple(_spread(ev, node.elts))
        case ast.List():
            return ev.own(_spread(ev, node.elts))
        case ast.Slice():
            ends = node.lower, node.upper, node.step
            return slice(*(end and ev.evaluate(end) for end in ends))
        case ast.UnaryOp(op=ast.Not()):
            return library.scalar(bool, [condition(ev, node)])
        case ast.UnaryOp():
            return ev.apply(_function(node.op), [ev.evaluate(node.operand)])
        case ast.Compare():
            return _compare(ev, ev.evaluate(node.left), node.ops, node.comparators)
        case ast.BoolOp():
            return _either_or(ev, node.op, node.values)
        case ast.IfExp():
            test = ev.condition(node.test)
            return branch(
                ev, test, lambda: ev.evaluate(node.body), lambda: ev.evaluate(node.orelse)
            )
        case ast.NamedExpr():
            value = ev.evaluate(node.value)
            ev.write(node.target.id, value)
            return value
        case ast.Lambda():
            return closure(ev, node)
        case ast.Dict():
            return _dict(ev, node)
        case ast.ListComp():
            return ev.own(comprehensions.unrolled(ev, node))
        case ast.DictComp():
            return ev.own(dict(comprehensions.unrolled(ev, node)))
    noun = "a t-string" if is_template(node) else _NOUNS.get(type(node), "this kind of expression")
    raise CompileError(f"{noun} does not compile")


def get_item(ev: Evaluator, container: Any, key: Any) -> Any:
    return ev.given(container, lambda chosen: objects.get_item(ev, chosen, key))


def get_attribute(ev: Evaluator, value: Any, name: str) -> Any:
    return ev.given(value, lambda chosen: objects.get_attribute(ev, chosen, name))


def closure(ev: Evaluator, node: FunctionNode) -> Closure:
    given = node.args
    positional = given.posonlyargs + given.args
    pairs = [*zip(positional[len(positional) - len(given.defaults) :], given.defaults)]
    pairs += [pair for pair in zip(given.kwonlyargs, given.kw_defaults) if pair[1]]  # type: ignore[misc]
    return Closure(node, ev.frame, {name.arg: ev.evaluate(value) for name, value in pairs})


# Truth


def condition(ev: Evaluator, node: ast.expr) -> Atom:
    """The truth of an expression, which need not have one type for that."""
    match node:
        case ast.UnaryOp(op=ast.Not()):
            return ev.b.op("not", ev.condition(node.operand))
        case ast.BoolOp():
            return _all_or_any(ev, isinstance(node.op, ast.And), node.values)
    return truth(ev, evaluate(ev, node))


def _all_or_any(ev: Evaluator, is_all: bool, operands: Sequence[ast.expr]) -> Atom:
    holds = ev.condition(operands[0])
    for operand in operands[1:]:
        test = lambda operand=operand: library.scalar(bool, [ev.condition(operand)])
        goes_on = holds if is_all else ev.b.op("not", holds)
        if ev.b.decided(goes_on) == FALSE:
            break
        following = library.truth(ev, branch(ev, goes_on, test))
        holds = ev.b.op("and" if is_all else "or", holds, following)
    return holds


def truth(ev: Evaluator, value: Any) -> Atom:
    def of(value: Any) -> Any:
        if library.is_number(value) or isinstance(value, (Tensor, library.Range)):
            return library.scalar(bool, [library.truth(ev, value)])
        if isinstance(value, Live):
            kind = type(value.value)
            if kind in (list, *MAPPINGS):
                return objects.length_of(ev, value) > 0
            if hasattr(kind, "__bool__") or hasattr(kind, "__len__"):
                raise objects.refusal(value, "testing")
        return bool(value)

    answer = ev.given(value, of)
    return answer.parts[0] if isinstance(answer, Scalar) else Const(answer, ir.BOOL)


def _either_or(ev: Evaluator, op: ast.boolop, operands: Sequence[ast.expr]) -> Any:
    first = ev.evaluate(operands[0])
    if len(operands) == 1:
        return first
    arms = [lambda: first, lambda: _either_or(ev, op, operands[1:])]
    return branch(ev, truth(ev, first), *(arms if isinstance(op, ast.Or) else arms[::-1]))


# Operators


def _function(op: ast.AST, prefix: str = "") -> Callable[..., Any]:
    return getattr(operator, f"__{prefix}{_NAMES[type(op)]}__")


def combine(ev: Evaluator, op: ast.AST, left: Any, right: Any, in_place: bool = False) -> Any:
    function = _function(op, "i" * in_place)
    if isinstance(left, (tuple, list)) or isinstance(right, (tuple, list)):
        found = _combine_sequences(ev, op, left, right, in_place)
        if found is not None:
            return found
    if in_place and isinstance(left, Live):
        raise objects.refusal(left, "updating")
    return widening.apply(ev, function, [left, right])


def _combine_sequences(ev: Evaluator, op: ast.AST, left: Any, right: Any, in_place: bool) -> Any:
    if in_place and type(left) is list:
        if not isinstance(op, ast.Add):
            raise CompileError("repeating a list in place does not compile")
        ev.mutable(left).extend(iteration.unpack(ev, right))
        return left
    if isinstance(op, ast.Add) and type(left) is type(right):
        return ev.own(left + right)
    for sequence, times in ((left, right), (right, left)):
        is_count = library.is_number(times) and library.type_of(times) in (int, bool)
        if isinstance(op, ast.Mult) and is_count:
            times = ev.known(times, "how often a list is repeated")
            if len(sequence) * times > limits.ITEMS:
                raise CompileError(f"there are over {limits.ITEMS} items here; use an array")
            return ev.own(sequence * times)
    return None


def _compare(ev: Evaluator, left: Any, ops: Sequence[ast.cmpop], nodes: Sequence[ast.expr]) -> Any:
    is_membership = isinstance(ops[0], (ast.In, ast.NotIn)) and len(ops) == 1
    if is_membership and isinstance(nodes[0], ast.Set) and not isinstance(left, Tensor):
        right = tuple(_spread(ev, nodes[0].elts))
    else:
        right = ev.evaluate(nodes[0])
    match ops[0]:
        case ast.Is() | ast.IsNot():
            result = distribute(ev, [left, right], lambda x, y: is_same(ev, x, y))
        case ast.In() | ast.NotIn():
            result = distribute(ev, [right, left], lambda x, y: objects.contains(ev, x, y))
        case op:
            result = combine(ev, op, left, right)
    if isinstance(ops[0], (ast.IsNot, ast.NotIn)):
        result = library.scalar(bool, [ev.b.op("not", truth(ev, result))])
    if len(ops) == 1:
        return result
    rest = lambda: _compare(ev, right, ops[1:], nodes[1:])
    return branch(ev, truth(ev, result), rest, lambda: result)


def is_same(ev: Evaluator, left: Any, right: Any) -> Any:
    for one, other in ((left, right), (right, left)):
        if type(one) is bool and isinstance(other, Scalar):
            return other.type is bool and ev.apply(operator.eq, [one, other])
    if left is right:
        return True
    if any(value is None or value is ... for value in (left, right)):
        return False
    kinds = objects.type_of(left), objects.type_of(right)
    if kinds[0] is not kinds[1] and Either not in kinds:
        return False
    if isinstance(left, (Tensor, Live)) and {left, right}.isdisjoint(ev.joined):
        variables = [*map(ev.inputs.variable_of, (left, right))]
        if all(variables):
            ev.guards.require(" is not ".join(map(str, variables)))
        return False
    if isinstance(left, (bool, type, enum.Enum)) or (callable(left) and library.is_known(left)):
        return False
    raise CompileError("whether these two are the same object is not known when compiling")


# Calls and displays


def _spread(ev: Evaluator, nodes: Sequence[ast.expr]) -> list[Any]:
    values = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += iteration.unpack(ev, ev.evaluate(node.value))
        else:
            values.append(ev.evaluate(node))
    return values


def _dict(ev: Evaluator, node: ast.Dict) -> dict[Any, Any]:
    entries = []
    for key, value in zip(node.keys, node.values):
        if key is None:
            entries += objects.entries_of(ev, ev.evaluate(value))
        else:
            entries.append((ev.known(ev.evaluate(key), "a key"), ev.evaluate(value)))
    return ev.own(dict(entries))


def _call(ev: Evaluator, node: ast.Call) -> Any:
    function = ev.evaluate(node.func)
    if comprehensions.reduces(function, node):
        return comprehensions.reduced(ev, function, node.args[0])
    if node.args and not isinstance(node.args[0], ast.Starred):
        args = [comprehensions.as_argument(ev, function, node.args[0]), *_spread(ev, node.args[1:])]
    else:
        args = _spread(ev, node.args)
    entries = []
    for keyword in node.keywords:
        if keyword.arg is None:
            entries += objects.entries_of(ev, ev.evaluate(keyword.value))
        else:
            entries.append((keyword.arg, ev.evaluate(keyword.value)))
    if len(dict(entries)) < len(entries):
        raise WouldRaise("a keyword argument is repeated")
    try:
        return ev.invoke(function, args, dict(entries))
    except Opaque as error:
        raise Opaque(error.function, ast.unparse(node.func)) from None
