import itertools
import os
import threading

import pytest

import rbstorage
from rbstorage.snapshot import findings, open_live
from rbstorage.snapshot.damage import find_damage
from tests import buffers, oracle
from tests.cli.conftest import contents, die_after, filled, flip

FORMATS = [{"compression": "none"}, {"compression": "zstd"}, {"backend": "zarr"}]


def damage_in(cli, directory):
    run = cli("verify", directory, "--json")
    assert (run.status, run.json["ok"]) == (1, False)
    return [entry for store in run.json["stores"] for entry in store["damage"]]


@pytest.mark.parametrize("options", FORMATS)
def test_healthy_stores_and_checkpoints_pass_untouched(cli, tmp_path, options):
    rb = filled(tmp_path / "run", 500, **options)
    rbstorage.save(rb, tmp_path / "saved")
    assert cli("verify", tmp_path / "run").status == 0
    rb.storage.close()
    die_after(lambda: filled(tmp_path / "killed", 500, **options))
    before = contents(tmp_path)
    for name in ("run", "saved", "killed"):
        run = cli("verify", tmp_path / name)
        assert run.status == 0 and "is intact: 200 rows" in run.out
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_live", [False, True])
def test_a_flipped_bit_names_the_file_and_the_rows_of_its_frame(cli, tmp_path, is_live):
    rb = filled(tmp_path, noise=True)
    if not is_live:
        rb.storage.close()
    frame = oracle.frame(50, noise=True).numpy().tobytes()
    ((path, data),) = (each for each in contents(tmp_path).items() if frame in each[1])
    flip(path, data.index(frame) + 7)
    (entry,) = damage_in(cli, tmp_path)
    assert (tmp_path / entry["file"], entry["row_ranges"]) == (path, [[46, 50]])
    text = cli("verify", tmp_path).out
    assert str(path) in text and "5 rows: 46-50" in text


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
@pytest.mark.parametrize("harm", [os.unlink, lambda p: os.truncate(p, 9), lambda p: flip(p, 8)])
def test_harm_to_any_data_file_of_a_checkpoint_is_found(cli, tmp_path, backend, harm):
    rbstorage.save(filled(tmp_path / "run", backend=backend), tmp_path / "saved")
    root = tmp_path / "saved/storage/rbsnapshot"
    originals = {path: data for path, data in contents(root).items() if path.name != "zarr.json"}
    assert len(originals) > 6
    for path, data in originals.items():
        harm(path)
        assert any(str(path) in entry["error"] for entry in damage_in(cli, tmp_path / "saved"))
        path.write_bytes(data)


def test_a_stray_id_and_a_lost_shard_are_found_in_a_live_store(cli, tmp_path):
    filled(tmp_path)
    (column,) = (p for p in tmp_path.glob("rbstore/*_pixels.column") if "next" not in p.name)
    flip(column, 7 * 4 * 8 + 5)
    (tmp_path / "rbstore/1.shard").unlink()
    stray, lost = damage_in(cli, tmp_path)
    assert (stray["row_ranges"], lost["file"]) == ([[7, 7]], "rbstore/1.shard")


@pytest.mark.parametrize("options", FORMATS)
def test_a_ring_that_turns_during_the_check_is_not_damage(tmp_path, options):
    rb, starts = filled(tmp_path, 200, **options), itertools.count(200, 50)

    def write(_):
        start = next(starts)
        rb.extend(oracle.steps(start, start + 50))

    assert list(find_damage(open_live(tmp_path), write))
    assert list(findings(tmp_path, open_live(tmp_path), True, write)) == []


def test_a_checkpoint_that_is_saved_again_during_the_check(cli, tmp_path, monkeypatch):
    rbstorage.save(filled(tmp_path / "run"), tmp_path / "saved")
    later = [filled(tmp_path / "other", 50, noise=True)]

    def overtaken(*arguments):
        while later:
            rbstorage.save(later.pop(), tmp_path / "saved")
        monkeypatch.setattr("rbstorage.cli.verify.findings", findings)
        raise rbstorage.CorruptStoreError("1.shard is missing.")

    monkeypatch.setattr("rbstorage.cli.verify.findings", overtaken)
    assert "is intact: 50 rows" in cli("verify", tmp_path / "saved").out


def test_commands_beside_a_busy_writer(cli, tmp_path):
    rb, stop = filled(tmp_path / "run", 60, 60), threading.Event()
    rows = oracle.steps(0, 400)

    def write():
        for start in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(0, 20)):
            rb.extend(rows[start % 400 :][:20])

    writer = threading.Thread(target=write)
    writer.start()
    try:
        runs = [cli("verify", tmp_path / "run") for _ in range(8)]
        runs += [cli("inspect", tmp_path / "run", "--png", tmp_path / "a.png") for _ in range(3)]
    finally:
        stop.set()
        writer.join()
    assert [run for run in runs if run.status] == []
    assert rb.write_count > 120


@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
def test_rows_in_ram_are_unchecked_while_the_run_lives_and_lost_after(cli, tmp_path):
    def spill(name):
        return filled(tmp_path / name, 500, 500, noise=True, disk_budget="400kB", ram_budget="9MB")

    rb = spill("live")
    run = cli("verify", rb.storage.scratch_dir, "--json")
    unchecked_rows = run.json["stores"][0]["unchecked_rows"]
    assert run.status == 0 and 0 < unchecked_rows < 500
    die_after(lambda: spill("dead"))
    (entry,) = damage_in(cli, tmp_path / "dead")
    assert "RAM" in entry["error"] and entry["row_count"] == unchecked_rows


@pytest.mark.parametrize("is_live", [True, False], ids=["live", "killed"])
@pytest.mark.usefixtures("cleaned_up")
def test_dense_values_are_checked_in_a_store_that_is_not_closed(cli_json, tmp_path, is_live):
    def script():
        return buffers.write(buffers.buffer(scratch_dir=tmp_path), 0, 70)

    kept_alive = [script() if is_live else buffers.killed_after(script)]
    assert cli_json("verify", tmp_path)["ok"]
    with next(tmp_path.glob("rbstore/*_step.column")).open("r+b") as column:
        column.seek(8 * 5)
        column.write(bytes(16))
    (damage,) = cli_json("verify", tmp_path, status=1)["stores"][0]["damage"]
    assert damage["row_ranges"] == [[5, 6]]
    kept_alive.clear()


@pytest.mark.usefixtures("cleaned_up")
def test_the_files_of_the_writer_are_checked(cli_json, tmp_path):
    rbstorage.save(buffers.write(buffers.buffer(), 0, 10), tmp_path / "saved")
    (tmp_path / "saved" / "writer" / "metadata.json").write_text('{"cursor": 3}')
    (damage,) = cli_json("verify", tmp_path / "saved", status=1)["stores"][0]["damage"]
    assert damage["file"] == "writer/metadata.json"
