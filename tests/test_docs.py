"""The manual's code runs, and its links lead somewhere."""

import doctest
import gc
import re
import sys
import types
from pathlib import Path

import pytest

import rbstorage
from tests.oracle import HAS_ZARR_PYTHON, NO_ZARR_PYTHON

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?```python\n(.*?)```", re.DOTALL)


def runnable(page):
    text = page.read_text()
    # Blank lines in front keep the page's own line numbers in tracebacks.
    return [
        "\n" * text.count("\n", 0, block.start(2)) + block[2]
        for block in BLOCK.finditer(text)
        if not block[1]
    ]


@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    blocks = runnable(page)
    possible = [code for code in blocks if HAS_ZARR_PYTHON or "import zarr" not in code]
    for code in possible:
        exec(compile(code, str(page), "exec"), vars(module))
    vars(module).clear()
    gc.collect()
    if possible != blocks:
        pytest.skip(f"all ran but the code that imports zarr: {NO_ZARR_PYTHON}")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize(
    "name", ["ArrayBuffer", "Episodes", "FrameStack", "SafeMemmapStorage", "plan", "resume", "save"]
)
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(sys.modules[getattr(rbstorage, name).__module__])
    assert attempted and not failed
