"""Thread IR as CUDA C++ that needs no header."""

import textwrap
from collections.abc import Sequence

from smalti import ir
from smalti.emit import ptx
from smalti.emit.device import DevicePrinter, print_kernels, run_bytes
from smalti.emit.expressions import RELATION, TYPES, Code, call
from smalti.ir.dtypes import INT32, UINT32

_REGISTER_TYPES = {"h": "sm_u16", "r": "unsigned", "l": "sm_u64", "f": "float", "d": "double"}
_QUEUES = {"copy": "cp.async", "gemm": "wgmma", "store": "TMA"}


def print_program(program: ir.Program, arch: str) -> str:
    return print_kernels(program, CudaPrinter, arch)


class CudaPrinter(DevicePrinter):
    backend = "cuda"

    @staticmethod
    def headers(arch: str) -> Sequence[str]:
        generations = [f"{oldest}.h" for oldest in ("sm_80", "sm_89", "sm_90", "sm_90a") if ptx.has(arch, oldest)]
        return "portable.h", "device.h", "cuda_like.h", "cuda.h", *generations

    def attributes(self) -> str:
        kernel = self.kernel
        if kernel.cluster != (1, 1, 1):
            self.helper("sm_sync_cluster", "clusters")
        bounds = call("__launch_bounds__", kernel.threads, *filter(None, [ptx.resident_blocks(kernel)]))
        return f"{bounds} {call('__cluster_dims__', *kernel.cluster)}" if kernel.cluster != (1, 1, 1) else bounds.text

    def map_parameter(self, name: str) -> str:
        return f"const __grid_constant__ sm_tensor_map {name}"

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
        """A call of the helper that wraps an instruction. It takes runs as pointers, and returns a lone result."""
        name = f"sm_{instruction.name}"
        if name not in self.helpers:
            self.helpers.define(name, _wrapper(name, instruction))
        return call(name, *arguments)

    def issue(self, instruction: ptx.Instruction, *arguments: object) -> None:
        self.line(f"{self.assembly(instruction, *arguments)};")

    def shared(self, region: ir.Region) -> Code:
        return self.window(region.buffer, *region.start)

    def on_async_move(self, move: ir.AsyncMove) -> None:
        if "sm_copy_async" not in self.helpers:
            super().on_async_move(move)
            return
        size = run_bytes(move.source)
        given = [] if move.valid is ir.TRUE else [f"{self.code(move.valid).within(RELATION)} ? {size} : 0"]
        self.do(f"sm_copy_async<{size}>", self.shared(move.target), self.pointer(move.source), *given)

    def on_commit(self, commit: ir.Commit) -> None:
        if commit.queue != "copy" or "sm_commit_copy" in self.helpers:
            self.do(self.helper(f"sm_commit_{commit.queue}", _QUEUES[commit.queue]))

    def on_wait(self, wait: ir.Wait) -> None:
        if wait.queue != "copy" or "sm_wait_copy" in self.helpers:
            self.do(f"{self.helper(f'sm_wait_{wait.queue}', _QUEUES[wait.queue])}<{wait.pending}>")

    def on_fence(self, fence: ir.Fence) -> None:
        if f"sm_fence_{fence.kind}" in self.helpers:  # where there is none, there is nothing to order
            self.do(f"sm_fence_{fence.kind}")

    def on_pin(self, pin: ir.Pin) -> None:
        if "sm_pin" in self.helpers:
            self.do(f"sm_pin<{run_bytes(pin.registers) // 4}>", self.pointer(pin.registers))

    def on_set_registers(self, statement: ir.SetRegisters) -> None:
        if "sm_raise_registers" in self.helpers:
            self.do(f"sm_{'raise' if statement.increase else 'lower'}_registers<{statement.count}>")

    def on_init_barrier(self, init: ir.InitBarrier) -> None:
        self.do(self.helper("sm_barrier_init", "mbarriers"), self.shared(init.barrier), init.arrivals)

    def on_arrive(self, arrive: ir.Arrive) -> None:
        barrier = self.shared(arrive.barrier)
        if arrive.block is not None:
            self.do(self.helper("sm_arrive_at", "clusters"), barrier, self.integer(arrive.block, INT32))
        else:
            self.do(self.helper("sm_arrive_after_copies" if arrive.after_copies else "sm_arrive", "mbarriers"), barrier)

    def on_expect(self, expect: ir.Expect, helper: str = "sm_expect") -> None:
        self.do(self.helper(helper, "TMA"), self.shared(expect.barrier), self.integer(expect.bytes, INT32))

    def on_expect_and_arrive(self, expect: "ExpectAndArrive") -> None:
        self.on_expect(expect, "sm_expect_and_arrive")

    def on_await(self, wait: ir.Await) -> None:
        self.do(self.helper("sm_await", "mbarriers"), self.shared(wait.barrier), self.integer(wait.parity, INT32))

    def on_matrix_move(self, move: ir.MatrixMove) -> None:
        local, row = (move.target, move.source) if move.target.buffer.scope == "local" else (move.source, move.target)
        self.issue(ptx.matrix_move(move), self.pointer(local), self.shared(row))

    def on_mma(self, product: ir.Mma) -> None:
        self.issue(ptx.mma(product), *map(self.pointer, (product.total, product.left, product.right)))

    def on_wgmma(self, product: ir.Wgmma) -> None:
        factors = (
            self.pointer(side)
            if isinstance(side, ir.Region)
            else call("sm_descriptor", self.integer(side.low, UINT32), hex(side.high))
            for side in (product.left, product.right)
        )
        self.issue(ptx.wgmma(product), self.pointer(product.total), *factors, self.code(product.accumulate))

    def on_tensor_load(self, move: ir.TensorLoad | ir.TensorStore) -> None:
        corner = [self.integer(ptx.coordinate(start), INT32) for start in move.corner]
        barrier = [self.shared(move.barrier)] if isinstance(move, ir.TensorLoad) else []
        self.issue(ptx.tensor_move(move), self.shared(move.tile), f"&{self.maps[move.map]}", *corner, *barrier)

    on_tensor_store = on_tensor_load

    def on_prefetch_map(self, prefetch: ir.PrefetchMap) -> None:
        self.do(self.helper("sm_prefetch_map", "TMA"), self.maps[prefetch.map])

    def on_atomic_add_move(self, move: ir.AtomicAddMove) -> None:
        if instruction := ptx.vector_add(move, self.arch):
            self.issue(instruction, self.pointer(move.target), self.pointer(move.source))
        else:
            super().on_atomic_add_move(move)

    def on_atomic(self, atomic: ir.Atomic) -> None:
        if atomic.order == "seq_cst":
            self.do("__threadfence_system" if atomic.reach == "system" else "__threadfence")
        instruction = ptx.atomic(atomic, self.arch)
        if instruction is None:
            super().on_atomic(atomic)
            return
        given = () if atomic.operation == "load" else (atomic.expected, atomic.value)
        operands = [self.code(operand) for operand in given if operand is not None]
        if atomic.buffer.scope == "shared":
            target = self.window(atomic.buffer, *atomic.indices).text
        else:
            target = f"&{self.element(atomic.buffer, atomic.indices)}"
        code = self.assembly(instruction, target, *operands)
        if atomic.result is None:
            self.line(f"{code};")
        else:
            self.define(atomic.result, f"({TYPES[atomic.result.dtype]}){code}")


@ir.statements.statement
class ExpectAndArrive(ir.Expect):
    """The one instruction for an `Expect` and the `Arrive` that follows it."""


def _fused(first: ir.Statement, second: ir.Statement) -> ir.Statement | None:
    if type(first) is not ir.Expect or not isinstance(second, ir.Arrive):
        return None
    if second.barrier != first.barrier or second.block is not None or second.after_copies:
        return None
    return ExpectAndArrive(first.barrier, first.bytes, span=first.span)


def _wrapper(name: str, instruction: ptx.Instruction) -> str:
    parameters, outputs, inputs = list[str](), list[str](), list[str]()
    result, prologue, epilogue = "void", "", ""
    for operand in instruction.operands:
        kind, constraint = _REGISTER_TYPES[operand.constraint], f'"{operand.access}{operand.constraint}"'
        registers = [operand.name]
        if operand.count is not None:
            const = "" if operand.access else "const "
            parameters.append(f"{const}void* {operand.name}")
            prologue += f"  {const}{kind}* const {operand.name[0]} = ({const}{kind}*){operand.name};\n"
            registers = [f"{operand.name[0]}[{n}]" for n in range(operand.count)]
        elif operand.access:
            result, prologue, epilogue = kind, f"  {kind} {operand.name};\n", f"  return {operand.name};\n"
        else:
            is_pointer = operand.constraint == "l" and operand.name in ("at", "map")
            kind = "const void*" if is_pointer else "int" if operand.name.endswith("_start") else kind
            parameters.append(f"{kind} {operand.name}")
        (outputs if operand.access else inputs).extend(f"{constraint}({register})" for register in registers)
    pieces = textwrap.wrap(instruction.numbered("%"), 110, drop_whitespace=False, break_long_words=False)
    lists = [", ".join(outputs), ", ".join(inputs), *['"memory"'] * instruction.touches_memory]
    rows = [f'"{piece}"' for piece in pieces] + [row for each in lists for row in textwrap.wrap(f": {each}", 110)]
    assembly = "\n    ".join(rows)
    return (
        f"SM_INLINE {result} {name}({', '.join(parameters)}) {{\n{prologue}  asm volatile({assembly});\n{epilogue}}}\n"
    )
