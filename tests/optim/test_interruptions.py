"""A step that an exception cuts short is never followed by a wrong one, or by a hang."""

import contextlib
import copy
import itertools

import pytest
import torch

import gossip_mpi as gm
from gossip_mpi._engine import kernels, layout, mixer
from gossip_mpi._job import polling, watchdog
from gossip_mpi._transport.channel import Channel
from tests.launching import run_script
from tests.optim.dense import gather
from tests.optim.table import EARLY, ONE_OF_EACH, assert_close, loss_of, mlp, ours, reference, train

PLACES = {
    "wait": [(mixer.RankMixer, "wait")],
    "send": [(Channel, "send"), (Channel, "spawn")],
    "kernel": [(kernels.Pass, "run")],
}


def on_ranks(test):
    return pytest.mark.mpi(pytest.mark.ranks(3)(test))


@contextlib.contextmanager
def failing(places, number, error):
    """On rank 1, the call with this number raises. Yields a list that then holds the error."""
    calls, raised = itertools.count(), []

    def wrap(original):
        def call(*arguments, **options):
            if gm.rank() == 1 and next(calls) == number:
                raised.append(error)
                raise error
            return original(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in places:
            patch.setattr(owner, name, wrap(getattr(owner, name)))
        yield raised


@on_ranks
@pytest.mark.parametrize("options", [EARLY, {}], ids=["messages", "shared memory"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_exception_at_each_place_in_turn(name, place, options, monkeypatch):
    monkeypatch.setattr(layout, "BUCKET_BYTES", (3000, 3000))
    monkeypatch.setattr(polling, "_FIRST_PROBE_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "_LISTEN_SECONDS", 0.002)
    expected, model = mlp(), mlp()
    train(expected, reference(name, expected.parameters(), "ring"), range(4))
    opt = ours(name, model.parameters(), "ring", **options)
    weights, state = copy.deepcopy([train(model, opt, [0]).state_dict(), opt.state_dict()])
    for number in itertools.count():
        # This also shows that loading mends the optimizer.
        model.load_state_dict(weights), opt.load_state_dict(copy.deepcopy(state))
        train(model, opt, [1])
        error, outcomes = [MemoryError, KeyboardInterrupt][number % 2], []
        # The progress thread makes a group's sends, and a signal never reaches that thread.
        error = MemoryError if (name, place) == ("PmSGD", "send") else error
        with failing(PLACES[place], number, error) as raised:
            outcomes.append(attempt(model, opt, 2))
        outcomes.append(attempt(model, opt, 3))
        if not gather(raised)[1]:
            break
        outcomes += [attempt(model, opt, step) for step in range(4, 10)]
        failures = [outcome for outcome in outcomes if outcome]
        # Once it has raised it always does, and says why.
        assert failures and outcomes[-len(failures) :] == failures
        assert error.__name__ in failures[-1] and "GossipError" in failures[-1]
    assert number > 0 and not any(outcomes)
    assert_close(model, expected)
    gm.consensus_distance(model)


def attempt(model, opt, step):
    try:
        train(model, opt, [step])
    except (KeyboardInterrupt, MemoryError, gm.GossipError) as error:
        return repr(error)


JOB = """
    import torch, gossip_mpi as gm
    from gossip_mpi._job.runtime import world

    gm.init(timeout=30)
    x = torch.nn.Parameter(torch.ones(3))
    opt = gm.optim.AdaptThenCombine(torch.optim.SGD([x], 1), topology="ring", {options})
    wait, outcomes = world().wait, []

    def interrupted(items, activity, *rest):
        if {what!r} in str(activity):
            world().wait = wait
            raise KeyboardInterrupt
        wait(items, activity, *rest)

    if gm.rank() == 1:
        world().wait = interrupted
    for _ in range(4):
        x.grad = torch.ones(3)
        try:
            opt.step()
            outcomes.append("step")
        except (KeyboardInterrupt, gm.GossipError) as error:
            outcomes.append(type(error).__name__)
    print(f"rank {{gm.rank()}}:", *outcomes, end=".\\n", flush=True)
"""


@pytest.mark.parametrize(
    ("what", "options"), [("the first step", ""), ("the exact average", "average_every=1")]
)
def test_an_exception_in_a_call_that_takes_all_ranks(what, options, tmp_path):
    job = run_script(2, JOB.format(what=what, options=options), tmp_path, timeout=60)
    assert "rank 1: KeyboardInterrupt GossipError GossipError GossipError." in job.stdout
    assert "rank 0: GossipError GossipError GossipError GossipError." in job.stdout


def out_of_memory():
    raise MemoryError


@on_ranks
@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_closure_that_raises_leaves_the_optimizer_usable(name, joined):
    def run(opt, model, fails):
        with opt.join() if joined else contextlib.nullcontext():
            for step in range(2 + gm.rank() if joined else 4):
                if fails and (step + gm.rank()) % 2 == 0:
                    with pytest.raises(MemoryError):
                        opt.step(lambda: (loss_of(model, 99).backward(), out_of_memory()))
                opt.zero_grad()
                opt.step(lambda step=step: loss_of(model, step).backward())
        return model

    model, expected = mlp(), mlp()
    run(ours(name, model.parameters(), **EARLY), model, True)
    assert_close(model, run(reference(name, expected.parameters()), expected, False))


@on_ranks
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_join_whose_last_closure_raises_ends_with_an_idle_step(name):
    model, expected = mlp(), mlp()
    opt, dense = ours(name, model.parameters()), reference(name, expected.parameters())
    with opt.join():
        train(model, opt, range(1 + gm.rank()))
        with pytest.raises(MemoryError):
            opt.step(out_of_memory)
    with dense.join():
        train(expected, dense, range(1 + gm.rank())).zero_grad()
        dense.step()
    assert_close(model, expected)


def test_a_simulation_that_was_cut_short_refuses_to_go_on(monkeypatch):
    run = gm.simulate(torch.nn.Linear(2, 1), lambda m: ours("DSGD", m.parameters()), size=4)
    step = lambda: run.step(lambda m, x: m(x).sum(), torch.ones(4, 2))  # noqa: E731
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(kernels.Pass, "run", lambda *_: out_of_memory())
        step()
    with pytest.raises(gm.GossipError, match="cut short by MemoryError"):
        step()
