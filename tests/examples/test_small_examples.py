"""The consensus and fine-tuning examples, and the difference that the migration page shows."""

import difflib
import re

import pytest

from tests.launching import ROOT, WHOLE_TORCH, mpiexec, run


def test_consensus_finds_the_mean():
    job = run(mpiexec(3, "examples/consensus.py"))
    assert sorted(job.stdout.splitlines()) == [f"rank {r} of 3 has 1.000000" for r in range(3)]


def test_five_lines_differ_from_the_ddp_script_and_the_docs_show_them():
    before, after = (
        list(filter(None, (ROOT / "examples" / name).read_text().splitlines()))
        for name in ("finetune_ddp.py", "finetune.py")
    )
    changes = [line for line in difflib.ndiff(before, after) if line[0] in "+-"]
    assert sorted(line[0] for line in changes) == ["+"] * 5 + ["-"] * 6
    page = (ROOT / "docs/migration.md").read_text().splitlines()
    assert all(line in page for line in changes)


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_finetuning_distilgpt2_on_two_ranks_lowers_the_loss():
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(
            "distilbert/distilgpt2",
            allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"],
        )
    except OSError as error:
        pytest.skip(f"cannot download distilgpt2: {error}")
    job = run(
        mpiexec(2, "examples/finetune.py", "--model", folder, "--steps", 5),
        timeout=300,
        **WHOLE_TORCH,
    )
    assert job.returncode == 0, job.stdout
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", job.stdout).groups())
    assert after < before - 0.05
