"""Running a script that imports `tilelang`."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from smalti.compat import alias
from smalti.compat.modules import install


def add_to_python_path(folder: str) -> None:
    """Have child processes look for modules there first."""
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))


def run_script(script: str, arguments: Sequence[str] = (), is_module: bool = False) -> None:
    """Do what `python script arguments` or `python -m script arguments` does, with `tilelang` standing for smalti."""
    install()
    folder = str(Path(alias.__file__).parent)
    add_to_python_path(folder)
    sys.path[:0] = [os.getcwd() if is_module else str(Path(script).resolve().parent), folder]
    sys.argv = [script, *arguments]
    if is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
