"""Splitting a statement that cannot be compiled, so that most of it can.

Its operands move into statements of their own, which bind hidden temporaries:

    y = a * 2 + rng.random(n) * b          tmp.1 = a * 2
                                           tmp.2 = rng.random(n)
                                           tmp.3 = tmp.2 * b
                                           y = tmp.1 + tmp.3

Regions then form around the piece that has to be Python. The pieces keep Python's order of
evaluation and their places in the source. A call may rebind a variable that stands to its left,
so such a variable is *pinned*: it is read into a temporary first. Conditional expressions become
`if` statements, and comprehensions become loops.
"""

import ast
from collections.abc import Container, Sequence
from typing import Any

from arrkernel.frontend.names import COMPREHENSIONS, hidden_name, is_hidden, usage, walk_scope
from arrkernel.frontend.syntax import (
    assign,
    at,
    changed,
    in_context,
    is_template,
    load,
    method_call,
    rewritten,
)

_LOOP_HELPERS = ("range", "enumerate", "zip", "reversed")
Eager = ast.ListComp | ast.SetComp | ast.DictComp


class Splitter:
    """No call can rebind the `private` variables, and none rebinds the `modules`. `origins` gains
    what each new temporary stands for. Only the expressions that lead to the trouble, `path`, are
    taken apart. The others are moved out whole, and those statements are listed in `whole`."""

    def __init__(
        self,
        private: Container[str],
        modules: Container[str],
        origins: dict[str, ast.AST],
        path: Container[ast.AST],
    ) -> None:
        self._private = private
        self._modules = modules
        self._origins = origins
        self._path = path
        self.whole: list[ast.stmt] = []
        self._pieces: list[ast.stmt] = []
        self._rebound: frozenset[str] = frozenset()

    def split(self, statement: ast.stmt) -> list[ast.stmt] | None:
        """Statements that do the same, or None if it does not come apart."""
        self._rebound = usage(statement).binds if _has_walrus(statement) else frozenset()
        try:
            rest = self._statement(statement)
        except RecursionError:
            return None
        return [*self._pieces, rest] if self._pieces else None

    def _statement(self, node: ast.stmt) -> ast.stmt:
        match node:
            case ast.Expr() | ast.Assign(targets=[ast.Name()]):
                return changed(node, value=self._operation(node.value))
            case ast.Assign(targets=[ast.Subscript() | ast.Attribute() as target]):
                value = self._operand(node.value, _has_effects(target))
                return changed(node, targets=[self._operation(target)], value=value)
            case ast.Assign() | ast.AnnAssign() | ast.Return() if node.value:
                return changed(node, value=self._operand(node.value, False))
            case ast.AugAssign():
                return self._augmented(node)
            case ast.If() | ast.Assert():
                return changed(node, test=self._operand(node.test, False))
            case ast.For():
                return changed(node, iter=self._iterable(node.iter, False))
        return node

    def _augmented(self, node: ast.AugAssign) -> ast.stmt:
        """The target is read before the value is evaluated, which matters if that has effects."""
        pin = _has_effects(node.value)
        target: Any = node.target
        if isinstance(target, ast.Name):
            pin = pin and not self._stays(target.id)
        else:
            target = self._operation(target, pin)
        if not pin:
            return changed(node, target=target, value=self._operand(node.value, False))
        old = self._hoist(in_context(target, ast.Load()), node.target)
        value = self._operand(node.value, False)
        self._pieces.append(changed(node, target=in_context(old, ast.Store()), value=value))
        return at(node, ast.Assign([target], old))

    def _iterable(self, node: ast.expr, pin: bool) -> ast.expr:
        """`range(...)` and its kin stay in the loop's head, where the compiler expects them."""
        match node:
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in _LOOP_HELPERS and not pin:
                pins = _pins(node.args, pin)
                return changed(node, args=[self._iterable(*pair) for pair in zip(node.args, pins)])
        return self._operand(node, pin)

    def _operands(self, nodes: Sequence[Any], pin: bool) -> list[Any]:
        return [node and self._operand(node, own) for node, own in zip(nodes, _pins(nodes, pin))]

    def _operand(self, node: ast.expr, pin: bool) -> ast.expr:
        """An expression that can wait until its operation runs. `pin`: effects come in between."""
        match node:
            case ast.Constant() | ast.Lambda() | ast.UnaryOp(operand=ast.Constant()):
                return node
            case ast.Name():
                return self._hoist(node, node) if pin and not self._stays(node.id) else node
            case ast.Starred():
                spread = changed(node, value=self._operand(node.value, False))
                if pin:
                    items = at(node, ast.Tuple([spread], ast.Load()))
                    return changed(node, value=self._hoist(items, node.value))
                return spread
            case ast.FormattedValue():
                value, specification = self._operands([node.value, node.format_spec], False)
                piece = changed(node, value=value, format_spec=specification)
                if pin:
                    text = self._hoist(at(node, ast.JoinedStr([piece])), node.value)
                    return at(node, ast.FormattedValue(text, -1, None))
                return piece
            case ast.Tuple() | ast.List() | ast.Set() | ast.Dict() | ast.Slice() | ast.JoinedStr():
                return self._operation(node, pin)
            case ast.GeneratorExp() if not pin:
                return node
            case _ if is_template(node):
                return self._template(node, pin)
        if node not in self._path:
            name = self._hoist(node, node)
            self.whole.append(self._pieces[-1])
            return name
        value = self._operation(node)
        return value if isinstance(value, ast.Name) else self._hoist(value, node)

    def _operation(self, node: ast.expr, pin: bool = False) -> ast.expr:
        """The same operation, on operands that have been evaluated."""
        match node:
            case ast.BinOp():
                left, right = self._operands([node.left, node.right], pin)
                return changed(node, left=left, right=right)
            case ast.UnaryOp():
                return changed(node, operand=self._operand(node.operand, pin))
            case ast.Compare(comparators=[second]):
                left, right = self._operands([node.left, second], pin)
                return changed(node, left=left, comparators=[right])
            case ast.Attribute():
                return changed(node, value=self._operand(node.value, pin))
            case ast.Subscript():
                value, key = self._operands([node.value, node.slice], pin)
                return changed(node, value=value, slice=key)
            case ast.Slice():
                lower, upper, step = self._operands([node.lower, node.upper, node.step], pin)
                return changed(node, lower=lower, upper=upper, step=step)
            case ast.Tuple() | ast.List() | ast.Set():
                return changed(node, elts=self._operands(node.elts, pin))
            case ast.JoinedStr():
                return changed(node, values=self._operands(node.values, pin))
            case ast.Dict():
                parts = [part for pair in zip(node.keys, node.values) for part in pair]
                parts = self._operands(parts, pin)
                return changed(node, keys=parts[::2], values=parts[1::2])
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr():
                value = self._hoist(self._operation(node.value), node.value)
                self._pieces.append(at(node, ast.Assign([node.target], value)))
                return value
            case ast.IfExp():
                test, result = self._operand(node.test, False), self._temporary(node)
                then, otherwise = (at(arm, assign(result, arm)) for arm in (node.body, node.orelse))
                self._pieces.append(at(node, ast.If(test, [then], [otherwise])))
                return at(node, load(result))
            case ast.BoolOp():
                return self._short_circuit(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() if _can_be_a_loop(node):
                return self._comprehension(node)
            case _ if is_template(node):
                return self._template(node, pin)
        return node

    def _template(self, node: Any, pin: bool) -> ast.expr:
        """A t-string keeps each field's value and its text, and formats only the specification."""

        def split(part: Any, pin: bool) -> ast.expr:
            if isinstance(part, ast.Constant):
                return part
            value, specification = self._operands([part.value, part.format_spec], pin)
            return changed(part, value=value, format_spec=specification)

        return changed(node, values=[*map(split, node.values, _pins(node.values, pin))])

    def _call(self, node: ast.Call) -> ast.expr:
        """A method stays with its call, and so does a function's name."""
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        pin = any(map(_has_effects, arguments))
        function = node.func
        if isinstance(function, ast.Attribute):
            if not self._is_module(function.value):
                function = self._operation(function, pin)
        elif not isinstance(function, ast.Name):
            function = self._operand(function, pin)
        arguments = self._operands(arguments, False)
        values = arguments[len(node.args) :]
        keywords = [changed(keyword, value=v) for keyword, v in zip(node.keywords, values)]
        return changed(node, func=function, args=arguments[: len(node.args)], keywords=keywords)

    def _short_circuit(self, node: ast.BoolOp) -> ast.expr:
        first, *others = node.values
        result = self._hoist(self._operation(first), node)
        second = others[0] if len(others) == 1 else changed(node, values=others)
        arms: list[list[ast.stmt]] = [[at(second, assign(result.id, second))], [ast.Pass()]]
        then, otherwise = arms if isinstance(node.op, ast.And) else reversed(arms)
        self._pieces.append(at(node, ast.If(result, then, otherwise)))
        return result

    def _comprehension(self, node: Eager) -> ast.expr:
        """A loop that fills a container. Its `resume(iterator)` is the statement that finishes the
        job as the comprehension that it was, which is quicker in plain Python."""
        first, *inner = node.generators
        source = self._iterable(first.iter, False)
        names = {name: self._temporary(load(name)) for name in _variables(node)}

        def hide(part: ast.AST) -> ast.AST | None:
            is_own = isinstance(part, ast.Name) and part.id in names
            return changed(part, id=names[part.id]) if is_own else None  # type: ignore[attr-defined]

        empty: ast.expr
        item: list[Any]
        if isinstance(node, ast.DictComp):
            empty, add, add_all = ast.Dict([], []), "__setitem__", "update"
            item = [node.key, node.value]
            if node.value is None:  # `**key`
                add, item = add_all, [ast.Dict([None], [node.key])]
        elif isinstance(node, ast.SetComp):
            nothing = ast.Starred(ast.Tuple([], ast.Load()), ast.Load())
            empty, add, add_all, item = ast.Set([nothing]), "add", "update", [node.elt]
        else:
            empty, add, add_all, item = ast.List([], ast.Load()), "append", "extend", [node.elt]
        if isinstance(item[0], ast.Starred):
            add, item = add_all, [ast.List(item, ast.Load())]
        result = self._hoist(at(node, empty), node)
        body: ast.stmt = ast.Expr(method_call(result, add, *rewritten(item, hide)))
        for clause in reversed(node.generators):
            for condition in reversed(clause.ifs):
                body = ast.If(rewritten(condition, hide), [body], [])
            iterable = source if clause is first else rewritten(clause.iter, hide)
            body = ast.For(rewritten(clause.target, hide), iterable, [body], [])

        def resume(iterator: ast.expr) -> ast.stmt:
            rest = changed(node, generators=[changed(first, iter=iterator), *inner])
            return at(node, ast.Expr(method_call(result, add_all, rest)))

        body.__dict__["resume"] = resume
        self._pieces.append(at(node, body))
        return result

    def _stays(self, name: str) -> bool:
        return is_hidden(name) or (name in self._private and name not in self._rebound)

    def _is_module(self, node: ast.expr) -> bool:
        """Whether this is a path into a module, such as `np.linalg`."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self._modules

    def _temporary(self, origin: ast.AST) -> str:
        name = hidden_name()
        self._origins[name] = origin
        return name

    def _hoist(self, value: ast.expr, origin: ast.expr) -> ast.Name:
        name = self._temporary(origin)
        self._pieces.append(at(origin, assign(name, value)))
        return at(origin, load(name))


def _pins(nodes: Sequence[ast.expr | None], pin: bool) -> list[bool]:
    """For each operand, whether effects follow it."""
    pins = []
    for node in reversed(nodes):
        pins.append(pin)
        pin = pin or (node is not None and _has_effects(node))
    return pins[::-1]


def _has_effects(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Call | ast.NamedExpr) for part in walk_scope(node))


def _has_walrus(node: ast.AST) -> bool:
    return any(isinstance(part, ast.NamedExpr) for part in walk_scope(node))


def _variables(node: ast.AST) -> set[str]:
    return {
        part.id
        for clause in node.generators  # type: ignore[attr-defined]
        for part in ast.walk(clause.target)
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    }


def _can_be_a_loop(node: Eager) -> bool:
    """Nothing inside may outlive its variables, which become temporaries, or shadow them."""
    own = _variables(node)
    for part in ast.walk(node):
        if isinstance(part, ast.Lambda | ast.GeneratorExp | ast.NamedExpr):
            return False
        if isinstance(part, COMPREHENSIONS) and part is not node and own & _variables(part):
            return False
    return True
