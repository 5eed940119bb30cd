"""Telling whether code, modules and tensors are as torch and transformers made them.

What runs in each call keeps to what torch.compile can follow, so that a compiled model notices a change too.
"""

import inspect
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from smalti import torch_private
from smalti.ops import autocast

Binding: TypeAlias = tuple[Any, str, Any]
"""A class or a module, the name of an attribute, and the value that it must have."""

_DECORATING_PACKAGES = ("transformers", "kernels")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_NOT_STOCK = "not stock"


class Assumptions(NamedTuple):
    """The code that a replacement stands in for."""

    bindings: tuple[Binding, ...]

    def hold(self) -> bool:
        for owner, name, value in self.bindings:  # noqa: SIM110 (twice as quick as a generator)
            if getattr(owner, name) is not value:
                return False
        return True


def assume(*bindings: Binding) -> Assumptions:
    return Assumptions(bindings)


def function(owner: Any, name: str, home: str = "") -> Binding:
    """That the attribute is the function that was written under that name, in the owner's module or in `home`."""
    home = home or (owner.__module__ if isinstance(owner, type) else owner.__name__)
    *decorators, written = _layers(value := getattr(owner, name))
    is_stock = (
        all(_module_name(each).partition(".")[0] in _DECORATING_PACKAGES for each in decorators)
        and _module_name(written) == home
        and written.__code__.co_qualname == (f"{owner.__qualname__}.{name}" if isinstance(owner, type) else name)
    )
    return owner, name, value if is_stock else _NOT_STOCK


def uses_only(owner: Any, name: str, attributes: set[str]) -> Binding:
    """As `function`, and that it names no other attribute or global, as that of another version might."""
    binding = function(owner, name)
    is_known = binding[2] is not _NOT_STOCK and set(_layers(binding[2])[-1].__code__.co_names) <= attributes
    return binding if is_known else (owner, name, _NOT_STOCK)


def is_transformers_own(value: Any) -> bool:
    """Whether transformers wrote the function, and all its decorators."""
    return all(_module_name(each).partition(".")[0] == "transformers" for each in _layers(value))


def builtin(name: str) -> Binding:
    """That torch.nn.functional still has torch's native function of this name."""
    return nn.functional, name, torch_private.find(f"torch._C:_nn.{name}", _NOT_STOCK)


def _layers(value: Any) -> list[Any]:
    """A function's decorators, from the outside in, and then the function."""
    if isinstance(value, nn.Module):  # as which the `kernels` package wraps a function
        forward = value.forward.__func__ if inspect.ismethod(value.forward) else None
        return [forward, *_layers(forward and inspect.getclosurevars(forward).nonlocals.get("func"))]
    return [value, *_layers(value.__wrapped__)] if hasattr(value, "__wrapped__") else [value]


def _module_name(value: Any) -> str:
    """Where the code is from. functools.wraps would forge `__module__`."""
    return str(value.__globals__.get("__name__")) if inspect.isfunction(value) else ""


def twin(owner: Any, name: str, replacements: Mapping[str, Any], home: str = "") -> tuple[Any, list[Binding]]:
    """A copy of a stock function and its decorators that sees other values for some globals; and what it assumes."""
    binding = function(owner, name, home)
    if binding[2] is _NOT_STOCK:
        return None, [binding]
    *decorators, written = _layers(binding[2])
    scope = {key: written.__globals__[key] for key in written.__code__.co_names if key in written.__globals__}
    module = sys.modules[_module_name(written)]
    bindings = [binding, *((module, key, value) for key, value in scope.items())]
    scope = written.__globals__ | dict(replacements)
    del scope["__name__"]  # or torch.compile would look the names up in that module
    copied = _copy(written, scope, written.__closure__ or ())
    for decorator in reversed(decorators):
        cells = [
            types.CellType(copied) if cell.cell_contents is decorator.__wrapped__ else cell
            for cell in decorator.__closure__
        ]
        copied = _copy(decorator, decorator.__globals__, cells)
    return copied, bindings


def _copy(original: Any, scope: dict[str, Any], cells: Iterable[types.CellType]) -> Any:
    copied = types.FunctionType(original.__code__, scope, original.__name__, original.__defaults__, tuple(cells))
    copied.__kwdefaults__ = original.__kwdefaults__
    return copied


def is_exchanged(module: Any, stock: type) -> bool:
    """Whether the module's class is just what `subclass` made of `stock`."""
    own: Any = type(module)
    return own.__bases__ == (stock,) and own.forward is getattr(own, "exchanged_forward", None)


def only_runs_forward(module: Any) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else, so that the call can be left out."""
    return not (
        "forward" in module.__dict__
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_forward_hooks
        or module_hooks._global_backward_pre_hooks
        or module_hooks._global_backward_hooks
    )


def hides_keywords(module: Any) -> bool:
    """Whether only its class's `forward` sees the keywords of a call."""
    return not (
        "forward" in module.__dict__
        or module._forward_pre_hooks_with_kwargs
        or module._forward_hooks_with_kwargs
        or module_hooks._global_forward_hooks_with_kwargs
    )


def is_ordinary(tensor: Any) -> bool:
    """Whether a kernel can read it, and no subclass gives torch's functions another meaning for it."""
    is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
    return is_plain and (tensor.is_cuda or tensor.is_cpu) and tensor.layout == torch.strided and not tensor.is_nested


def are_operands(*tensors: Any) -> bool:
    """Whether these are ordinary, and of one dtype that the operations take, or will be under autocast."""
    first = tensors[0]
    for tensor in tensors:
        if not (
            is_ordinary(tensor) and tensor.dtype in _FLOATS and (tensor.dtype == first.dtype or autocast.is_on(first))
        ):
            return False
    return not _is_intercepted()


def _is_intercepted() -> bool:
    """Whether a mode, a tracer or forward-mode differentiation watches torch's functions, and would miss ours."""
    for at in range(torch_private.function_modes()):
        if not isinstance(torch_private.function_mode_at(at), torch_private.DeviceContext):
            return True
    if torch.compiler.is_compiling():
        return False
    return bool(torch_private.dispatch_modes() or torch_private.is_tracing() or torch_private.forward_level() >= 0)


class StandIn:
    """A module with others in place of some of its layers, to be the `self` of one call of its `forward`."""

    def __init__(self, module: Any, layers: Mapping[str, Any]) -> None:
        self.module, self.layers = module, layers

    def __getattr__(self, name: str) -> Any:
        return self.layers[name] if name in self.layers else getattr(self.module, name)


def itself(module: Any) -> Any:
    return itself(module.module) if isinstance(module, StandIn) else module


def subclass(stock: type, assumptions: Assumptions, **members: Any) -> type:
    """A model or a decoder layer keeps its class's name, which transformers saves, and looks things up by."""
    members["assumptions"] = assumptions
    keeps_name = hasattr(stock, "save_pretrained") or stock.__name__.endswith("DecoderLayer")
    members |= {"__module__": stock.__module__} if keeps_name else {}
    made: Any = type(stock.__name__ if keeps_name else f"Smalti{stock.__name__}", (stock,), members)
    made.exchanged_forward = vars(made).get("forward")  # which `__init_subclass__` may have wrapped
    return cast(type, made)
