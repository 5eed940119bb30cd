"""What a step can depend on: the parts' state dicts, what those leave out, and the random generators."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from smalti.distributed.accelerator import torch_gpu
from smalti.distributed.errors import UsageError

_Place = tuple[int, str]  # of a parameter: the number of its model among the parts, and its name there
_Groups = list[list[_Place | None]]  # an optimiser's parameters, which its state dict only numbers


class _Extras(NamedTuple):
    """Of a model. A buffer that is not persistent may be a rotary table that only `initialize` has filled."""

    buffers: dict[str, Tensor]
    is_training: dict[str, bool]


def state_of(parts: Sequence[Any], device: str) -> object:
    on_gpu = None if device == "cpu" else torch_gpu.get_rng_state()
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu
    state_dicts = list(map(_state_dict_of, parts))  # first, since FSDP then puts its sharded parameters back
    parameters = _parameters_of(parts)
    places = {id(parameter): place for place, parameter in parameters.items()}
    extras = [_extras_of(part) if isinstance(part, nn.Module) else None for part in parts]
    groups = [_groups_of(part, places) if isinstance(part, Optimizer) else None for part in parts]
    needs_gradients = {place: parameter.requires_grad for place, parameter in parameters.items()}
    return list(zip(state_dicts, extras, groups, strict=True)), needs_gradients, generators


def load_state(parts: Sequence[Any], state: Any) -> None:
    states, needs_gradients, (in_python, in_numpy, on_host, on_gpu) = state
    for place, parameter in _parameters_of(parts).items():
        parameter.requires_grad_(needs_gradients.get(place, parameter.requires_grad))
    for part, (state_dict, extras, groups) in zip(parts, states, strict=True):
        if extras:
            _load_extras(part, extras)
        if groups is not None:
            _load_groups(part, groups, _parameters_of(parts))
        part.load_state_dict(state_dict)
    random.setstate(in_python)
    np.random.set_state(in_numpy)
    torch.set_rng_state(on_host)
    if on_gpu is not None:
        torch_gpu.set_rng_state(on_gpu)


def _state_dict_of(part: Any) -> object:
    """Most of the time of a model's goes into detaching its DTensors, which a snapshot has no need of."""
    is_torch_s_own = getattr(part.state_dict, "__func__", None) is nn.Module.state_dict
    return part.state_dict(keep_vars=True) if is_torch_s_own else part.state_dict()


def _parameters_of(parts: Sequence[Any]) -> dict[_Place, Tensor]:
    models = {index: part for index, part in enumerate(parts) if isinstance(part, nn.Module)}
    return {(index, name): parameter for index, model in models.items() for name, parameter in model.named_parameters()}


def _groups_of(optimizer: Optimizer, places: dict[int, _Place]) -> _Groups:
    return [[places.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def _load_groups(optimizer: Optimizer, groups: _Groups, parameters: dict[_Place, Tensor]) -> None:
    """A step may have changed them. Parameters that are in no model must be those that `build` gave, in its order."""
    places = {id(parameter): place for place, parameter in parameters.items()}
    if groups == _groups_of(optimizer, places):
        return
    others = [each for group in optimizer.param_groups for each in group["params"] if id(each) not in places]
    if sum(place not in parameters for group in groups for place in group) != len(others):
        raise UsageError(
            "a step has changed an optimiser's parameters, and they cannot be found again: "
            "each must be in a model that build returns, from the start"
        )
    optimizer.param_groups.clear()
    for group in groups:
        found = [parameters[place] if place and place in parameters else others.pop(0) for place in group]
        optimizer.add_param_group({"params": found})


def _extras_of(model: nn.Module) -> _Extras:
    return _Extras(
        {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if not buffer.is_meta},
        {name: module.training for name, module in model.named_modules()},
    )


def _load_extras(model: nn.Module, extras: _Extras) -> None:
    for name, value in extras.buffers.items():
        _set_buffer(model, name, value)
    for name, module in model.named_modules():
        module.training = extras.is_training.get(name, module.training)


def _set_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    """In place where it fits, since other objects may share it. A step may have made it, or changed its size."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    built = dict(module.named_buffers(recurse=False, remove_duplicate=False)).get(leaf)
    if not hasattr(module, leaf):
        module.register_buffer(leaf, value, persistent=False)
    elif built is not None and built.is_contiguous() and _form(built) == _form(value):
        built.detach().copy_(value)
    else:
        setattr(module, leaf, value)


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
