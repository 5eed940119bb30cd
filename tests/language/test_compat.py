"""Scripts that import tilelang, and TileLang's module paths under smalti."""

import subprocess
import sys

import pytest

import smalti
import smalti.language as T

SCRIPT = """\
import subprocess, sys
import numpy as np
import tilelang
import tilelang.language as T
from tilelang.layout import make_swizzled_layout
from tilelang.profiler import do_bench
from tilelang.carver.template import MatmulTemplate  # never used

@tilelang.jit(out_idx=[-1], pass_configs={tilelang.PassConfigKey.TL_DISABLE_VECTORIZE_256: True}, compile_flags=["-O3"])
def count(n):
    @T.prim_func
    def main(B: T.Buffer((n,), "int32")):
        with T.Kernel(2) as bx:
            T.annotate_layout({B: make_swizzled_layout(B)})
            for i in T.Parallel(tilelang.cdiv(n, 2)):
                B[2 * i + bx * ("--race" not in sys.argv)] = 2 * i + bx
    return main

print(count(int(sys.argv[1]))().tolist(), __name__, sys.argv[2:], flush=True)
subprocess.run([sys.executable, "-c", "import tilelang; print(tilelang.jit.__module__, tilelang.__version__)"])
"""


def command(tmp_path, verb, script, *arguments):
    (tmp_path / "script.py").write_text(script)
    words = [sys.executable, "-m", "smalti", verb, str(tmp_path / "script.py"), *arguments]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def test_a_script_and_its_children_run_unedited(tmp_path):
    done = command(tmp_path, "run", SCRIPT, "5", "--help")
    assert done.stdout.splitlines() == ["[0, 1, 2, 3, 4] __main__ ['--help']", "smalti.kernel.jit 0.1.16"], done.stderr
    assert done.returncode == 0


HALF_A_UNIT = """\
import numpy as np
import smalti
import {}.language as T

@T.prim_func
def product(a: T.Tensor((16, 8)), b: T.Tensor((8, 8)), out: T.Tensor((16, 8))):
    with T.Kernel(1, threads=32):
        total = T.alloc_fragment((16, 8), "float32")
        T.gemm(a, b, total, clear_accum=True)
        T.copy(total, out)

flags = ["-include", "tl_templates/cuda/gemm.h"]
kernel = smalti.compile(product, 2, target="simulate/sm_90a", compile_flags=flags, pass_configs={})
print(kernel(np.full((16, 8), 1 + 2**-11, "float32"), np.eye(8, dtype="float32")).max() * 1024)
kernel.build("cuda/sm_90a")
"""


@pytest.mark.parametrize(
    ("package", "settings", "expected"),
    [("smalti", {}, 1025), ("tilelang", {}, 1024), ("tilelang", {"smalti.round_tf32": True}, 1025)],
)
def test_only_tilelangs_gemm_cuts_float32_to_tf32_and_needs_none_of_its_headers(tmp_path, package, settings, expected):
    done = command(tmp_path, "run", HALF_A_UNIT.format(package, settings))
    assert (done.returncode, done.stdout) == (0, f"{expected}.0\n"), done.stderr


def test_check_finds_its_race_and_shows_only_the_scripts_frames(tmp_path):
    done = command(tmp_path, "check", SCRIPT, "6", "--race")
    assert done.returncode == 1
    assert "script.py:16" in done.stderr
    assert [line.split('"')[1] for line in done.stderr.splitlines() if line.startswith("  File")] == [
        str(tmp_path / "script.py")
    ]


def test_what_is_missing_is_named_with_the_nearest(tmp_path):
    mistakes = {
        "import tilelang.profilr": "Did you mean profiler?",
        "from tilelang.profiler import dobench": "Did you mean do_bench?",
        "from tilelang.language import Tensr": "Did you mean T.Tensor?",
        "import tilelang; tilelang.autotunne": "Did you mean autotune",
        "from tilelang.intrinsics import Emitter; Emitter()": "use T.gemm",
        "import tvm; tvm.lower()": "not built on TVM",
    }
    script = f"for text in {list(mistakes)}:\n try: exec(text)\n except Exception as error: print(repr(str(error)))"
    lines = command(tmp_path, "run", script).stdout.splitlines()
    for line, remedy in zip(lines, mistakes.values(), strict=True):
        assert "smalti" in line and remedy in line


def test_every_path_also_works_with_the_import_changed():
    from smalti.compat.modules import _MODULES

    for path, homes in _MODULES.items():
        names = ", ".join(name for listed in homes.values() for name in listed.split() if name != "*")
        if path not in ("", "jit") and not path.startswith(("jit.", "language.")):
            exec(f"from smalti.{path} import {names}" if names else f"import smalti.{path}")
    assert callable(smalti.jit) and smalti.next_power_of_2(5) == 8


def test_the_analyzer_counts_work_and_traffic():
    from smalti.tools import Analyzer

    @T.prim_func
    def program(A: T.Tensor((64, 64), "float16")):
        with T.Kernel(3):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for step in T.serial(5):
                T.copy(A, tile)
                T.gemm(tile, tile, total, clear_accum=step == 0)

    result = Analyzer.analysis(program)
    assert (result.total_flops, result.total_global_bytes) == (15 * 2 * 64**3, 15 * 2 * 64**2)


def test_a_misspelt_switch_is_refused():
    with pytest.raises(smalti.CompileError, match=r"tl\.enable_fast_math"):
        smalti.jit(pass_configs={"tl.enable_fastmath": True})
