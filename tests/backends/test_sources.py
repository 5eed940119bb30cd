"""smalti.lower, register_postproc, back ends from other packages, and what a target refuses."""

import ctypes
import importlib.metadata
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from backends.host import OnHost
from conformance.data import assert_equal, integers
from matmul import matmul
from rowwise import add

import smalti
import smalti.language as T
from smalti import CompileError, backends
from smalti.toolchain import ToolchainError

GPUS = ("cuda", "cutedsl", "hip", "musa", "maca")


@pytest.mark.parametrize("backend", ["cuda", "cutedsl"])
def test_lower_tells_how_to_launch(backend):
    source = smalti.lower(matmul.__wrapped__(256, 512, 256), target=f"{backend}/sm_90a")
    ((name, function),) = source.functions.items()
    assert name == function.name == "product_kernel" and name in source.kernel_source
    assert {(each.name, each.type, each.grid_constant) for each in function.arguments} == {
        (tensor, "tensor_map", True) for tensor in ("left", "right", "out")
    }
    assert np.prod(function.grid) == 4 and function.block == (384, 1, 1) and function.cluster == (1, 1, 1)
    assert 3 * (128 + 256) * 64 * 2 <= function.dynamic_shared_bytes <= 227 << 10


def test_lower_lists_pointers_and_sizes_in_order():
    for function in smalti.lower(add.__wrapped__(T.dynamic("size"), dtype="float16"), target="hip").functions.values():
        assert [each.type for each in function.arguments[:3]] == ["float16*"] * 3
        assert [(each.name, each.grid_constant) for each in function.arguments[3:]] == [("size", False)]


@pytest.fixture
def postproc():
    yield lambda function: smalti.register_postproc("cuda", function)
    smalti.register_postproc("cuda", None)


def test_what_a_postproc_returns_is_compiled_and_cached_apart(postproc):
    def binary():
        return smalti.compile(add.__wrapped__(64, dtype="int32"), target="cuda/sm_80").binary

    plain, seen = binary(), []
    for mark in "first_mark", "second_mark":
        postproc(lambda source, target, mark=mark: seen.append(str(target)) or f"{source}__device__ int {mark};")
        assert mark.encode() in binary()
    assert seen == ["cuda/sm_80"] * 2
    assert smalti.lower(add.__wrapped__(64), target="cuda").kernel_source.endswith("second_mark;")
    assert "mark" not in smalti.lower(add.__wrapped__(64), target="hip").kernel_source
    postproc(None)
    assert binary() == plain


def test_a_wrong_postproc_is_refused(postproc):
    postproc(lambda source, target: None)
    with pytest.raises(CompileError, match="returned None"):
        smalti.lower(add.__wrapped__(64), target="cuda")
    for backend in "interpret", "cuda/sm_80", "vulkan":
        with pytest.raises(CompileError, match=backend):
            smalti.register_postproc(backend, str)
    with pytest.raises(TypeError, match="not a str"):
        postproc("source")


PACKAGE = """
from smalti import backends
from smalti.compiler.emit import musa

class Compiler:
    def identity(self, request):
        return "1"

    def compile(self, request):
        return backends.Compiled(f"{request.arch} {request.functions[0]}".encode())

backend = backends.gpu_backend(musa.print_program, Compiler, "musa", "mp_31")
"""


def test_another_package_adds_a_back_end(tmp_path, monkeypatch):
    (tmp_path / "acme_chips.py").write_text(PACKAGE)
    (info := tmp_path / "acme_chips-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-chips\nVersion: 1\n")
    entries = "acme = acme_chips:backend", "broken = acme_chips:Compiler", "absent = acme_gone:backend"
    (info / "entry_points.txt").write_text("\n".join(["[smalti.backends]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "acme_chips", raising=False)
    assert {"acme", *GPUS} < set(backends.backend_names())
    assert smalti.compile(add.__wrapped__(64), target="acme").binary == b"mp_31 plus_kernel"
    for name, problem in ("broken", "not a smalti.backends.Backend"), ("absent", "acme_gone"), ("acne", "among.*acme"):
        with pytest.raises(CompileError, match=problem):
            smalti.lower(add.__wrapped__(64), target=name)


@pytest.mark.parametrize(
    ("target", "known"), [("hip/sm_80", "gfx942"), ("cuda/gfx942", "sm_90a"), ("musa/mp_9", "mp_31")]
)
def test_an_architecture_must_be_the_back_ends(target, known):
    with pytest.raises(CompileError, match=f"Use one of .*{known}"):
        smalti.lower(add.__wrapped__(64), target=target)


def needing(feature):
    @T.prim_func
    def needy(out: T.Tensor((128,), "int32")):
        with T.Kernel(2, threads=128, cluster_dims=2 if feature == "clusters" else None):  # clusters
            thread = T.get_thread_binding()
            if feature == "named":
                T.named_barrier_arrive(1, 128)  # named
            if feature == "grid":
                T.sync_grid()  # grid
            if feature == "mbarriers":
                barrier = T.alloc_barrier(128)  # mbarriers
                T.mbarrier_arrive(barrier[0])
            if feature == "wide":
                T.atomic_add(out[thread], T.shfl_xor(thread, 32, width=64))  # wide
            if feature == "extern":
                T.atomic_add(out[thread], T.call_extern("int32", "abs", thread))  # extern
            T.atomic_add(out[thread], 1)

    return needy


@pytest.mark.parametrize(
    ("target", "feature"),
    [
        *((target, each) for target in ("hip", "musa", "maca") for each in ("clusters", "named", "grid", "mbarriers")),
        *((target, "wide") for target in ("cuda", "cutedsl", "musa")),
        ("cutedsl", "extern"),
        ("cutedsl/sm_80", "clusters"),
    ],
)
def test_a_missing_feature_is_reported_at_its_line(target, feature):
    with pytest.raises(CompileError, match="has no") as caught:
        smalti.lower(needing(feature), target=target)
    assert caught.value.span.text.endswith(f"# {feature}")


def test_a_missing_cute_dsl_is_named(monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(ToolchainError, match=r"smalti\[cute\]"):
        smalti.compile(add.__wrapped__(64), target="cutedsl")


MESSAGE = 'a "quote", 100%s %d, a \\ and ??/ */ é {0}'


@T.prim_func
def awkward(float: T.Tensor((32,), "int32"), cute: T.Tensor((32,), "int32"), größe: T.int32):
    with T.Kernel(1, threads=32) as threadIdx:
        sm_shared, Int32 = T.alloc_shared((32,), "int32"), T.get_thread_binding()  # ends in a backslash \
        sm_shared[Int32] = float[Int32] + größe
        cute[Int32] = sm_shared[31 - Int32] + threadIdx
        if Int32 == 0:
            T.print(größe, msg=MESSAGE)


@pytest.mark.parametrize("name", ["cuda/sm_80", "hip/gfx942"])
def test_the_users_names_and_texts_stay_text(name, capfd):
    values, out = integers((32,)), np.zeros(32, np.int32)
    OnHost(name, "").run(awkward, values, out, 7)
    assert_equal(out, values[::-1] + 7)
    ctypes.CDLL(None).fflush(None)
    assert MESSAGE in capfd.readouterr().out


@pytest.mark.parametrize("backend", ["cuda", "cutedsl"])
def test_the_users_texts_reach_the_binary(backend):
    assert MESSAGE.replace("%", "%%").encode() in smalti.compile(awkward, target=f"{backend}/sm_80").binary


def test_the_shim_shows_a_missing_barrier():
    values, out = integers((32,)), np.zeros(32, np.int32)
    OnHost("cuda/sm_80", "").run(awkward, values, out, 7, pass_configs={"smalti.barriers": False})
    assert (out != values[::-1] + 7).any()


@pytest.mark.parametrize("own", ["", "typedef unsigned long long uint64_t;", "using uint = unsigned; struct half {};"])
def test_a_prelude_has_the_usual_type_names_unless_it_defines_them(own):
    prelude = f"{own}\nTL_DEVICE uint peek(half *at, uint64_t n, uint8_t m) {{ return *(ushort *)(at + n + m); }}"

    @T.prim_func
    def call(values: T.Tensor((32,), "float16"), out: T.Tensor((1,), "uint32")):
        with T.Kernel(1, threads=1, prelude=prelude):
            out[0] = T.call_extern("uint32", "peek", T.address_of(values[0]), 1, 2)

    assert b"call_kernel" in smalti.compile(call, target="cuda/sm_80").binary


def spread_over(width, lanes):
    @T.prim_func
    def exchange(values: T.Tensor((128,), "int32"), out: T.Tensor((7, 128), "int32")):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            mine = values[thread]
            out[0, thread] = T.shfl_sync(mine, 37, width=width)
            out[1, thread] = T.shfl_sync(mine, thread * 5, width=width)
            out[2, thread] = T.shfl_xor(mine, lanes, width=width)
            out[3, thread] = T.shfl_up(mine, lanes, width=width)
            out[4, thread] = T.shfl_down(mine, lanes, width=width)
            out[5, thread] = T.ballot_sync(mine > 0)
            out[6, thread] = T.all_sync(thread != 40)

    return exchange


@pytest.mark.parametrize(
    ("name", "width", "lanes"),
    [("hip/gfx942", 64, 35), ("hip/gfx942", 8, 3), ("maca", 64, 35), ("maca", 32, 19), ("musa/mp_21", 16, 3)],
)
def test_shuffles_keep_to_their_width_and_votes_to_32_lanes(name, width, lanes):
    values, own = integers((128,), low=-999, high=999), np.arange(128)
    first, within = own // width * width, own % width
    sources = [first + 37 % width, first + own * 5 % width, own ^ lanes]
    sources += [np.where(within >= lanes, own - lanes, own), np.where(within + lanes < width, own + lanes, own)]
    ballots = np.packbits(values > 0, bitorder="little").view(np.int32).repeat(32)
    assert_equal(OnHost(name, "").run(spread_over(width, lanes), values), [*values[sources], ballots, own // 32 != 1])


def test_the_manuals_code_runs():
    page = Path(__file__).parents[2] / "docs" / "targets.md"
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names := {})
    assert names["backend"].default_arch == "gfx942" and names["source"].functions
