"""One collector that hands over one row at a time."""

import pytest
import torch
import xxhash
from torchrl.collectors import Collector
from torchrl.data import TensorDictReplayBuffer
from torchrl.envs import ExcludeTransform, Resize, ToTensorImage

from rbstorage import SafeMemmapStorage
from rbstorage.demo.envs import make_env
from tests.setups.world import PixelEnv, Policy, check_ring, check_rows, frames_per_step

pytestmark = pytest.mark.slow

FLOAT_COPIES = ["pixels_float", ("next", "pixels_float")]
KEPT = ["pixels", "action", ("next", "pixels"), ("next", "reward"), ("next", "done")]


def fingerprints(rows):
    """Digests stand in for the dense rows, which would take 180 MB."""
    columns = [rows[key].contiguous().numpy() for key in KEPT]
    return [
        [xxhash.xxh3_128_digest(column[i].tobytes()) for column in columns]
        for i in range(len(rows))
    ]


def make_cartpole():
    pytest.importorskip("dm_control")
    try:
        env = make_env("dm_control:cartpole-swingup", size=96)
    except ImportError as error:
        pytest.skip(str(error))
    # Shadows, reflections and multisampling take most of a software renderer's time.
    model = env.base_env.physics.model
    model.vis.quality.shadowsize = model.vis.quality.offsamples = 0
    model.mat_reflectance[:] = 0
    env.insert_transform(-2, Resize(84, 84))  # before UnsqueezeTransform and CatFrames
    env.append_transform(
        ToTensorImage(
            in_keys=["pixels"], out_keys=["pixels_float"], from_int=True, shape_tolerant=True
        )
    )
    return env


def test_cartpole_from_pixels_with_room_for_a_million_steps(tmp_path):
    env = make_cartpole()
    env.set_seed(0)
    torch.manual_seed(0)
    collector = Collector(env, frames_per_batch=1, init_random_frames=1000, total_frames=1020)

    with SafeMemmapStorage(1_000_000, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(
            storage=storage,
            batch_size=128,
            transform=ExcludeTransform(*FLOAT_COPIES, inverse=True),
        )
        produced = []
        for row in collector:
            assert row["pixels_float"].dtype == torch.float32
            produced += fingerprints(row)
            buffer.extend(row)
            if len(buffer) > 1000:
                batch = buffer.sample()
                assert batch["pixels"].shape == (128, 4, 3, 84, 84)
                assert fingerprints(batch) == [produced[i] for i in batch["index"].flatten()]
        collector.shutdown()

        assert len(buffer) == 1020
        assert not set(FLOAT_COPIES) & set(batch.keys(include_nested=True))
        assert 0.9 < frames_per_step(storage) / 3 <= 1.1  # three planes make an RGB frame


def test_single_rows_fill_the_ring_and_turn_it(tmp_path):
    collector = Collector(
        PixelEnv(1), Policy(), frames_per_batch=1, init_random_frames=100, total_frames=300
    )
    with SafeMemmapStorage(200, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage, batch_size=128)
        for count, row in enumerate(collector, start=1):
            buffer.extend(row)
            if count % 10 == 0:
                check_rows(buffer.sample())
            if count == 200:
                assert frames_per_step(storage) <= 1.1
        collector.shutdown()

        rows = check_ring(buffer)
        assert sorted(rows["step"].tolist()) == list(range(100, 300))
        assert torch.equal(rows["value"], rows["step"] + 0.5)
