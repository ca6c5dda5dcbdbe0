"""Whatever works on LazyMemmapStorage gives the same result here."""

import collections
import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.utils._pytree import tree_flatten
from torchrl.data import (
    LazyMemmapStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.data.replay_buffers.checkpointers import FlatStorageCheckpointer
from torchrl.envs import ToTensorImage

from rbstorage import SafeMemmapStorage
from rbstorage.pool.reader import KindReader
from rbstorage.system import memory
from tests.oracle import assert_same, assert_same_rows, steps

STORAGES = (SafeMemmapStorage, LazyMemmapStorage)
SAMPLERS = {
    "random": RandomSampler,
    "without replacement": SamplerWithoutReplacement,
    "prioritized": lambda: PrioritizedSampler(60, 0.7, 0.5),
    "slice": lambda: SliceSampler(slice_len=4, strict_length=False),
    "slice, once": lambda: SliceSamplerWithoutReplacement(slice_len=4, strict_length=False),
    "slice, prioritized": lambda: PrioritizedSliceSampler(60, 0.7, 0.5, slice_len=4),
}


def episodes(start, stop, ndim=1):
    if ndim == 2:
        return torch.stack([episodes(start + offset, stop + offset) for offset in (0, 1000)])
    data = steps(start, stop)
    data["next", "done"] = (data["step"] % 10 == 9)[:, None]
    for flag in ("done", "terminated", "truncated"):
        data[flag] = torch.zeros_like(data["next", flag])
    return data


def filled(kind, ndim=1, stop=80, **options):
    rb = TensorDictReplayBuffer(storage=kind(60, ndim=ndim), **options)
    for start in range(0, stop, 10):
        rb.extend(episodes(start, start + 10, ndim))
    return rb


@pytest.fixture
def decoded(monkeypatch):
    """The number of planes that each read has decoded."""
    counts, gather = [], KindReader.gather

    def counting(self, ids, *others):
        counts.append(len(ids))
        gather(self, ids, *others)

    monkeypatch.setattr(KindReader, "gather", counting)
    return counts


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_samplers_give_the_same_batches_and_decode_no_more(sampler, ndim, decoded):
    results = []
    for kind in STORAGES:
        rb = filled(kind, ndim, sampler=SAMPLERS[sampler]())
        torch.manual_seed(1)
        np.random.seed(1)
        results.append([rb.sample(8) for _ in range(3)])
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)
        assert type(ours["pixels"]) is torch.Tensor
    assert 0 < max(decoded) <= 8 * 8


INDICES = [
    3,
    -1,
    np.int64(2),
    torch.tensor(4),
    torch.tensor([5, -2, 5]),
    torch.tensor([[0, 1], [2, 3]]),
    torch.tensor([], dtype=torch.long),
    torch.arange(10) % 3 == 0,
    np.array([1, 7], np.int32),
    np.arange(10) > 6,
    [1, 2],
    range(2, 5),
    slice(None),
    slice(1, 8, 3),
    slice(0, 0),
    ...,
    None,
    (torch.tensor([1, 2]),),
    "pixels",
    ("next", "reward"),
]
INDICES_2D = [
    (3, 1),
    (slice(None), 1),
    (2, slice(None)),
    (torch.tensor([1, 2]), torch.tensor([0, 1])),
    (torch.tensor([[1], [2]]), torch.tensor([0, 1])),
    (slice(1, 3), torch.tensor([1])),
    (..., 0),
]


@pytest.mark.parametrize(
    ("ndim", "index"), [(1, each) for each in INDICES] + [(2, e) for e in INDICES + INDICES_2D]
)
def test_every_index_reads_the_same(ndim, index):
    ours, theirs = (filled(kind, ndim, stop=10).storage for kind in STORAGES)
    assert_same(ours[index], theirs[torch.tensor(index) if type(index) is np.ndarray else index])


@pytest.mark.parametrize("index", [10, -11, torch.tensor([0, 10])])
def test_rows_that_were_never_written_cannot_be_read(index):
    with pytest.raises(IndexError):
        filled(SafeMemmapStorage, stop=10).storage[index]


@pytest.mark.parametrize(
    ("ndim", "index"),
    [(1, each) for each in INDICES[:5] + INDICES[8:9] + INDICES[10:14]]
    + [(2, each) for each in INDICES[:2] + INDICES[12:14] + INDICES_2D],
)
def test_every_index_writes_the_same(ndim, index):
    pair = [filled(kind, ndim) for kind in STORAGES]
    source = filled(LazyMemmapStorage, ndim, stop=140).storage[index].clone()
    for rb in pair:
        rb.storage[index] = source.exclude("step")
    assert_same_rows(*pair)


def test_a_patch_broadcasts():
    pair = [filled(kind) for kind in STORAGES]
    for rb in pair:
        rb.set_at_("step", 5, slice(3, 9))
        rb.set_at_("pixels", 7, 11)
        rb[:]["pixels"][20:22, 1] = 9
    assert_same_rows(*pair)


def test_the_max_value_writer_keeps_the_same_rows():
    pair = [
        TensorDictReplayBuffer(storage=kind(9), writer=TensorDictMaxValueWriter(rank_key="rank"))
        for kind in STORAGES
    ]
    for part in steps(0, 40).set("rank", torch.randperm(40)).split(6):
        for rb in pair:
            rb.extend(part.clone())
    assert_same_rows(*pair)


def test_ensembles_prefetch_and_transforms_give_the_same_batches():
    batches = []
    for kind in STORAGES:
        members = [filled(kind, transform=ToTensorImage(shape_tolerant=True)) for _ in range(2)]
        ensemble = ReplayBufferEnsemble(*members, sample_from_all=True, batch_size=8)
        prefetching = filled(kind, prefetch=1, batch_size=4, generator=torch.Generator())
        torch.manual_seed(0)
        batches.append([ensemble.sample().to_tensordict(), prefetching.sample()])
    for ours, theirs in zip(*batches, strict=True):
        assert_same(ours, theirs)


def test_priorities_are_updated_from_samples():
    batches = []
    for kind in STORAGES:
        rb = TensorDictPrioritizedReplayBuffer(storage=kind(60), alpha=1, beta=1, batch_size=8)
        rb.extend(steps(0, 50))
        np.random.seed(0)
        rb.update_tensordict_priority(rb.sample().set("td_error", torch.arange(8.0) * 99))
        batches.append(rb.sample())
    assert_same(*batches)


Pair = collections.namedtuple("Pair", ["image", "number"])


@tensorclass
class Step:
    pixels: torch.Tensor
    inner: TensorDict
    label: str
    absent: torch.Tensor | None = None


def structures():
    pixels, numbers = steps(0, 5)["pixels"], torch.arange(5)
    return [
        pixels,
        numbers,
        (pixels, numbers),
        Pair(pixels, numbers),
        {"a": [pixels, (numbers,)], 30: numbers, "none": {}},
        collections.OrderedDict(z=numbers, a=pixels),
    ]


@pytest.mark.parametrize("data", structures(), ids=lambda data: type(data).__name__)
@pytest.mark.parametrize("index", [torch.arange(5), slice(None)])
def test_tensors_and_pytrees_keep_their_structure(data, index):
    rb = ReplayBuffer(storage=SafeMemmapStorage(8))
    rb.extend(data)
    for storage in (rb.storage, pickle.loads(pickle.dumps(rb.storage))):
        (ours, our_structure), (given, structure) = tree_flatten(storage[index]), tree_flatten(data)
        assert our_structure == structure
        for leaf, expected in zip(ours, given, strict=True):
            assert_same(leaf, expected)


def test_a_tensorclass_comes_back_as_one():
    inner = TensorDict({"each": torch.ones(5, 2, 3)}, [5, 2])
    data = Step(steps(0, 5)["pixels"], inner, "pong", batch_size=[5])
    rb = ReplayBuffer(storage=SafeMemmapStorage(8))
    rb.extend(data)
    for read in (rb[torch.arange(5)], rb[:]):
        assert (type(read), read.label, read.absent) == (Step, "pong", None)
        assert_same(read.pixels, data.pixels)
        assert_same(read.inner, inner)


def test_agents_of_different_shapes_stay_a_lazy_stack():
    agents = [TensorDict({"seen": torch.rand(5, size)}, [5]) for size in (2, 3)]
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(8))
    rb.extend(TensorDict({"agents": lazy_stack(agents, 1)}, [5]))
    for read in (rb[torch.arange(5)], rb[:]):
        for place, agent in enumerate(agents):
            assert_same(read["agents"][:, place], agent)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("index", [slice(None), torch.arange(2), 0])
def test_names_of_dimensions_are_kept(ndim, index):
    reads = []
    for kind in STORAGES:
        rb = TensorDictReplayBuffer(storage=kind(60, ndim=ndim))
        rb.extend(episodes(0, 10, 2).refine_names("env", "time"))
        reads.append(rb.storage[index])
    assert reads[0].names == reads[1].names


def test_a_copy_is_independent_and_removes_nothing(tmp_path):
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(60, scratch_dir=tmp_path))
    rb.extend(steps(0, 10))
    twin = copy.deepcopy(rb)
    twin.extend(steps(10, 20))
    assert_same(twin[:].exclude("index"), steps(0, 20))
    twin.storage.cleanup()
    assert_same(rb[:].exclude("index"), steps(0, 10))


def test_a_view_keeps_its_storage_open():
    storage = SafeMemmapStorage(10)
    storage.set(range(10), steps(0, 10))
    view = storage[:]
    del storage
    assert_same(view, steps(0, 10))


def test_one_of_torchrls_own_checkpointers_works(tmp_path):
    pair = [filled(SafeMemmapStorage, stop=30, checkpointer=FlatStorageCheckpointer())]
    pair.append(filled(LazyMemmapStorage, stop=30, checkpointer=FlatStorageCheckpointer()))
    loaded = []
    for kind, rb in zip(STORAGES, pair, strict=True):
        rb.dumps(tmp_path / kind.__name__)
        loaded.append(filled(kind, stop=10, checkpointer=FlatStorageCheckpointer()))
        loaded[-1].loads(tmp_path / kind.__name__)
    assert_same_rows(*loaded)


@pytest.mark.parametrize("stop", [30, 80], ids=["filling", "turning"])
def test_a_transform_never_changes_what_later_reads_see(stop):
    rb = filled(SafeMemmapStorage, stop=stop, transform=ToTensorImage(shape_tolerant=True))
    assert_same(rb[:], rb[:].clone())
    assert_same(rb.storage[:], filled(LazyMemmapStorage, stop=stop).storage[:])
    rb.set_("pixels", torch.ones(len(rb), 4, 32, 32, dtype=torch.uint8))
    assert (rb.storage[torch.arange(3)]["pixels"] == 1).all()


def test_looking_at_other_keys_decodes_nothing(decoded):
    rb = filled(SafeMemmapStorage)
    assert rb["next", "reward"].shape == (60, 1)
    assert "rows=60 of 60" in repr(rb)
    assert not decoded


def test_a_hidden_decode_that_would_not_fit_names_the_cheap_way(monkeypatch):
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(3000), transform=ToTensorImage())
    rb.extend(steps(0, 1, (3, 32, 32)).expand(3000))
    monkeypatch.setattr(memory, "probe_memory", lambda: memory.Memory(10**9, 10**8))
    with pytest.raises(MemoryError, match=r'3,000 rows of "pixels".*rb\.storage\[:\]\[key\]'):
        rb["next", "reward"]
    assert rb.storage[:]["next", "reward"].shape == (3000, 1)


def test_each_write_is_one_revision():
    rb = filled(SafeMemmapStorage)
    before = rb.storage._mutation_revision
    rb.extend(episodes(0, 3))
    rb.storage[0] = steps(9, 10)[0]
    assert rb.storage._mutation_revision == before + 2


def test_stats_count_rows_and_bytes():
    rb = filled(SafeMemmapStorage, stop=50)
    stats = rb.storage.stats()
    assert (stats.rows, stats.max_rows, stats.ram_bytes) == (50, 60, 0)
    assert stats.logical_bytes == rb[torch.arange(50)].bytes()
    assert stats.disk_bytes > stats.frame_bytes > 54 * 2 * 32  # two rows of each are noise
    assert stats.as_dict()["saving"] == stats.saving > 6
    with pytest.raises(AttributeError):
        stats.rows = 0


def test_a_closed_storage_says_so():
    rb = filled(SafeMemmapStorage)
    rb.storage.close()
    rb.storage.close()
    for action in (lambda: rb.sample(2), lambda: rb.extend(steps(0, 2))):
        with pytest.raises(RuntimeError, match="closed"):
            action()
    assert "closed" in repr(rb)
