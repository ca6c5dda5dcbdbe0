import errno
import shutil

import pytest

import rbstorage
from rbstorage import SafeMemmapStorage
from rbstorage.system.disk import temporary_root
from tests import oracle
from tests.cli.conftest import contents, die_after, filled


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return temporary_root()


def dead_store(root, make=lambda: filled(None)):
    before = set(root.iterdir())
    die_after(make)
    (path,) = set(root.iterdir()) - before
    return path


def test_it_lists_first_and_removes_with_yes(cli, root):
    dead = [dead_store(root), dead_store(root, lambda: filled(None, backend="zarr"))]
    dead.append(dead_store(root, lambda: SafeMemmapStorage(10)))
    dead.append(dead_store(root))
    (dead[-1] / "rbstore/state").unlink()
    (root.parent / "cache/rbstorage").mkdir(parents=True)
    dead[0] = dead[0].rename(root.parent / "cache/rbstorage" / dead[0].name)
    before = contents(root.parent)
    listed = cli("clean", "--json").json
    assert {store["path"] for store in listed["stores"]} == set(map(str, dead))
    assert listed["disk_bytes"] > 2 * 100 * 32 * 32
    assert "--yes" in cli("clean").out and contents(root.parent) == before
    assert "Removed 4 temporary stores" in cli("clean", "--yes").out
    assert not any(path.exists() for path in dead)
    assert "No dead run" in cli("clean").out


def test_it_spares_all_but_dead_temporary_stores(cli, root, tmp_path):
    live, unwritten = filled(None), SafeMemmapStorage(10)
    rbstorage.save(live, root / "rbstorage-saved")
    shutil.copytree(root / "rbstorage-saved/storage/rbsnapshot", root / "rbstorage-snapshot")
    (root / "rbstorage-snapshot/rbstore/lock").touch()
    die_after(lambda: filled(root / "rbstorage-my_store"))
    die_after(lambda: filled(None, auto_cleanup=False))
    named = SafeMemmapStorage(10, scratch_dir=root / "rbstorage-not-written-yet")
    (root / "rbstorage-12345678").mkdir()
    (root / "rbstorage-12345678/notes.txt").write_text("mine")
    (root / "rbstorage-file").write_text("mine")
    (root / "rbstorage-linkedto").symlink_to(dead_store(root).rename(tmp_path / "elsewhere"))
    before = contents(tmp_path)
    assert cli("clean", "--yes", "--json").json["stores"] == []
    assert contents(tmp_path) == before
    oracle.assert_same(live[:]["pixels"], oracle.steps(0, 100)["pixels"])
    unwritten.close()
    named.close()


def test_other_files_in_a_dead_store_stay(cli, root):
    dead = dead_store(root)
    ours = [dead / "notes.txt", dead / "rbstore/notes.txt"]
    for path in ours:
        path.write_text("mine")
    assert cli("clean", "--yes").status == 0
    assert set(contents(dead)) == set(ours)


def test_a_directory_confines_it(cli, root, tmp_path):
    first, second, third = (dead_store(root) for _ in range(3))
    second = second.rename(tmp_path / second.name)
    cli("clean", first, "--yes")
    cli("clean", tmp_path, "--yes")
    assert [path.exists() for path in (first, second, third)] == [False, False, True]
    cli("clean", tmp_path / "absent").assert_refused("does not exist")


def test_without_working_locks_nothing_is_known_to_be_dead(cli, root, monkeypatch):
    def refuse(fd, mode):
        raise OSError(errno.ENOLCK, "No locks available")

    dead = dead_store(root)
    monkeypatch.setattr("fcntl.flock", refuse)
    assert cli("clean", "--yes", "--json").json["stores"] == []
    assert (dead / "rbstore/state").exists()
