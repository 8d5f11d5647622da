"""A report, boiled down to what the view shows. It is small, since a view keeps it alive."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from arrgpu.view.code import lines_of
from arrgpu.view.markup import Html, hue, tag
from arrkernel import ir
from arrkernel.errors import Span
from arrkernel.lower.executable import Copy, Launch
from arrkernel.runtime.report import RegionReport, Report

_MOST_SEGMENTS = 48
_MOST_INLINED_LINES = 200


@dataclass(frozen=True)
class Call:
    """A hand-written kernel's first launch in a cell."""

    replay: Callable[[Any], Sequence[Launch | Copy]]  # On copies, and on the given simulator.
    nbytes: int  # Of its arrays.


Calls = dict[tuple[str, str], Call]  # By the kernel's name and source.


@dataclass(eq=False)
class Activity:
    """All launches of a kernel, or all copies of an array one way. `event` is the first."""

    event: Any
    count: int = 0
    seconds: float = 0.0
    segments: list[tuple[float, float]] = field(default_factory=list)  # From and to, in seconds.

    def add(self, start: float, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds
        if len(self.segments) < _MOST_SEGMENTS:
            self.segments.append((start, start + seconds))
        else:
            self.segments[-1] = self.segments[-1][0], start + seconds


@dataclass(eq=False)
class Kernel(Activity):
    """One that ran; or, with a `letter`, one that a GPU would run in place of CPU code."""

    event: Launch
    number: int = 0
    letter: str = ""
    region: RegionReport | None = None  # None if it is hand-written.
    call: Call | None = None

    @property
    def label(self) -> str:
        return f"K{self.number}{self.letter}"

    @property
    def title(self) -> str:
        return f"{self.label} · {self.event.name}"

    @cached_property
    def badge(self) -> Html:
        return tag(f"b.badge.{hue(self.number)}", self.label)

    @property
    def is_cuda(self) -> bool:
        return self.event.target != "cpu"


class CellRun:
    """`namespace` is the notebook's."""

    def __init__(
        self, report: Report, namespace: dict[str, Any], calls: Calls | None = None
    ) -> None:
        self.namespace = namespace
        self.lines = lines_of(report.source) if report.source else []
        self.regions = [dataclasses.replace(region, events=[]) for region in report.regions]
        self.report = dataclasses.replace(report, events=[], regions=self.regions)
        self.kernels: list[Kernel] = []
        self.activities: list[Activity] = []
        self.inlined: dict[tuple[str, int], tuple[int, str]] = {}  # The link and text of each.
        self._previews: dict[Kernel, list[Kernel]] = {}
        self._lock = threading.Lock()
        self._gather(report, calls or {})

    def _gather(self, report: Report, calls: Calls) -> None:
        owners = {
            id(event): kept
            for region, kept in zip(report.regions, self.regions)
            for event in region.events
        }
        found: dict[Any, Activity] = {}
        clock = 0.0
        for event in report.events:
            if isinstance(event, Copy):
                key: Any = event.name, event.to_device, event.nbytes
            else:
                key = event.name, event.source, id(event.statements)
            if key not in found:
                if isinstance(event, Copy):
                    found[key] = Activity(event)
                else:
                    found[key] = kernel = Kernel(event, number=len(self.kernels) + 1)
                    kernel.region, kernel.call = owners.get(id(event)), calls.get(key[:2])
                    self.kernels.append(kernel)
            found[key].add(clock, event.seconds)
            clock += event.seconds
        self.activities = list(found.values())

    @property
    def is_simulated(self) -> bool:
        return any(kernel.event.target == "sim" for kernel in self.kernels)

    @property
    def is_handwritten(self) -> bool:
        """Whether there is no Python cell to show, only CUDA."""
        return not self.lines

    @cached_property
    def kernels_by_link(self) -> dict[int, list[Kernel]]:
        found: dict[int, list[Kernel]] = {}
        for kernel in self.kernels:
            for link in self.links_of(kernel.event.statements):
                found.setdefault(link, []).append(kernel)
        return found

    def links_of(self, statements: tuple[ir.Stmt, ...]) -> list[int]:
        return sorted({link for span in _spans_in(statements) for link in self.links(span)})

    def links(self, span: Span | None) -> tuple[int, ...]:
        """The number of a line and of each line that led to it. Those of functions that were
        defined elsewhere get numbers past the cell's."""
        found = []
        while span:
            place = span.file, span.line
            if span.file == self.report.file:
                found.append(span.line)
            elif place in self.inlined or len(self.inlined) < _MOST_INLINED_LINES:
                fresh = len(self.lines) + len(self.inlined) + 1, span.text
                found.append(self.inlined.setdefault(place, fresh)[0])
            span = span.caller
        return tuple(dict.fromkeys(found))

    def line(self, span: Span | None) -> str:
        """The innermost line of the cell that led to a span; `1 › 4` if that inlined a line 4."""
        links = self.links(span)
        own = next((link for link in links if link <= len(self.lines)), None)
        if span is None or own is None:
            return ""
        return str(own) if own == links[0] else f"{own} › {span.line}"

    def kernels_of(self, region: RegionReport) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.region is region]

    def cuda_kernels(self, kernels: Iterable[Kernel]) -> list[Kernel]:
        """Those that are CUDA, and for a region that ran on the CPU, those that a GPU would get."""
        return [each for kernel in kernels for each in self._as_cuda(kernel)]

    def _as_cuda(self, kernel: Kernel) -> list[Kernel]:
        region = kernel.region
        if kernel.is_cuda or region is None or region.target != "cpu":
            return [kernel] * kernel.is_cuda
        with self._lock:
            if kernel not in self._previews:
                self._previews[kernel] = [
                    Kernel(launch, number=kernel.number, letter=_letter(place), region=region)
                    for place, launch in enumerate(planned_launches(region, self.report.fused))
                ]
        return self._previews[kernel]


def final_program(region: RegionReport) -> ir.Program:
    return next(reversed(region.programs.values()))


def optimised(region: RegionReport, target: str, fuse: bool) -> Any:
    """The region's stages for any target, with fusion or without."""
    from arrkernel.runtime.variants import compiling

    if region.recording is None:
        raise LookupError("this region was compiled by a call that keeps no record of its inputs")
    with compiling:
        return region.recording.stages(target, fuse)


def planned_launches(region: RegionReport, fuse: bool) -> Sequence[Launch]:
    """The kernels that a GPU gets. This needs neither a GPU nor NVRTC."""
    from arrkernel.runtime.offload import preview
    from arrkernel.runtime.variants import compiling

    if region.recording is None:
        return []
    with compiling:
        return preview(optimised(region, "cuda", fuse).program, fuse, region.recording.numbers)


def place(region: RegionReport) -> str:
    first, last = region.first_line, region.last_line
    return f"line {first}" if first == last else f"lines {first}–{last}"


def _letter(place: int) -> str:
    return chr(ord("a") + place) if place < 26 else f".{place + 1}"


@lru_cache(maxsize=128)
def _spans_in(statements: tuple[ir.Stmt, ...]) -> tuple[Span, ...]:
    inside = (s for top in statements for s in ir.walk(top))
    parts = (part for s in inside for part in (s, *getattr(s, "folds", ())))
    return tuple({id(part.span): part.span for part in parts if part.span}.values())
