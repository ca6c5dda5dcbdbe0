"""Another process refills its buffer during a write. Only the row that it changes may be torn."""

import pytest
import torch

import rbstorage
from rbstorage.pool import Pool
from tests.buffers import buffer, rows_of
from tests.injection import before_next_write
from tests.oracle import CONFIGS, assert_same, steps

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning"),
]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("row", [0, 3, 5])
def test_frames_that_change_after_they_were_found(row, config, tmp_path, monkeypatch):
    rb, clean = buffer(config=config), steps(0, 6)
    racing = clean.clone()
    provide = Pool.provide

    def change_and_provide(*arguments):
        racing[row].apply_(lambda leaf: leaf.fill_(1))
        return provide(*arguments)

    monkeypatch.setattr(Pool, "provide", change_and_provide)
    rb.extend(racing)
    assert racing["step"][row] == 1
    rb.extend(clean.clone())
    others = [each for each in range(12) if each != row]
    assert_same(rows_of(rb).exclude("index")[others], torch.cat([clean, clean])[others])
    rbstorage.save(rb, tmp_path / "saved")
    (loaded := buffer(config=config)).loads(tmp_path / "saved")
    assert_same(rows_of(loaded), rows_of(rb))


def test_the_redo_record_has_the_values_that_are_stored(monkeypatch):
    rb, data = buffer(8), steps(0, 8).set("state", torch.zeros(8, 4096))
    rb.extend(data.clone())
    before_next_write(monkeypatch, "redo", lambda: data["state"].fill_(1))
    rb.extend(data)
    assert data["state"].all()
    assert not rows_of(rb)["state"].any()
