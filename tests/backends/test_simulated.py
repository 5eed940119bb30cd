"""The conformance suite in the simulators of AMD's, MetaX's and Moore Threads' chips."""

from backends.suite import Sampled, suite

CAN = "checks warps async fp8"
TARGETS = [
    Sampled("simulate/gfx942", CAN),
    Sampled("simulate/xcore1000", CAN, sample=8),
    Sampled("simulate/mp_31", CAN, sample=8),
    Sampled("simulate/mp_21", CAN, sample=8),
]

TestArithmetic, TestCopies, TestExplicit, TestFaults = map(suite, ("arithmetic", "copies", "explicit", "faults"))
TestGemm, TestLoops, TestReductions, TestThreads = map(suite, ("gemm", "loops", "reductions", "threads"))
