"""The Stages tab: the IR after each pass with what the pass changed, beside the CUDA."""

import difflib
import re
from collections import Counter
from collections.abc import Sequence

from arrgpu.view.code import Row, listing
from arrgpu.view.kernels import cuda_listing
from arrgpu.view.markup import Html, heading, join, note, plural, tag
from arrgpu.view.model import CellRun, Kernel, final_program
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
    "split borders": "Treats the edges of a roll or a pad apart, so the interior is contiguous.",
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


def ir_pane(run: CellRun, region: RegionReport, stage: str) -> Html:
    """The program after a pass, in which the lines that the pass made are marked."""
    return _pane(_compared(run, region, stage)[1], f"after {stage}")


def earlier_pane(run: CellRun, region: RegionReport, stage: str) -> Html:
    """The program that a pass was given, in which the lines that it removed are marked."""
    if rows := _compared(run, region, stage)[0]:
        return _pane(rows, f"before {stage}")
    return tag("div.pane", heading("IR", "before"), note("None: this is the first stage."))


def final_pane(run: CellRun, region: RegionReport, most: int) -> Html:
    return _pane(_rows(run, final_program(region)), "after the last pass", most)


def _pane(rows: list[Row], when: str, most: int = 3000) -> Html:
    changes = Counter(row.kind for row in rows if row.kind)
    remarks = [f" · {plural(n, 'line')} {kind}" for kind, n in changes.items()]
    return tag("div.pane", heading("IR", [when, remarks]), listing(rows, "ir", f"IR {when}", most))


def _rows(run: CellRun, program: ir.Program) -> list[Row]:
    return [Row(line.text, "", run.links(line.span)) for line in ir.listing(program)]


def _compared(run: CellRun, region: RegionReport, stage: str) -> tuple[list[Row], list[Row]]:
    """The rows before and after a pass. A temporary's new number, or a new indent, is no change."""
    given = _previous(region, stage)
    before, after = _rows(run, given) if given else [], _rows(run, region.programs[stage])
    if not before or max(len(before), len(after)) > _LONGEST_COMPARED:
        return before, after
    old, new = (
        [re.sub(r"_\d+\b", "", row.text.strip()) for row in rows] for rows in (before, after)
    )
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=len(after) > 400)
    for verb, old_start, old_end, start, end in matcher.get_opcodes():
        if verb != "equal":
            for row in before[old_start:old_end]:
                row.number, row.kind = "−", "removed"
            for row in after[start:end]:
                row.number, row.kind = "+", "added"
    return before, after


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
