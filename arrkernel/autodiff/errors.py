"""The one exception of differentiation."""

from arrkernel.errors import CompileError


class GradientError(CompileError, TypeError):
    """A derivative cannot be taken. Unlike other code, it has no Python to fall back on."""
