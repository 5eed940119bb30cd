"""The files that a kernel is made from: its Python source is fixed at its definition, and its headers are followed."""

import runpy

import pytest

import smalti
import smalti.language as T

MODULE = """
import smalti, smalti.language as T

@T.macro
def doubled(x):
    return x * 2

def plain(n):
    @T.prim_func
    def program(out: T.Tensor((n,))):
        with T.Kernel(1):
            out[0] = doubled(3) * 2
    return program

lazy = smalti.jit(plain, out_idx=0, target="interpret")

@smalti.jit(target="interpret")
def eager(n):
    out = T.empty((n,))
    with T.Kernel(1):
        out[0] = doubled(3) * 2
    return out

def other(n):
    @T.prim_func
    def program(out: T.Tensor((n,))):
        with T.Kernel(1):
            out[0] = doubled(3) * 2
    return smalti.compile(program, 0, target="interpret")
"""


def results(names):
    return [names["lazy"](1)()[0], names["eager"](1)[0], names["other"](1)()[0]]


@pytest.mark.parametrize("edited", [MODULE.replace("* 2", "* 5"), "\n\n" + MODULE, "def (", ""])
def test_an_edit_of_the_file_changes_no_function_that_is_defined(tmp_path, edited):
    (path := tmp_path / "kernels.py").write_text(MODULE)
    names = runpy.run_path(str(path))
    path.write_text(edited)
    if "* 5" in edited:
        assert results(runpy.run_path(str(path))) == [75] * 3
    assert results(names) == [12] * 3


def test_a_text_that_was_never_seen_is_not_mistaken_for_the_source(tmp_path):
    text = "import smalti, smalti.language as T\ndoubled = abs\n" + MODULE[MODULE.index("def other") :]
    (path := tmp_path / "kernels.py").write_text(text)
    names = runpy.run_path(str(path))
    path.write_text(text.replace("* 2", "* 5"))
    with pytest.raises(smalti.CompileError, match="import it again"):
        names["other"](1)


def test_a_macro_inside_a_program_of_a_new_file(tmp_path):
    inner = "@T.macro\n        def doubled(x):\n            return T.float32(x) * 3\n        with T.Kernel(1):"
    (path := tmp_path / "kernels.py").write_text(MODULE.replace("    with T.Kernel(1):", f"    {inner}", 1))
    assert results(runpy.run_path(str(path))) == [18, 12, 12]


def getter(prelude, **keywords):
    @smalti.jit(target="cpu", **keywords)
    def get():
        out = T.empty((1,), "int32")
        with T.Kernel(1, threads=1, prelude=prelude):
            out[0] = T.call_extern("int32", "get")
        return out

    return lambda: get()[0]


def test_a_header_that_is_included_by_another_is_followed(tmp_path):
    (tmp_path / "outer.h").write_text("#include INNER\nstatic int get() { return VALUE; }\n")
    (tmp_path / "inner.h").write_text("#define VALUE 1\n")
    get = getter("#include <outer.h>", compile_flags=[f"-I{tmp_path}", '-DINNER="inner.h"'])
    assert get() == 1
    (tmp_path / "inner.h").write_text("#define VALUE 2\n")
    assert get() == 2


def test_a_header_that_comes_to_hide_another_is_followed(tmp_path):
    (tmp_path / "last").mkdir()
    get = getter("/* ours */ #include \\\n <get.h>", compile_flags=[f"-I{tmp_path}", f"-I{tmp_path}/last"])
    for value, folder in enumerate((tmp_path / "last", tmp_path)):
        (folder / "get.h").write_text(f"static int get() {{ return {value}; }}\n")
        assert get() == value


def test_a_header_that_was_missing_at_first_is_followed(tmp_path):
    get = getter(f'#include "{tmp_path}/late.h"')
    with pytest.raises(smalti.SmaltiError, match=r"late\.h"):
        get()
    for value in (1, 2):
        (tmp_path / "late.h").write_text(f"static int get() {{ return {value}; }}\n")
        assert get() == value


def test_headers_and_flags_are_in_the_cpus_cache_key(tmp_path):
    flags, prelude = ["-DGAIN=2"], f'#include "{tmp_path}/outer.h"\nstatic int get() {{ return VALUE * GAIN; }}'
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    for value in (1, 2):
        (tmp_path / "inner.h").write_text(f"#define VALUE {value}\n")
        assert (get := getter(prelude, compile_flags=flags))() == 2 * value
    flags[0] = "-DGAIN=3"
    assert get() == 6


def test_headers_are_followed_to_another_folder(tmp_path, monkeypatch):
    relative, searched = getter('#include "get.h"', compile_flags=["-Iinner"]), getter("#include <get.h>")
    for value in (1, 2):
        (folder := tmp_path / str(value) / "inner").mkdir(parents=True)
        (folder / "get.h").write_text(f"static int get() {{ return {value}; }}\n")
        monkeypatch.setenv("CPATH", str(folder))
        assert searched() == searched() == value
    monkeypatch.delenv("CPATH")
    for value in (1, 2):
        monkeypatch.chdir(tmp_path / str(value))
        assert relative() == relative() == value


def test_a_header_whose_name_macros_put_together_is_followed(tmp_path):
    (tmp_path / "quote.h").write_text("#define QUOTE(x) #x\n#define PATH(x) QUOTE(parts/x##_value.h)\n")
    (tmp_path / "parts").mkdir()
    flags = ["-iquote", str(tmp_path), "-imacros", str(tmp_path / "quote.h")]
    get = getter("#include PATH(the)\nstatic int get() { return VALUE; }", compile_flags=flags)
    for value in (1, 2):
        (tmp_path / "parts" / "the_value.h").write_text(f"#define VALUE {value}\n")
        assert get() == value
