"""The conformance suite through NVIDIA's CuTe DSL: compiled everywhere, and run where there is a GPU."""

from backends.suite import Bundled, CompiledOnly, suite
from conformance.targets import NO_WGMMA

HOPPER, AMPERE = "warps waits async hopper fp8", "warps waits async"
TARGETS = [
    CompiledOnly("cutedsl/sm_90a", HOPPER, variant="built", sample=2),
    CompiledOnly("cutedsl/sm_80", AMPERE, variant="built", sample=16),
    CompiledOnly("cutedsl/sm_90a", AMPERE, pass_configs=NO_WGMMA, variant="mma-built", sample=64),
    Bundled("cutedsl/sm_90a", HOPPER, "cuda", variant="run"),
    Bundled("cutedsl/sm_90a", AMPERE, "cuda", NO_WGMMA, "mma-run"),
]

TestArithmetic, TestCopies, TestExamples, TestExplicit = map(suite, ("arithmetic", "copies", "examples", "explicit"))
TestGemm, TestLoops, TestReductions, TestThreads = map(suite, ("gemm", "loops", "reductions", "threads"))
