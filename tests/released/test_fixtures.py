"""What the release da6d32a wrote still opens, holds the same rows, and takes new ones.

If one of these tests fails, mend the code and not the fixture: users have such files.
"""

import json
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torchrl.data import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from tests.oracle import assert_same
from tests.released import files
from tests.released.rows import (
    CUT_OFF,
    FIXTURES,
    FRAMES,
    MAX_SIZE,
    WRITTEN,
    priorities,
    ring,
    transitions,
)

RAW, ZSTD, ZARR = {"compression": "none"}, {"compression": "zstd"}, {"backend": "zarr"}
# Each store's options, and the steps that it holds once it is open.
STORES = {
    "closed-raw": (RAW, WRITTEN),
    "open-shard-raw": (RAW, WRITTEN),
    "open-shard-zstd": (ZSTD, WRITTEN),
    "open-shard-zarr": (ZARR, WRITTEN),
    "pending-redo-raw": (RAW, CUT_OFF),
    "pending-redo-zarr": (ZARR, CUT_OFF),
}
KILLED = [name for name in STORES if name != "closed-raw"]
each_target = pytest.mark.parametrize("options", [RAW, ZSTD, ZARR], ids=["raw", "zstd", "zarr"])


@pytest.fixture
def buffer(closing):
    def make(root=None, kind=TensorDictReplayBuffer, frames=FRAMES, **options):
        storage = SafeMemmapStorage(MAX_SIZE, scratch_dir=root, frames=frames, **options)
        return kind(storage=closing(storage))

    return make


@pytest.fixture
def store(unpacked):
    def unpack(name):
        root = unpacked(name)
        if name in KILLED:
            files.move_to_this_boot(root)
        return root

    return unpack


def assert_holds(storage, steps, keys=None, *, is_indexed=True):
    """The rows are the transitions `steps`, in that order. A buffer adds the key "index"."""
    assert len(storage) == len(steps)
    rows, expected = storage[torch.arange(len(steps))], transitions(0, max(steps) + 1)[steps]
    if is_indexed:
        assert rows.pop("index").tolist() == list(range(len(steps)))
    if keys is None:
        assert rows.pop("task").tolist() == expected.pop("task").tolist()
    assert_same(rows, expected if keys is None else expected.select(*keys))


def assert_goes_on(rb, written, keys=None):
    """It holds `written` steps, and takes two more laps, which replace every released shard."""
    assert_holds(rb.storage, ring(written), keys)
    for start in range(written, written + 2 * MAX_SIZE, 4):
        rows = transitions(start, start + 4)
        rb.extend(rows if keys is None else rows.select(*keys))
        assert_holds(rb.storage, ring(start + 4), keys)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def classes_named_in(name):
    """Those of rbstorage, read without running the pickle."""
    found = set()

    class Placeholder:
        def __init__(self, *arguments): ...
        def __setstate__(self, state): ...
        def __setitem__(self, key, value): ...

    class Lister(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return Placeholder

    with open(FIXTURES / name, "rb") as file:
        Lister(file).load()
    return {each for each in found if each.startswith("rbstorage.")}


def unpickled(name):
    return pickle.loads((FIXTURES / name).read_bytes())


def test_the_closed_store_has_several_raw_shards_of_frames(store):
    root = store("closed-raw")
    manifest = files.read_manifest(root)
    assert files.read_state(root).clean == 1
    assert [kind["dtype"] for kind in manifest["kinds"]] == ["uint8", "float32", "json"]
    frames = [shard for shard in manifest["shards"] if shard["kind"] == 0]
    assert len(frames) > 1
    for shard in frames:
        assert shard["sealed"] and not shard["compressed"]
        assert files.shard_encodings(root, shard) == {0}


@pytest.mark.parametrize(("codec", "encoding"), [("raw", 0), ("zstd", 1), ("zarr", None)])
def test_the_open_shards_hold_planes_that_only_the_state_counts(store, codec, encoding):
    root = store(f"open-shard-{codec}")
    state, manifest = files.read_state(root), files.read_manifest(root)
    assert state.clean == 0 and files.pending_redo(root) is None
    unsealed = {shard["kind"]: shard for shard in manifest["shards"] if not shard["sealed"]}
    assert len(unsealed) == len(manifest["kinds"]) == 3
    for kind, shard in unsealed.items():
        assert state.fills[kind] >> 32 > shard["planes"]
    if codec == "zarr":
        assert any(shard["is_zarr"] for shard in manifest["shards"])
    else:
        assert files.shard_encodings(root, unsealed[0]) == {encoding}


@pytest.mark.parametrize("name", ["pending-redo-raw", "pending-redo-zarr"])
def test_the_redo_record_is_pending_and_half_applied(store, name):
    root = store(name)
    redo, columns = files.pending_redo(root), files.read_manifest(root)["columns"]
    assert (files.read_state(root).rows_written, redo.state.rows_written) == (WRITTEN, CUT_OFF)
    assert redo.rows == [step % MAX_SIZE for step in range(WRITTEN, CUT_OFF)]
    applied = set()
    for number, new_rows in redo.values.items():
        stored = files.stored_rows(root, columns[number])
        applied.add(sum(stored[row] == new for row, new in zip(redo.rows, new_rows, strict=True)))
    assert applied >= {0, 2, len(redo.rows)}


@pytest.mark.parametrize("name", STORES)
def test_a_store_resumes(store, buffer, name):
    (options, written), root = STORES[name], store(name)
    rb = buffer(root, **options)
    assert rbstorage.resume(rb) == MAX_SIZE
    assert rb.write_count == written
    assert_goes_on(rb, written)


@pytest.mark.parametrize("name", [*STORES, "prioritized-checkpoint"])
def test_it_opens_untouched(store, name):
    root = store(name)
    before = contents(root)
    with rbstorage.open(root).storage as storage:
        assert_holds(storage, ring(STORES[name][1] if name in STORES else WRITTEN))
    assert contents(root) == before


@pytest.mark.parametrize("name", STORES)
def test_released_shards_beside_new_ones_survive_a_close(store, buffer, cli_json, name):
    (options, written), root = STORES[name], store(name)
    rb = buffer(root, **options)
    rbstorage.resume(rb)
    rb.extend(transitions(written, written + 3))
    rb.storage.close()
    assert cli_json("verify", root)["ok"]
    rb = buffer(root, **options)
    rbstorage.resume(rb)
    assert_holds(rb.storage, ring(written + 3))


@pytest.mark.parametrize("name", KILLED)
def test_a_killed_store_of_another_boot_is_refused_untouched(unpacked, buffer, name):
    root = unpacked(name)
    before = contents(root)
    with pytest.raises(rbstorage.CorruptStoreError, match="restarted"):
        rbstorage.resume(buffer(root, **STORES[name][0]))
    assert contents(root) == before


@pytest.mark.parametrize("name", [*STORES, "prioritized-checkpoint"])
def test_verify_and_inspect_read_it_untouched(store, cli_json, name):
    root, (options, written) = store(name), STORES.get(name, (RAW, WRITTEN))
    status = "interrupted" if name in KILLED else "closed" if name in STORES else "checkpoint"
    before = contents(root)
    (checked,) = cli_json("verify", root)["stores"]
    assert (checked["ok"], checked["status"], checked["rows"]) == (True, status, MAX_SIZE)
    (found,) = cli_json("inspect", root)["stores"]
    assert (found["status"], found["rows"], found["rows_written"]) == (status, MAX_SIZE, written)
    assert found["backend"] == options.get("backend", "memmap")
    assert found["compressed"] == (options is not RAW)
    planes = {"/".join(key["key"]): key["planes"] for key in found["keys"] if key["planes"]}
    assert planes == {"pixels": 2, "state": 3, "next/pixels": 2, "next/state": 3}
    assert contents(root) == before


def test_the_package_runs_as_a_command(store):
    command = [sys.executable, "-m", "rbstorage", "verify", store("pending-redo-raw"), "--json"]
    done = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(done.stdout)["stores"][0]["rows"] == MAX_SIZE


@each_target
def test_the_prioritized_checkpoint_loads_with_its_priorities(unpacked, buffer, options):
    root = unpacked("prioritized-checkpoint")
    before = contents(root)
    kind = partial(TensorDictPrioritizedReplayBuffer, alpha=1.0, beta=1.0)
    rb = buffer(kind=kind, **options)
    rb.loads(root)
    assert rb.write_count == WRITTEN
    sample = rb.sample(1000)
    assert set(sample["index"].tolist()) == set(range(MAX_SIZE))
    # With alpha and beta of 1, a weight is the lowest priority over the row's.
    torch.testing.assert_close(sample["priority_weight"], 1 / priorities()[sample["index"]])
    assert_goes_on(rb, WRITTEN)
    assert contents(root) == before


@each_target
def test_the_state_dict_of_encoded_files_loads(buffer, options):
    state = torch.load(FIXTURES / "state-dict.pt", weights_only=True)
    assert any(name.endswith("shard") for name in state["_storage"]["rbstorage_files"])
    rb = buffer(**options)
    rb.load_state_dict(state)
    assert_goes_on(rb, WRITTEN)


def test_the_state_dict_of_dense_tensors_loads(buffer):
    state = torch.load(FIXTURES / "state-dict-dense.pt", weights_only=True)
    assert state["_storage"]["_storage"]["step"].tolist() == ring(WRITTEN)
    rb = buffer(frames="auto")
    rb.load_state_dict(state)
    assert_goes_on(rb, WRITTEN, ["step", ("next", "reward")])


@pytest.mark.parametrize("name", ["storage.pickle", "unwritten-storage.pickle", "buffer.pickle"])
def test_the_pickles_name_every_released_class(name):
    assert classes_named_in(name) == {
        "rbstorage.adapter.checkpointer.Checkpointer",
        "rbstorage.adapter.storage.SafeMemmapStorage",
        "rbstorage.space.room.Limits",
        "rbstorage.store.options.FrameStack",
        "rbstorage.store.options.Options",
    }


@pytest.mark.filterwarnings("ignore:.*RAM:rbstorage.StorageWarning")
def test_the_pickled_storage_loads_and_keeps_its_disk_budget_of_zero(closing):
    storage = closing(unpickled("storage.pickle"))
    assert isinstance(storage, SafeMemmapStorage)
    assert_holds(storage, ring(WRITTEN), is_indexed=False)
    storage.set(torch.arange(WRITTEN, CUT_OFF) % MAX_SIZE, transitions(WRITTEN, CUT_OFF))
    assert_holds(storage, ring(CUT_OFF), is_indexed=False)
    assert storage.stats().ram_shards == storage.stats().shards > 0


def test_the_pickled_buffer_loads_and_can_be_saved(closing, buffer, cli_json, tmp_path):
    rb = unpickled("buffer.pickle")
    closing(rb.storage)
    rbstorage.save(rb, tmp_path / "saved")
    assert cli_json("inspect", tmp_path / "saved")["stores"][0]["backend"] == "zarr"
    assert_goes_on(rb, WRITTEN)
    other = buffer()
    other.loads(tmp_path / "saved")
    assert_holds(other.storage, ring(WRITTEN))


def test_the_unwritten_pickle_keeps_its_options(closing):
    storage = closing(unpickled("unwritten-storage.pickle"))
    assert (len(storage), storage.max_size, storage.existsok) == (0, MAX_SIZE, True)
    rb = TensorDictReplayBuffer(storage=storage)
    rb.extend(transitions(0, 5))
    # Five steps and their "next" hold 7 images, and 8 vectors if the FrameStack is heeded.
    assert (storage.stats().planes, storage.stats().compressed) == (7 + 8, True)
    assert_goes_on(rb, 5)


def test_the_unwritten_pickle_keeps_its_budgets(closing):
    storage = closing(unpickled("unwritten-storage.pickle"))
    # The column would take 12 MB, with 8 MB of disk and no RAM allowed.
    rows = transitions(0, 1).set("wide", torch.zeros(1, 10**6, dtype=torch.uint8))
    with pytest.raises(rbstorage.StorageFullError):
        storage.set(torch.arange(1), rows)


def test_a_loaded_pickle_can_be_pickled_again(closing):
    storage = closing(unpickled("unwritten-storage.pickle"))
    storage.set(torch.arange(5), transitions(0, 5))
    assert_holds(closing(pickle.loads(pickle.dumps(storage))), ring(5), is_indexed=False)
