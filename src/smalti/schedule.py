"""Optional rewrites for speed. Each takes its legality from declared effects, and notes why it declined."""

SWITCHES = {
    "last_wave": "share the steps of the last, partial wave of tiles among the idle SMs",
    "trimming": "load and multiply only the rows of a tile that reach a tensor",
    "bypass": "move a tile between a tensor and registers without its stop in shared memory",
    "transposing": "turn a tile in shared memory, on its way from one tensor to another",
    "thinning": "give a kernel that only streams elements fewer threads, each with more loads in flight",
    "forwarding": "compute a tile's elements in the one loop that reads them, and never hold the tile",
    "register_operands": "hand a computed operand to the tensor cores in registers",
    "swapping": "multiply the transposes, so that the right operand becomes the left one",
    "splitting": "skip a mask in the steps in which it keeps every element",
    "late_reduction": "keep a running sum per thread until its loop ends",
    "epilogue": "send an accumulator to global memory in slices, through a small staging buffer",
    "producer": "have another warp load tiles by TMA, into channels",
    "transform": "have another warpgroup compute a gemm's operand from the loaded tiles",
    "tcgen05": "have one thread issue the gemms, into Blackwell's tensor memory",
    "prefetch": "load the tiles of later steps by cp.async, or into registers",
    "interleaving": "issue a step's cp.async copies within its gemm",
    "small_loads": "load a pipelined loop's scales and indices a step ahead, into registers",
    "rotation": "move a loop's last gemm behind the next step's first",
    "deferred_wait": "leave a step's gemms running while the next step starts its own",
    "sunk_waits": "wait for a gemm only where its operands or its result are needed",
    "multicast": "pair blocks that load the same tiles",
    "paired_products": "have such a pair multiply as one, with half of the right operand in each block",
    "persistence": "have each block loop over tiles",
    "cluster_split": "share the steps of each tile among the blocks of a cluster",
    "tile_counter": "have such blocks take their tiles from a counter",
    "next_tile": "have such blocks load the next tile's first operands into a second slot",
    "turns": "have warpgroups take turns at the tensor cores",
    "pairing": "compute two 16-bit floats with each instruction, where the results are the same",
    "batching": "make the global loads of several steps of a loop before the first is used",
    "unrolling": "take a loop's steps a few at a time, so that they read their rows as vectors",
    "tma_store": "store shared tiles by TMA",
    "dependent_launch": "start a kernel while the one before it is still running",
    "early_loads": "start the first TMA loads of constant tensors above the wait for that kernel",
}
"""`pass_configs={"smalti.NAME": True}` forces a rewrite wherever it is legal, and False forbids it."""

SHARED_LIMIT = "smalti.shared_limit"
"""The key for the bytes of shared memory that a block may have, in place of what its chip is known to have."""
