"""Sweeps that will run as one, and the test of whether two such clusters may merge.

A cluster shares some of its members' axes; each member keeps its other axes as an inner sweep. So
a row maximum and an element-wise map share the row axis, which is what makes a softmax one kernel.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from arrkernel.ir import Aliases, Array, Atom, Binder, Block, Fold, Stmt, Store, Sweep, Var, effects
from arrkernel.ir.facts import Facts
from arrkernel.optimise.cost import FEW_PLANES, code_size, deepest_points, is_flat, is_large_product
from arrkernel.optimise.footprints import Footprint, accesses, footprints, stay_apart
from arrkernel.optimise.structure import alias

NEEDS_REDUCTION = "it needs the finished reduction"

_MOST_STATEMENTS = 600  # Keeps compile time linear, and registers within reach.
_MOST_SIBLING_ARRAYS = 16
_LOPSIDED = 16  # A sweep this much smaller does not get to choose the other's outer axis.


class Refusal(Exception):
    """Why two clusters stay apart."""


@dataclass(frozen=True)
class Member:
    position: int
    sweep: Sweep
    axes: tuple[Var, ...]  # Its own indices for the cluster's axes.


@dataclass(frozen=True)
class Cluster:
    members: tuple[Member, ...]
    extents: tuple[Atom, ...]
    footprints: dict[Array, tuple[frozenset[Footprint], ...]]  # Along each axis.
    reads: frozenset[Array]
    writes: frozenset[Array]
    free: frozenset[Binder]
    binds: frozenset[Binder]
    size: int
    work: int
    is_flat: bool
    is_ordered: bool  # Some member's points must keep their order.

    @staticmethod
    def of(position: int, s: Sweep, facts: Facts) -> Cluster:
        prints = {
            array: tuple(footprints(s, axis, array, facts) for axis in s.indices)
            for array in accesses(s)
            if array in s.free
        }
        touched = effects(s)
        return Cluster(
            (Member(position, s, s.indices),), s.extents, prints, touched.reads, touched.writes,
            s.free, frozenset(s.binds), code_size(s), deepest_points(s), is_flat(s), keeps_order(s),
        )  # fmt: skip

    def along(self, axes: list[int]) -> Cluster:
        """The same sweeps, sharing only these axes, in this order."""
        if axes == list(range(len(self.extents))):
            return self
        members = tuple(replace(m, axes=tuple(m.axes[k] for k in axes)) for m in self.members)
        for member in members:
            s, is_split = member.sweep, len(axes) < len(member.sweep.indices)
            if keeps_order(s) and (member.axes != s.indices[: len(axes)] or (is_split and s.scans)):
                raise Refusal("one of them must visit its elements in another order")
            if is_split and is_large_product(s):
                raise Refusal("a matrix product is faster in tiles than row by row")
        prints = {a: tuple(each[k] for k in axes) for a, each in self.footprints.items()}
        extents = tuple(self.extents[k] for k in axes)
        is_flat = self.is_flat and len(axes) == len(self.extents)
        return replace(self, members=members, extents=extents, footprints=prints, is_flat=is_flat)

    def leads_with(self, axes: list[int]) -> bool:
        """Whether no other axis, but one that will be unrolled, lies outside these."""
        skipped = [extent for k, extent in enumerate(self.extents[: max(axes)]) if k not in axes]
        return all(extent.interval[1] <= FEW_PLANES for extent in skipped)

    def sweep(self) -> Sweep:
        first = self.members[0].sweep
        if len(self.members) == 1:
            return first
        indices = tuple(var.fresh() for var in self.members[0].axes)
        body: list[Stmt] = []
        folds: list[Fold] = []
        for member in self.members:
            body += map(alias, member.axes, indices)
            rest, rest_folds = split_off(member.sweep, member.axes)
            body += rest
            folds += rest_folds
        block = Block(tuple(body))
        return Sweep(indices, self.extents, block, tuple(folds), first.segment, span=first.span)


def split_off(s: Sweep, outer: tuple[Var, ...]) -> tuple[tuple[Stmt, ...], tuple[Fold, ...]]:
    """The body and the folds of a sweep over just the `outer` axes that does what `s` does."""
    inner = [(var, extent) for var, extent in zip(s.indices, s.extents) if var not in outer]
    if not inner:
        return s.body.body, s.folds
    partials = tuple(replace(f, results=tuple(r.fresh() for r in f.results)) for f in s.folds)
    indices, extents = zip(*inner)
    rest = Sweep(indices, extents, s.body, partials, span=s.span)
    return (rest,), tuple(replace(f, values=part.results) for f, part in zip(s.folds, partials))


def merge(first: Cluster, second: Cluster, aliases: Aliases, facts: Facts) -> Cluster:
    if first.binds & second.free or second.binds & first.free:
        raise Refusal(NEEDS_REDUCTION)
    for writer, other in ((first, second), (second, first)):
        touched = other.reads | other.writes
        if any(not touched.isdisjoint(aliases.closure([a]) - {a}) for a in writer.writes):
            raise Refusal("it writes memory that the other may reach under another name")
    shared = [array for array in second.footprints if array in first.footprints]
    conflicts = [array for array in shared if array in first.writes or array in second.writes]
    if first.size + second.size > _MOST_STATEMENTS or (
        not conflicts and len(first.footprints) + len(second.footprints) > _MOST_SIBLING_ARRAYS
    ):
        raise Refusal("the kernel would be too large")
    if first.members[0].sweep.segment or second.members[0].sweep.segment:
        _require_same_segments(first.members[0].sweep, second.members[0].sweep)
    pairs = _match_axes(first, second, shared, conflicts, facts)
    if second.is_ordered or (not first.is_ordered and len(second.extents) > len(first.extents)):
        pairs.sort(key=lambda pair: pair[1])
    mine, theirs = [k for k, _ in pairs], [k for _, k in pairs]
    is_leading = first.leads_with(mine) and second.leads_with(theirs)
    is_lopsided = any(
        0 not in axes and large.work > _LOPSIDED * small.work
        for large, axes, small in ((first, mine, second), (second, theirs, first))
    )
    if is_lopsided or (first.is_flat and second.is_flat and not is_leading):
        raise Refusal("sharing only that axis would walk memory out of order")
    return _join(first.along(mine), second.along(theirs))


def _match_axes(
    first: Cluster, second: Cluster, shared: list[Array], conflicts: list[Array], facts: Facts
) -> list[tuple[int, int]]:
    """Pairs of axes that can be shared, chosen so that shared arrays are walked together."""
    are_alike = first.extents == second.extents and first.is_flat and second.is_flat
    are_alike &= bool(shared) or not (first.is_ordered or second.is_ordered)
    candidates, any_equal = [], False
    for k, extent in enumerate(first.extents):
        for j, other in enumerate(second.extents):
            if extent != other:
                continue
            any_equal = True
            both = {a: (first.footprints[a][k], second.footprints[a][j]) for a in shared}
            affinity = sum(_move_together(*pair) for pair in both.values())
            is_wanted = affinity or (are_alike and k == j)
            if is_wanted and all(stay_apart(*both[array], facts) for array in conflicts):
                candidates.append((-affinity, k != j, k, j))
    pairs: list[tuple[int, int]] = []
    for *_, k, j in sorted(candidates):
        if all(k != mine and j != theirs for mine, theirs in pairs):
            pairs.append((k, j))
    if pairs:
        return sorted(pairs)
    if not any_equal:
        raise Refusal("they run over different index spaces")
    if any(one.operator for a in conflicts for one in first.footprints[a][0]):
        raise Refusal("it needs the finished histogram")
    raise Refusal("one touches elements that the other writes at a different index")


def _move_together(first: frozenset[Footprint], second: frozenset[Footprint]) -> bool:
    return any(
        a.step == b.step != 0
        for one in first
        for other in second
        for a, b in zip(one.dimensions, other.dimensions)
    )


def _require_same_segments(first: Sweep, second: Sweep) -> None:
    one, other = first.segment, second.segment
    if not (one and other and (one.start, one.total) == (other.start, other.total)):
        raise Refusal("they run over different ragged rows")


def _join(first: Cluster, second: Cluster) -> Cluster:
    prints = dict(first.footprints)
    for array, each in second.footprints.items():
        prints[array] = tuple(map(frozenset.union, prints.get(array, each), each))
    return Cluster(
        tuple(sorted(first.members + second.members, key=lambda member: member.position)),
        first.extents,
        prints,
        first.reads | second.reads,
        first.writes | second.writes,
        first.free | second.free,
        first.binds | second.binds,
        first.size + second.size,
        max(first.work, second.work),
        first.is_flat and second.is_flat,
        first.is_ordered or second.is_ordered,
    )


def keeps_order(s: Sweep) -> bool:
    stores = (access.statement for found in accesses(s).values() for access in found)
    scatters = any(isinstance(store, Store) and store.contested for store in stores)
    return scatters or bool(s.scans) or not all(fold.operator.commutes for fold in s.folds)
