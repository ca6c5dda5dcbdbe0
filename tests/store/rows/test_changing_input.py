"""Another process refills its buffer during a write. Only the row that it changes may be torn."""

import pytest
import torch

import rbstorage
from rbstorage.pool import Pool
from rbstorage.store.rows.journal import Journal
from tests.buffers import buffer, rows_of
from tests.oracle import CONFIGS, assert_same, steps

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]


def once_before(monkeypatch, owner, name, change):
    original = getattr(owner, name)

    def changing(*arguments):
        monkeypatch.setattr(owner, name, original)
        change()
        return original(*arguments)

    monkeypatch.setattr(owner, name, changing)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("row", [0, 3, 5])
def test_frames_that_change_after_they_were_found(row, config, tmp_path, monkeypatch):
    rb, clean = buffer(config=config), steps(0, 6)
    racing = clean.clone()
    once_before(monkeypatch, Pool, "find", lambda: racing[row].apply_(lambda leaf: leaf.fill_(1)))
    rb.extend(racing)
    rb.extend(clean.clone())
    others = [each for each in range(12) if each != row]
    assert_same(rows_of(rb).exclude("index")[others], torch.cat([clean, clean])[others])
    rbstorage.save(rb, tmp_path / "saved")
    (loaded := buffer(config=config)).loads(tmp_path / "saved")
    assert_same(rows_of(loaded), rows_of(rb))


def test_the_redo_record_has_the_values_that_are_stored(monkeypatch):
    rb, data = buffer(8), steps(0, 8).set("state", torch.zeros(8, 4096))
    rb.extend(data.clone())
    once_before(monkeypatch, Journal, "record", lambda: data["state"].fill_(1))
    rb.extend(data)
    assert not rows_of(rb)["state"].any()
