"""Runs at the start of each Python process under `pageweave simulate`."""

import importlib
import os
import sys

from pageweave._imports import after_import

after_import("torch", lambda: importlib.import_module("pageweave.simulate.watch").start())

# The environment's own module of this name still gets its turn.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError:
    sys.modules[__name__] = _this
