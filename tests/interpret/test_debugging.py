"""Stopping at a line of a kernel, as a user does it: in a script, at pdb's prompt."""

import os
import subprocess
import sys

import numpy as np
import pytest

import smalti
import smalti.language as T

SCRIPT = """\
import numpy as np
import smalti
import smalti.language as T


@T.prim_func
def row_sums(rows: T.Tensor((4, 3), "int32"), out: T.Tensor((4,), "int32")):
    with T.Kernel(2, threads=32) as block:
        tile, sums = T.alloc_shared((2, 3), "int32"), T.alloc_fragment((2,), "int32")
        T.copy(rows[block * 2, 0], tile)
        T.reduce_sum(tile, sums, dim=1)
        T.copy(sums, out[block * 2])


out = np.zeros(4, np.int32)
smalti.compile(row_sums, target="interpret")(np.arange(12, dtype=np.int32).reshape(4, 3), out)
print("result", out.tolist())
"""
SHOW = "p type(tile).__name__, int(block), tile.tolist()"


def session(folder, commands, *arguments, **variables):
    (folder / "sums.py").write_text(SCRIPT)
    typed = "".join(f"{command}\n" for command in commands)
    command = [sys.executable, *arguments, str(folder / "sums.py")]
    done = subprocess.run(command, input=typed, env=os.environ | variables, capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr


def test_a_named_line_stops_in_each_block_and_tiles_can_be_changed(tmp_path):
    output = session(tmp_path, [SHOW, "c", SHOW, "tile[0] = 100", "c"], SMALTI_BREAK="sums.py:11")
    assert output.count("-> T.reduce_sum(tile, sums, dim=1)") == 2
    assert "('ndarray', 0, [[0, 1, 2], [3, 4, 5]])" in output
    assert "('ndarray', 1, [[6, 7, 8], [9, 10, 11]])" in output
    assert "result [3, 12, 300, 30]" in output


def test_a_breakpoint_of_pdb_stops_while_tracing_and_then_in_each_block(tmp_path):
    commands = ["b 12", "c", "c", "p sums.tolist()", "c", "p sums.tolist()", "c", "q"]
    output = session(tmp_path, commands, "-m", "pdb")
    assert "(Pdb) [3, 12]\n" in output and "(Pdb) [21, 30]\n" in output
    assert "result [3, 12, 21, 30]" in output


def test_a_line_of_another_file_does_not_stop(tmp_path):
    assert session(tmp_path, [], SMALTI_BREAK="ums.py:11").strip() == "result [3, 12, 21, 30]"


@pytest.mark.parametrize("place", ["21", "kernels.py", "kernels.py:x"])
def test_a_malformed_place_is_refused(monkeypatch, place):
    @T.prim_func
    def clear(out: T.Tensor((4,))):
        with T.Kernel(1):
            T.clear(out)

    monkeypatch.setenv("SMALTI_BREAK", place)
    with pytest.raises(smalti.ArgumentError, match=r"kernels\.py:21"):
        smalti.compile(clear, target="interpret")(np.ones(4, np.float32))
