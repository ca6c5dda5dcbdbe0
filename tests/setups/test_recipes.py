"""The code of docs/recipes.md that needs an environment or workers, run as the page has it."""

import contextlib
import inspect
import os
import signal
import warnings

import pytest
import torch
from tensordict import TensorDict
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, SliceSampler, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from tests.test_docs import BLOCK, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*VecNorm:FutureWarning")]

STEPS = 600
NORMALISING = "Normalising frames"


def blocks_of(title):
    page = (ROOT / "docs" / "recipes.md").read_text()
    section = page.split(f"\n## {title}\n")[1].split("\n## ")[0]
    return [block[2] for block in BLOCK.finditer(section)]


def code_of(title):
    return "\n".join(blocks_of(title))


def run_code(code, **given):
    names = {
        "rbstorage": rbstorage,
        "SafeMemmapStorage": SafeMemmapStorage,
        "TensorDictReplayBuffer": TensorDictReplayBuffer,
        **given,
    }
    exec(code, names)
    return names


def du(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.rglob("*"))


def normalised(stacks, seen):
    """By the statistics of the stacks `seen`, oldest first, without asking `VecNorm` for them."""
    weights = 0.9999 ** torch.arange(len(seen) - 1, -1, -1, dtype=torch.float64)
    mean, square = (
        torch.tensordot(weights / weights.sum(), seen.double() ** power, 1) for power in (1, 2)
    )
    return ((stacks - mean) / (square - mean**2).clamp_min(1e-4).sqrt()).float()


class Pong:
    """The manual's environment and buffer after `STEPS` steps, with a dense copy of the rows."""

    def __init__(self, directory):
        self.directory, self.policy_inputs = directory, []
        code = code_of(NORMALISING).replace('"pong"', repr(str(directory)))
        names = run_code(code.replace("1_000_000", str(STEPS)))
        self.env, self.rb, self.vecnorm = names["env"], names["rb"], names["vecnorm"]
        self.env.set_seed(0)
        torch.manual_seed(0)
        collector = Collector(
            self.env, self.act, frames_per_batch=100, total_frames=STEPS, trust_policy=True
        )
        batches = []
        for rows in collector:
            batches.append(rows.clone())
            self.rb.extend(rows)
        collector.shutdown()
        self.rows = torch.cat(batches)
        assert not self.rows["next", "done"].any()
        self.seen = torch.cat([self.rows["frames"][:1], self.rows["next", "frames"]])
        self.original_rows = self.rows.exclude("frames", ("next", "frames"))

    def act(self, step):
        self.policy_inputs.append(step["pixels"].clone())
        return self.env.rand_action(step)


@pytest.fixture(scope="module")
def pong(tmp_path_factory):
    pytest.importorskip("ale_py")
    pytest.importorskip("torchvision")
    with warnings.catch_warnings():
        warnings.simplefilter("error", rbstorage.StorageWarning)
        pong = Pong(tmp_path_factory.mktemp("corrected"))
    with pong.rb.storage:
        yield pong


def test_samples_are_normalised_by_the_latest_statistics_and_leave_them_alone(pong):
    mean, deviation = pong.vecnorm.loc["pixels"], pong.vecnorm.scale["pixels"]
    for _ in range(3):
        batch = pong.rb.sample()
        dense = pong.rows[batch["index"].flatten()]
        for sampled, step in ((batch, dense), (batch["next"], dense["next"])):
            assert torch.equal(sampled["pixels"], (step["frames"] - mean) / deviation)
        assert torch.equal(batch["action"], dense["action"])
    # VecNorm sums in float32, and its deviation is a small difference of large sums.
    expected = normalised(dense["frames"], pong.seen)
    torch.testing.assert_close(batch["pixels"], expected, atol=0.01, rtol=0.05)


def test_the_policy_sees_normalised_frames(pong):
    assert torch.equal(torch.stack(pong.policy_inputs[-STEPS:]), pong.rows["pixels"])
    expected = normalised(pong.rows["frames"][-1], pong.seen[:-1])
    torch.testing.assert_close(pong.policy_inputs[-1], expected, atol=0.01, rtol=0.05)


def test_the_original_recipe_is_sent_to_the_manual(pong, tmp_path):
    with SafeMemmapStorage(STEPS, scratch_dir=tmp_path) as storage:
        rb = TensorDictReplayBuffer(storage=storage)
        with pytest.warns(rbstorage.StorageWarning, match=f'"{NORMALISING}" in docs/recipes.md'):
            for rows in pong.original_rows.split(100):
                rb.extend(rows)


def test_the_corrected_recipe_is_100_times_smaller_than_the_original_on_stock(pong, tmp_path):
    storage = LazyMemmapStorage(STEPS, scratch_dir=tmp_path, auto_cleanup=False)
    TensorDictReplayBuffer(storage=storage).extend(pong.original_rows.copy())
    stock_bytes = du(tmp_path)
    for path in tmp_path.rglob("*.memmap"):
        path.unlink()  # pytest keeps the folders of its last runs.
    assert stock_bytes >= 100 * du(pong.directory)


@pytest.mark.parametrize("way", ["ReplayBuffer(", "fragmented=True"])
def test_slices_of_batches_of_one_step_are_consecutive_steps(way):
    arguments = inspect.signature(SliceSampler.__init__).parameters
    if way == "fragmented=True" and "fragmented" not in arguments:
        pytest.skip("this torchrl has no SliceSampler(fragmented=True)")
    code = next(code for code in blocks_of("Slices from one step at a time") if way in code)
    names = run_code(code.replace("1000", "120"))
    # Episodes of different lengths, in a ring that turns twice.
    makers = [
        lambda steps=steps: envs.TransformedEnv(envs.PendulumEnv(), envs.StepCounter(steps))
        for steps in (11, 17, 23)
    ]
    collector = Collector(envs.SerialEnv(3, makers), frames_per_batch=3, total_frames=300)
    cameras, written = torch.randint(256, (101, 3, 1, 32, 32), dtype=torch.uint8), []
    with names["storage"] as storage:
        for time, batch in enumerate(collector):
            assert batch.shape == (3, 1)
            batch = batch.clone()
            batch["time"], batch["env"] = torch.full((3, 1), time), torch.arange(3)[:, None]
            batch["pixels"], batch["next", "pixels"] = cameras[time], cameras[time + 1]
            written.append(batch.clone())
            names["write"](batch)
            if time < 10:
                continue
            slices = names["rb"].sample().reshape(-1, 8)
            first = slices[:, :1]
            assert len(slices) == 4 and first["time"].min() > time - 40
            times = first["time"] + torch.arange(8)
            expected = torch.cat(written, 1)[first["env"].expand(-1, 8), times]
            assert not expected["next", "done"][:, :-1].any()
            for key in ("time", "env", "th", "action", "pixels", ("next", "pixels")):
                assert torch.equal(slices[key], expected[key])
        assert storage.stats().planes
    collector.shutdown()


@pytest.fixture
def slurm_job(tmp_path, monkeypatch):
    """Loads the Slurm recipe, with a function of the test's as its source of rows."""
    monkeypatch.chdir(tmp_path)
    definitions, _ = code_of("A pre-emptible Slurm job").split("assert run", 1)
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda collect: run_code(definitions, simulator_step=lambda _: collect())
    signal.signal(signal.SIGTERM, handler)


def test_a_job_saves_when_sigterm_also_kills_its_workers(slurm_job, start_method):
    # Forked before the recipe sets its handler, the workers lack it, as spawned ones do.
    env = envs.ParallelEnv(2, envs.PendulumEnv, mp_start_method="fork")
    collector = Collector(env, frames_per_batch=100, total_frames=-1)
    batches, written = iter(collector), []

    def collect():
        if len(written) == 2:
            for worker in env._workers:
                worker.terminate()
                worker.join()
            os.kill(os.getpid(), signal.SIGTERM)
        written.append(next(batches).reshape(-1).clone())
        return written[-1].copy()

    try:
        assert slurm_job(collect)["run"](10_000) == 200
    finally:
        with contextlib.suppress(RuntimeError, OSError):  # The workers cannot answer.
            collector.shutdown()

    with SafeMemmapStorage(10_000, scratch_dir="another-node") as storage:
        rb = TensorDictReplayBuffer(storage=storage)
        rbstorage.resume(rb, "checkpoint", truncate=False)
        assert torch.equal(rb[:]["th"], torch.cat(written)["th"])


def test_a_job_that_was_not_pre_empted_shows_its_error(slurm_job, monkeypatch):
    batches = [TensorDict(value=torch.arange(100), batch_size=[100])]
    job = slurm_job(batches.pop)
    monkeypatch.setattr(job["preempted"], "wait", lambda timeout: job["preempted"].is_set())
    with pytest.raises(IndexError, match="pop from empty list"):
        job["run"](10_000)
