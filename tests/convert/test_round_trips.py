import json
import math
import shutil

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack, tensorclass
from torchrl.data import ReplayBuffer

import rbstorage
from rbstorage import FrameStack, SafeMemmapStorage
from rbstorage.adapter.tree import TORCH_DTYPES
from rbstorage.convert import source
from rbstorage.convert.sources import text_stack
from rbstorage.snapshot import Finished
from tests import oracle
from tests.cli.conftest import die_after
from tests.convert import formats
from tests.convert.formats import FORMATS, checkpoint, convert, grid, loaded, read, stock, texts
from tests.oracle import assert_same


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "_BATCH_BYTES", 60_000)
    monkeypatch.setattr(text_stack, "_WINDOW_BYTES", 3)
    if oracle.HAS_ZARR_PYTHON:
        monkeypatch.setattr("rbstorage.convert.targets.zarr_group._CHUNK_BYTES", 45_000)


def there_and_back(cli, tmp_path, rows, name, **options):
    convert(cli, checkpoint(tmp_path / "a", rows, **options), tmp_path / "b", "--to", name)
    convert(cli, tmp_path / "b", tmp_path / "c")
    return loaded(tmp_path / "c", **options)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("make", [checkpoint, stock])
@pytest.mark.parametrize("max_size", [30, 100])
def test_rows_go_oldest_first(cli, tmp_path, name, make, max_size):
    rows = oracle.steps(0, 47)
    saved = make(tmp_path / "a", *rows.split(20), max_size=max_size)
    convert(cli, saved, tmp_path / "b", "--to", name)
    assert_same(read(tmp_path / "b", name), rows[-max_size:])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("make", "steps"), [(checkpoint, 11), (stock, 11), (stock, 2)])
def test_environments_keep_their_axis(cli, tmp_path, name, make, steps):
    rows = grid(3, steps)
    saved = make(tmp_path / "a", *rows.split(4, 1), max_size=24, ndim=2)
    assert "ndim=2" in convert(cli, saved, tmp_path / "b", "--to", name).out
    assert_same(read(tmp_path / "b", name, ndim=2), rows[:, -8:])
    convert(cli, tmp_path / "b", tmp_path / "c")
    assert_same(loaded(tmp_path / "c", 24, ndim=2), rows[:, -8:])


@pytest.mark.parametrize("name", FORMATS)
def test_three_batch_axes_with_text(cli, tmp_path, name):
    rows = TensorDict(n=torch.arange(24).reshape(2, 3, 4), batch_size=[2, 3, 4])
    words = rows["n"].numpy().astype(str).tolist()
    rows["word"] = texts(texts(map(texts, each)) for each in words)
    convert(cli, formats.memmap(tmp_path / "a", rows), tmp_path / "b", "--to", name)
    convert(cli, tmp_path / "b", tmp_path / "c", "--to", "memmap")
    back = read(tmp_path / "c", "memmap")
    assert_same(back["n"], rows["n"])
    assert back.get("word").tolist() == words
    if name == "rbstorage":
        assert_same(loaded(tmp_path / "b", 24, ndim=3)["n"], rows["n"])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", FORMATS)
def test_every_dtype_keeps_its_bits(cli, tmp_path, name):
    rows = TensorDict(flag=torch.arange(9) % 2 == 0, none=torch.zeros(9, 2, 0), batch_size=[9])
    for key, dtype in TORCH_DTYPES.items():
        if dtype is not torch.bool:
            rows[key] = torch.randint(256, (9, 2 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    assert_same(there_and_back(cli, tmp_path, rows, name), rows)
    if name == "memmap" and oracle.ON_TORCHRL_0_13:
        pytest.skip("all came back, but tensordict 0.13 itself cannot load float8")
    for key, value in read(tmp_path / "b", name).items():
        assert torch.equal(oracle.bits(value), oracle.bits(rows[key]))


ODD_NAMES = ["a/b", "a%2Fb", ".", "..", "../up", "/", " a b ", "é→", "zarr.json", ".zarray", "__x"]
ODD_NAMES += ["a\\b", "a\nb", "row", "rbstore", "storage", "c"]


@pytest.mark.parametrize("name", FORMATS)
def test_odd_keys_stay_inside_the_target(cli, tmp_path, name):
    inner = {key: torch.arange(4) + place for place, key in enumerate(ODD_NAMES)}
    rows = TensorDict({key: {key: value} for key, value in inner.items()}, [4])
    rows["nothing"] = TensorDict(batch_size=[4])
    back = there_and_back(cli, tmp_path, rows, name)
    assert_same(back, rows)
    assert back["nothing"].is_empty()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]
    # tensordict 0.13 itself passes over a folder whose name is escaped.
    if name == "memmap" and not oracle.ON_TORCHRL_0_13:
        assert_same(read(tmp_path / "b", name), rows)
    if name == "zarr":
        tree = pytest.importorskip("xarray").open_datatree(tmp_path / "b", engine="zarr")
        assert sum(len(node.data_vars) for node in tree.subtree) == len(ODD_NAMES)


@pytest.mark.parametrize("name", FORMATS)
def test_text_and_other_values(cli, tmp_path, name):
    values = {
        "task": ["pick", "", 'é "→" ]', "null", "[\t"],
        "odd": ["a\0", "\ud800", "b", "c", "d"],
        "any": [None, -12.5e-30, {"a": [1, (2, True)]}, math.inf, 2**70],
    }
    rows = TensorDict(n=torch.arange(5), batch_size=[5])
    for key, each in values.items():
        rows[key] = texts(NonTensorData(value) for value in each)
    back = there_and_back(cli, tmp_path, rows, name)
    assert {key: back.get(key).tolist() for key in values} == values
    assert not [path for path in tmp_path.glob("[bc]/**/*") if path.suffix in (".pkl", ".pickle")]
    if name == "memmap":
        assert read(tmp_path / "b", name).get("task").tolist() == values["task"]
    if name == "zarr":
        data = pytest.importorskip("xarray").open_zarr(tmp_path / "b")
        assert data["task"].values.tolist() == values["task"]
        assert list(map(json.loads, data["odd"].values)) == values["odd"]


@pytest.mark.parametrize("name", FORMATS)
def test_agents_within_a_row(cli, tmp_path, name):
    team = [TensorDict(seen=torch.rand(4, size), batch_size=[4]) for size in (2, 3)]
    agents = TensorDict(action=torch.rand(4, 2, 5), batch_size=[4, 2])
    agents["role"] = NonTensorData("scout", batch_size=[4, 2])
    rows = TensorDict(agents=agents, team=lazy_stack(team, 1), batch_size=[4])
    convert(cli, formats.memmap(tmp_path / "a", rows), tmp_path / "b", "--to", name)
    convert(cli, tmp_path / "b", tmp_path / "c", "--to", "memmap")
    back = read(tmp_path / "c", "memmap")
    assert_same(back["agents"].exclude("role"), agents.exclude("role"))
    assert back.get(("agents", "role")).tolist() == [["scout"] * 2] * 4
    assert_same(back["team"][:, 1], team[1])


@tensorclass
class Step:
    action: torch.Tensor
    task: str


def test_a_tensorclass_becomes_a_tensordict(cli, tmp_path):
    rows = Step(torch.arange(3), "lift", batch_size=[3])
    convert(cli, formats.memmap(tmp_path / "a", rows), tmp_path / "b")
    back = loaded(tmp_path / "b")
    assert (back["action"].tolist(), back.get("task").tolist()) == ([0, 1, 2], ["lift"] * 3)


@pytest.mark.parametrize("name", FORMATS)
def test_a_stock_bare_tensor(cli, tmp_path, name):
    rows = torch.rand(8, 2)
    convert(cli, stock(tmp_path / "a", rows, max_size=20), tmp_path / "b", "--to", name)
    back = read(tmp_path / "b", name)
    assert_same(back if name == "rbstorage" else back["data"], rows)


def test_a_full_stock_storage_without_its_writer(cli, tmp_path):
    rows = oracle.steps(0, 7)
    saved = stock(tmp_path / "a", rows[:4], rows[4:], max_size=5)
    shutil.rmtree(saved / "writer")
    cli("convert", saved / "storage", tmp_path / "b").assert_refused("oldest row is not known")
    convert(cli, saved / "storage", tmp_path / "b", "--rows", 5)
    assert loaded(tmp_path / "b")["step"].tolist() == [5, 6, 2, 3, 4]


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_the_scratch_dir_of_an_ended_run(cli, tmp_path, backend, is_killed):
    rows = oracle.steps(0, 40)

    def run():
        rb = ReplayBuffer(
            storage=SafeMemmapStorage(25, scratch_dir=tmp_path / "a", backend=backend)
        )
        for batch in rows.split(10):
            rb.extend(batch)
        return rb

    die_after(run) if is_killed else run().storage.close()
    convert(cli, tmp_path / "a", tmp_path / "b")
    assert_same(loaded(tmp_path / "b"), rows[-25:])


@pytest.mark.parametrize("frames", [{"state": FrameStack(4)}, "all"])
def test_a_checkpoint_shares_frames_as_its_source_did(cli, tmp_path, frames):
    rows = oracle.steps(0, 60)
    rows["state"] = torch.rand(60, 2, 32)
    checkpoint(tmp_path / "a", rows, frames=frames)
    convert(cli, tmp_path / "a", tmp_path / "b")
    before, after = (
        Finished.open(tmp_path / name, lambda found: found.snapshot.manifest) for name in "ab"
    )
    assert [each.layout for each in after.columns] == [each.layout for each in before.columns]
    assert sum(each.planes for each in after.shards) == sum(each.planes for each in before.shards)
    assert cli("verify", tmp_path / "b").status == 0
    assert_same(rbstorage.open(tmp_path / "b").storage[torch.arange(60)], rows)
    for max_size, kept in ((60, 60), (100, 65)):
        with SafeMemmapStorage(max_size) as storage:
            rb = ReplayBuffer(storage=storage)
            rb.loads(tmp_path / "b")
            assert rb.extend(rows[:5]).tolist() == (np.arange(60, 65) % max_size).tolist()
            assert len(rb) == kept


@oracle.needs_zarr_python
def test_xarray_opens_cameras_of_different_sizes(cli, tmp_path):
    xarray = pytest.importorskip("xarray")
    rows = oracle.steps(0, 30)
    rows["wrist", "depth"], rows["wrist_depth"] = torch.rand(30, 20, 24), torch.rand(30, 3)
    rows["next", "wrist_depth"] = torch.rand(30, 5)
    convert(cli, checkpoint(tmp_path / "a", rows), tmp_path / "b", "--to", "zarr")
    tree = xarray.open_datatree(tmp_path / "b", engine="zarr")
    for key, value in rows.items(True, True):
        name = key if isinstance(key, str) else "/".join(key)
        assert_same(torch.from_numpy(tree[name].values), value)
    assert tree["pixels"].dims == tree["next/pixels"].dims
    assert xarray.open_zarr(tmp_path / "b").sizes["row"] == 30
