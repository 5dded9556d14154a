"""`gossip-mpi run`, with the real launcher. The scripts do without torch, which is slow to load."""

import json
import mmap
import os
import shlex
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from gossip_mpi.cli import main
from gossip_mpi.cli.run import _launcher, _leftovers
from gossip_mpi.cli.run._cores import usable_cores
from tests.launch.testbed import is_running, wait_until
from tests.launching import run, started

RUN = [sys.executable, "-m", "gossip_mpi", "run"]
# Takes back what the harness sets, since `run` must do without it.
BARE = ["env"] + [
    f"-u{name}"
    for name in (
        "OMP_NUM_THREADS",
        "OMPI_ALLOW_RUN_AS_ROOT",
        "OMPI_MCA_rmaps_base_oversubscribe",
        "PRTE_MCA_rmaps_default_mapping_policy",
    )
]
PREAMBLE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
import gossip_mpi as gm
gm.init()
def note(kind, value):
    draft = Path(__file__).with_name(f"draft{gm.rank()}")
    draft.write_text(json.dumps(value))
    draft.rename(draft.with_name(f"{kind}.{gm.rank()}"))
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "my job's $HOME.py"
        path.write_text(PREAMBLE + textwrap.dedent(source))
        return str(path)

    return write


def notes(directory, kind):
    return [json.loads(path.read_text()) for path in sorted(directory.glob(f"{kind}.*"))]


def test_arguments_reach_more_ranks_than_cores_unchanged(script, tmp_path):
    size = min(usable_cores() + 1, 8)
    words = ["-n", "7", "two words", "", "'\"$(id);*", "--dry-run", "--help", "--", "é"]
    path = script("note('seen', [gm.size(), sys.argv[1:]])")
    job = run([*BARE, *RUN, "-n", str(size), path, *words])
    assert job.returncode == 0, job.stdout
    assert notes(tmp_path, "seen") == [[size, words]] * size


@pytest.mark.parametrize(("size", "chosen"), [(2, None), (2, 3)])
def test_cores_are_shared_out_unless_the_user_chose(script, tmp_path, size, chosen):
    path = script("note('threads', int(os.environ['OMP_NUM_THREADS']))")
    choice = [f"OMP_NUM_THREADS={chosen}"] if chosen else []
    job = run([*BARE, *choice, *RUN, "-n", str(size), path])
    assert job.returncode == 0, job.stdout
    assert notes(tmp_path, "threads") == [chosen or max(1, usable_cores() // size)] * size


def test_the_exit_status_of_one_rank_is_the_commands(script):
    assert run([*RUN, "-n", "2", script("sys.exit(3 * gm.rank())")]).returncode == 3


def test_output_is_tagged_by_rank(script):
    job = run([*RUN, "-n", "2", "--tag-output", script("os.write(1, b'I am %d\\n' % gm.rank())")])
    tags = {
        line[-1]: line.partition("]")[0][-1] for line in job.stdout.splitlines() if "I am" in line
    }
    assert tags == {"0": "0", "1": "1"}, job.stdout


def test_a_progress_bar_shows_before_its_line_ends(script):
    path = script("os.write(2, b'half done'); time.sleep(60); os.write(2, b', and done\\n')")
    with started([*RUN, "-n", "1", path]) as job:
        chunks = iter(lambda: os.read(job.stdout.fileno(), 1 << 16), b"")
        assert next(chunk for chunk in chunks if b"half" in chunk).endswith(b"half done")


def test_a_printed_line_shows_at_once(script):
    with started([*RUN, "-n", "1", script("print('step 1'); time.sleep(60); os._exit(0)")]) as job:
        assert any("step 1" in line for line in job.stdout)


def test_lines_that_ranks_print_at_once_stay_whole(script):
    path = script("""
        for _ in range(300):
            gm.barrier()
            print("line", "of", gm.rank(), file=[sys.stdout, sys.stderr][gm.rank()])
    """)
    lines = run([*RUN, "-n", "2", path]).stdout.splitlines()
    assert [lines.count(f"line of {rank}") for rank in range(2)] == [300, 300]


def test_the_dry_run_line_does_the_job_when_pasted_into_a_shell(script, tmp_path):
    path = script("note('seen', [gm.size(), sys.argv[1:]])")
    line = run([*BARE, *RUN, "-n", "2", "--dry-run", path, "a b", "$x"]).stdout
    assert Path(shlex.split(line)[0]).name.startswith("mpi")
    assert not notes(tmp_path, "seen")
    job = run([*BARE, "sh", "-c", line])
    assert notes(tmp_path, "seen") == [[2, ["a b", "$x"]]] * 2, job.stdout


def test_a_hostfile_gives_the_number_of_ranks(script, tmp_path):
    (tmp_path / "hosts").write_bytes(b"# this machine\r\nlocalhost slots=3\r\n")
    job = run([*RUN, "--hostfile", tmp_path / "hosts", script("note('size', gm.size())")])
    assert notes(tmp_path, "size") == [3, 3, 3], job.stdout


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_every_rank_with_time_to_save(script, tmp_path, number):
    path = script("""
        received = []
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: received.append(number))
        note("ready", True)
        while not received:
            time.sleep(0.05)
        time.sleep(2.5)  # longer than Open MPI allows after a SIGTERM of its own
        note("saved", received)
    """)
    with started([*RUN, "-n", "2", path]) as job:
        wait_until(lambda: len(notes(tmp_path, "ready")) == 2, 60)
        job.send_signal(number)
        output, _ = job.communicate(timeout=30)
    assert job.returncode == 0, output
    assert notes(tmp_path, "saved") == [[number], [number]]


def test_a_job_that_dies_of_sigterm_has_not_succeeded(script, tmp_path):
    with started([*RUN, "-n", "2", script("note('ready', True); time.sleep(60)")]) as job:
        wait_until(lambda: len(notes(tmp_path, "ready")) == 2, 60)
        job.terminate()
        assert job.wait(30) != 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans back")
@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)]
)
def test_ctrl_c_leaves_nothing_behind_even_of_ranks_that_ignore_it(script, tmp_path, number):
    path = script("""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        worker = subprocess.Popen(["sleep", "60"], start_new_session=True)
        note("pids", [os.getpid(), os.getppid(), worker.pid])
        time.sleep(60)
    """)
    with started(["env", "--default-signal", *RUN, "-n", "2", path]) as job:
        wait_until(lambda: len(notes(tmp_path, "pids")) == 2, 60)
        os.killpg(job.pid, number)  # as a terminal does
        assert job.wait(20) == 128 + number
    assert not [pid for pids in notes(tmp_path, "pids") for pid in pids if is_running(pid)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_the_ranks_end_when_the_command_is_killed(script, tmp_path):
    with started([*RUN, "-n", "2", script("note('pid', os.getpid()); time.sleep(60)")]) as job:
        wait_until(lambda: len(notes(tmp_path, "pid")) == 2, 60)
        job.kill()
        wait_until(lambda: not any(map(is_running, notes(tmp_path, "pid"))), 20)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "2"], "give the script"),
        ([__file__, "-n", "2"], "before the script"),
        (["-n", "2", "trian.py"], "'trian.py' is neither a file"),
        (["-n", "2", __file__, "--separator", ":"], "--separator=:"),
        (["--hosts", "", __file__], "names no host"),
        (["-n", "2", "--min-hosts", "1", __file__], "needs --hosts or --hostfile"),
        (["--hosts", "localhost,127.0.0.2", "--min-hosts", "1", __file__], "add --max-restarts"),
        (
            ["--hosts", "localhost,127.0.0.2", "--min-hosts", "3", "--max-restarts", "1", __file__],
            "more than the 2",
        ),
        (["-n", "2", "--host-timeout", "nan", __file__], "--host-timeout must be 2 or more"),
    ],
)
def test_bad_input_gets_its_cure(words, message, capsys):
    assert main(["run", "--dry-run", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("count", ["0", "-1", "four", "2.5"])
def test_a_bad_number_of_ranks_is_refused(count, capsys):
    with pytest.raises(SystemExit):
        main(["run", "-n", count, __file__])
    assert f"1 or more, not '{count}'" in capsys.readouterr().err


def test_another_mpis_launcher_is_passed_over(tmp_path, monkeypatch, capsys):
    right = _launcher.find()
    stranger = tmp_path / "mpiexec"
    banner = "HYDRA build details" if right.open_mpi else "mpiexec (Open MPI) 5.0.0"
    stranger.write_text(f"#!/bin/sh\necho '{banner}'\n")
    stranger.chmod(0o755)

    monkeypatch.setattr(_launcher, "search_path", lambda: f"{tmp_path}:{Path(right.path).parent}")
    assert _launcher.find() == right
    monkeypatch.setattr(_launcher, "search_path", lambda: str(tmp_path))
    assert main(["run", "-n", "2", __file__]) == 1
    assert f"{stranger} belongs to another MPI" in capsys.readouterr().err


def test_a_missing_library_gets_its_cure():
    job = run([*RUN, "-n", "2", __file__], MPI4PY_LIBMPI="/nowhere/libmpi.so")
    assert job.returncode == 1
    assert "pip install mpich" in job.stdout
    assert "Traceback" not in job.stdout


def test_help_loads_neither_mpi_nor_torch():
    job = run([sys.executable, "-X", "importtime", "-m", "gossip_mpi", "--help"])
    assert job.returncode == 0
    assert "doctor" in job.stdout
    assert not {"torch", "mpi4py"} & set(job.stdout.split())


@pytest.mark.skipif(sys.platform != "linux", reason="needs leases")
def test_another_jobs_shared_memory_is_left_alone():
    used, unused = (Path(f"/dev/shm/mpich_shm_test{os.getpid()}_{n}") for n in range(2))
    with _leftovers.removed():
        unused.write_bytes(b"x")
        used.write_bytes(b"x")
        with used.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 1)
    kept = used.exists(), unused.exists()
    memory.close()
    used.unlink(missing_ok=True)
    assert kept == (True, False)


def test_this_host_may_have_a_folder_of_its_own(tmp_path):
    (folder := tmp_path / "my $work").mkdir()
    job = run([*RUN, "--hosts", f"localhost folder='{folder}'", "pwd"])
    assert job.stdout.splitlines()[-1] == str(folder), job.stdout


def test_arguments_too_long_to_reach_other_hosts_are_refused(capsys):
    assert main(["run", "--dry-run", "--hosts", "localhost folder=/", "echo", "x" * 130_000]) == 1
    assert "120 is the most" in capsys.readouterr().err
