"""xarray opens the zarr backend, and its decoding changes no value."""

import json

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict

import rbstorage
from rbstorage.format import files
from rbstorage.system.directory import Directory
from tests.buffers import SNAPSHOT, buffer, rows_of
from tests.oracle import needs_zarr_python

pytestmark = [needs_zarr_python, pytest.mark.usefixtures("cleaned_up")]


def robot_rows(*lead):
    def numbers(*shape):
        return torch.randint(0, 4, (*lead, *shape), generator=torch.Generator().manual_seed(0))

    data = {
        "front": numbers(3, 24, 32).byte(),
        "wrist": numbers(16, 20, 3).byte(),
        "depth": numbers(24, 32).float().log(),
        "mask": numbers(2, 16, 16) > 1,
        "action": numbers(7).float() / numbers(7),
        "joints": numbers(2, 5).half(),
        "time": numbers() * (2**60 + 1),
        "row": numbers(3).to(torch.complex64),
        "next": {"reward": numbers(1).double(), "done": numbers(1) > 2},
    }
    return TensorDict(data, lead)


def opened_in_every_way(root):
    import xarray

    return [
        xarray.open_zarr(root),
        xarray.open_dataset(root, engine="zarr"),
        xarray.open_datatree(root, engine="zarr").to_dataset(),
    ]


def values_of(dataset, name):
    values, about = dataset[name].values, dataset[name].attrs
    if "planes" not in about:
        return values
    planes = dataset[about["planes"]]
    planes = planes.values[(values >> 24) * planes.attrs["slots"] + (values & 0xFFFFFF)]
    planes = planes.reshape(len(values), *(about["view"][axis] for axis in about["order"]))
    return planes.transpose(0, *1 + np.argsort(about["order"])).reshape(-1, *about["shape"])


def saved_and_closed(rb, tmp_path):
    rbstorage.save(rb, tmp_path / "saved")
    rb.storage.close()
    return tmp_path / "saved" / SNAPSHOT, tmp_path / "run"


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("lead", [(9,), (2, 9)])
def test_every_key_reads_exactly_and_without_warnings(tmp_path, lead):
    rb = buffer(24, "zarr-zstd", ndim=len(lead), scratch_dir=tmp_path / "run")
    data = robot_rows(*lead)
    tasks = NonTensorStack(*(f"tâche {step % 2}" for step in range(9)))
    data["task"] = tasks if len(lead) == 1 else NonTensorStack(tasks, tasks)
    for _ in range(2):
        rb.extend(data)
    expected = rows_of(rb).exclude("task").reshape(-1).contiguous()
    for root in saved_and_closed(rb, tmp_path):
        for dataset in opened_in_every_way(root):
            names = {tuple(e["key"]): e["array"] for e in dataset.attrs["rbstorage"]["keys"]}
            assert dataset.sizes["row"] == len(expected)
            text = dataset[names.pop(("task",))]
            assert (text.dtype, text.attrs["value_dtype"]) == ("int64", "json")
            assert len(names) == len(list(expected.keys(True, True)))
            for key, name in names.items():
                seen, written = values_of(dataset, name), expected[key].numpy()
                assert (seen.dtype, seen.shape) == (written.dtype, written.shape), key
                assert seen.tobytes() == written.tobytes(), key


@pytest.mark.parametrize("was_written", [True, False])
def test_an_empty_store_has_no_rows(tmp_path, was_written):
    rb = buffer(24, "zarr-zstd", scratch_dir=tmp_path / "run")
    if was_written:
        rb.extend(robot_rows(9))
        rb.empty()
    saved, closed = saved_and_closed(rb, tmp_path)
    for root in (saved, closed) if was_written else (saved,):
        for dataset in opened_in_every_way(root):
            assert dataset.attrs["rbstorage"]["rows"] == dataset.load().sizes.get("row", 0) == 0


def test_the_consolidated_metadata_is_that_of_the_arrays(tmp_path):
    rb = buffer(24, "zarr-zstd", scratch_dir=tmp_path)
    rb.extend(robot_rows(9))
    rb.storage.close()
    arrays = {p.parent.name: json.loads(p.read_text()) for p in tmp_path.glob("*/zarr.json")}
    group = json.loads((tmp_path / "zarr.json").read_text())
    assert group["consolidated_metadata"]["metadata"] == arrays


def test_a_group_of_very_long_keys_is_still_known_as_ours(tmp_path):
    rb = buffer(4, "zarr-zstd", scratch_dir=tmp_path)
    rb.extend(TensorDict({f"{n}{'é' * 1000}": torch.zeros(1) for n in range(360)}, [1]))
    rb.storage.close()
    assert files.is_our_group(Directory(tmp_path))
