"""What `Auto` chooses, and that it then is that method."""

import copy
import json
import logging
from types import SimpleNamespace

import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._ops.ring import Hop
from gossip_mpi._step.step_watch import Load, StepWatch
from gossip_mpi.optim import _advice, _measuring
from gossip_mpi.optim._advice import Measurements, choose
from gossip_mpi.optim._trend import Trend
from tests.optim.dense import gather
from tests.optim.table import ADAMW, assert_close, loss_of, mlp, ours, train

OUTER = (
    "DiLoCo(optimizer, sync_every={}, fragments={}, delay={}, isotropic=True, match_rate=True{})"
)


def outer(period, fragments, delay, bits=None):
    return OUTER.format(period, fragments, delay, f", compression='int{bits}'" if bits else "")


def job(*times, round_trip=1e-4, **facts):
    """A step takes 0.1 s, and the model so many steps on each link."""
    return Measurements(
        10**6, 4 * 10**6, 0.1, [Hop(round_trip, 4e7 / time) for time in times], **facts
    )


@pytest.mark.parametrize(
    ("measured", "call"),
    [
        (job(0.1, 0.1), "AverageGradients(optimizer)"),
        (job(3, 3, one_host=True), "AverageGradients(optimizer)"),
        (
            job(0.1, 0.1, exact=False),
            "AdaptWithCombine(optimizer, topology='one-peer-exponential', match_rate=True)",
        ),
        (job(1, 1), outer(2, 2, 1)),
        (job(*[6] * 8), outer(2, 2, 1, 4)),
        (job(*[25] * 8), outer(4, 4, 1, 2)),
        (job(*[100] * 8, matrix=125_000), outer(16, 8, 2, 2)),
        (job(*[25] * 8, corrects=True), outer(7, 7, 1, 2)),
        (job(*[25] * 8, round_trip=0.1), outer(6, 6, 3, 2)),
        # The outer step's own work sets the period, which then has room for more bits.
        (job(*[25] * 8, outer_seconds=0.06), outer(8, 8, 1, 4)),
        (job(*[25] * 8, outer_seconds=1), outer(12, 12, 1, 4)),
        (
            job(*[25] * 8, skew=0.7),
            "AverageGradients(optimizer, fragments=7, delay=1, compression='int4')",
        ),
        (
            job(1, 1, skew=0.7, round_trip=0.1),
            "AverageGradients(optimizer, fragments=3, delay=3, compression='int8')",
        ),
        (job(*[200] * 8, skew=0.7, matrix=125_000), outer(18, 9, 2, 1)),
        (job(*[25] * 8, skew=0.7, embeds=True), outer(4, 4, 1, 2)),
        (job(*[400] * 8), outer(36, 12, 3, 1)),
        (
            job(*[25] * 8, skew=0.7, sides=20_000, vectors=5000),
            "AverageGradients(optimizer, directions=7, delay=1, compression='int4')",
        ),
        (
            job(25, 25, fine_tunes=True),
            "DiLoCo(optimizer, sync_every=2, fragments=2, delay=1, outer_lr=1, outer_momentum=0, "
            "match_rate=True, compression='int2')",
        ),
        (
            job(25, 25, scale_free=False),
            "DiLoCo(optimizer, sync_every=2, fragments=2, delay=1, outer_lr=1, outer_momentum=0, "
            "compression='int2')",
        ),
    ],
)
def test_the_choice(measured, call):
    assert choose(measured).call() == f"gm.optim.{call}"


def test_the_ranks_of_a_site_average_among_themselves_first():
    choice = choose(job(*[0.01] * 7, 25, *[0.01] * 7, 25))
    assert "gm.topology.hierarchical('one-peer-exponential', gm.size(), 8)" in choice.call()
    assert choice.topology(16).matrix()[0].tolist() == pytest.approx([1 / 16] * 16)


def test_it_says_what_a_link_that_is_too_slow_will_cost():
    assert not _advice.cost(choose(job(*[100] * 8)))
    assert "% above all-reduce's" in _advice.cost(choose(job(*[400] * 8)))


@pytest.mark.parametrize("time", [0.1, 1, 6, 25, 100, 400])
def test_noise_on_a_link_changes_no_choice(time):
    chosen = choose(job(*[time] * 8))

    def stands(factor):
        measured = job(*[time * factor] * 8)
        return _advice.still_suits(chosen, choose(measured), measured)

    assert all(map(stands, (0.8, 1, 1.1))) and not stands(10)
    assert stands(0.1) == (time == 0.1)


@pytest.mark.mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "inner",
    [ADAMW, lambda p: torch.optim.Muon(p), torch.optim.Adafactor],
    ids=["AdamW", "Muon", "Adafactor"],
)
def test_on_one_host_it_is_the_exact_method_from_the_first_step(inner, caplog):
    model, expected = mlp(), mlp()
    with caplog.at_level(logging.INFO, "gossip_mpi"):
        opt = ours("Auto", [layer.weight for layer in model[::2]], inner=inner)
    assert opt.choice == "gm.optim.AverageGradients(optimizer)"
    assert sum(opt.choice in line for line in caplog.messages) == (gm.rank() == 0)
    exact = ours("AverageGradients", [layer.weight for layer in expected[::2]], inner=inner)
    assert_close(train(model, opt, range(3)), train(expected, exact, range(3)), 0)


@pytest.mark.mpi
@pytest.mark.ranks(3)
def test_the_call_that_it_prints_has_every_ranks_weight():
    model, expected = mlp(), mlp()
    opt = ours("Auto", model.parameters(), data_weight=1 + gm.rank(), max_grad_norm=0.1)
    pasted = eval(gather(opt.choice)[0], {"gm": gm, "optimizer": ADAMW(expected.parameters())})
    assert_close(train(model, opt, range(3)), train(expected, pasted, range(3)), 0)


@pytest.fixture
def link(monkeypatch):
    """Links are really measured, and then taken for so slow. Timings set nothing off."""
    link = SimpleNamespace(time=25, load=None, jobs=[])
    measure = _measuring.measure

    def slowed(*arguments, **options):
        found = measure(*arguments, **options)
        assert gather(found.hops) == [found.hops] * gm.size() and len(found.hops) == gm.size()
        assert all(0 < hop.round_trip < 5 and hop.bandwidth > 1e3 for hop in found.hops)
        link.jobs.append(found)
        return job(*[link.time] * gm.size(), exact=found.exact, scale_free=found.scale_free)

    real_load = StepWatch.load
    monkeypatch.setattr(StepWatch, "load", lambda watch: real_load(watch) and link.load)
    monkeypatch.setattr(gm._job.runtime.world(), "local_ranks", [gm.rank()])
    monkeypatch.setattr(_measuring, "measure", slowed)
    return link


@pytest.mark.mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize("saved_at", [3, 11])
def test_it_is_the_call_that_it_logs_and_a_checkpoint_restores_that(saved_at, link, capsys):
    model, resumed = mlp(), mlp()
    opt = ours("Auto", model.parameters())
    train(model, opt, range(saved_at))
    weights, state = copy.deepcopy([model.state_dict(), opt.state_dict()])
    train(model, opt, range(saved_at, 20))
    assert (opt.choice in capsys.readouterr().err) == (gm.rank() == 0)
    assert "isotropic=True" in opt.choice and gm.consensus_distance(model) > 0

    again = ours("Auto", resumed.parameters())
    resumed.load_state_dict(weights), again.load_state_dict(copy.deepcopy(state))
    assert again.choice == (opt.choice if saved_at == 11 else None)
    assert_close(train(resumed, again, range(saved_at, 20)), model, 0)
    assert again.choice == opt.choice
    if saved_at == 11:
        explicit = eval(opt.choice, {"gm": gm, "optimizer": ADAMW(resumed.parameters())})
        state["gossip"]["algorithm"] = "DiLoCo"
        resumed.load_state_dict(weights), explicit.load_state_dict(state)
        assert_close(train(resumed, explicit, range(11, 20)), model, 0)


@pytest.mark.mpi
@pytest.mark.ranks(3)
def test_it_follows_a_link_both_ways_and_its_history_repeats_the_run(link):
    def sparse_momentum(params):
        return torch.optim.SGD(params, lr=0.01, momentum=0.9)

    def run(changes, **options):
        torch.manual_seed(0)
        model = torch.nn.Embedding(20, 4, sparse=True)
        opt, methods = ours("Auto", model.parameters(), inner=sparse_momentum, **options), []
        for step in range(70):
            link.time, link.load = changes.get(step, (link.time, link.load))
            opt.zero_grad()
            model(torch.tensor([step % 20, gm.rank()])).square().sum().backward()
            opt.step()
            methods.append(opt.choice and opt.choice.split("(")[0].removeprefix("gm.optim."))
        return model, opt.history, methods

    link.time = 0.01
    model, history, methods = run({5: (25, Load(3, 4)), 30: (0.01, Load(0, 0.01))})
    assert [methods[i] for i in (2, 5, 30, 69)] == [
        None,
        "AverageGradients",
        "DiLoCo",
        "AverageGradients",
    ]
    assert gm.consensus_distance(model) == 0
    link.jobs.clear()
    assert_close(run({}, history=json.loads(json.dumps(history)))[0], model, 0)
    assert not link.jobs


@pytest.mark.mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("time", "load", "choices"),
    [(100, Load(3, 4), 2), (10, Load(3, 4), 1), (1, Load(3, 4), 2), (100, Load(0, 0), 1)],
)
def test_a_measurement_that_contradicts_the_steps_counts_only_beyond_noise(
    time, load, choices, link
):
    model = mlp()
    opt = ours("Auto", model.parameters())
    train(model, opt, range(8))
    link.time, link.load, before = time, load, len(link.jobs)
    train(model, opt, range(8, 48))
    assert len(link.jobs) > before and len(opt.history) == 1 + choices


def looks(loads, cost=1000):
    """After which of these loads the links are measured, each time without a new choice."""
    trend, found = Trend(), {}
    trend.measured(0, cost, change=1)
    for number, load in enumerate(loads):
        if direction := trend.direction(16 * number, Load(*load), allowed=0):
            found[number] = direction.name
            trend.measured(16 * number, cost, change=1)
    return found


USUAL, STALLED, IDLE = (0, 0.6), (0.4, 1.2), (0, 0.05)


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        ([USUAL, STALLED, USUAL, IDLE] * 5, {}),
        ([USUAL, (5, 6)], {1: "SLOWER"}),
        ([USUAL, *[STALLED] * 9], {2: "SLOWER"}),
        ([USUAL, *[IDLE] * 9], {2: "FASTER"}),
        ([(5, 6), USUAL, USUAL, STALLED, STALLED], {0: "SLOWER", 4: "SLOWER"}),
    ],
    ids=["noise", "a fall", "a lasting stall", "room to spare", "a dip hides no later change"],
)
def test_only_a_lasting_or_large_change_has_the_links_measured(loads, expected):
    assert looks(loads) == expected


def test_a_link_that_has_come_and_gone_is_looked_at_half_as_often():
    trend = Trend()
    for change in 0.5, 2, 0.5:
        trend.measured(0, 1, change)
    looked = [trend.direction(step, Load(*USUAL), allowed=0) for step in (0, 199, 200)]
    assert list(map(bool, looked)) == [False, False, True]


def test_a_resumed_job_does_not_measure_its_links_unprompted_at_once():
    trend = Trend(5000)
    looked = [trend.direction(step, Load(*USUAL), allowed=0) for step in (5020, 5036, 6000)]
    assert list(map(bool, looked)) == [False, False, True]


def test_it_spends_a_hundredth_of_the_time_on_changes_that_the_load_may_hide():
    assert looks([USUAL] * 21, cost=1.55) == {10: "FASTER", 20: "FASTER"}
    assert looks([STALLED] * 12, cost=1.55) == {1: "SLOWER", 11: "SLOWER"}


@pytest.mark.mpi
@pytest.mark.ranks(3)
def test_the_optimizers_of_one_loop_share_the_link(link):
    model = mlp()
    opts = [ours("Auto", layer.parameters()) for layer in model[::2]]
    for step in range(8):
        model.zero_grad()
        loss_of(model, step).backward()
        for opt in opts:
            opt.step()
    assert [job.numbers for job in link.jobs[3:]] == [
        sum(p.numel() for p in model.parameters())
    ] * 3


def test_the_simulator_has_no_link_to_wait_for():
    model = torch.nn.Linear(1, 1)
    run = gm.simulate(model, lambda m: gm.optim.Auto(ADAMW(m.parameters())), size=3)
    run.step(lambda m, x: m(x).square().sum(), torch.tensor([[1.0], [-2.0], [3.0]]))
    assert run.optimizer.choice == "gm.optim.AverageGradients(optimizer)"
    assert run.consensus_distance() == 0
    assert not torch.equal(run.agent(0).weight, model.weight)


@pytest.mark.mpi
@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("frozen", "rate", "warming", "fine_tunes"),
    [(False, 1e-2, 1e-4, False), (True, 1e-2, 1, True), (False, 2e-5, 1, True)],
)
def test_it_tells_fine_tuning_from_training_from_scratch(frozen, rate, warming, fine_tunes, link):
    model = mlp()
    model[:4].requires_grad_(not frozen)
    trained = [param for param in model.parameters() if param.requires_grad]
    opt = gm.optim.Auto(torch.optim.AdamW(trained, rate))
    torch.optim.lr_scheduler.LinearLR(opt, warming)
    train(model, opt, range(9))
    assert link.jobs[-1].fine_tunes == fine_tunes and not link.jobs[-1].embeds


@pytest.mark.mpi
@pytest.mark.ranks(3)
def test_it_knows_a_language_model_by_an_embedding_that_it_does_not_train(link):
    model = torch.nn.Sequential(
        torch.nn.Embedding(9, 4).requires_grad_(False), torch.nn.Linear(4, 9)
    )
    opt = gm.optim.Auto(ADAMW(model[1].parameters()))
    for _ in range(9):
        model(torch.tensor([gm.rank()])).square().sum().backward()
        opt.step()
    assert link.jobs[-1].embeds
