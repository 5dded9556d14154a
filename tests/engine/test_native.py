"""The compiled loops in unusual processes, and for another processor."""

import sys

import llvmlite.binding as llvm
import pytest
import torch

from gossip_mpi._engine import native
from gossip_mpi._engine.vector import Program
from tests.launching import run

STEP = """
import ctypes, os, signal, sys, torch, gossip_mpi as gm
from gossip_mpi._engine import native

def step():
    x = torch.nn.Parameter(torch.ones(1 << 22))
    x.grad = torch.ones_like(x)
    gm.optim.DSGD([x], lr=0.25, topology="ring").step()
    assert (x == 0.75).all()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_process_that_may_not_make_executable_memory_takes_torchs_path():
    source = """
PR_SET_MDWE = 65
if ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (1, 0, 0, 0))):
    sys.exit(77)
gm.init()
step()
assert not native._compiled.cache_info().currsize
"""
    job = run([sys.executable, "-c", STEP + source])
    if job.returncode == 77:
        pytest.skip("needs Linux 6.3")
    assert job.returncode == 0, job.stdout


def test_a_forked_child_runs_a_loop_on_several_threads():
    source = """
import numpy as np
from gossip_mpi._engine.vector import Program
torch.get_num_threads = lambda: 2
copying = Program(torch.float32, (torch.float32,) * 2, (("load", 0),), ((1, 0, "store"),))

def copies():
    source, target = np.ones(1 << 20, np.float32), np.zeros(1 << 20, np.float32)
    native.run(copying, [len(source), 0, source.ctypes.data, target.ctypes.data], [])
    return target.all()

assert copies() and native._pool.cache_info().currsize
if not os.fork():
    signal.alarm(60)
    os._exit(0 if copies() else 1)
assert os.wait()[1] == 0
"""
    job = run([sys.executable, "-c", STEP + source])
    assert job.returncode == 0, job.stdout


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float16_compiles_for_arm(dtype):
    program = Program(dtype, (torch.float16, torch.float16), (("load", 0),), ((1, 0, "emit"),))
    module = native._module(program)
    module.triple = "aarch64-unknown-linux-gnu"
    assert "<1 x half>" not in str(module)  # It would abort llvmlite 0.45 to 0.47.
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(module.triple).create_target_machine(jit=True)
    assert "fcvt" in machine.emit_assembly(llvm.parse_assembly(str(module)))
