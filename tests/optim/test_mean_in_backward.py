"""Under `AverageGradients`, a loop sees and computes what it would under DistributedDataParallel.

The reference is a plain torch optimizer on all ranks' batches, on each rank by itself.
"""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gossip_mpi as gm
from gossip_mpi._engine import native
from gossip_mpi._job.runtime import world
from gossip_mpi._transport import streams
from tests.optim.table import ADAMW, assert_close, mlp, ours

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.ranks(3),
    pytest.mark.usefixtures("odd_ranks_write_aside"),
]

MODEL_BYTES = 8 * (7 * 24 + 25 * 20 + 21 * 3)


def loss(model, rank, step, part=0):
    draw = torch.Generator().manual_seed(1000 * rank + 10 * step + part)
    return (model(torch.randn(5, 6, generator=draw).double()) - 3 * rank).square().mean()


def clip(model):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def pair(**options):
    opt = ours("AverageGradients", (model := mlp()).parameters(), **options)
    expected = copy.deepcopy(model)
    return model, opt, expected, ADAMW(expected.parameters())


def step_on_all(model, opt, step, parts, weights=(1, 1, 1), edit=clip):
    """`parts` has each rank's number of batches. Returns what `edit` has."""
    model.zero_grad()
    for rank, (count, weight) in enumerate(zip(parts, weights, strict=True)):
        for part in range(count):
            (loss(model, rank, step, part) * weight / sum(weights)).backward()
    seen = edit(model)
    opt.step()
    return seen


@pytest.mark.parametrize("weights", [(1, 1, 1), (5, 1, 2)])
@pytest.mark.parametrize("no_sync", [False, True])
@pytest.mark.parametrize("parts", [(1, 1, 1), (2, 2, 2), (1, 3, 2), (2, 0, 1)])
def test_a_loop_that_clips(parts, no_sync, weights):
    model, opt, expected, plain = pair(data_weight=weights[gm.rank()], shared_memory=no_sync)
    count = parts[gm.rank()]
    for step in range(3):
        opt.zero_grad()
        for part in range(count):
            with opt.no_sync() if no_sync and part < count - 1 else contextlib.nullcontext():
                loss(model, gm.rank(), step, part).backward()
        norm = clip(model)
        opt.step()
        of_the_mean = step_on_all(expected, plain, step, parts, weights)
        if count == max(parts) or (no_sync and count):
            torch.testing.assert_close(norm, of_the_mean, atol=1e-12, rtol=0)
    assert_close(model, expected)


@pytest.fixture(params=["loop", "torch"])
def each_path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(native, "computes", lambda dtype: False)


EDITS = {
    "negate": torch.neg,
    "reverse": lambda grad: grad.flip(0),
    "nudge": lambda grad: grad * (1 + 1e-9),
}


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_two_passes_counts_though_it_keeps_the_norm(edit):
    model, opt, expected, _ = pair()
    for each, ranks in (model, [gm.rank()]), (expected, range(3)):
        (sum(loss(each, rank, 0) for rank in ranks) / len(ranks)).backward()
        for param in each.parameters():
            param.grad.data.copy_(EDITS[edit](param.grad))
        (sum(loss(each, rank, 0, 1) for rank in ranks) / len(ranks)).backward()
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(found.grad, wanted.grad, atol=1e-13, rtol=0)
    opt.step()


@pytest.mark.usefixtures("each_path")
def test_an_equal_copy_of_the_mean_is_no_edit():
    model, opt, expected, plain = pair()
    for part in range(1 + gm.rank()):
        loss(model, gm.rank(), 0, part).backward()
        for param in model.parameters():
            param.grad = param.grad.nan_to_num()
    opt.step()
    step_on_all(expected, plain, 0, (1, 2, 3), edit=id)
    assert_close(model, expected)


@pytest.mark.parametrize("order", ["abcd", "cdab", "bcda", "dcba"])
def test_gradients_that_are_overlapping_views_of_one_tensor(order):
    lengths = {"a": 10, "b": 30, "c": 40, "d": 40}
    params = {name: nn.Parameter(torch.zeros(lengths[name]).double()) for name in order}
    opt = ours("AverageGradients", params.values())
    a, b, c, d = (params[name] for name in "abcd")
    factors = torch.arange(40.0).double()
    total = torch.cat([a, b]) + c.view(40) + d.view(40)
    (total * factors * (1 + gm.rank())).sum().backward()
    for mean in torch.cat([a.grad, b.grad]), c.grad, d.grad:
        assert torch.equal(mean, 2 * factors)
    opt.step()


def test_auto_clips_the_mean_from_its_first_step():
    opt = ours("Auto", (model := mlp()).parameters())
    plain = ADAMW((expected := copy.deepcopy(model)).parameters())
    for step in range(2):
        opt.zero_grad()
        loss(model, gm.rank(), step).backward()
        clip(model)
        opt.step()
        step_on_all(expected, plain, step, (1, 1, 1))
    assert_close(model, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pass_sends_the_gradients_once_and_step_sends_none(reentrant):
    model, opt, *_ = pair(shared_memory=False)
    for _ in range(3):
        opt.zero_grad()
        hidden, before = torch.randn(5, 6).double().requires_grad_(), world().progress.bytes_sent
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=reentrant)
        hidden.sum().backward()
        during = world().progress.bytes_sent
        clip(model)
        opt.step()
    assert 1.3 < (during - before) / MODEL_BYTES < 1.5
    assert world().progress.bytes_sent - during < 100


@pytest.mark.parametrize("zeroes", [False, True])
@pytest.mark.parametrize("spoiled", [False, True])
def test_a_batch_that_one_rank_drops_after_backward_counts_for_nothing(spoiled, zeroes):
    model, opt, expected, plain = pair()
    for step in range(3):
        opt.zero_grad()
        drops = step == gm.rank()
        (loss(model, gm.rank(), step) * (torch.nan if drops and spoiled else 1)).backward()
        if drops:
            opt.zero_grad(set_to_none=not zeroes)
        opt.step()
        step_on_all(expected, plain, step, [rank != step for rank in range(3)], edit=id)
    assert_close(model, expected)


def test_passes_that_some_ranks_throw_away():
    model, opt, expected, plain = pair()
    for step in range(3):
        if step == gm.rank():
            loss(model, gm.rank(), 99).backward()
        opt.zero_grad()
        loss(model, gm.rank(), step).backward()
        clip(model)
        opt.step()
        step_on_all(expected, plain, step, (1, 1, 1))
    assert_close(model, expected)


def test_when_one_rank_overflows_all_skip_the_step_and_keep_one_scale():
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    model, opt, expected, plain = pair(grad_scaler=scaler, shared_memory=False)
    for step in range(5):
        opt.zero_grad()
        overflow = torch.inf if (step, gm.rank()) == (2, 1) else 1
        scaler.scale(loss(model, gm.rank(), step) * overflow).backward()
        scaler.unscale_(opt)
        clip(model)
        scaler.step(opt)
        scaler.update()
        if step != 2:
            step_on_all(expected, plain, step, (1, 1, 1))
    assert_close(model, expected)
    assert scaler.get_scale() == 512


def test_a_gradient_that_is_not_finite_names_its_rank():
    model, opt, *_ = pair()
    (loss(model, gm.rank(), 0) * (torch.nan if gm.rank() == 1 else 1)).backward()
    clip(model)
    with pytest.raises(gm.GossipError, match=r"rank 1 has .* not finite"):
        opt.step()
    world().raised = False


@pytest.mark.parametrize("joined", [False, True])
def test_two_optimizers_and_ranks_that_accumulate_differently(joined):
    model = mlp()
    first, second = (ours("AverageGradients", part.parameters()) for part in (model[0], model[1:]))
    plain, steps = (
        ADAMW((expected := copy.deepcopy(model)).parameters()),
        [3, 1 if joined else 3, 3],
    )
    with contextlib.ExitStack() as stack:
        for opt in (first, second) if joined else ():
            stack.enter_context(opt.join())
        for step in range(steps[gm.rank()]):
            model.zero_grad()
            for part in range(1 + gm.rank()):
                loss(model, gm.rank(), step, part).backward()
            second.step(), first.step()
    for step in range(3):
        parts = [(1 + rank) * (step < steps[rank]) for rank in range(3)]
        step_on_all(expected, plain, step, parts, edit=id)
    assert_close(model, expected)


def test_under_no_sync_a_rank_may_take_a_pass_alone():
    model, opt, *_ = pair()
    with opt.no_sync():
        if gm.rank() == 0:
            loss(model, 0, 0).backward()
    gm.barrier()
    assert (model[0].weight.grad is None) == (gm.rank() != 0)


def test_a_pass_in_a_cuda_graph_is_refused_unless_step_is_told_to_take_the_mean(monkeypatch):
    model, opt, expected, plain = pair(max_grad_norm=0.1)
    monkeypatch.setattr(streams, "is_capturing", lambda: True)
    with pytest.raises(gm.GossipError, match=r"CUDA graph.*no_sync.*max_grad_norm"):
        loss(model, gm.rank(), 0).backward()
    opt.zero_grad()
    with opt.no_sync():
        loss(model, gm.rank(), 0).backward()
    monkeypatch.undo()
    opt.step()
    step_on_all(expected, plain, 0, (1, 1, 1))
    assert_close(model, expected)
