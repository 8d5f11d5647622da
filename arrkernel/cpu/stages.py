"""Splitting the scans of a sweep into stages, for threads that each take a tile of its points.

Before a tile can run, each scan needs the total of all earlier tiles. A *stage* is a sweep that
folds what some scans take in. Scans of the results of other scans belong to a later stage.
"""

from dataclasses import replace
from typing import NamedTuple

from arrkernel import ir


class Stage(NamedTuple):
    scans: list[ir.Scan]
    sweep: ir.Sweep  # It has a fold for each of those scans, and no effects but checks.


def stages_of(sweep: ir.Sweep, aliases: ir.Aliases) -> list[Stage] | None:
    """None if what the scans take in depends on what the sweep writes."""
    body = sweep.body.body
    level: dict[ir.Binder, int] = {}  # How many stages a variable waits for.
    guards = 0  # The same, for the checks so far: they may be what makes a load safe.
    needs: dict[ir.Stmt, int] = {}
    for s in body:
        needs[s] = max((level.get(var, 0) for var in s.free), default=0)
        if not isinstance(s, ir.Scan) and not (isinstance(s, ir.Op) and _is_harmless(s)):
            needs[s] = max(needs[s], guards)
        if ir.effects(s).checks:
            guards = max(guards, needs[s] + isinstance(s, ir.Scan))
        level.update(dict.fromkeys(s.binds, needs[s] + isinstance(s, ir.Scan)))
    stages = []
    for number in sorted({needs[scan] for scan in sweep.scans}):
        scans = [scan for scan in sweep.scans if needs[scan] == number]
        kept = _slice(body, scans, aliases)
        if kept is None:
            return None
        folds = tuple(ir.Fold(scan.results, scan.operator, scan.values) for scan in scans)
        stages.append(Stage(scans, replace(sweep, body=ir.Block(kept), folds=folds)))
    return stages


def _is_harmless(s: ir.Op) -> bool:
    return s.op not in ("quot", "rem")


def _slice(
    body: tuple[ir.Stmt, ...], scans: list[ir.Scan], aliases: ir.Aliases
) -> tuple[ir.Stmt, ...] | None:
    wanted = {var for scan in scans for var in scan.free}
    read = aliases.closure(a for scan in scans for a in ir.effects(scan).reads)
    kept, needs_guards = [], False
    for s in reversed(body):
        effects = ir.effects(s)
        is_guard = needs_guards and effects.checks and s not in scans
        if is_guard or not wanted.isdisjoint(s.binds):
            if not effects.writes.isdisjoint(s.free) or isinstance(s, ir.Alloc):
                return None
            kept.append(s)
            wanted |= s.free
            read |= aliases.closure(effects.reads)
            needs_guards |= not isinstance(s, ir.Scan) and not (
                isinstance(s, ir.Op) and _is_harmless(s)
            )
        elif not read.isdisjoint(effects.writes):
            return None
    return tuple(reversed(kept))
