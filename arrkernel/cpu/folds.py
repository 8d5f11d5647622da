"""The running state of folds and scans, in scalar code, under lanes and across them."""

from collections.abc import Sequence
from functools import partial

from arrkernel import ir
from arrkernel.cpu import vectors
from arrkernel.cpu.code import Value, constant
from arrkernel.cpu.context import Context, Gang, Rank


class Running:
    """What an operator has made of the values so far: one total, or one in each lane."""

    def __init__(
        self,
        context: Context,
        operator: ir.Operator,
        lanes: int = 1,
        initial: Sequence[Value] | None = None,
    ) -> None:
        self.context, self.code, self.operator = context, context.code, operator
        initial = initial or context.atoms(operator.neutral)
        self.cells = [self.code.cell(value, lanes) for value in initial]

    def absorb(self, values: Sequence[Value], mask: Value | None = None) -> None:
        """Lanes outside the mask keep their totals."""
        before = [cell.get() for cell in self.cells]
        after = self.context.apply(self.operator, before, values)
        for cell, old, new in zip(self.cells, before, after):
            cell.set(self.code.select(mask, new, old))

    def settle(self) -> None:
        """Called every so many steps."""

    def totals(self) -> list[Value]:
        return [cell.get() for cell in self.cells]


class ByRegister(Running):
    """Totals that fill several registers, kept apart. As one wide vector, the masks inside their
    operator would be glued together and cut up again at every step."""

    def __init__(self, context: Context, operator: ir.Operator, lanes: int, each: int) -> None:
        self.context, self.code, self.lanes = context, context.code, lanes
        self.parts = {
            range(first, first + each): Running(context, operator, each)
            for first in range(0, lanes, each)
        }

    def absorb(self, values: Sequence[Value], mask: Value | None = None) -> None:
        for picks, part in self.parts.items():
            cut = partial(vectors.part, self.code, picks)
            with self.context.changed(gang=Gang(len(picks))):
                part.absorb([*map(cut, values)], mask and cut(mask))

    def totals(self) -> list[Value]:
        columns = zip(*(part.totals() for part in self.parts.values()))
        return [vectors.concatenate(self.code, column) for column in columns]


def by_register(context: Context, operator: ir.Operator, lanes: int) -> Running:
    each = context.machine.vector_bytes // max(var.dtype.itemsize for var in operator.left)
    is_harmless = all(isinstance(s, ir.Op) and ir.OPS[s.op].cost == 1 for s in operator.body.body)
    if lanes > each and is_harmless and not operator.primitive and not operator.free:
        return ByRegister(context, operator, lanes, each)
    return Running(context, operator, lanes)


class CompensatedSum(Running):
    """A float sum whose error does not grow with its length. Short runs are added plainly, and
    each then joins a grand total. What that addition rounds away starts the next run."""

    def __init__(self, context: Context, operator: ir.Operator, lanes: int = 1) -> None:
        super().__init__(context, operator, lanes)
        self.grand = self.code.cell(constant(-0.0, self.cells[0].element), lanes)

    def settle(self) -> None:
        code, run, before = self.code, self.cells[0].get(), self.grand.get()
        after = code.binary("fadd", before, run)
        lost = code.binary("fsub", run, code.binary("fsub", after, before))
        is_finite = code.compare("olt", code.intrinsic("fabs", lost), float("inf"))
        self.grand.set(after)
        self.cells[0].set(code.select(is_finite, lost, -0.0))

    def totals(self) -> list[Value]:
        return [self.code.binary("fadd", self.grand.get(), self.cells[0].get())]


def is_float_sum(operator: ir.Operator) -> bool:
    return operator.primitive == "add" and operator.left[0].dtype.kind == "f"


def fold_lanes(
    context: Context, operator: ir.Operator, values: Sequence[Value], gang: Gang
) -> list[Value]:
    """The active lanes combined into scalars, in order unless the operator commutes."""
    values, lanes = _padded(context, operator, values, gang), gang.lanes
    while lanes > 1:
        if operator.commutes:
            halves = range(lanes // 2), range(lanes // 2, lanes)
        else:
            halves = range(0, lanes, 2), range(1, lanes, 2)
        left, right = ([vectors.shuffle(context.code, h, v) for v in values] for h in halves)
        lanes //= 2
        with context.changed(gang=Gang(lanes)):
            values = context.apply(operator, left, right)
    return values


def scan_lanes(context: Context, scan: ir.Scan, carry: Running) -> list[Value]:
    """The prefixes of the gang's points. `carry` holds all earlier points.

    At each step the upper half of every block of lanes takes in the total of the lower half, and
    blocks double. So only the last steps cross a register's halves, which is slow.
    """
    code, operator, lanes = context.code, scan.operator, context.gang.lanes
    values = _padded(context, operator, context.atoms(scan.values), context.gang)
    neutral = [code.broadcast(value, lanes) for value in context.atoms(operator.neutral)]
    with context.changed(gang=Gang(lanes)):
        for step in range(lanes.bit_length() - 1):
            picks = [
                lanes + (lane >> step << step) - 1 if lane >> step & 1 else lane
                for lane in range(lanes)
            ]
            earlier = [vectors.shuffle(code, picks, *pair) for pair in zip(neutral, values)]
            values = context.apply(operator, earlier, values)
        prefixes = context.apply(operator, carry.totals(), values)
        carry.absorb([vectors.lane(code, value, lanes - 1) for value in values])
    return prefixes


def count_flags(context: Context, flag: ir.Atom, running: Running) -> Rank:
    """Add the gang's true flags to a scalar count, with no arithmetic on vectors."""
    code, gang = context.code, context.gang
    flags = vectors.both(code, gang.mask, code.broadcast(context.atom(flag), gang.lanes))
    (before,) = running.totals()
    running.absorb([vectors.count_lanes(code, flags)])
    return Rank(before, flags)


def _padded(
    context: Context, operator: ir.Operator, values: Sequence[Value], gang: Gang
) -> list[Value]:
    code = context.code
    return [
        code.select(gang.mask, code.broadcast(value, gang.lanes), neutral)
        for value, neutral in zip(values, context.atoms(operator.neutral))
    ]
