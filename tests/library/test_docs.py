"""docs/numpy.md lists what compiles. `python -m tests.library.test_docs` rewrites the list."""

import cmath
import math
import operator
import textwrap
from pathlib import Path

import numpy as np

from arrkernel.library import attributes, combinators, table

PAGE = Path(__file__).parents[2] / "docs" / "numpy.md"
MARK = "<!-- The rest of this page is generated: python -m tests.library.test_docs -->\n"
HOMES = {
    "np.": np,
    "np.linalg.": np.linalg,
    "np.lib.stride_tricks.": np.lib.stride_tricks,
    "math.": math,
    "cmath.": cmath,
    "ark.": combinators,
}


def name_of(function):
    name = function.__name__
    homes = (prefix for prefix, home in HOMES.items() if getattr(home, name, None) is function)
    return next(homes, "") + name


def listing():
    sections = {
        topic: [name_of(f) for f in functions if f not in vars(operator).values()]
        for topic, functions in table.TOPICS.items()
    }
    sections["Methods of ufuncs"] = [f".{name}" for name in table.UFUNC_METHODS]
    sections["Methods of arrays"] = [f".{name}" for name in attributes.METHODS]
    sections["Attributes of arrays"] = [f".{name}" for name in attributes.PROPERTY_NAMES]
    return "".join(
        f"\n### {topic}\n\n{textwrap.fill(', '.join(f'`{n}`' for n in sorted(set(names))), 100)}\n"
        for topic, names in sections.items()
    )


def test_the_list_is_current():
    assert PAGE.read_text().partition(MARK)[2] == listing()


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + listing())
