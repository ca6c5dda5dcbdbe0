"""Keys and paths reach the terminal as text, from every command."""

import io
import sys
import warnings

import pytest
import torch
from tensordict import TensorDict

from rbstorage import SafeMemmapStorage, StorageWarning
from rbstorage.cli import inspect, output
from rbstorage.errors import printable, warn
from tests.cli.conftest import die_after, flip
from tests.convert.formats import checkpoint

# A window title, a C1 colour, a line break, a change of direction, and rich's markup.
NAME = "\x1b]0;t\x07\x9b31m\r\u202e[red]é"
SHOWN = r"\x1b]0;t\x07\x9b31m\r\u202e[red]é"


def assert_plain(run, shown=SHOWN):
    text = run.out + run.err
    assert text.replace("\n", "").isprintable() and shown in text, run


@pytest.fixture
def saved(tmp_path):
    rows = TensorDict({NAME: torch.ones(2, 16, 16, dtype=torch.uint8), "n": torch.ones(2)}, [2])
    return checkpoint(tmp_path / NAME, rows)


def test_commands_that_read_a_store(cli, saved, tmp_path):
    for arguments in (
        ("inspect", saved),
        ("inspect", tmp_path),
        ("inspect", saved, "--png", tmp_path / "a.png", "--key", "typo"),
        ("inspect", saved, "--png", saved / "a.png"),
        ("verify", saved),
        ("convert", saved, saved),
        ("convert", saved, f"{saved}2"),
        ("verify", saved, NAME),
    ):
        assert_plain(cli(*arguments))
    flip(next(saved.rglob("*_n.column")), 1)
    assert_plain(cli("verify", saved))


def test_plan_and_clean(cli, tmp_path, monkeypatch):
    (folder := tmp_path / NAME).mkdir()
    assert_plain(cli("plan", "--steps", 9, "--shape", "4,84,84", "--dir", folder), r"\x1b")
    assert_plain(cli("plan", "--steps", 9, "--shape", f"{NAME}=4,84,84"), r"\u001b")
    assert_plain(cli("clean", folder))

    def run():
        storage = SafeMemmapStorage(2)
        storage.set(0, torch.ones(2))
        return storage

    monkeypatch.setattr("tempfile.tempdir", str(folder))
    die_after(run)
    assert_plain(cli("clean", folder), f"{SHOWN}/rbstorage")


def test_json_is_exact(cli, saved):
    run = cli("inspect", saved, "--json")
    (store,) = run.json["stores"]
    assert store["path"].startswith(str(saved)) and [NAME] in [key["key"] for key in store["keys"]]
    assert run.out.isascii() and "\x1b" not in run.out


def test_a_line_break_in_a_path_makes_no_line(cli, tmp_path):
    (folder := tmp_path / "a\nb").mkdir()
    assert cli("clean", folder).out.count("\n") == 1


def test_the_progress_bar_of_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with output.progress(NAME) as report:
        report(0.5)
    # The bar still erases itself.
    assert SHOWN in terminal.getvalue() and "\x1b[2K" in terminal.getvalue()
    assert not set("\x07\x9b\u202e") & set(terminal.getvalue())


def test_warnings_and_errors_of_other_libraries(cli, monkeypatch):
    def run(**typed):
        warnings.warn(f"odd {NAME}", stacklevel=1)
        raise LookupError(f"lost {NAME}")

    monkeypatch.setattr(inspect, "run", run)
    assert_plain(failed := cli("inspect", "."), f"odd {SHOWN}")
    assert failed.status == 1 and f"LookupError: lost {SHOWN}\n" in failed.err


def test_our_own_warnings():
    with pytest.warns(StorageWarning) as caught:
        warn(NAME)
    assert str(caught[0].message) == SHOWN
    assert printable("步 a\\b\n\udcff") == r"步 a\b\n\udcff"
