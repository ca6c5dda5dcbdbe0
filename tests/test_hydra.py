"""The config `storage/safe_memmap`, as Hydra finds it in the installed package."""

import importlib.metadata
import inspect
import re
import runpy
import subprocess
import sys
import warnings

import pytest
import torch
from torchrl.data import TensorDictReplayBuffer

import rbstorage
from rbstorage import FrameStack, SafeMemmapStorage
from rbstorage.options import parse_options
from tests.test_docs import ROOT

hydra = pytest.importorskip("hydra")
omegaconf = pytest.importorskip("omegaconf")

EXAMPLE = ROOT / "examples" / "hydra"


def compose(*overrides):
    with hydra.initialize(config_path=None, version_base="1.3"):
        return hydra.compose(overrides=list(overrides))


def test_the_config_has_the_arguments_and_defaults_of_the_constructor():
    config = omegaconf.OmegaConf.to_container(compose("+storage=safe_memmap").storage)
    assert config == {
        "_target_": "rbstorage.SafeMemmapStorage",
        "_partial_": False,
        **{
            name: omegaconf.MISSING if each.default is each.empty else each.default
            for name, each in inspect.signature(SafeMemmapStorage).parameters.items()
        },
    }


def test_hydra_finds_the_config_without_importing_anything_slow(tmp_path):
    program = """
import sys, hydra
with hydra.initialize(config_path=None, version_base="1.3"):
    assert hydra.compose(overrides=["+storage=safe_memmap"]).storage.preflight == "raise"
assert not {"rbstorage", "torch", "numpy"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize("stack", ["{n:4}", "{_target_:rbstorage.FrameStack,n:4}"])
@pytest.mark.parametrize("convert", ["none", "all"])
def test_options_from_the_command_line(stack, convert):
    options = "max_size=1e3 preflight=off compression=off sync_every=off existsok=on shared_init=no"
    options += f" auto_cleanup=None frames={{arm:{{state:{stack}}}}}"
    config = compose("+storage=safe_memmap", *(f"storage.{each}" for each in options.split()))
    with hydra.utils.instantiate(config.storage, _convert_=convert) as storage:
        assert storage.shared_init is False
        assert storage._options == parse_options(
            1000,
            preflight="off",
            compression="none",
            sync_every=None,
            existsok=True,
            frames={("arm", "state"): FrameStack(4)},
        )


def test_the_manual_shows_the_example_as_it_is():
    page = (ROOT / "docs" / "recipes.md").read_text()
    assert (EXAMPLE / "config.yaml").read_text() in re.findall(r"```yaml\n(.*?)```", page, re.S)


@pytest.mark.skipif(
    sys.version_info >= (3, 14) and importlib.metadata.version("hydra-core").startswith("1.3"),
    reason="hydra.main of Hydra 1.3 fails in Python 3.14's argparse, with any program",
)
def test_the_example_fills_a_store(tmp_path, monkeypatch):
    overrides = ["steps=200", "replay_buffer.storage.max_size=1e3", f"hydra.run.dir={tmp_path}"]
    # Hydra would otherwise replace the logging handlers of the tests that follow.
    overrides += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    monkeypatch.setattr(sys, "argv", ["collect.py", *overrides])
    runpy.run_path(str(EXAMPLE / "collect.py"), run_name="__main__")

    frames = {"history": FrameStack(4)}
    with SafeMemmapStorage(1000, scratch_dir=tmp_path / "replay", frames=frames) as storage:
        rb = TensorDictReplayBuffer(storage=storage)
        assert rbstorage.resume(rb, truncate=False) == 200
        rows = rb[torch.arange(200)]
        assert torch.equal(rows["history"][:, -1], rows["th"])
        assert torch.equal(rows["history"][1:], rows["next", "history"][:-1])
        assert 0 < storage.stats().planes <= 201


def test_it_goes_into_the_buffer_config_of_torchrl():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip("torchrl.trainers.algorithms.configs", exc_type=ImportError)
    config = compose(
        "+replay_buffer=base",
        "+storage@replay_buffer.storage=safe_memmap",
        "replay_buffer.storage.max_size=10",
    )
    rb = hydra.utils.instantiate(config.replay_buffer)
    with rb.storage as storage:
        assert isinstance(storage, SafeMemmapStorage)
