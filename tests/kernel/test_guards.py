"""A @jit function traces again when something that it read has changed, and only then.

Each case is a generator. It yields a function whose result goes into a kernel, and yields again after each change.
Python's own call of that function is the right answer.
"""

import argparse
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import gc
import io
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import types
import weakref
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import smalti
import smalti.language as T

CASES, QUIET = [], []
SCALE = 2.0
LENGTH = 4


def case(generator):
    CASES.append(generator)


def quiet(generator):
    """Its changes cannot matter."""
    QUIET.append(generator)


def module(text, **names):
    made = types.ModuleType("settings")
    vars(made).update(names)
    exec(text, vars(made))
    return made


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def changing(read, *changes):
    yield read
    for change in changes:
        change()
        yield


def setting(holder, name, value=3.0):
    return functools.partial(setattr, holder, name, value)


def storing(holder, key, value=3.0):
    return functools.partial(operator.setitem, holder, key, value)


@case
def global_of_a_helper_in_another_module():
    other = module("SCALE = 2.0\ndef inner(): return SCALE\ndef outer(): return [inner() for _ in 'a'][0]")
    yield from changing(
        lambda: other.outer(), setting(other, "SCALE"), lambda: exec("def inner(): return 7", vars(other))
    )


@case
def builtin_that_a_global_comes_to_hide():
    other = module("def read(): return abs(-2)")
    yield from changing(other.read, setting(other, "abs", lambda _: 5))


@case
def code_and_defaults_of_a_helper():
    other = module("def read(a=2, *, b=[1]): return a * b[0]")
    yield from changing(
        lambda: other.read(),
        setting(other.read, "__defaults__", (3,)),
        storing(other.read.__kwdefaults__["b"], 0),
        storing(other.read.__kwdefaults__, "b", [5]),
        setting(other.read, "__code__", (lambda a, *, b: a + b[0]).__code__),
    )


@case
def module_that_is_imported_inside():
    def read():
        import settings
        from settings import B

        return settings.A + B

    with mock.patch.dict(sys.modules, settings=(other := module("A = B = 1"))):
        yield from changing(read, setting(other, "A"), setting(other, "B"))


@case
def files_in_memory():
    text, data = io.StringIO("2"), io.BytesIO(b"1")
    changes = lambda: text.write("3"), lambda: data.write(b"4"), lambda: text.seek(0)
    yield from changing(lambda: int(text.getvalue()) * int(data.getvalue()) + text.tell(), *changes)


@case
def answers_of_a_mock():
    spy = mock.Mock(return_value=2, **{"child.return_value": 1})
    changes = setting(spy, "return_value"), setting(spy.child, "return_value"), setting(spy, "side_effect", lambda: 9)
    yield from changing(lambda: spy() + spy.child(), *changes)


@case
def patched_functions_of_libraries():
    half, modules = Fraction(1, 2), [np]

    def read():
        return math.erf(0) + oct(8).count("1") + sum(each.cbrt(8) for each in modules) + [half][0].as_integer_ratio()[0]

    yield read
    with contextlib.ExitStack() as patches:
        for name, patch in {
            "math.erf": lambda _: 5,
            "builtins.oct": lambda _: "111",
            "numpy.cbrt": lambda _: 9,
            "fractions.Fraction.as_integer_ratio": lambda _: (7, 1),
        }.items():
            patches.enter_context(mock.patch(name, patch))
            yield


@case
def globals_by_name():
    other = module("A = B = 1\ndef read(): return globals()['A'] + eval('B')")
    yield from changing(other.read, setting(other, "A"), setting(other, "B"))


@case
def closure():
    gain = 2.0
    yield lambda: gain
    gain = 3.0
    yield


@case
def nested_attributes():
    box = Box(inner=Box(scale=2.0))
    yield from changing(lambda: box.inner.scale, setting(box.inner, "scale"), setting(box, "inner", Box(scale=5)))


@case
def class_attribute_and_the_instance_that_hides_it():
    class Base:
        scale = 2.0

    class Derived(Base):
        pass

    box = Derived()
    changes = setting(Base, "scale"), setting(Derived, "scale", 4), setting(box, "scale", 5)
    yield from changing(lambda: box.scale, *changes)


@case
def properties_methods_and_super():
    class Base:
        bias = 1

        def total(self):
            return self._gain + self.offset() + self.constant()

        @classmethod
        def offset(cls):
            return cls.bias

        @staticmethod
        def constant():
            return other.scale

    class Derived(Base):
        @property
        def scale(self):
            return self.total()

        def total(self):
            return 2 * super().total()

    box, other = Derived(), Box(scale=1)
    box._gain = 2
    yield from changing(
        lambda: box.scale,
        *(setting(box, "_gain"), setting(Base, "bias"), setting(other, "scale")),
        *(setting(Base, "constant", staticmethod(lambda: 9)), setting(Derived, "scale", property(lambda _: 0.5))),
    )


@case
def cached_property():
    class Settings:
        gain = 2

        @functools.cached_property
        def scale(self):
            return self.gain * 2

    box = Settings()
    yield from changing(
        lambda: box.scale, setting(box, "scale"), lambda: (delattr(box, "scale"), setattr(box, "gain", 7))
    )


@case
def special_methods_and_slots():
    class Table:
        __slots__ = ("a", "b", "c", "d")

        def __getitem__(self, key):
            return self.a

        def __call__(self):
            return self.b

        def __float__(self):
            return float(self.c)

        def __getattr__(self, name):
            return self.d

    table = Table()
    table.a = table.b = table.c = table.d = 1
    yield from changing(lambda: table[0] + table() + float(table) + table.e, *(setting(table, name) for name in "abcd"))


@case
def attributes_by_computed_name():
    box = Box(scale_0=1)
    yield from changing(
        lambda: sum(getattr(box, f"scale_{i}", 0) for i in range(2)), setting(box, "scale_0"), setting(box, "scale_1")
    )


@case
def attribute_that_appears():
    box = Box()
    yield from changing(lambda: getattr(box, "a", 1) + hasattr(box, "b"), setting(box, "a"), setting(box, "b"))


@case
def attributes_in_a_format_and_a_match():
    first, second = Box(a=1), Box(b=1)

    def read():
        match second:
            case Box(b=found):
                return found + float("{0.a}".format(first))  # noqa: UP030, UP032

    yield from changing(read, setting(first, "a"), setting(second, "b"))


@case
def objects_inside_containers():
    boxes = {"layers": [(Box(scale=1),), (Box(scale=1),)]}
    yield from changing(
        lambda: sum(box.scale for (box,) in boxes["layers"]),
        setting(boxes["layers"][1][0], "scale"),
        lambda: boxes["layers"].pop(),
    )


@case
def containers_changed_in_place():
    items, table, members = [1, [2]], {"a": 1}, {1}
    queue, ordered, counts = (
        collections.deque([1]),
        collections.OrderedDict(a=1, b=2),
        collections.defaultdict(int, a=1),
    )

    def read():
        first = next(iter(ordered.values()))
        return (
            items[1][0]
            + len(items)
            + table["a"]
            + table.get("b", 0)
            + ("c" in table)
            + sum(members)
            + queue[0]
            + first
            + counts["a"]
        )

    yield from changing(
        read,
        *(storing(items[1], 0), lambda: items.append(0), *(storing(table, key) for key in "abc")),
        *(lambda: members.add(5), storing(queue, 0), lambda: ordered.move_to_end("a"), storing(counts, "a")),
    )


@case
def table_of_functions():
    other = module("A = 1\ndef a(): return A\ndef b(): return 9\nTABLE = {'a': a, 'b': b}\nNAME = 'a'")
    yield from changing(lambda: other.TABLE[other.NAME](), setting(other, "A"), setting(other, "NAME", "b"))


@case
def records():
    @dataclasses.dataclass
    class Record:
        a: float

    class Pair(NamedTuple):
        items: list

    record, pair = Record(1), Pair([1])
    spaces = [types.SimpleNamespace(a=1), argparse.Namespace(a=1), collections.UserDict(a=1), threading.local()]
    spaces[3].a = 1
    yield from changing(
        lambda: (
            dataclasses.astuple(record)[0] + pair.items[0] + spaces[0].a + spaces[1].a + spaces[2]["a"] + spaces[3].a
        ),
        *(setting(record, "a"), storing(pair.items, 0), storing(spaces[2], "a")),
        *(setting(spaces[at], "a") for at in (0, 1, 3)),
    )


@case
def partial_and_bound_method():
    class Layer:
        def read(self, extra, *, more):
            return self.scale + extra[0] + more

    layer, extra = Layer(), [1]
    layer.scale = 1
    partial = functools.partial(layer.read, extra, more=1)
    yield from changing(partial, setting(layer, "scale"), storing(extra, 0), storing(partial.keywords, "more"))


@case
def decorated_helpers():
    box = Box(a=1, b=1, c=1)

    @contextlib.contextmanager
    def first():
        yield box.a

    @functools.singledispatch
    def second(_):
        return 0

    @second.register(int)
    def _(_):
        return box.b

    def read():
        with first() as value:
            return value + second(1) + read.extra

    read.extra = 1
    yield from changing(read, setting(box, "a"), setting(box, "b"), setting(read, "extra"))


@case
def class_that_is_made_inside():
    other = module("A = 1\nclass Made:\n def __init__(self): self.a = A")
    yield from changing(lambda: other.Made().a, setting(other, "A"))


@case
def environment():
    def read():
        listed = dict(os.environ.items()).get("SMALTI_D", 0) if box.all else 0
        return (
            int(os.environ["SMALTI_A"])
            + int(os.environ.get("SMALTI_B", 0))
            + int(os.getenv("SMALTI_C", 0))
            + int(listed)
        )

    box = Box(all=True)
    with mock.patch.dict(os.environ, SMALTI_A="1"):
        yield from changing(read, storing(os.environ, "SMALTI_D", "2"))


@case
def variables_of_the_environment():
    def read():
        return int(os.environ["SMALTI_A"]) + int(os.environ.get("SMALTI_B", "0")) + int(os.getenv("SMALTI_C", "0"))

    with mock.patch.dict(os.environ, SMALTI_A="1"):
        yield from changing(read, *(storing(os.environ, f"SMALTI_{letter}", "2") for letter in "ABC"))


@case
def context_variable_and_weak_reference():
    variable, box = contextvars.ContextVar("scale", default=1), Box(a=1)
    reference = weakref.ref(box)
    yield from changing(lambda: variable.get() + reference().a, lambda: variable.set(2), setting(box, "a"))


@case
def arrays():
    values, raw, other = np.ones((2, 2)), bytearray(1), Box(array=np.ones(3))
    yield from changing(
        lambda: values.T[1].sum() + raw[0] + other.array.shape[0],
        *(storing(values, (0, 1)), storing(raw, 0, 5), setting(other, "array", np.ones(5))),
    )


@case
def identity():
    first, second = Box(), Box()
    holder = Box(a=first, b=first)
    yield from changing(
        lambda: (holder.a is second) + 2 * {first: 1, second: 2}[holder.b],
        setting(holder, "a", second),
        setting(holder, "b", second),
    )


@case
def enumeration():
    kinds = enum.Enum("Kinds", {"A": 1, "B": 2})
    box = Box(kind=kinds.A)
    yield from changing(lambda: box.kind.value + (box.kind == kinds.B), setting(box, "kind", kinds.B))


@case
def constructor_that_is_inherited():
    other = module("class Base:\n def __init__(self): self.scale = SCALE\nclass Tiles(Base): pass", SCALE=2)
    yield from changing(lambda: other.Tiles().scale, setting(other, "SCALE"))


@case
def constructor_that_is_reached_from_an_instance():
    other = module("class Tiles:\n def __init__(self): self.scale = SCALE\nall = [Tiles()]", SCALE=2)
    yield from changing(lambda: type(other.all[0])().scale, setting(other, "SCALE"))


@case
def special_method_that_is_decorated():
    text = "class Tiles:\n def get(self, _): return SCALE\n __call__ = partial(get, 0)"
    other = module(text, SCALE=2, partial=functools.partialmethod)
    yield from changing(lambda: other.Tiles()(), setting(other, "SCALE"))


@case
def method_that_only_a_standard_base_calls():
    other = module("import json\nclass Encoder(json.JSONEncoder):\n def default(self, _): return SCALE", SCALE=2)
    yield from changing(lambda: float(other.Encoder().encode(...)), setting(other, "SCALE"))


@case
def attribute_that_an_outer_template_names():
    box, template = Box(gain=2), "{0.gain}"
    yield from changing(lambda: float(template.format(box)), setting(box, "gain"))


@case
def attribute_that_an_outer_getter_names():
    box, getter = Box(gain=2), operator.attrgetter("gain")
    yield from changing(lambda: getter(box), setting(box, "gain"))


@case
def attribute_of_a_macro():
    @T.macro
    def helper():
        pass

    helper.gain = 2
    yield from changing(lambda: helper.gain, setting(helper, "gain"))


@case
def views_and_wrappers_of_libraries():
    table, event, log, other = {"a": 1}, threading.Event(), logging.Logger("own"), module("f = lambda _: N", N=1)
    values, wrapped = table.values(), np.vectorize(other.f)
    yield from changing(
        lambda: sum(values) + event.is_set() + log.getEffectiveLevel() + wrapped(0).item(),
        *(storing(table, "a"), event.set, lambda: log.setLevel(10), setting(other, "N")),
    )


@quiet
def attributes_that_are_not_read():
    def helper(settings):
        return settings.scale

    box = Box(scale=2.0, step=0)
    yield from changing(lambda: helper(box) + box.scale, setting(box, "step"))


@quiet
def attributes_that_are_not_read_of_an_object_in_a_list():
    boxes = [Box(scale=2.0, step=0)]
    yield from changing(lambda: sum(box.scale for box in boxes), setting(boxes[0], "step"))


@quiet
def other_keys_and_equal_values():
    table, array = {"a": 1000.5, "b": 1}, np.ones(3)
    yield from changing(
        lambda: table["a"] + array.shape[0],
        storing(table, "b"),
        storing(table, "a", float("1000.5")),
        storing(array, 0),
    )


@quiet
def what_tracing_itself_keeps():
    count, log, memo, box = 0, [], {}, Box(calls=0)

    def read():
        nonlocal count
        count += 1
        box.calls += 1
        log.append(None)
        logging.getLogger("kernels").debug("tracing")
        return memo.setdefault("scale", 2.0)

    yield from changing(read, log.clear, setting(box, "calls"))


def in_each_style(read, traces):
    """Functions that give what a kernel makes of `read()`."""

    @smalti.jit(target="interpret", out_idx=0)
    def lazy():
        traces.append("lazy")

        @T.prim_func
        def program(out: T.Tensor((1,), "float64")):
            with T.Kernel(1):
                out[0] = T.float64(float(read()))

        return program

    @smalti.jit(target="interpret")
    def eager(function):
        traces.append("eager")
        out = T.empty((1,), "float64")
        with T.Kernel(1):
            out[0] = T.float64(float(function()))
        return out

    return lambda: lazy()()[0].item(), lambda: eager(read)[0].item()


@pytest.mark.parametrize("generator", CASES + QUIET, ids=lambda generator: generator.__name__)
def test_a_kernel_follows_what_it_read(generator):
    states, traces, seen = generator(), [], []
    read = next(states)
    runs = in_each_style(read, traces)
    for _ in itertools.chain([None], states):
        results = [run() for run in runs * 2]
        seen.append(read())
        assert results == [seen[-1]] * 4
    assert len(set(seen)) > 1 or generator in QUIET
    assert all(map(operator.ne, seen, seen[1:])) or generator in QUIET
    assert len(traces) == (2 if generator in QUIET else 2 * len(seen))


OWN, NUMPYS = random.Random(), np.random.default_rng()


@pytest.mark.parametrize(
    ("draw", "seed"),
    [
        (lambda: random.random(), random.seed),
        (lambda: OWN.uniform(0, 1), OWN.seed),
        (lambda: np.random.rand(), np.random.seed),
        (lambda: NUMPYS.random(), lambda n: setattr(NUMPYS.bit_generator, "state", np.random.PCG64(n).state)),
    ],
)
def test_each_call_draws_as_python_does(draw, seed):
    def sequence(function):
        return [(seed(start), function(), function()) for start in (1, 2, 1)]

    assert [sequence(run) for run in in_each_style(draw, [])] == [sequence(draw)] * 2


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Named(NamedTuple):
    value: object


class Compared:
    def __init__(self, value):
        self.value = value

    def __eq__(self, other):
        return self.value == other.value

    def __hash__(self):
        return hash(self.value)

    def __repr__(self):
        return repr(self.value)


@smalti.jit(target="interpret", out_idx=0)
def spell(value):
    number = hash(repr(value)) % 1000003

    @T.prim_func
    def program(out: T.Tensor((1,), "int32")):
        with T.Kernel(1):
            out[0] = number

    return program


@pytest.mark.parametrize(
    "wrap",
    [
        *(Frozen, Named, Compared, lambda x: x, lambda x: {x: 0}, lambda x: {x}, lambda x: frozenset([(x,)])),
        *(lambda x: Frozen((Named(x),)), lambda x: slice(x), lambda x: types.SimpleNamespace(a=[x])),
        lambda x: functools.reduce(lambda inner, _: [inner], range(20), x),
    ],
)
def test_equal_arguments_of_other_types_are_told_apart(wrap):
    ones = [1, 1.0, True, np.float32(1), np.int64(1), Fraction(1), Decimal(1), Decimal("1.0"), 1 + 0j]
    for value in [*ones, 0.0, -0.0, np.float32(0), np.float32(-0.0), 0j, -0j, 2**70, 2.0**70] * 2:
        assert spell(wrap(value))()[0] == hash(repr(wrap(value))) % 1000003


def test_new_objects_with_the_same_contents_need_no_trace():
    traces = []

    @smalti.jit(target="interpret")
    def apply(function, box, *rest, **named):
        traces.append(None)
        out = T.empty((1,))
        with T.Kernel(1):
            out[0] = function(box.scale) + named["record"].value + rest[1].value
        return out

    for gain in [2, 2, 3, 2, 3]:
        result = apply(lambda x, gain=gain: x * gain, Box(scale=gain), 0, Frozen(1), record=Frozen(gain))
        assert result[0] == gain * gain + gain + 1
    assert len(traces) == 2


def test_a_default_that_changed_in_place_counts():
    @smalti.jit(target="interpret")
    def first(items=[1.0]):  # noqa: B006
        out = T.empty((1,))
        with T.Kernel(1):
            out[0] = items[0]
        return out

    assert first()[0] == 1
    first.__wrapped__.__defaults__[0][0] = -0.0
    assert math.copysign(1, first()[0]) == -1


@T.macro
def scaled(value):
    return value * SCALE


@smalti.jit(target="interpret")
def by_globals(x):
    x: T.Tensor((LENGTH,), "float32")
    out = T.empty(x.shape)
    with T.Kernel(1):
        for i in T.Parallel(x.shape[0]):
            out[i] = scaled(x[i])
    return out


@smalti.jit(target="interpret", out_idx=0)
def quoted():
    @T.prim_func
    def program(out: "T.Tensor((LENGTH,), 'float32')"):
        with T.Kernel(1):
            out[0] = 1

    return program


def test_macros_and_annotations_are_read_too(monkeypatch):
    assert by_globals(np.ones(4, "float32")).tolist() == [2] * 4 and len(quoted()()) == 4
    before = by_globals.fingerprint(np.ones(4, "float32"))
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SCALE", 3.0)
        assert by_globals(np.ones(4, "float32")).tolist() == [3] * 4
        assert by_globals.fingerprint(np.ones(4, "float32")) != before
        patch.setitem(globals(), "LENGTH", 2)
        assert len(quoted()()) == 2
        with pytest.raises(smalti.ArgumentError, match=r"shape \(2,\)"):
            by_globals(np.ones(4, "float32"))
    assert by_globals.fingerprint(np.ones(4, "float32")) == before


@pytest.mark.parametrize(
    "read",
    [len, lambda x: x.shape[0], lambda x: x.size(0), lambda x: x.numel(), lambda x: x.ndim, lambda x: x.stride(0)],
)
def test_what_is_read_of_a_tensor_before_its_type_is_fixed(read):
    @smalti.jit(target="interpret")
    def measure(x):
        number = read(x) + x.dtype.bits
        x: T.ptr
        out = T.empty((1,), "int32")
        with T.Kernel(1):
            out[0] = number
        return out

    class Like(Box):
        __len__, size, numel, stride = (
            lambda x: len(x.a),
            lambda x, at: x.a.shape[at],
            lambda x: x.a.size,
            lambda x, at: x.a.strides[at] // x.a.itemsize,
        )

    for x in [np.ones(4), np.ones(8), np.ones(8)[::2], np.ones((4, 3)), np.ones(4, "int8"), np.ones(4)]:
        assert measure(x)[0] == read(Like(a=x, shape=x.shape, ndim=x.ndim)) + 8 * x.itemsize


def test_reading_one_size_leaves_the_others_dynamic():
    traces = []

    @smalti.jit(target="interpret")
    def area(x):
        traces.append(None)
        rows, width = T.dynamic("rows"), x.shape[-1]
        x: T.Tensor((rows, width))
        out = T.empty((1,), "int32")
        with T.Kernel(1):
            out[0] = rows * width
        return out

    assert [area(np.ones(shape, "float32"))[0] for shape in [(2, 3), (4, 3), (4, 5), (6, 3)]] == [6, 12, 20, 18]
    assert len(traces) == 2


def test_a_kernel_that_was_compiled_without_a_tensor_does_not_serve_a_call_with_it():
    @smalti.jit(target="interpret")
    def biased(bias):
        has_bias = bias is not None
        if has_bias:
            bias: T.Tensor((1,))
        out = T.empty((1,))
        with T.Kernel(1):
            out[0] = bias[0] if has_bias else 0
        return out

    biased.compile()
    assert biased(np.ones(1, "float32"))[0] == 1


def test_no_argument_is_kept_alive():
    @smalti.jit(target="interpret")
    def fill(function):
        out = T.empty((1,))
        with T.Kernel(1):
            out[0] = function()
        return out

    class Layer:
        def __init__(self, gain):
            self.gain, self.cycle = gain, [self]

        def read(self):
            return self.cycle[0].gain

    layers, kernels = weakref.WeakSet(), weakref.WeakSet()
    for gain in range(30):
        layers.add(layer := Layer(gain))
        assert fill(layer.read)[0] == gain
        kernels.add(fill.compile(layer.read))
        del layer
        gc.collect(1)
    assert len(layers) < 3 and len(kernels) < 12


def test_an_argument_that_tracing_changes_is_known_by_what_it_was():
    @smalti.jit(target="interpret")
    def halved(box, items):
        box.size //= 2
        out = T.empty((1,), "int32")
        with T.Kernel(1):
            out[0] = box.size + items.pop()
        return out

    boxes = [Box(size=64), Box(size=32), Box(size=16)]
    assert [halved(box, [1])[0] for box in boxes] == [33, 17, 9]
    assert [halved(Box(size=2), items)[0] for items in ([1, 2], [1])] == [3, 2]


def test_a_change_by_another_thread_during_the_trace_is_not_missed():
    box, traces = Box(scale=2), []
    changer = threading.Thread(target=setattr, args=(box, "scale", 3))

    def read():
        scale = box.scale
        if changer.ident is None:
            changer.start()
            changer.join()
        return scale

    run = in_each_style(read, traces)[0]
    assert [run(), run(), run()] == [2, 3, 3]


def test_objects_of_other_packages_are_followed_only_so_far():
    spy, traces = mock.MagicMock(return_value=2), []
    run = in_each_style(lambda: spy(), traces)[0]
    assert [run(), run(), len(traces)] == [2, 2, 1]
    spy.return_value = 3
    assert run() == 3
