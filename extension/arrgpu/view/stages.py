"""The Stages tab: the IR after each pass with what the pass changed, beside the CUDA."""

import difflib
import re
from collections.abc import Sequence

from arrgpu.view.code import Row, listing
from arrgpu.view.kernels import cuda_listing
from arrgpu.view.markup import Html, heading, join, note, plural, tag
from arrgpu.view.model import CellRun, Kernel
from arrkernel import ir
from arrkernel.runtime.report import RegionReport

_LONGEST_COMPARED = 1500  # Lines. Comparing takes quadratic time at worst.
_MOST_KERNELS = 8
_PURPOSES = {
    "front end": "The cell as it was written: each NumPy call is a sweep with an array of its own.",
    "differentiate": "The cell as it was written, with its derivatives.",
    "simplify": "Folds constants, shares repeated work and removes dead code.",
    "hoist checks": "Makes each bounds check once, and as early as it can.",
    "last values": "Computes after a loop what the loop only assigns.",
    "loops to sweeps": "Turns loops whose trips are independent into parallel sweeps.",
    "flatten loop nests": "Joins nested sweeps into one index space.",
    "unroll": "Turns tiny axes into plain scalars.",
    "inline": "Computes a temporary where it is read, instead of storing it.",
    "swap buffers": "Runs a stencil over two buffers, with no copy back.",
    "fuse": "Merges sweeps that share axes, and shrinks temporaries to rows and scalars.",
    "distribute": "Splits a row kernel again where the rows are few and huge, or are columns.",
    "interchange": "Moves a loop of element-wise steps inside its sweep.",
    "carry recurrences": "Keeps the previous element in a register.",
    "flatten": "Merges perfect nests and contiguous axes.",
    "hoist": "Moves what does not change out of loops and sweeps.",
}


def purpose(region: RegionReport, stage: str) -> Html:
    """What a pass is for, and what it did to the numbers of sweeps and of arrays."""
    after, before = _census(region.programs[stage]), _census(_previous(region, stage))
    changes = [
        tag("span.whole", f"{old} → " if before and old != new else "", plural(new, noun))
        for noun, old, new in zip(("outer sweep", "new array"), before or after, after)
    ]
    return note(_PURPOSES.get(stage, ""), " ", tag("b", changes[0], ", ", changes[1], "."))


def _census(program: ir.Program | None) -> tuple[int, ...]:
    def outermost(block: ir.Block) -> list[ir.Stmt]:
        inner = (b for s in block.body if not isinstance(s, ir.Sweep) for b in s.blocks)
        return [*block.body, *(s for each in inner for s in outermost(each))]

    if program is None:
        return ()
    statements = outermost(program.body)
    return tuple(sum(isinstance(s, kind) for s in statements) for kind in (ir.Sweep, ir.Alloc))


def _previous(region: RegionReport, stage: str) -> ir.Program | None:
    names = list(region.programs)
    position = names.index(stage)
    return region.programs[names[position - 1]] if position else None


def ir_pane(
    run: CellRun, region: RegionReport, stage: str, changes: bool, most: int = 3000
) -> Html:
    rows = _rows(run, region.programs[stage])
    before, remark = _previous(region, stage), f"after {stage}"
    if changes and before and len(rows) <= _LONGEST_COMPARED:
        rows = _compared(_rows(run, before), rows)
        added, removed = (sum(row.kind == kind for row in rows) for kind in ("added", "removed"))
        remark += f": +{added} −{removed}"
    return tag("div.pane", heading("IR", remark), listing(rows, "ir", f"IR after {stage}", most))


def _rows(run: CellRun, program: ir.Program) -> list[Row]:
    return [Row(line.text, "", run.links(line.span)) for line in ir.listing(program)]


def _compared(before: list[Row], after: list[Row]) -> list[Row]:
    """Both listings as one. A temporary's new number, or a new indent, is no change."""
    old, new = (
        [re.sub(r"_\d+\b", "", row.text.strip()) for row in rows] for rows in (before, after)
    )
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=len(after) > 400)
    merged = []
    for verb, old_start, old_end, start, end in matcher.get_opcodes():
        if verb == "equal":
            merged += after[start:end]
        else:
            merged += [Row(r.text, "−", r.links, "removed") for r in before[old_start:old_end]]
            merged += [Row(r.text, "+", r.links, "added") for r in after[start:end]]
    return merged


def cuda_pane(run: CellRun, kernels: Sequence[Kernel], most: int = 3000) -> Html:
    if not kernels:
        return tag("div.pane", heading("CUDA"), note("None: no work here is for a GPU."))
    remark = "that a GPU would run" if kernels[0].letter else "that ran"
    listings = [
        [tag("div.caption", kernel.badge, " ", kernel.event.name), cuda_listing(run, kernel, most)]
        for kernel in kernels[:_MOST_KERNELS]
    ]
    rest = len(kernels) - _MOST_KERNELS
    more = rest > 0 and note(f"The Kernels tab has {rest} more.")
    return tag("div.pane", heading("CUDA", remark), tag("div.stack", listings, more))


def side_by_side(*panes: Html) -> Html:
    return join(tag("div.panes", panes))
