"""The shape of the package. `make lint` checks the direction of its imports."""

import collections
import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rbstorage
from rbstorage.store import control
from tests.buffers import buffer, write
from tests.injection import Quota, inject


@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
def test_each_part_of_the_header_is_written_by_one_module(tmp_path, monkeypatch):
    writers = collections.defaultdict(set)

    def note(part, name, value):
        writers[type(part)].add(Path(sys._getframe(1).f_code.co_filename).name)
        ctypes.Structure.__setattr__(part, name, value)

    parts = [kind for _, kind in control.Header._fields_]
    for kind in parts:
        monkeypatch.setattr(kind, "__setattr__", note, raising=False)
    quota = Quota(tmp_path / "run")
    inject(monkeypatch, quota)
    rb = write(buffer(scratch_dir=tmp_path / "run", preallocate=True), 0, 200)
    for quota.exceeded in (True, False):
        write(rb, 200, 400)
    rbstorage.save(rb, tmp_path / "saved")
    rb.empty()
    rb.loads(tmp_path / "saved")
    rb.storage.close()
    rbstorage.resume(rb := buffer(scratch_dir=tmp_path / "run"))
    rb.storage.close()
    assert {kind: len(writers[kind]) for kind in parts} == dict.fromkeys(parts, 1)


def test_a_clone_that_is_not_built_says_what_to_do(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "native", "__pycache__")
    shutil.copytree(Path(rbstorage.__file__).parent, tmp_path / "rbstorage", ignore=unbuilt)
    command = [sys.executable, "-c", "import rbstorage; rbstorage.ArrayBuffer(1)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f'in {tmp_path}, where it is not built. Run "pip install -e ."' in done.stderr
