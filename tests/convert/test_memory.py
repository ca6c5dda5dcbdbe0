import json
import tempfile
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensordict import TensorDict

from benchmarks import machine
from tests.convert.formats import FORMATS, checkpoint, convert, memmap, texts

ROWS, VALUES = 6_000, 1024
# An episode of 200 MB.
STEPS, FRAME = 1024, (256, 256, 3)


def peak_bytes(action):
    """The private memory that `action` adds at most. The page cache is the system's to size."""
    before = machine.settled_private_bytes()
    with machine.Peak(machine.private_bytes) as peak:
        action()
        peak.look()
    return peak.value - before


@pytest.mark.parametrize("name", FORMATS)
def test_long_texts_are_read_a_few_at_a_time(cli, tmp_path, name):
    path = checkpoint(
        tmp_path / "a", TensorDict(task=texts(["x" * 2**16] * 2048), batch_size=[2048])
    )
    assert peak_bytes(lambda: convert(cli, path, tmp_path / "b", "--to", name)) < 2**27


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_ten_times_the_rows_take_no_more_memory(cli, tmp_path_factory, name):
    def there_and_back(rows):
        with tempfile.TemporaryDirectory(dir=tmp_path_factory.getbasetemp()) as directory:
            a, b, c = (Path(directory, each) for each in "abc")
            memmap(a, TensorDict(state=torch.ones(VALUES).expand(rows, -1), batch_size=[rows]))
            return peak_bytes(
                lambda: (convert(cli, a, b, "--to", name), convert(cli, b, c, "--to", "memmap"))
            )

    usual, large = there_and_back(ROWS), there_and_back(10 * ROWS)
    assert large - usual < 9 * ROWS * VALUES * 4 / 4


def robomimic_episode(path, steps):
    with h5py.File(path, "w") as file:
        file["data/demo_0/actions"] = np.ones(steps)
        file.create_dataset("data/demo_0/obs/camera", (steps, *FRAME), "u1", fillvalue=7)


def minari_episode(path, steps):
    (folder := path / "data/0").mkdir(parents=True)
    space = json.dumps({"type": "Box", "shape": FRAME})
    metadata = {"total_episodes": 1, "total_steps": steps - 1, "observation_space": space}
    (path / "data/metadata.json").write_text(json.dumps(metadata | {"data_format": "arrow"}))
    (folder / "metadata.json").write_text("{}")
    pixels = np.zeros(steps * np.prod(FRAME), "u1")
    table = pa.table({"observations": pa.FixedSizeListArray.from_arrays(pixels, np.prod(FRAME))})
    with pa.ipc.new_file(folder / "part-0.arrow", table.schema) as file:
        file.write(table)


def lerobot_episode(path, steps):
    """Half of its bytes are video, and half are in one group of rows of a Parquet file."""
    (path / "meta").mkdir(parents=True)
    height, width, _ = half = (FRAME[0] // 2, *FRAME[1:])
    size = height * width * 3 // 8
    columns = {name: np.zeros(steps, int) for name in ("episode_index", "task_index")}
    columns["timestamp"] = np.arange(steps) / 10
    features = {name: {"dtype": "number", "shape": [1]} for name in columns}
    columns["state"] = pa.FixedSizeListArray.from_arrays(np.zeros(steps * size), size)
    features["state"] = {"dtype": "float64", "shape": [size]}
    features["camera"] = {"dtype": "video", "shape": half}
    pq.write_table(pa.table(columns), path / "0.parquet")
    with av.open(path / "0.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 10, width=width, height=height)
        for _ in range(steps):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros(half, "u1"))))
        file.mux(stream.encode())
    info = {"codebase_version": "v2.1", "total_episodes": 1, "total_frames": steps, "fps": 10}
    info |= {"data_path": "0.parquet", "video_path": "0.mp4", "chunks_size": 1}
    (path / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    (path / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "wait"}))
    (path / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 0, "length": steps}))


@pytest.mark.slow
@pytest.mark.parametrize("write", [robomimic_episode, minari_episode, lerobot_episode])
def test_an_episode_is_never_held_whole(cli, tmp_path, write):
    write(tmp_path / "a", STEPS)
    pa.default_memory_pool().release_unused()
    peak = peak_bytes(lambda: convert(cli, tmp_path / "a", tmp_path / "b"))
    assert peak < STEPS * np.prod(FRAME) / 2
