"""Keeping torch.compile out of the group's Python, as if it were C++, at no cost to a call.

`torch.compiler.disable` would import Dynamo, which takes seconds, and wrap every call.
"""

import types
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_frames: Any = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)  # a frame, and all below it


def untraced(target: T) -> T:
    """For a function, or all the methods of a class. A traced caller's graph breaks there."""
    for function in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(function, types.FunctionType):
            _frames.set_code_exec_strategy(function.__code__, _SKIP)
            vars(function)["_torchdynamo_disable"] = True
    return target
