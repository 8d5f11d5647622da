"""In a recurrence such as `y[i] = a * y[i - 1] + x[i]`, carry the value that the next trip reads.

Otherwise it goes through memory, whose latency then bounds the loop.
"""

from dataclasses import replace

from arrkernel.ir import ZERO, Block, Check, Const, Load, Loop, Program, Stmt, Store, effects
from arrkernel.optimise.footprints import accesses
from arrkernel.optimise.structure import Restructurer, alias


def carry_recurrences(program: Program) -> Program:
    return _Carrier(program).run()


class _Carrier(Restructurer):
    def statement(self, s: Stmt) -> None:
        if isinstance(s, Loop) and s.trips and not s.condition:
            for store in [x for x in s.body.body if isinstance(x, Store)]:
                if load := self.reader_in_next_trip(s, store):
                    s = self.carry(s, load, store)
        self.b.adopt(s)

    def reader_in_next_trip(self, s: Loop, store: Store) -> Load | None:
        array, written = store.array, effects(s).writes
        is_only_writer = sum(access.writes for access in accesses(s)[array]) == 1
        if (
            not is_only_writer
            or array not in s.free
            or self.aliases.closure([array]) & written != {array}
        ):
            return None
        if not all(var is s.index or var in s.free for at in store.indices for var in at.variables):
            return None
        earlier = tuple(at.substitute({s.index: s.index - 1}) for at in store.indices)
        for x in s.body.body:
            if x is store or isinstance(x, Check):  # The first load may be safe only after a check.
                break
            if isinstance(x, Load) and x.array is array and x.indices == earlier:
                return x
        return None

    def carry(self, s: Loop, load: Load, store: Store) -> Loop:
        assert s.trips is not None
        first = [at.substitute({s.index: ZERO}) for at in load.indices]
        (initial,) = self.b.branch(
            self.b.op("lt", 0, s.trips),
            lambda: [self.b.load(load.array, first)],
            lambda: [Const(0, load.array.dtype)],
        )
        carried = load.result.fresh()
        body = tuple(alias(load.result, carried) if x is load else x for x in s.body.body)
        return replace(
            s,
            carried=(*s.carried, carried),
            initial=(*s.initial, initial),
            body=Block(body, (*s.body.results, store.value)),
            results=(*s.results, carried.fresh()),
        )
