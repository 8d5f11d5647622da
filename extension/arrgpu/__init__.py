"""All of arrkernel that knows Jupyter: the `%%arrgpu` magic and the view under a cell."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    from arrgpu.awaiting import Awaiting
    from arrgpu.magic import ArrgpuMagics

    shell.register_magics(ArrgpuMagics)
    shell.input_transformers_post.append(Awaiting(shell))
    if hasattr(shell, "kernel"):  # In a notebook: the first cell need not wait for the view.
        import arrgpu.view.live


def unload_ipython_extension(shell: Any) -> None:
    transformers = shell.input_transformers_post
    transformers[:] = [one for one in transformers if type(one).__module__ != "arrgpu.awaiting"]
    shell.magics_manager.magics["cell"].pop("arrgpu", None)
    if magics := shell.magics_manager.registry.pop("ArrgpuMagics", None):
        magics.close()
