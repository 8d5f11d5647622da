"""What fusion did and did not do, as plain data for reports."""

from dataclasses import dataclass

from arrkernel.errors import Span


@dataclass(frozen=True)
class Decision:
    """Whether the work of two lines came to share a pass over memory, and why."""

    first: Span | None
    second: Span | None
    array: str  # What flows from the first to the second; empty for siblings.
    fused: bool
    reason: str
