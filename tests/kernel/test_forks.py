"""OpenMP's threads do not survive a fork, and a child that waited for them would hang."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal
import numpy as np, torch
import rbstorage

def sample():
    with rbstorage.ArrayBuffer(9) as buffer:
        buffer.add({"obs": np.ones((4, 84, 84), np.uint8)})
        assert buffer.sample(256)["obs"].all()

def compute():
    assert torch.ones(2**20).sum() == 2**20

def in_child(*actions):
    if not os.fork():
        signal.alarm(30)
        for action in actions:
            action()
        os._exit(0)
    assert os.wait()[1] == 0

torch.set_num_threads(2)
"""
ORDERS = {
    "the child loads the kernel": "compute(); in_child(sample)",
    "the parent has sampled": "sample(); in_child(sample, compute); sample(); compute()",
}


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_a_forked_child_can_sample_and_compute(order):
    done = subprocess.run([sys.executable, "-c", PROGRAM + ORDERS[order]], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
