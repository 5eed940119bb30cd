"""The tile language, which programs import as `T`. docs/language.md describes it."""

# ruff: noqa: F401  (every public name here is an export)
import types as _types

from smalti.ir import Program as PrimFunc
from smalti.language import arithmetic as _arithmetic
from smalti.language import dtypes as _dtypes
from smalti.language import hints as _hints
from smalti.language import missing as _missing
from smalti.language import nodes as _nodes
from smalti.language import vectors as _vectors
from smalti.language import warps as _warps
from smalti.language.arithmetic import (
    Cast,
    Not,
    acosh,
    align_up,
    all_of,
    any_of,
    asinh,
    atanh,
    bitwise_not,
    cast,
    ceildiv,
    clamp,
    clamp_symmetric,
    fast_rcp,
    hypot,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    if_then_else,
    index_to_coordinates,
    infinity,
    likely,
    max_value,
    min_value,
    reinterpret,
)
from smalti.language.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from smalti.language.blackwell import (
    alloc_tmem,
    clc_get_first_ctaid_x,
    clc_get_first_ctaid_y,
    clc_get_first_ctaid_z,
    clc_is_canceled,
    clc_try_cancel,
    clc_try_cancel_multicast,
    deallocate_tmem,
    mma_gemm_blockscaled,
    tcgen05_cp_warpx4,
    tcgen05_gemm,
    tcgen05_gemm_blockscaled,
    tcgen05_mma_arrive,
    tcgen05_sf_warp_transpose,
)
from smalti.language.branches import Else, If, Then
from smalti.language.clusters import cluster_sum, copy_cluster
from smalti.language.copies import clear, copy, fill, im2col, transpose
from smalti.language.debugging import assume, device_assert
from smalti.language.debugging import print_ as print
from smalti.language.descriptors import create_tma_descriptor
from smalti.language.dtypes import dtype
from smalti.language.eager import const, empty
from smalti.language.externs import access_ptr, address_of, call_extern, evaluate, import_source, tvm_access_ptr
from smalti.language.frames import bind, launch_thread, let, sblock, thread_binding
from smalti.language.functions import macro, prim_func
from smalti.language.hints import (
    annotate_compile_flags,
    annotate_layout,
    annotate_pass_configs,
    annotate_restrict_buffers,
    annotate_safe_value,
    use_swizzle,
)
from smalti.language.hopper import (
    alloc_barrier,
    alloc_cluster_barrier,
    async_copy,
    cp_async_barrier_noinc,
    dec_max_nreg,
    fence_proxy_async,
    inc_max_nreg,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_expect_tx,
    mbarrier_wait_parity,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    set_max_nreg,
    tma_copy,
    tma_store_arrive,
    tma_store_wait,
    wait_wgmma,
    wgmma_gemm,
    ws,
)
from smalti.language.launches import (
    Kernel,
    block_rank_in_cluster,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_cluster_dims,
    get_cluster_extent,
    get_cluster_extents,
    get_cluster_id,
    get_cluster_ids,
    get_cluster_size,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
)
from smalti.language.layouts import Fragment, Layout
from smalti.language.loops import Parallel, Pipelined, grid, serial, unroll, vectorized
from smalti.language.memory import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    make_tensor,
    reshape,
    view,
)
from smalti.language.nodes import BufferLoad, Div, buffer_store, continue_loop, meta_var
from smalti.language.operations import (
    GemmWarpPolicy,
    cummax,
    cummin,
    cumprod,
    cumsum,
    gemm,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from smalti.language.ordering import argmax, argmin, argsort, sort, topk
from smalti.language.parameters import Ref, StridedTensor, Tensor, dynamic, match_buffer, ptr
from smalti.language.pdl import annotate_constant, pdl_sync, pdl_trigger
from smalti.language.peers import Group, Symmetric, active_mask, is_active, rank, signal, wait_signal
from smalti.language.randomness import rng_init, rng_rand, rng_rand_float
from smalti.language.raw import attr, comm_reducer, tvm_storage_sync, tvm_thread_allreduce
from smalti.language.reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from smalti.language.scalars import Value as PrimExpr
from smalti.language.scalars import power as pow
from smalti.language.schedulers import Persistent, PersistentTileScheduler
from smalti.language.schedules import (
    WSID,
    WSOpRef,
    WSPipeline,
    WSRole,
    WSSchedule,
    WSScope,
    WSSync,
    annotate_ws_schedule,
    ws_op,
)
from smalti.language.sources import CUDASourceCodeKernel
from smalti.language.sparse import gemm_sp
from smalti.language.vectors import Broadcast, Ramp, Shuffle, extract_lane
from smalti.language.warps import (
    activemask,
    all_sync,
    any_sync,
    ballot_sync,
    cluster_arrive,
    cluster_sync,
    dp4a,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    loop_break,
    match_all_sync,
    match_any_sync,
    named_barrier_arrive,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_grid,
    sync_threads,
    sync_warp,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
    thread_return,
)

bool, handle = map(dtype, ("bool", "handle"))
int4, int8, int16, int32, int64 = (dtype(f"int{bits}") for bits in (4, 8, 16, 32, 64))
uint4, uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}") for bits in (4, 8, 16, 32, 64))
float16, bfloat16, float32, tfloat32, float64 = map(dtype, ("float16", "bfloat16", "float32", "tfloat32", "float64"))
float8_e4m3fn, float8_e5m2, float8_e8m0fnu = (dtype(f"float8_{kind}") for kind in ("e4m3fn", "e5m2", "e8m0fnu"))
float8_e4m3fnuz, float8_e5m2fnuz, float4_e2m1fn = map(dtype, ("float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn"))
float4_e2m1_unpacked = dtype("float4_e2m1_unpacked")

exp, exp2, exp10, expm1 = map(_arithmetic.of_floats, ("exp", "exp2", "exp10", "expm1"))
log, log2, log10, log1p = map(_arithmetic.of_floats, ("log", "log2", "log10", "log1p"))
sqrt, rsqrt, sigmoid, erf = map(_arithmetic.of_floats, ("sqrt", "rsqrt", "sigmoid", "erf"))
floor, ceil, trunc = map(_arithmetic.of_floats, ("floor", "ceil", "trunc"))
sin, cos, tan, asin, acos, atan = map(_arithmetic.of_floats, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(_arithmetic.of_floats, ("sinh", "cosh", "tanh"))
isnan, isinf, isfinite = map(_arithmetic.of_floats, ("isnan", "isinf", "isfinite"))
atan2, copysign, fmod = (_arithmetic.of_floats(name, 2) for name in ("atan2", "copysign", "fmod"))
fma = _arithmetic.of_floats("fma", 3)
ieee_add, ieee_sub, ieee_mul, ieee_fdiv = map(
    _arithmetic.exactly_rounded, ("ieee_add", "ieee_sub", "ieee_mul", "ieee_div")
)
floordiv, floormod, truncdiv, truncmod = map(_arithmetic.of_two, ("floordiv", "floormod", "truncdiv", "truncmod"))
bitwise_and, bitwise_or, bitwise_xor = map(_arithmetic.of_two, ("and", "or", "xor"))
shift_left, shift_right = map(_arithmetic.of_two, ("shl", "shr"))
popcount, clz = map(_arithmetic.of_bits, ("popcount", "clz"))
min, max, abs, round = _arithmetic.minimum, _arithmetic.maximum, _arithmetic.absolute, _arithmetic.rounded
__ffs, __fns, __ldg = _arithmetic.first_set, _arithmetic.nth_set, _arithmetic.read_only
add2, sub2, mul2 = map(_arithmetic.of_two, ("add", "sub", "mul"))
ldg32, ldg64, ldg128, ldg256 = map(_vectors.wide_load, (32, 64, 128, 256))
stg32, stg64, stg128, stg256 = map(_vectors.wide_store, (32, 64, 128, 256))
warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warps.warp_reduction, ("add", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor = map(_warps.warp_reduction, ("and", "or"))

# Other spellings
half, float, double, short, int, long, uint = float16, float32, float64, int16, int32, int64, uint32
float8_e4m3, float4_e2m1fn_x2 = float8_e4m3fn, float4_e2m1fn
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
And, Or, all, any, Select, cdiv, nearbyint = all_of, any_of, all_of, any_of, if_then_else, ceildiv, round
Serial, Unroll, Vectorized, parallel, WarpSpecialize, ClusterKernel = serial, unroll, vectorized, Parallel, ws, Kernel
symbolic, inline, c2d_im2col, gemm_v1, gemm_v2, make_tensor_from_addr = dynamic, macro, im2col, gemm, gemm, make_tensor
barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
tcgen05_mma, tcgen05_mma_blockscaled = tcgen05_gemm, tcgen05_gemm_blockscaled
ballot, get_warp_idx_sync, sync_global, warpgroup_wait = ballot_sync, get_warp_idx, sync_grid, wait_wgmma
call_pure_extern, Var, type_annotation, FloorDiv, FloorMod = call_extern, PrimExpr, dtype, floordiv, floormod
fma2, min2, max2, abs2, cluster_arrive_relaxed, cluster_wait = fma, min, max, abs, cluster_arrive, cluster_sync
reduce_argmax, reduce_argmin = argmax, argmin
lds32, lds64, lds128, sts32, sts64, sts128 = ldg32, ldg64, ldg128, stg32, stg64, stg128
tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(_warps.mask_first, ("index", "up", "down"))
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan
fabs, fmul, boolean, DataType, get_tvm_dtype = abs, ieee_mul, bool, dtype, dtype

# TVM's names
Add, Sub, Mul, Mod, Min, Max, IntImm, FloatImm = add2, sub2, mul2, truncmod, min, max, Cast, Cast
EQ, NE, LT, LE, GT, GE = map(_nodes.comparison, ("eq", "ne", "lt", "le", "gt", "ge"))
ramp, broadcast, break_loop, Assert, block = Ramp, Broadcast, loop_break, device_assert, sblock

# Hints that the compiler does not need.
annotate_consumer_reg_alloc = annotate_producer_reg_dealloc = _hints.ignored
annotate_l2_hit_ratio = annotate_min_blocks_per_sm = _hints.ignored
tcgen05_before_thread_sync = tcgen05_after_thread_sync = _hints.ignored
prefetch_l1 = prefetch_l2 = prefetchu_l1 = reads = writes = sblock_attr = _hints.ignored
disable_warp_group_reg_alloc = no_set_max_nreg = warpgroup_fence_operand = func_attr = _hints.ignored

__all__ = [name for name, thing in [*globals().items()] if name[0] != "_" and not isinstance(thing, _types.ModuleType)]


def __getattr__(name: str) -> dtype:
    """The vector types, such as float32x4."""
    if _dtypes.is_name(name):
        return dtype(name)
    raise _missing.error(name, __all__)
