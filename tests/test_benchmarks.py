import dataclasses
import importlib.util
import shutil

import numpy as np
import pytest
import torch

pytest.importorskip("ale_py")

from benchmarks import __main__ as command
from benchmarks import (
    checks,
    contenders,
    docs,
    machine,
    million,
    recordings,
    results,
    summaries,
    video,
)
from benchmarks.replay import Replay
from benchmarks.report import Report, Target
from benchmarks.scale import Scale
from benchmarks.suites import convert, depth, size
from tests.demo.test_envs import CAN_RENDER
from tests.runs import THOROUGH

pytestmark = pytest.mark.slow

TINY = Scale(
    steps={"pong": 750},
    speed_rows=500,
    large_rows=1_000,
    large_video_rows=750,
    stall_rows=1_000,
    readers_scene="pong",
    turn_seconds=0.02,
    memory_rows=50,
    noise_rows=50,
    save_rows=100,
    plan_steps=50,
    rounds=1,
    env_count=16,
    ring_steps=2,
    syncs=1,
    restart_scene="pong",
    restart_rows=1_000,
    camera_frames=2 if CAN_RENDER else 0,
)


@pytest.fixture(scope="module")
def pong(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recordings, "CACHE_DIR", tmp_path_factory.mktemp("recordings"))
        yield recordings.record("pong", TINY.steps["pong"])
    torch.set_num_threads(threads)


@pytest.mark.skipif(not THOROUGH, reason="runs every suite, so only with --thorough")
def test_every_suite_reaches_the_docs_and_leaves_no_buffer(pong, tmp_path, monkeypatch, capsys):
    page = shutil.copy(docs.PAGE, tmp_path / "page.md")
    monkeypatch.setattr(docs, "PAGE", page)
    monkeypatch.setattr(results, "RESULTS_DIR", tmp_path / "results")
    monkeypatch.setattr(command, "FULL", TINY)
    # Stable-Baselines3 takes seconds to import, and only the bench extra has it and matplotlib.
    monkeypatch.setattr(contenders, "missing_peers", lambda: [contenders.CPPRB, contenders.SB3])
    monkeypatch.setattr(convert, "_STAGES", [("rbstorage", "memmap")])  # Each starts Python twice.
    monkeypatch.setattr(depth, "CAMERAS", ["walker"])
    can_draw = importlib.util.find_spec("matplotlib") is not None
    if not can_draw:
        monkeypatch.setattr(docs, "_draw", lambda reports, path: None)

    command.main([*command.SUITES, "--docs", "--dir", str(tmp_path / "buffers")])

    printed, reports = capsys.readouterr().out, results.kept()
    assert reports.keys() == command.SUITES.keys()
    for report in reports.values():
        assert report.markdown() in printed
        for target in report.targets:
            assert target.name.replace(contenders.STOCK, "stock") in page.read_text()
    assert page.read_text().count(reports["speed"].machine) == 1
    assert page.with_suffix(".svg").exists() == can_draw
    assert not any((tmp_path / "buffers").iterdir())
    for stock_bytes in (
        reports["size"].figures["pong"][contenders.STOCK],
        reports["memory"].figures["pong"][contenders.STOCK]["disk"],
    ):
        assert stock_bytes == pytest.approx(8 * 84 * 84, rel=0.05)


def test_the_long_run_checks_every_sample_and_every_row(pong, tmp_path):
    steps, replay = 2 * million.STEP_UNIT, Replay(pong, distinct=True)
    batches = (replay.take() for _ in range(steps // 250))
    report, wrong = million.run(batches, steps, tmp_path, tmp_path)
    assert wrong == 0
    assert report.tables[0].header == ["Rows", "500", "5,000"]
    assert f"{steps + 20 * 256:,} rows checked" in report.notes[0]
    sections = summaries.sections({"million-pong": report, "million-cartpole": report})
    assert "| wrong rows | at most 0 | pong 0; cartpole 0 |" in sections["targets"]
    assert sections["million"].count(f"{steps + 20 * 256:,}") == 2


def test_float_pong_has_a_size_target(pong, tmp_path):
    scale = dataclasses.replace(TINY, steps={recordings.FLOAT_PONG: 20})
    report = size.run(scale, tmp_path)
    stock_bytes = report.figures[recordings.FLOAT_PONG][contenders.STOCK]
    assert stock_bytes == pytest.approx(8 * 84 * 84 * 4, rel=0.05)
    assert report.targets[0].goal == "at least 450, aim 700"


@pytest.mark.skipif(not video.is_installed(), reason="only the bench extra has the clip")
def test_the_video_repeats_no_frame_and_is_compared_with_png(pong, tmp_path):
    rows = Replay(video.film(260)).take(280)  # into a second crop, and then a second lap
    assert rows["pixels"].shape == (280, 224, 224, 3)
    for colour in range(3):
        assert len({frame[..., colour].tobytes() for frame in rows["pixels"].numpy()}) == 280
    report = size.run(dataclasses.replace(TINY, steps={video.VIDEO: 10}), tmp_path)
    assert "150,528 bytes raw" in report.notes[0]
    assert report.targets[0].case == video.VIDEO


def test_a_ring_that_has_turned_is_checked_against_its_source(pong, tmp_path):
    with contenders.line_up(["default"], 300, pong.rows(0, 1), tmp_path) as buffers:
        storage = buffers["default"].storage
        contenders.fill(buffers["default"], Replay(pong), 900)
        checks.check_against_source("default", storage, pong, 900)
        storage[299] = storage[0]
        with pytest.raises(RuntimeError, match="default differs"):
            checks.check_against_source("default", storage, pong, 900)


@pytest.mark.parametrize("key", ["pixels", ("next", "pixels"), "action"])
def test_one_wrong_value_is_caught(pong, tmp_path, key):
    rows, altered = pong.rows(0, 10), pong.rows(0, 10)
    altered[key].view(10, -1)[3, -1] += 1
    ledger = million.Ledger(10)
    ledger.enter(rows)
    ledger.check(altered, torch.arange(10))
    assert ledger.wrong == 1

    with contenders.line_up(["raw", contenders.STOCK], 10, rows, tmp_path) as buffers:
        buffers["raw"].writer(altered)()
        buffers[contenders.STOCK].writer(rows)()
        with pytest.raises(RuntimeError, match="raw differs"):
            checks.check_against_stock(buffers)


def test_a_distinct_replay_repeats_no_frame_and_keeps_stacks_sliding(pong):
    rows = Replay(recordings.record("pong", 40), distinct=True).take(100)
    newest = rows["next", "pixels"][:, -1].flatten(1).numpy()
    assert len(np.unique(newest[:, :8], axis=0)) == 100
    assert torch.equal(rows["pixels"][:, 1:], rows["next", "pixels"][:, :-1])
    assert rows["next", "done"].flatten().nonzero().flatten().tolist() == [39, 79]


def test_du_counts_blocks_and_a_hard_link_once(tmp_path):
    empty = machine.du(tmp_path)
    with (tmp_path / "sparse").open("wb") as file:
        file.write(np.random.default_rng(0).bytes(2**20))
        file.truncate(2**24)
    (tmp_path / "link").hardlink_to(tmp_path / "sparse")
    assert machine.du(tmp_path) - empty == pytest.approx(2**20, rel=0.1)


def test_a_target_is_printed_as_met_or_missed():
    floor = Target("speed", 2.5, "at least", 3, "pong")
    ceiling = dataclasses.replace(floor, name="size", relation="at most")
    *_, missed, met = Report(targets=[floor, ceiling]).markdown().splitlines()
    assert "at least 3" in missed and "2.50 missed" in missed
    assert "at most 3" in met and "2.50 met" in met
