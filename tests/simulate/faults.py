"""Expecting a fault at the line marked `# here`, and for two accesses the earlier at `# there`."""

import numpy as np
import pytest
from simulate.thread_ir import run

from smalti import KernelFault


def fault_of(kind, lowered, arch="sm_90a", **given):
    with pytest.raises(KernelFault) as caught:
        run(lowered, arch, **given)
    fault = caught.value
    assert fault.kind == kind, fault
    assert "# here" in fault.span.text and str(fault.span) in str(fault), fault
    if kind == "race" and fault.other:
        assert "there" in fault.other.text.partition("#")[2] and str(fault.other) in str(fault), fault
    return fault


def numbers(count, dtype=np.int32):
    """All different, so that no race is hidden by equal values."""
    return np.random.default_rng(count).permutation(np.arange(1, count + 1)).astype(dtype)
