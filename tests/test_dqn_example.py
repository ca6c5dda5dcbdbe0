import shutil
import signal

import pytest
import torch
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

import rbstorage
from examples import dqn

pytest.importorskip("ale_py")
pytestmark = pytest.mark.slow

STEPS = 300
CAPACITY = 200


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def losses_on(storage):
    agent = dqn.Agent(dqn.make_env("ALE/Pong-v5"), seed=0)
    return list(agent.train(TensorDictReplayBuffer(storage=storage), STEPS))


def test_losses_equal_those_on_the_stock_storage(tmp_path):
    expected = losses_on(LazyMemmapStorage(CAPACITY, scratch_dir=tmp_path / "stock"))
    assert len(set(expected)) == STEPS // dqn.STEPS_PER_UPDATE
    with rbstorage.SafeMemmapStorage(CAPACITY, scratch_dir=tmp_path / "safe") as storage:
        assert losses_on(storage) == expected


def test_the_same_command_carries_on_from_the_buffer_or_the_checkpoint(tmp_path, capsys):
    def run_to(steps):
        dqn.main([str(tmp_path), "--steps", str(steps), "--max-size", str(CAPACITY)])
        return capsys.readouterr().out

    first = run_to(12)
    assert "Starting at step 0 with 0 rows" in first
    assert "uint8 (4, 84, 84)" in first
    assert "'rows': 12" in first
    assert "Starting at step 12 with 12 rows" in run_to(20)
    shutil.rmtree(tmp_path / "buffer")
    last = run_to(24)
    assert "Starting at step 20 with 20 rows" in last
    assert "'rows': 24" in last
    min((tmp_path / "buffer").rglob("*.shard")).unlink()
    assert "Starting at step 24 with 24 rows" in run_to(28)


def test_sigterm_saves_and_stops(tmp_path, capsys, monkeypatch):
    train = dqn.Agent.train

    def train_until_told(agent, buffer, total_steps):
        for loss in train(agent, buffer, total_steps):
            if agent.steps == 8:
                signal.raise_signal(signal.SIGTERM)
            yield loss

    monkeypatch.setattr(dqn.Agent, "train", train_until_told)
    monkeypatch.setattr(rbstorage, "plan", lambda *_, **__: "")
    dqn.main([str(tmp_path), "--steps", "100", "--max-size", str(CAPACITY)])
    shutil.rmtree(tmp_path / "buffer")
    dqn.main([str(tmp_path), "--steps", "8", "--max-size", str(CAPACITY)])
    assert "Starting at step 8 with 8 rows" in capsys.readouterr().out
