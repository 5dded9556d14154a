"""Compiles a recording into one loop for this processor, with LLVM.

The loop reads each operand from memory once and writes each result once. Compiling takes
milliseconds, so nothing is cached on disk.
"""

from __future__ import annotations

import array
import ctypes
import functools
import operator
import os
import platform
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from gossip_mpi._engine.packing import BLOCK, Bits, Kind
from gossip_mpi._engine.vector import F64, I32, I64, REALS, WORDS, Body, Program

_LANES = 16
# Below this many numbers for each, another thread costs more than it gains.
_NUMBERS_PER_THREAD = 1 << 17
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 7)
# LLVM's context is global, and gradient hooks may run on other threads.
_compiling = threading.Lock()


def computes(dtype: torch.dtype) -> bool:
    return dtype in REALS and _may_run_new_code()


@functools.cache
def _may_run_new_code() -> bool:
    """systemd's MemoryDenyWriteExecute and SELinux can forbid it, and LLVM would not notice."""
    try:
        llvm.check_jit_execution()
    except OSError:
        return False
    return True


@functools.cache
def reads(dtype: Kind) -> bool:
    if dtype == torch.float16 and platform.machine() not in ("aarch64", "arm64"):
        # Without the instructions, LLVM would call a library that may be missing.
        return bool(llvm.get_host_cpu_features().get("f16c"))
    return dtype in WORDS or isinstance(dtype, Bits)


class Findings(NamedTuple):
    flags: int
    # Both have a sum for each thread in turn, and for each row.
    digests: Sequence[int]
    squares: Sequence[float]


def run(program: Program, rows: list[int], numbers: list[float]) -> Findings:
    """`rows` is a table, each row with a length, an offset and then the address of each column."""
    loop, width = _compiled(program)[0], 2 + len(program.columns)
    count = len(rows) // width
    parts = max(1, min(torch.get_num_threads(), sum(rows[::width]) // _NUMBERS_PER_THREAD))
    digests, squares = (array.array(kind, bytes(8 * parts * count)) for kind in "Qd")
    arrays = array.array("q", rows), array.array("d", numbers), digests, squares
    call = *(each.buffer_info()[0] for each in arrays), count, parts
    others = [_pool(torch.get_num_threads()).submit(loop, *call, part) for part in range(1, parts)]
    try:
        flags = loop(*call, 0)
    finally:
        # The other threads use the table and the tensors until they end.
        theirs = [other.result() for other in others]
    return Findings(functools.reduce(operator.or_, theirs, flags), digests, squares)


@functools.cache
def side_thread() -> ThreadPoolExecutor:
    """Runs loops in turn while the thread that has asked for them goes on, as a GPU does."""
    return ThreadPoolExecutor(1, "gossip-mpi-side")


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads - 1, "gossip-mpi-kernel")


# A forked child has none of its parent's threads: neither the pools', nor one that was compiling.
os.register_at_fork(after_in_child=_pool.cache_clear)
os.register_at_fork(after_in_child=side_thread.cache_clear)
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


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
    """`loop(table, numbers, digests, sums, rows, parts, part)` does that part of each row."""
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    function = ir.Function(module, ir.FunctionType(I32, [I64] * 7), "loop")
    table, numbers, digests, sums, rows, parts, part = function.args
    b = ir.IRBuilder(function.append_basic_block())

    def item(address: Any, index: Any, kind: Any) -> Any:
        return b.gep(b.inttoptr(address, kind.as_pointer()), [index])

    def repeat(first: Any, end: Any, stride: int, carried: Any, body: Any) -> Any:
        """A for loop that hands some values from each turn to the next, and returns the last."""
        before, (head, inside, after) = b.block, (function.append_basic_block() for _ in "123")
        b.branch(head)
        b.position_at_end(head)
        index, *values = phis = [b.phi(each.type) for each in (first, *carried)]
        b.cbranch(b.icmp_signed("<", index, end), inside, after)
        b.position_at_end(inside)
        following = b.add(index, I64(stride)), *body(index, *values)
        for phi, initial, then in zip(phis, (first, *carried), following, strict=True):
            phi.add_incoming(initial, before)
            phi.add_incoming(then, b.block)
        b.branch(head)
        b.position_at_end(after)
        return values

    count = sum(node[0] == "number" for node in program.nodes)
    given = [b.load(item(numbers, I64(i), F64)) for i in range(count)]
    width, after = 2 + len(program.columns), b.add(part, I64(1))
    packs = any(isinstance(kind, Bits) for kind in program.columns)
    lanes = BLOCK if packs else _LANES
    # For Arm, LLVM 20 crashes on a vector of a single float16.
    masks = packs or torch.float16 in program.columns

    def row(index: Any, flags: Any) -> Any:
        at = b.mul(index, I64(width))
        words = (b.load(item(table, b.add(at, I64(i)), I64)) for i in range(width))
        length, offset, *addresses = words
        blocks = b.sdiv(length, I64(lanes))
        first, tail = (b.mul(b.sdiv(b.mul(blocks, k), parts), I64(lanes)) for k in (part, after))
        # The last part takes what does not fill a vector: one by one, or as one block with a mask.
        end = b.select(b.icmp_signed("==", after, parts), length, tail)
        operands = offset, addresses, given
        bulk = Body(b, program, lanes, *operands)
        rest = Body(b, program, lanes if masks else 1, *operands, end if masks else None)
        digest, total = I64(0), F64(0)
        for body, start, stop in (bulk, first, tail), (rest, tail, end):
            nothing = body.constant(I32, 0), body.constant(I64, 0), body.constant(F64, 0)
            found, terms, squares = repeat(start, stop, body.lanes, nothing, body)
            flags = b.or_(flags, body.reduce("or", found))
            digest = b.add(digest, body.reduce("add", terms))
            total = b.fadd(total, body.reduce("fadd", squares))
        slot = b.add(b.mul(part, rows), index)
        b.store(digest, item(digests, slot, I64))
        b.store(total, item(sums, slot, F64))
        return (flags,)

    b.ret(*repeat(I64(0), rows, 1, (I32(0),), row))
    return module
