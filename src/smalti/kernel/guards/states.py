"""Objects of libraries whose state is in no attribute: random generators and files in memory."""

import io
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any


def state_reader(value: object) -> Callable[[Any], object] | None:
    """The function that gives all of its state as plain data, if it is such an object."""
    kind = type(value)
    if issubclass(kind, io.StringIO | io.BytesIO):
        return _contents
    if issubclass(kind, random.Random):
        return random.Random.getstate
    if (numpy := sys.modules.get("numpy.random")) and issubclass(kind, (numpy.Generator, numpy.RandomState)):
        return pickle.dumps
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Generator):
        return _torchs_state
    return None


def _contents(file: io.StringIO | io.BytesIO) -> object:
    return file.getvalue(), file.tell()


def _torchs_state(generator: Any) -> bytes:
    return bytes(generator.get_state().numpy())


def is_generator(value: object) -> bool:
    return state_reader(value) not in (None, _contents)
