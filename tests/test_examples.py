"""The examples for those who do not use torchrl."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("ale_py")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cleaned_up")]

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_same_command_carries_on_with_stable_baselines(tmp_path, capsys):
    from examples import sb3_dqn

    for start, steps in ((0, 24), (24, 36)):
        model = sb3_dqn.main([str(tmp_path), "--steps", str(steps), "--learning-starts", "16"])
        printed = capsys.readouterr().out
        assert f"Starting at step {start} with {start} rows" in printed
        assert f"Step {steps}: {steps} rows" in printed
    assert model._n_updates == 5


def test_n_step_rows_share_their_frames(capsys):
    from examples import nstep_dqn

    losses = nstep_dqn.main(["--steps", "100", "--learning-starts", "88"])
    assert len(losses) == 3 and all(map(math.isfinite, losses))
    rows, frames = map(int, re.findall(r"\d+", capsys.readouterr().out))
    assert rows == 98 and frames <= 101


def test_the_world_model_learns():
    # In a process of its own, since JAX's threads would make later forks unsafe.
    command = [
        sys.executable,
        EXAMPLES / "world_model_jax.py",
        "--steps",
        "200",
        "--updates",
        "200",
    ]
    first, *_, last = re.findall(r"loss (\S+)", subprocess.check_output(command, text=True))
    assert float(last) < float(first) / 2
