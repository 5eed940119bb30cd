"""`smalti check`."""

import json
import os
import signal
import sys
import tempfile
from typing import Annotated

import typer

from smalti.cli.run import run


def check(
    script: Annotated[str, typer.Argument(help="The script's path, or with -m a module's name.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    arch: Annotated[str, typer.Option(help="The chip, for kernels whose target names none.")] = "sm_90a",
) -> None:
    """Run a Python script with all its kernels simulated, and fail if any of them has a fault."""
    from smalti.cli import absent_gpu, startup
    from smalti.compat.scripts import add_to_python_path
    from smalti.kernel import audit
    from smalti.simulate import ARCHES

    if arch not in ARCHES:
        raise typer.BadParameter(f"the simulator has {', '.join(ARCHES)}", param_hint="--arch")
    status: object = 0
    shown = ""
    with tempfile.NamedTemporaryFile(prefix="smalti-check-") as log:
        os.environ.update({audit.LOG: log.name, "SMALTI_TARGET": f"simulate/{arch}"})
        add_to_python_path(os.path.dirname(startup.__file__))
        absent_gpu.stand_in()
        try:
            run(script, arguments, module)
        except typer.Exit as failure:
            status, shown = failure.exit_code, str(failure.__context__)
        except SystemExit as ending:
            status = ending.code
        except KeyboardInterrupt:  # the faults found so far are still reported
            status = 128 + signal.SIGINT
        calls = [json.loads(line) for line in log]
    faults = [fault for _, _, fault in calls if fault]
    sys.stdout.flush()
    for fault in dict.fromkeys(faults):
        if fault != shown:
            print(f"KernelFault: {fault}", file=sys.stderr)
    print(f"smalti check: {_summary(calls, len(faults))}", file=sys.stderr)
    sys.exit(1 if faults else status)  # type: ignore[arg-type]


def _summary(calls: list[list[str]], faults: int) -> str:
    if not calls:
        return "no kernel was called, so nothing was checked"
    names, targets = (list(dict.fromkeys(call[field] for call in calls)) for field in (0, 1))
    kernels = ", ".join(names) if len(names) <= 4 else f"{len(names)} kernels"
    return f"{_counted(faults, 'fault')} in {_counted(len(calls), 'call')} of {kernels} on {', '.join(targets)}"


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'s' * (count != 1)}"
