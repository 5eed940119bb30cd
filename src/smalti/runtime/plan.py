"""The launch plan: all that the host must know to check a call and launch its kernels, as plain data.

The compiler writes a plan; the native launcher, the XLA handler and bundles read it. No host code is
generated per kernel.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Operator: TypeAlias = Literal["+", "*", "//", "%", "min", "max", "<", "==", "and", "or"]

Formula: TypeAlias = "int | str | tuple[Operator, Formula, Formula]"
"""A 64-bit integer worked out at each call. A string names a dynamic size, an integer scalar parameter or
`SM_COUNT`. Division rounds down, and comparisons give 0 or 1."""

PADDED_CODES = "padded_uint4"
"""The dtype of a tensor map that loads 4-bit codes, with a gap of 8 bytes after each 16 of them."""

SM_COUNT = "$processors"
"""The number of SMs of the device that the call runs on."""


@dataclass(frozen=True, slots=True)
class TensorParameter:
    """A tensor that the caller passes ("given"), or that the call allocates and returns ("output") or drops.

    A dynamic size takes its value from the first extent or stride of a given tensor that is just its name.
    """

    name: str
    dtype: str
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...] | None = None  # in elements; None is contiguous and row-major
    origin: Literal["given", "output", "workspace"] = "given"
    read: bool = True  # a tensor that is neither read nor written may be passed as None
    written: bool = True
    alignment: int = 1  # of the address, in bytes
    zeroed: bool = False  # a workspace that must hold zeros when the first launch starts
    may_alias: tuple[str, ...] = ()  # parameters that may safely be this very tensor


@dataclass(frozen=True, slots=True)
class ScalarParameter:
    """A number that the caller passes. The dtype "pointer" takes any tensor, or an address."""

    name: str
    dtype: str


@dataclass(frozen=True, slots=True)
class Passed:
    """A parameter handed on as it is: a tensor's address, or a scalar's bits."""

    parameter: str


@dataclass(frozen=True, slots=True)
class Computed:
    """An integer argument, such as a dynamic size."""

    value: Formula
    dtype: str


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A TMA descriptor of a tensor parameter, passed by value. Dimensions are listed innermost first."""

    parameter: str
    dtype: str  # "tfloat32" rounds float32 to TF32 as it loads
    shape: tuple[Formula, ...]
    strides: tuple[Formula, ...]  # in bytes, for all dimensions but the innermost
    box: tuple[Formula, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    piece: int = 16  # the bytes that the swizzle keeps together: 32 too, if it has 128


Argument: TypeAlias = Passed | Computed | TensorMap


@dataclass(frozen=True, slots=True)
class Launch:
    """One device function. It is skipped if `when` is 0 or the grid is empty.

    If `overlaps` is not 0, it may start before the launch before has ended. It then waits for that launch itself,
    before it touches any tensor but those that it reads `early`.
    """

    function: str
    arguments: tuple[Argument, ...]
    grid: tuple[Formula, Formula, Formula]
    block: tuple[int, int, int]
    shared_bytes: int = 0
    cluster: tuple[int, int, int] = (1, 1, 1)
    cooperative: bool = False
    when: Formula = 1
    overlaps: Formula = 0
    early: tuple[str, ...] = ()
    triggers: bool = False  # whether it lets the next launch start before its own blocks have ended


@dataclass(frozen=True, slots=True)
class Size:
    """A dynamic size, and the largest value that the kernels were compiled for."""

    name: str
    limit: int


@dataclass(frozen=True, slots=True)
class Requirement:
    """Something that the kernels take for granted. A call in which `condition` is 0 is refused with `message`."""

    condition: Formula
    message: str


@dataclass(frozen=True, slots=True)
class Plan:
    """A program's parameters, and its launches in order."""

    name: str
    parameters: tuple[TensorParameter | ScalarParameter, ...]
    sizes: tuple[Size, ...] = ()
    launches: tuple[Launch, ...] = ()
    results: tuple[str, ...] = ()  # the outputs, in the order in which a call returns them
    requirements: tuple[Requirement, ...] = ()

    @property
    def given(self) -> tuple[TensorParameter | ScalarParameter, ...]:
        """The parameters that a caller passes, in order."""
        return tuple(p for p in self.parameters if isinstance(p, ScalarParameter) or p.origin == "given")

    @property
    def allocated(self) -> tuple[TensorParameter, ...]:
        """The tensors that a call allocates: its results in order, and then the rest."""
        tensors = {p.name: p for p in self.parameters if isinstance(p, TensorParameter) and p.origin != "given"}
        return (*(tensors.pop(name) for name in self.results), *tensors.values())
