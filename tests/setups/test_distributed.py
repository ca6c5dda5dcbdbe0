"""torchrun and Ray, each on a network of its own."""

import importlib.util

import pytest

from tests.oracle import skip_on_torchrl_0_13
from tests.runs import THOROUGH
from tests.setups.sandbox import run_python

pytestmark = pytest.mark.slow


def test_two_ranks_share_a_directory_a_disk_and_memory():
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    finished = run_python(*launcher, "-m", "tests.setups.on_ranks")
    assert "passed rank 0" in finished.output
    assert "passed rank 1" in finished.output


needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs rbstorage[ray]")


@needs_ray
@pytest.mark.skipif(not THOROUGH, reason="starts many processes, so only with --thorough")
@skip_on_torchrl_0_13("gives all the workers of a RayCollector one buffer")
def test_the_ray_example_runs_on_one_machine():
    assert "passed" in run_python("-m", "tests.setups.on_ray").output


@needs_ray
@pytest.mark.skipif(not THOROUGH, reason="takes minutes, so only with --thorough")
def test_a_sharded_buffer_on_two_nodes_outlasts_an_actor_and_a_node():
    assert "passed all" in run_python("-m", "tests.setups.on_cluster").output
