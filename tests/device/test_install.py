"""Which build of torch the set-up asks for, with a script in place of Python and pip."""

import pytest

from tests.launching import run

PYTHON = """#!/bin/sh
cd "$(dirname "$0")"
case $* in
-c*) cat build ;;
*uninstall*) rm build ;;
*) echo "$@" >>asked; [ -e build ] || cp offered build ;;
esac
"""


@pytest.mark.parametrize(
    ("device", "installed", "offered", "asked", "complaint"),
    [
        ("cuda", "cuNone", "cu130", "pip install torch>=", ""),
        ("cuda", "cu126", "cu130", "", ""),
        ("cu126", "cu130", "cu126", "/whl/cu126 torch>=", ""),
        ("cuda", "cuNone", "cuNone", "pip install torch>=", "no build for cuda"),
        ("gpu", "cuNone", "cu130", "", "give cpu, cuda"),
    ],
)
def test_asking_for_a_cuda_build(tmp_path, device, installed, offered, asked, complaint):
    for name, text in {
        "python": PYTHON,
        "build": installed,
        "offered": offered,
        "asked": "",
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "python").chmod(0o755)
    job = run(["scripts/install-torch", tmp_path / "python"], GOSSIP_MPI_DEVICE=device)
    assert job.returncode == bool(complaint) and complaint in job.stdout
    calls = (tmp_path / "asked").read_text()
    assert asked in calls and bool(asked) == bool(calls)
