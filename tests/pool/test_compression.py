import pytest
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

from rbstorage import SafeMemmapStorage, resume
from tests.oracle import CONFIGS, assert_same, steps

COMPRESSED = ["delta", "zstd", "zarr-zstd"]


def frame_bytes(pixels, compression="none", **options):
    with SafeMemmapStorage(20_000, compression=compression, **options) as storage:
        rows = torch.arange(len(pixels))
        storage.set(rows, TensorDict({"pixels": pixels}, [len(pixels)]))
        assert_same(storage[rows]["pixels"], pixels)
        return storage.stats().frame_bytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_floats_that_are_levels_over_255_take_the_space_of_uint8(dtype):
    pixels = steps(0, 100, noise=True)["pixels"]
    assert frame_bytes(pixels.to(dtype) / 255, compression="zstd") < 1.1 * frame_bytes(pixels)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x * (1 / 255),
        lambda x: torch.where(x == 0, -0.0, x / 255),
        lambda x: torch.where(x == 1, torch.nan, x / 255),
        lambda x: torch.where(x == 1, torch.inf, x / 255),
        lambda x: (x + 256.0) / 255,
        lambda x: (x.int() * 257).to(torch.uint16),
    ],
)
@pytest.mark.parametrize("config", COMPRESSED)
def test_other_floats_and_depth_images_are_compressed_exactly(convert, config):
    pixels = convert(steps(0, 100)["pixels"])
    assert frame_bytes(pixels, **CONFIGS[config]) < frame_bytes(pixels) / 2


@pytest.mark.parametrize("config", COMPRESSED)
def test_noise_does_not_grow(config):
    pixels = steps(0, 700, noise=True)["pixels"]
    raw_bytes = frame_bytes(pixels, **CONFIGS[config] | {"compression": "none"})
    assert frame_bytes(pixels, **CONFIGS[config]) <= 1.02 * raw_bytes


def test_zstd_goes_on_from_delta_planes_too_large_to_be_its_reference(tmp_path):
    rows = steps(0, 4, (1200, 1200), stack=1)
    for compression, written in (("delta", rows[:2]), ("zstd", rows[2:])):
        with SafeMemmapStorage(4, scratch_dir=tmp_path, compression=compression) as storage:
            rb = ReplayBuffer(storage=storage)
            resume(rb)
            rb.extend(written)
            assert_same(rb[torch.arange(len(rb))]["pixels"], rows["pixels"][: len(rb)])
            length = len(rb)
    assert length == 4
