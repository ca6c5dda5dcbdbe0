"""Other tools read the zarr backend."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rbstorage
from tests.buffers import SNAPSHOT, buffer, rows_of, write
from tests.format.samples import filled, plain
from tests.oracle import needs_zarr_python, steps

pytestmark = pytest.mark.usefixtures("cleaned_up")


def varied(start, stop):
    data = steps(start, stop, (3, 20, 24))
    data["wide"] = data["step"][:, None] * torch.arange(100.0).double()
    for dtype in (torch.complex64, torch.float16, torch.uint16, torch.int8):
        data[str(dtype)] = (data["step"] % 100).to(dtype)
    return data


def by_envs(start, stop):
    return torch.stack([steps(start + shift, stop + shift) for shift in (0, 1000)])


def resumed(root):
    write(buffer(100, "zarr-zstd", scratch_dir=root), 0, 130).storage.close()
    rb = buffer(100, "zarr-zstd", scratch_dir=root)
    rbstorage.resume(rb)
    assert not list(root.rglob("zarr.json"))
    return write(rb, 130, 170)


CASES = {
    "zstd": lambda root: write(buffer(200, "zarr-zstd", scratch_dir=root), 0, 530, varied),
    "raw": lambda root: write(buffer(200, "zarr-raw", scratch_dir=root), 0, 530, varied),
    "part": lambda root: write(buffer(200, "zarr-zstd", scratch_dir=root), 0, 90, varied),
    "envs": lambda root: write(buffer(60, "zarr-zstd", ndim=2, scratch_dir=root), 0, 75, by_envs),
    "ram": lambda root: write(buffer(50, "ram-zarr", scratch_dir=root), 0, 75),
    "layouts": lambda root: filled(root, backend="zarr"),
    "resumed": resumed,
}


@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
@pytest.mark.parametrize("tool", [pytest.param("zarr", marks=needs_zarr_python), "tensorstore"])
def test_another_tool_reads_a_wrapped_ring_after_close_and_after_save(tmp_path, tool):
    expected = {}
    for name, make in CASES.items():
        rb = make(tmp_path / name)
        rows = plain(rows_of(rb).exclude("task").reshape(-1).contiguous())
        expected[f"{name}-saved"] = rows
        rbstorage.save(rb, tmp_path / "saved")
        (tmp_path / "saved" / SNAPSHOT).rename(tmp_path / f"{name}-saved")
        rb.storage.close()
        if name == "ram":
            assert not (tmp_path / name / "zarr.json").exists()
        else:
            expected[name] = rows
    judge = [sys.executable, "-I", Path(__file__).with_name("zarr_judge.py"), tool]
    subprocess.run([*judge, *(tmp_path / name for name in expected)], check=True)
    for name, rows in expected.items():
        with np.load(tmp_path / f"{name}.npz") as seen:
            assert plain({tuple(key.split("/")): seen[key] for key in seen}) == rows, name


@needs_zarr_python
def test_the_group_says_where_the_ring_ends(tmp_path):
    import zarr

    write(buffer(config="zarr-zstd", scratch_dir=tmp_path), 0, 70).storage.close()
    facts = zarr.open_group(tmp_path, mode="r").attrs["rbstorage"]
    assert (facts["shape"], facts["rows"], facts["last_step"]) == ([64], 64, 5)
