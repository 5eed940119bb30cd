"""Random synchronisation: hand-offs between blocks, barriers of the grid, and mbarriers written by hand."""

from fuzz import tensors, tiles
from fuzz.writer import SMALL, Index, listed

_READY = 1000  # far above the small numbers that a flag starts from


def can_wait(w):
    """Whether every block gets here, once."""
    return "waits" in w.can and not w.depth and not w.may_leave


def _block_number(w):
    number, count = "0", 1
    for block in w.blocks:
        number, count = f"{number} + {block} * {count}", count * block.count
    return Index(f"({number})", count)


class Mailbox:
    """A tensor with a tile for each block and step, and a flag for each tile."""

    def __init__(self, w, tile, steps=1):
        self.w, self.like, self.steps, self.own = w, tile, steps, _block_number(w)
        self.data, self.flags = w.name("passed"), w.name("flags")
        shape = (self.own.count, steps, *tile.shape)
        w.parameters.append(f"{self.data}: T.Tensor({shape}, T.{tile.dtype})")
        w.parameters.append(f"{self.flags}: T.Tensor({shape[:2]}, T.int32)")
        self.by_all = w.chance(50)

    def _box(self, block, step):
        return f"{self.data}[{listed((block, step, *':' * len(self.like.shape)))}]"

    def store(self, tile, step=0):
        is_explicit = tile.scope == "shared" and "hopper" in self.w.can and self.w.chance(25)
        self.w.write(f"T.{'tma_copy' if is_explicit else 'copy'}({self.w.read(tile)}, {self._box(self.own, step)})")

    def release(self, step=0):
        flag = f"{self.flags}[{self.own}, {step}]"
        if self.by_all:
            self.w.write(f'T.atomic_add({flag}, {_READY}, memory_order="release")')
        else:
            self.w.write("T.sync_threads()", "if thread == 0:", f'    T.atomic_store({flag}, {_READY}, "release")')

    def acquire(self, step=0):
        """Of the block before this one, or in the first block, its own."""
        w, seen = self.w, self.w.name("seen")
        goal = _READY * (w.threads if self.by_all else 1) - SMALL
        polling = (
            f"{seen} = T.alloc_var(T.int32, 0)",
            f"while {seen} < {goal}:",
            f'    {seen} = T.atomic_load({self.flags}[T.max({self.own} - 1, 0), {step}], "acquire")',
        )
        w.write(
            *(
                polling
                if w.chance(50)
                else ("if thread == 0:", *(f"    {line}" for line in polling), "T.sync_threads()")
            )
        )

    def add_up(self, block, acquires):
        """Sum another block's tiles in a pipelined loop."""
        w, like, step = self.w, self.like, self.w.name("step")
        tile = w.allocate(like.shape, like.dtype, "shared", like.wide, sliced=0)[1]
        total = tiles.fresh(w, like.shape, "int32", "fragment", True, sliced=0)
        with w.indented(f"for {step} in T.Pipelined({self.steps}, num_stages={w.pick((2, 3))}):"):
            if acquires:
                self.acquire(step)
            w.write(f"T.copy({self._box(block, step)}, {tile})")
            header, points = tiles.parallel(w, like.shape)
            names = [name for name, _ in points]
            w.write(header, f"    {total.at(*names)} += T.int32({tile.at(*names)}) % 9")
        w.wrote(total)

    def receive(self):
        each_step = self.w.chance(30)
        if not each_step:
            self.acquire(self.steps - 1)
        self.add_up(f"T.max({self.own} - 1, 0)", each_step)


def _filled(w):
    tile = tiles.some(w, wide=False)
    mailbox = Mailbox(w, tile, w.pick((1, 2, 3)))
    for step in range(mailbox.steps):
        mailbox.store(tile, step)
    return mailbox


def hand_off(w):
    mailbox = _filled(w)
    for step in range(mailbox.steps):
        mailbox.release(step)
    mailbox.receive()


def grid_barrier(w):
    mailbox = _filled(w)
    w.write("T.sync_grid()")
    mailbox.add_up(f"({mailbox.own} + 1) % {mailbox.own.count}", acquires=False)


def mbarrier_ring(w):
    """One group of threads loads tiles into a ring, and another sums them. With few threads, all do both."""
    shape, dtype = w.shape(2), w.pick(("float16", "float32", "int32"))
    stages, steps, has_roles = w.pick((2, 1, 3)), w.pick((3, 1, 5)), w.threads >= 256
    ring, full, empty, step = (w.name(stem) for stem in ("ring", "full", "empty", "step"))
    source, arrivals = (
        w.tensor("source", (steps * shape[0], shape[1]), dtype),
        [128 if has_roles else w.threads] * stages,
    )
    w.write(f"{ring} = T.alloc_shared({(stages, *shape)}, T.{dtype})")
    w.write(f"{full}, {empty} = T.alloc_barrier({arrivals}), T.alloc_barrier({arrivals})")
    total, slot = w.allocate(shape, "float32", "fragment", True, sliced=0)[1], f"{step} % {stages}"
    sides = f"{source}[{step} * {shape[0]}, 0], {ring}[{slot}, :, :]"
    filling = (
        f"T.barrier_wait({empty}[{slot}], ({step} // {stages} + 1) % 2)",
        f"T.tma_copy({sides}, barrier={full}[{slot}])" if w.chance(70) else f"T.copy({sides})",
        f"T.barrier_arrive({full}[{slot}])",
    )
    using = (
        f"T.barrier_wait({full}[{slot}], {step} // {stages} % 2)",
        f"for i, j in T.Parallel({listed(shape)}):",
        f"    {total}[i, j] += {ring}[{slot}, {shape[0] - 1} - i, j]",
        f"T.barrier_arrive({empty}[{slot}])",
    )

    def looping(lines, sums):
        w.write(*[f"T.clear({total})"] * sums)
        with w.indented(f"for {step} in T.serial({steps}):"):
            w.write(*lines)
        if sums:
            tensors.store(w, total)

    if not has_roles:
        return looping(filling + using, True)
    for group, lines in (1, filling), (0, using):
        with w.indented(f"with T.ws({group}):"):
            looping(lines, not group)
    return None


def through_threads(w, index):
    """The same number, but one that only the threads know: from shared memory, or not proved to be uniform."""
    name = w.name("known")
    if w.chance(60):
        w.write(f"{name}_box = T.alloc_shared((1,), T.int32)", f"if {w.thread} == 0:", f"    {name}_box[0] = {index}")
        w.write(f"{name} = {name}_box[0]")
    else:
        w.write(
            f"{name}_own = T.alloc_var(T.int32, T.int32(T.float32({w.thread}) * 0.0) + {index})", f"{name} = {name}_own"
        )
    return Index(name, index.count)
