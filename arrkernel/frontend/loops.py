"""`for` and `while`. A loop stays a loop, but for one over a tuple or a list, which is unrolled."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from arrkernel import library
from arrkernel.errors import CompileError
from arrkernel.frontend import limits
from arrkernel.frontend.branches import branch, distribute, nothing, rule_out
from arrkernel.frontend.carrying import NeedsPeeling, Shape, emit_loop
from arrkernel.frontend.iteration import items_of
from arrkernel.frontend.names import usage_of_block
from arrkernel.frontend.state import FINISHED, LEAVING, STOPPED, now
from arrkernel.frontend.values import Items
from arrkernel.ir import FALSE, TRUE, Atom, Const

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_MOST_PEELED = 2
_MOST_FAILED_UNROLLINGS = 8


@dataclass
class _Course:
    """A loop statement under evaluation. A `while` has no items."""

    ev: Evaluator
    node: ast.For | ast.While
    items: Items | None

    def trip(self, index: Atom) -> None:
        ev = self.ev
        ev.clear_jumps()
        if isinstance(self.node, ast.For) and self.items:
            ev.bind(self.node.target, self.items.item(index))
        ev.run(self.node.body)
        ev.set_flag(LEAVING, FALSE)

    def test(self) -> Atom:
        return self.ev.condition(self.node.test) if isinstance(self.node, ast.While) else TRUE

    def unless_stopped(self, action: Callable[[], Any]) -> None:
        branch(self.ev, self.ev.flag(STOPPED), nothing, action)

    def unroll(self, count: int) -> None:
        for index in range(count):
            self.ev.count_unrolled_trip()
            self.unless_stopped(partial(self.trip, Const(index)))

    def roll(self, done: int = 0) -> None:
        """The trips after the first `done`, as an IR loop."""
        ev, b = self.ev, self.ev.b
        trips = self.items.count - done if self.items else None
        runs = b.decided(self.test() if trips is None else b.op("lt", 0, trips))
        if runs == FALSE:
            return
        is_endless = False

        def trip(index: Atom) -> Atom:
            nonlocal is_endless
            self.trip(index + done)
            stopped = ev.flag(STOPPED)
            if trips is not None:
                return b.op("not", stopped)
            holds = branch(ev, stopped, nothing, lambda: library.scalar(bool, [self.test()]))
            is_endless = stopped == TRUE or holds is True
            if stopped == TRUE:
                return FALSE
            return b.op("and", b.op("not", stopped), library.truth(ev, holds))

        def peel() -> None:
            began = now()
            self.trip(Const(done))
            ev.disown_since(began)
            self.unless_stopped(lambda: self.roll(done + 1))

        try:
            emit_loop(ev, Shape(self.node, trips, runs, trip, *self._places(), done < _MOST_PEELED))
        except NeedsPeeling:
            branch(ev, TRUE if ev.speculate(runs, f"this loop passes trip {done}") else runs, peel)
        except CompileError as error:
            if runs == TRUE:
                raise
            rule_out(ev, runs, True, error)
        else:
            if is_endless and runs == TRUE:
                b.assume(ev.flag(STOPPED))

    def _places(self) -> tuple[list[Any], list[Any]]:
        """Those that a trip seems to read and then assign, and all that it seems to assign."""
        node = self.node
        if isinstance(node, ast.For):
            used = usage_of_block([ast.Assign([node.target], ast.Constant(None)), *node.body])
        else:
            used = usage_of_block([*node.body, ast.Expr(node.test)])
        place = self.ev.frame.place
        return [*map(place, sorted(used.binds & used.reads))], [*map(place, sorted(used.binds))]

    def run(self) -> None:
        ev, items = self.ev, self.items
        count = items.count.value if items and isinstance(items.count, Const) else None
        if items and items.must_unroll:
            assert count is not None
            self.unroll(count)
        elif count is None or count > limits.UNROLLED_TRIPS:
            self.roll()
        else:
            self._roll_or_unroll(count)
        stopped, finished = ev.flag(STOPPED), ev.flag(FINISHED)
        ev.set_flag(LEAVING, finished)
        ev.set_flag(STOPPED, finished)
        if self.node.orelse:
            branch(ev, stopped, nothing, lambda: ev.run(self.node.orelse, afresh=True))

    def _roll_or_unroll(self, count: int) -> None:
        """A counter that picks an axis, or an item of a list, has to be known."""
        ev = self.ev
        try:
            with ev.b.scope() as statements, ev.state.trial() as changes:
                self.roll()
        except CompileError as error:
            is_hopeless = ev.is_past_limit or ev.failed_unrollings >= _MOST_FAILED_UNROLLINGS
            if is_hopeless or ev.would_raise(error):
                raise
            try:
                self.unroll(count)
            except CompileError:
                ev.failed_unrollings += 1
                raise
        else:
            ev.splice(statements)
            ev.state.update(changes)


def run_for(ev: Evaluator, node: ast.For) -> None:
    iterable = ev.evaluate(node.iter)
    distribute(ev, [iterable], lambda chosen: _Course(ev, node, items_of(ev, chosen)).run())


def run_while(ev: Evaluator, node: ast.While) -> None:
    _Course(ev, node, None).run()
