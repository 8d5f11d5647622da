"""Usage: python -m tests.stand_in MODULE-OR-SCRIPT [ARGUMENT...]"""

import runpy
import sys

from tests.stand_in import install

install()
del sys.argv[0]
if "/" in sys.argv[0] or sys.argv[0].endswith(".py"):
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
