"""The shape of the package. `make lint` checks the direction of its imports."""

import ast
import collections
import ctypes
import sys
from pathlib import Path

import pytest

import rbstorage
from rbstorage.store import control
from tests.buffers import buffer, write
from tests.injection import Quota, inject

ROOT = Path(rbstorage.__file__).parent
# These talk to the user, or stand in for the user's own program.
MAY_USE_FILES = ("system", "cli", "demo")
PATH_CALLS = {"glob", "is_dir", "is_symlink", "iterdir", "mkdir", "read_bytes", "resolve", "rglob"}
PATH_CALLS |= {"rename", "rmdir", "stat", "unlink", "write_bytes", "write_text"}


def test_no_folder_has_more_than_twelve_modules():
    modules = (path for path in ROOT.rglob("*.py") if not path.name.startswith("__"))
    counts = collections.Counter(path.parent for path in modules)
    assert max(counts.values()) <= 12


def test_only_the_system_layer_uses_pathlib_or_open_for_files():
    found = []
    for path in ROOT.rglob("*.py"):
        if path.relative_to(ROOT).parts[0] not in MAY_USE_FILES:
            for call in (n for n in ast.walk(ast.parse(path.read_text())) if type(n) is ast.Call):
                if getattr(call.func, "attr", "") in PATH_CALLS or ast.unparse(call.func) == "open":
                    found.append(f"{path}:{call.lineno}")
    assert found == []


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
