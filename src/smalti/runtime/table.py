"""A plan as the tables that the native launcher reads. native/launch.h declares each record."""

import enum
from array import array
from collections.abc import Iterable, Sequence
from itertools import combinations

from smalti.errors import SmaltiError
from smalti.runtime import dtypes
from smalti.runtime.formulas import OPERATORS, combine, is_needed, sources, spread_bytes, stored_shape, stored_strides
from smalti.runtime.plan import (
    PADDED_CODES,
    SM_COUNT,
    Argument,
    Computed,
    Formula,
    Launch,
    Passed,
    Plan,
    ScalarParameter,
    TensorMap,
    TensorParameter,
)

MAX_RANK = 12
MAX_PARAMETERS = 256
SPARE_BYTES = 256
"""The spacing of the three places that stand in for an empty tensor: to load from, to store to, and for both."""

_MAX_SLOTS = 8192
_MAX_MAPS = 128
_MAX_MAP_RANK = 5
_MAP_ALIGNMENT = 16
_MAP_TYPES_BY_WIDTH = {1: 0, 2: 1, 4: 2, 8: 4}
_MAP_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9, "tfloat32": 11}
_MAP_TYPES[PADDED_CODES] = 14
_SWIZZLES = {(0, 16): 0, (32, 16): 1, (64, 16): 2, (128, 16): 3, (128, 32): 4}  # by their bytes, and their pieces'
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_INT64_MAX = 2**63 - 1


class Role(enum.IntEnum):
    TENSOR = 0
    INTEGER = 1
    FLOAT32 = 2
    FLOAT64 = 3
    NARROW_FLOAT = 4
    POINTER = 5


def role_of(parameter: TensorParameter | ScalarParameter) -> Role:
    if isinstance(parameter, TensorParameter):
        return Role.TENSOR
    named = {"float32": Role.FLOAT32, "float64": Role.FLOAT64, dtypes.POINTER: Role.POINTER}
    return named.get(parameter.dtype, Role.INTEGER if dtypes.integer_range(parameter.dtype) else Role.NARROW_FLOAT)


class Table:
    """`functions` has each launch's handle or address; with none, only the checks are tabulated.

    `spare` is the address of 3 * SPARE_BYTES on a GPU, and None on the host, where grids have no limit.
    """

    def __init__(
        self,
        plan: Plan,
        sm_count: int = 1,
        functions: Sequence[int] = (),
        spare: int | None = None,
        shared_limit: int = 0,
    ) -> None:
        self.plan = plan
        self.parameters = (*plan.given, *plan.allocated)
        self.requirements: list[tuple[int, str, Formula]] = []  # slot, message, and the value that fills its {}
        self.pointer_bytes: dict[int, int] = {}
        self._spare, self._shared_limit = spare, shared_limit
        self._places = {parameter.name: index for index, parameter in enumerate(self.parameters)}
        self._slots = [0] * len(self.parameters)
        self._constants: dict[int, int] = {}
        self._seen: dict[int, tuple[int, Formula]] = {}
        self._known: dict[Formula, int] = {
            parameter.name: index
            for index, parameter in enumerate(self.parameters)
            if role_of(parameter) == Role.INTEGER
        }
        self._known |= {size.name: self._new_slot() for size in plan.sizes if size.name not in self._known}
        self._known[SM_COUNT] = self.slot(sm_count)
        self._operations: dict[tuple[int, int, int], int] = {}
        self._maps: list[int] = []
        self._map_places: dict[tuple[TensorMap, int], int] = {}
        self._arguments: list[int] = []
        self._check(len(self.parameters) <= MAX_PARAMETERS, f"has more than {MAX_PARAMETERS} parameters")
        self._require_sizes()
        launches = [self._launch(*pair) for pair in zip(plan.launches, functions, strict=bool(functions))]
        self._launches = [number for launch in launches for number in launch]
        self._records = [number for index in range(len(self.parameters)) for number in self._parameter(index)]

    def pack(self) -> tuple[bytes, ...]:
        found = [
            (
                self.slot(source.size),
                source.parameter,
                source.is_stride,
                source.axis,
                source.scale,
                source.offset,
                source.divisor,
            )
            for source in reversed(sources(self.plan))
        ]
        operations = [(code, result, left, right) for (code, left, right), result in self._operations.items()]
        tables = (
            self._slots,
            self._records,
            _flat(found),
            _flat(operations),
            [slot for slot, _, _ in self.requirements],
            _flat(self._pairs()),
            self._maps,
            self._launches,
            self._arguments,
        )
        try:
            return tuple(array("q", table).tobytes() for table in tables)
        except OverflowError:
            raise SmaltiError(f"the launch plan of {self.plan.name} has a number that does not fit 64 bits") from None

    def slot(self, formula: Formula) -> int:
        """The slot that holds a formula's value. Constants are folded, and nothing is worked out twice."""
        if isinstance(formula, tuple):  # by identity, since a hash would walk all of it
            if id(formula) not in self._seen:
                slot = self._operation(formula[0], self.slot(formula[1]), self.slot(formula[2]))
                self._seen[id(formula)] = slot, formula
            return self._seen[id(formula)][0]
        if formula not in self._known:
            self._check(
                not isinstance(formula, str), f"uses {formula!r}, which is neither a size nor an integer parameter"
            )
            if isinstance(formula, int):
                self._known[formula] = slot = self._new_slot(formula)
                self._constants[slot] = formula
        return self._known[formula]

    def _operation(self, name: str, left: int, right: int) -> int:
        code, function = next((code, item[1]) for code, item in enumerate(OPERATORS.items()) if item[0] == name)
        first, second = self._constants.get(left), self._constants.get(right)
        if first is not None and second is not None:
            value = function(first, second)
            self._check(abs(value) <= _INT64_MAX, "has a number that does not fit 64 bits")
            return self.slot(value)
        neutral = {"+": 0, "*": 1}.get(name)
        if neutral is not None and neutral in (first, second):
            return right if first == neutral else left
        if (code, left, right) not in self._operations:
            self._operations[code, left, right] = self._new_slot()
        return self._operations[code, left, right]

    def _new_slot(self, value: int = 0) -> int:
        self._check(len(self._slots) < _MAX_SLOTS, "has too many formulas")
        self._slots.append(value)
        return len(self._slots) - 1

    def _check(self, condition: bool, complaint: str) -> None:
        if not condition:
            raise SmaltiError(f"the launch plan of {self.plan.name} {complaint}")

    def _require(self, condition: Formula, message: str, shown: Formula = 0, when: Formula = 1) -> None:
        slot = self.slot(condition if when == 1 else ("or", ("==", when, 0), condition))
        if not self._constants.get(slot) and all(slot != other for other, _, _ in self.requirements):
            self.slot(shown)
            self.requirements.append((slot, message, shown))

    def _require_range(self, value: Formula, lowest: int, highest: int, message: str, when: Formula = 1) -> None:
        clamped: Formula = ("max", ("min", value, min(highest, _INT64_MAX)), max(lowest, -_INT64_MAX))
        self._require(("==", clamped, value), message, value, when)

    def _require_sizes(self) -> None:
        origins = {source.size: self.parameters[source.parameter].name for source in reversed(sources(self.plan))}
        for size in self.plan.sizes:
            origin = f", from {origins[size.name]!r}," if size.name in origins else ""
            self._require_range(
                size.name, 0, size.limit, f"the size {size.name}{origin} is {{}}, and must be from 0 to {size.limit}"
            )
        for requirement in self.plan.requirements:
            self._require(requirement.condition, requirement.message)
        for tensor in self.plan.allocated:
            for number in (*tensor.shape, *(tensor.strides or ())):
                self._require(("<", -1, number), f"{tensor.name!r} would have an extent or stride of {{}}", number)

    def _parameter(self, index: int) -> list[int]:
        parameter = self.parameters[index]
        role, width, zero = role_of(parameter), dtypes.item_bytes(parameter.dtype), self.slot(0)
        if isinstance(parameter, ScalarParameter):
            lowest, highest = dtypes.integer_range(parameter.dtype) or (0, 0)
            if role == Role.POINTER:
                self.pointer_bytes[index] = self._new_slot(-1)
            head = [role, 0, width, 0, 0, 1, role == Role.POINTER, 0, 1, lowest, min(highest, _INT64_MAX), zero]
            return head + _padded([self.pointer_bytes.get(index, zero)], 2 * MAX_RANK)
        shape, strides = stored_shape(parameter), stored_strides(parameter)
        self._check(
            len(strides) == len(shape) <= MAX_RANK,
            f"gives {parameter.name} more than {MAX_RANK} axes, or unequal strides",
        )
        alignment = self.alignment(index)
        self._check(alignment & (alignment - 1) == 0, f"aligns {parameter.name} to {alignment} bytes")
        zeroed = self.slot(reach(parameter)) if parameter.zeroed else zero
        optional = not (parameter.read or parameter.written)
        head = [role, dtypes.key_of(parameter.dtype), width, parameter.dtype == dtypes.PACKED, len(shape), optional]
        head += [parameter.written, parameter.strides is not None, alignment, 0, 0, zeroed]
        return head + _padded(map(self.slot, shape), MAX_RANK) + _padded(map(self.slot, strides), MAX_RANK)

    def alignment(self, index: int) -> int:
        tensor = self.parameters[index]
        mapped = any(described.parameter == tensor.name for described, _ in self._map_places)
        wanted = tensor.alignment if isinstance(tensor, TensorParameter) else 1
        return max(wanted, dtypes.item_bytes(tensor.dtype), _MAP_ALIGNMENT if mapped else 1)

    def _pairs(self) -> Iterable[tuple[int, int, int]]:
        touched = [
            (index, tensor)
            for index, tensor in enumerate(self.plan.given)
            if isinstance(tensor, TensorParameter) and (tensor.read or tensor.written)
        ]
        for (first_index, first), (second_index, second) in combinations(touched, 2):
            may_alias = first.name in second.may_alias or second.name in first.may_alias
            if second.written:
                yield second_index, first_index, may_alias
            elif first.written:
                yield first_index, second_index, may_alias

    def _launch(self, launch: Launch, function: int) -> list[int]:
        needed = is_needed(launch)
        if self._spare is not None:
            for axis, extent, limit in zip("xyz", launch.grid, _GRID_LIMITS, strict=True):
                message = f"these arguments need {{}} blocks along {axis}, and a GPU launches at most {limit}"
                self._require(("<", extent, limit + 1), message, extent, needed)
        self._check(len(launch.arguments) <= 4 * MAX_PARAMETERS, "passes too many arguments")
        first = len(self._arguments)
        self._arguments += [self._argument(argument, needed) for argument in launch.arguments]
        head = [function, self.slot(needed), *map(self.slot, launch.grid), *launch.block, *launch.cluster]
        self._check(self._places.keys() >= set(launch.early), "reads a tensor early that is no parameter")
        self._arguments += [self._places[name] for name in launch.early]
        head += [launch.shared_bytes, launch.cooperative, self.slot(launch.overlaps)]
        head += [self.slot(spread_bytes(launch, self._shared_limit)), launch.triggers]
        return [*head, first, len(launch.arguments), len(launch.early)]

    def _argument(self, argument: Argument, needed: Formula) -> int:
        if isinstance(argument, Computed):
            lowest, highest = dtypes.integer_range(argument.dtype) or (0, 0)
            message = f"these arguments give a size of {{}}, which does not fit {argument.dtype}"
            self._require_range(argument.value, lowest, highest, message, needed)
            return self.slot(argument.value)
        self._check(argument.parameter in self._places, f"passes {argument.parameter!r}, which is no parameter")
        if isinstance(argument, Passed):
            return self._places[argument.parameter]
        if (key := (argument, self.slot(needed))) not in self._map_places:
            self._map_places[key] = len(self._map_places)
            self._maps += self._map(argument, needed)
        return ~self._map_places[key]

    def _map(self, described: TensorMap, needed: Formula) -> list[int]:
        """TMA cannot describe an empty tensor, so one element of spare memory stands in for it."""
        index, rank, name = self._places[described.parameter], len(described.shape), described.parameter
        tensor = self.parameters[index]
        sound = (
            len(described.box) == len(described.strides) + 1 == rank <= _MAX_MAP_RANK
            and (described.swizzle, described.piece) in _SWIZZLES
        )
        self._check(
            sound and self._spare is not None and len(self._map_places) <= _MAX_MAPS, f"has a bad tensor map of {name}"
        )
        own_shape, read, written = (
            (tensor.shape, tensor.read, tensor.written) if isinstance(tensor, TensorParameter) else ((), True, True)
        )
        empty = combine("or", (("<", extent, 1) for extent in (*described.shape, *own_shape)), 0)
        shape = [_choose(empty, 1, extent) for extent in described.shape]
        alignment = _MAP_ALIGNMENT << (described.dtype == PADDED_CODES)
        strides = [
            _choose(("==", extent, 1), alignment, stride)
            for extent, stride in zip(shape[1:], described.strides, strict=True)
        ]
        for extent in shape:
            self._require_range(extent, 1, 2**32, f"{name!r} has an extent of {{}}, which is too long for TMA", needed)
        for stride in strides:
            message = f"{name!r} has a stride of {{}} bytes, and this kernel needs a multiple of {alignment}"
            self._require(("==", ("%", stride, alignment), 0), message, stride, needed)
        spare = (self._spare or 0) + SPARE_BYTES * (written + (read and written))
        dtype = _MAP_TYPES.get(described.dtype) or _MAP_TYPES_BY_WIDTH.get(dtypes.item_bytes(described.dtype), 0)
        swizzle = _SWIZZLES[described.swizzle, described.piece]
        head = [index, self.slot(needed), self.slot(empty), spare, read, dtype, rank, swizzle]
        parts = (map(self.slot, formulas) for formulas in (described.box, shape, strides))
        return head + [number for part in parts for number in _padded(part, _MAX_MAP_RANK)]


def reach(tensor: TensorParameter) -> Formula:
    """The bytes from a tensor's first element to the end of its last."""
    shape = stored_shape(tensor)
    steps: list[Formula] = [
        ("*", ("+", extent, -1), stride) for extent, stride in zip(shape, stored_strides(tensor), strict=True)
    ]
    filled = combine("and", (("<", 0, extent) for extent in shape), 1)
    return ("*", ("*", combine("+", steps, 1), filled), dtypes.item_bytes(tensor.dtype))


def _choose(condition: Formula, chosen: Formula, otherwise: Formula) -> Formula:
    return ("+", ("*", condition, chosen), ("*", ("==", condition, 0), otherwise))


def _padded(numbers: Iterable[int], length: int) -> list[int]:
    return [*numbers, *[0] * length][:length]


def _flat(records: Iterable[Iterable[int]]) -> list[int]:
    return [number for record in records for number in record]
