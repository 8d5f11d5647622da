"""What the user can choose about a run."""

import os
from dataclasses import dataclass

INTERPRETER = "interpreter"  # A target for tests: the optimised IR, on `ir.interpret`.


@dataclass(frozen=True)
class Options:
    target: str | None = None  # None means `ARRKERNEL_TARGET`, or else `auto`.
    strict: bool = False
    fuse: bool = True
    keep: bool = False
    check: bool = False
    time: bool = False
    retain: bool = False  # Whether the report should be able to run its regions again.

    @property
    def asked_target(self) -> str:
        return self.target or os.environ.get("ARRKERNEL_TARGET") or "auto"

    @property
    def is_automatic(self) -> bool:
        return self.asked_target == "auto"


def is_verifying() -> bool:
    """Whether the IR is checked after every pass, and a bug in the compiler is an exception."""
    return os.environ.get("ARRKERNEL_VERIFY", "") not in ("", "0")
