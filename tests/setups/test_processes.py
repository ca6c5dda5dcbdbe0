"""What one process does to a shared storage, as the others see it."""

import itertools
import multiprocessing
import random
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from torchrl import data as torchrl_data
from torchrl.data import TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage, StorageFullError
from tests.setups.world import FRAME_BYTES, check_ring, check_rows, transitions

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("start_method")]


def in_worker(function, *arguments):
    worker = multiprocessing.Process(target=function, args=arguments, daemon=True)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def write(buffer, worker, start, stop):
    for steps in torch.arange(start, stop).split(50):
        buffer.extend(transitions(worker, steps))


def shared_buffer(storage):
    return TensorDictReplayBuffer(storage=storage, batch_size=32, shared=True)


def write_then_add_a_key_then_fall_back(buffer):
    write(buffer, 1, 0, 100)
    assert buffer.storage.stats().ram_bytes == 0
    for steps in torch.arange(100, 4000).split(50):
        buffer.extend(transitions(1, steps).set("value", steps + 0.5))


def test_all_that_a_worker_began_outlives_it(tmp_path):
    with SafeMemmapStorage(
        4000, scratch_dir=tmp_path, compression="none", disk_budget="3MB", shared_init=True
    ) as storage:
        buffer = shared_buffer(storage)
        in_worker(write_then_add_a_key_then_fall_back, buffer)

        rows = check_ring(buffer)
        assert torch.equal(rows["step"], torch.arange(4000))
        assert torch.equal(rows["value"], torch.where(rows["step"] < 100, 0, rows["step"] + 0.5))
        stats = storage.stats()
        assert 0 < stats.disk_bytes <= 3_000_000
        assert stats.ram_bytes > 0


def add_a_key(buffer):
    steps = torch.arange(50)
    buffer.extend(transitions(2, steps).set(("next", "bonus"), steps + 1))


def test_a_reader_sees_a_key_that_a_worker_added_later(tmp_path):
    with SafeMemmapStorage(200, scratch_dir=tmp_path) as storage:
        buffer = shared_buffer(storage)
        write(buffer, 1, 0, 50)
        assert ("next", "bonus") not in buffer[:].keys(include_nested=True)

        in_worker(add_a_key, buffer)

        expected = [0] * 50 + list(range(1, 51))
        assert check_ring(buffer)["next", "bonus"].tolist() == expected
        assert buffer[:]["next", "bonus"].tolist() == expected


def test_a_worker_leaves_the_temporary_directory_to_its_maker():
    with SafeMemmapStorage(200) as storage:
        buffer = shared_buffer(storage)
        in_worker(write, buffer, 1, 0, 100)
        in_worker(SafeMemmapStorage.close, storage)
        write(buffer, 2, 0, 100)

        assert len(check_ring(buffer)) == 200
        directory = Path(storage.scratch_dir)
        assert any(directory.iterdir())
    assert not directory.exists()


def test_workers_share_one_index(tmp_path):
    with SafeMemmapStorage(400, scratch_dir=tmp_path) as storage:
        buffer = shared_buffer(storage)
        in_worker(write, buffer, 1, 0, 200)
        planes = storage.stats().planes

        in_worker(write, buffer, 1, 0, 200)

        assert len(buffer) == 400
        assert storage.stats().planes <= 1.02 * planes
        check_rows(buffer[torch.arange(400)])


def write_until_refused(buffer, worker):
    with pytest.raises(StorageFullError):
        write(buffer, worker, 0, 10_000)


def test_workers_share_one_budget(tmp_path):
    limits = {"disk_budget": "3MB", "ram_budget": "1MB", "preflight": "off"}
    with SafeMemmapStorage(10_000, scratch_dir=tmp_path, compression="none", **limits) as storage:
        buffer = shared_buffer(storage)
        in_worker(write, buffer, 1, 0, 500)
        in_worker(write_until_refused, buffer, 2)
        held = len(buffer)
        in_worker(write_until_refused, buffer, 3)

        assert 500 < held == len(buffer) < 4_000_000 / FRAME_BYTES
        stats = storage.stats()
        assert stats.disk_bytes <= 3_000_000
        assert 0 < stats.ram_bytes <= 1_000_000
        check_ring(buffer)


def overwrite_for_ever(storage, worker, started):
    # Straight to the storage: a killed process would leave torchrl's own lock held.
    for lap in itertools.count():
        for slots in torch.arange(200).split(50):
            storage.set(slots, transitions(worker, lap * 200 + slots))
            started.release()


def holds_a_file_lock(process):
    return any(
        "FLOCK" in info.read_text() for info in Path(f"/proc/{process.pid}/fdinfo").iterdir()
    )


def kill_while_locked(process, rng):
    while True:
        time.sleep(rng.uniform(0, 0.01))
        process.suspend()
        while process.status() != psutil.STATUS_STOPPED:
            time.sleep(0.001)
        if holds_a_file_lock(process):
            return process.kill()
        process.resume()


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
def test_a_worker_killed_inside_the_lock_blocks_and_tears_nothing(tmp_path, backend):
    rng = random.Random(0)
    with SafeMemmapStorage(200, scratch_dir=tmp_path, backend=backend) as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        write(buffer, 1, 0, 200)
        for worker in range(2, 17):
            started = multiprocessing.Semaphore(0)
            victim = multiprocessing.Process(
                target=overwrite_for_ever, args=(storage, worker, started)
            )
            victim.start()
            try:
                assert started.acquire(timeout=60)
                kill_while_locked(psutil.Process(victim.pid), rng)
            finally:
                victim.kill()
                victim.join()

            writers = check_ring(buffer)["worker"].reshape(4, 50)
            assert worker in writers
            assert (writers == writers[:, :1]).all(), "a batch was applied in part"

        write(buffer, 99, 0, 200)
        assert (check_ring(buffer)["worker"] == 99).all()


needs_datasets = pytest.mark.skipif(
    not hasattr(TensorDictReplayBuffer, "as_dataset"), reason="as_dataset needs torchrl 0.15"
)


def loader_of(dataset, **options):
    collate = torchrl_data.tensordict_collate
    return DataLoader(dataset, collate_fn=collate, persistent_workers=True, **options)


@needs_datasets
@pytest.mark.parametrize("start_method", ["fork", "spawn"], indirect=True)
def test_a_data_loader_follows_the_turning_ring(tmp_path):
    with SafeMemmapStorage(200, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        write(buffer, 1, 0, 100)
        loader = loader_of(storage.as_dataset(), batch_size=25, num_workers=1)
        for lap in range(1, 6):
            for batch in loader:
                check_rows(batch)
                write(buffer, lap + 1, buffer.write_count, buffer.write_count + 50)

        rows = torch.cat(list(loader))
        check_rows(rows)
        assert rows["worker"].tolist() == [6] * 200


@needs_datasets
def test_loader_workers_sample_while_the_trainer_writes(tmp_path):
    with SafeMemmapStorage(200, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage, batch_size=32)
        write(buffer, 1, 0, 50)
        loader = loader_of(buffer.as_dataset(num_batches=40), batch_size=None, num_workers=2)
        for number, batch in enumerate(loader, start=1):
            check_rows(batch)
            write(buffer, 1, 50 * number, 50 * (number + 1))

        assert batch["step"].min() > 1000


class WritesWhenPickled:
    def __init__(self, buffer):
        self.buffer = buffer

    def __reduce__(self):
        write(self.buffer, 1, 50, 100)
        return int, ()


def check_storage(storage, _):
    check_rows(storage[torch.arange(50)])


@pytest.mark.parametrize("start_method", ["spawn"], indirect=True)
def test_a_write_while_a_worker_is_being_started_does_not_stop_it(tmp_path):
    with SafeMemmapStorage(200, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        write(buffer, 1, 0, 50)
        in_worker(check_storage, storage, WritesWhenPickled(buffer))
