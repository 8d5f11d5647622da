"""What the notebooks share: exercises that check themselves, and a few ways to count and to draw.

Checks read nothing but results and `ark.last_run()`, so an autograder can do the same.
"""

import timeit
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

import arrkernel as ark
from arrkernel.cuda.device import Counters
from arrkernel.runtime.targets import device_for
from arrkernel.sim import Watch
from arrkernel.sim.trace import Access, BlockTrace

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#6b7280"
PALE_BLUE, PALE_ORANGE, PALE_GREEN, PALE_GREY = "#cfe5f5", "#fbd9b9", "#c9ecdf", "#eef0f3"

plt.rcParams.update(
    {
        "figure.figsize": (7, 3),
        "figure.dpi": 100,
        "figure.constrained_layout.use": True,
        "axes.prop_cycle": plt.cycler(color=[BLUE, ORANGE, GREEN, GREY], ls=["-", "--", "-.", ":"]),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10,
        "legend.frameon": False,
    }
)


# Exercises


class Checks:
    """The findings of one exercise."""

    def __init__(self) -> None:
        self.findings: list[tuple[bool, str]] = []

    @property
    def all_hold(self) -> bool:
        return all(holds for holds, _ in self.findings)

    def that(self, claim: str, holds: object) -> None:
        self.findings.append((bool(holds), claim))

    def result(self, got: Any, expected: ArrayLike, tolerance: float = 1e-5) -> None:
        """Floats may be off by `tolerance` times the largest expected value."""
        got, expected = np.asarray(got), np.asarray(expected)
        if got.shape != expected.shape:
            return self.that(f"the result has shape {got.shape}, not {expected.shape}", False)
        slack = tolerance * abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0
        wrong = np.argwhere(~np.isclose(got, expected, rtol=0, atol=slack))
        if not len(wrong):
            return self.that("the result is right", True)
        first = tuple(wrong[0].tolist())
        place = f"element {list(first)}" if first else "the result"
        form = ".4g" if expected.dtype.kind == "f" else ""
        self.that(f"{place} is {got[first]:{form}}, and should be {expected[first]:{form}}", False)

    def at_most(self, what: str, value: float, limit: float) -> None:
        self.that(f"{what}: {value:,} (at most {limit:,})", value <= limit)


@contextmanager
def exercise(number: str) -> Iterator[Checks]:
    """Print a verdict. An attempt that raises is one more finding, so Run All goes on."""
    checks = Checks()
    try:
        yield checks
    except ark.KernelFault as fault:
        checks.that(str(fault), False)
    except Exception as error:
        checks.that(f"{type(error).__name__}: {error}", False)
    print(f"Exercise {number}: {'solved' if checks.all_hold else 'not solved yet'}")
    for holds, text in checks.findings:
        print(" ", "✓" if holds else "✗", text.replace("\n", "\n    "))


# Counting


def simulate(function: Callable[..., Any], *arguments: Any, fuse: bool = True) -> Any:
    """Call a NumPy function as GPU kernels in the simulator. All of it must compile."""
    return ark.jit(function, target="sim", strict=True, fuse=fuse)(*arguments)


def launches() -> int:
    """How many kernels the latest run launched on the simulated GPU."""
    return sum(launch.target == "sim" for launch in ark.last_run().launches)


def counted() -> Counters:
    """The simulator's counters, summed over the latest run."""
    rows = [astuple(launch.counters) for launch in ark.last_run().launches if launch.counters]
    return Counters(*map(sum, zip(*rows)))


def passes(array: np.ndarray) -> int:
    """The latest run's reads and writes of global memory, in whole multiples of an array's size."""
    counters = counted()
    return round((counters.bytes_read + counters.bytes_written) / array.nbytes)


def global_atomics(trace: BlockTrace) -> int:
    """The latest launch's atomics on global memory, from the lines where the trace saw any."""
    atomics = [access for access in trace.accesses if access.kind == "atomic"]
    lines = {access.line for access in atomics if access.space == "global"}
    by_line = ark.last_run().launches[-1].completion.line_counters
    return sum(by_line[line].atomics for line in lines)


def watch(kernel: Callable[..., None], *arguments: Any, grid: Any, block: Any) -> BlockTrace:
    """Launch a hand-written kernel, and record its first block and first warp."""
    with device_for("sim").observing(watch=Watch()):
        kernel(*arguments, grid=grid, block=block)
    return ark.last_run().launches[-1].completion.trace


def seconds(function: Callable[..., object], *arguments: Any, repeats: int = 5) -> float:
    """The best of a few calls, after one to compile and to warm the caches."""
    call = lambda: function(*arguments)
    call()
    return min(timeit.repeat(call, number=1, repeat=repeats))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [header, *([f"{x:,}" if isinstance(x, int) else str(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for label, *values in cells:
        print(label.ljust(widths[0]), *map(str.rjust, values, widths[1:]), sep="   ")


# Drawing. In a diagram, element `column` of row `row` is a box centred at (column, row).


def diagram(columns: float, rows: float, title: str = "", ax: Axes | None = None) -> Axes:
    if ax is None:
        size = (min(0.42 * columns + 1.5, 9), 0.42 * rows + 0.3 + 0.3 * bool(title))
        ax = plt.subplots(figsize=size)[1]
    ax.set(xlim=(-0.6, columns - 0.4), ylim=(rows - 0.5, -0.5), title=title)
    ax.axis("off")
    return ax


def boxes(
    ax: Axes,
    row: float,
    values: Iterable[object],
    label: str = "",
    fill: str | Sequence[str] = PALE_GREY,
    marked: ArrayLike = False,
) -> None:
    """One row of a diagram. Marked boxes are orange, outlined and bold."""
    values = list(values)
    fills, marks = (np.broadcast_to(each, len(values)) for each in (fill, marked))
    for column, (value, colour, is_marked) in enumerate(zip(values, fills, marks)):
        look = {"fc": PALE_ORANGE, "ec": ORANGE} if is_marked else {"fc": colour, "ec": "none"}
        ax.add_patch(Rectangle((column - 0.45, row - 0.36), 0.9, 0.72, **look))
        text, weight = "" if value is None else str(value), "bold" if is_marked else "normal"
        ax.text(column, row, text, ha="center", va="center", size=9, weight=weight)
    ax.text(-0.8, row, label, ha="right", va="center")


def arrow(
    ax: Axes, start: tuple[float, float], end: tuple[float, float], colour: str = GREY
) -> None:
    """From the edge of one box to that of a box in another row. Each is (column, row)."""
    edge = 0.36 if end[1] > start[1] else -0.36
    style = {"arrowstyle": "-|>", "color": colour, "lw": 0.9, "shrinkA": 0, "shrinkB": 0}
    ax.annotate("", (end[0], end[1] - edge), (start[0], start[1] + edge), arrowprops=style)


def draw_block(trace: BlockTrace, name: str, step: int, reach: Callable[[int], int]) -> Axes:
    """A shared array at each barrier up to `step`, with the slots that were written marked.

    Thread `t` is taken to write slot `t`, from that slot and the one `reach(step)` to its right.
    """
    phases = [phase for phase in trace.phases if phase.writers and not phase.is_last]
    ax = diagram(trace.threads, 1.6 * len(phases) - 0.6, f"The shared array “{name}”, step by step")
    for number, phase in enumerate(phases[: step + 1]):
        values, row = phase.shared[name][: trace.threads], 1.6 * number
        written = [number > 0 and slot in phase.writers for slot in range(len(values))]
        boxes(ax, row, values, f"step {number}" if number else "loaded", marked=written)
        for slot in np.flatnonzero(written):
            arrow(ax, (slot, row - 1.6), (slot, row))
            arrow(ax, (slot + reach(number), row - 1.6), (slot, row), BLUE)
    return ax


def draw_access(access: Access) -> None:
    """Where one warp's load or store fell: over sectors if global, and over banks if shared."""
    words = np.array(access.offsets) // 4
    if access.space == "global":
        height = max(words.max() // 32 + 1, 4)
        title = f"{access.sectors} sectors of 32 bytes are moved, for 128 bytes that are wanted"
    else:
        height = max(np.bincount(words % 32).max(), 4)
        title = f"Turns that the load takes at the 32 banks: {access.bank_conflicts + 1}"
    ax = diagram(32, height, ax=plt.subplots(figsize=(8, 0.24 * height + 0.6))[1], title=title)
    for row in range(height):
        if access.space == "global":
            here = range(32 * row, 32 * row + 32)
            lanes = [next(iter(np.flatnonzero(words == word)), None) for word in here]
            fills = [PALE_BLUE if word // 8 in words // 8 else PALE_GREY for word in here]
            label = f"byte {128 * row}"
        else:
            queues = [np.flatnonzero(words % 32 == bank) for bank in range(32)]
            lanes = [queue[row] if row < len(queue) else None for queue in queues]
            fills, label = [PALE_GREY] * 32, f"turn {row + 1}"
        boxes(ax, row, lanes, label, fills, marked=[lane is not None for lane in lanes])
    if access.space == "global":
        ax.vlines([7.5, 15.5, 23.5], -0.5, height - 0.5, color=GREY, lw=0.8)


def pictures(images: dict[str, np.ndarray], height: float = 2.6, **style: Any) -> None:
    """Matrices side by side, under their titles. `style` goes to `imshow`."""
    rows, columns = next(iter(images.values())).shape
    size = (len(images) * height * columns / rows, height + 0.3)
    axes = plt.subplots(1, len(images), figsize=size, squeeze=False)[1][0]
    for ax, (title, image) in zip(axes, images.items()):
        ax.imshow(image, **{"cmap": "magma", **style})
        ax.set_title(title)
        ax.axis("off")
