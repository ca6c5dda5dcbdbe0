"""Makes the fixtures. It must be run with the release da6d32a, and refuses any other code:

    git worktree add ../release da6d32a
    cp -r tests/released ../release/tests
    cd ../release && python -m tests.released.make_fixtures

The committed fixtures were made with torchrl 0.15.0 and torch 2.14.1. One that exists is never
replaced. The private names below are those of that release.
"""

import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import tempfile
import warnings
import zipfile
from functools import partial
from pathlib import Path

import torch
from torchrl.data import TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage
from tests.released.rows import (
    CUT_OFF,
    FIXTURES,
    FRAMES,
    MAX_SIZE,
    WRITTEN,
    priorities,
    ring,
    transitions,
)

RELEASE = "da6d32a"
# No real boot has this id, so a killed store comes from another boot on every machine.
BOOT_ID = "00000000-0000-0000-0000-000000000000"


def storage(root=None, **options):
    return SafeMemmapStorage(MAX_SIZE, scratch_dir=root, frames=FRAMES, **options)


def fill(rb, keys=None):
    for start in range(0, WRITTEN, 7):
        rows = transitions(start, start + 7)
        rb.extend(rows if keys is None else rows.select(*keys))
    return rb


def filled(root=None, **options):
    return fill(TensorDictReplayBuffer(storage=storage(root, **options)))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_between_writes(rb):
    die()


def die_inside_a_write(rb):
    """Half of the columns get their new rows, one gets two of them, and the rest get none."""

    def apply_half(parts, change, where):
        values = list(change.values.items())
        half = len(values) // 2
        for number, rows in values[:half]:
            parts.columns.arrays[number][where] = rows
        number, rows = values[half]
        parts.columns.arrays[number][change.rows[:2]] = rows[:2]
        die()

    rbstorage.store.writing._apply = apply_half
    rb.extend(transitions(WRITTEN, CUT_OFF))


def closed_store(root):
    filled(root, compression="none").storage.close()


def killed_store(end, root, **options):
    child = multiprocessing.get_context("fork").Process(target=lambda: end(filled(root, **options)))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL


def prioritized_checkpoint(root):
    rb = fill(TensorDictPrioritizedReplayBuffer(alpha=1.0, beta=1.0, storage=storage()))
    rb.update_priority(torch.arange(MAX_SIZE), priorities())
    rbstorage.save(rb, root)


def zipped(make):
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w") as file:
        root = Path(folder, "fixture")
        make(root)
        for path in sorted(path for path in root.rglob("*") if path.is_file()):
            content = path.read_bytes()
            assert os.fsencode(folder) not in content, f"{path} holds a path of this machine"
            entry = zipfile.ZipInfo(str(path.relative_to(root)))
            file.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def state_dict(keys=None):
    file = io.BytesIO()
    options = {"frames": FRAMES} if keys is None else {}
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(MAX_SIZE, **options))
    torch.save(fill(rb, keys).state_dict(), file)
    return file.getvalue()


def pickled_storage(**options):
    """With no buffer, which the pickle of its storage would include."""
    alone = storage(**options)
    alone.set(torch.arange(MAX_SIZE), transitions(0, WRITTEN)[ring(WRITTEN)])
    return pickle.dumps(alone)


def killed(end, **options):
    return partial(zipped, partial(killed_store, end, **options))


MAKERS = {
    "closed-raw.zip": partial(zipped, closed_store),
    "open-shard-raw.zip": killed(die_between_writes, compression="none"),
    "open-shard-zstd.zip": killed(die_between_writes, compression="zstd"),
    "open-shard-zarr.zip": killed(die_between_writes, backend="zarr"),
    "pending-redo-raw.zip": killed(die_inside_a_write, compression="none"),
    "pending-redo-zarr.zip": killed(die_inside_a_write, backend="zarr"),
    "prioritized-checkpoint.zip": partial(zipped, prioritized_checkpoint),
    "state-dict.pt": state_dict,
    "state-dict-dense.pt": partial(state_dict, ["step", ("next", "reward")]),
    "storage.pickle": partial(pickled_storage, disk_budget=0, ram_budget="64MB", min_free="1MB"),
    "unwritten-storage.pickle": lambda: pickle.dumps(
        storage(compression="zstd", disk_budget="8MB", ram_budget=0, existsok=True)
    ),
    "buffer.pickle": lambda: pickle.dumps(filled(backend="zarr")),
}


def main():
    package = Path(rbstorage.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", "."], cwd=package).returncode:
        raise SystemExit(f"{package} is not the release {RELEASE}.")
    rbstorage.store.ledger.boot_id = lambda: BOOT_ID
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    warnings.filterwarnings("ignore", ".*RAM", rbstorage.StorageWarning)
    FIXTURES.mkdir(exist_ok=True)
    for name, make in MAKERS.items():
        if not (FIXTURES / name).exists():
            (FIXTURES / name).write_bytes(make())


if __name__ == "__main__":
    main()
