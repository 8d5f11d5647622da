"""The Fusion tab. Kernels stand in a row above memory, so each arrow between the two is traffic."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from arrgpu.view import dataflow
from arrgpu.view.code import link_classes
from arrgpu.view.dataflow import Box, Memory, Step
from arrgpu.view.markup import (
    Html,
    figures,
    heading,
    hue,
    join,
    note,
    plural,
    shorten,
    size,
    svg,
    table,
    tag,
)
from arrgpu.view.model import CellRun, Kernel, final_program, optimised, planned_launches
from arrkernel.optimise.decisions import Decision
from arrkernel.runtime.report import RegionReport

_STEP_WIDTH, _STEP_HEIGHT, _STEP_GAP = 96, 44, 22
_PADDING, _BOX_GAP, _MARGIN = 14, 18, 8
_STEP_TOP, _BOX_BOTTOM, _MEMORY_TOP, _ARRAY_TOP, _HEIGHT = 62, 122, 186, 196, 268
_ARRAY_WIDTH, _ARRAY_HEIGHT, _ARRAY_GAP = 84, 42, 10
_MOST_ARRAYS = 64


def boxes_that_ran(run: CellRun, region: RegionReport) -> list[Box]:
    kernels = run.kernels_of(region)
    if any(kernel.is_cuda for kernel in kernels):
        return _boxes_of_kernels(region, final_program(region), kernels)
    return dataflow.boxes_of_program(final_program(region), region)


def _boxes_of_kernels(region: RegionReport, program: Any, kernels: list[Kernel]) -> list[Box]:
    sharing: dict[int, list[Kernel]] = {}  # One piece of IR can take several launches.
    for kernel in kernels:
        sharing.setdefault(id(kernel.event.statements), []).append(kernel)
    calls = max(region.calls, 1)
    parts = ((k, k[0].event.statements, max(k[0].count // calls, 1)) for k in sharing.values())
    return dataflow.boxes_of_kernels(program, region, parts)


def comparison(run: CellRun, region: RegionReport, fuse: bool) -> Html:
    """The tab with fusion on or off, whichever way the cell ran."""
    stages = {on: optimised(region, region.target, on) for on in (True, False)}
    swept = {on: dataflow.boxes_of_program(stages[on].program, region) for on in stages}
    boxes, noun = swept[fuse], "Passes over memory"
    counts = {on: len(swept[on]) for on in stages}
    if region.target != "cpu":
        planned = {on: planned_launches(region, on) for on in stages}
        kernels = [Kernel(launch, number=n) for n, launch in enumerate(planned[fuse], 1)]
        boxes, noun = _boxes_of_kernels(region, stages[fuse].program, kernels), "Kernels"
        counts = {on: len(planned[on]) for on in stages}
        times = {step.span: box.times for box in swept[fuse] for step in box.steps}
        for box in boxes:
            box.times = min(times.get(step.span, 1) for step in box.steps)
    if fuse == run.report.fused:
        boxes = boxes_that_ran(run, region)
    fused, unfused = (dataflow.traffic(swept[on]) for on in (True, False))
    saved = max(unfused - fused, 0)
    share = unfused and tag("i", f" ({saved / unfused:.0%})")
    return join(
        figures(
            (f"{noun}, off → on", f"{counts[False]} → {counts[True]}"),
            ("Memory traffic, off → on", f"{size(unfused)} → {size(fused)}"),
            ("Fusion saves", join(size(saved), share or None)),
        ),
        picture(run, region, boxes, stages[fuse].decisions),
        note(
            "Traffic is worked out from the arrays’ sizes, for one call. A ",
            "kernel" if region.target != "cpu" else "pass",
            " is taken to fetch an element once, however often it uses it.",
        ),
        decisions(run, stages[True].decisions) if fuse else None,
    )


def _refusals(made: Sequence[Decision]) -> list[Decision]:
    """The latest for each cause, unless a later round fused those lines after all."""
    latest = {(each.first, each.second, each.array): each for each in made}
    causes = {(d.second, d.array, d.reason): d for d in latest.values() if not d.fused}
    explained = {(second, reason) for second, array, reason in causes if array}
    kept = [d for d in causes.values() if d.array or (d.second, d.reason) not in explained]
    return sorted(kept, key=lambda each: each.second.outermost.line if each.second else 0)


def decisions(run: CellRun, made: Sequence[Decision], most: int = 60) -> Html:
    def lines(decision: Decision) -> str:
        found = dict.fromkeys(filter(None, map(run.line, (decision.first, decision.second))))
        return (" → " if decision.array else " and ").join(found)

    marked = [
        (tag("b.bad", tag("span.refusal", number), " kept apart"), each)
        for number, each in enumerate(_refusals(made), 1)
    ]
    marked += [(tag("b.good", "✓ fused"), each) for each in made if each.fused]
    rows = {(mark, lines(each), each.array, each.reason): None for mark, each in marked[: 4 * most]}
    if not rows:
        return note("There was nothing to fuse.")
    cells = [[mark, where, tag("code", array), why] for mark, where, array, why in rows][:most]
    return join(heading("Decisions"), table(["", "Lines", "Array", "Why"], cells, "prose"))


def picture(
    run: CellRun, region: RegionReport, boxes: list[Box], made: Sequence[Decision], most: int = 48
) -> Html:
    if not boxes:
        return note("This region has no parallel work.")
    whole = run.kernels_of(region)[:1] if region.target == "cpu" else []
    drawing = _Drawing(run, boxes[:most], region.target == "cpu", *whole)
    refused = {
        each.array: n for n, each in reversed([*enumerate(_refusals(made), 1)]) if each.array
    }
    rest = len(boxes) - most
    return join(drawing.picture(refused), rest > 0 and note(f"{rest} more are not drawn."))


class _Drawing:
    """On the CPU, all boxes are parts of one `whole` kernel."""

    def __init__(
        self, run: CellRun, boxes: list[Box], on_cpu: bool, whole: Kernel | None = None
    ) -> None:
        self.run, self.boxes, self.on_cpu, self.whole = run, boxes, on_cpu, whole
        self.moved = {  # The bytes of each step's box, for each array and direction.
            (step, memory, is_write): nbytes
            for box in boxes
            for step in box.steps
            for is_write, counts in ((False, box.reads), (True, box.writes))
            for memory, nbytes in counts.items()
        }
        self.centre: dict[Step | Memory, float] = {}
        self.frames: list[Html] = []
        left: float = _MARGIN
        for number, box in enumerate(boxes, 1):
            left = self.place_box(box, number, left) + _BOX_GAP
        self.width = max(left - _BOX_GAP, self.place_arrays(), 160) + _MARGIN
        self.ports: dict[Step, list[tuple[Memory, bool]]] = {}  # From left to right.
        drawn = [each for each in self.transfers() if each[1] in self.centre]
        for step, memory, is_write in sorted(drawn, key=lambda each: self.centre[each[1]]):
            self.ports.setdefault(step, []).append((memory, is_write))

    def place_box(self, box: Box, number: int, left: float) -> float:
        pitch = _STEP_WIDTH + _STEP_GAP
        for position, step in enumerate(box.steps):
            self.centre[step] = left + _PADDING + position * pitch + _STEP_WIDTH / 2
        width = len(box.steps) * pitch - _STEP_GAP + 2 * _PADDING
        title = f"{'Pass' if self.on_cpu else 'Kernel'} {number}"
        if self.whole:
            title = title if len(self.boxes) > 1 else self.whole.label
            number = self.whole.number
        elif box.owner:
            number = box.owner[0].number
            title = " + ".join(kernel.label for kernel in box.owner)
            title += f" {box.owner[0].event.name}" * (len(box.steps) > 1)
        title += f" ×{box.times:,}" * (box.times > 1)
        self.frames.append(
            tag(
                f"g.box.{hue(number)}",
                tag("rect", x=left, y=4, width=width, height=_BOX_BOTTOM - 4, rx=10),
                tag("text", shorten(title, int(width / 8)), x=left + _PADDING, y=25),
            )
        )
        return left + width

    def place_arrays(self) -> float:
        """Each array goes below the steps that use it, or as near as the others allow."""
        users: dict[Memory, list[float]] = {}
        for step, memory, is_write in self.transfers():
            users.setdefault(memory, []).append(self.centre[step] + is_write)
        wanted = {memory: fmean(places[:2]) for memory, places in users.items()}
        edge: float = _MARGIN
        for memory in sorted(wanted, key=wanted.__getitem__)[:_MOST_ARRAYS]:
            self.centre[memory] = max(wanted[memory], edge + _ARRAY_GAP + _ARRAY_WIDTH / 2)
            edge = self.centre[memory] + _ARRAY_WIDTH / 2
        return edge + _ARRAY_GAP

    def steps(self) -> list[Step]:
        return [step for box in self.boxes for step in box.steps]

    def transfers(self) -> list[tuple[Step, Memory, bool]]:
        """A box fetches an array once: for the first of its steps that needs it."""
        found = []
        for box in self.boxes:
            readers = {m: s for s in reversed(box.steps) for m in s.inputs if isinstance(m, Memory)}
            found += [(step, memory, False) for memory, step in readers.items()]
            found += [(step, memory, True) for step in box.steps for memory in step.outputs]
        return found

    def picture(self, refused: dict[str, int]) -> Html:
        arrays = [each for each in self.centre if isinstance(each, Memory)]
        largest = max(self.moved.values(), default=0) or 1
        band = tag(
            "g.memory",
            tag("rect", x=_MARGIN, y=_MEMORY_TOP, width=self.width - 2 * _MARGIN, height=78, rx=10),
            tag(
                "text", "MEMORY" if self.on_cpu else "GLOBAL MEMORY", x=_MARGIN + 12, y=_HEIGHT - 12
            ),
        )
        names = ", ".join(memory.name or "a temporary" for memory in arrays)
        return svg(
            self.width,
            _HEIGHT,
            f"{plural(len(self.boxes), 'box', 'boxes')} of work, reading and writing {names}",
            band,
            self.frames,
            self.flows(),
            [self.transfer(s, *port, largest) for s in self.ports for port in self.ports[s]],
            map(self.step, self.steps()),
            [self.array(memory, refused.get(memory.name)) for memory in arrays],
        )

    def flows(self) -> list[Html]:
        """Values that stay on the chip: an array that an earlier step has fetched is one too."""
        edges: dict[tuple[Step, Step], bool] = {}
        for box in self.boxes:
            fetched: dict[Any, Step] = {}
            for step in box.steps:
                for source in step.inputs:
                    if isinstance(source, Memory):
                        source = fetched.setdefault(source, step)
                    if source is not step and source in self.centre:
                        edges[source, step] = step.position - source.position == 1
        return [self.flow(*pair, is_next) for pair, is_next in edges.items()]

    def flow(self, source: Step, step: Step, is_next: bool) -> Html:
        start, end, top = self.centre[source], self.centre[step], _STEP_TOP
        if is_next:
            start, end, y = start + _STEP_WIDTH / 2, end - _STEP_WIDTH / 2, top + _STEP_HEIGHT / 2
            line, head = f"M{start:.0f} {y:.0f}H{end - 6:.0f}", f"M{end:.0f} {y:.0f}l-8 -4v8z"
        else:
            start, end, rise = start + 14, end - 14, min(22 + (end - start) / 30, 36)
            line = f"M{start:.0f} {top}C{start:.0f} {top - rise:.0f} {end:.0f} {top - rise:.0f}"
            line, head = f"{line} {end:.0f} {top - 6}", f"M{end:.0f} {top}l-4 -8h8z"
        return tag("g.flow", tag("path", d=line), tag("path", d=head))

    def transfer(self, step: Step, memory: Memory, is_write: bool, largest: int) -> Html:
        """An arrow that is thicker for more bytes."""
        siblings = self.ports[step]
        share = (siblings.index((memory, is_write)) + 1) / (len(siblings) + 1)
        above = self.centre[step] + (share - 0.5) * _STEP_WIDTH
        below = self.centre[memory] + max(-22, min(22, (above - self.centre[memory]) / 2))
        top, bottom = _STEP_TOP + _STEP_HEIGHT, _ARRAY_TOP
        start, end = (top, bottom - 10) if is_write else (top + 10, bottom)
        line = f"M{above:.0f} {start}C{above:.0f} 160 {below:.0f} 145 {below:.0f} {end}"
        head = f"M{below:.0f} {bottom}l-7 -12h14z" if is_write else f"M{above:.0f} {top}l-7 12h14z"
        nbytes = self.moved.get((step, memory, is_write), 0)
        shaft = tag("path", d=line, stroke_width=1.2 + 4.8 * (nbytes / largest) ** 0.5)
        words = f"{'writes' if is_write else 'reads'} {size(nbytes)}"
        return tag("g.flow.traffic", shaft, tag("path", d=head), tag("title", words))

    def step(self, step: Step) -> Html:
        x, line = self.centre[step], self.run.line(step.span)
        words = " ".join(step.words)
        where = "and the rest" if step.kind == "more" else f"line {line}" if line else ""
        left, radius = x - _STEP_WIDTH / 2, 22 if step.kind == "map" else 4
        return tag(
            f"g.step.{step.kind}{link_classes(self.run.links(step.span))}",
            tag("title", words, step.span and f": {shorten(step.span.text.strip(), 80)}"),
            tag("rect", x=left, y=_STEP_TOP, width=_STEP_WIDTH, height=_STEP_HEIGHT, rx=radius),
            tag("text", shorten(words, 9 if step.kind == "map" else 10), x=x, y=_STEP_TOP + 20),
            tag("text.small", where, x=x, y=_STEP_TOP + 35),
        )

    def array(self, memory: Memory, refusal: int | None) -> Html:
        x, top = self.centre[memory], _ARRAY_TOP
        is_named = memory.name.isidentifier()
        corner = x + _ARRAY_WIDTH / 2 - 4
        return tag(
            "g.array" if is_named else "g.array.temporary",
            tag(
                "rect",
                x=x - _ARRAY_WIDTH / 2,
                y=top,
                width=_ARRAY_WIDTH,
                height=_ARRAY_HEIGHT,
                rx=4,
            ),
            tag("text", shorten(memory.name, 9) if is_named else "temp", x=x, y=top + 18),
            tag("text.small", size(memory.nbytes), x=x, y=top + 34),
            refusal and tag("circle", cx=corner, cy=top + _ARRAY_HEIGHT - 2, r=10),
            refusal and tag("text.refusal", refusal, x=corner, y=top + _ARRAY_HEIGHT + 3),
        )
