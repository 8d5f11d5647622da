"""The exceptions that users can meet, and the source spans that they quote."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """A line of the user's code. `caller` is the line that called into it, if it was inlined."""

    file: str
    line: int
    text: str = ""
    caller: "Span | None" = None

    @property
    def outermost(self) -> "Span":
        """The line of the cell, or of the jitted function, that led here."""
        return self.caller.outermost if self.caller else self


class CompileError(Exception):
    """Code cannot be compiled. Unless the run is strict, that code runs as Python instead."""

    def __init__(self, reason: str, span: Span | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.span = span

    def __str__(self) -> str:
        if self.span is None:
            return self.reason
        return f"{self.reason}\n  line {self.span.line}: {self.span.text.strip()}"


class TargetError(RuntimeError):
    """A target is unknown or cannot work on this machine. The message says what to do."""


class KernelFault(RuntimeError):
    """A CUDA kernel did what CUDA leaves undefined: a race, a bad address, a deadlock."""

    def __init__(self, message: str, kind: str = "", lines: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.kind = kind
        self.lines = lines
