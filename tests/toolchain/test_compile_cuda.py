import pytest
from toolchain.support import SPILLING, callee, gpu_arch, real_provider, run_apply

from smalti.libraries import LibraryNotFound
from smalti.toolchain import (
    CudaSource,
    Options,
    ToolchainError,
    compile_cuda,
    compile_to_ptx,
    frontends,
    header_digest,
    identity,
)
from smalti.toolchain.flags import translate

EMPTY = 'extern "C" __global__ void k() {}\n'
CALLER = """extern "C" __device__ int scale(int);
extern "C" __global__ void apply(int* x) { x[threadIdx.x] = scale(x[threadIdx.x]); }"""
CALLEE = 'extern "C" __device__ int scale(int x) { return 3 * x; }'
ROLES = """extern "C" __global__ void __launch_bounds__(384, 1) roles(float* x) {
  if (threadIdx.x < 128) asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
  else { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); x[threadIdx.x] = 1; }
}"""


def needs_nvcc():
    if not frontends.find_nvcc([]):
        pytest.skip("needs nvcc")


@pytest.mark.parametrize("provider", [None, "ptxas"])
def test_setmaxnreg_is_honoured(provider):
    result = compile_cuda(ROLES, "sm_90a", provider=provider and real_provider(provider))
    assert result.notes == () and result.functions["roles"].registers == 168


def test_linking_reports_that_setmaxnreg_is_ignored():
    (note,) = compile_cuda(ROLES, "sm_90a", link=[callee()]).functions["roles"].notes
    assert "'setmaxnreg' ignored" in note


def test_spills():
    usage = compile_cuda(SPILLING, "sm_80").functions["crowded"]
    assert usage.registers == 32 and usage.stack_bytes >= usage.spill_bytes >= 4 * (64 - 32)
    with pytest.raises(ToolchainError, match="crowded"):
        compile_cuda(SPILLING, "sm_80", Options(fail_on_spills=True))


def test_an_error_shows_the_line():
    with pytest.raises(ToolchainError, match=r'kernel.cu\(2\): error: identifier "oops"'):
        compile_cuda(EMPTY + "__device__ int f() { return oops; }", "sm_80")


def test_nvcc_flags_are_accepted_and_take_effect():
    flags = [
        *("-O3", "-DENABLE_BF16", "-D", "SIZE=4", "-DPAIR=1 + 2", "-DGONE", "-UGONE", "--use_fast_math", "-std=c++20"),
        *("--expt-relaxed-constexpr --expt-extended-lambda", "-Wno-deprecated-declarations", "-Xcompiler", "-fPIC"),
        *(
            "-gencode",
            "arch=compute_70,code=sm_70",
            "--ptxas-options=-v,--register-usage-level=10",
            "-lineinfo",
            "-lcuda",
        ),
    ]
    source = """
        #if !defined(ENABLE_BF16) || defined(GONE)
        #error
        #endif
        static_assert(SIZE == 4 && PAIR == 3 && __cplusplus > 202000);
        extern "C" __global__ void k(float* x) { *x = sinf(*x); }"""
    assert "sin.approx" in compile_to_ptx(source, "sm_80", flags=flags).text
    assert b"debug_line" in compile_cuda(source, "sm_80", flags=flags).cubin


@pytest.mark.parametrize("provider", [None, "auto"])
def test_maxrregcount_reaches_ptxas(provider):
    source = SPILLING.replace("__launch_bounds__(1024, 2)", "")
    assert (
        compile_cuda(source, "sm_80", flags="-maxrregcount 40", provider=provider).functions["crowded"].registers == 40
    )


@pytest.mark.parametrize(
    ("flags", "compiler", "ptxas"),
    [
        (None, [], []),
        ("-O2 -DA=1 -U B", ["-DA=1", "-UB"], []),
        (["--define-macro=A=1", "-D=B", '-DC="x y"'], ["-DA=1", "-DB", '-DC="x y"'], []),
        (["-I/my headers", "-isystem /other"], ["-I/my headers", "-I/other"], []),
        (["-Xptxas", "-O1,-v", "-Xptxas=-dlcm cg", "--fmad", "false"], ["--fmad=false"], ["-O1", "-dlcm=cg"]),
        (["-Werror", "all-warnings", "-t4", "--restrict"], ["--restrict"], []),
    ],
)
def test_flag_spellings(flags, compiler, ptxas):
    translated = translate(flags, Options())
    assert (list(translated.compiler), list(translated.options.extra_flags)) == (compiler, ptxas)


@pytest.mark.parametrize(("flags", "message"), [("--nonsense", "--nonsense"), ("-D", "needs a value"), ([3], "text")])
def test_bad_flags_are_named(flags, message):
    with pytest.raises(ToolchainError, match=message):
        compile_cuda(EMPTY, "sm_80", flags=flags)


def test_cuda_headers_are_found():
    needs_nvcc()  # whose installation brings them
    source = '#include <cuda_bf16.h>\nextern "C" __global__ void k(__nv_bfloat16* x) { *x = __float2bfloat16(1.f); }'
    assert frontends.find_frontend().compile(source, "sm_80", translate((), Options()), "cubin")[0]


def test_host_headers_go_to_nvcc():
    needs_nvcc()
    source = "#include <stdint.h>\nconstexpr int8_t list[] = {LIST}; static_assert(sizeof list == 2);\n" + EMPTY
    assert "k" in compile_cuda(source, "sm_80", flags=["-DLIST=1,2"]).functions


def test_nvcc_stands_in_for_a_missing_nvrtc(monkeypatch, request):
    def missing():
        raise LibraryNotFound("absent")

    needs_nvcc()
    monkeypatch.setattr(frontends, "Nvrtc", missing)
    frontends.find_frontend.cache_clear()
    request.addfinalizer(frontends.find_frontend.cache_clear)
    assert frontends.find_frontend().identity.startswith("nvcc")
    assert ".entry roles" in compile_to_ptx(ROLES, "sm_90a").text


@pytest.fixture
def device_functions(tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 3")
    (tmp_path / "scale.cu").write_text('\ufeff#include "factor.h"\r\n' + CALLEE.replace("3", "FACTOR"))
    (tmp_path / "scale.ptx").write_text(callee().text)
    return [CudaSource(CALLEE), callee(), tmp_path / "scale.cu", str(tmp_path / "scale.ptx")]


def test_links_against_source_ptx_and_files(device_functions, tmp_path):
    (tmp_path / "scale.cubin").write_bytes(real_provider("auto").compile_to_relocatable("sm_80", callee()).cubin)
    for functions in (*device_functions, tmp_path / "scale.cubin"):
        assert b".text.scale" in compile_cuda(CALLER, "sm_80", link=[functions]).cubin
    for wrong, message in [(CALLEE, "CudaSource"), (tmp_path / "absent.ptx", "cannot read"), ((), "scale")]:
        with pytest.raises(ToolchainError, match=message):
            compile_cuda(CALLER, "sm_80", link=wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["auto", "ptxas", "nvjitlink", "driver"])
def test_linked_kernels_run(device_functions, provider):
    for functions in device_functions:
        linked = compile_cuda(CALLER, gpu_arch(), link=[functions], provider=real_provider(provider))
        assert run_apply(linked.cubin, [1, -2]) == [3, -6]


def test_identity_follows_all_that_changes_the_binary(device_functions, tmp_path):
    def identities():
        links = [identity(link=[functions]) for functions in device_functions[:3]]
        return [identity(), identity(flags="-DA=1"), identity(flags="-DA=2"), identity(Options(line_info=True)), *links]

    before = identities()
    assert before == identities() and len(set(before)) == len(before)
    assert identity(Options(timeout=5), "-O3") == before[0]
    (tmp_path / "factor.h").write_text("#define FACTOR 4")
    assert [old == new for old, new in zip(before, identities(), strict=True)] == [True] * 6 + [False]


def test_header_digest_follows_nested_and_forced_headers(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "outer.h").write_text('#include "inner/a.h"')
    (tmp_path / "inner" / "a.h").write_text('#include "b.h"\n#include <outer.h>')
    cases = [("# include <outer.h>", [f"-I{tmp_path}"]), ("", ["-include", str(tmp_path / "outer.h")])]
    for source, flags in cases:
        digests = []
        for text in "121":
            (tmp_path / "inner" / "b.h").write_text(text)
            digests.append(header_digest(source, flags))
        assert digests[0] == digests[2] != digests[1]
    assert header_digest("#include NAME") != header_digest("#include NAME")


def test_tilelangs_headers_are_found_where_it_keeps_them(tmp_path, monkeypatch):
    header = tmp_path / "tilelang/src/tl_templates/cuda/common.h"
    header.parent.mkdir(parents=True)
    header.write_text("template <class T> concept Any = true;\n__device__ int seven(Any auto x) { return 7 * x; }\n")
    (tmp_path / "own.h").write_text("#include <tl_templates/cuda/common.h>\n")
    source, flags = 'extern "C" __global__ void k(int* x) { *x = seven(77); }', ["-include", str(tmp_path / "own.h")]
    for variable in "TL_TEMPLATE_PATH", "TL_CUTLASS_PATH":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("sys.path", [])
    with pytest.raises(ToolchainError, match="Install TileLang for its headers"):
        compile_to_ptx(source, "sm_90a", flags=flags)
    without = header_digest(source, flags)
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    assert ", 539;" in compile_to_ptx(source, "sm_90a", flags=flags).text and header_digest(source, flags) != without
