"""Thread IR as CUDA C++ that needs no header."""

import functools
import textwrap

from smalti import ir
from smalti.compiler.emit import ptx
from smalti.compiler.emit.device import print_kernels, run_bytes
from smalti.compiler.emit.expressions import SHORT, TYPES, UNARY, Code, call, is_narrow_float
from smalti.compiler.emit.helpers import Helpers
from smalti.compiler.emit.nvidia import NvidiaPrinter
from smalti.ir import index, walk

_SHORT_LOOP = 32  # steps
_REGISTER_TYPES = {"h": "sm_u16", "r": "unsigned", "l": "sm_u64", "f": "float", "d": "double"}
_HAS_SETMAXNREG = (  # a build for all of a generation's chips lacks it, and only spills more for that
    "__CUDA_ARCH_FEAT_SM90_ALL || __CUDA_ARCH_FEAT_SM100_ALL || __CUDA_ARCH_FEAT_SM120_ALL"
    " || __CUDA_ARCH_FAMILY_SPECIFIC__"
)


def print_program(program: ir.Program, arch: str) -> str:
    return print_kernels(program, CudaPrinter, arch)


class CudaPrinter(NvidiaPrinter):
    backend = "cuda"

    @staticmethod
    def helpers_for(arch: str) -> Helpers:
        helpers = Helpers("portable.h", "device.h", "cuda_like.h", "cuda.h", *["sm_89.h"] * ptx.has(arch, "sm_89"))
        for instruction in ptx.fixed(arch):
            helpers.define(f"sm_{instruction.name}", _wrapper(instruction))
        return helpers

    @staticmethod
    def wrapper(instruction: ptx.Instruction) -> str:
        return _wrapper(instruction)

    def attributes(self) -> str:
        self.check_cluster()
        kernel = self.kernel
        bounds = call("__launch_bounds__", kernel.threads, *filter(None, [ptx.resident_blocks(kernel)]))
        return f"{bounds} {call('__cluster_dims__', *kernel.cluster)}" if kernel.cluster != (1, 1, 1) else bounds.text

    def map_parameter(self, name: str) -> str:
        if not ptx.has(self.arch, "sm_90"):
            raise self.lacks("tensor maps")
        return f"const __grid_constant__ sm_tensor_map {name}"

    def map_address(self, described: ir.TensorMap) -> str:
        return f"&{self.maps[described]}"

    def held_as(self, code: Code, dtype: ir.DType) -> Code:
        return Code(f"({TYPES[dtype]}){code}", UNARY)

    def widened(self, node: ir.Expr) -> Code:
        if isinstance(node, ir.Load) and node.buffer.scope == "local" and node.buffer.count % 2 == 0:
            if (helper := f"sm_from_{SHORT[node.dtype]}_in") in self.helpers and not node.buffer.base:
                return call(helper, self.root_name(node.buffer), self.code(*node.indices))
        if walk.operation_of(node) == "abs" and is_narrow_float(node.dtype):  # which costs a float32 nothing
            return call("fabsf", self.widened(node.operands[0]))
        return super().widened(node)

    @functools.cached_property
    def _counters(self) -> set[ir.Var]:
        return {loop.var for loop in walk.find(self.kernel.body, ir.For) if _is_likely_unrolled(loop)}

    def operand(self, region: ir.Region) -> str:
        """What is constant once the loops are unrolled is added apart, and so becomes the instruction's offset."""
        (position,) = region.start
        terms = index.linear(position)[0].items()
        fixed = index.combine(
            {term: weight for term, weight in terms if term.vars <= self._counters and not term.loads}
        )
        if isinstance(fixed, ir.Const):
            return super().operand(region)
        return f"sm_opaque({self.pointer_to(region.buffer, (position - fixed,))}) + ({self.code(fixed)})"

    def on_for(self, loop: ir.For) -> None:
        """Narrow elements are copied between registers as words, lest they be taken apart and put together again."""
        if move := _as_move_of_words(loop):
            self.on_move(move)
        else:
            super().on_for(loop)

    def on_move(self, move: ir.Move) -> None:
        target, size = move.target.buffer, run_bytes(move.source)
        if target.scope == "global" and size > max(4, target.dtype.bytes):
            self.issue(
                ptx.store_vector(size, target.root.address is None),
                self.operand(move.target),
                self.pointer(move.source),
            )
        else:
            super().on_move(move)

    def on_pin(self, pin: ir.Pin) -> None:
        if ptx.has(self.arch, "sm_90a"):
            self.do(f"sm_pin<{run_bytes(pin.registers) // 4}>", self.pointer(pin.registers))


def _as_move_of_words(loop: ir.For) -> ir.Move | None:
    match loop.body, index.constant(loop.start), index.constant(loop.stop):
        case [ir.Store(value=ir.Load() as load) as store], 0, int(count) if store.buffer is not load.buffer:
            sides = [(side.buffer, side.indices[0] - loop.var) for side in (load, store) if side.indices]
            are_narrow = all(
                each.scope == "local" and each.dtype.bits in (8, 16) and not each.base for each, _ in sides
            )
            are_runs = all(loop.var not in at.vars and not at.loads and index.is_multiple(at, count) for _, at in sides)
            if len(sides) == 2 and are_narrow and are_runs and count * load.dtype.bytes in (4, 8, 16):
                return ir.Move(*(ir.Region.at(buffer, start, count=count) for buffer, start in sides))
    return None


def _is_likely_unrolled(loop: ir.For) -> bool:
    is_fixed = isinstance(loop.start, ir.Const) and isinstance(loop.stop, ir.Const)
    is_short = loop.kind == "serial" and loop.stop.high - loop.start.low <= _SHORT_LOOP
    return is_fixed and (is_short or loop.kind in ("unrolled", "vector"))


@functools.cache
def _wrapper(instruction: ptx.Instruction) -> str:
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
            kind = "const void*" if operand.is_pointer else "int" if operand.name.endswith("_start") else kind
            parameters.append(f"{kind} {operand.name}")
        (outputs if operand.access else inputs).extend(f"{constraint}({register})" for register in registers)
    pieces = textwrap.wrap(instruction.numbered("%"), 100, drop_whitespace=False, break_long_words=False)
    lists = [", ".join(outputs), ", ".join(inputs), *['"memory"'] * instruction.touches_memory]
    rows = [f'"{piece}"' for piece in pieces] + [row for each in lists for row in textwrap.wrap(f": {each}", 110)]
    assembly = (" " if sum(map(len, rows)) < 96 else "\n    ").join(rows)
    head = f"SM_INLINE {result} sm_{instruction.name}({', '.join(parameters)})"
    if instruction.text.startswith("setmaxnreg"):
        prologue, epilogue = f"#if {_HAS_SETMAXNREG}\n", "#endif\n"
    return f"{head} {{\n{prologue}  asm{' volatile' * instruction.volatile}({assembly});\n{epilogue}}}\n"
