"""What appears under a cell: text in a terminal, and in a notebook the view."""

import secrets
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from IPython.display import display

from arrkernel.runtime.report import Report

if TYPE_CHECKING:
    from arrgpu.view.live import LiveView
    from arrgpu.view.model import Calls, CellRun

MOST_LIVE_VIEWS = 48
WIDGET = "application/vnd.jupyter.widget-view+json"


@dataclass
class _Shown:
    view: "LiveView"
    cell: str
    request: str


_live: deque[_Shown] = deque()


def is_notebook(shell: Any) -> bool:
    return hasattr(shell, "kernel")


def show_report(shell: Any, report: Report, calls: "Calls | None" = None) -> None:
    if not is_notebook(shell):
        text = "\n".join(filter(None, [report.summary(), report.timings()]))
        display({"text/plain": text}, raw=True)
        return
    from arrgpu.view.model import CellRun

    _show_view(shell, CellRun(report, shell.user_ns, calls), report.summary())


def show_definitions(shell: Any, source: str, names: list[str], target: str) -> None:
    """After a --cuda cell, which has launched nothing."""
    text = f"arrgpu: defined {', '.join(names)}"
    if not is_notebook(shell):
        display({"text/plain": text}, raw=True)
        return
    from arrgpu.view.model import CellRun, Kernel
    from arrkernel.lower.executable import Launch

    run = CellRun(Report(target), {})
    for number, name in enumerate(names, 1):
        launch = Launch(name, target, source, 0.0, version="hand-written")
        run.kernels.append(Kernel(launch, number=number))
    _show_view(shell, run, text)


def _show_view(shell: Any, run: "CellRun", text: str) -> None:
    """Two outputs: given both in one, a front end shows only an error once the kernel is gone."""
    from arrgpu.view.live import LiveView
    from arrgpu.view.saved import saved_form

    key = f"ak-{secrets.token_hex(4)}"
    display({"text/plain": text, "text/html": str(saved_form(run, key))}, raw=True)
    message = shell.parent_header or {}
    request = message.get("header", {}).get("msg_id", "")
    cell = message.get("metadata", {}).get("cellId") or message.get("content", {}).get("code", "")
    _retire(lambda shown: shown.cell == cell and shown.request != request)
    view = LiveView(run, key)
    _live.append(_Shown(view, cell, request))
    if len(_live) > MOST_LIVE_VIEWS:
        _live.popleft().view.close()
    display({WIDGET: view.root._repr_mimebundle_()[WIDGET], "text/plain": ""}, raw=True)


def _retire(is_stale: Any) -> None:
    for shown in [shown for shown in _live if is_stale(shown)]:
        _live.remove(shown)
        shown.view.close()


def close_views() -> None:
    """Each goes back to its saved form."""
    _retire(lambda shown: True)
