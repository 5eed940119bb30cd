"""`smalti run`."""

import contextlib
import os
import sys
import traceback
from typing import Annotated

import typer

from smalti.errors import SmaltiError

_INTERNAL = (os.path.join(os.path.dirname(os.path.dirname(__file__)), ""), contextlib.__file__)

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
"""Everything after the script's name is the script's."""


def run(
    script: Annotated[str, typer.Argument(help="The script's path, or with -m a module's name.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
) -> None:
    """Run a Python script on smalti, even if it imports tilelang."""
    from smalti.compat import scripts

    if not module and not os.path.exists(script):
        raise typer.BadParameter(f"there is no file {script}")
    try:
        scripts.run_script(script, arguments or (), module)
    except Exception as error:
        own = error.__traceback__  # the script's traceback starts at its own first frame
        while own and own.tb_frame.f_globals.get("__name__", "").startswith(("smalti.c", "runpy")):
            own = own.tb_next
        report = traceback.TracebackException(type(error), error, own)
        while isinstance(error, SmaltiError) and report.stack and report.stack[-1].filename.startswith(_INTERNAL):
            report.stack.pop()  # its message has the cause, so it ends at the script's last frame
        report.print(file=sys.stderr)
        raise typer.Exit(1) from None
