"""The manual's code runs, and its links lead somewhere."""

import ctypes.util
import doctest
import gc
import importlib.util
import os
import re
import shlex
import subprocess
import sys
import types
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest

import rbstorage
from rbstorage.cli.main import main
from tests import runs
from tests.oracle import HAS_ZARR_PYTHON, ON_TORCHRL_0_13

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# What a block needs, and its code. Of the shell's blocks, only those that call rbstorage count.
BLOCK = re.compile(
    r"(?:<!-- needs: ([^\n]+) -->\n)?```(?:python\n|sh\n(?=rbstorage ))(.*?)```", re.DOTALL
)
SCRIPT_ENVIRONMENT = os.environ | {"MUJOCO_GL": "osmesa", "PYTHONPATH": str(ROOT)}


def name_of(page):
    return str(page.relative_to(ROOT))


def is_here(need):
    if need == "osmesa":
        return ctypes.util.find_library("OSMesa") is not None
    known = {
        "thorough": runs.THOROUGH,
        "torchrl-0.15": not ON_TORCHRL_0_13,
        "zarr": HAS_ZARR_PYTHON,
    }
    return known[need] if need in known else importlib.util.find_spec(need) is not None


def make_checkpoint(path):
    frames = np.random.default_rng(0).integers(0, 256, (11, 32, 32), np.uint8)
    after = {"pixels": frames[1:], "reward": np.ones(10), "done": np.arange(10) == 4}
    with rbstorage.ArrayBuffer(10) as buffer:
        buffer.extend({"pixels": frames[:-1], "action": np.arange(10), "next": after})
        rbstorage.save(buffer, path)


def make_robomimic(path):
    import h5py

    with h5py.File(path, "w") as file:
        file["data/demo_0/actions"] = np.zeros((5, 7))
        file["data/demo_0/obs/agentview_image"] = np.zeros((5, 32, 32, 3), np.uint8)


# The files that the commands take the reader to have.
STAND_INS = {"checkpoint": make_checkpoint, "lift.hdf5": make_robomimic}


def run_commands(code):
    for line in code.splitlines():
        _, *arguments = shlex.split(line, comments=True)
        for path in map(Path, arguments):
            if path.name in STAND_INS and not path.exists():
                STAND_INS[path.name](path)
        assert main(arguments) == 0, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=name_of
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    text, missing = page.read_text(), set()
    for block in BLOCK.finditer(text):
        needs, code = block.groups("")
        if lacking := {need for need in needs.split() if not is_here(need)}:
            missing |= lacking
        elif code.startswith("rbstorage "):
            run_commands(code)
        elif '__name__ == "__main__"' in code:
            Path("script.py").write_text(code)
            subprocess.run([sys.executable, "script.py"], check=True, env=SCRIPT_ENVIRONMENT)
        else:
            # Blank lines in front keep the page's own line numbers in tracebacks.
            code = "\n" * text.count("\n", 0, block.start(2)) + code
            exec(compile(code, str(page), "exec"), vars(module))
    vars(module).clear()
    gc.collect()
    if missing:
        pytest.skip(f"all ran but the code that needs {', '.join(sorted(missing))}")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_api_page_has_every_public_name():
    shown = re.findall(
        r"^\.\. auto\w+:: rbstorage\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M
    )
    assert sorted(shown) == dir(rbstorage)


@pytest.mark.parametrize(
    "name",
    [
        "ArrayBuffer",
        "Episodes",
        "FrameStack",
        "SafeMemmapStorage",
        "open",
        "plan",
        "save",
        "sb3.ReplayBuffer",
    ],
)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    """Each name stands for its whole module, so "save" covers `resume` too."""
    monkeypatch.chdir(tmp_path)
    if name.startswith("sb3."):
        pytest.importorskip("stable_baselines3")
    failed, attempted = doctest.testmod(sys.modules[attrgetter(name)(rbstorage).__module__])
    assert attempted and not failed
