"""robomimic, Minari and LeRobot, on files that those packages wrote: see `make_fixtures.py`."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import TensorDict

from rbstorage import Episodes, FrameStack
from rbstorage.convert import source
from rbstorage.convert.sources import arrow
from tests import oracle
from tests.convert.formats import (
    FORMATS,
    assert_episodes,
    assert_fails,
    checkpoint,
    convert,
    loaded,
    read,
)

LENGTHS = {"robomimic": [3, 1, 4, 2], "minari": [3, 1, 2], "lerobot": [5, 2, 4]}
LEROBOT = ["lerobot-v2.1", "lerobot-v3.0"]
NAMES = ["robomimic", "minari-hdf5", "minari-arrow", "minari-parquet", *LEROBOT]
FLAGS = {"next/done", "next/terminated", "next/truncated"}
TOP = "observation/image/top"


@pytest.fixture
def unpack(tmp_path):
    def unpack(name):
        """The data set, and what its own package reads from it."""
        shutil.unpack_archive(Path(__file__).parent / f"fixtures/{name}.zip", tmp_path)
        with np.load(tmp_path / "expected.npz") as expected:
            return tmp_path / "source", dict(expected)

    return unpack


def arrays(path):
    rows = loaded(path)
    keys = rows.keys(True, True, is_leaf=lambda kind: kind is not type(rows))
    found = {key if isinstance(key, str) else "/".join(key): rows.get(key) for key in keys}
    return {k: v.numpy() if torch.is_tensor(v) else np.array(v.tolist()) for k, v in found.items()}


def assert_values(found, expected):
    for key, values in expected.items():
        if key in FLAGS or key == "next/reward":
            values = values[:, None]
        np.testing.assert_array_equal(found[key], values, key, strict=True)


@pytest.mark.parametrize("name", NAMES)
def test_every_value_is_what_the_format_s_package_reads(cli, tmp_path, monkeypatch, unpack, name):
    monkeypatch.setattr(source, "_MOST_BATCH_ROWS", 3)
    path, expected = unpack(name)
    convert(cli, path, tmp_path / "b")
    found = arrays(tmp_path / "b")
    assert found.keys() == expected.keys() | FLAGS
    assert_values(found, expected)
    assert "next/terminated" in expected or not found["next/terminated"].any()
    assert_episodes(loaded(tmp_path / "b"), LENGTHS[name.partition("-")[0]])
    report = cli("inspect", tmp_path / "b").out.splitlines()
    images = [key for key, values in found.items() if values.ndim > 2 and values[0].size > 999]
    assert sum("ids of" in line and "JSON" not in line for line in report) == len(images) > 1


@pytest.mark.parametrize("name", FORMATS)
def test_data_sets_merge_into_any_target(cli, tmp_path, unpack, name):
    path, expected = unpack("lerobot-v3.0")
    convert(cli, path, path, tmp_path / "b", "--to", name, "--keys", "observation")
    rows = read(tmp_path / "b", name)
    assert np.array_equal(rows[tuple(TOP.split("/"))], np.concatenate([expected[TOP]] * 2))
    assert_episodes(rows, LENGTHS["lerobot"] * 2)


@pytest.mark.parametrize(
    "typed",
    [
        ["next.obs.eef_pos,actions"],
        ["next_obs/eef_pos, actions"],
        ['("next", "obs", "eef_pos"),actions'],
        ["actions", "--keys", "next.obs.eef_pos"],
    ],
)
def test_keys_as_people_type_them(cli, tmp_path, unpack, typed):
    convert(cli, unpack("robomimic")[0], tmp_path / "b", "--keys", *typed)
    assert arrays(tmp_path / "b").keys() == {"next/obs/eef_pos", "actions", "episode_id", *FLAGS}


def test_keys_of_a_checkpoint(cli, tmp_path):
    rows = oracle.steps(0, 8).set("run", torch.arange(8))
    path = checkpoint(tmp_path / "a", rows, frames={"pixels": FrameStack(4, -3)})
    convert(cli, path, tmp_path / "b", "--keys", "step", "--id-key", "run")
    found = loaded(tmp_path / "b")
    oracle.assert_same(found, rows.select(*found.keys(True, True)))
    assert {"step", "run", ("next", "done")} <= set(found.keys(True, True))
    assert "pixels" not in found and ("next", "pixels") not in found.keys(True)
    assert_fails(cli, path, "stpe", "step", others=["--keys", "stpe"], status=2)


def test_choosing_keys_does_not_join_episodes(cli, tmp_path):
    step = torch.arange(12)
    rows = TensorDict(step=step, env_id=step % 2, step_count=step // 2 % 3, batch_size=[12])
    convert(cli, checkpoint(tmp_path / "a", rows), tmp_path / "b", "--keys", "step")
    with Episodes(tmp_path / "b") as episodes:
        found = [episode["step"].tolist() for episode in episodes]
    assert found == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]


@pytest.mark.parametrize("name", LEROBOT)
def test_video_that_is_not_chosen_is_not_needed(cli, tmp_path, monkeypatch, unpack, name):
    path, expected = unpack(name)
    shutil.rmtree(path / "videos")
    monkeypatch.setitem(sys.modules, "av", None)
    convert(cli, path, tmp_path / "b", "--keys", "observation.images.wrist,task,action.gripper")
    keys = {"observation/image/wrist", "language_instruction", "action.gripper", "episode_index"}
    found = arrays(tmp_path / "b")
    assert found.keys() == keys | FLAGS | {"frame_index"}
    assert_values(found, {key: expected[key] for key in keys})


def test_video_is_scaled(cli, tmp_path, unpack):
    path, expected = unpack("lerobot-v3.0")
    convert(cli, path, tmp_path / "b", "--resize", "40x32")
    found, halved = arrays(tmp_path / "b")[TOP], expected[TOP].reshape(-1, 3, 32, 2, 40, 2)
    errors = np.abs(found[:, None] - halved.mean((3, 5))).mean((2, 3, 4))
    assert errors.argmin(1).tolist() == list(range(len(found))) and errors.diagonal().max() < 3
    assert_fails(cli, path, "WIDTHxHEIGHT", others=["--resize", "0x9"], status=2)
    assert_fails(cli, path, "is video", others=["--resize", 32, "--keys", "action"], status=2)


def test_h264_with_few_key_frames_is_found_by_time(cli, tmp_path, unpack):
    path, expected = unpack("lerobot-v3.0")
    (video,) = path.rglob("*.mp4")
    with av.open(video, "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("h264", 30, width=80, height=64, options={"bf": "3"})
        for pixels in [*expected[TOP][:3].repeat(7, 0), *expected[TOP]]:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.transpose(1, 2, 0).copy())))
        file.mux(stream.encode())
    with av.open(video) as file:
        frames = np.stack([each.to_ndarray(format="rgb24") for each in file.decode()])
    (listing,) = (path / "meta/episodes").rglob("*.parquet")
    table, name = pq.read_table(listing), "videos/observation.images.top/from_timestamp"
    starts = [np.array([27, 3, 20]) / 30]
    pq.write_table(table.drop_columns(name).append_column(name, starts), listing)
    convert(cli, path, tmp_path / "b")
    wanted = frames[np.r_[27:32, 3:5, 20:24]].transpose(0, 3, 1, 2)
    assert np.array_equal(arrays(tmp_path / "b")[TOP], wanted)
    os.truncate(video, video.stat().st_size - 3)
    assert_fails(cli, path, video, status=1)


def test_video_of_more_than_8_bits_is_not_rounded(cli, unpack):
    path, _ = unpack("lerobot-v3.0")
    (video,) = path.rglob("*.mp4")
    with av.open(video, "w") as file:
        stream = file.add_stream("h264", 30, width=80, height=64, pix_fmt="yuv420p10le")
        for _ in range(11):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((64, 80, 3), "u1"))))
        file.mux(stream.encode())
    assert_fails(cli, path, video, "10 bits", status=2)


@pytest.mark.parametrize("name", NAMES)
def test_files_that_are_cut_short_or_missing(cli, unpack, name):
    path, _ = unpack(name)
    files = [path] if path.is_file() else [each for each in path.rglob("*.*") if each.is_file()]
    # One of each kind that is needed. LeRobot leaves copies of the embedded images behind.
    for file in {re.sub(r"\d", "", str(each)): each for each in sorted(files)}.values():
        if "stats" in file.name or file.suffix == ".png":
            continue
        whole = file.read_bytes()
        os.truncate(file, len(whole) * 6 // 10)
        assert_fails(cli, path, file, status=1)
        file.unlink()
        assert_fails(cli, path, file.name if file.suffix != ".parquet" else "is missing")
        file.write_bytes(whole)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_a_column_is_read_in_any_order_across_groups_of_rows(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(arrow, "_MOST_BATCH_ROWS", 4)
    values, path = np.arange(100).reshape(50, 2), tmp_path / f"a.{suffix}"
    table = pa.table({"outer": [{"inner": list(row), "other": "x"} for row in values]})
    if suffix == "parquet":
        pq.write_table(table, path, row_group_size=11)
    else:
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table, 11)
    series = arrow.Table(path).series(("outer", "inner"), (2,))
    for start, length in np.random.default_rng(0).integers((0, 1), (50, 15), (300, 2)).tolist():
        steps = range(50)[start : start + length]
        assert np.array_equal(series.read(steps), values[steps])


def test_missing_episodes(cli, tmp_path, unpack):
    path, _ = unpack("robomimic")
    with h5py.File(path, "a") as file:
        del file["data/demo_2"]
    assert_fails(cli, path, "has 6 steps", "says 10", status=1)
    path.unlink()

    unpack("minari-hdf5")
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        del file["episode_1"]
    assert_fails(cli, path, "episode_1 is missing", status=1)
    shutil.rmtree(path)

    unpack("lerobot-v3.0")
    (data,) = (path / "data").rglob("*.parquet")
    pq.write_table(pq.read_table(data).slice(0, 9), data)
    assert_fails(cli, path, data, "2 steps of episode 2", status=1)
    (listing,) = (path / "meta/episodes").rglob("*.parquet")
    pq.write_table(pq.read_table(listing).slice(0, 2), listing)
    assert_fails(cli, path, "counts 3 episodes", status=1)


@pytest.mark.parametrize(
    ("states", "cause"),
    [(None, "lacks"), (np.ones((4, 5)), "(5,)"), (np.ones((3, 3)), "has 3 steps")],
)
def test_a_key_that_differs_between_episodes_can_be_left_out(cli, tmp_path, unpack, states, cause):
    path, expected = unpack("robomimic")
    with h5py.File(path, "a") as file:
        del file["data/demo_2/states"]
        if states is not None:
            file["data/demo_2/states"] = states
    assert_fails(cli, path, "demo_2", '"states"', cause, "--keys")
    convert(cli, path, tmp_path / "b", "--keys", "actions")
    assert np.array_equal(arrays(tmp_path / "b")["actions"], expected["actions"])


def test_values_of_some_episodes_only(cli, tmp_path, unpack):
    path, expected = unpack("robomimic")
    with h5py.File(path, "a") as file:
        file["data/demo_1"].attrs.update(ep_meta=json.dumps({"lang": "open it"}), seed=2**63 + 1)
        file["data/demo_2"].attrs["seed"] = -1
        del file["data/demo_0/rewards"]
        file["data/demo_0/rewards"] = [0, 1, 2]
    convert(cli, path, tmp_path / "b")
    found = arrays(tmp_path / "b")
    assert found["language_instruction"].tolist() == [None] * 3 + ["open it"] + [None] * 6
    assert found["seed"].tolist() == [None] * 3 + [2**63 + 1] + [-1] * 4 + [None] * 2
    assert found["next/reward"][:, 0].tolist() == [0, 1, 2, *expected["next/reward"][3:]]


@pytest.mark.parametrize(
    ("name", "package"),
    [
        ("robomimic", "h5py"),
        ("minari-arrow", "pyarrow"),
        *zip(LEROBOT, ["av", "pyarrow"], strict=True),
    ],
)
def test_a_missing_package(cli, monkeypatch, unpack, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    remedy = f"pip install 'rbstorage[{name.partition('-')[0]}]'"
    assert_fails(cli, unpack(name)[0], package, remedy, status=2)


def test_unknown_layouts(cli, tmp_path, unpack):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["data"] = np.ones(3)
    assert_fails(cli, tmp_path / "other.h5", "data/demo_0", status=2)
    path, _ = unpack("lerobot-v2.1")
    text = (info := path / "meta/info.json").read_text()
    info.write_text(text.replace("v2.1", "v1.6"))
    assert_fails(cli, path, "v1.6", status=2)
    described = json.loads(text)
    described["features"]["observation.images.top"]["shape"] = [80, 64, 3]
    info.write_text(json.dumps(described))
    assert_fails(cli, path, "(3, 64, 80)", "(3, 80, 64)", status=2)


@pytest.mark.parametrize("name", FORMATS)
def test_the_size_is_said_beforehand(cli, tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 8, (401, 64, 64, 3), np.uint8)
    with h5py.File(tmp_path / "a", "w") as file:
        file["data/demo_0/actions"], file["data/demo_0/obs/camera"] = np.ones(400), noise[:-1]
        file["data/demo_0/next_obs/camera"] = noise[1:]
    said = convert(cli, tmp_path / "a", tmp_path / "b", "--to", name).out
    files = [each for each in (tmp_path / "b").rglob("*") if each.is_file()]
    size = sum(each.stat().st_size for each in files) / 1e6
    assert float(re.search(r"about ([\d.]+) MB", said)[1]) == pytest.approx(size, rel=0.25)
