"""CUDA tensors in and out, and CPU data that must leave CUDA alone."""

import pytest
import torch
from torchrl.data import SliceSampler, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from tests.setups.world import check_ring, check_rows, frames_per_step, transitions

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

ROWS = 400


def forbid(monkeypatch, *names):
    """Record calls instead of raising, which a broad `except` could hide."""
    calls = []
    for name in names:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name, **__: calls.append(name))
    return calls


def test_cpu_data_never_initialises_cuda(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    # Everything in torch that starts CUDA goes through _lazy_init.
    calls = forbid(monkeypatch, "_lazy_init", "synchronize", "current_stream", "Stream", "Event")
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: calls.append("pin_memory") or self)

    with SafeMemmapStorage(ROWS, scratch_dir=tmp_path / "replay") as storage:
        buffer = TensorDictReplayBuffer(storage=storage, batch_size=32)
        buffer.add(transitions(1, 0))
        buffer.extend(transitions(1, torch.arange(1, ROWS)))
        buffer.extend(transitions(2, torch.arange(100)))
        check_rows(buffer.sample())
        check_rows(buffer[:8].clone())
        rbstorage.save(buffer, tmp_path / "checkpoint")
        buffer.loads(tmp_path / "checkpoint")
        check_ring(buffer)

    assert calls == []


@needs_gpu
def test_input_is_awaited_on_its_own_stream_only(tmp_path, monkeypatch):
    rows = transitions(1, torch.arange(ROWS)).to("cuda")
    torch.cuda.synchronize()
    device_wide_waits = forbid(monkeypatch, "synchronize")

    with SafeMemmapStorage(ROWS, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        with torch.cuda.stream(torch.cuda.Stream()):
            reused = rows[:50].clone()
            for batch in rows.split(50):
                reused.zero_()
                # The values arrive late, so a copy that does not wait for them stores zeros.
                torch.cuda._sleep(20_000_000)
                reused.update_(batch)
                buffer.extend(reused)

        assert device_wide_waits == []
        assert torch.equal(check_ring(buffer)["step"], torch.arange(ROWS))
        assert frames_per_step(storage) <= 1.1


@needs_gpu
def test_no_gpu_memory_is_kept(tmp_path):
    before = torch.cuda.memory_allocated()
    with SafeMemmapStorage(ROWS, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        buffer.extend(transitions(1, torch.arange(ROWS)).to("cuda"))

        assert torch.cuda.memory_allocated() <= before
        check_ring(buffer)


@needs_gpu
def test_samples_reach_the_gpu_pinned_and_as_uint8(tmp_path):
    with SafeMemmapStorage(ROWS, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage, batch_size=32, pin_memory=True, prefetch=2)
        buffer.extend(transitions(1, torch.arange(ROWS)))
        for _ in range(4):
            batch = buffer.sample()
            assert batch["pixels"].is_pinned()
            on_gpu = batch.to("cuda", non_blocking=True)
            assert on_gpu["pixels"].dtype == torch.uint8
            check_rows(on_gpu.cpu())
        buffer.synchronize()


@needs_gpu
def test_single_rows_environments_and_indices_may_be_on_the_gpu(tmp_path):
    rows = transitions(1, torch.arange(ROWS)).to("cuda")
    with SafeMemmapStorage(ROWS, scratch_dir=tmp_path / "flat") as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        buffer.add(rows[0])
        buffer.extend(rows[1:])
        index = torch.tensor([7, 3], device="cuda")
        check_rows(storage[index])
        assert storage[index]["step"].tolist() == [7, 3]
        storage[index] = rows[[9, 8]]
        assert storage[index]["step"].tolist() == [9, 8]
    with SafeMemmapStorage(ROWS, ndim=2, scratch_dir=tmp_path / "envs") as storage:
        buffer = TensorDictReplayBuffer(
            storage=storage,
            sampler=SliceSampler(slice_len=5, end_key=("next", "done"), truncated_key=None),
        )
        buffer.extend(rows.reshape(4, -1))
        check_rows(batch := buffer.sample(50))
        assert (batch["step"].view(-1, 5).diff() == 1).all()
