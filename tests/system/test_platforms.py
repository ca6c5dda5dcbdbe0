"""Machines that lack something: real where one can be made here, and otherwise simulated."""

import contextlib
import errno
import multiprocessing
import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import rbstorage
from rbstorage import SafeMemmapStorage, StorageFullError
from rbstorage.store.catalog import Catalog
from rbstorage.system import atomic_dir, io, libc, process
from tests.buffers import assert_holds, buffer, contents, exit_code, fork, killed_after, write
from tests.injection import Intercepted, Quota, failure, inject, real, replace_kernel_call
from tests.oracle import assert_same_rows
from tests.runs import FRAME_BYTES, Run, noise, states
from tests.volumes import MB, fill, overlay, volume

pytestmark = pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")


def survives(action):
    """In a child, because what is tested is that there is no signal."""
    assert exit_code(fork(action)) == 0


def refusing(code):
    def refuse(*arguments):
        raise failure(code)

    return refuse


def test_a_python_without_os_memfd_create_has_the_ram_fallback():
    code = "import os; vars(os).pop('memfd_create', 0); from rbstorage.system import io;"
    code += "print(io.HAS_MEMFD, os.readlink(f'/proc/self/fd/{io.memory_file(\"x\")}'))"
    assert subprocess.check_output([sys.executable, "-c", code]).startswith(b"True /memfd:")


def test_a_c_library_without_memfd_create_has_it_too(monkeypatch):
    monkeypatch.setattr(libc, "_memfd_create", libc._bind_by_number("memfd_create"))
    with Run(100, None, disk_budget=0) as run:
        run.write(150)
        run.check()
        assert run.ram_bytes > 100 * FRAME_BYTES


@pytest.mark.parametrize("filled_at", [0, 50])
def test_without_memfd_a_full_temporary_directory_is_no_signal(filled_at, tmp_path, monkeypatch):
    def script():
        run = Run(50_000, tmp_path / "rb", keeps=3000, preflight="off", compression="none")
        run.write(filled_at)
        fill(root)
        with contextlib.suppress(OSError):
            run.write(2500, batch=250)
        run.check()
        with contextlib.suppress(OSError):
            run.storage.set(range(40_000, 40_005), noise(0, 5))
        run.check()

    with volume("tmpfs", 8 * MB) as root:
        monkeypatch.setattr(io, "HAS_MEMFD", False)
        monkeypatch.setattr(tempfile, "tempdir", str(root))
        survives(script)


@pytest.fixture(params=["Linux 5.14", "older"])
def any_kernel(request, monkeypatch):
    if request.param == "older":
        replace_kernel_call(monkeypatch, "populate", refusing(errno.EINVAL))


@pytest.mark.usefixtures("any_kernel")
@pytest.mark.parametrize("kind", ["xfs", "btrfs"])
@pytest.mark.parametrize("way", ["extend", "extend a resumed copy", "set_"])
def test_blocks_that_a_copy_shares_on_a_full_disk(way, kind):
    def script():
        run = Run(6000, root / "rb", states)
        run.write(6000, batch=1000)
        if "resumed" in way:
            run.storage.close()
        if kind == "btrfs":
            subprocess.run(["btrfs", "-q", "subvolume", "snapshot", root, root / "old"], check=True)
        else:
            subprocess.run(["cp", "-r", "--reflink=always", root / "rb", root / "old"], check=True)
        if "resumed" in way:
            earlier, run = run, Run(6000, root / ("old/rb" if kind == "btrfs" else "old"), states)
            run.expected, run.step = earlier.expected, rbstorage.resume(run.rb)
        fill(root)
        with run.listening(), contextlib.suppress(StorageFullError):
            if way == "set_":
                for rb in (run.rb, run.expected):
                    rb.set_("state", states(7, 6007)["state"])
            else:
                run.write(6000, batch=1000)
        run.check()
        assert any("no room to rewrite a column" in warning for warning in run.warnings)

    with volume(kind, 24 * MB) as root:
        survives(script)


class LinksUncounted(Intercepted):
    """As on sshfs, where a file has no links once the name that opened it is gone."""

    def intercept(self, name, *arguments, **options):
        result = real(name)(*arguments, **options)
        if name == "fstat" and os.readlink(f"/proc/self/fd/{arguments[0]}").endswith("(deleted)"):
            return os.stat_result((*result[:3], 0, *result[4:]), {"st_blocks": result.st_blocks})
        return result


@pytest.mark.usefixtures("cleaned_up")
@pytest.mark.parametrize("config", ["raw", "zarr-raw"])
@pytest.mark.parametrize("linked_by", ["save", "loads", "an earlier run"])
@pytest.mark.parametrize("dropped_by", ["turning", "empty", "loads"])
def test_a_shard_that_was_linked_is_never_emptied(
    dropped_by, linked_by, config, tmp_path, monkeypatch
):
    def make(name):
        return buffer(300, config, scratch_dir=tmp_path / name)

    rb, saved = write(make("run"), 0, 300), tmp_path / "saved"
    rbstorage.save(rb, saved)
    before = contents(saved)
    if linked_by != "save":
        rb.storage.close()
        rb = make("other" if linked_by == "loads" else "run")
        rb.loads(saved) if linked_by == "loads" else rbstorage.resume(rb)
    inject(monkeypatch, LinksUncounted())
    if dropped_by == "turning":
        write(rb, 1000, 1700)
    else:
        rb.empty() if dropped_by == "empty" else rb.load_state_dict(rb.state_dict())
    assert contents(saved) == before


def test_a_sandbox_that_cannot_punch_holes(tmp_path, monkeypatch):
    quota = Quota(tmp_path)
    inject(monkeypatch, quota)
    monkeypatch.setattr(libc, "fallocate", refusing(errno.ENOTSUP))
    with Run(200, tmp_path / "rb", ram_budget="2MB") as run:
        run.write(100)
        quota.exceeded = True
        for _ in range(20):
            run.write(50)
            assert 0 < run.ram_bytes <= 2 * MB
        run.check()
        quota.exceeded = False
        run.write(100)
        run.check()
        assert run.ram_bytes == 0


def test_a_new_column_is_zero_where_holes_cannot_be_punched(monkeypatch):
    monkeypatch.setattr(libc, "fallocate", refusing(errno.ENOTSUP))
    with Run(200, None, disk_budget=0) as run:
        run.write(700)
        run.rb.extend(noise(0, 1).set("late", torch.ones(1, 64)))
        assert run.rb[:]["late"].sum() == 64


@pytest.mark.usefixtures("cleaned_up")
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_checkpoint_in_an_images_layer_can_be_replaced(is_killed, monkeypatch):
    def half_remove(path):
        if path == saved:
            (path / "storage/rbsnapshot/rbstore/state").unlink()
            os.kill(os.getpid(), 9)

    def killed_save():
        monkeypatch.setattr(atomic_dir, "_remove_tree", half_remove)
        rbstorage.save(write(buffer(scratch_dir=root / "run"), 0, 20), saved)

    with volume("ext4", 16 * MB) as root:
        rbstorage.save(write(buffer(), 0, 10), root / "lower" / "saved")
        (root / "lower/saved/logs").mkdir()
        (root / "lower/saved/logs/notes").write_text("mine")
        with overlay(root) as merged:
            saved, rb = merged / "saved", buffer()
            if is_killed:
                killed_after(killed_save)
                rb.loads(saved)
                assert_holds(rb, range(10))
            rbstorage.save(write(buffer(), 0, 30), saved)
            rb.loads(saved)
            assert_holds(rb, range(30))
            assert (saved / "logs/notes").read_text() == "mine"
            assert os.listdir(merged) == ["saved"]


def add_a_row_to_each(storages):
    for number, storage in enumerate(storages):
        storage.set(1, torch.tensor(-number))


@pytest.mark.slow
def test_sixty_four_storages_reach_a_forkserver_child():
    with contextlib.ExitStack() as held:
        storages = [held.enter_context(SafeMemmapStorage(4)) for _ in range(64)]
        for storage in storages:
            storage.set(0, torch.tensor(1))
        context = multiprocessing.get_context("forkserver")
        # The server outlasts this test, and each later child would import torch for itself.
        context.set_forkserver_preload(["rbstorage.adapter.storage"])
        child = context.Process(target=add_a_row_to_each, args=(storages,))
        child.start()
        child.join()
        assert [storage[:].tolist() for storage in storages] == [[1, -n] for n in range(64)]


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_under_ulimit_v_a_write_is_refused_and_all_else_goes_on(compression, tmp_path):
    def script():
        run = Run(20_000, tmp_path / "rb", keeps=12_000, compression=compression, preflight="off")
        run.write(250)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        size = psutil.Process().memory_info().vms + 90 * MB
        resource.setrlimit(resource.RLIMIT_AS, (size, limits[1]))
        assert "ulimit -v leaves" in run.write_until_refused(11_000, batch=250)
        assert len(run.rb) > 2000 and len(run.rb.sample(256)) == 256
        rbstorage.save(run.rb, tmp_path / "saved")
        run.rb.loads(tmp_path / "saved")
        resource.setrlimit(resource.RLIMIT_AS, limits)
        run.write(250)
        run.check()

    survives(script)


@pytest.mark.usefixtures("cleaned_up")
def test_a_save_that_succeeded_does_not_raise(tmp_path, monkeypatch):
    rb, sync = write(buffer(), 0, 10), atomic_dir._sync
    failing = refusing(errno.EIO)
    monkeypatch.setattr(
        atomic_dir, "_sync", lambda p: (failing if Path(p) == tmp_path else sync)(p)
    )
    with pytest.warns(rbstorage.StorageWarning, match="is saved, but"):
        rbstorage.save(rb, tmp_path / "saved")
    (loaded := buffer()).loads(tmp_path / "saved")
    assert_same_rows(loaded, rb)


def test_a_write_opens_no_file(tmp_path, monkeypatch):
    """On NFS each close is a round trip to the server."""
    calls = []

    class Counting(Intercepted):
        def intercept(self, name, *arguments, **options):
            calls.append(name)
            return real(name)(*arguments, **options)

    with Run(20_000, tmp_path, keeps=100) as run:
        run.write(50)
        inject(monkeypatch, Counting())
        run.write(10, batch=1)
        assert "pwritev" in calls and "open" not in calls


def test_descriptors_wait_until_earlier_children_have_taken_theirs(monkeypatch):
    """Linux limits the descriptors that a user has in sockets, but not root's."""
    send_fds, refusals = socket.send_fds, [failure(errno.ETOOMANYREFS)] * 2

    def limited(*arguments):
        if refusals:
            raise refusals.pop()
        send_fds(*arguments)

    monkeypatch.setattr(socket, "send_fds", limited)
    packed = process.pack_descriptors([1])
    (fd,) = process.unpack_descriptors(SimpleNamespace(detach=lambda: os.dup(packed.fd)), 1)
    assert os.path.sameopenfile(fd, 1) and not refusals
    os.close(fd)


@pytest.mark.usefixtures("cleaned_up")
def test_resume_leaves_a_linked_shard_whole_when_the_state_was_behind(tmp_path, monkeypatch):
    def script_and_save():
        rb = buffer(300, scratch_dir=tmp_path / "run")
        write(rb, 0, 10)
        monkeypatch.setattr(Catalog, "_write_files", refusing(errno.EIO))
        with pytest.raises(OSError, match="Input/output"):
            write(rb, 10, 200, batch=190)
        rbstorage.save(rb, tmp_path / "saved")
        return rb

    killed_after(script_and_save)
    before = contents(tmp_path / "saved")
    assert rbstorage.resume(buffer(300, scratch_dir=tmp_path / "run")) == 10
    assert contents(tmp_path / "saved") == before
