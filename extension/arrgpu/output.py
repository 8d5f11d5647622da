"""What appears under a cell."""

from collections.abc import Mapping
from typing import Any

from IPython.display import display

from arrkernel.runtime.report import Report


def show_report(report: Report) -> None:
    _show_text("\n".join(filter(None, [report.summary(), report.timings()])))


def show_kernels(kernels: Mapping[str, Any]) -> None:
    """After a --cuda cell, which has only defined them."""
    _show_text(f"arrgpu: defined {', '.join(kernels)}")


def _show_text(text: str) -> None:
    display({"text/plain": text}, raw=True)
