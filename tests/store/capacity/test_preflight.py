"""A buffer that will not fit says so early, and one that will fit is left alone."""

import faulthandler
import multiprocessing
import re
import resource
import signal

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

from benchmarks.recordings import record
from tests.runs import ON_DISK, THOROUGH, Run, compressible, noise, random_frames, states
from tests.volumes import MB, du, volume

SIZE = r"[\d.]+ [kMG]?B"


def test_dense_keys_that_cannot_fit_are_refused_at_the_first_write(tmp_path):
    with Run(10**6, tmp_path, states, keeps=1, disk_budget="100MB", ram_budget="50MB") as run:
        message = run.write_until_refused(1)
        assert message.startswith("1,000,000 steps need about 1.0 GB")
        assert "100 MB to spare and the RAM fallback 50 MB" in message
        assert (len(run.rb), run.rb.writer._cursor) == (0, 0)
        assert du(tmp_path) < MB
    size = int(re.search(r"max_size=([\d_]+)", message)[1])
    with Run(size, tmp_path, states, keeps=1, disk_budget="100MB", ram_budget="50MB") as run:
        run.write(1)


@pytest.mark.parametrize("config", ON_DISK)
def test_a_million_incompressible_steps_are_refused_early(config):
    with (
        volume("tmpfs", 64 * MB) as root,
        Run(10**6, root / "rb", ram_budget="500MB", keeps=3000, **ON_DISK[config]) as run,
    ):
        message = run.write_until_refused(3000, batch=100)
        run.check()
        assert re.fullmatch(
            rf'1,000,000 steps need about {SIZE} \("pixels": 4.1 GB, other keys: {SIZE}, room to '
            rf"turn over: {SIZE}\), but {root}/rb has {SIZE} to spare and the RAM fallback 500 MB: "
            r"the buffer would be full at about step 1\d0,000\. Use .*another scratch_dir, .* or "
            r'max_size=1\d0_000; preflight="warn" starts anyway\.',
            message,
        )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ram_budget": "5MB", "preflight": "warn"}, "the buffer would be full at about step"),
        ({"ram_budget": "25MB"}, "the buffer would be full at about step"),
        ({"ram_budget": "100MB"}, "the buffer will move to RAM at about step"),
        ({"ram_budget": 0, "preflight": "off"}, None),
    ],
)
def test_lesser_shortfalls_warn_once(options, expected, tmp_path):
    with Run(10_000, tmp_path, disk_budget="14MB", **options) as run:
        run.write(2500, batch=250)
        assert [expected in warning for warning in run.warnings] == [True] * bool(expected)


def test_a_forecast_that_worsens_later_only_warns(tmp_path):
    with Run(20_000, tmp_path, compressible, disk_budget="15MB", ram_budget=0) as run:
        run.write(1250, batch=250)
        assert run.warnings == []
        run.source = noise
        run.write(2000, batch=250)
        (warning,) = run.warnings
        assert "would be full" in warning and "This counts on compression" not in warning


def test_a_forecast_says_what_compression_it_counts_on(tmp_path):
    with Run(20_000, tmp_path, compressible, disk_budget="9MB", ram_budget=0) as run:
        run.write(1250, batch=250)
        (warning,) = run.warnings
        assert "This counts on compression by" in warning


@pytest.mark.parametrize("config", ["raw", "zstd"])
def test_a_collectors_fake_batch_is_forgotten(config, tmp_path):
    def fake(start, stop):
        return noise(start, stop).zero_()

    for budget, fits in ("30MB", True), ("8MB", False):
        with Run(5000, tmp_path, fake, disk_budget=budget, ram_budget=0, **ON_DISK[config]) as run:
            run.write(2000, batch=500)
            run.rb.empty()
            run.expected.empty()
            run.source = noise
            if fits:
                run.write(1500, batch=250)
            else:
                assert "5,000 steps need about" in run.write_until_refused(1500, batch=250)
            assert run.warnings == []
            run.check()


@pytest.mark.parametrize("rows_a_write", [8192, 1024])
def test_8192_environments_raise_no_false_alarm(rows_a_write, tmp_path):
    envs, side, size = 8192, 16, 200_000

    def one_step_of_some_envs(start, stop):
        numbers = torch.arange(start, stop) + envs * torch.arange(5)[:, None]
        frames = random_frames(numbers.reshape(-1), side).reshape(5, -1, side, side)
        stacks = frames.movedim(0, 1)
        return TensorDict(
            {"pixels": stacks[:, :4], ("next", "pixels"): stacks[:, 1:]}, [len(stacks)]
        )

    # Over three laps this ring takes up to 94 MB. At the rate of its first rows it would take 350.
    options = {"disk_budget": "100MB", "ram_budget": 0, "keeps": 5 * envs}
    with Run(size, tmp_path, one_step_of_some_envs, **options) as run:
        run.write(4 * envs, batch=rows_a_write)
        assert run.warnings == []
        run.check()


def test_stacks_that_share_nothing_are_pointed_out(tmp_path):
    def jittered(start, stop):
        data = noise(start, stop)
        return data.update(
            {"pixels": data["pixels"] ^ torch.randint(256, data["pixels"].shape).byte()}
        )

    with Run(400, tmp_path, jittered) as run:
        run.write(400)
        (warning,) = run.warnings
        assert '"pixels" shares few frames' in warning


@pytest.mark.parametrize("batch", [50, 1000])
def test_the_default_fits_where_raw_frames_would_not(batch, tmp_path):
    with Run(2000, tmp_path, compressible, disk_budget="2MB") as run:
        run.write(2500, batch)
        run.check()
        assert run.storage.stats().compressed
        assert (run.ram_bytes, run.warnings) == (0, [])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_cartpole_runs_on_a_volume_that_kills_the_stock_storage():
    pytest.importorskip("dm_control")
    count = 1500 if THOROUGH else 500
    rows = record("cartpole", count).rows
    with volume("tmpfs", 64 * MB) as root, Run(count, root / "rb", rows, ram_budget=0) as run:
        run.write(count, batch=100)
        run.check()
        assert run.warnings == []

    def fill_a_stock_buffer():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(count, scratch_dir=root / "rb"))
        for start in range(0, count, 100):
            rb.extend(rows(start, start + 100))

    with volume("tmpfs", 64 * MB) as root:
        stock = multiprocessing.get_context("fork").Process(target=fill_a_stock_buffer)
        stock.start()
        stock.join()
        assert stock.exitcode == -signal.SIGBUS
