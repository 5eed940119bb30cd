"""The keywords of `jit` and `compile`."""

import dataclasses
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from smalti.errors import CompileError
from smalti.kernel.pass_configs import PassConfigKey, read_pass_configs

if TYPE_CHECKING:
    from smalti.ir import Program


class Keywords(TypedDict, total=False):
    """The fields of `Options`, for signatures."""

    target: object
    pass_configs: Mapping[Any, object] | None
    compile_flags: Sequence[str] | str | None
    link: Any
    may_alias: Mapping[str, str | Iterable[str]] | None
    verbose: bool | None
    target_host: object
    execution_backend: object


@dataclass(frozen=True)
class Options:
    """
    - `out_idx`: the positions of the parameters that a call allocates and returns.
    - `compile_flags`: nvcc's flags. `link`: device code to link against, as `toolchain.compile_cuda` takes it.
    - `may_alias`: for a written parameter, those that the author promises may be the very same tensor.
    - `verbose`: print each build's target and time.
    - `target_host` and `execution_backend` are TileLang's, and do nothing: no host code is compiled.
    """

    out_idx: int | Sequence[int] | None = None
    target: object = None
    target_host: object = None
    execution_backend: object = None
    verbose: bool | None = None
    pass_configs: Mapping[Any, object] | None = None
    compile_flags: Sequence[str] | str | None = None
    link: Any = ()
    may_alias: Mapping[str, str | Iterable[str]] | None = None

    def __post_init__(self) -> None:
        if self.pass_configs is not None:
            object.__setattr__(self, "pass_configs", read_pass_configs(self.pass_configs))

    @property
    def settings(self) -> Mapping[str, object]:
        return self.pass_configs or {}

    @property
    def flags(self) -> list[str]:
        """`compile_flags`, and those that `pass_configs` stands for."""
        flags = _as_list(self.compile_flags) + _as_list(self.settings.get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS))
        if self.settings.get(PassConfigKey.TL_ENABLE_FAST_MATH):
            flags.append("--use_fast_math")
        if (level := self.settings.get(PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL)) is not None:
            flags.append(f"-Xptxas=--register-usage-level={level}")
        return flags

    @property
    def aliases(self) -> list[tuple[str, str]]:
        return [(name, other) for name, others in (self.may_alias or {}).items() for other in _as_list(others)]

    def over(self, own: Mapping[str, Any]) -> "Options":
        """These options on top of the `pass_configs`, `compile_flags` and aliases that a program's body asks for."""
        if not own:
            return self
        settings = {**read_pass_configs(own.get("pass_configs")), **self.settings}
        flags = _as_list(own.get("compile_flags")) + _as_list(self.compile_flags)
        shared, aliases = own.get("not_restrict", ()), {**(self.may_alias or {})}
        for name in shared:
            aliases[name] = sorted({*_as_list(aliases.get(name)), *shared} - {name})
        return dataclasses.replace(self, pass_configs=settings, compile_flags=flags, may_alias=aliases or None)

    def with_outputs(self, program: "Program") -> "Program":
        """The program with the outputs that `out_idx` names. Its kernels know the tensors of `may_alias`."""
        if names := {name for pair in self.aliases for name in pair}:
            aliased = tuple(each for each in program.parameters if each.name in names)
            kernels = tuple(dataclasses.replace(kernel, aliased=aliased) for kernel in program.kernels)  # type: ignore[arg-type]
            program = dataclasses.replace(program, kernels=kernels)
        positions = (
            self.out_idx if isinstance(self.out_idx, Iterable) else [] if self.out_idx is None else [self.out_idx]
        )
        outputs = tuple(_output(program, position) for position in positions)
        if not outputs:
            return program
        if program.outputs and program.outputs != outputs:
            raise CompileError(
                "out_idx is given, but this kernel returns outputs of its own", program.span, "Remove out_idx."
            )
        if len(set(outputs)) < len(outputs):
            raise CompileError(
                f"out_idx={self.out_idx} names a parameter twice", program.span, "Name each output once."
            )
        return dataclasses.replace(program, outputs=outputs)


def _as_list(value: Any) -> list[str]:
    return [] if value is None else [value] if isinstance(value, str) else list(value)


def _output(program: "Program", position: Any) -> Any:
    from smalti.ir import Buffer

    names = ", ".join(parameter.name for parameter in program.parameters)
    remedy = f"Give the position of a tensor among ({names})."
    try:
        parameter = program.parameters[operator.index(position)]
    except (TypeError, IndexError):
        raise CompileError(
            f"out_idx has {position!r}, which is not the position of a parameter", program.span, remedy
        ) from None
    if not isinstance(parameter, Buffer):
        raise CompileError(f"out_idx names {parameter.name!r}, which is a scalar", program.span, remedy)
    return parameter
