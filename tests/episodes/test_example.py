"""The example of behaviour cloning."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

h5py = pytest.importorskip("h5py")

EXAMPLE = Path(__file__).parents[2] / "examples" / "behaviour_cloning.py"
RUN = """
import multiprocessing, runpy, sys
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
assert multiprocessing.get_start_method() == multiprocessing.get_all_start_methods()[0]
"""


@pytest.mark.slow
def test_the_validation_loss_falls(tmp_path):
    """The expert pushes a bright square towards the middle of the picture."""
    generator = np.random.default_rng(0)
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for demo in range(80):
            places = generator.uniform(-12, 12, 2) * 0.9 ** np.arange(8)[:, None]
            frames = np.zeros((len(places), 32, 32, 3), np.uint8)
            for frame, (y, x) in zip(frames, (places + 12).round().astype(int), strict=True):
                frame[y : y + 8, x : x + 8] = 255
            file[f"data/demo_{demo}/obs/agentview_image"] = frames
            file[f"data/demo_{demo}/actions"] = -0.1 * places
    # In a process of its own, since in this one torchrl has changed the start method.
    command = [sys.executable, "-c", RUN, EXAMPLE, tmp_path / "demos.hdf5", tmp_path / "demos"]
    first, *_, last = re.findall(r"loss (\S+)", subprocess.check_output(command, text=True))
    assert float(last) < float(first) / 2
    assert len(EXAMPLE.read_text().splitlines()) < 40
