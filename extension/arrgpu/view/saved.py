"""The form that the notebook stores. It needs no kernel, and compiles and measures nothing."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib import resources

from arrgpu.view import fusion, kernels, stages, timing
from arrgpu.view.code import linking
from arrgpu.view.markup import Html, figures, heading, join, note, tag
from arrgpu.view.model import CellRun, final_program, place
from arrgpu.view.source import source_listing, source_tab
from arrgpu.view.summary import summary
from arrkernel import ir
from arrkernel.runtime.report import RegionReport

MOST_BYTES = 46_000
_MOST_STATEMENTS = 300  # Of the regions that are printed and drawn, which takes time.
_MOST_REGIONS = 4
_MOST_KERNELS = 6
_ROWS = 120
_LEFT_OUT = "Too large to save with the notebook. Run the cell to see it."


@cache
def style_sheet(name: str) -> Html:
    text = resources.files(__package__).joinpath(name).read_text("utf-8")
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    return Html("<style>" + re.sub(r"\s*([{};,])\s*|(:)\s+", r"\1\2", text).strip() + "</style>")


def saved_form(run: CellRun, key: str) -> Html:
    """`key` is a class of its own, by which a live view hides it."""
    line, sheet = summary(run), style_sheet("style.css")
    room = MOST_BYTES - _cost(line + sheet)
    bodies: dict[str, Html] = {}
    for title, build in _sections(run):
        rows = _ROWS
        while _cost(body := build(run, rows)) > room and rows > _ROWS // 8:
            rows //= 3
        bodies[title] = body if _cost(body) <= room else note(_LEFT_OUT)
        room -= _cost(bodies[title])
    titles = [
        title for title in ("Source", "Stages", "Fusion", "Kernels", "Timing") if title in bodies
    ]
    tabs = [
        tag(
            "details", tag("summary", title), tag("div.page", bodies[title]), name=key, open=is_open
        )
        for title, is_open in zip(titles, ["", *[None] * len(titles)])
    ]
    footer = tag(
        "p.footer", "A saved view. Run the cell for every pass, the PTX and the simulator."
    )
    view = tag("details", tag("summary", line), tag("div.tabs", tabs), footer)
    root = f"div.ak.saved.{key}.tex2jax_ignore.mathjax_ignore"
    return tag(root, sheet, linking(*bodies.values()), view, data_lm_suppress_shortcuts="true")


def _cost(markup: str) -> int:
    """Bytes in the notebook's JSON, where each line is an indented string; and the links' CSS."""
    return (
        len(markup.encode(errors="replace"))
        + 14 * markup.count("\n")
        + markup.count('"')
        + 20 * markup.count("tabindex")
    )


def _sections(run: CellRun) -> Iterator[tuple[str, Callable[[CellRun, int], Html]]]:
    """The most useful first, since room may run out."""
    yield "Source", _cuda_source if run.is_handwritten else source_tab
    if any(kernel.count for kernel in run.kernels):
        yield "Timing", _timing
        yield "Kernels", _kernels
    if run.regions:
        yield "Fusion", _fusion
        yield "Stages", _stages


def _cuda_source(run: CellRun, rows: int) -> Html:
    return kernels.cuda_listing(run, run.kernels[0], rows)


def _timing(run: CellRun, rows: int) -> Html:
    return join(timing.timeline(run, rows // 10), timing.beside_numpy(run))


def _kernels(run: CellRun, rows: int) -> Html:
    shown = run.kernels[: max(_MOST_KERNELS * rows // _ROWS, 1)]
    parts = [
        [
            kernels.description(kernel),
            figures(*kernels.geometry(kernel.event)),
            kernel.event.counters and kernels.counted(kernel.event.counters),
        ]
        for kernel in shown
    ]
    return join(parts, len(shown) < len(run.kernels) and note("The rest is not saved."))


def _small_regions(run: CellRun) -> Iterator[RegionReport]:
    room = _MOST_STATEMENTS
    for region in run.regions[:_MOST_REGIONS]:
        statements = ir.walk(final_program(region))
        size = sum(1 for _ in zip(statements, range(room + 1)))
        if size <= room:
            room -= size
            yield region


def _by_region(run: CellRun, build: Callable[[RegionReport], Html]) -> Html:
    regions = list(_small_regions(run))
    several = len(run.regions) > 1
    parts = [[several and heading(place(each).capitalize()), build(each)] for each in regions]
    return join(parts, len(regions) < len(run.regions) and note(_LEFT_OUT))


def _fusion(run: CellRun, rows: int) -> Html:
    def build(region: RegionReport) -> Html:
        boxes = fusion.boxes_that_ran(run, region)
        drawn = fusion.picture(run, region, boxes, region.decisions, rows // 20 + 1)
        return join(drawn, run.report.fused and fusion.decisions(run, region.decisions, rows // 10))

    return _by_region(run, build)


def _stages(run: CellRun, rows: int) -> Html:
    def build(region: RegionReport) -> Html:
        panes = [stages.final_pane(run, region, rows)]
        if cuda := [kernel for kernel in run.kernels_of(region) if kernel.is_cuda][:2]:
            panes.append(stages.cuda_pane(run, cuda, rows // len(cuda)))
        return stages.side_by_side(*panes)

    has_links = any(_small_regions(run))
    return join(has_links and source_listing(run, rows // 4, reasons=False), _by_region(run, build))
