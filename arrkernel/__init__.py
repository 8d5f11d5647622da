"""Run, and teach, NumPy code on a GPU: `%load_ext arrkernel`, then `%%arrgpu` on top of a cell.

The public names are in `api`, which is imported when one of them is first used, so that loading the
extension costs next to nothing.
"""

from typing import TYPE_CHECKING, Any

from arrkernel.errors import CompileError, KernelFault, TargetError

if TYPE_CHECKING:
    from arrkernel.api import *  # noqa: F403

# fmt: off
__all__ = [  # noqa: F405, RUF022
    "jit", "last_run", "to_device", "synchronize", "cuda_kernel",
    "map", "reduce", "scan", "hist", "segmented_reduce", "segmented_scan",
    "grad", "value_and_grad", "vjp", "jvp",
    "DeviceArray", "Report", "CompileError", "KernelFault", "Mismatch", "TargetError",
]
# fmt: on


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    if name not in __all__:
        raise AttributeError(f"module 'arrkernel' has no attribute {name!r}")
    from arrkernel import api

    value = globals()[name] = getattr(api, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    import arrgpu

    arrgpu.load_ipython_extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    import arrgpu

    arrgpu.unload_ipython_extension(shell)
