"""Python imports this as it starts. It installs the stand-in GPU, and runs the sitecustomize that it hides, if any."""

import importlib.machinery
import importlib.util
import os
import sys

if importlib.util.find_spec("smalti"):  # a child may be another Python
    from smalti.cli import absent_gpu

    absent_gpu.stand_in()

_others = [folder for folder in sys.path if os.path.abspath(folder) != os.path.dirname(__file__)]
if (_hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _hidden.loader:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
