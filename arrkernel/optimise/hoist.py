"""Moving work out of sweeps and loops: invariant scalars, and checks that are linear in the index.

A bounds check such as `i + 1 < n` holds at every iteration if it holds at the worst one, so it can
be made once, before any write. That clears the way for vectors, and spares a snapshot of inputs.
"""

from collections import defaultdict
from collections.abc import Sequence

from arrkernel.ir import (
    FALSE,
    INT64,
    ZERO,
    Atom,
    Binder,
    Block,
    Check,
    Load,
    Loop,
    Op,
    Program,
    Stmt,
    Sweep,
    effects,
)
from arrkernel.optimise.cost import is_speculatable
from arrkernel.optimise.structure import Restructurer, counters, with_blocks


def hoist_invariants(program: Program) -> Program:
    return _Hoister(program).run()


class _Hoister(Restructurer):
    def statement(self, s: Stmt) -> None:
        if not isinstance(s, Sweep | Loop):
            self.b.adopt(s)
            return
        varying: set[Binder] = {*s.indices} if isinstance(s, Sweep) else {s.index, *s.carried}
        runs_in_full = isinstance(s, Sweep) or s.condition is None
        # On a GPU, a load outside every sweep would be a copy to the host.
        may_load = runs_in_full and (self.sweep_depth > 0 or isinstance(s, Loop))
        may_load &= all(self.b.facts.below(ZERO, extent) for _, extent in counters(s))
        written = self.aliases.closure(effects(s).writes) if may_load else set()
        definitions: dict[Atom, Op] = {}
        kept = []
        for inner in s.body.body:
            is_movable = is_speculatable(inner) or (
                may_load and isinstance(inner, Load) and inner.array not in written
            )
            if is_movable and varying.isdisjoint(inner.free):
                self.b.adopt(inner)
                continue
            if isinstance(inner, Check) and runs_in_full:
                worst = self.at_worst(inner.condition, s, varying, definitions)
                if worst is not None:
                    self.b.span = inner.span
                    self.b.check(
                        self.b.op("or", self.is_empty(s), worst), inner.reason, inner.guess
                    )
                    continue
            if isinstance(inner, Op):
                definitions[inner.result] = inner
            may_load &= not isinstance(inner, Check)
            varying.update(inner.binds)
            kept.append(inner)
        is_changed = len(kept) < len(s.body.body)
        self.b.adopt(with_blocks(s, [Block(tuple(kept), s.body.results)]) if is_changed else s)

    def arrange(self, body: list[Stmt], escaping: set[Binder]) -> Sequence[Stmt]:
        """Each check moves up as far as its operands allow, so that all after it can rely on it."""
        if not any(isinstance(s, Check) for s in body):
            return body
        ready: dict[Binder, int] = {}  # The last statement that a variable cannot move above.
        movable: dict[Binder, Stmt] = {}
        checks: defaultdict[int, list[Stmt]] = defaultdict(list)
        for position, s in enumerate(body):
            if isinstance(s, Check) or is_speculatable(s):
                position = max((ready.get(var, -1) for var in s.free), default=-1)
                movable.update(dict.fromkeys(s.binds, s))
            if isinstance(s, Check):
                checks[position].append(s)
            ready.update(dict.fromkeys(s.binds, position))
        order = {s: position for position, s in enumerate(body)}
        placed: dict[Stmt, None] = {}
        for position in range(-1, len(body)):
            if position >= 0:
                placed[body[position]] = None
            for check in checks.get(position, ()):
                needed, pending = {check}, [check]
                while pending:
                    sources = {movable.get(var) for var in pending.pop().free}
                    fresh = [s for s in sources if s and s not in placed and s not in needed]
                    needed.update(fresh)
                    pending += fresh
                placed.update(dict.fromkeys(sorted(needed, key=order.__getitem__)))
        return list(placed)

    def is_empty(self, s: Stmt) -> Atom:
        empty: Atom = FALSE
        for _, extent in counters(s):
            empty = self.b.op("or", empty, self.b.op("le", extent, 0))
        return empty

    def at_worst(
        self, condition: Atom, s: Stmt, varying: set[Binder], definitions: dict[Atom, Op]
    ) -> Atom | None:
        """Whether a condition holds at every iteration, as one test outside them."""
        if condition not in varying:
            return condition
        if (definition := definitions.get(condition)) is None:
            return None
        op, args = definition.op, definition.args
        if op == "and" or (op == "or" and not varying.issuperset(args)):
            first, second = (self.at_worst(arg, s, varying, definitions) for arg in args)
            return first and second and self.b.op(op, first, second)
        if op not in ("lt", "le") or args[0].dtype != INT64:
            return None
        slack, corner = args[1] - args[0], {}
        for var, extent in counters(s):
            slope = slack.coefficient(var)
            if not varying.isdisjoint(slope.variables):
                return None
            if self.b.facts.non_negative(slope):
                corner[var] = ZERO
            elif self.b.facts.non_negative(-slope):
                corner[var] = extent - 1  # type: ignore[assignment]
        sides = [arg.substitute(corner) for arg in args]
        is_fixed = all(varying.isdisjoint(side.variables) for side in sides)
        return self.b.op(op, *sides) if is_fixed else None
