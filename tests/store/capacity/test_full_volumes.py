"""Real volumes that another process fills in the middle of a run."""

import itertools
import subprocess

import pytest

import rbstorage
from tests.runs import FRAME_BYTES, ON_DISK, Run, cases, compressible, needs_small_pages, states
from tests.volumes import KINDS, MB, fill, free, free_bytes, volume

# btrfs reports what was written or freed only at its next commit.
reports_promptly = pytest.mark.parametrize(
    "kind", cases(["ext4"], thorough=["tmpfs", "ext4", "xfs"])
)


def paired(*choices):
    """Each kind of volume with one of the choices, or under --thorough with all of them."""
    return cases(zip(KINDS, itertools.cycle(choices)), thorough=itertools.product(KINDS, choices))


@pytest.mark.parametrize(("kind", "config"), paired(*reversed(ON_DISK)))
@pytest.mark.parametrize("filled_at", [150, 450], ids=["filling", "turning"])
def test_frames_go_to_ram_and_come_back(kind, config, filled_at):
    with volume(kind, 24 * MB) as root, Run(300, root / "rb", **ON_DISK[config]) as run:
        run.write(filled_at)
        assert (run.ram_bytes, run.warnings) == (0, [])
        fill(root)
        # A turning ring frees shards, whose space may take frames back at any moment.
        in_ram = []
        for _ in range(3):
            run.write(50)
            in_ram.append(run.ram_bytes)
        assert max(in_ram) > (40 if filled_at < 300 else 0) * FRAME_BYTES
        run.check()
        run.write(250)
        run.check()
        free(root)
        run.write(50)
        for _ in range(4):
            assert run.ram_bytes == 0
            run.write(50)
        run.check()
        (warning,) = run.warnings
        assert "so they go to RAM" in warning and "more steps" in warning


@pytest.mark.parametrize(("kind", "backend"), paired("zarr", "memmap"))
def test_states_need_no_more_room_after_the_first_write(kind, backend):
    with volume(kind, 24 * MB) as root, Run(600, root / "rb", states, backend=backend) as run:
        run.write(200, batch=200)
        fill(root)
        run.write(800, batch=200)
        run.check()
        assert (run.ram_bytes, run.warnings) == (0, [])


@pytest.mark.parametrize(("kind", "source"), paired(compressible, states))
def test_a_volume_that_is_full_before_the_first_write(kind, source):
    with volume(kind, 24 * MB) as root, Run(500, root / "rb", source) as run:
        fill(root)
        run.write(600, batch=200)
        run.check()
        assert any("go to RAM" in warning for warning in run.warnings)
        free(root)
        run.write(100)
        run.storage.close()
        with Run(500, root / "rb") as later:
            assert rbstorage.resume(later.rb) == 500
            later.expected = run.expected
            later.check()


@pytest.mark.parametrize(("kind", "config"), paired("zarr-zstd", "raw"))
@pytest.mark.parametrize("ram_budget", [0, "1MB"])
def test_both_full_refuses_and_the_same_write_succeeds_later(kind, config, ram_budget):
    options = {"ram_budget": ram_budget, **ON_DISK[config]}
    with volume(kind, 24 * MB) as root, Run(1000, root / "rb", **options) as run:
        run.write(300)
        fill(root)
        for _ in range(2):
            assert "Nothing was written" in run.write_until_refused(600)
            run.check()
            assert run.rb.sample()["pixels"].shape[0] == 16
            assert run.ram_bytes <= (MB if ram_budget else 0)
        free(root)
        run.write(100)
        run.check()
        assert run.ram_bytes == 0


@pytest.mark.parametrize("kind", cases(["ext4", "xfs"], thorough=KINDS))
def test_the_writes_themselves_find_the_end_of_the_volume(kind):
    with volume(kind, 4 * MB) as root, Run(1500, root / "rb", min_free=0, preflight="off") as run:
        run.write(2000, batch=100)
        run.check()
        assert run.ram_bytes > 0 and len(run.warnings) == 1


@reports_promptly
def test_min_free_is_left_for_others(kind):
    with volume(kind, 8 * MB) as root, Run(1500, root / "rb", min_free="4MB") as run:
        for _ in range(20):
            run.write(100)
            assert free_bytes(root) >= 4 * MB
        assert free_bytes(root) < 5 * MB
        run.check()


@pytest.mark.parametrize(("kind", "config"), [("tmpfs", "zarr-zstd"), ("ext4", "raw")])
def test_running_out_of_inodes(kind, config):
    with volume(kind, 24 * MB, inodes=64) as root, Run(1500, root / "rb", **ON_DISK[config]) as run:
        run.write(1800, batch=100)
        run.check()
        (warning,) = [each for each in run.warnings if "so they go to RAM" in each]
        assert "inodes" in warning


@pytest.mark.parametrize(("kind", "config"), paired("zarr-zstd", "raw"))
def test_preallocated_bytes_outlast_a_full_volume(kind, config):
    options = {"preallocate": True, "ram_budget": 0, **ON_DISK[config]}
    with volume(kind, 24 * MB) as root, Run(2000, root / "rb", **options) as run:
        run.write(50)
        for rows in 1500, 900:
            fill(root)
            run.write(rows)
        run.check()
        assert run.warnings == []


@pytest.mark.parametrize("kind", cases(["xfs"], thorough=KINDS))
@needs_small_pages
def test_two_preallocating_runs_are_not_promised_the_same_bytes(kind):
    options = {"preallocate": True, "ram_budget": 0, "min_free": 0, "compression": "none"}
    with (
        volume(kind, 14 * MB) as root,
        Run(2000, root / "first", **options) as first,
        Run(2000, root / "second", **options) as second,
    ):
        first.write(50)
        assert "max_size=" in second.write_until_refused(550)
        first.write(2500)
        first.check()
        assert first.warnings == []


@pytest.mark.parametrize("backend", cases(["zarr"], thorough=["memmap", "zarr"]))
def test_columns_that_a_snapshot_shares_move_to_ram(backend):
    with volume("btrfs", 24 * MB) as root, Run(600, root / "rb", backend=backend) as run:
        run.write(700, batch=100)
        subprocess.run(["btrfs", "-q", "subvolume", "snapshot", root, root / "old"], check=True)
        fill(root)
        run.write(200, batch=100)
        run.check()
        assert any("no room to rewrite a column" in warning for warning in run.warnings)
