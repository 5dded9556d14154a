"""Compiles a recording into one loop for this processor, with LLVM.

The loop reads each operand from memory once and writes each result once. Compiling takes
milliseconds, so nothing is cached on disk.
"""

from __future__ import annotations

import array
import ctypes
import functools
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from gossip_mpi._engine.symbols import Node

# The bits of a loop's result.
NOT_FINITE, DIFFERS = 1, 2

_LANES = 16
# The processor's own prefetching stops at each page, and falls behind with so many columns.
_PREFETCH_BYTES = 2048
# Below this many numbers for each, another thread costs more than it gains.
_NUMBERS_PER_THREAD = 1 << 17
_I1, _I16, _I32, _I64 = map(ir.IntType, (1, 16, 32, 64))
_REALS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_BITS = {torch.float16: _I16, torch.bfloat16: _I16, torch.float32: _I32, torch.float64: _I64}
_EXPONENTS = {
    torch.float16: 0x1F << 10,
    torch.bfloat16: 0xFF << 7,
    torch.float32: 0xFF << 23,
    torch.float64: 0x7FF << 52,
}
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs"}
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)
# LLVM's context is global, and gradient hooks may run on other threads.
_compiling = threading.Lock()


class Program(NamedTuple):
    # The dtype of the arithmetic, and that of each column: a run of numbers in memory.
    dtype: torch.dtype
    columns: tuple[torch.dtype, ...]
    nodes: tuple[Node, ...]
    # A column, its node, and "store", "emit" (store and test for finite) or "compare" (and test).
    results: tuple[tuple[int, int, str], ...]


def computes(dtype: torch.dtype) -> bool:
    return dtype in _REALS


@functools.cache
def reads(dtype: torch.dtype) -> bool:
    if dtype == torch.float16 and platform.machine() not in ("aarch64", "arm64"):
        # Without the instructions, LLVM would call a library that may be missing.
        return bool(llvm.get_host_cpu_features().get("f16c"))
    return dtype in _BITS


def run(program: Program, rows: list[int], numbers: list[float]) -> int:
    """`rows` is a table, with a length and then the address of each column in each row."""
    loop, width = _compiled(program)[0], 1 + len(program.columns)
    table, arguments = array.array("q", rows), array.array("d", numbers)
    parts = max(1, min(torch.get_num_threads(), sum(rows[::width]) // _NUMBERS_PER_THREAD))
    call = table.buffer_info()[0], len(rows) // width, arguments.buffer_info()[0], parts
    others = [_pool(torch.get_num_threads()).submit(loop, *call, part) for part in range(1, parts)]
    try:
        flags = loop(*call, 0)
    finally:
        # The other threads use the table and the tensors until they end.
        theirs = [other.result() for other in others]
    return functools.reduce(int.__or__, theirs, flags)


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads - 1, "gossip-mpi-kernel")


@functools.cache
def _compiled(program: Program) -> tuple[Any, Any]:
    """The loop, which releases the GIL, and the owner of its code."""
    with _compiling:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(_module(program))), machine)
        engine.finalize_object()
        return _SIGNATURE(engine.get_function_address("loop")), engine


def _module(program: Program) -> ir.Module:
    """`loop(table, rows, numbers, parts, part)` does that part of each row."""
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    function = ir.Function(module, ir.FunctionType(_I64, [_I64] * 5), "loop")
    table, rows, numbers, parts, part = function.args
    b = ir.IRBuilder(function.append_basic_block())

    def load(address: Any, index: Any, kind: Any) -> Any:
        return b.load(b.gep(b.inttoptr(address, kind.as_pointer()), [index]))

    def repeat(first: Any, end: Any, stride: int, carried: Any, body: Any) -> Any:
        """A for loop that hands a value from each turn to the next, and returns the last."""
        before, (head, inside, after) = b.block, (function.append_basic_block() for _ in "123")
        b.branch(head)
        b.position_at_end(head)
        index, value = b.phi(_I64), b.phi(carried.type)
        b.cbranch(b.icmp_signed("<", index, end), inside, after)
        b.position_at_end(inside)
        result = body(index, value)
        for phi, initial, then in (
            (index, first, b.add(index, _I64(stride))),
            (value, carried, result),
        ):
            phi.add_incoming(initial, before)
            phi.add_incoming(then, b.block)
        b.branch(head)
        b.position_at_end(after)
        return value

    count = sum(node[0] == "number" for node in program.nodes)
    given = [load(numbers, _I64(i), ir.DoubleType()) for i in range(count)]
    width = 1 + len(program.columns)

    def row(index: Any, flags: Any) -> Any:
        at = b.mul(index, _I64(width))
        length, *addresses = (load(table, b.add(at, _I64(i)), _I64) for i in range(width))
        first, end = (b.sdiv(b.mul(length, k), parts) for k in (part, b.add(part, _I64(1))))
        tail = b.sub(end, b.srem(b.sub(end, first), _I64(_LANES)))
        for lanes, start, stop in (_LANES, first, tail), (1, tail, end):
            body = _Body(b, program, lanes, addresses, given)
            found = repeat(start, stop, lanes, body.constant(_I32, 0), body)
            for lane in range(lanes):
                flags = b.or_(flags, b.extract_element(found, _I32(lane)))
        return flags

    b.ret(b.zext(repeat(_I64(0), rows, 1, _I32(0), row), _I64))
    return module


class _Body:
    """Emits the program for so many numbers at once."""

    def __init__(
        self, builder: Any, program: Program, lanes: int, addresses: list[Any], numbers: list[Any]
    ) -> None:
        self._b, self._program, self._lanes, self._addresses = builder, program, lanes, addresses
        self._real = real = self._vector(_REALS[program.dtype])
        everywhere = self.constant(_I32, 0)
        self._numbers = [
            builder.shuffle_vector(
                builder.insert_element(real(None), builder.fptrunc(n, real.element), _I32(0)),
                real(None),
                everywhere,
            )
            for n in numbers
        ]

    def __call__(self, index: Any, flags: Any) -> Any:
        b, columns, values = self._b, self._program.columns, []

        def pointer(column: int) -> Any:
            kind = _BITS[columns[column]]
            first = b.gep(b.inttoptr(self._addresses[column], kind.as_pointer()), [index])
            return b.bitcast(first, self._vector(kind).as_pointer())

        def flag(condition: Any, bit: int) -> Any:
            return b.or_(flags, b.select(condition, *(self.constant(_I32, n) for n in (bit, 0))))

        for column in range(len(columns)) if self._lanes > 1 else ():
            self._prefetch(pointer(column))
        # All loads come before all stores, so a result may overwrite an operand.
        for name, *operands in self._program.nodes:
            if name == "load":
                values.append(
                    self._widen(b.load(pointer(*operands), align=1), columns[operands[0]])
                )
            elif name == "number":
                values.append(self._numbers[operands[0]])
            else:
                values.append(self._apply(name, [values[place] for place in operands]))
        for column, node, action in self._program.results:
            bits = self._narrow(values[node], columns[column])
            if action != "store":
                exponent = self.constant(bits.type.element, _EXPONENTS[columns[column]])
                flags = flag(b.icmp_unsigned("==", b.and_(bits, exponent), exponent), NOT_FINITE)
            if action == "compare":
                flags = flag(b.icmp_unsigned("!=", bits, b.load(pointer(column), align=1)), DIFFERS)
            else:
                b.store(bits, pointer(column), align=1)
        return flags

    def constant(self, kind: Any, value: int) -> Any:
        return self._vector(kind)([value] * self._lanes)

    def _vector(self, kind: Any) -> Any:
        return ir.VectorType(kind, self._lanes)

    def _apply(self, name: str, operands: list[Any]) -> Any:
        if name in _INSTRUCTIONS:
            return getattr(self._b, _INSTRUCTIONS[name])(*operands)
        kind = f"v{self._lanes}{self._real.element.intrinsic_name}"
        return self._call(f"llvm.{_INTRINSICS.get(name, name)}.{kind}", self._real, operands)

    def _prefetch(self, pointer: Any) -> None:
        b, byte = self._b, ir.IntType(8).as_pointer()
        ahead = b.gep(b.bitcast(pointer, byte), [_I64(_PREFETCH_BYTES)])
        # For reading, into all levels of the data cache.
        self._call("llvm.prefetch.p0", ir.VoidType(), [ahead, _I32(0), _I32(3), _I32(1)])

    def _call(self, name: str, result: Any, operands: list[Any]) -> Any:
        kind, module = ir.FunctionType(result, [each.type for each in operands]), self._b.module
        return self._b.call(module.globals.get(name) or ir.Function(module, kind, name), operands)

    def _widen(self, bits: Any, dtype: torch.dtype) -> Any:
        b = self._b
        if dtype == torch.bfloat16:
            bits = b.shl(b.zext(bits, self._vector(_I32)), self.constant(_I32, 16))
        kind = ir.HalfType() if dtype == torch.float16 else _REALS.get(dtype, ir.FloatType())
        return b.fpext(b.bitcast(bits, self._vector(kind)), self._real)

    def _narrow(self, value: Any, dtype: torch.dtype) -> Any:
        """The value's bits in `dtype`, rounded as torch does: through float32, and to even."""
        b, word = self._b, functools.partial(self.constant, _I32)
        value = b.fptrunc(value, self._vector(_REALS.get(dtype, ir.FloatType())))
        if dtype == torch.float16:
            value = b.fptrunc(value, self._vector(ir.HalfType()))
        if dtype != torch.bfloat16:
            return b.bitcast(value, self._vector(_BITS[dtype]))
        bits = b.bitcast(value, self._vector(_I32))
        rounded = b.add(bits, b.add(b.and_(b.lshr(bits, word(16)), word(1)), word(0x7FFF)))
        rounded = b.select(b.fcmp_unordered("uno", value, value), word(0x7FC0 << 16), rounded)
        return b.trunc(b.lshr(rounded, word(16)), self._vector(_I16))
