"""The kernels' side of `smalti check`, which reaches them, in the script's child processes too, by the environment."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from smalti.errors import KernelFault
from smalti.kernel.target import Target, parse_target

LOG = "SMALTI_CHECK_LOG"
"""The variable that names a file. Each simulated call adds a line of JSON: its kernel, its target, and its fault."""


def is_checking() -> bool:
    return bool(os.environ.get(LOG))


def chosen_target(given: object) -> Target | None:
    """A kernel's own target, or else SMALTI_TARGET. During a check, the simulator of its chip if there is one."""
    own, default = parse_target(given), parse_target(os.environ.get("SMALTI_TARGET"))
    if not is_checking():
        return own or default
    from smalti.simulate import ARCHES

    return Target("simulate", next((each.arch for each in (own, default) if each and each.arch in ARCHES), ""))


@contextmanager
def logged(name: str, target: Target) -> Iterator[None]:
    """Around a call, so that its fault counts even if the script catches it."""
    try:
        yield
    except KernelFault as fault:
        _add(name, str(target), str(fault))
        raise
    _add(name, str(target), "")


def _add(*entry: str) -> None:
    if is_checking() and os.path.exists(os.environ[LOG]):  # a child may outlive the check
        with open(os.environ[LOG], "ab", buffering=0) as log:
            log.write(f"{json.dumps(entry)}\n".encode())
