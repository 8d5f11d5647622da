"""Tracebacks as plain Python would have shown them: the user's frames, and none of ours."""

import os
from types import CodeType, TracebackType

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GENERATED = "<arrkernel "
_SHELL = " (shell)"


def as_shell(code: CodeType) -> CodeType:
    """Mark a fragment that only stands around others, as a `try` stands around its blocks."""
    return code.replace(co_qualname=code.co_qualname + _SHELL)


def hide_our_frames(error: BaseException, *folders: str) -> None:
    """Call this in a handler that ends in a bare `raise`, and that frame is hidden too."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if not code.co_filename.startswith((PACKAGE, _GENERATED, *folders)):
            if kept and _stands_around(kept[-1].tb_frame.f_code, code):
                kept.pop()
            kept.append(entry)
        entry = entry.tb_next
    traceback = None
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = traceback


def _stands_around(outer: CodeType, inner: CodeType) -> bool:
    is_same_code = (outer.co_filename, outer.co_name) == (inner.co_filename, inner.co_name)
    return is_same_code and outer.co_qualname.endswith(_SHELL)
