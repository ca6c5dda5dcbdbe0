"""What the stock storage gets wrong in silence is right here, or a clear error."""

import threading
import warnings

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack, tensorclass
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

from rbstorage import CorruptStoreError, FrameStack, SafeMemmapStorage, SchemaError, StorageWarning
from tests.oracle import assert_same, assert_same_rows, reference, steps


@pytest.fixture
def rb():
    with SafeMemmapStorage(10) as storage:
        yield TensorDictReplayBuffer(storage=storage)


@pytest.fixture(params=[4, 13], ids=["filling", "turning"])
def pair(rb, request):
    dense = reference(10)
    for row in steps(0, request.param):
        rb.add(row.clone())
        dense.add(row.clone())
    return rb, dense


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pixels", torch.zeros(3, 4, 32, 31).byte(), r'"pixels".*\(4, 32, 32\).*\(4, 32, 31\)'),
        ("pixels", torch.zeros(3, 1, 32, 32).byte(), r'"pixels".*\(4, 32, 32\).*\(1, 32, 32\)'),
        ("pixels", torch.full((3, 4, 32, 32), 0.7), r'"pixels".*uint8.*float32.*become 0'),
        ("pixels", torch.full((3, 4, 32, 32), 300), "300 would become 44"),
        ("pixels", torch.full((3, 4, 32, 32), -1, dtype=torch.int8), "-1 would become 255"),
        ("step", torch.full((3,), torch.nan), '"step".*nan would become'),
        ("step", NonTensorData("one", batch_size=[3]), '"step" holds int64.*json'),
        ("step", TensorDict({"a": torch.zeros(3)}, [3]), '"step" is a value in some rows'),
        ("next", torch.zeros(3), '"next" is a value in some rows'),
        (("next", "reward"), torch.zeros(3, 2), r'\("next", "reward"\).*\(1,\).*\(2,\)'),
        (("next", "reward"), torch.full((3, 1), 1e39, dtype=torch.float64), "float32.*become inf"),
        (("next", "reward"), torch.full((3, 1), 2**24 + 1), "16777217 would become 16777216"),
        ("note", NonTensorData(object(), batch_size=[3]), '"note" holds a object.*pickle'),
        ("note", NonTensorData({1: "a"}, batch_size=[3]), '"note" holds a dict'),
        ("sparse", torch.zeros(3, 2).to_sparse(), '"sparse" is a torch.sparse_coo tensor'),
        ("huge", torch.zeros(()).expand(3, 2**27), '"huge" takes 537 MB.*268 MB'),
        (("deep",) * 17, torch.zeros(3), "16"),
        ("n" * 1025, torch.zeros(3), "1,025 characters.*1,024"),
    ],
)
def test_a_bad_write_is_named_and_changes_nothing(pair, key, value, message):
    rb, dense = pair
    bad = steps(50, 53).exclude(key).set(key, value)
    with pytest.raises(SchemaError, match=message):
        rb.extend(bad)
    assert_same_rows(rb, dense)
    assert rb.write_count == dense.write_count
    assert torch.equal(rb.extend(steps(60, 63)), dense.extend(steps(60, 63)))
    assert_same_rows(rb, dense)


def test_a_failed_add_is_rolled_back_on_a_storage_given_by_set_storage():
    rb = reference(10)
    rb.set_storage(SafeMemmapStorage(10))
    rb.writer.register_storage(rb.storage)
    rb.add(steps(0, 1)[0])
    with pytest.raises(SchemaError):
        rb.add(steps(1, 2)[0].set("step", torch.tensor(0.5)))
    assert rb.add(steps(1, 2)[0]) == 1


def test_a_failed_direct_write_moves_no_cursor(rb):
    rb.extend(steps(0, 3))
    with pytest.raises(SchemaError):
        rb.storage[2] = TensorDict(step=0.5)
    assert rb.add(steps(3, 4)[0]) == 3


@pytest.mark.parametrize("before", [2, 14])
def test_a_failed_write_leaves_a_max_value_writer_as_it_was(before):
    pair = [
        TensorDictReplayBuffer(storage=kind(10), writer=TensorDictMaxValueWriter(rank_key="step"))
        for kind in (SafeMemmapStorage, LazyTensorStorage)
    ]
    for rb in pair:
        rb.extend(steps(0, before))
    with pytest.raises(SchemaError):
        pair[0].extend(steps(900, 904).set("pixels", torch.zeros(4)))
    for rb in pair:
        rb.extend(steps(20, 29))
    assert_same_rows(*pair)


@pytest.mark.skipif(not hasattr(ReplayBuffer, "_is_consuming"), reason="needs a newer torchrl")
@pytest.mark.parametrize("before", [4, 10])
def test_a_failed_write_leaves_a_consuming_buffer_as_it_was(before):
    pair = [
        TensorDictReplayBuffer(storage=kind(10), consume_after_n_samples=1)
        for kind in (SafeMemmapStorage, LazyTensorStorage)
    ]
    for rb in pair:
        rb.extend(steps(0, before))
        torch.manual_seed(0)
        rb.sample(2)
    with pytest.raises(SchemaError):
        pair[0].extend(steps(50, 55).set("pixels", torch.zeros(5)))
    assert torch.equal(*(rb.extend(steps(20, 25)) for rb in pair))
    assert_same(*(rb.storage[:] for rb in pair))


AGENTS = TensorDict({"seen": torch.ones(2, 3)}, [2, 3])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((torch.ones(2), torch.ones(2)), {"k": torch.ones(2)}),
        (TensorDict({"k": torch.ones(2)}, [2]), (torch.ones(2),)),
        (TensorDict({"g": AGENTS}, [2]), TensorDict({("g", "late"): torch.ones(2)}, [2])),
    ],
)
def test_another_structure_is_refused(first, second):
    rb = ReplayBuffer(storage=SafeMemmapStorage(10))
    rb.extend(first)
    with pytest.raises(SchemaError, match="cannot also hold"):
        rb.extend(second)
    assert type(rb.sample(2)) is type(first)


def test_python_numbers_lose_nothing():
    rb = ReplayBuffer(storage=SafeMemmapStorage(10))
    rb.add({"time": 1766653875.25, "small": torch.zeros(()), "count": 1})
    assert rb[0]["time"].item() == 1766653875.25
    with pytest.raises(SchemaError, match="would become inf"):
        rb.add({"time": 0.0, "small": 1e300, "count": 1})
    with pytest.raises(SchemaError, match="past int64"):
        rb.add({"time": 0.0, "small": 0.1, "count": 2**63})


def test_a_batch_has_one_text_for_each_row_even_if_they_are_equal(rb):
    rb.extend(TensorDict({"word": NonTensorStack("ab", "ab", np.int64(3))}, [3]))
    for rows, words in (([0, 1], ["ab", "ab"]), ([0], ["ab"]), ([1, 2], ["ab", 3])):
        assert rb[torch.tensor(rows)].get("word").tolist() == words
        assert list(rb[torch.tensor(rows)]["word"]) == words


@pytest.mark.parametrize("words", ["abc", "aaa"])
def test_text_is_changed_by_index_and_never_lost_in_a_view(rb, words):
    rb.extend(TensorDict({"word": NonTensorStack(*words), "number": [0, 1, 2]}, [3]))
    rb.update_({"word": NonTensorStack(*"xyz")})
    rb.set_at_("word", NonTensorData("q"), 1)
    rb.set_("number", torch.ones(3))
    rb.update_({"number": torch.zeros(3)})
    rb[2] = TensorDict(word="w")
    assert rb[:].get("word").tolist() == rb[[0, 1, 2]].get("word").tolist() == list("xqw")


def test_too_many_keys_are_refused(rb):
    with pytest.raises(SchemaError, match=r"1,024 keys, but this has 1,025"):
        rb.add(TensorDict({str(number): 0 for number in range(1025)}))


@pytest.mark.parametrize(
    "patch",
    [
        TensorDict(action=torch.arange(4.0), batch_size=[4]),
        TensorDict(action=torch.arange(4.0).view(4, 1), batch_size=[4]),
        {"action": torch.arange(4.0).view(4, 1)},
    ],
)
def test_a_number_for_each_row_is_not_taken_for_one_row(patch):
    storage = SafeMemmapStorage(10)
    storage.set(range(4), TensorDict(action=torch.zeros(4, 4), batch_size=[4]))
    with pytest.raises(SchemaError, match=r'"action" holds float32 of shape \(4,\)'):
        storage[torch.arange(4)] = patch
    assert not storage[:]["action"].any()


@pytest.mark.parametrize(
    "patch",
    [
        TensorDict(action=torch.arange(4.0)),
        TensorDict(action=torch.arange(4.0).view(1, 4), batch_size=[1]),
        {"action": torch.arange(4.0)},
    ],
)
def test_a_patch_of_one_row_goes_to_every_row(patch):
    storage = SafeMemmapStorage(10)
    storage.set(range(4), TensorDict(action=torch.zeros(4, 4), batch_size=[4]))
    storage[torch.arange(4)] = patch
    assert storage[:]["action"].tolist() == [[0, 1, 2, 3]] * 4


def test_a_lossless_cast_is_accepted(rb):
    rb.extend(steps(0, 2))
    rb.extend(steps(2, 4).apply(torch.Tensor.double))
    assert_same(rb[:].exclude("index"), steps(0, 4))


@pytest.mark.parametrize("key", ["log_prob", "depth"])
def test_a_late_key_is_stored_and_a_missing_one_reads_zero(rb, key):
    value = torch.ones(4, 16, 16) if key == "depth" else torch.ones(4)
    with pytest.warns(StorageWarning) as caught:
        rb.extend(steps(0, 4))
        rb.extend(steps(4, 8).set(key, value))
        assert rb[:][key].reshape(8, -1).amax(1).tolist() == [0] * 4 + [1] * 4
        rb.extend(steps(8, 12))
        rb.extend(steps(12, 16))
    assert rb[:][key].reshape(10, -1).amax(1).tolist() == [0] * 6 + [1, 1, 0, 0]
    late, missing = (str(warning.message) for warning in caught)
    assert f'"{key}" first appeared after 4 rows' in late
    assert f'"{key}" is missing' in missing
    assert caught[0].filename == __file__


def test_a_warning_that_is_an_error_leaves_no_trace(pair):
    rb, dense = pair
    with warnings.catch_warnings(), pytest.raises(StorageWarning):
        warnings.simplefilter("error")
        rb.extend(steps(50, 53).set("late", torch.ones(3)))
    assert_same_rows(rb, dense)


def test_items_of_a_lazy_stack_may_lack_a_key(rb):
    rb.extend(lazy_stack([TensorDict(a=1), TensorDict(a=2, b=3.0)]))
    assert rb[:]["b"].tolist() == [0, 3]


def test_strings_come_back_in_order(rb):
    for word in "aabbcd":
        rb.add(TensorDict(word=word, number=1))
    assert [rb[row]["word"] for row in range(6)] == list("aabbcd")
    assert list(rb[:]["word"]) == list("aabbcd")
    assert rb[torch.tensor([5, 0])].get("word").tolist() == ["d", "a"]


def test_json_like_values_round_trip(rb):
    values = [None, "", "naïve \0 \ud800", True, 2**70, -0.5, [1, [2]], {"a": {"b": None}}]
    rb.extend(TensorDict({"info": NonTensorStack(*map(NonTensorData, values))}, [len(values)]))
    read = [rb[row].get("info").data for row in range(len(values))]
    assert read == values
    assert list(map(type, read)) == list(map(type, values))


def test_text_is_overwritten_as_the_ring_turns(rb):
    for number in range(700):
        rb.add(TensorDict(word=f"word {number}"))
    assert list(rb[:]["word"]) == [f"word {number}" for number in range(690, 700)]
    assert rb.storage.stats().shards <= 2


def test_a_batch_over_the_capacity_keeps_its_last_rows_whole(rb):
    rb.extend(steps(0, 37))
    assert_same(rb[torch.arange(10).roll(-7)].exclude("index"), steps(27, 37))


def test_threads_never_mix_rows():
    storage, errors = SafeMemmapStorage(16), []
    truth = steps(0, 64)
    storage.set(torch.arange(16), truth[:16])

    def work(seed):
        generator = np.random.default_rng(seed)
        try:
            for _ in range(40):
                storage.set(generator.integers(0, 16, 20), truth[generator.integers(0, 64, 20)])
                batch = storage[torch.arange(16)]
                assert_same(batch, truth[batch["step"]])
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
def test_odd_keys_stay_apart_and_inside_the_directory(tmp_path, backend):
    keys = ["a/b", "a.b", "a b", "A", "a", "../../up", "", "\0", "ü" * 300, ("x", "y"), "x.y"]
    data = TensorDict({key: torch.full((2,), place) for place, key in enumerate(keys)}, [2])
    root = tmp_path / "one" / "two"
    with SafeMemmapStorage(4, scratch_dir=root, backend=backend) as storage:
        storage.set(range(2), data)
        assert_same(storage[:], data)
    assert all(root in path.parents for path in tmp_path.rglob("*") if path.is_file())


def test_tensors_that_require_grad_are_detached(rb):
    value = torch.ones(2, 16, 16, requires_grad=True)
    rb.extend(TensorDict({"pixels": value * 2, "value": value.sum((1, 2))}, [2]))
    batch = rb[torch.arange(2)]
    assert not batch.requires_grad
    assert batch["value"].tolist() == [256, 256]


def test_rows_past_a_gap_stay_hidden_until_it_is_filled():
    storage = SafeMemmapStorage(10)
    storage.set(range(2), steps(0, 2))
    with pytest.warns(StorageWarning, match="Row 5 is being written, but row 2 never was"):
        storage.set(range(4, 6), steps(4, 6))
    assert len(storage) == 2
    with pytest.raises(IndexError):
        storage[4]
    storage._len = 6
    assert len(storage) == 2
    storage.set(range(2, 4), steps(2, 4))
    assert_same(storage[:], steps(0, 6))


def test_a_shard_removed_under_the_run_is_an_error_and_not_zeros(tmp_path):
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(1000, scratch_dir=tmp_path))
    rb.extend(steps(0, 5))
    for shard in tmp_path.rglob("*.shard"):
        shard.unlink()
    with pytest.raises(CorruptStoreError, match=r"1\.shard was removed"):
        rb.extend(steps(5, 10))
    assert_same(rb[:].exclude("index"), steps(0, 5))
    rb.storage.cleanup()


def test_another_number_of_environments_is_refused():
    rb = ReplayBuffer(storage=SafeMemmapStorage(12, ndim=2))
    rb.extend(torch.zeros(3, 2))
    with pytest.raises(SchemaError, match=r"\(3,\) rows, but received \(4,\)"):
        rb.extend(torch.zeros(4, 2))
    assert len(rb) == 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_size", 0),
        ("max_size", 2.5),
        ("max_size", "many"),
        ("max_size", True),
        ("max_size", 2**31),
        ("ndim", 0),
        ("scratch_dir", 3.5),
        ("scratch_dir", ""),
        ("scratch_dir", "s3://bucket/run"),
        ("device", "meta"),
        ("existsok", "maybe"),
        ("backend", "hdf5"),
        ("compression", None),
        ("frames", "pixels"),
        ("frames", {"pixels": 4}),
        ("disk_budget", "lots"),
        ("ram_budget", -1),
        ("min_free", float("nan")),
        ("preflight", True),
        ("preallocate", "maybe"),
        ("shared_init", "maybe"),
        ("device", "None"),
    ],
)
def test_nonsense_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        SafeMemmapStorage(**{"max_size": 10, name: value})


@pytest.mark.parametrize(("n", "dim"), [(0, -1), (4, 0), (4.5, -1)])
def test_a_nonsense_frame_stack_is_named(n, dim):
    with pytest.raises(ValueError, match="FrameStack's"):
        FrameStack(n, dim)


@tensorclass
class Agent:
    seen: torch.Tensor
    extra: torch.Tensor | None = None
    label: str | None = None


def test_a_tensorclass_keeps_the_values_that_are_outside_its_tensordict():
    rb = ReplayBuffer(storage=SafeMemmapStorage(10))
    for label in "ab":
        rb.extend(Agent.from_tensordict(TensorDict({"seen": [1, 2]}, [2]), {"label": label}))
    assert [rb[row].label for row in range(4)] == list("aabb")


def test_a_lazy_stack_of_tensorclasses_keeps_a_field_that_only_some_have():
    rb = ReplayBuffer(storage=SafeMemmapStorage(10))
    rb.extend(lazy_stack([Agent(torch.ones(())), Agent(torch.ones(()), torch.tensor(3))]))
    assert rb[torch.arange(2)].extra.tolist() == [0, 3]


@pytest.mark.parametrize("kind", [TensorDict, Agent])
def test_agents_that_were_alike_and_now_differ_are_refused(kind):
    def rows(**extra):
        agents = [kind(seen=torch.ones(2), **keys, batch_size=[2]) for keys in ({}, extra)]
        return TensorDict({"agents": lazy_stack(agents, 1)}, [2])

    rb = ReplayBuffer(storage=SafeMemmapStorage(10))
    rb.extend(rows())
    with pytest.raises(SchemaError, match='"agents" is a stack whose members differ'):
        rb.extend(rows(extra=torch.ones(2)))
    assert len(rb) == 2


def test_text_that_only_one_agent_has_is_kept(rb):
    agents = [
        TensorDict(seen=torch.ones(2), **keys, batch_size=[2]) for keys in ({}, {"say": "go"})
    ]
    rb.extend(TensorDict({"agents": lazy_stack(agents, 1)}, [2]))
    assert rb[0]["agents"][1]["say"] == "go"
