"""Real ranks are killed, and the others go on."""

import json
import sys
import textwrap

import pytest

from gossip_mpi._transport import library
from tests.launching import CAN_SURVIVE, mpiexec, run, run_script

RUN = [sys.executable, "-m", "gossip_mpi", "run"]
needs_ulfm = pytest.mark.skipif(not CAN_SURVIVE, reason="needs Open MPI 5")

PRELUDE = """
import os, sys, numpy as np, torch, gossip_mpi as gm
gm.init(survive=True)
me = gm.rank()
def die_if(condition):
    if condition:
        os.kill(os.getpid(), 9)
"""


def survive(size, source, directory):
    script = directory / "job.py"
    script.write_text(PRELUDE + textwrap.dedent(source))
    return run([*RUN, "-n", str(size), "--survive", script, directory], timeout=170)


def test_asking_for_it_where_it_cannot_work_fails_at_the_start(tmp_path):
    job = run_script(2, "import gossip_mpi as gm; gm.init(survive=True)", tmp_path)
    message = "--with-ft ulfm" if CAN_SURVIVE else "Open MPI 5 can"
    assert job.returncode != 0 and message in job.stdout, job.stdout
    job = run([*RUN, "-n", "2", "--survive", "--dry-run", "true"])
    assert bool(job.returncode) != CAN_SURVIVE and message in job.stdout, job.stdout


@needs_ulfm
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("ranks", "seeds"), [(4, [0]), pytest.param(8, [0, 11, 16], marks=pytest.mark.slow)]
)
def test_seeded_faults(ranks, seeds):
    # These share an optimizer, and so a run without a fault.
    options = map(str, ["--ranks", ranks, "--seeds", *seeds])
    command = [sys.executable, "benchmarks/faults.py", *options]
    job = run(command, timeout=390)
    assert job.returncode == 0, job.stdout


@needs_ulfm
def test_every_rule_finds_the_exact_optimum_of_the_survivors(tmp_path):
    source = """
    import networkx as nx
    lost = []
    gm.on_loss(lambda ranks: lost.append((ranks, gm.size())))
    path = gm.topology.from_graph(nx.path_graph([1, 0, 2, 3]))
    lopsided = gm.topology.from_graph(nx.DiGraph([(0, 1), (1, 2), (2, 3), (3, 0), (1, 3)]))
    xs = [torch.nn.Parameter(torch.zeros(3, dtype=torch.float64)) for _ in range(6)]
    optimizers = [
        gm.optim.GradientTracking(xs[:1], 0.2, topology=path),
        gm.optim.ExactDiffusion(xs[1:2], 0.2, topology="ring", shared_memory=False),
        gm.optim.PmSGD(xs[2:3], 0.2, momentum=0.3),
        gm.optim.StochasticGradientPush(xs[3:4], 0.2, topology=lopsided),
        gm.optim.ChocoSGD(xs[4:5], 0.2, topology="ring", compression="sign"),
        gm.optim.AdaptThenCombine(torch.optim.SGD(xs[5:], 0.2), topology="ring", mix_every=2),
    ]
    average = gm.PushSum(torch.tensor([me]), "ring")
    sampler = gm.data.ShardSampler(range(24), split="label", labels=range(24), take_over=True)
    for step in range(150):
        for number, (x, opt) in enumerate(zip(xs, optimizers)):
            die_if(me == 0 and (step, number) == (10, 1))
            x.grad = x.detach() - me
            opt.step()
        average.step()
        mixed = gm.neighbor_allreduce(float(me), path)
    average.drain()
    assert lost == [([0], 3)] and gm.rank() == me - 1
    for x in xs[:3]:
        np.testing.assert_allclose(x.detach(), 2, atol=1e-6, rtol=0)
    for x, error in zip(xs[3:], (0.2, 1e-6, 1e-6)):
        np.testing.assert_allclose(gm.allreduce(x.detach(), op="mean"), 2, atol=error, rtol=0)
        np.testing.assert_allclose(x.detach(), 2, atol=0.6, rtol=0)  # Unmixed, it would be `me`.
    assert abs(gm.allreduce(mixed, op="mean") - 2) < 1e-12
    assert abs(gm.allreduce(average.weight, op="sum") - 3) < 1e-12
    assert np.ptp(gm.allgather(average.value.item())) < 1e-6
    epochs = [list(sampler) for _ in range(20)]
    assert {len(epoch) for epoch in epochs} == {6}
    assert set(np.concatenate(gm.allgather(np.ravel(epochs)))) == set(range(24))
    print("all is well")
    """
    job = survive(4, source, tmp_path)
    assert job.returncode == 0 and job.stdout.count("all is well") == 3, job.stdout


@needs_ulfm
def test_every_optimizer_mixes_on_after_a_death(tmp_path):
    source = """
    sys.path.insert(0, os.getcwd())
    from tests.optim.table import TABLE, ours
    xs = {name: torch.nn.Parameter(torch.zeros(3, dtype=torch.float64)) for name in TABLE}
    inner = lambda params: torch.optim.SGD(params, 0.05)
    optimizers = {name: ours(name, [x], "mesh", inner=inner) for name, x in xs.items()}
    xs["accumulated"] = x = torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))
    optimizers["accumulated"] = gm.optim.AverageGradients(inner([x]), fragments=3, delay=1)
    xs["low rank"] = x = torch.nn.Parameter(torch.zeros(4, 4, dtype=torch.float64))
    optimizers["low rank"] = gm.optim.AverageGradients(inner([x]), directions=1, delay=1)
    for step in range(90):
        for name, opt in optimizers.items():
            # The survivors are left waiting for a message of the step before.
            die_if((me, step, name) == (0, 10, "AdaptWithCombine"))
            opt.zero_grad()
            ((xs[name] - me).square().sum() / 2).backward()
            opt.step()
    ends = {name: np.array(gm.allgather(x.view(-1)[0].item())) for name, x in xs.items()}
    # Unmixed, the survivors would head for 1, 2 and 3, and lie as far apart as their mean is high.
    apart = {name: end for name, end in ends.items() if not np.ptp(end) < 0.55 * end.mean()}
    assert not apart, apart
    assert np.ptp(ends["accumulated"]) == np.ptp(ends["low rank"]) == 0
    assert np.ptp(ends.pop("FromRule")) < 0.01  # Its steps shrink long before the optimum.
    assert all(abs(end.mean() - 2) < 0.4 for end in ends.values()), ends
    print("all is well")
    """
    job = survive(4, source, tmp_path)
    assert job.returncode == 0 and job.stdout.count("all is well") == 3, job.stdout


@needs_ulfm
def test_below_the_floor_the_job_saves_and_ends(tmp_path):
    source = """
    model = torch.nn.Linear(2, 2)
    opt = gm.optim.DSGD(model.parameters(), 0.1, topology="ring")
    gm.checkpoint.stop_below(2, sys.argv[1], lambda: {"model": model, "opt": opt, "step": step})
    die_if(me == 2)
    try:
        gm.broadcast(me, root=2)
    except (gm.GossipError, ValueError) as error:
        print(error)
    for step in range(10**9):
        die_if((me, step) == (0, 5))
        opt.step()
    """
    job = survive(3, source, tmp_path)
    assert job.returncode == 0 and "only 1 of the 2 ranks needed" in job.stdout, job.stdout
    assert "root" in job.stdout
    assert json.loads((tmp_path / "gossip-000001/manifest.json").read_text())["size"] == 1


@needs_ulfm
@pytest.mark.slow
def test_under_plain_mpiexec_with_a_death_at_the_very_end(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(f"{PRELUDE}gm.barrier(); die_if(me == 0)")
    launcher, *words = mpiexec(2, script)
    job = run([launcher, *library.SURVIVAL_FLAGS, *words], timeout=60)
    assert job.returncode == 0 and "have finished, 1 of 2" in job.stdout, job.stdout


@needs_ulfm
def test_a_job_whose_last_rank_fails_has_failed(tmp_path):
    job = survive(2, "gm.barrier(); die_if(me == 0); gm.barrier(); raise KeyError", tmp_path)
    assert job.returncode != 0 and "KeyError" in job.stdout, job.stdout


def without_torch(size, source, *flags):
    start = "import os, time, gossip_mpi as gm; gm.init(); me = gm.rank(); time.sleep(1)\n"
    command = [*RUN, "-n", str(size), "--survive", *flags, sys.executable, "-c", start + source]
    return run(command, timeout=60)


@needs_ulfm
@pytest.mark.slow
def test_one_rank_frozen_and_one_killed_at_the_end():
    source = "time.sleep(me / 2); me and os.kill(os.getpid(), [0, 19, 9][me])"
    job = without_torch(3, source, "--timeout", "3")
    assert job.returncode != 0 and "frozen or cut off" in job.stdout, job.stdout


@needs_ulfm
def test_the_status_does_not_depend_on_what_the_ranks_print():
    silent = "os.dup2(os.open(os.devnull, os.O_WRONLY), 2); me or os.kill(os.getpid(), 9)"
    job = without_torch(2, f"{silent}; gm.shutdown()")
    assert job.returncode == 0, job.stdout
    job = without_torch(2, "gm.shutdown(); os._exit(0)")
    assert job.returncode == 0, job.stdout
    boast = "os.write(2, b'gossip_mpi: all survivors have finished\\n')"
    job = without_torch(2, f"{boast}; gm.shutdown(); os.kill(os.getpid(), 9)")
    assert job.returncode != 0, job.stdout
