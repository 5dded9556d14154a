"""The compiled loop gives torch's values, bit for bit."""

import itertools
from math import inf, nan

import pytest
import torch

from gossip_mpi._engine import native, symbols
from gossip_mpi._engine.flags import Flags
from gossip_mpi._engine.kernels import Pass
from gossip_mpi._engine.layout import Entry, Layout
from gossip_mpi._engine.packing import BLOCK, Bits, Packed

SPECIAL = 0.0, -0.0, 1.0, -3.0, inf, -inf, nan, 1e-40, 3e38
OPERATIONS = {
    "add": [lambda a, b, c: a + b + 0.1, lambda a, b, c: torch.add(0.1 + a, b, alpha=0.3, out=c)],
    "sub": [lambda a, b, c: 0.1 - a - b, lambda a, b, c: a.sub_(b, alpha=0.3).sub(0.7)],
    "mul": [lambda a, b, c: 0.3 * a * b, lambda a, b, c: a.mul_(torch.tensor(0.3))],
    "div": [lambda a, b, c: a / b / 0.3, lambda a, b, c: 0.3 / a],
    "neg": [lambda a, b, c: -a],
    "abs": [lambda a, b, c: abs(a)],
    "sqrt": [lambda a, b, c: a.sqrt()],
    "square": [lambda a, b, c: torch.square(a)],
    "maximum": [lambda a, b, c: a.maximum(b)],
    "minimum": [lambda a, b, c: torch.minimum(a, b)],
    "clamp": [
        lambda a, b, c: a.clamp(-0.3, 0.2),
        lambda a, b, c: a.clamp_(max=0.2),
        lambda a, b, c: torch.clamp(a, b, c),
    ],
    "clone": [lambda a, b, c: a.clone().zero_().add_(a).add_(b.fill_(2)).add_(c.copy_(a))],
    "lerp": [lambda a, b, c, w=w: a.lerp_(b, w) for w in (0, 0.1, 0.9, 1)],
    "addcmul": [lambda a, b, c: a.addcmul(b, c), lambda a, b, c: a.addcmul_(b, c, value=0.3)],
    "addcdiv": [lambda a, b, c: a.addcdiv_(b, c, value=-0.3)],
}
UNRECORDABLE = [
    lambda a, b, c: a.exp(),
    lambda a, b, c: a**2,
    lambda a, b, c: torch.where(a > b, a, c),
    lambda a, b, c: a * (a == b),
    lambda a, b, c: torch.div(a, b, rounding_mode="floor"),
    lambda a, b, c: a.lerp(b, c),
    lambda a, b, c: a * torch.ones(1),
    lambda a, b, c: a.to(torch.bfloat16).to(a.dtype),
]


def operands(dtype, count=300):
    """Every triple of special numbers, between random ones."""
    random = torch.randn(3, count, dtype=dtype, generator=torch.Generator().manual_seed(0))
    special = torch.tensor([*itertools.product(SPECIAL, repeat=3)], dtype=dtype).T
    return torch.cat([random[:, 7:], special, random[:, :7]], dim=1)


def through_a_pass(function, rows, dtype, out, compare=False):
    """Emits the function of the rows into `out`. Says whether it was compiled, with the flags."""

    def compute(frame):
        frame.emit("z", function(*map(frame.read, range(len(rows)))), compare=compare)

    (bucket,) = Layout([Entry(torch.empty(len(out), dtype=dtype), 0)], whole=True).buckets
    columns = {"z": out, **dict(enumerate(rows.clone()))}.__getitem__
    compiled = Pass(compute, bucket, columns)
    compiled.run(bucket, bucket.pieces, columns, flags := Flags())
    return compiled._program is not None, flags


def assert_same(found, expected, rtol=0):
    torch.testing.assert_close(found, expected, atol=0, rtol=rtol, equal_nan=True)


def test_every_operation_is_tried():
    assert OPERATIONS.keys() == symbols._OPERATIONS.keys()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name, dtype):
    out = torch.empty_like((rows := operands(dtype))[0])
    for function in OPERATIONS[name]:
        assert through_a_pass(function, rows, dtype, out)[0]
        # The loop's square root is rounded correctly, and torch's only nearly.
        assert_same(out, function(*rows.clone()), torch.finfo(dtype).eps * (name == "sqrt"))


@pytest.mark.parametrize("function", UNRECORDABLE)
def test_what_cannot_be_recorded_is_left_to_torch(function):
    out = torch.empty_like((rows := operands(torch.float32))[0])
    assert not through_a_pass(function, rows, rows.dtype, out)[0]
    assert_same(out, function(*rows))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_and_the_ties_between_them(narrow, dtype):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(narrow)
    wide = torch.empty(len(every), dtype=dtype)
    assert through_a_pass(torch.clone, every[None], dtype, wide)[0] == native.reads(narrow)
    assert_same(wide, every.to(dtype))

    ties = wide[1:] / 2 + wide[:-1] / 2
    near = [ties.nextafter(torch.full_like(ties, end)) for end in (-inf, inf)]
    values = torch.cat([wide, ties, *near, operands(dtype)[0], torch.tensor([65519.9, 65520])])
    through_a_pass(torch.clone, values[None], dtype, out := torch.empty_like(values, dtype=narrow))
    assert_same(out, values.to(narrow))
    assert torch.equal(out.signbit() & ~out.isnan(), values.signbit() & ~values.isnan())


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(native, "_NUMBERS_PER_THREAD", 8)


@pytest.mark.parametrize("wire", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 47, 48, 101])
def test_each_place_is_written_tested_and_compared(length, wire, three_threads):
    rows, memory = torch.rand(1, length), torch.full([length + 2], 7, dtype=wire)

    written = through_a_pass(torch.neg, rows, rows.dtype, memory[1:-1])[1]

    def compared(rows):
        found = through_a_pass(torch.neg, rows, rows.dtype, memory[1:-1], compare=True)[1]
        return found.finite, found.repeats(written)

    assert written.finite and compared(rows) == (True, True)
    for place in range(length):
        for value in 2.0, inf, nan:
            changed = rows.index_fill(1, torch.tensor(place), value)
            assert compared(changed) == (value == 2, False)
    assert memory.tolist() == [7, *(-rows[0]).to(wire).tolist(), 7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("pattern", ["ones", "two values", "random"])
def test_edits_that_keep_sums_and_norms_change_the_digest(pattern, dtype):
    real = torch.promote_types(dtype, torch.float32)
    x = operands(real, 4096)[0, :4000].to(dtype).to(real)
    x = {"ones": torch.ones_like(x), "two values": x.sign(), "random": x}[pattern]
    out, places = torch.empty_like(x, dtype=dtype), torch.arange(len(x))
    edits = [x, -x, x / 2, x.flip(0), x.sort().values, x * 0]
    for gap in 1, 2, 16, 32, 1024:
        edits += [x.roll(gap), torch.where(places % (2 * gap) < gap, x, -x)]
        edits += [x * (1 - 2 * ((places == i) | (places == i + gap))) for i in range(40)]
    digests = {through_a_pass(torch.clone, edit[None], real, out)[1]._digest for edit in edits}
    assert len(digests) == len({edit.numpy().tobytes() for edit in edits})


def test_a_digest_is_the_same_on_any_number_of_threads(request):
    rows, out = torch.rand(1, 1001), torch.empty(1001)
    written = through_a_pass(torch.neg, rows, rows.dtype, out)[1]
    request.getfixturevalue("three_threads")
    assert through_a_pass(torch.neg, rows, rows.dtype, out, compare=True)[1].repeats(written)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bits", [Bits(8), Bits(4), Bits(2), Bits(1)])
@pytest.mark.parametrize("length", [1, 63, 64, 65, 500])
def test_packing_gives_torchs_bytes_and_can_be_repeated(length, bits, dtype, three_threads):
    padded = length + -length % BLOCK
    (bucket,) = Layout(
        [Entry(torch.empty(length, dtype=dtype), 0)], whole=True, align=BLOCK
    ).buckets

    def copy(source, target, compare=False):
        def compute(frame):
            frame.emit("z", frame.read("x", widened=True), compare=compare)

        columns = {"x": source, "z": target}.__getitem__
        compiled = Pass(compute, bucket, columns)
        compiled.run(bucket, bucket.pieces, columns, flags := Flags())
        assert compiled._program
        return flags.finite, not flags.repeats(Flags())

    def blank():
        return Packed(torch.zeros(bits.nbytes(padded), dtype=torch.uint8), bits)

    x = torch.zeros(padded, dtype=dtype)
    x[:length] = operands(dtype, 600)[0, :length] * torch.logspace(-9, 9, length)
    x[BLOCK : 2 * BLOCK] = 0
    packed = blank()
    assert copy(x, packed) == copy(x, packed, compare=True) == (True, False)
    assert torch.equal(packed.data, blank().copy_(x).data)
    # With 1 bit a zero gets a sign too.
    errors = (packed.unpacked() - x) * ((x != 0) | (bits.bits > 1))
    blocks, errors = x.view(-1, BLOCK), errors.view(-1, BLOCK)
    # Feeding the error back needs it to be smaller than what was sent.
    assert (errors.double().norm(dim=1) <= 0.99 * blocks.double().norm(dim=1)).all()
    if bits.bits > 2:
        assert (errors.abs() <= 0.51 * blocks.abs().amax(1, keepdim=True) / bits.largest).all()
    copy(packed, numbers := torch.zeros_like(x))
    known = length if bits.bits == 1 else padded
    assert_same(numbers[:known], packed.unpacked()[:known].to(dtype))
    assert_same(blank().copy_(numbers).unpacked(), packed.unpacked())
    for value in inf, nan, 1e30:
        x[length - 1] = value
        assert copy(x, packed, compare=True) == (value == 1e30, True)
