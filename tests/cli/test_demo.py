import pytest

from rbstorage import SafeMemmapStorage


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.slow
def test_it_measures_three_storages_and_leaves_nothing(cli, temporary):
    run = cli("demo", "--steps", "300", "--json")
    stock, compressed, raw = run.json["storages"]
    assert run.status == 0
    assert stock["disk_bytes"] == pytest.approx(300 * 8 * 84 * 84, rel=0.02)
    assert stock["disk_bytes"] > 6 * raw["disk_bytes"] > 18 * compressed["disk_bytes"]
    assert raw["checked_rows"] > 0 and raw["wrong_rows"] == compressed["wrong_rows"] == 0
    assert [*temporary.glob("demo-*"), *temporary.glob("rbstorage-*")] == []


@pytest.mark.slow
def test_it_fails_when_samples_are_wrong(cli, temporary, monkeypatch):
    get = SafeMemmapStorage.get

    def get_wrongly(self, index):
        rows = get(self, index)
        rows["next", "pixels"][0, 3, 40, 40] ^= 1
        return rows

    monkeypatch.setattr(SafeMemmapStorage, "get", get_wrongly)
    run = cli("demo", "--steps", "30")
    assert run.status == 1 and "20 of 5,120 sampled rows differ" in run.out


def test_it_refuses_steps_that_would_kill_the_stock_storage(cli, temporary):
    run = cli("demo", "--steps", "2G")
    assert run.status == 1 and "Use fewer steps" in run.err
    cli("demo", "--steps", "0").assert_refused("--steps")
