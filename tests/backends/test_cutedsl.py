"""What the CuTe DSL's optimiser must not do to a kernel, as its cubin shows."""

import re

import smalti
import smalti.language as T


def test_no_grid_is_assumed():
    @T.prim_func
    def far(out: T.Tensor((4096,), "int32")):
        with T.Kernel(4096, threads=32) as block:
            if block > 1000:
                T.print(block, msg="a distant block")
            out[block] = 1

    assert b"a distant block" in smalti.compile(far, target="cutedsl/sm_90a").binary


def parameters(cubin):
    """Each one's number and offset, from the records of .nv.info."""
    return sorted(re.findall(rb"\x04\x17\x0c\0\0\0\0\0(....)", cubin, re.DOTALL))


def test_parameters_stay_when_their_uses_are_optimised_away():
    @T.prim_func
    def idle(unread: T.Tensor((32,)), scale: T.float32, flag: T.bool, wide: T.float64, out: T.Tensor((32,))):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            for step in T.serial(2):
                if step < 2:
                    break
                out[thread] = unread[thread] * scale + flag + T.float32(wide)
            out[thread] += 1

    cute, cuda = (smalti.compile(idle, target=f"{backend}/sm_90a").binary for backend in ("cutedsl", "cuda"))
    assert len(parameters(cuda)) == 5 and parameters(cute) == parameters(cuda)


def test_a_barrier_is_not_copied_into_both_sides_of_a_branch():
    @T.prim_func
    def twice(values: T.Tensor((2,)), out: T.Tensor((128,))):
        with T.Kernel(1):
            slots, thread = T.alloc_shared((2,), "float32"), T.get_thread_binding()
            for step in T.unroll(2):
                if thread == 0:
                    out[step] = values[step]
                T.sync_threads()
                if thread == 0:
                    slots[step] = values[step]
            out[thread] = slots[thread % 2]

    def barriers(backend):
        """The instructions whose first 12 bits are BAR's."""
        binary = smalti.compile(twice, target=f"{backend}/sm_90a").binary
        return sum(binary[at : at + 8] == b"\x1d\x7b\0\0\0\0\0\0" for at in range(0, len(binary), 16))

    assert barriers("cutedsl") == barriers("cuda") >= 2
