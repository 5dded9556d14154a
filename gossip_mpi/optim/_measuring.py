"""Finds out what `Auto` chooses by."""

import time
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gossip_mpi._engine import low_rank
from gossip_mpi._ops import everyone, ring, whole_model
from gossip_mpi._step import drift, rate, survey
from gossip_mpi._step.step_watch import StepWatch
from gossip_mpi._step.stepper import Stepper
from gossip_mpi._step.team import Ranks
from gossip_mpi.optim import _isotropic
from gossip_mpi.optim._advice import Measurements
from gossip_mpi.optim._wrappers import needs_closure
from gossip_mpi.rule import Agent

# Adam moves a weight by about its rate. From scratch that is a hundredth of its size, or more.
_GENTLE = 3e-3


def measure(stepper: Stepper, ranks: Ranks, watch: StepWatch, *, heeds_skew: bool) -> Measurements:
    """Every rank calls this, and gets the same."""
    inner = stepper.local.inner
    stepper.way.flush()
    params, kinds = watch.sharing_the_link(), []
    equal = stepper.method.keeps_equal or not stepper.agent.step
    exact = not needs_closure(inner) and (equal or _keeps_state_in_tensors(inner))
    one_host = all(everyone.allgather_objects(ranks.on_one_host, "Auto"))
    timing = bool(watch.steps) and not one_host
    if timing:
        kinds = rate.kinds_of_groups(stepper.state, inner)
    sizes = sum(map(Tensor.numel, params)), sum(param.nbytes for param in params)
    fine_tunes = timing and (
        whole_model.frozen_numbers(params) > sizes[0] or _is_gentle(stepper.agent)
    )
    embeds = timing and whole_model.have_embeddings(params)
    everyones = ranks.gather(
        [*sizes, watch.seconds(), exact, all(free for free, _ in kinds), fine_tunes, embeds], "Auto"
    )
    numbers, nbytes, seconds, exacts, frees, tuning, embed = zip(*everyones, strict=True)
    outer_seconds = sorted(ranks.gather(_outer_seconds(params) if timing else 0.0, "Auto"))
    hops = [] if one_host else ring.measuring_the_links()
    return Measurements(
        numbers=max(numbers),
        nbytes=max(nbytes),
        seconds=max(seconds),
        hops=hops,
        one_host=one_host,
        exact=all(exacts),
        even=not ranks.weights,
        scale_free=all(frees),
        fine_tunes=all(tuning),
        embeds=any(embed),
        corrects=drift.is_on(stepper.state, stepper.method),
        # Ranks that are kept equal make no surveys, so the last finding stands.
        skew=stepper.state.measured.get("skew", 0.0) if heeds_skew else 0.0,
        outer_seconds=outer_seconds[len(outer_seconds) // 2],
        sides=sum(sum(low_rank.sides(param)) for param in params if _is_matrix(param)),
        vectors=sum(param.numel() for param in params if not _is_matrix(param)),
        matrix=_typical_size(params),
    )


def _is_matrix(param: Tensor) -> bool:
    return min(low_rank.sides(param)) > 1


def _is_gentle(agent: Agent) -> bool:
    """Whether the highest rate of the schedule is as low as in fine-tuning."""
    keys = "lr", "initial_lr", "max_lr"
    rates = [float(group.get(key) or 0) for group in agent.param_groups for key in keys]
    return 0 < max(rates) <= _GENTLE * survey.typical_weight(agent)


def _keeps_state_in_tensors(optimizer: Optimizer) -> bool:
    """Torch's own do, so the state of ranks that have trained apart can be averaged."""
    module = type(optimizer).__module__
    return module.split(".")[:2] == ["torch", "optim"] and not isinstance(
        optimizer, torch.optim.SparseAdam
    )


def _outer_seconds(params: list[Tensor]) -> float:
    """The time of the isotropic step, from one matrix of each shape."""
    total, shapes = 0.0, dict[tuple[Any, ...], int]()
    for param in params:
        shapes[param.shape, param.device] = shapes.get((param.shape, param.device), 0) + 1
    for (shape, device), count in shapes.items():
        if len(shape) > 1 and shape.numel():
            change, seconds = torch.ones(shape, dtype=torch.float32, device=device), []
            # The first also loads the kernels.
            for _ in range(2):
                began = time.perf_counter()
                _isotropic.isotropic(change).flatten()[0].item()
                seconds.append(time.perf_counter() - began)
            total += count * seconds[-1]
    return total


def _typical_size(params: list[Tensor]) -> int:
    """Half of all numbers are in tensors that are no larger."""
    sizes = sorted(param.numel() for param in params)
    left = sum(sizes) / 2
    return next((size for size in sizes if (left := left - size) <= 0), 1) or 1
