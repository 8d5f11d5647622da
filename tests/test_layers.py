"""A part of the package imports only the parts before it, and only the extension knows Jupyter."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "arrkernel"
LAYERS = [
    *("errors", "cache", "ir", "library", "autodiff", "frontend", "optimise", "lower"),
    *("cpu", "cuda", "sim", "runtime", "api", "__init__", "__main__"),
]
JUPYTER = {"IPython", "ipykernel", "ipywidgets", "traitlets", "arrgpu"}


def imports(path):
    package = ["arrkernel", *path.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = [*base, *(node.module.split(".") if node.module else [])]
            yield from ([*module, alias.name] for alias in node.names)


def layer_of(name):
    return name[1] if name[1:] and name[1] in LAYERS else "__init__"


def files_of(layer):
    return [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]


def test_every_file_is_in_a_layer():
    assert {path for layer in LAYERS for path in files_of(layer)} == set(PACKAGE.rglob("*.py"))


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_only_backwards(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    wrong = [
        f"{path.relative_to(PACKAGE)} imports {'.'.join(name)}"
        for path in files_of(layer)
        for name in imports(path)
        if (name[0] == "arrkernel" and layer_of(name) not in allowed)
        or (name[0] in JUPYTER and (layer, name[0]) != ("__init__", "arrgpu"))
    ]
    assert wrong == []
