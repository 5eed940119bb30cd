"""The tile language, which programs import as `T`. docs/language.md describes it."""

from smalti.language import arithmetic as _arithmetic
from smalti.language import dtypes as _dtypes
from smalti.language.arithmetic import *
from smalti.language.branches import Else, If, Then
from smalti.language.copies import clear, copy, fill, im2col, transpose
from smalti.language.dtypes import dtype
from smalti.language.eager import const, empty
from smalti.language.functions import macro, prim_func
from smalti.language.hints import annotate_layout, annotate_safe_value, use_swizzle
from smalti.language.launches import Kernel, get_block_binding, get_thread_binding
from smalti.language.layouts import Fragment, Layout
from smalti.language.loops import Parallel, Persistent, Pipelined, grid, serial, unroll, vectorized
from smalti.language.memory import (
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    make_tensor,
    reshape,
    view,
)
from smalti.language.operations import *
from smalti.language.parameters import Ref, StridedTensor, Tensor, dynamic, ptr

globals().update({name: dtype(name) for name in _dtypes.NAMES})
globals().update(
    {name: _arithmetic.of_floats(name) for name in "exp exp2 log log2 sqrt rsqrt sigmoid tanh sin cos".split()}
)
globals().update(min=_arithmetic.minimum, max=_arithmetic.maximum, abs=_arithmetic.absolute)
