"""The body of a compiled loop: a recording as LLVM's instructions, for several numbers at once."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from gossip_mpi._engine.packing import BLOCK, LEAST_SCALE, PARTS, Bits, Kind
from gossip_mpi._engine.symbols import Node

# The bits of a loop's result.
NOT_FINITE, DIFFERS = 1, 2

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
_F32, F64 = ir.FloatType(), ir.DoubleType()
REALS = {torch.float32: _F32, torch.float64: F64}
WORDS = {torch.float16: I16, torch.bfloat16: I16, torch.float32: I32, torch.float64: I64}
_EXPONENTS = {
    torch.float16: 0x1F << 10,
    torch.bfloat16: 0xFF << 7,
    torch.float32: 0xFF << 23,
    torch.float64: 0x7FF << 52,
}
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_ORDERS = {"maximum": ">", "minimum": "<"}
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs"}
# The processor's own prefetching stops at each page, and falls behind with so many columns.
_PREFETCH_BYTES, _CACHE_LINE = 2048, 64
# Adding this to a small float32 rounds it to an integer, which is then in the lowest bits.
_ROUNDER = 1.5 * 2**23
# Odd numbers whose bits have no pattern: the fractions of the golden ratio and of the root of 3.
_SCATTER, _STIR = 0x9E3779B9, 0xBB67AE85


class Program(NamedTuple):
    # The dtype of the arithmetic, and that of each column: a run of numbers in memory.
    dtype: torch.dtype
    columns: tuple[Kind, ...]
    nodes: tuple[Node, ...]
    # A column, its node, and an action: "store", "final" (store and test for finite), "emit" (and
    # digest), "compare" (test and digest), "measure" (sum the squares) or "mark" (digest, wherever
    # the tensor lies). A packed column is small, so "compare" reads it in place of a digest.
    results: tuple[tuple[int, int, str], ...]


class Body:
    def __init__(
        self,
        builder: Any,
        program: Program,
        lanes: int,
        offset: Any,
        addresses: list[Any],
        numbers: list[Any],
        end: Any = None,
    ) -> None:
        """The row begins at `offset` in its tensor. Lanes at and beyond `end` are left out."""
        self._b, self._program, self.lanes, self._addresses = builder, program, lanes, addresses
        self._real, self._offset, self._end = self._vector(REALS[program.dtype]), offset, end
        self._numbers = [self._spread(builder.fptrunc(n, self._real.element)) for n in numbers]

    def __call__(self, index: Any, flags: Any, digest: Any, squares: Any) -> tuple[Any, ...]:
        b, columns, values = self._b, self._program.columns, []
        self._index, self._flags, self._mask = index, flags, None
        if self._end:
            left = self._spread(b.trunc(b.sub(self._end, index), I32))
            self._mask = b.icmp_signed("<", self._vector(I32)(list(range(self.lanes))), left)
        elif self.lanes > 1:
            self._prefetch()
        # All loads come before all stores, so a result may overwrite an operand.
        for name, *operands in self._program.nodes:
            if name == "load":
                kind, address = columns[operands[0]], self._address(*operands)
                if isinstance(kind, Bits):
                    values.append(self._unpack(address, kind))
                else:
                    values.append(self._widen(self._load(address, WORDS[kind]), kind))
            elif name == "number":
                values.append(self._numbers[operands[0]])
            else:
                values.append(self._apply(name, [values[place] for place in operands]))
        for column, node, action in self._program.results:
            value, kind, address = values[node], columns[column], self._address(column)
            if self._mask:
                value = b.select(self._mask, value, self._real(None))
            if action == "measure":
                value = b.fpext(value, squares.type)
                squares = b.fadd(squares, b.fmul(value, value))
                continue
            if isinstance(kind, Bits):
                self._pack(value, address, kind, compare=action == "compare")
                continue
            bits = self._narrow(value, kind)
            if action == "mark":
                place = b.mul(b.add(self._offset, index), I64(kind.itemsize))
                digest = b.add(digest, self._digest(bits, b.trunc(place, I32)))
                continue
            if action != "store":
                self._test_finite(bits, kind)
            if action in ("emit", "compare"):
                digest = b.add(digest, self._digest(bits, b.ptrtoint(address, I32)))
            if action != "compare":
                self._store(bits, address)
        return self._flags, digest, squares

    def constant(self, kind: Any, value: float) -> Any:
        return self._vector(kind)([value] * self.lanes)

    def reduce(self, name: str, vector: Any) -> Any:
        function, kind = f"llvm.vector.reduce.{name}.{_name(vector.type)}", vector.type.element
        return self._call(function, kind, [kind(0), vector] if name == "fadd" else [vector])

    def _vector(self, kind: Any) -> Any:
        return ir.VectorType(kind, self.lanes)

    def _spread(self, number: Any) -> Any:
        empty = self._vector(number.type)(None)
        first = self._b.insert_element(empty, number, I32(0))
        return self._b.shuffle_vector(first, empty, self.constant(I32, 0))

    def _address(self, column: int) -> Any:
        b, kind = self._b, self._program.columns[column]
        if isinstance(kind, Bits):
            offset = b.mul(b.udiv(self._index, I64(BLOCK)), I64(kind.nbytes(BLOCK)))
        else:
            offset = b.mul(self._index, I64(kind.itemsize))
        return b.gep(b.inttoptr(self._addresses[column], I8.as_pointer()), [offset])

    def _pointer(self, address: Any, kind: Any, offset: int = 0) -> Any:
        return self._b.bitcast(self._b.gep(address, [I64(offset)]), kind.as_pointer())

    def _load(self, address: Any, word: Any) -> Any:
        pointer = self._pointer(address, kind := self._vector(word))
        if not self._mask:
            return self._b.load(pointer, align=1)
        operands = [pointer, I32(1), self._mask, kind(None)]
        return self._call(f"llvm.masked.load.{_name(kind)}.p0", kind, operands)

    def _store(self, bits: Any, address: Any) -> None:
        pointer = self._pointer(address, bits.type)
        if self._mask:
            operands = [bits, pointer, I32(1), self._mask]
            self._call(f"llvm.masked.store.{_name(bits.type)}.p0", ir.VoidType(), operands)
        else:
            self._b.store(bits, pointer, align=1)

    def _flag(self, condition: Any, bit: int) -> None:
        found = self._b.select(condition, self.constant(I32, bit), self.constant(I32, 0))
        self._flags = self._b.or_(self._flags, found)

    def _test_finite(self, bits: Any, dtype: torch.dtype) -> None:
        exponent = self.constant(bits.type.element, _EXPONENTS[dtype])
        self._flag(self._b.icmp_unsigned("==", self._b.and_(bits, exponent), exponent), NOT_FINITE)

    def _digest(self, bits: Any, place: Any) -> Any:
        """Terms of a sum, so threads may share the work in any way. Each depends on its place.

        A term changes whenever one 32-bit word does. Several changes cancel only by a rare chance.
        """
        b, word, width = self._b, functools.partial(self.constant, I32), bits.type.element.width
        lanes = self._vector(I32)([i * width // 8 * _SCATTER % 2**32 for i in range(self.lanes)])
        key = b.add(self._spread(b.mul(place, I32(_SCATTER))), lanes)
        halves = [b.lshr(bits, self.constant(I64, 32)), bits] if width == 64 else [bits]
        total = self.constant(I64, 0)
        for half in halves:
            key = b.add(key, word(4 * _SCATTER % 2**32))
            stirred = b.xor((b.trunc if width == 64 else b.zext)(half, key.type), key)
            # With a single turn, changes of sign could cancel.
            for _ in range(2):
                stirred = b.mul(b.xor(stirred, b.lshr(stirred, word(16))), word(_STIR))
            factors = b.xor(stirred, b.lshr(stirred, word(15))), b.or_(key, word(1))
            total = b.add(total, b.mul(*(b.zext(each, total.type) for each in factors)))
        return b.select(self._mask, total, self.constant(I64, 0)) if self._mask else total

    def _apply(self, name: str, operands: list[Any]) -> Any:
        if name in _INSTRUCTIONS:
            return getattr(self._b, _INSTRUCTIONS[name])(*operands)
        if name in _ORDERS:
            # LLVM's own, which also pass NaN on, abort llvmlite 0.44 on x86.
            b, (first, second) = self._b, operands
            wins = b.fcmp_ordered(_ORDERS[name], first, second)
            return b.select(b.or_(wins, b.fcmp_unordered("uno", first, first)), first, second)
        function = f"llvm.{_INTRINSICS.get(name, name)}.{_name(self._real)}"
        return self._call(function, self._real, operands)

    def _prefetch(self) -> None:
        unread = {column for column, _, action in self._program.results if action == "compare"}
        for column, kind in enumerate(self._program.columns):
            if column in unread and not isinstance(kind, Bits):
                continue
            size = kind.nbytes(BLOCK) if isinstance(kind, Bits) else self.lanes * kind.itemsize
            for line in range(0, size, _CACHE_LINE):
                ahead = self._pointer(self._address(column), I8, _PREFETCH_BYTES + line)
                # For reading, into all levels of the data cache.
                self._call("llvm.prefetch.p0", ir.VoidType(), [ahead, I32(0), I32(3), I32(1)])

    def _call(self, name: str, result: Any, operands: list[Any]) -> Any:
        kind, module = ir.FunctionType(result, [each.type for each in operands]), self._b.module
        return self._b.call(module.globals.get(name) or ir.Function(module, kind, name), operands)

    def _widen(self, bits: Any, dtype: torch.dtype, real: Any = None) -> Any:
        b = self._b
        if dtype == torch.bfloat16:
            bits = b.shl(b.zext(bits, self._vector(I32)), self.constant(I32, 16))
        kind = ir.HalfType() if dtype == torch.float16 else REALS.get(dtype, _F32)
        return b.fpext(b.bitcast(bits, self._vector(kind)), real or self._real)

    def _narrow(self, value: Any, dtype: torch.dtype) -> Any:
        """The value's bits in `dtype`, rounded as torch does: through float32, and to even."""
        b, word = self._b, functools.partial(self.constant, I32)
        value = b.fptrunc(value, self._vector(REALS.get(dtype, _F32)))
        if dtype == torch.float16:
            value = b.fptrunc(value, self._vector(ir.HalfType()))
        if dtype != torch.bfloat16:
            return b.bitcast(value, self._vector(WORDS[dtype]))
        bits = b.bitcast(value, self._vector(I32))
        rounded = b.add(bits, b.add(b.and_(b.lshr(bits, word(16)), word(1)), word(0x7FFF)))
        rounded = b.select(b.fcmp_unordered("uno", value, value), word(0x7FC0 << 16), rounded)
        return b.trunc(b.lshr(rounded, word(16)), self._vector(I16))

    def _unpack(self, address: Any, kind: Bits) -> Any:
        """As `Packed.unpacked`, for one block."""
        b, floats = self._b, self._vector(_F32)
        scale = self._spread(b.load(self._pointer(address, I16), align=1))
        stored = ir.VectorType(I8, BLOCK * kind.bits // 8)
        codes = b.load(self._pointer(address, stored, 2), align=1)
        if kind.bits < 8:
            places = [divmod(lane, stored.count) for lane in range(BLOCK)]
            codes = b.shuffle_vector(codes, codes, self._vector(I32)([at for _, at in places]))
            codes = b.shl(codes, self._vector(I8)([8 - kind.bits * (i + 1) for i, _ in places]))
        numbers = b.ashr(b.sext(codes, self._vector(I32)), self.constant(I32, 8 - kind.bits))
        numbers = b.or_(numbers, self.constant(I32, 1)) if kind.bits == 1 else numbers
        product = b.fmul(b.sitofp(numbers, floats), self._widen(scale, torch.bfloat16, floats))
        return b.fpext(product, self._real)

    def _pack(self, value: Any, address: Any, kind: Bits, *, compare: bool) -> None:
        """As `Packed.copy_`, for one block."""
        b, floats = self._b, self._vector(_F32)
        bits = self._narrow(value, torch.float32)
        self._test_finite(bits, torch.float32)
        # Without their signs, floats are ordered as their bits are, with NaN on top.
        sizes = b.and_(bits, self.constant(I32, 0x7FFFFFFF))
        peak = b.bitcast(self.reduce("umax", sizes), _F32)
        if kind.bits <= 2:
            scales, codes = self._signs(bits, b.bitcast(sizes, floats), self._at_least(peak), kind)
        else:
            scale = self._at_least(b.fdiv(peak, _F32(kind.largest)))
            scales = self._narrow(self._spread(scale), torch.bfloat16)
            ratios = b.fdiv(b.bitcast(bits, floats), self._widen(scales, torch.bfloat16, floats))
            codes = self._rounded(ratios)
        codes = b.trunc(codes, self._vector(I8))
        if kind.bits < 8:
            count = BLOCK * kind.bits // 8
            low, order = (
                b.and_(codes, self.constant(I8, 2**kind.bits - 1)),
                ir.VectorType(I32, count),
            )
            codes = ir.VectorType(I8, count)(None)
            for first in range(0, BLOCK, count):
                more = b.shuffle_vector(low, low, order(list(range(first, first + count))))
                codes = b.or_(codes, b.shl(more, more.type([first // count * kind.bits] * count)))
        for offset, part in (0, b.extract_element(scales, I32(0))), (2, codes):
            pointer = self._pointer(address, part.type, offset)
            if compare:
                differs = b.icmp_unsigned("!=", part, b.load(pointer, align=1))
                self._flag(self.reduce("or", differs) if offset else differs, DIFFERS)
            else:
                b.store(part, pointer, align=1)

    def _signs(self, bits: Any, sizes: Any, peak: Any, kind: Bits) -> tuple[Any, Any]:
        """As `packing._signs_of`. With 1 bit, a code is −1 for a negative number and else 0."""
        b, word = self._b, functools.partial(self.constant, I32)
        kept = b.fcmp_unordered("!=", sizes, self.constant(_F32, 0))
        parts = b.fmul(b.fdiv(sizes, self._spread(peak)), self.constant(_F32, PARTS))
        sizes = b.and_(self._rounded(parts), word(2 * PARTS - 1))
        if kind.bits == 2:
            limit = self._spread(b.mul(self.reduce("add", sizes), I32(3)))
            kept = b.icmp_signed(">", b.mul(sizes, word(4 * BLOCK)), limit)
        kept = b.zext(kept, sizes.type)
        count, total, squares = (
            b.sitofp(self.reduce("add", each), _F32)
            for each in (kept, b.mul(kept, sizes), b.mul(sizes, sizes))
        )
        count, total = self._at_least(count, 1), self._at_least(total, 1)
        whole, cap = b.fdiv(squares, total), b.fdiv(b.fmul(total, _F32(1.5)), count)
        scale = b.select(b.fcmp_ordered("<", whole, cap), whole, cap)
        scale = self._spread(b.fmul(scale, b.fdiv(peak, _F32(PARTS))))
        negative = b.ashr(bits, word(31))
        codes = b.mul(b.or_(negative, word(1)), kept) if kind.bits == 2 else negative
        return self._narrow(scale, torch.bfloat16), codes

    def _rounded(self, floats: Any) -> Any:
        """Words whose lowest bits are the nearest integers."""
        shifted = self._b.fadd(floats, self.constant(_F32, _ROUNDER))
        return self._b.bitcast(shifted, self._vector(I32))

    def _at_least(self, number: Any, least: float = LEAST_SCALE) -> Any:
        return self._b.select(self._b.fcmp_ordered("<", number, _F32(least)), _F32(least), number)


def _name(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"
