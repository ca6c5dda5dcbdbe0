"""With no option, no sample of several steps holds both sides of a restart or of lost rows."""

import shutil

import pytest
import torch
from tensordict import TensorDict
from torchrl import data

import rbstorage
from rbstorage import SafeMemmapStorage, SchemaError
from rbstorage.store import Store
from tests.buffers import die, exit_code, fork, killed_after, rows_of
from tests.oracle import assert_same, skip_on_torchrl_0_13
from tests.store.lifecycle.test_resume import spoil_steps

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore:.*are (dropped|left out)"),
]
LENGTH = 4


def rows(first, count, dtype=torch.int64, first_id=0):
    """Episodes of 20 steps, with every kind of key that could say where they end."""
    count_up = torch.arange(count)
    done, ids = count_up[:, None] % 20 == 19, (count_up // 20 + first_id).to(dtype)
    after = {"done": done, "terminated": done, "truncated": torch.zeros_like(done)}
    return TensorDict(
        {
            "step": first + count_up,
            "step_count": count_up % 20,
            "collector": {"traj_ids": ids},
            "my_id": ids,
            "my_end": done,
            "done": done,
            "next": after,
        },
        [count],
    ).clone()


def slices(kind="SliceSampler", **options):
    return lambda: {"sampler": getattr(data, kind)(slice_len=LENGTH, **options)}


def sequences(**options):
    return lambda: {"sample_unit": data.Sequence(LENGTH, **options)}


NEW = skip_on_torchrl_0_13("lacks it")
READERS = [
    pytest.param(slices(), id="default"),
    pytest.param(slices(traj_key="my_id"), id="own ids"),
    pytest.param(slices(end_key=("next", "done")), id="done"),
    pytest.param(slices(end_key="my_end"), id="own flag"),
    pytest.param(slices(end_key="done"), id="top-level done"),
    pytest.param(slices(end_key=("next", "terminated")), id="terminated"),
    pytest.param(slices(fragmented=True), id="fragmented", marks=NEW),
    pytest.param(slices("StreamingSliceSampler", traj_key="my_id"), id="streaming", marks=NEW),
    pytest.param(sequences(), id="Sequence", marks=NEW),
    pytest.param(sequences(done_key="my_end"), id="Sequence, own flag", marks=NEW),
    pytest.param(sequences(done_key=("next", "terminated")), id="Sequence, terminated", marks=NEW),
]


def buffer(path, parts=dict, size=64):
    return data.TensorDictReplayBuffer(storage=SafeMemmapStorage(size, scratch_dir=path), **parts())


def assert_no_sample_jumps(rb):
    """A sequence is padded by repeating a step."""
    for _ in range(3):
        steps = rb.sample(100 * LENGTH)["step"].view(-1, LENGTH)
        assert set(steps.diff().unique().tolist()) <= {0, 1}
        assert steps.diff().any()


@pytest.mark.parametrize("parts", READERS)
@pytest.mark.parametrize("source", ["store", "checkpoint"])
def test_no_sample_joins_two_runs(parts, source, tmp_path):
    for run in range(4):
        rb = buffer(tmp_path / ("run" if source == "store" else str(run)), parts)
        rbstorage.resume(rb, tmp_path / "saved")
        rb.extend(rows(1000 * run, 30 if run % 2 else 10))
        if run in (0, 2) or source == "checkpoint":
            rbstorage.save(rb, tmp_path / "saved")
        assert_no_sample_jumps(rb)
        stored = rows_of(rb)
        assert torch.equal(stored["next", "terminated"][:, 0], stored["step_count"] == 19)
        if getattr(rb.sampler, "end_key", None) != "done":
            assert torch.equal(stored["done"], stored["next", "terminated"])
        rb.storage.close()


@pytest.mark.parametrize("parts", READERS)
@pytest.mark.parametrize("way", ["resume", "open", "resume later", "open later"])
def test_no_sample_holds_both_sides_of_a_gap(parts, way, tmp_path):
    killed_after(lambda: [rb := buffer(tmp_path / "left"), rb.extend(rows(0, 80))])
    spoil_steps(shutil.copytree(tmp_path / "left", tmp_path / "run"), [5, 30, 31, 50])
    if way.endswith("later"):
        rbstorage.resume(rb := buffer(tmp_path / "run"))
        assert_same(rows_of(rb).exclude("index"), rows(0, 80)[rows_of(rb)["step"]])
        rb.storage.close()
    if way.startswith("open"):
        rb = rbstorage.open(tmp_path / "run", **parts())
    else:
        rbstorage.resume(rb := buffer(tmp_path / "run", parts))
    assert len(rb) == 60
    assert_no_sample_jumps(rb)


@pytest.mark.parametrize("fragmented", [False, pytest.param(True, marks=NEW)])
@pytest.mark.parametrize(
    ("dtype", "first_id"),
    [(torch.uint8, 0), (torch.int8, 0), (torch.int16, 0), (torch.int32, 0), (torch.int64, 2**40)],
)
def test_ids_of_any_integer_type_keep_runs_apart(dtype, first_id, fragmented, tmp_path):
    parts = slices(traj_key="my_id", **({"fragmented": True} if fragmented else {}))
    for run in range(3):
        rbstorage.resume(rb := buffer(tmp_path, parts))
        rb.extend(rows(1000 * run, 10, dtype, first_id))
        assert_no_sample_jumps(rb)
        rb.storage.close()


def test_a_narrow_type_whose_ids_are_all_in_use_still_keeps_runs_apart(tmp_path):
    earlier = TensorDict(step=torch.arange(1285), my_id=(torch.arange(1285) // 5).to(torch.uint8))
    for run, written in enumerate([earlier.auto_batch_size_(), earlier[:5]]):
        rbstorage.resume(rb := buffer(tmp_path, slices(traj_key="my_id"), 2000))
        rb.extend(written.clone().set("step", written["step"] + 5000 * run))
        ids = rows_of(rb)["my_id"]
        rb.storage.close()
    assert ids.unique_consecutive(return_counts=True)[1].tolist() == [5] * 258


def test_a_second_buffer_that_reads_episodes_has_them_ended(tmp_path):
    (rb := buffer(tmp_path)).extend(rows(0, 10))
    rb.storage.close()
    rb = buffer(tmp_path)
    second = data.TensorDictReplayBuffer(storage=rb.storage, **slices()())
    rbstorage.resume(rb)
    rb.extend(rows(1000, 10))
    assert_no_sample_jumps(second)


def test_a_cut_that_only_terminated_could_mark_is_refused(tmp_path):
    written, parts = (
        rows(0, 10).select("step", ("next", "terminated")),
        slices(end_key=("next", "terminated")),
    )
    (rb := buffer(tmp_path)).extend(written.clone())
    rb.storage.close()
    with pytest.raises(SchemaError, match=r"terminated.*truncate=False"):
        rbstorage.resume(buffer(tmp_path, parts))
    rbstorage.resume(rb := buffer(tmp_path, parts), truncate=False)
    assert_same(rows_of(rb).exclude("index"), written)


@pytest.mark.parametrize("way", ["open", "loads"])
def test_a_later_sampler_that_reads_only_terminated_sees_the_cut(way, tmp_path):
    parts = slices(end_key=("next", "terminated"))
    for run in range(2):
        rbstorage.resume(rb := buffer(tmp_path / "run", parts))
        rb.extend(rows(1000 * run, 10))
        rbstorage.save(rb, tmp_path / "saved")
        rb.storage.close()
    if way == "open":
        rb = rbstorage.open(tmp_path / "saved", **parts())
    else:
        (rb := buffer(None, parts)).loads(tmp_path / "saved")
    assert_no_sample_jumps(rb)


@NEW
@pytest.mark.parametrize("source", ["store", "checkpoint"])
def test_a_cut_that_no_key_could_mark_is_refused_and_changes_nothing(source, tmp_path):
    with (rb := buffer(tmp_path / "run")).storage:
        rb.extend(rows(0, 10))
    if source == "checkpoint":
        (rb := buffer(None)).extend(rows(0, 15))
        rbstorage.save(rb, tmp_path / "saved")
    with pytest.raises(SchemaError, match="Sequence reads no end flag"):
        rbstorage.resume(
            rb := buffer(tmp_path / "run", sequences(done_key=None)), tmp_path / "saved"
        )
    rb.storage.close()
    assert_same(rows_of(rbstorage.open(tmp_path / "run")).exclude("index"), rows(0, 10))


def test_a_resume_that_is_cut_off_between_two_marks_is_finished_by_the_next(tmp_path):
    def resume_until_the_second_mark():
        patch = Store.patch_durably
        Store.patch_durably = lambda *arguments: [patch(*arguments), die()]
        rbstorage.resume(buffer(tmp_path, parts))

    parts = slices(end_key=("next", "truncated"))
    with (rb := buffer(tmp_path)).storage:
        rb.extend(rows(0, 10))
    assert exit_code(fork(resume_until_the_second_mark)) < 0
    rbstorage.resume(rb := buffer(tmp_path, parts))
    rb.extend(rows(1000, 10))
    assert_no_sample_jumps(rb)


@pytest.mark.parametrize("parts", READERS[:3] + READERS[6:7])
@pytest.mark.parametrize("way", ["resume", "open", "loads", "set_sampler", "second buffer"])
def test_a_reader_that_comes_later_sees_the_restarts(parts, way, tmp_path):
    for run in range(3):
        rbstorage.resume(rb := buffer(tmp_path / "run"))
        rb.extend(rows(1000 * run, 10))
        if run < 2:
            rb.storage.close()
    assert not rows_of(rb)["next", "done"].any()
    rbstorage.save(rb, tmp_path / "saved")
    if way == "set_sampler":
        rb.set_sampler(parts()["sampler"])
    elif way == "second buffer":
        rb = data.TensorDictReplayBuffer(storage=rb.storage, **parts())
    elif way == "open":
        rb = rbstorage.open(tmp_path / "saved", **parts())
    elif way == "loads":
        (rb := buffer(None, parts)).loads(tmp_path / "saved")
    else:
        rb.storage.close()
        rbstorage.resume(rb := buffer(tmp_path / "run", parts), truncate=False)
    assert_no_sample_jumps(rb)


@NEW
def test_a_next_state_is_not_rebuilt_from_another_run(tmp_path):
    from torchrl.envs.transforms import NextStateReconstructor

    for run in range(2):
        rbstorage.resume(
            rb := buffer(tmp_path, lambda: {"transform": NextStateReconstructor(["x"])})
        )
        rb.extend(rows(0, 4).exclude("step_count").set("x", 1000.0 * run + torch.arange(4)))
        following = rb[torch.arange(len(rb))]["next", "x"]
        rb.storage.close()
    assert following.isnan().nonzero().flatten().tolist() == [3, 7]
