"""An index out of range stops the kernel. That ends CUDA for the process, so each gets its own."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

PROGRAM = """
import torch, kernelwright_ops as ops
x = torch.ones(1, 1, 16, device="cuda")
indices = lambda *values: torch.tensor(values, device="cuda")
ops.{call}
torch.cuda.synchronize()
"""
CALLS = {
    "rope(x, indices(1), x[0])": "rope: a position is not a row of cos_sin",
    "rope(x, indices(-1), x[0])": "rope: a position is not a row of cos_sin",
    "kv_block_copy(x, indices([0, 1]))": "kv_block_copy: a pair names a block",
    "kv_block_copy(x, indices([-1, 0]))": "kv_block_copy: a pair names a block",
}


def test_an_index_out_of_range_is_named(ops):
    children = {
        call: subprocess.Popen(
            [sys.executable, "-c", PROGRAM.format(call=call)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for call in CALLS
    }
    outputs = {call: child.communicate()[0] for call, child in children.items()}
    for call, message in CALLS.items():
        assert children[call].returncode != 0
        assert message in outputs[call]
        assert "device-side assert" in outputs[call]
