"""Runs arithmetic over pieces of a bucket in one pass: as a compiled loop, or else with torch.

The arithmetic is a function of a `Frame`, from which it takes its operands by name. Torch is the
reference, and serves what the loop lacks: GPUs, 16-bit and complex parameters, strided tensors,
and operations that `symbols.py` cannot record.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gossip_mpi._engine import native, strides
from gossip_mpi._engine.flags import Flags
from gossip_mpi._engine.layout import Bucket, Piece
from gossip_mpi._engine.packing import BLOCK, Flat, Packed
from gossip_mpi._engine.symbols import Recording, Symbol
from gossip_mpi._engine.vector import Program
from gossip_mpi._ops.collectives import wide

_PLAIN = Tensor, torch.nn.Parameter


class Shaped(NamedTuple):
    """Gives, for each parameter, a tensor of its shape and most likely of this dtype."""

    of: Callable[[Tensor], Tensor]
    dtype: torch.dtype


# Finds an operand by its name. A flat one is as long as the bucket.
Columns = Callable[[Hashable], Flat | Shaped]


class Frame(Protocol):
    # Whether this makes one loop, in which every `read` gives the operand as it was at the start.
    fused: bool

    def read(self, name: Hashable, *, widened: bool = False) -> Tensor:
        """The operand in the bucket's dtype, or `widened` to at least float32."""

    def zeros(self) -> Tensor: ...

    def store(self, name: Hashable, value: Tensor) -> None:
        """Keeps what was done in place to `value`, which is what `read` gave."""

    def measure(self, name: Hashable, value: Tensor) -> None:
        """Takes the `Sums` of what was stored, where that needs no further pass."""

    def emit(self, name: Hashable, value: Tensor, *, compare: bool, final: bool = False) -> None:
        """Rounds a message into a flat operand, or compares it with that, and tests for finite.

        No later pass compares with a `final` one, which so needs no digest.
        """


class Pass:
    """A function, recorded once. Its operands must have the same dtypes in every `run`."""

    def __init__(self, function: Callable[[Frame], None], bucket: Bucket, columns: Columns) -> None:
        self._function, self._program = function, None
        if bucket.device.type != "cpu" or not native.computes(bucket.dtype):
            return
        frame = _Symbols()
        try:
            function(frame)  # type: ignore[arg-type]
        except Exception:  # If it is a mistake, real tensors will raise it again.
            return
        self._names, self._numbers = list(frame.places), frame.numbers
        self._measures = any(action == "measure" for _, _, action in frame.results)
        dtypes = [columns(name).dtype for name in self._names]
        if all(map(native.reads, dtypes)):
            nodes, results = tuple(frame.nodes), tuple(frame.results)
            self._program = Program(bucket.dtype, tuple(dtypes), nodes, results)

    def run(self, bucket: Bucket, pieces: list[Piece], columns: Columns, flags: Flags) -> None:
        if self._program:
            pieces = self._run_fused(self._program, pieces, columns, flags)
        for block in _blocks(bucket, pieces):
            self._function(_Tensors(bucket, block, columns, flags))

    def _run_fused(
        self, program: Program, pieces: list[Piece], columns: Columns, flags: Flags
    ) -> list[Piece]:
        """Returns the pieces that the loop cannot address."""
        # A loop that runs aside outlasts this call, and a tensor may get other memory meanwhile.
        held: list[Any] = [*map(columns, self._names)]
        operands, rows, params, others = [*map(_operand, held)], list[int](), [], []
        end = None
        for piece in pieces:
            # A loop needs no temporaries, so it takes the pieces of one parameter as one row.
            if end == (id(piece.param), piece.offset, piece.start):
                rows[-2 - len(operands)] += piece.length
            elif row := _row(piece, operands, held):
                rows += row
                params.append(piece.param)
            else:
                others.append(piece)
                continue
            end = id(piece.param), piece.offset + piece.length, piece.start + piece.length
        flags.run(
            partial(native.run, program, rows, self._numbers),
            held,
            params if self._measures else [],
        )
        return others


def _row(piece: Piece, operands: list[Any], held: list[Any]) -> list[int] | None:
    """Its length, its offset and its address in each operand, whose memory is added to `held`."""
    row, count = [piece.length, piece.offset], piece.param.numel()
    for give, base, dtype, size in operands:
        if not give:
            row.append(base + int(piece.start * size))
        elif addressable(tensor := give(piece.param), dtype, count):
            row.append(tensor.data_ptr() + piece.offset * size)
            held.append(tensor.untyped_storage())
        else:
            return None
    return row


def _operand(column: Flat | Shaped) -> tuple[Any, int, Any, Any]:
    """What gives its tensors or else its address, its dtype, and the bytes that a number takes."""
    if isinstance(column, Shaped):
        return column.of, 0, column.dtype, column.dtype.itemsize
    if isinstance(column, Packed):
        return None, column.data.data_ptr(), column.dtype, column.dtype.nbytes(BLOCK) / BLOCK
    return None, column.data_ptr(), column.dtype, column.itemsize


def addressable(tensor: Tensor, dtype: torch.dtype, count: int) -> bool:
    """Whether a loop finds so many of its numbers one after the other."""
    return (
        type(tensor) in _PLAIN
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.is_contiguous()
        and tensor.numel() >= count
    )


def _blocks(bucket: Bucket, pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Packs neighboring pieces, on the CPU only small ones. It costs copies, and saves launches."""
    block: list[Piece] = []
    on_cpu = bucket.device.type == "cpu"
    small, most = (bucket.limit // 8, bucket.limit) if on_cpu else (bucket.length, bucket.length)
    for piece in pieces:
        if block and not (
            max(piece.length, block[0].length) <= small
            and piece.start < block[-1].start + block[-1].length + bucket.align
            and piece.start + piece.length - block[0].start <= most
        ):
            yield block
            block = []
        block.append(piece)
    if block:
        yield block


class _Symbols(Recording):
    fused = True

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[Hashable, int] = {}
        self.results: list[tuple[int, int, str]] = []

    def read(self, name: Hashable, *, widened: bool = False) -> Symbol:
        return self.add("load", self._column(name))

    def zeros(self) -> Symbol:
        return Symbol(self, self.place(0))

    def store(self, name: Hashable, value: Symbol) -> None:
        if self.nodes[value.at] != ("load", self._column(name)):
            self.results.append((self._column(name), value.at, "store"))

    def measure(self, name: Hashable, value: Symbol) -> None:
        self.results += [(self._column(name), value.at, action) for action in ("measure", "mark")]

    def emit(self, name: Hashable, value: Symbol, *, compare: bool, final: bool = False) -> None:
        action = "compare" if compare else "final" if final else "emit"
        self.results.append((self._column(name), value.at, action))

    def _column(self, name: Hashable) -> int:
        return self.places.setdefault(name, len(self.places))


class _Tensors:
    fused = False

    def __init__(self, bucket: Bucket, block: list[Piece], columns: Columns, flags: Flags) -> None:
        self._bucket, self._block, self._columns, self._flags = bucket, block, columns, flags
        self._lengths = [piece.length for piece in block]
        # The pieces' lengths in a flat operand, each followed by that of its padding.
        self._padded = [n for length in self._lengths for n in (length, -length % bucket.align)]
        self._span = slice(block[0].start, block[0].start + sum(self._padded))

    def read(self, name: Hashable, *, widened: bool = False) -> Tensor:
        if isinstance(column := self._columns(name), Shaped):
            parts = strides.flattened(self._parts(column))
        else:
            span = column[self._span]
            flat = span.unpacked() if isinstance(span, Packed) else span
            parts = list(flat.split(self._padded)[::2]) if any(self._padded[1::2]) else [flat]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts)
        dtype = self._bucket.dtype
        return flat.to(self._bucket.device, wide(dtype) if widened else dtype)

    def zeros(self) -> Tensor:
        length = sum(self._lengths)
        return torch.zeros(length, dtype=self._bucket.dtype, device=self._bucket.device)

    def store(self, name: Hashable, value: Tensor) -> None:
        parts = self._parts(self._columns(name))
        if value.data_ptr() != parts[0].data_ptr():
            strides.copy_into(parts, value.split(self._lengths))

    def measure(self, name: Hashable, value: Tensor) -> None:
        self._flags.measured.incomplete.update(piece.param for piece in self._block)

    def emit(self, name: Hashable, value: Tensor, *, compare: bool, final: bool = False) -> None:
        column: Any = self._columns(name)
        out = column[self._span]
        if any(gaps := self._padded[1::2]):
            zeros = value.new_zeros(max(gaps))
            pairs = zip(value.split(self._lengths), gaps, strict=True)
            value = torch.cat([each for part, gap in pairs for each in (part, zeros[:gap])])
        if isinstance(out, Packed):
            into = Packed(torch.empty_like(out.data), out.dtype) if compare else out
            tested, rounded, out = value.float(), into.copy_(value).data, out.data
        else:
            tested = rounded = value.to(out.dtype) if compare else out.copy_(value)
        if not self._flags.wanted:
            return
        # A sum is finite only if every term is, and far cheaper than asking each.
        findings = [tested.sum(dtype=wide(tested.dtype))]
        if compare:
            findings.append((_as_bits(rounded) != _as_bits(out)).any())
        for finding in findings:
            if finding.is_cpu:
                self._flags.note(finding.item())
            else:
                self._flags.on_device.append(finding)

    def _parts(self, column: Any) -> list[Tensor]:
        return [piece.of(column.of(piece.param)) for piece in self._block]


def _as_bits(flat: Tensor) -> Tensor:
    return flat.view(
        {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(flat.itemsize, torch.int64)
    )
