import json
import os
import shutil
import sys

import numpy as np
import pytest
import torch

from rbstorage.convert import source
from tests import oracle
from tests.cli.conftest import flip
from tests.convert.formats import assert_episodes, assert_fails, convert, loaded, memmap

zarr = pytest.importorskip("zarr", reason=oracle.NO_ZARR_PYTHON)
numcodecs = pytest.importorskip("numcodecs")

IMAGES = np.random.default_rng(0).integers(0, 9, (10, 32, 32, 3), np.uint8)


def demos(path, version=2, ends=(4, 10), **options):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    root.create_array("data/img", data=IMAGES, chunks=(4, 32, 32, 3), **options)
    root.create_array("data/arm/action", data=np.arange(1, 21, dtype=">f4").reshape(10, 2))
    root.create_array("data/task", shape=(10,), dtype=str)[:] = np.array(list("abcdefghié"))
    root.create_array("meta/episode_ends", data=np.array(ends))
    return path


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_the_layout_of_robot_learning(cli, tmp_path, monkeypatch, version, is_zipped):
    monkeypatch.setattr(source, "_MOST_BATCH_ROWS", 3)
    path = demos(tmp_path / "a", version)
    convert(cli, shutil.make_archive(path, "zip", path) if is_zipped else path, tmp_path / "b")
    rows = loaded(tmp_path / "b")
    oracle.assert_same(rows["img"], torch.from_numpy(IMAGES))
    oracle.assert_same(rows["arm", "action"], torch.arange(1.0, 21).reshape(10, 2))
    assert rows.get("task").tolist() == list("abcdefghié")
    assert_episodes(rows, [4, 6])
    assert not rows["next", "terminated"].any()


def test_values_of_whole_episodes_and_what_lies_beside_the_rows(cli, tmp_path):
    root = zarr.open_group(path := demos(tmp_path / "set/a.zarr", ends=(4, 4, 10)))
    root.create_array("meta/score", data=np.array([0.5, 7, 1.5]))
    root.create_array("meta/name", shape=(3,), dtype=str)[:] = np.array(["x", "y", "z"])
    root.create_array("meta/fps", data=np.array([10]))
    root.create_array("meta/info", shape=(1,), dtype=str)
    objects = path / "meta/info/.zarray"
    objects.write_text(objects.read_text().replace("vlen-utf8", "json2"))
    (path / "videos/0").mkdir(parents=True)
    (path / "videos/0/1.mp4").write_bytes(b"video")
    (path / "meta.json").write_text("{}")
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
    for each, target in [(path, tmp_path / "b"), (archive, tmp_path / "c")]:
        assert "meta/fps, meta/info, videos." in convert(cli, each, target).err
        rows = loaded(target)
        assert rows["episode_id"].tolist() == [0] * 4 + [2] * 6
        assert rows["meta", "score"].tolist() == [0.5] * 4 + [1.5] * 6
        assert rows.get(("meta", "name")).tolist() == ["x"] * 4 + ["z"] * 6


@pytest.mark.parametrize("name", ["Jpeg2k", "Jpegxl"])
def test_the_image_codecs_of_diffusion_policy_and_umi(cli, tmp_path, monkeypatch, name):
    codec = getattr(pytest.importorskip("imagecodecs.numcodecs"), name)(level=50)
    monkeypatch.delitem(numcodecs.registry.codec_registry, codec.codec_id, raising=False)
    path = demos(tmp_path / "a")
    metadata = json.loads((path / "data/img/.zarray").read_text())
    metadata |= {"chunks": [1, 32, 32, 3], "compressor": codec.get_config()}
    (path / "data/img/.zarray").write_text(json.dumps(metadata))
    files = [codec.encode(image) for image in IMAGES]
    for number, file in enumerate(files):
        (path / f"data/img/{number}.0.0.0").write_bytes(file)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "imagecodecs", None)
        assert_fails(cli, path, "data/img", "rbstorage[umi]", status=2)
    convert(cli, path, tmp_path / "b")
    assert np.array_equal(loaded(tmp_path / "b")["img"], [codec.decode(file) for file in files])
    os.truncate(path / "data/img/3.0.0.0", len(files[3]) * 9 // 10)
    assert_fails(cli, path, "data/img", status=1)


@pytest.mark.parametrize("ends", [(4, 9), (4, 12), (6, 4, 10), (-1, 10), (4.0, 10.0)])
def test_episode_ends_that_do_not_suit(cli, tmp_path, ends):
    assert_fails(cli, demos(tmp_path / "a", ends=ends), "meta/episode_ends", status=2)


@pytest.mark.parametrize("values", [np.ones(9), np.array(1.0), np.arange(10).astype("S2")], ids=str)
def test_an_array_that_does_not_suit(cli, tmp_path, values):
    path = demos(tmp_path / "a")
    zarr.open_group(path).create_array("data/odd", data=values)
    assert_fails(cli, path, "data/odd", "--keys", status=2)
    convert(cli, path, tmp_path / "b", "--keys", "img")
    assert set(loaded(tmp_path / "b").keys()) == {"img", "episode_id", "next"}


@pytest.mark.parametrize("codec", ["Blosc", "Zstd", "GZip", "LZ4", None])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_chunk_that_is_cut_short(cli, tmp_path, codec, share):
    path = demos(tmp_path / "a", compressors=codec and getattr(numcodecs, codec)())
    chunk = path / "data/img/1.0.0.0"
    os.truncate(chunk, int(share * chunk.stat().st_size))
    assert_fails(cli, path, "data/img", status=1)


def test_a_shard_that_is_cut_short(cli, tmp_path):
    path = demos(tmp_path / "a", 3, shards=(8, 32, 32, 3))
    os.truncate(path / "data/img/c/0/0/0/0", 1000)
    assert_fails(cli, path, "data/img", status=1)


def test_a_foreign_chunk_without_a_file_is_told_of(cli, tmp_path):
    path = demos(tmp_path / "a")
    (path / "data/img/1.0.0.0").unlink()
    assert "data/img has no file for 1 of its chunks" in convert(cli, path, tmp_path / "b").err


def test_a_pickled_array_is_not_read(cli, tmp_path):
    assert_fails(cli, demos(tmp_path / "a", filters=[numcodecs.Pickle()]), "data/img", "pickled")


def test_lost_metadata(cli, tmp_path):
    path = demos(tmp_path / "a")
    os.truncate(path / "data/img/.zarray", 20)
    assert_fails(cli, path, "data/img", status=1)
    (path / "data/img/.zarray").unlink()
    assert_fails(cli, path, "data/img", status=1)


def test_an_array_that_consolidated_metadata_lists(cli, tmp_path):
    zarr.consolidate_metadata(path := demos(tmp_path / "a"))
    shutil.rmtree(path / "data/task")
    assert_fails(cli, path, "data/task is missing", status=1)


def test_what_is_no_group(cli, tmp_path):
    path = demos(tmp_path / "a", 3)
    assert_fails(cli, path / "data/img", "data/img", "no Zarr group")
    os.truncate(archive := shutil.make_archive(path, "zip", path), 500)
    assert_fails(cli, tmp_path / "a.zip", archive)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("next/done/c.0.0", os.unlink),
        ("next/done", shutil.rmtree),
        ("pixels/c.0.0.0.0", lambda path: flip(path, 200)),
        ("pixels/c.0.0.0.0", lambda path: os.truncate(path, 200)),
        ("step", lambda path: zarr.open_array(path).resize((5,))),
    ],
)
def test_damage_to_a_group_of_ours(cli, tmp_path, name, damage):
    convert(cli, memmap(tmp_path / "a", oracle.steps(0, 8)), tmp_path / "b", "--to", "zarr")
    damage(tmp_path / "b" / name)
    assert_fails(cli, tmp_path / "b", tmp_path / "b" / name.partition("/c.")[0])


def test_an_array_that_was_added_to_ours(cli, tmp_path):
    convert(cli, memmap(tmp_path / "a", oracle.steps(0, 8)), tmp_path / "b", "--to", "zarr")
    zarr.create_array(tmp_path / "b" / "next" / "value", data=np.arange(8))
    convert(cli, tmp_path / "b", tmp_path / "c")
    assert loaded(tmp_path / "c")["next", "value"].tolist() == list(range(8))
