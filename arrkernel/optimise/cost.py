"""Rough sizes of statements, for deciding what is worth doing. Nothing here affects meaning."""

import math
from dataclasses import dataclass

from arrkernel.ir import OPS, Const, Load, Loop, Node, Op, Stmt, Sweep, walk
from arrkernel.optimise.structure import bodies

TINY = 4  # An axis this short is unrolled.
FEW_PLANES = 12  # So is one this short, if its elements lie far apart.
_MULTIPROCESSORS = 132  # Of an H100.
_UNKNOWN_TRIPS = 64
_LEAST_PRODUCT_SIDE = 24


@dataclass(frozen=True)
class Machine:
    """The little that the optimiser knows of its target: a CPU's threads, or None for a GPU."""

    threads: int | None

    @property
    def is_gpu(self) -> bool:
        return self.threads is None

    @property
    def rows_to_fill(self) -> int:
        """How many independent rows keep it busy."""
        return 2 * (self.threads or _MULTIPROCESSORS)


def points(s: Stmt) -> int:
    """How often a statement runs its body."""
    if isinstance(s, Sweep):
        return math.prod(max(extent.estimate(), 0) for extent in s.extents)
    if isinstance(s, Loop):
        return _UNKNOWN_TRIPS if s.trips is None else max(s.trips.estimate(), 0)
    return 1


def deepest_points(s: Stmt) -> int:
    """How often a statement runs its busiest block."""
    inner = (deepest_points(part) for block in bodies(s) for part in block.body if bodies(part))
    return points(s) * max(inner, default=1)


def code_size(node: Node) -> int:
    return sum(1 for _ in walk(node))


def inner_sweeps(s: Sweep | Loop) -> list[Sweep]:
    return [inner for inner in s.body.body if isinstance(inner, Sweep)]


def is_flat(s: Sweep | Loop) -> bool:
    """Whether the body is scalar code, with no sweep or loop in it."""
    return not any(isinstance(inner, Sweep | Loop) for inner in walk(s.body))


def is_speculatable(s: Stmt) -> bool:
    """Whether a statement can run, harmlessly, on a path where it did not."""
    if not isinstance(s, Op):
        return False
    divisor = s.args[-1]
    return s.op not in ("quot", "rem") or (isinstance(divisor, Const) and divisor.value > 0)


def arithmetic(statements: tuple[Stmt, ...]) -> int:
    return sum(OPS[s.op].cost if isinstance(s, Op) else isinstance(s, Load) for s in statements)


def is_large_product(s: Sweep) -> bool:
    """Whether this is a matrix product that needs both of its axes to be tiled well."""
    wide = sum(extent.estimate() >= _LEAST_PRODUCT_SIDE for extent in s.extents)
    return wide >= 2 and any(
        points(inner) >= _LEAST_PRODUCT_SIDE
        and any(isinstance(part, Op) and part.op == "dot_mul" for part in inner.body.body)
        for inner in inner_sweeps(s)
    )
