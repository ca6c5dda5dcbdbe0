"""torchrl's own ways to checkpoint a buffer."""

import pytest
import torch
from torchrl.trainers import ReplayBufferTrainer, Trainer, trainers

from tests.buffers import assert_holds, buffer, ring, with_text, write

checkpoint = pytest.importorskip("torchrl.checkpoint")
pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]


@pytest.mark.parametrize("config", ["raw", "zarr-zstd"])
@pytest.mark.parametrize("form", ["directory", "archive"])
def test_checkpoint(form, config, tmp_path):
    source, rb = buffer(config=config), buffer(config=config)
    for start in (0, 50):
        write(source, start, start + 50, with_text)
        checkpoint.Checkpoint(format=form, rb=source).save(tmp_path / "saved")
    checkpoint.Checkpoint(rb=rb).load(tmp_path / "saved")
    assert_holds(write(rb, 100, 110, with_text), ring(110), with_text)


def test_shards_that_a_checkpoint_pins_are_counted(tmp_path):
    rb = write(buffer(300), 0, 300)
    checkpoint.Checkpoint(rb=rb).save(tmp_path / "saved")
    assert write(rb, 300, 900).storage.stats().pinned_bytes >= 300 * 32 * 32


class Idle:
    """A collector with nothing to collect."""

    init_random_frames = 0

    def state_dict(self):
        return {"frames": torch.zeros(1)}

    def load_state_dict(self, state):
        pass

    def update_policy_weights_(self, *policy):
        pass

    def shutdown(self):
        pass


def trainer_of(rb, path, backend):
    trainer = Trainer(
        collector=Idle(),
        total_frames=1,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=torch.nn.Linear(1, 1),
        progress_bar=False,
        save_trainer_file=path,
        checkpoint=checkpoint.Checkpoint() if backend == "checkpoint" else None,
    )
    ReplayBufferTrainer(rb, flatten_tensordicts=False).register(trainer)
    return trainer


@pytest.mark.parametrize("backend", ["checkpoint", "torch", "memmap"])
def test_trainer(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "_CKPT_BACKEND", backend)
    source, rb, path = buffer(config="zstd"), buffer(config="zstd"), tmp_path / "saved"
    trainer = trainer_of(source, path, backend)
    for start in (0, 50):
        write(source, start, start + 50, with_text)
        trainer.save_trainer(force_save=True)
    trainer_of(rb, path, backend).load_from_file(path)
    assert_holds(write(rb, 100, 110, with_text), ring(110), with_text)
