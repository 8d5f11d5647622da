"""All of arrkernel that knows Jupyter: the `%%arrgpu` magic and the view under a cell."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    from arrgpu.magic import ArrgpuMagics

    shell.register_magics(ArrgpuMagics)


def unload_ipython_extension(shell: Any) -> None:
    shell.magics_manager.magics["cell"].pop("arrgpu", None)
    shell.magics_manager.registry.pop("ArrgpuMagics", None)
