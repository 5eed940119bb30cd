"""Thread IR as calls of NVIDIA's instructions, in whichever language wraps them."""

import functools

from smalti import ir
from smalti.compiler.emit import ptx, tcgen05
from smalti.compiler.emit.device import DevicePrinter, run_bytes
from smalti.compiler.emit.expressions import Code, call, infix
from smalti.compiler.emit.miscompiles import Detours
from smalti.ir import index, values
from smalti.ir.dtypes import BOOL, INT32, UINT32, UINT64

_QUEUES = {"copy": "cp.async", "gemm": "wgmma", "store": "TMA"}


class NvidiaPrinter(DevicePrinter):
    """Its helpers include a wrapper of each of `ptx.fixed`."""

    @staticmethod
    def wrapper(instruction: ptx.Instruction) -> str:
        """The definition of sm_NAME, which takes runs as pointers, and returns a lone result."""
        raise NotImplementedError

    def map_address(self, described: ir.TensorMap) -> str:
        raise NotImplementedError

    def held_as(self, code: Code, dtype: ir.DType) -> Code:
        """An instruction's result, which is a float or an unsigned integer, as a value of its dtype."""
        raise NotImplementedError

    def check_cluster(self) -> None:
        if self.kernel.cluster != (1, 1, 1):
            self.helper("sm_sync_cluster", "clusters")

    @functools.cached_property
    def _detours(self) -> Detours:
        return Detours(self.kernel.body, self.arch)

    def code(self, node: ir.Expr) -> Code:
        return self._around_ptxas(node, node.dtype) or super().code(node)

    def integer(self, node: ir.Expr, dtype: ir.DType) -> Code:
        wraps = isinstance(node, ir.Sum) or (isinstance(node, ir.Op) and node.name == "cast")
        is_cut = wraps and dtype.is_integer and dtype.bits <= node.dtype.bits
        return (is_cut and self._around_ptxas(node, dtype)) or super().integer(node, dtype)

    def _around_ptxas(self, node: ir.Expr, dtype: ir.DType) -> Code | None:
        """A node that ptxas might get wrong, wrapped into `dtype`."""
        if (detour := self._detours.of(node)) is None:
            return None
        widths = [side.dtype.bits for side in detour.operands] if dtype is BOOL else [dtype.bits]
        work = UINT64 if 64 in widths else UINT32
        code = self.assembly(detour.instruction(work.bits), *(self.integer(side, work) for side in detour.operands))
        if isinstance(node, ir.Op) and dtype is BOOL:
            return infix(code, "==" if node.name == "eq" else "!=", Code("0"))
        return self.convert(code, work, dtype)

    def body(self, body: ir.Body) -> None:
        merged: list[ir.Statement] = []
        for statement in body:
            if merged and (fused := _fused(merged[-1], statement)):
                merged[-1] = fused
            else:
                merged.append(statement)
        super().body(tuple(merged))

    def statement(self, statement: ir.Statement) -> None:
        if (needed := ptx.requirement(statement)) and not ptx.has(self.arch, needed[0]):
            self.span = statement.span or self.span
            raise self.lacks(needed[1], f"It needs {needed[0]}.")
        super().statement(statement)

    def assembly(self, instruction: ptx.Instruction, *arguments: object) -> Code:
        name = f"sm_{instruction.name}"
        if name not in self.helpers:
            self.helpers.define(name, self.wrapper(instruction))
        return call(name, *arguments)

    def issue(self, instruction: ptx.Instruction, *arguments: object) -> None:
        self.simple(self.assembly(instruction, *arguments))

    def shared(self, region: ir.Region) -> Code:
        assert region.buffer.block is None, f"{region.buffer.name} is another block's, and has no address in this one"
        return self.window(region.buffer, *region.start)

    def pointed(self, buffer: ir.Buffer) -> Code | None:
        if buffer.block is None:
            return super().pointed(buffer)
        return self.assembly(ptx.PEER, self.window(buffer, index.lift(0)), buffer.block)

    def operand(self, region: ir.Region) -> str:
        """An address in a tensor, for an instruction that is written in PTX."""
        return self.pointer(region)

    def on_async_move(self, move: ir.AsyncMove) -> None:
        if not ptx.has(self.arch, "sm_80"):
            super().on_async_move(move)
            return
        size = run_bytes(move.source)
        given = [] if move.valid is ir.TRUE else [self.code(values.select(move.valid, *map(index.lift, (size, 0))))]
        self.issue(ptx.copy_async(size, bool(given)), self.shared(move.target), self.operand(move.source), *given)

    def on_commit(self, commit: ir.Commit) -> None:
        if commit.queue != "copy" or "sm_commit_copy" in self.helpers:
            self.do(self.helper(f"sm_commit_{commit.queue}", _QUEUES[commit.queue]))

    def on_wait_group(self, wait: ir.WaitGroup) -> None:
        if wait.queue != "copy" or "sm_commit_copy" in self.helpers:
            self.helper(f"sm_commit_{wait.queue}", _QUEUES[wait.queue])
            self.issue(ptx.wait(wait))

    def on_fence(self, fence: ir.Fence) -> None:
        if f"sm_fence_{fence.kind}" in self.helpers:  # where there is none, there is nothing to order
            self.do(f"sm_fence_{fence.kind}")

    def on_dependency_wait(self, wait: ir.DependencyWait) -> None:
        self.do(self.helper("sm_dependency_wait", "dependent launches"))

    def on_launch_dependents(self, trigger: ir.LaunchDependents) -> None:
        self.do(self.helper("sm_launch_dependents", "dependent launches"))

    def on_set_registers(self, statement: ir.SetRegisters) -> None:
        if ptx.has(self.arch, "sm_90"):
            self.issue(ptx.set_registers(statement))

    def on_init_barrier(self, init: ir.InitBarrier) -> None:
        self.do(self.helper("sm_barrier_init", "mbarriers"), self.shared(init.barrier), init.arrivals)

    def on_arrive(self, arrive: ir.Arrive) -> None:
        barrier = self.shared(arrive.barrier)
        if arrive.block is not None:
            self.do(self.helper("sm_arrive_at", "clusters"), barrier, self.integer(arrive.block, INT32))
        else:
            self.do(self.helper("sm_arrive_after_copies" if arrive.after_copies else "sm_arrive", "mbarriers"), barrier)

    def on_expect_tx(self, expect: ir.ExpectTx, helper: str = "sm_expect") -> None:
        self.do(self.helper(helper, "TMA"), self.shared(expect.barrier), self.integer(expect.bytes, INT32))

    def on_expect_and_arrive(self, expect: "ExpectAndArrive") -> None:
        self.on_expect_tx(expect, "sm_expect_and_arrive")

    def on_mbarrier_wait(self, wait: ir.MbarrierWait) -> None:
        self.do(self.helper("sm_await", "mbarriers"), self.shared(wait.barrier), self.integer(wait.parity, INT32))

    def on_matrix_move(self, move: ir.MatrixMove) -> None:
        local, row = (move.target, move.source) if move.target.buffer.scope == "local" else (move.source, move.target)
        self.issue(ptx.matrix_move(move), self.pointer(local), self.shared(row))

    def on_mma(self, product: ir.Mma) -> None:
        instruction = ptx.scaled_mma(product) if product.scales else ptx.mma(product, self.arch)
        scales = (self.integer(word, UINT32) for word in product.scales)
        self.issue(instruction, *map(self.pointer, (product.accumulator, product.a, product.b)), *scales)

    def on_try_cancel(self, request: ir.TryCancel) -> None:
        self.issue(ptx.try_cancel(request), self.shared(request.response), self.shared(request.barrier))

    def on_query_cancel(self, query: ir.QueryCancel) -> None:
        self.define(query.result, self.assembly(ptx.query_cancel(query), self.shared(query.response)))

    def on_wgmma(self, product: ir.Wgmma) -> None:
        factors = (
            self.pointer(side) if isinstance(side, ir.Region) else self._descriptor(side)
            for side in (product.a, product.b)
        )
        self.issue(ptx.wgmma(product), self.pointer(product.accumulator), *factors, self.code(product.accumulate))

    def on_tmem_allocate(self, statement: ir.TmemAllocate) -> None:
        self.issue(tcgen05.allocate(statement), self.shared(statement.address))

    def on_tmem_free(self, statement: ir.TmemFree) -> None:
        self.issue(tcgen05.free(statement), self.integer(statement.address, UINT32))

    def on_tmem_move(self, move: ir.TmemMove) -> None:
        self.issue(tcgen05.move(move), self.pointer(move.registers), self.integer(move.address, UINT32))

    def on_tmem_copy(self, copy: ir.TmemCopy) -> None:
        self.issue(tcgen05.copy(copy), self.integer(copy.address, UINT32), self._descriptor(copy.source))

    def on_tmem_commit(self, commit: ir.TmemCommit) -> None:
        self.issue(tcgen05.commit(commit), self.shared(commit.barrier))

    def on_tmem_mma(self, product: ir.TmemMma) -> None:
        operands = (
            self._descriptor(each) if isinstance(each, ir.Descriptor) else self.integer(each, UINT32)
            for each in (product.accumulator, product.a, product.b, product.form, *product.scales)
        )
        self.issue(tcgen05.mma(product, self.arch), *operands, self.code(product.accumulate))

    def _descriptor(self, described: ir.Descriptor) -> Code:
        return call("sm_descriptor", self.integer(described.low, UINT32), hex(described.high))

    def on_tensor_load(self, move: ir.TensorLoad | ir.TensorStore) -> None:
        corner = [self.integer(ptx.coordinate(start), INT32) for start in move.corner]
        barrier = [self.shared(move.barrier)] if isinstance(move, ir.TensorLoad) else []
        self.issue(
            ptx.tensor_move(move, self.arch), self.shared(move.tile), self.map_address(move.map), *corner, *barrier
        )

    on_tensor_store = on_tensor_load

    def on_elect(self, elect: ir.Elect) -> None:
        self.define(elect.result, infix(self.assembly(ptx.ELECT), "!=", Code("0")))

    def on_prefetch_map(self, prefetch: ir.PrefetchMap) -> None:
        self.issue(ptx.PREFETCH_MAP, self.map_address(prefetch.map))

    def on_discard(self, discard: ir.Discard) -> None:
        self.issue(ptx.DISCARD, self.pointer(discard.line))

    def on_atomic_add_move(self, move: ir.AtomicAddMove) -> None:
        if instruction := ptx.vector_add(move, self.arch):
            self.issue(instruction, self.pointer(move.target), self.pointer(move.source))
        else:
            super().on_atomic_add_move(move)

    def on_atomic(self, atomic: ir.Atomic) -> None:
        if atomic.order == "seq_cst":
            self.do(f"sm_order_{atomic.scope}")
        instruction = ptx.atomic(atomic, self.arch)
        if instruction is None:
            super().on_atomic(atomic)
            return
        given = () if atomic.operation == "load" else (atomic.expected, atomic.value)
        operands = [self.code(operand) for operand in given if operand is not None]
        if atomic.buffer.scope == "shared":
            target = self.window(atomic.buffer, *atomic.indices).text
        else:
            target = self.pointer_to(atomic.buffer, atomic.indices)
        code = self.assembly(instruction, target, *operands)
        if atomic.result is None:
            self.simple(code)
        else:
            self.define(atomic.result, self.held_as(code, atomic.result.dtype))


@ir.statements.statement
class ExpectAndArrive(ir.ExpectTx):
    """The one instruction for an `ExpectTx` and the `Arrive` that follows it."""


def _fused(first: ir.Statement, second: ir.Statement) -> ir.Statement | None:
    if type(first) is not ir.ExpectTx or not isinstance(second, ir.Arrive):
        return None
    if second.barrier != first.barrier or second.block is not None or second.after_copies:
        return None
    return ExpectAndArrive(first.barrier, first.bytes, span=first.span)
