"""The report of a cell or a call: plain data about what was compiled, what ran and what did not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from arrkernel import ir
from arrkernel.errors import Span
from arrkernel.lower.executable import Copy, Launch

if TYPE_CHECKING:
    from arrkernel.optimise.decisions import Decision
    from arrkernel.runtime.rerun import Recording

MOST_EVENTS = 10_000


@dataclass(frozen=True)
class Fallback:
    """Code that ran as Python. `line` counts from 1 in the cell's body, or in the function's file.
    For code that is elsewhere, it is the line that called there, and `span` has the whole chain."""

    line: int
    reason: str
    span: Span | None = field(default=None, repr=False, compare=False)


@dataclass(eq=False)
class RegionReport:
    """A run of statements that was compiled as one program."""

    file: str
    first_line: int
    last_line: int
    target: str
    programs: "dict[str, ir.Program]" = field(repr=False)  # By stage, in order.
    decisions: "Sequence[Decision]" = field(repr=False)  # Of fusion.
    events: list[Launch | Copy] = field(default_factory=list, repr=False)
    calls: int = 0
    seconds: float = 0.0  # Wall time of all its calls. On `sim` that is the simulator's time.
    compile_seconds: dict[str, float] = field(default_factory=dict)  # By phase, in this run.
    median_seconds: float | None = None  # Of one call, under --time.
    twin_seconds: float | None = None  # Of the same statements in Python, under --time or --check.
    checked: bool = False  # Whether --check found it to agree with Python at every call.
    recording: "Recording | None" = field(default=None, repr=False)

    @property
    def launches(self) -> list[Launch]:
        return [event for event in self.events if isinstance(event, Launch)]

    def rerun(self, target: str | None = None, fuse: bool = True) -> "RegionReport":
        """Run the region once more, on copies of its inputs. No variable changes.

        Small inputs were copied when the cell ran. Large ones are used as they are now, and if one
        is gone, this raises `LookupError`.
        """
        if self.recording is None:
            raise LookupError("this region kept no inputs: run it in a cell, without --quiet")
        return self.recording.run_again(self, target or self.target, fuse)


@dataclass(eq=False)
class Report:
    target: str
    compiled: bool = False  # Whether machine code had to be generated: no cache had it.
    fallbacks: list[Fallback] = field(default_factory=list)  # Array work that ran as Python.
    python_lines: list[Fallback] = field(default_factory=list, repr=False)  # All that did.
    replays: list[Fallback] = field(default_factory=list, repr=False)  # After failed checks.
    regions: list[RegionReport] = field(default_factory=list, repr=False)
    events: list[Launch | Copy] = field(default_factory=list, repr=False)  # The first MOST_EVENTS.
    unlisted_calls: int = field(default=0, repr=False)  # Of regions, after `events` was full.
    notices: list[str] = field(default_factory=list, repr=False)
    source: str = field(default="", repr=False)  # Of the cell.
    file: str = field(default="", repr=False)  # What spans call the cell.
    seconds: float = field(default=0.0, repr=False)  # Wall time, compiling included.
    fused: bool = field(default=True, repr=False)

    @property
    def launches(self) -> list[Launch]:
        return [event for event in self.events if isinstance(event, Launch)]

    @property
    def copies(self) -> list[Copy]:
        return [event for event in self.events if isinstance(event, Copy)]

    @property
    def compile_seconds(self) -> float:
        return sum(sum(region.compile_seconds.values()) for region in self.regions)

    @cached_property
    def stages(self) -> dict[str, str]:
        """The IR after each pass, as text. The regions follow one another."""
        order: list[str] = []
        for region in self.regions:  # Each lists only the passes that changed it.
            position = 0
            for name in region.programs:
                if name not in order:
                    order.insert(position, name)
                position = order.index(name) + 1
        texts: dict[str, list[str]] = {name: [] for name in order}
        for region in self.regions:
            text = ""
            for name in order:
                text = ir.show(region.programs[name]) if name in region.programs else text
                texts[name].append(text)
        return {name: "\n\n".join(parts) for name, parts in texts.items()}

    def summary(self) -> str:
        """One line, and one more for each fallback. It has no timings, so it is reproducible."""
        count = len(self.launches)
        launches = f"{count} launch{'' if count == 1 else 'es'}"
        head = f"arrgpu: {'over ' * bool(self.unlisted_calls)}{launches} on {self.target}"
        if self.regions and all(region.checked for region in self.regions):
            head += ", checked against NumPy"
        lines = [f"  line {each.line} ran as Python: {each.reason}" for each in self.fallbacks]
        return "\n".join([head, *lines])

    def timings(self) -> str:
        """What --time measured: a line for each region."""
        lines = []
        for region in self.regions:
            if region.median_seconds is None or region.twin_seconds is None:
                continue
            first, last = region.first_line, region.last_line
            place = f"line {first}" if first == last else f"lines {first}-{last}"
            ours, python = region.median_seconds, region.twin_seconds
            if region.target == "sim":
                verdict = f"{ours * 1e3:.3g} ms in the simulator, which says nothing of a GPU"
            else:
                verdict = f"{ours * 1e3:.3g} ms on {region.target}, {python / ours:.3g}x as fast"
            lines.append(f"  {place}: NumPy {python * 1e3:.3g} ms; {verdict}")
        return "\n".join(lines)
