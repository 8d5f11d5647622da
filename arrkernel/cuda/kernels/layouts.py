"""How wide a thread's accesses are, and how many items it takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from arrkernel.cuda.kernels.groups import SECTOR_BYTES, VECTOR_BYTES, WARP, Group, Layout
from arrkernel.cuda.kernels.kernel import Kernel
from arrkernel.cuda.kernels.sizes import Sizes, ceiling, power_of_two_above
from arrkernel.cuda.kernels.surveys import Remembered, code_size, contains, has_loops
from arrkernel.cuda.kernels.windows import Window, Windows, find_windows
from arrkernel.ir import ZERO, Alloc, Const, Operator, Sweep, product

MOST_STAGED_BYTES = 256  # A lane. Rows longer than this are better off with a group each.
_BLOCKED_BYTES = 64
_MOST_ITEMS = 32
_MAP_ITEMS = 8
_FOLD_ITEMS = 16
_SCAN_ITEMS = 16
_CHUNK_REGISTERS = 24
_SCAN_REGISTERS = 64
_MOST_CHUNK_CODE = 700
_MOST_VECTOR_CODE = 1600
_MOST_ROW_CODE = 3000
_SHUFFLE_COST = 4
_SLOTS_PER_BYTE = 5  # How many instructions a thread can spare for each byte that it moves.


class Route(Enum):
    """How the windows of a vector of points reach their registers."""

    DIRECT = "in one access"
    STAGED = "through shared memory"
    SINGLY = "an element at a time"
    NONE = "not at all"


@dataclass(frozen=True)
class Survey:
    sweep: Sweep
    windows: Windows


def survey(kernel: Kernel, sweep: Sweep) -> Survey:
    return Survey(sweep, find_windows(sweep, kernel.storage.aliases, kernel.facts))


def is_aligned(kernel: Kernel, sweep: Sweep, window: Window, count: int) -> bool:
    """Whether a row's first window starts at a multiple of `count` elements."""
    start = window.start.substitute({sweep.indices[-1]: ZERO})
    return count == 1 or (kernel.is_aligned(window.array) and kernel.sizes.divides(count, start))


def route(kernel: Kernel, sweep: Sweep, window: Window, group: Group, width: int) -> Route:
    count, nbytes = width * window.width, width * window.nbytes
    if count == 1 or not window.is_contiguous:
        return Route.SINGLY
    if VECTOR_BYTES % nbytes == 0 and is_aligned(kernel, sweep, window, count):
        return Route.DIRECT
    can_stage = (
        len(sweep.indices) == 1
        and group.lanes == WARP
        and not kernel.storage.is_local(window.array)
        and nbytes
        <= min(MOST_STAGED_BYTES, kernel.job.limits.shared_per_block // 2 // kernel.threads)
    )
    if can_stage and (window.width > 1 or nbytes > VECTOR_BYTES):
        return Route.STAGED
    return Route.SINGLY if window.width == 1 else Route.NONE


def _words(nbytes: int) -> int:
    return ceiling(nbytes, 4)


def operator_words(operator: Operator) -> int:
    return sum(_words(var.dtype.itemsize) for var in operator.left)


def ordered_operators(sweep: Sweep) -> list[Operator]:
    folds = [fold.operator for fold in sweep.folds if not fold.operator.commutes]
    return [scan.operator for scan in sweep.scans] + folds


def words_per_item(surveys: Sequence[Survey]) -> int:
    """The registers that an item holds. What is only stored takes the place of what was loaded."""
    windows = {w.array: w for s in surveys for w in s.windows.found}.values()
    widest = max(sum(_words(w.nbytes) for w in s.windows.found if w.is_loaded) for s in surveys)
    kept = sum(_words(w.nbytes) for w in windows) - (len(windows) > 1)
    ordered = max(sum(map(operator_words, ordered_operators(s.sweep))) for s in surveys)
    return max(widest, kept, 1) + ordered


def _is_one_at_a_time(sweep: Sweep) -> bool:
    return has_loops(sweep.body) or (bool(sweep.scans) and contains(sweep, Alloc))


def _vector_width(kernel: Kernel, surveys: Sequence[Survey], group: Group, most: int) -> int:
    windows = [(s.sweep, w) for s in surveys for w in s.windows.found]
    steps = [w.step for _, w in windows if not w.is_contiguous]
    has_near_steps = any(isinstance(step, Const) and 0 < abs(step.value) < 8 for step in steps)
    contiguous = [(sweep, w) for sweep, w in windows if w.is_contiguous]
    if (
        any(s.windows.strays for s in surveys)
        or has_near_steps
        or group.stride > 1
        or not contiguous
    ):
        return 1
    sweep = surveys[0].sweep
    width = VECTOR_BYTES // max(w.array.dtype.itemsize for _, w in contiguous)
    code = max(code_size(s.sweep.body) for s in surveys)

    def suits(sweep: Sweep, window: Window) -> bool:
        way = route(kernel, sweep, window, group, width)
        is_odd = window.width & (window.width - 1) != 0
        is_small = width * window.nbytes <= _BLOCKED_BYTES
        return way == Route.DIRECT or (way == Route.STAGED and is_odd and is_small)

    while width > 1 and not (
        width <= most
        and width * code <= _MOST_VECTOR_CODE
        and (len(sweep.indices) == 1 or kernel.sizes.divides(width, sweep.extents[-1]))
        and all(suits(*pair) for pair in contiguous)
    ):
        width //= 2
    return width


def _blocked_width(kernel: Kernel, surveys: Sequence[Survey], group: Group, items: int) -> int:
    """The width at which a thread's items are all neighbours, if that is worth staging them.

    Each stripe of a scan costs a warp several rounds of shuffles, which a costly operator makes
    slower than memory. One long stripe costs them once.
    """
    windows = [(s.sweep, w) for s in surveys for w in s.windows.found]
    if not windows or any(s.windows.strays and not contains(s.sweep, Remembered) for s in surveys):
        return 1
    operators = [operator for s in surveys for operator in ordered_operators(s.sweep)]
    shuffling = 7 * sum(code_size(op) + _SHUFFLE_COST * operator_words(op) for op in operators)
    widest = max(w.nbytes for _, w in windows)
    spare = _SLOTS_PER_BYTE * sum(w.nbytes for _, w in windows) * max(VECTOR_BYTES // widest, 1)
    if shuffling <= spare and not contains(surveys[0].sweep, Remembered):
        return 1
    width = _floor_power(min(items, _BLOCKED_BYTES // widest))
    ways = {route(kernel, sweep, w, group, width) for sweep, w in windows}
    return width if ways <= {Route.DIRECT, Route.STAGED} else 1


def _floor_power(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def fits_registers(
    sizes: Sizes, surveys: Sequence[Survey], group: Group, threads: int
) -> int | None:
    """The most points that sweeps of one extent can have, if a group in a block of `threads` has
    the registers to keep them all."""
    registers = 32 if threads > 512 else 64 if threads > 256 else 80
    code = sum(code_size(s.sweep.body) + 1 for s in surveys)
    items = min(_MOST_ITEMS, registers // words_per_item(surveys), _MOST_ROW_CODE // code)
    if items == 0 or any(_is_one_at_a_time(s.sweep) for s in surveys):
        items = 1
    return sizes.capacity(product(surveys[0].sweep.extents), items * group.size)


def whole_layout(kernel: Kernel, surveys: Sequence[Survey], group: Group) -> Layout | None:
    """The layout in which one chunk covers sweeps of one extent, if their registers allow it."""
    capacity = fits_registers(kernel.sizes, surveys, group, kernel.threads)
    if capacity is None:
        return None
    items = max(ceiling(capacity, group.size), 1)
    width = _vector_width(kernel, surveys, group, _floor_power(2 * items - 1))
    width = max(width, _blocked_width(kernel, surveys, group, items))
    return Layout(group, ceiling(items, width), width, is_whole=True)


def chunked_layout(kernel: Kernel, each: Survey, group: Group, sharers: int = 1) -> Layout:
    """The layout for a sweep of any length that up to `sharers` groups work on."""
    sweep = each.sweep
    if _is_one_at_a_time(sweep):
        return Layout(group, 1, 1)
    points = math.prod(map(kernel.sizes.estimate, sweep.extents))
    registers = _SCAN_REGISTERS if sweep.scans and kernel.threads <= 512 else _CHUNK_REGISTERS
    most = _SCAN_ITEMS if sweep.scans else _FOLD_ITEMS if sweep.folds else _MAP_ITEMS
    code = code_size(sweep.body) + sum(code_size(fold.operator) for fold in sweep.folds) + 1
    affordable = min(most, _MOST_CHUNK_CODE // code, max(points // group.size, 1))
    items = _floor_power(min(affordable, registers // words_per_item([each])))
    width = _vector_width(kernel, [each], group, max(points // group.size, 1))
    reusing = _floor_power(min(affordable, 2 * registers // words_per_item([each])))
    blocked = _blocked_width(kernel, [each], group, items if sweep.scans else 2 * reusing)
    if blocked > width:
        return Layout(group, 1, blocked)
    items = min(items, _floor_power(points // (group.size * sharers)))
    return Layout(group, max(items // width, 1), width)


def is_by_column(sweep: Sweep, window: Window) -> bool:
    """Whether a window is the same in every row, as a broadcast operand is."""
    return set(window.start.variables).isdisjoint(sweep.indices[:-1]) and not window.is_stored


def planar_layout(kernel: Kernel, each: Survey, group: Group, sharers: int) -> Layout | None:
    """Rectangular chunks, for a sweep with rows and columns whose order does not matter. They load
    a broadcast operand once, find a stencil's neighbours in cache, and keep a transpose's sectors
    whole."""
    sweep, sizes, windows = each.sweep, kernel.sizes, each.windows.found
    if len(sweep.indices) == 1 or group.stride > 1 or ordered_operators(sweep):
        return None
    rows, columns = (
        math.prod(map(sizes.estimate, sweep.extents[:-1])),
        sizes.estimate(sweep.extents[-1]),
    )
    flat = chunked_layout(kernel, each, group)
    length = ceiling(columns, flat.width)
    across = length if length <= 2 * WARP else WARP if flat.width > 1 or length < 256 else 2 * WARP
    if sweep.extents[-1].variables:
        across = power_of_two_above(across)
    transposed = [
        w.array.dtype.itemsize
        for w in windows
        if abs(sizes.guess(w.start.coefficient(sweep.indices[-2]))) == 1 < abs(sizes.guess(w.step))
    ]
    if transposed and length >= WARP // 4:
        across = WARP // 4 if flat.width == 1 else WARP * max(*transposed, 4) // SECTOR_BYTES
    while (
        rows < group.size // max(across, 1) and across < length and group.size % (2 * across) == 0
    ):
        across *= 2
    if across == 0 or rows < group.size // across:
        return None
    vectors = flat.vectors
    if (shared := [w for w in windows if is_by_column(sweep, w)]) and not _is_one_at_a_time(sweep):
        own = max(words_per_item([each]) - sum(_words(w.nbytes) for w in shared), 1)
        code = code_size(sweep.body) + 1
        vectors = max(vectors, min(_MOST_ITEMS // own, _MOST_CHUNK_CODE // code) // flat.width)
    down = group.size // across
    tiles = ceiling(rows, down) * ceiling(length, across)
    vectors = _floor_power(min(vectors, rows // down, tiles // sharers))
    return Layout(group, vectors, flat.width, across=across)
