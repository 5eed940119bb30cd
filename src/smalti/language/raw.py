"""The forms of TVM's script language that per-thread TileLang programs use."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from smalti import ir
from smalti.language import buffers, externs, launches, loops, memory, scalars, tracer, warps
from smalti.language.scalars import Number, Value
from smalti.language.tracer import WARP, fail


class comm_reducer(NamedTuple):
    """A function that combines two numbers in any order, and the number that changes nothing."""

    combiner: Callable[[Value, Value], Number]
    identity: Sequence[Number]


def attr(node: Any, attr_key: str, value: Any) -> contextlib.AbstractContextManager[None]:
    """`with T.attr(reducer, "reduce_scope", 0):` says how T.tvm_thread_allreduce combines. Most keys are hints."""
    if attr_key == "pragma_import_c":
        externs.import_source(value)
    return _scope(node, attr_key)


@contextlib.contextmanager
def _scope(node: Any, key: str) -> Iterator[None]:
    launch = tracer.launch()
    outer, launch.reducer = launch.reducer, node if key == "reduce_scope" else launch.reducer
    statements = tracer.current().block.statements
    start = len(statements)
    yield
    launch.reducer = outer
    if key == "async_scope":
        stores = (each for each in ir.walk.find(statements[start:], ir.Store) if each.buffer.scope == "shared")
        launch.copies.update(
            each for each in stores if isinstance(each.value, ir.Load) and each.value.buffer.scope == "global"
        )


def tvm_thread_allreduce(
    count: Number, value: Number, condition: Number, out: Any, *axes: Number, dtype: Any = None
) -> None:
    """Combine the values of the threads that differ only along `axes`, and give each of them the result."""
    launch = tracer.launch()
    if not isinstance(reducer := launch.reducer, comm_reducer) or scalars.static(count, "the count") != 1:
        fail(
            "T.tvm_thread_allreduce combines one value, by the reducer of the T.attr around it",
            'Put it under `with T.attr(T.comm_reducer(combine, [identity]), "reduce_scope", 0):`.',
        )
    target = buffers.element_of(out, "the result of T.tvm_thread_allreduce")
    total = scalars.cast(scalars.select(condition, value, reducer.identity[0]), target.dtype)
    bindings = [index.expr for index in launches.get_thread_bindings()]
    for axis in map(scalars.as_index, axes):
        if axis not in bindings:
            fail(f"`{axis}` is not a thread index", "Pass a result of T.get_thread_binding.")
        total = _across(total, bindings.index(axis), reducer)
    target.store(total)


def _across(value: Value, dim: int, reducer: comm_reducer) -> Value:
    """Shuffle within a warp as far as the dimension allows; the rest meets in shared memory."""
    launch = tracer.launch()
    extent, stride = launch.threads[dim], math.prod(launch.threads[:dim])
    lanes = math.gcd(extent, WARP // stride) if WARP % stride == 0 else 1
    for step in range(lanes.bit_length() - 1):
        value = scalars.bind(value, "total")
        value = scalars.cast(reducer.combiner(value, warps.shfl_xor(value, stride << step)), value.type)
    if lanes == extent:
        return value
    parts, thread = memory.alloc_shared(math.prod(launch.threads), value.type), Value(launch.thread)
    parts.take_name("parts")
    parts[thread] = value
    first, total = thread - launches.get_thread_binding(dim) * stride, buffers.temporary("total", value.type)
    total.store(reducer.identity[0])
    for part in loops.serial(0, extent, lanes).trace():
        total.store(reducer.combiner(total.load(), parts[first + part.named("part") * stride]))
    return total.load()


def tvm_storage_sync(scope: str = "shared") -> None:
    kinds = {"shared": "block", "shared.dyn": "block", "warp": "warp", "global": "grid"}
    tracer.emit(ir.Barrier(tracer.choose("scope", scope, kinds), is_bare=True))
