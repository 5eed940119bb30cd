"""kernel.explain() and `smalti explain`, against textbook answers, the assembler's log and the driver."""

import re
import runpy
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import smalti
import smalti.language as T
from smalti.cli import app
from smalti.compiler import pipeline
from smalti.compiler.layout import SharedLayout
from smalti.compiler.targets import get_target
from smalti.compiler.targets.tensor_cores import Tiling
from smalti.examples import matmul as matmul_module
from smalti.examples.attention import attention
from smalti.examples.matmul import matmul
from smalti.examples.rowwise import add, rms_norm
from smalti.explain import pictures
from smalti.explain.occupancy import occupancy
from smalti.kernel.explaining import explain
from smalti.toolchain import ToolchainError, cuda

MATMUL = f"{matmul_module.__file__}:matmul"


def remarks(report, source, *kinds):
    """All that is said beside the one line that has this text."""
    (line,) = [line for line in report.lines if source in line.text]
    return "\n".join(text for kind, text in line.remarks if not kinds or kind in kinds)


def small_matmul(**switches):
    settings = {f"smalti.{name}": on for name, on in switches.items()}
    return matmul.with_options(pass_configs=settings)(256, 256, 512, tile_m=64, tile_n=64, threads=128)


def reading(stride, dtype="float32", run=1, lanes=32):
    """Lane l reads `run` elements from shared memory, at l * stride."""

    @T.prim_func
    def gather(values: T.Tensor((2048,), dtype), out: T.Tensor((32, run), dtype)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2048,), dtype)
            T.copy(values, tile)
            lane = T.get_thread_binding()
            if lane < lanes:
                for at in T.vectorized(run):
                    out[lane, at] = tile[lane * stride + at]

    return smalti.compile(gather, -1)


@pytest.fixture
def no_compiler(monkeypatch):
    def refuse(*arguments, **keywords):
        raise ToolchainError("there is no CUDA compiler")

    monkeypatch.setenv("SMALTI_CACHE_SIZE", "0")
    monkeypatch.setattr(cuda, "compile_cuda", refuse)


@pytest.mark.parametrize(
    ("target", "load", "product"),
    [("cuda/sm_90a", "TMA .*load", "wgmma.mma_async.m64n64k16"), ("simulate/sm_80", "cp.async of 16", "mma.m16n8k16")],
)
def test_lines_have_their_instructions_and_the_summary_the_assemblers_figures(target, load, product):
    kernel = small_matmul(last_wave=False)
    explanation = kernel.explain(target)
    (report,) = explanation.kernels
    assert re.search(load, remarks(report, "T.copy(left[", "instruction"))
    assert product in remarks(report, "T.gemm(", "instruction")
    assert "64 x 64 over 128 threads, 32 elements each" in remarks(report, "total = ", "layout")
    assert re.search(r"[3-9] stages of 64 x 64 .* 128-byte swizzle", remarks(report, "left_tile = ", "layout"))
    build = kernel.build(explanation.target)
    assert f"Used {report.usage.registers} registers" in build.log
    assert report.shared_bytes == build.plan.launches[0].shared_bytes
    assert re.search(rf"registers +{report.usage.registers} a thread.*\n +spills +none", str(explanation))


def test_rewrites_and_fallbacks_have_their_reasons(no_compiler):
    report = small_matmul(producer=False).explain("cuda/sm_90a").kernels[0]
    assert "producer: it is switched off" in remarks(report, "T.copy(left[", "declined")
    assert "prefetch: left_tile is loaded" in remarks(report, "T.copy(left[", "applied")
    report = matmul(64, 64, 64, 32, 32, 16, 2, 64, "float64").explain("cuda/sm_80").kernels[0]
    assert "multiply-add loops" in remarks(report, "T.gemm(", "cliff", "fallback")


@pytest.mark.filterwarnings("error")
def test_spills_are_reported_and_not_raised():
    @T.prim_func
    def crowded(values: T.Tensor((1024, 96), "float32"), out: T.Tensor((1024, 96), "float32")):
        with T.Kernel(1, threads=1024):
            held = T.alloc_fragment((1024, 96), "float32")
            T.copy(values, held)
            T.sync_threads()
            T.copy(held, out)
            T.copy(held, values)

    (report,) = smalti.compile(crowded).explain("cuda/sm_80").kernels
    assert report.usage.spill_bytes >= 4 * (96 - 64) and "bytes stored" in dict(report.summary)["spills"]


def test_without_a_compiler_the_rest_is_still_told(no_compiler):
    explanation = add(4096).explain()
    assert explanation.kernels[0].usage is None and "registers" not in explanation.kernels[0].occupancy.limits
    for said in (str(explanation), explanation.html()):
        assert "there is no CUDA compiler" in said and "ld.global of 16 bytes (left)" in said


def test_other_vendors_chips_have_their_own_products_and_no_bank_model():
    (report,) = small_matmul(last_wave=False).explain("simulate/gfx942").kernels
    assert "MFMA of bfloat16" in remarks(report, "T.gemm(") and "mma." not in remarks(report, "T.gemm(")
    assert "bank conflicts" not in dict(report.summary)


def test_each_launch_has_its_own_report(no_compiler):
    aligned, fix_up, unaligned = matmul(256, 256, T.dynamic("k"), 64, 64, 64, 2, 128).explain("cuda/sm_90a").kernels
    assert fix_up.name.endswith("fix_up")
    assert "k % 8" in dict(aligned.summary)["runs when"]
    assert "TMA" in remarks(aligned, "T.copy(left[", "instruction")
    assert "TMA" not in remarks(unaligned, "T.copy(left[", "instruction")
    assert not remarks(aligned, "T.copy(left[", "fallback") and "producer" in remarks(
        unaligned, "T.copy(left[", "declined"
    )


BANK_CASES = [
    ((1,), 1),
    ((0,), 1),
    ((2,), 2),
    ((12,), 4),
    ((32,), 32),
    ((33,), 1),
    ((32, "float32", 1, 5), 5),
    ((1, "float16"), 1),
    ((32, "float16"), 16),
    ((1, "float64"), 1),
    ((2, "float64"), 2),
    ((4, "float32", 4), 1),
    ((32, "float32", 4), 8),
    ((36, "float32", 4), 1),
]


@pytest.mark.parametrize(("pattern", "ways"), BANK_CASES)
def test_bank_conflicts_of_strided_reads(no_compiler, pattern, ways):
    (report,) = reading(*pattern).explain("cuda/sm_80").kernels
    assert {(access.writes, access.ways) for access in report.accesses} == {(True, 1), (False, ways)}
    assert (f"{ways}-way" in remarks(report, "out[lane, at]", "conflict")) == (ways > 1)


def test_bank_conflicts_follow_loops_and_variables_and_admit_what_data_decides(no_compiler):
    @T.prim_func
    def wander(places: T.Tensor((32,), "int32"), out: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((1024,), "int32")
            T.clear(tile)
            lane = T.get_thread_binding()
            at = T.alloc_var("int32")
            at = lane * 8
            out[0, lane] = tile[at]
            out[1, lane] = tile[places[0] + 2 * lane]
            out[2, lane] = tile[places[lane]]
            for step in T.serial(1, 5):
                out[3, lane] += tile[lane * step]

    (report,) = smalti.compile(wander).explain("cuda/sm_80").kernels
    assert [access.ways for access in report.accesses if not access.writes] == [8, 2, None, 4]
    assert "depend on the data" in dict(report.summary)["bank conflicts"]


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared", "blocks", "limit"),
    [
        ("sm_80", 256, 32, 0, 8, "threads and registers"),
        ("sm_80", 256, 33, 0, 6, "registers"),
        ("sm_80", 32, 16, 0, 32, "block slots"),
        ("sm_86", 32, 16, 0, 16, "block slots"),
        ("sm_80", 96, 168, 0, 4, "registers"),
        ("sm_90a", 128, 32, 113 << 10, 2, "shared memory"),
        ("sm_90a", 128, 32, (113 << 10) + 1, 1, "shared memory"),
    ],
)
def test_occupancy(arch, threads, registers, shared, blocks, limit):
    fits = occupancy(get_target(arch), threads, registers, shared)
    assert fits.blocks == blocks and str(fits).endswith(f"limited by {limit}")


@pytest.mark.gpu
def test_registers_and_occupancy_are_the_drivers():
    from cuda.bindings import driver

    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    facts = driver.CUfunction_attribute
    for kernel in (small_matmul(), attention(1, 2, 512, 64, True), rms_norm(8, 8192), add(4096), reading(1)):
        build = kernel.build()
        _, module = driver.cuModuleLoadData(build.binary)
        for launch, report in zip(build.plan.launches, kernel.explain().kernels, strict=True):
            _, function = driver.cuModuleGetFunction(module, launch.function.encode())
            driver.cuFuncSetAttribute(
                function, facts.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes
            )
            _, blocks = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                function, launch.block[0], launch.shared_bytes
            )
            _, registers = driver.cuFuncGetAttribute(facts.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
            assert (report.usage.registers, report.occupancy.blocks) == (registers, blocks)


def test_pictures_show_the_layouts_of_the_ptx_manual():
    def labels(picture):
        return np.array([text.text for text in ElementTree.fromstring(picture).iter("text")])

    accumulator = labels(pictures.threads_picture(Tiling((16, 8), 1, 1).total())).reshape(16, 8)
    for (row, column), label in np.ndenumerate(accumulator):
        assert label == f"{row % 8 * 4 + column // 2}:{row // 8 * 2 + column % 2}"
    assert labels(pictures.warps_picture(Tiling((64, 64), 4, 1).total(), 32)).tolist() == [
        f"warp {n}" for n in range(4)
    ]
    for layout in (SharedLayout((8, 64), 2, 128), SharedLayout((8, 64), 2, 128).with_slots(3)):
        for (row, piece), label in np.ndenumerate(labels(pictures.banks_picture(layout)).reshape(8, 8)):
            assert label.startswith(f"{4 * (piece ^ row)}-")


def test_the_timeline_shows_softmax_running_under_a_gemm(no_compiler):
    def hidden(rotation):
        kernel = attention.with_options(pass_configs={"smalti.rotation": rotation})(1, 1, 1024, 128, False)
        workers, producer = kernel.explain("cuda/sm_90a").kernels[0].timelines
        assert "load key_tile by TMA" in [event.text for event in producer.events]
        events = workers.events
        under = [events[at : event.until] for at, event in enumerate(events) if event.kind == "gemm" and event.depth]
        return max(sum(len(event.lines) for event in run if event.kind == "work") for run in under)

    assert hidden(True) > 5 > hidden(False)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_has_every_picture_and_pass(tmp_path):
    words = ["explain", MATMUL, "256", "256", "k=256", "tile_n=64", "-t", "sm_90a", "--html", str(tmp_path / "a.html")]
    assert CliRunner().invoke(app, words).exit_code == 0
    page = Page((tmp_path / "a.html").read_text("ascii"))
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    labels = " ".join(value for name, value in page.attributes if name == "aria-label")
    assert all(subject in labels for subject in ("steps of", "map of shared memory", "banks", "thread and register"))
    assert all(step.__name__ in page.text for step in pipeline.PASSES) and "Wgmma(" in page.text


def test_the_users_text_stays_text(tmp_path, no_compiler):
    hostile = """</pre></svg><script>alert("&lt;")</script><img src=x onerror='y'>"""
    source = f"""
import smalti.language as T
from smalti.compiler import pipeline

@T.prim_func
def größe(werte: T.Tensor((64,), "int32")):
    with T.Kernel(1, threads=32):  # \x1b[2J {hostile}
        kächel = T.alloc_shared((64,), "int32")
        T.copy(werte, kächel)
        T.device_assert(kächel[3] > 0, {hostile!r})
"""
    path = tmp_path / "<b onclick='x'>&.py"
    path.write_bytes(source.replace("\n", "\r\n").replace("    ", "\t").encode("utf-8-sig"))
    explanation = explain(smalti.compile(runpy.run_path(str(path))["größe"]))
    page = Page(explanation.html())
    assert not {"script", "img"} & set(page.tags) and not any(name.startswith("on") for name, _ in page.attributes)
    for said in (page.text, str(explanation)):
        assert all(part in said for part in (hostile, path.name, "kächel", r"\x1b[2J")) and "\x1b" not in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["64", "64"], "'k'"),
        (["64", "64", "64", "-t", "cpu"], "no schedule or layouts"),
        (["64", "64", "64", "-t", "sm_11"], "sm_11"),
        (["4096", "4096", "4096", "tile_k=512", "-t", "sm_80"], "shared memory"),
        (["64", "64", "64", "64", "64", "--html", "absent/page.html"], "cannot write absent/page.html"),
        (["64", "64", "64", "64", "64", "--html", "absent/kernel.py"], "is Python source"),
    ],
)
def test_the_command_names_mistakes(no_compiler, words, message):
    result = CliRunner().invoke(app, ["explain", MATMUL, *words])
    assert result.exit_code == 1 and message in result.output
