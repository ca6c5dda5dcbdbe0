"""Whatever is saved comes back, into any storage that can hold it."""

import copy
import itertools
import pickle
import shutil
from collections import OrderedDict, namedtuple

import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass
from torch.utils._pytree import tree_flatten
from torchrl.data import (
    LazyMemmapStorage,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

import rbstorage
from rbstorage import CorruptStoreError, SafeMemmapStorage, StorageFullError, StorageWarning
from rbstorage.store.lifecycle import load
from tests.buffers import (
    ON_DISK,
    SNAPSHOT,
    assert_holds,
    buffer,
    contents,
    read_only,
    ring,
    rows_of,
    shard_files,
    with_text,
    write,
)
from tests.oracle import (
    CONFIGS,
    assert_same,
    assert_same_rows,
    reference,
    skip_on_torchrl_0_13,
    steps,
)

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]
Pair = namedtuple("Pair", "image number")


@tensorclass
class Record:
    image: torch.Tensor
    number: torch.Tensor


def by_save(source, target, path):
    rbstorage.save(source, path / "saved")
    target.loads(path / "saved")


def by_dumps(source, target, path):
    source.dumps(path / "saved")
    target.loads(path / "saved")


def by_state_dict(source, target, path):
    torch.save(source.state_dict(), path / "saved.pt")
    target.load_state_dict(torch.load(path / "saved.pt", weights_only=False))


ROUTES = [by_save, by_dumps, by_state_dict]


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [*itertools.product(ON_DISK, ON_DISK)]
    + [pair for ram in CONFIGS if ram not in ON_DISK for pair in ((ram, "zstd"), ("raw", ram))],
)
def test_any_backend_codec_and_tier_loads_into_any_other(saved, loaded, tmp_path):
    rb = buffer(config=loaded)
    by_save(write(buffer(config=saved), 0, 100, with_text), rb, tmp_path)
    assert_holds(rb, ring(100), with_text)
    assert rb.write_count == 100
    if "compression" in CONFIGS[loaded]:
        assert rb.storage.stats().compressed == (CONFIGS[loaded]["compression"] != "none")
    assert_holds(write(rb, 100, 140, with_text), ring(140), with_text)


@pytest.mark.parametrize("config", ["zstd", "zarr-raw", "ram-zarr"])
@pytest.mark.parametrize("route", ROUTES)
def test_loading_replaces_the_rows_and_their_schema(route, config, tmp_path):
    rb = buffer(config=config)
    rb.extend(TensorDict({"other": torch.ones(50, 20, 20)}, [50]))
    route(write(buffer(config=config), 0, 30, with_text), rb, tmp_path)
    assert_holds(rb, range(30), with_text)


@pytest.mark.parametrize("config", ["raw", "zarr-zstd", "ram-zstd"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])
def test_a_pickle_is_a_copy(duplicate, config, tmp_path):
    rb = write(buffer(config=config, scratch_dir=tmp_path), 0, 80, with_text)
    twin = duplicate(rb)
    write(rb, 80, 150, with_text).storage.cleanup()
    assert_holds(write(twin, 80, 90, with_text), ring(90), with_text)


def test_a_state_dict_keeps_frames_encoded_and_is_safe_to_load(tmp_path):
    storage = write(buffer(config="zstd"), 0, 64).storage
    torch.save(storage.state_dict(), tmp_path / "state.pt")
    assert (tmp_path / "state.pt").stat().st_size < storage.stats().logical_bytes / 10
    rb = buffer()
    rb.storage.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_holds(rb, range(64))


def without_frames(start, stop):
    return steps(start, stop).exclude("pixels", ("next", "pixels"))


@pytest.mark.parametrize("source", [steps, without_frames])
@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
@pytest.mark.parametrize("route", ROUTES)
def test_a_larger_capacity_goes_on_after_the_newest_row(route, config, source, tmp_path):
    rb = buffer(100, config)
    route(write(buffer(config=config), 0, 90, source), rb, tmp_path)
    assert_holds(rb, range(26, 90), source)
    assert_holds(write(rb, 90, 130, source), [*range(126, 130), *range(30, 126)], source)


def test_a_smaller_capacity_loads_only_if_the_rows_fit(tmp_path):
    rbstorage.save(write(buffer(), 0, 40), tmp_path / "saved")
    rb = buffer(40)
    rb.loads(tmp_path / "saved")
    assert_holds(write(rb, 40, 45), ring(45, 40))
    small = write(buffer(39), 0, 5)
    with pytest.raises(ValueError, match="holds 40 rows, but max_size is 39"):
        small.loads(tmp_path / "saved")
    assert_holds(write(small, 5, 9), range(9))


def by_envs(start, stop):
    return torch.stack([steps(start + 1000 * env, stop + 1000 * env) for env in range(3)])


@pytest.mark.parametrize(("config", "max_size"), [("raw", 60), ("zarr-zstd", 60), ("raw", 90)])
@pytest.mark.parametrize("route", ROUTES)
def test_two_dimensions(route, config, max_size, tmp_path):
    rb = buffer(max_size, config, ndim=2)
    route(write(buffer(59, ndim=2), 0, 27, by_envs, 9), rb, tmp_path)
    expected = write(reference(max_size, 2), 0 if max_size == 60 else 7, 27, by_envs, 10)
    assert_same_rows(write(rb, 27, 33, by_envs), write(expected, 27, 33, by_envs))


def test_another_ndim_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Pass ndim=2"):
        by_save(write(buffer(ndim=2), 0, 5, by_envs), buffer(), tmp_path)


def agents(image, number):
    members = [TensorDict(image=image, batch_size=[5]), TensorDict(n=number, batch_size=[5])]
    return TensorDict(agents=LazyStackedTensorDict(*members, stack_dim=1), batch_size=[5])


@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
@pytest.mark.parametrize(
    "build",
    [
        lambda image, number: image,
        lambda image, number: (image, [number, {"a.b/c": number.bfloat16(), "": {}}]),
        lambda image, number: OrderedDict(z=Pair(image, number), a={3: number, -1: image / 255}),
        lambda image, number: Record(image, number, batch_size=[5]),
        lambda image, number: TensorDict(
            team=TensorDict(image=image, name="red", empty={}, batch_size=[5, 4]),
            nothing=torch.zeros(5, 0),
            batch_size=[5],
        ),
        agents,
    ],
)
def test_structures_come_back(build, config, tmp_path):
    source = ReplayBuffer(storage=SafeMemmapStorage(8))
    source.extend(build(steps(0, 5)["pixels"], torch.arange(5)))
    rb = ReplayBuffer(storage=SafeMemmapStorage(8, **CONFIGS[config]))
    by_save(source, rb, tmp_path)
    actual, expected = rows_of(rb), rows_of(source)
    assert type(actual) is type(expected)
    if hasattr(expected, "batch_size"):
        assert repr(actual) == repr(expected) and (actual == expected).all()
        return
    (leaves, structure), (expected_leaves, expected_structure) = map(
        tree_flatten, (actual, expected)
    )
    assert structure == expected_structure
    for pair in zip(leaves, expected_leaves, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
@pytest.mark.parametrize("was_written", [False, True])
@pytest.mark.parametrize("is_prioritized", [False, True])
def test_an_empty_buffer_saves_and_loads(is_prioritized, was_written, config, tmp_path):
    source, rb = (
        buffer(config=each, sampler=prioritized() if is_prioritized else None)
        for each in (config, "raw")
    )
    write(source, 0, 10 * was_written, with_text).empty()
    by_save(source, write(rb, 0, 20, with_text), tmp_path)
    assert len(rb) == 0
    assert_holds(write(rb, 0, 5, with_text), range(5), with_text)


@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
def test_a_checkpoint_loads_twice_and_later_writes_never_change_it(config, tmp_path):
    source, first, second = (buffer(config=config) for _ in range(3))
    by_save(write(source, 0, 100), first, tmp_path)
    saved = contents(tmp_path)
    second.loads(tmp_path / "saved")
    for rb in (source, first):
        rb[:10] = rb[10:20]
        write(rb, 100, 300).empty()
    first.storage.cleanup()
    source.loads(tmp_path / "saved")
    assert contents(tmp_path) == saved
    shutil.rmtree(tmp_path / "saved")
    assert_holds(source, ring(100))
    assert_holds(second, ring(100))


@pytest.mark.parametrize("config", ["zstd", "zarr-raw"])
@pytest.mark.parametrize("archive", ["zip", "gztar"])
def test_a_checkpoint_can_be_archived_and_moved(archive, config, tmp_path):
    source = write(buffer(config=config), 0, 100, with_text)
    rbstorage.save(source, tmp_path / "saved")
    packed = shutil.make_archive(tmp_path / "packed", archive, tmp_path / "saved")
    source.storage.cleanup()
    shutil.rmtree(tmp_path / "saved")
    shutil.unpack_archive(packed, tmp_path / "else where")
    rb = buffer(config=config)
    rb.loads(tmp_path / "else where")
    assert_holds(rb, ring(100), with_text)


def test_a_checkpoint_of_symbolic_links_loads(tmp_path):
    rbstorage.save(write(buffer(), 0, 64), tmp_path / "saved")
    for path in shard_files(tmp_path / "saved"):
        path.rename(path.parent.with_name(path.name))
        path.symlink_to(f"../{path.name}")
    rb = buffer()
    rb.loads(tmp_path / "saved")
    assert_holds(rb, range(64))


def prioritized(capacity=64):
    return PrioritizedSampler(capacity, alpha=0.7, beta=0.5)


def test_a_read_only_checkpoint_loads(tmp_path):
    source = write(buffer(sampler=prioritized(), generator=torch.Generator()), 0, 100)
    rbstorage.save(source, tmp_path / "saved")
    rb = buffer(sampler=prioritized())
    with read_only(tmp_path / "saved", tmp_path / "view") as view:
        rb.loads(view)
    assert_holds(write(rb, 100, 120), ring(120))


def train(rb, start, stop):
    batches = []
    for at in range(start, stop, 10):
        batches.append(write(rb, at, at + 10).sample())
        rb.update_priority(batches[-1]["index"], batches[-1]["step"] % 7 + 0.3)
    return torch.cat(batches)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "sampler",
    [
        prioritized,
        SamplerWithoutReplacement,
        lambda: SliceSampler(slice_len=4, end_key=("next", "done")),
    ],
)
def test_samples_are_the_same_as_without_a_checkpoint(sampler, route, tmp_path):
    source, rb = (
        buffer(sampler=sampler(), generator=torch.Generator().manual_seed(seed)) for seed in (1, 2)
    )
    train(source, 0, 100)
    route(source, rb, tmp_path)
    route(source, rb, tmp_path)
    assert_same(rb.sample(), source.sample())
    assert_same(train(rb, 100, 200), train(source, 100, 200))


@pytest.mark.parametrize("route", ROUTES)
def test_priorities_follow_their_rows_into_a_larger_capacity(route, tmp_path):
    source, rb = write(buffer(sampler=prioritized()), 0, 90), buffer(200, sampler=prioritized(200))
    source.update_priority(torch.arange(64), (rows_of(source)["step"] == 70) * 1e6)
    route(source, rb, tmp_path)
    assert rb.sample(100)["step"].unique().tolist() == [70]
    assert write(rb, 90, 220).sample(3000)["step"].unique().tolist() == [70, *range(90, 220)]


@skip_on_torchrl_0_13("loads this writer's heap as lists, which it cannot push to")
def test_a_max_value_writer_keeps_the_best_rows_in_a_larger_capacity(tmp_path):
    source, rb = (buffer(n, writer=TensorDictMaxValueWriter(rank_key="step")) for n in (20, 30))
    by_save(write(source, 0, 27, batch=9), rb, tmp_path)
    assert sorted(rows_of(write(rb, 27, 42, batch=5))["step"].tolist()) == list(range(12, 42))


@skip_on_torchrl_0_13("cannot dump an ensemble")
def test_an_ensemble_is_saved_whole(tmp_path):
    source = ReplayBufferEnsemble(write(buffer(), 0, 70), write(buffer(config="zarr-raw"), 5, 20))
    members = [buffer(100), buffer()]
    by_save(source, ReplayBufferEnsemble(*members), tmp_path)
    assert_holds(write(members[0], 70, 75), range(6, 75))
    assert_holds(members[1], range(5, 20))


def test_a_state_dict_without_frames_suits_the_stock_storage(tmp_path):
    rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(64, scratch_dir=tmp_path / "stock"))
    by_state_dict(write(buffer(), 0, 90, without_frames), rb, tmp_path)
    assert_holds(rb, ring(90), without_frames)


@pytest.fixture
def large(tmp_path):
    rbstorage.save(write(buffer(300), 0, 300, shape=(64, 64)), tmp_path / "saved")
    return tmp_path / "saved"


def test_a_checkpoint_that_cannot_fit_changes_nothing(large):
    rb = write(buffer(300, disk_budget="900kB", ram_budget=0, preflight="off"), 0, 5)
    with pytest.raises(StorageFullError, match=r"needs 1\.\d MB once loaded"):
        rb.loads(large)
    assert_holds(rb, range(5))


def test_raw_frames_are_compressed_if_that_makes_them_fit(large):
    rb = buffer(300, compression="auto", disk_budget="900kB", ram_budget=0)
    rb.loads(large)
    assert_holds(rb, range(300), shape=(64, 64))
    assert rb.storage.stats().disk_bytes <= 900_000


def test_frames_past_the_disk_budget_load_into_ram(large):
    rb = buffer(300, disk_budget="900kB")
    with pytest.warns(StorageWarning, match="they are in RAM"):
        rb.loads(large)
    assert_holds(rb, range(300), shape=(64, 64))
    assert rb.storage.stats().disk_bytes <= 900_000


def test_a_save_during_a_load_is_noticed(tmp_path, monkeypatch):
    source, check = write(buffer(), 0, 64, without_frames), load.verify
    rbstorage.save(source, tmp_path / "saved")

    def check_and_save(reader):
        check(reader)
        rbstorage.save(write(source, 64, 70, without_frames), tmp_path / "saved")

    monkeypatch.setattr(load, "verify", check_and_save)
    with pytest.raises(RuntimeError, match="saved again while it was being loaded"):
        buffer().loads(tmp_path / "saved")


def test_a_path_with_no_checkpoint_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        buffer().loads(tmp_path)
    write(buffer(scratch_dir=tmp_path / SNAPSHOT), 0, 5).storage.close()
    with pytest.raises(CorruptStoreError, match=r"rbstorage\.resume"):
        buffer().loads(tmp_path)


def test_a_load_may_change_the_size_of_frames_that_no_shard_holds():
    large, small = (steps(0, 3, shape).apply(torch.zeros_like) for shape in ((84, 84), (64, 64)))
    rb, other = buffer(), buffer()
    rb.extend(large), other.extend(small), rb.sample()
    rb.load_state_dict(other.state_dict())
    assert torch.equal(rows_of(rb)["pixels"], small["pixels"])
