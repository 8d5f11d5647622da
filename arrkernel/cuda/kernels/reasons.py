"""What a kernel's version is called in docs/kernels.md, and a sentence on why it was chosen."""

from arrkernel.cuda.kernels.groups import WARP, Group
from arrkernel.cuda.kernels.histograms import Private
from arrkernel.cuda.kernels.layouts import Route
from arrkernel.cuda.kernels.pairs import Tiling
from arrkernel.cuda.kernels.sizes import Sizes
from arrkernel.cuda.kernels.spreading import Spread
from arrkernel.cuda.kernels.surveys import Remembered, contains, likely_repeats, own_sweeps
from arrkernel.ir import Accumulate, Sweep

Reason = tuple[str, str]


def for_one_block(threads: int) -> Reason:
    return "one block", f"each step is small, so {threads} threads run them all in one launch."


def for_split(rows: Sweep, inner: Sweep, team: Group, sizes: Sizes) -> Reason:
    kind = "columns" if team.stride > 1 else "rows"
    shape = f"{likely_repeats(rows, sizes)} {kind} of {likely_repeats(inner, sizes)}"
    sharers = f"every {team.stride} neighbours get" if team.stride > 1 else "each gets"
    joined = "look back at each other" if inner.scans else "the last to finish joins"
    why = f"{shape} are too few to fill the device, so {sharers} many blocks, which {joined}."
    return f"split {kind}", why


def for_histogram(private: Private) -> Reason:
    how = f"keeps {private.copies} copies of" if private.copies > 1 else "keeps"
    if private.passes > 1:
        how = f"takes one of {private.passes} ranges of"
    return "histogram", f"a block updates each bin often, so it {how} the bins in shared memory."


def for_tiles(tiling: Tiling) -> Reason:
    return "tiles", (
        f"many points share each load of the fold, so a block brings {tiling.depth} steps at a time"
        f" into shared memory, and a thread keeps {tiling.rows} by {tiling.columns} totals."
    )


def for_rows(sweep: Sweep, group: Group, sizes: Sizes) -> Reason:
    rows = likely_repeats(sweep, sizes)
    length = max(likely_repeats(inner, sizes) for inner in own_sweeps(sweep.body.body))
    if group.stride > 1:
        return "columns", (
            f"{group.size} threads share each of {rows} columns of {length}, in step with"
            f" {group.stride - 1} neighbours, so that accesses are coalesced across columns."
        )
    return "block rows" if group.size > WARP else "warp rows", (
        f"{group.size} threads share each of {rows} rows of {length}: enough to keep accesses"
        " coalesced and the device full, and few enough to combine their results quickly."
    )


def for_points(spread: Spread) -> Reason:
    layout = spread.layout
    kind, why = _for_points(spread)
    items = f"{layout.items} item{'s' * (layout.items > 1)} a thread"
    vectors = f", in vectors of {layout.width}" * (layout.width > 1)
    return kind, f"{why}; {items}{vectors}{', one below another' * bool(layout.across)}."


def _for_points(spread: Spread) -> Reason:
    sweep = spread.sweep
    if contains(sweep, Remembered):
        return "ragged", "rows differ in length, so threads share the elements, and scan segments"
    if sweep.scans:
        return "scan", "in one pass, each block scans a tile and looks back for its prefix"
    if any(way == Route.STAGED and window.width > 1 for window, way in spread.routes.items()):
        return "short rows", "a thread takes whole rows, coalesced by way of shared memory"
    if any(own_sweeps(sweep.body.body)):
        return "thread rows", "there are enough rows for each thread to run its own"
    if sweep.folds:
        order = "" if all(fold.operator.commutes for fold in sweep.folds) else " in order"
        return "reduce", f"blocks reduce their chunks{order}, and the last to finish joins them"
    if contains(sweep, Accumulate):
        return "global histogram", "a block would update few bins twice, so all update in place"
    return "map", "the points are independent"
