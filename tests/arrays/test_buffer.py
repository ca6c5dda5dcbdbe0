import copy
import multiprocessing
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torchrl.data import SliceSampler

import rbstorage
from rbstorage import ArrayBuffer, SchemaError, StorageFullError, StorageWarning
from rbstorage.cli.main import main
from tests import buffers, oracle
from tests.arrays.steps import assert_same, at, mapped, step, steps
from tests.buffers import contents, exit_code, fork, killed_after

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("error::rbstorage.StorageWarning"),
]


def filled(count=20, max_size=64, n_envs=None, **options):
    buffer = ArrayBuffer(max_size, n_envs, **options)
    buffer.extend(steps(0, count, n_envs))
    return buffer


def test_it_adds_samples_saves_and_resumes_without_torch(tmp_path):
    program = """if True:
        import pickle, sys, numpy as np, rbstorage
        with rbstorage.ArrayBuffer(100, scratch_dir="run") as buffer:
            rbstorage.resume(buffer, "saved")
            buffer.add({"obs": np.ones((4, 84, 84), np.uint8), "done": False})
            rbstorage.save(buffer, "saved")
            print(len(pickle.loads(pickle.dumps(buffer))), buffer.sample(3, length=1)["obs"].sum())
        print("torch" in sys.modules)
    """
    for rows in (1, 2):
        printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
        assert printed.split() == [str(rows), str(3 * 4 * 84 * 84), "False"]


@pytest.mark.parametrize("n_envs", [None, 3])
def test_each_frame_is_stored_once_and_a_step_at_a_time_takes_no_more(n_envs):
    whole, single = filled(200, 600, n_envs), ArrayBuffer(600, n_envs)
    for number in range(200):
        single.add(step(number, n_envs))
    assert single.stats().planes == whole.stats().planes == 204 * (n_envs or 1)
    assert single.stats().frame_bytes <= 1.05 * whole.stats().frame_bytes


def test_numbers_lists_and_other_libraries_arrays_are_taken():
    buffer = ArrayBuffer(9)
    buffer.add({"a": 1.5, "b": True, "c": [1, 2], "d": torch.ones(2), "e": np.float32(2), "f": {}})
    buffer.add(
        {"e": 0.1, "d": np.array([3, 4], ">f8"), "c": (5.0, 6.0), "b": 0, "a": np.array([2])}
    )
    expected = {
        "a": np.array([1.5, 2]),
        "b": np.array([True, False]),
        "c": np.array([[1, 2], [5, 6]]),
    }
    expected |= {"d": np.float32([[1, 1], [3, 4]]), "e": np.float32([2, 0.1])}
    assert_same(buffer[:], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": {"pixels": np.zeros((3, 32, 32), np.uint8)}}, r"\(4, 32, 32\).*\(3, 32, 32\)"),
        ({"obs": {"pixels": np.zeros((32, 32, 4), np.uint8)}}, r"\(4, 32, 32\).*\(32, 32, 4\)"),
        ({"obs": {"pixels": np.full((4, 32, 32), 0.5)}}, "0.5 would become 0"),
        ({"number": 1.5}, '"number" holds int64.*1.5 would become 1'),
        ({"reward": 1e300}, "would become inf"),
        ({"reward": [1.0, 2.0]}, r'"reward".*\(\).*\(2,\)'),
        ({"reward": None}, '"reward" is a NoneType'),
        ({"task": "push"}, '"task" is a str'),
        ({"pair": (np.ones(2), np.ones(3))}, '"pair" is a tuple'),
        ({"index": 3}, '"index" is the buffer\'s own'),
        ({3: 3}, "keys must be str"),
        ({"reward": {"own": 1.0}}, r'\("reward", "own"\) is new and "reward" is missing'),
        ({"dnoe": True}, '"dnoe" is new'),
        ({"next_obs": {}}, r'\("next_obs", "pixels"\) is missing'),
    ],
)
def test_a_bad_step_is_refused_whole(change, message):
    buffer = filled(3)
    with pytest.raises(SchemaError, match=message):
        buffer.add(step(3) | change)
    assert buffer.add(step(3)) == 3
    assert_same(buffer[:], steps(0, 4))


def test_a_missing_axis_is_named():
    with pytest.raises(SchemaError, match=r"has shape \(4, 32, 32\).*\(3,\) rows"):
        ArrayBuffer(9, n_envs=3).add(step(0))
    with pytest.raises(SchemaError, match="use add"):
        ArrayBuffer(9).extend({"reward": 1.0})
    with pytest.raises(SchemaError, match=r'"b" has shape \(3,\).*\(2,\) rows'):
        ArrayBuffer(9).extend({"a": np.ones(2), "b": np.ones(3)})
    with pytest.raises(SchemaError, match="must be a dict"):
        ArrayBuffer(9).add((1, 2))


def test_integer_images_do_not_go_into_a_float_key():
    buffer = ArrayBuffer(9)
    buffer.add({"obs": np.ones((32, 32), np.float32)})
    with pytest.raises(SchemaError, match="255"):
        buffer.add({"obs": np.ones((32, 32), np.uint8)})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ArrayBuffer(9, ndim=2), TypeError, "'ndim' is no option"),
        (lambda: ArrayBuffer(9, n_envs=0), ValueError, "n_envs must be from 1"),
        (lambda: ArrayBuffer(9).sample(1), ValueError, "empty"),
        (lambda: filled().sample(0), ValueError, "batch_size"),
        (lambda: filled().sample(1, end_key="done"), ValueError, "length"),
        (lambda: filled().sample(1, length=8), ValueError, "8 consecutive.*is 7"),
        (lambda: filled().sample(1, length=2, end_key="over"), ValueError, "'over'.*done"),
        (lambda: filled().__setitem__(0, {"rewrad": 1}), SchemaError, '"rewrad" is new'),
        (lambda: filled()[20], IndexError, "20.*20"),
        (lambda: filled()[[1.0]], IndexError, "integer"),
        (lambda: filled()[1, 0], IndexError, "integer"),
        (lambda: filled()["rewards"], KeyError, "rewards.*reward"),
        (lambda: filled().__setitem__(20, {"reward": 1}), IndexError, "20"),
        (
            lambda: filled().__setitem__([0, 1, 2], {"reward": [1, 2]}),
            SchemaError,
            r"\(2,\).*\(3,\)",
        ),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "index",
    [3, -1, np.int32(2), [5, 1], [[0, 1], [2, -2]], slice(2, None, 3), np.arange(20) > 15, []],
)
def test_rows_are_indexed_as_in_numpy(index):
    assert_same(filled()[index], at(steps(0, 20), index))


@pytest.mark.parametrize(
    "index", [(2, 1), ([0, -1], [2, 0]), (slice(None), 1), (3, slice(None)), (slice(1, 3), [0, 2])]
)
def test_a_step_and_an_environment_name_a_row(index):
    assert_same(filled(n_envs=3)[index], at(steps(0, 20, 3), index))


def test_an_edit_of_a_copy_raises_where_numpy_would_have_kept_it():
    buffer = filled()
    for values in (buffer["reward"], buffer[:]["reward"], buffer[3]["obs"]["pixels"]):
        with pytest.raises(ValueError, match="read-only"):
            values *= 2
    assert_same(buffer["obs", "state"], steps(0, 20)["obs"]["state"])
    assert buffer.sample(2)["obs"]["pixels"].flags.writeable


def test_users_can_keep_priorities_in_the_rows():
    buffer = ArrayBuffer(12, n_envs=2)
    index = buffer.extend(steps(0, 4, 2) | {"priority": np.ones((4, 2))})
    buffer[index[1]] = {"priority": [5, 6]}
    buffer[-2:] = {"priority": 9}
    assert buffer["priority"].tolist() == [1, 1, 5, 6, 1, 1, 9, 9]
    buffer["priority"] = buffer["priority"] * 2
    assert buffer[2]["priority"] == 10 and "priority" in buffer and "weight" not in buffer


def test_a_seed_gives_the_same_batches_across_a_pickle_and_a_checkpoint(tmp_path):
    first, same, other = filled(seed=1), filled(seed=1), filled(seed=2)
    assert_same(batch := first.sample(9), same.sample(9))
    assert not np.array_equal(batch["index"], other.sample(9)["index"])
    rbstorage.save(first, tmp_path / "saved")
    rbstorage.resume(resumed := ArrayBuffer(64), tmp_path / "saved")
    for each in (copy.deepcopy(first), resumed, first):
        assert_same(each.sample(9), copy.deepcopy(same).sample(9))


def test_windows_are_uniform_where_starts_are_tried_at_random():
    buffer = ArrayBuffer(3000, seed=0)
    numbers = np.arange(3500)
    buffer.extend({"number": numbers, "over": numbers % 10 == 9, "truncated": numbers % 10 == 2})
    drawn = [buffer.sample(10, length=4, end_key="over")["number"] for _ in range(200)]
    windows = np.concatenate(drawn)
    assert (np.diff(windows) == 1).all()
    counts = np.bincount(windows[:, 0] % 10, minlength=10)
    assert counts.nonzero()[0].tolist() == [3, 4, 5, 6] and counts[3:7].min() > 430


def test_windows_need_an_end_flag_or_to_be_told_that_there_is_none():
    buffer = ArrayBuffer(9)
    buffer.extend({"number": np.arange(5)})
    with pytest.raises(ValueError, match=r"end_key=\[\]"):
        buffer.sample(1, length=2)
    assert buffer.sample(1, length=5, end_key=[])["number"].tolist() == [[0, 1, 2, 3, 4]]


def test_no_window_reaches_across_the_first_step_of_an_episode():
    buffer, numbers = ArrayBuffer(9), np.arange(6)
    buffer.extend({"number": numbers, "is_first": numbers % 3 == 0, "is_terminal": numbers < 0})
    assert {*buffer.sample(50, length=3)["number"][:, 0].tolist()} == {0, 3}


@pytest.mark.parametrize("name", ["trunc", "is_truncated", "TimeLimit.truncated", "episode_done"])
def test_a_flag_of_the_whole_episode_may_be_nested(name):
    buffer, numbers = ArrayBuffer(9), np.arange(6)
    others = {"done": numbers < 0, "terminal_reward": numbers, "abandoned": numbers >= 0}
    buffer.extend({"number": numbers, "info": {name: numbers % 3 == 2}, **others})
    assert {*buffer.sample(50, length=3)["number"][:, 0].tolist()} == {0, 3}


def test_windows_go_by_the_ids_that_are_named():
    buffer, numbers = ArrayBuffer(9), np.arange(6)
    buffer.extend({"number": numbers, "demo": numbers // 3, "actor": numbers % 2})
    with pytest.raises(ValueError, match=r'told apart by "actor", "demo"'):
        buffer.sample(1, length=3, id_key="demo")
    assert buffer.sample(1, length=6, id_key=[], end_key=[])["number"].tolist() == [[*range(6)]]
    buffer["actor"] = 0
    assert {*buffer.sample(50, length=3, id_key="demo")["number"][:, 0].tolist()} == {0, 3}


def resumed_with_truncate(path, rows):
    with ArrayBuffer(9, scratch_dir=path) as buffer:
        buffer.extend(rows)
    rbstorage.resume(buffer := ArrayBuffer(9, scratch_dir=path), truncate=True)
    return buffer


@pytest.mark.parametrize("name", ["truncated", "truncations", "timeout", "is_truncated"])
@pytest.mark.parametrize("has_ended", [False, True])
def test_truncate_sets_the_flag_of_a_time_limit_by_any_usual_name(tmp_path, name, has_ended):
    rows = {"terminal": [False, has_ended], name: [False, False]}
    buffer = resumed_with_truncate(tmp_path, rows)
    assert buffer[name].tolist() == [False, not has_ended]
    assert buffer["terminal"].tolist() == rows["terminal"]


def test_truncate_says_when_it_has_no_flag_to_set(tmp_path):
    with pytest.warns(StorageWarning, match="nothing to mark"):
        assert not resumed_with_truncate(tmp_path, {"done": [False]})["done"].any()


def test_a_running_process_is_not_sent_a_copy_by_mistake():
    with pytest.raises(TypeError, match="initargs"):
        multiprocessing.SimpleQueue().put(filled())


def write_and_draw(buffer, start, results):
    for first in range(start, start + 12, 3):
        buffer.extend(steps(first, first + 3, episode=10**6))
    results.put(buffer._generator.random())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("way", ["fork", pytest.param("spawn", marks=pytest.mark.slow), "thread"])
def test_workers_share_the_rows_and_no_window_joins_two(way):
    buffer, context = (
        ArrayBuffer(100, seed=0),
        multiprocessing.get_context(way.replace("thread", "fork")),
    )
    kind, results = threading.Thread if way == "thread" else context.Process, context.SimpleQueue()
    buffer.extend(steps(0, 3, episode=10**6))
    workers = [kind(target=write_and_draw, args=(buffer, n, results)) for n in (100, 200)]
    for call in ("start", "join"):
        for worker in workers:
            getattr(worker, call)()
    buffer.extend(steps(3, 6, episode=10**6))
    assert len({results.get(), results.get(), buffer._generator.random()}) == 3
    assert sorted(buffer["number"]) == [*range(6), *range(100, 112), *range(200, 212)]
    batch = buffer.sample(300, length=3)
    assert (np.diff(batch["number"]) == 1).all()
    assert batch.keys() == {*step(0), "index"}


def test_forked_workers_draw_different_batches(tmp_path):
    buffer = filled(seed=0)
    for name in "ab":
        assert not exit_code(fork(lambda n=name: np.save(tmp_path / n, buffer.sample(30)["index"])))
    drawn = [np.load(tmp_path / f"{name}.npy") for name in "ab"] + [buffer.sample(30)["index"]]
    assert len({each.tobytes() for each in drawn}) == 3


def test_a_killed_run_goes_on_from_its_store_with_the_generator_of_its_checkpoint(tmp_path):
    def run():
        buffer = filled(10, scratch_dir=tmp_path / "run", seed=5)
        rbstorage.save(buffer, tmp_path / "saved")
        buffer.extend(steps(10, 12))
        return buffer

    killed_after(run)
    buffer = ArrayBuffer(64, scratch_dir=tmp_path / "run")
    with pytest.raises(RuntimeError, match="resume"):
        buffer.add(step(0))
    assert rbstorage.resume(buffer, tmp_path / "saved") == 12
    assert_same(buffer.sample(9), filled(12, seed=5).sample(9))
    buffer.extend(steps(12, 14))
    assert 11 not in buffer.sample(200, length=2)["number"][:, 0]


def test_resume_with_other_environments_changes_nothing(tmp_path):
    filled(n_envs=2, scratch_dir=tmp_path).close()
    before = {name: data for name, data in contents(tmp_path).items() if "lock" not in name}
    for n_envs in (None, 4):
        with pytest.raises(ValueError, match="n_envs=2"):
            rbstorage.resume(ArrayBuffer(64, n_envs, scratch_dir=tmp_path))
    assert before.items() <= contents(tmp_path).items()


def noise(count):
    return {"obs": np.random.default_rng(count).integers(0, 256, (count, 84, 84), np.uint8)}


def test_a_buffer_that_cannot_fit_says_so_early():
    buffer = ArrayBuffer(100_000, disk_budget="20MB", ram_budget=0)
    with pytest.raises(StorageFullError, match="100,000 steps need about"):
        for row in noise(1100)["obs"]:
            buffer.add({"obs": row})
    assert 0 < len(buffer) <= 1000


def test_frames_go_to_ram_when_the_disk_is_short():
    buffer, rows = ArrayBuffer(500, disk_budget="1MB"), noise(500)
    with pytest.warns(StorageWarning, match="RAM"):
        for row in rows["obs"]:
            buffer.add({"obs": row})
    assert buffer.stats().ram_bytes > 2_000_000
    assert_same(buffer[:], rows)


def test_open_inspect_and_convert_read_its_files(tmp_path, cli_json):
    with filled(10, n_envs=2, scratch_dir=tmp_path / "run") as buffer:
        rbstorage.save(buffer, tmp_path / "saved")
    assert main(["convert", str(tmp_path / "saved"), str(tmp_path / "converted")]) == 0
    assert main(["inspect", str(tmp_path / "run"), "--png", str(tmp_path / "rows.png")]) == 0
    for name in ("run", "saved", "converted"):
        rb = rbstorage.open(tmp_path / name)
        assert_same(rb.storage[torch.arange(10)].numpy(), steps(0, 10, 2))
        assert cli_json("verify", tmp_path / name)
    sampler = SliceSampler(slice_len=3, end_key="done", truncated_key=None)
    slices = rbstorage.open(tmp_path / "saved", sampler=sampler).sample(30)["number"].reshape(10, 3)
    assert (slices.diff() == 1).all()


def test_it_goes_on_from_the_checkpoint_of_a_torchrl_buffer(tmp_path):
    rbstorage.save(buffers.write(buffers.buffer(), 0, 5), tmp_path / "saved")
    buffer = ArrayBuffer(64)
    assert rbstorage.resume(buffer, tmp_path / "saved") == 5
    buffer.extend(oracle.steps(5, 8).numpy())
    assert_same(buffer[:], mapped(np.asarray, oracle.steps(0, 8).numpy()))
    rbstorage.save(buffers.write(buffers.buffer(), 0, 5, buffers.with_text), tmp_path / "text")
    with pytest.raises(SchemaError, match='"task" of json'):
        rbstorage.resume(ArrayBuffer(64), tmp_path / "text")
