"""Collective algorithms over flat host tensors, as tasks made of Isend and Irecv.

MPI's own collectives cannot say which rank they wait for, and know no bfloat16.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gossip_mpi._transport import streams
from gossip_mpi._transport.channel import Link, Steps
from gossip_mpi.errors import GossipError

# Before a call, ranks swap headers of two entries, each a call's description and a rank. MPI
# accepts a message that is too short silently, so no data moves before the headers agree.
_TEXT_BYTES = 380
_HEADER_BYTES = 2 * (_TEXT_BYTES + 4) + 1
# Up to this size latency outweighs bandwidth, and a tree beats sending to every rank.
_SMALL_BYTES = 1 << 16
# A GPU reduces this much of all parts together at a time, which bounds the memory that it needs.
_ON_DEVICE_BYTES = 1 << 25

# Reduces the ranks' parts, its first argument, into its second.
Reduction = Callable[[Sequence[Tensor], Tensor], None]
REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to add in: at least float32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _entry(description: str, rank: int) -> bytes:
    text = description.encode("ascii", "backslashreplace").replace(b"\0", b"\\0")
    if len(text) > _TEXT_BYTES:
        text = text[: _TEXT_BYTES - 20] + b"... " + hashlib.sha256(text).hexdigest()[:16].encode()
    return text.ljust(_TEXT_BYTES) + rank.to_bytes(4, "big")


def _header(first: bytes, second: bytes) -> bytes:
    """Two entries without their padding, which on a slow link would outweigh a small call."""
    texts = (entry[:_TEXT_BYTES].rstrip() for entry in (first, second))
    return first[_TEXT_BYTES:] + second[_TEXT_BYTES:] + b"\0".join(texts)


def _entries(received: bytearray) -> list[bytes]:
    """From a buffer of `_HEADER_BYTES` zeros, which a header has filled in part."""
    ranks, texts = (received[:4], received[4:8]), received[8:].split(b"\0")
    return [bytes(text.ljust(_TEXT_BYTES) + rank) for rank, text in zip(ranks, texts, strict=False)]


def _disagreement(*entries: bytes) -> GossipError:
    calls = sorted((int.from_bytes(e[_TEXT_BYTES:], "big"), e[:_TEXT_BYTES]) for e in entries)
    both = ", but ".join(f"rank {rank} is in {text.decode().strip()}" for rank, text in calls)
    return GossipError(
        f"{both}. Every rank must make the same calls in the same order, with the same shapes, "
        "dtypes and options."
    )


def extremes(link: Link, description: str) -> Steps:
    """Returns on every rank the headers that sort first and last. It is a barrier too."""
    rank, size = link.channel.world.rank, link.channel.world.size
    lowest = highest = _entry(description, rank)
    distance = 1
    while distance < size:
        theirs = bytearray(_HEADER_BYTES)
        yield [
            link.receive(theirs, (rank - distance) % size),
            link.send(_header(lowest, highest), (rank + distance) % size),
        ]
        low, high = _entries(theirs)
        lowest, highest = min(lowest, low), max(highest, high)
        distance *= 2
    return lowest, highest


def agree(link: Link, description: str) -> Steps:
    """Raises on every rank unless all give the same description."""
    lowest, highest = yield from extremes(link, description)
    if lowest[:_TEXT_BYTES] != highest[:_TEXT_BYTES]:
        raise _disagreement(lowest, highest)


def agree_with(link: Link, descriptions: dict[int, str]) -> Steps:
    """Swaps descriptions with each peer, and returns an error for each whose own differs."""
    mine = {peer: _entry(text, link.channel.world.rank) for peer, text in descriptions.items()}
    headers = {peer: bytearray(_HEADER_BYTES) for peer in mine}
    yield [link.receive(header, peer) for peer, header in headers.items()] + [
        link.send(_header(mine[peer], mine[peer]), peer) for peer in headers
    ]
    return {
        peer: _disagreement(mine[peer], entry)
        for peer, header in headers.items()
        for entry in _entries(header)
        if entry[:_TEXT_BYTES] != mine[peer][:_TEXT_BYTES]
    }


def swap(link: Link, x: Tensor, destinations: Iterable[int], inbox: dict[int, Tensor]) -> Steps:
    yield [link.receive(into, peer) for peer, into in inbox.items()] + [
        link.send(x, peer) for peer in destinations
    ]


def gather(link: Link, x: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> Steps:
    """Returns each source's tensor, whose first dimension may differ from ours."""
    shapes = {peer: torch.empty(x.dim(), dtype=torch.int64, device="cpu") for peer in sources}
    yield from swap(
        link, torch.tensor(x.shape, dtype=torch.int64, device="cpu"), destinations, shapes
    )
    inbox = {peer: x.new_empty(shape.tolist()) for peer, shape in shapes.items()}
    yield from swap(link, x, destinations, inbox)
    return inbox


def _tree(link: Link, root: int) -> tuple[list[int], list[int]]:
    """This rank's parent (none at the root) and children in a binomial tree."""
    size = link.channel.world.size
    place = (link.channel.world.rank - root) % size
    span = place & -place or size
    children = [place + (1 << k) for k in range((span - 1).bit_length())]
    parent = [(place - span + root) % size] if place else []
    return parent, [(child + root) % size for child in children if child < size]


def broadcast(link: Link, x: Tensor, root: int) -> Steps:
    """Overwrites x with the root's."""
    parent, children = _tree(link, root)
    yield [link.receive(x, peer) for peer in parent]
    yield [link.send(x, peer) for peer in reversed(children)]


def reduce(parts: Sequence[Tensor], op: str, out: Tensor, count: int) -> None:
    total = out if out.dtype == wide(out.dtype) else torch.empty_like(out, dtype=torch.float32)
    first, *others = parts
    # A copy is one more pass over memory, so it is made only to widen.
    so_far = first if others and first.dtype == total.dtype else total.copy_(first)
    for part in others:
        so_far = REDUCTIONS[op](so_far, part, out=total)
    if op == "mean":
        total /= count
    out.copy_(total)


def reduction(op: str) -> Reduction:
    return lambda parts, out: reduce(parts, op, out, len(parts))


def on_device(device: torch.device | None, op: Reduction) -> Reduction:
    """Has a GPU do the arithmetic on host tensors. The thread that runs it waits for the result."""
    if device is None or device.type == "cpu":
        return op

    def there(parts: Sequence[Tensor], out: Tensor) -> None:
        length = max(1, _ON_DEVICE_BYTES // len(parts) // out.itemsize)
        with streams.using(streams.side(device, streams.REDUCE)):
            for into, *terms in zip(*(each.split(length) for each in (out, *parts)), strict=True):
                result = torch.empty_like(into, device=device)
                op([term.to(device) for term in terms], result)
                into.copy_(result)

    return there


def reduce_shard(
    link: Link, members: Sequence[int], x: Tensor, op: Reduction, out: Tensor, inbox: Tensor
) -> Steps:
    """Reduces this member's shard of x into its shard of `out`, in rank order, and returns it.

    `inbox` holds at least len(x) + len(members) numbers.
    """
    rank = link.channel.world.rank
    shards = dict(zip(members, x.tensor_split(len(members)), strict=True))
    length = len(shards[rank])
    parts = {peer: inbox[i * length : (i + 1) * length] for i, peer in enumerate(members)}
    parts[rank] = shards[rank]
    others = _others(members, rank)
    yield [link.receive(parts[peer], peer) for peer in others] + [
        link.send(shards[peer], peer) for peer in others
    ]
    mine = out.tensor_split(len(members))[members.index(rank)]
    yield lambda: op(list(parts.values()), mine)
    return mine


def share_shards(link: Link, members: Sequence[int], out: Tensor) -> Steps:
    """Fills `out` with every member's shard of it."""
    rank = link.channel.world.rank
    shards = dict(zip(members, out.tensor_split(len(members)), strict=True))
    mine = shards.pop(rank)
    yield from swap(link, mine, _others(members, rank), shards)


def _others(members: Sequence[int], rank: int) -> list[int]:
    # Each begins with its successor, so that all do not send to one rank at once.
    place = members.index(rank)
    return [*members[place + 1 :], *members[:place]]


def allreduce(link: Link, x: Tensor, op: str, device: torch.device | None = None) -> Steps:
    """Returns the reduction of a flat tensor, with the same bits on every rank.

    `device` does the arithmetic, unless the tensor is small.
    """
    size = link.channel.world.size
    out = torch.empty_like(x)
    if x.nbytes > _SMALL_BYTES:
        spare = x.new_empty(len(x) + size)
        yield from reduce_shard(link, range(size), x, on_device(device, reduction(op)), out, spare)
        yield from share_shards(link, range(size), out)
        return out
    parent, children = _tree(link, 0)
    total = torch.empty_like(x, dtype=wide(x.dtype))
    inbox = {peer: torch.empty_like(total) for peer in children}
    yield from swap(link, x, (), inbox)
    reduce([x, *inbox.values()], op, total, 1 if parent else size)
    yield from swap(link, total, parent, {})
    out.copy_(total)
    yield from broadcast(link, out, 0)
    return out


def pull(
    own: Tensor, sources: Sequence[tuple[float, Tensor]], out: Tensor, spare: Tensor
) -> Tensor:
    """Wz − z as Σ w(z_j − z), which is exactly zero where agents agree, in the dtype of `out`."""
    if not sources:
        return out.zero_()
    for number, (weight, theirs) in enumerate(sources):
        difference = spare if number else out
        if theirs.dtype == out.dtype:
            torch.sub(theirs, own, out=difference)
        else:
            difference.copy_(theirs).sub_(own)
        if number:
            out.add_(difference, alpha=weight)
        else:
            out.mul_(weight)
    return out


def weighted_sum(terms: Sequence[tuple[float, Tensor]]) -> Tensor:
    """A new tensor like the first. What has the weight 0 is left out, even if it is not finite."""
    first = terms[0][1]
    total = torch.zeros_like(first, dtype=wide(first.dtype))
    for weight, tensor in terms:
        if weight:
            total.add_(tensor.to(total.device), alpha=1 if weight == 1 else weight)
    return total.to(first.dtype)
