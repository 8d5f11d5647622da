"""All of arrkernel that knows Jupyter: the `%%arrgpu` magic and the view under a cell."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    from arrgpu.magic import ArrgpuMagics

    shell.register_magics(ArrgpuMagics)
    if hasattr(shell, "kernel"):  # In a notebook, so that the first cell need not wait for it.
        import ipywidgets


def unload_ipython_extension(shell: Any) -> None:
    shell.magics_manager.magics["cell"].pop("arrgpu", None)
    if magics := shell.magics_manager.registry.pop("ArrgpuMagics", None):
        magics.close()
