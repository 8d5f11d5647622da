"""The Source tab: each line with its kernels, or with the reason why it ran as Python."""

import ast
import re
from functools import lru_cache

from arrgpu.view.code import Row, listing
from arrgpu.view.markup import Html, heading, join, note, plural, shorten, table, tag
from arrgpu.view.model import CellRun, Kernel
from arrkernel.frontend.names import DEFINITIONS

_MOST_BADGES = 3
_LONGEST_REASON = 400
_WIDEST_ROW = 96  # Characters. A longer reason goes below its line.


def source_tab(run: CellRun, most: int = 2000) -> Html:
    rows = [
        [kernel.badge, tag("code", kernel.event.name), _where(kernel), _how(kernel)]
        for kernel in run.kernels[: most // 16]
    ]
    return join(
        source_listing(run, most),
        table(["", "Kernel", "Ran", "How the work is spread"], rows, "prose")
        if rows
        else note("Nothing in this cell was compiled."),
    )


def _where(kernel: Kernel) -> Html:
    where = {"cpu": "on the CPU", "sim": "in the simulator"}.get(kernel.event.target, "on the GPU")
    times = "once" if kernel.count == 1 else plural(kernel.count, "time")
    return tag("span.whole", f"{times}, {where}")


def _how(kernel: Kernel) -> Html:
    """The CPU's plan has a remark for each sweep, and gets a row for each line of the cell."""
    lines: dict[str, list[str]] = {}
    plan = shorten(kernel.event.version, _LONGEST_REASON)
    for line, remark in re.findall(r"(line \d+: )?(.+?)(?:; (?=line \d+: )|$)", plan):
        lines.setdefault(line, []).append(remark)
    return join(tag("div", tag("i", line), "; ".join(lines[line])) for line in lines)


def source_listing(run: CellRun, most: int = 2000, reasons: bool = True) -> Html:
    report, kernels = run.report, run.kernels_by_link
    python = {each.line: ("", _brief(each.reason)) for each in report.python_lines}
    python |= {each.line: ("bad", f"run again in Python: {each.reason}") for each in report.replays}
    python |= {each.line: ("bad", each.reason) for each in report.fallbacks}
    marks = {link: _badges(kernels.get(link, [])) for link in {*kernels, *python}}
    for line, (kind, _) in python.items():
        marks[line].append(tag(f"b.badge.python.{kind}", "▲ Py" if kind else "Py"))
    for line in _statement_lines(report.source) if len(run.lines) <= most else ():
        if line not in marks:
            marks[line] = [tag("b.badge.python", "–")]
            python[line] = "", _why_unmarked(run, line)
    width = max(map(len, marks.values()), default=0)

    def row(text: str, number: int, link: int) -> Row:
        kind, reason = python.get(link, ("", "")) if reasons else ("", "")
        lead = tag("span.marks", [[mark, " "] for mark in marks.get(link, ())])
        kind += ".below" * (len(reason) + len(text) > _WIDEST_ROW)
        aside = reason and tag(f"span.reason.{kind}", " ", shorten(reason, _LONGEST_REASON))
        return Row(text, number, (link,) * (link in kernels), lead=lead, aside=aside)

    rows = [row(text, number, number) for number, text in enumerate(run.lines[: most + 1], 1)]
    rows += [Row("")] * (len(run.lines) - len(rows))
    parts = [listing(rows, "python", "The cell", most)]
    if run.inlined:
        places = sorted(run.inlined.items())
        rows = [row(text, line, link) for (_, line), (link, text) in places]
        parts += [heading("Inlined", "from functions defined elsewhere")]
        parts += [listing(rows, "python", "Inlined lines", most // 2)]
    return tag("div.source", parts, style=f"--marks:{width}")


def _brief(reason: str) -> str:
    """A loop or a branch repeats the reason of a line inside it, which has that reason too."""
    inner = re.search(r"\(at line (\d+): `", reason)
    return f"because of line {inner[1]}" if inner else reason


def _why_unmarked(run: CellRun, line: int) -> str:
    regions = (region for region in run.regions if region.file == run.report.file)
    if any(region.first_line <= line <= region.last_line for region in regions):
        return "compiled, and needs no kernel"
    return "no work for a kernel"


@lru_cache(maxsize=64)
def _statement_lines(source: str) -> list[int]:
    """Where each statement starts, but for those inside definitions."""
    lines, waiting = [], list[ast.AST](ast.parse(source).body)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.stmt):
            lines.append(node.lineno)
        if not isinstance(node, (*DEFINITIONS, ast.expr)):
            waiting += ast.iter_child_nodes(node)
    return lines


def _badges(kernels: list[Kernel]) -> list[Html]:
    if len(kernels) <= _MOST_BADGES:
        return [kernel.badge for kernel in kernels]
    shown = kernels[: _MOST_BADGES - 1]
    return [*_badges(shown), tag("b.badge.python", f"+{len(kernels) - len(shown)}")]
