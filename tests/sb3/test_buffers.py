import copy
import pickle
import pickletools

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

import rbstorage
from rbstorage import SchemaError, StorageFullError, StorageWarning, sb3
from rbstorage.cli.main import main
from tests.arrays.steps import assert_same, step
from tests.buffers import contents, killed_after
from tests.sb3.envs import Walk
from tests.sb3.test_same_weights import make_env

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("error::rbstorage.StorageWarning"),
]

SPACES = spaces.Box(0, 255, (4, 32, 32), np.uint8), spaces.Discrete(10**6)
OPTIMIZED = {"optimize_memory_usage": True, "handle_timeout_termination": False}
NAMES = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def arguments(number):
    """Of `add`, for two environments."""
    data = step(number, 2)
    frames = (data[name]["pixels"] for name in ("obs", "next_obs"))
    return *frames, data["number"], data["reward"], data["done"], [{}, {}]


def filled(kind=sb3.ReplayBuffer, count=5, size=16, **options):
    buffer = kind(size, *SPACES, device="cpu", n_envs=2, **options)
    for number in range(count):
        buffer.add(*arguments(number))
    return buffer


def assert_same_buffers(ours, theirs):
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    for name in NAMES:
        assert_same(np.asarray(getattr(ours, name)), np.asarray(getattr(theirs, name)))


INDICES = [
    *(3, -1, np.int64(2), (3, 1), slice(2, None, 2), (slice(None), 0), ..., (..., 0), [4, 4, -2]),
    *((np.array([1, 7]), np.array([1, 0])), (np.array([-1]), np.array([0])), (None, 2), ()),
    *((np.array([[1], [2]]), np.array([0, 1])), np.arange(8) > 2, np.arange(16).reshape(8, 2) > 6),
]


@pytest.mark.parametrize("index", INDICES, ids=str)
@pytest.mark.parametrize("name", ["observations", "rewards"])
def test_the_arrays_are_read_and_edited_as_numpys_are(name, index):
    ours, theirs = filled(), filled(buffers.ReplayBuffer)
    assert_same(getattr(ours, name)[index], getattr(theirs, name)[index])
    for buffer in (ours, theirs):
        getattr(buffer, name)[index] = 7
        buffer.add(*arguments(5))
    assert_same_buffers(ours, theirs)


def test_arithmetic_and_assignment_reach_the_store():
    ours, theirs = filled(), filled(buffers.ReplayBuffer)
    for buffer in (ours, theirs):
        buffer.rewards *= 2
        buffer.rewards[[0, 2]] += buffer.rewards.mean()
        np.add.at(buffer.rewards, (1, 1), 3)
        np.clip(buffer.rewards, 0, 400, out=buffer.rewards)
        buffer.timeouts = 1 - buffer.dones
        buffer.dones.fill(1)
    assert_same_buffers(ours, theirs)
    for edit in (lambda: ours.rewards[0].fill(1), ours.rewards.sort):
        with pytest.raises(ValueError, match="read-only"):
            edit()
    with pytest.raises(SchemaError, match=r"0\.5 would become 0"):
        ours.actions[0] = 0.5
    with pytest.raises(IndexError):
        ours.actions[np.array([8]), np.array([0])]


@pytest.mark.parametrize("steps", [5, 8])
@pytest.mark.parametrize("is_size_first", [False, True])
def test_a_data_set_can_be_assigned_to_the_arrays(steps, is_size_first):
    ours, theirs = filled(count=0), filled(buffers.ReplayBuffer, steps)
    if is_size_first:
        ours.full, ours.pos = theirs.full, theirs.pos
    for name in NAMES[:-1]:
        getattr(ours, name)[:steps] = getattr(theirs, name)[:steps]
    ours.pos, ours.full = theirs.pos, theirs.full
    for buffer in (ours, theirs):
        buffer.add(*arguments(9))
    assert_same_buffers(ours, theirs)


def test_a_buffer_that_is_only_said_to_be_full_samples_zeros():
    ours, theirs = filled(count=0), filled(buffers.ReplayBuffer, 0)
    ours.full = theirs.full = True
    assert_same_buffers(ours, theirs)
    assert not ours.sample(3).observations.any()


def test_a_wrong_step_changes_nothing():
    ours, (obs, *others) = filled(), arguments(5)
    with pytest.raises(SchemaError, match=r'"observations".*\(4, 32, 32\).*\(3, 32, 32\)'):
        ours.add(obs[:, :3], *others)
    with pytest.raises(SchemaError, match=r'"rewards" has shape \(3,\)'):
        ours.add(obs, *others[:2], np.ones(3), *others[3:])
    assert_same_buffers(ours, filled(buffers.ReplayBuffer))
    ours.reset()
    assert (ours.pos, ours.full, ours.stats().planes) == (0, False, 0)


def test_wrong_options_are_refused_when_the_model_is_made():
    with pytest.raises(TypeError, match="'scratchdir' is no option"):
        filled(count=0, scratchdir="run")
    with pytest.raises(TypeError, match="DictReplayBuffer"):
        DQN(
            "MultiInputPolicy", Walk("dict", is_discrete=True), replay_buffer_class=sb3.ReplayBuffer
        )


def test_a_buffer_that_cannot_fit_says_so_early():
    ours, rng = (
        filled(count=0, size=10**6, disk_budget="200MB", ram_budget=0),
        np.random.default_rng(0),
    )
    with pytest.raises(StorageFullError, match="1,000,000 steps need about"):
        for number in range(600):
            frames = rng.integers(0, 256, (2, 2, 4, 32, 32), np.uint8)
            ours.add(*frames, *arguments(number % 9)[2:])
    assert ours.sample(3).observations.shape == (3, 4, 32, 32)


def test_a_pickle_has_compressed_frames_and_names_only_the_two_buffers():
    ours = filled(count=300, size=600)
    pickled = pickle.dumps(ours)
    assert len(pickled) < len(pickle.dumps(filled(buffers.ReplayBuffer, 300, 600))) / 15
    assert_same_buffers(pickle.loads(pickled), ours)
    texts = {each for _, each, _ in pickletools.genops(pickled) if isinstance(each, str)}
    modules = {each for each in texts if each.startswith("rbstorage.")}
    assert modules == {"rbstorage.sb3.buffers", "rbstorage.arrays.buffer"}


def test_a_loaded_buffer_goes_on_in_its_scratch_dir_unless_that_is_taken(tmp_path):
    ours = filled(scratch_dir=tmp_path / "run")
    first, second = copy.deepcopy(ours), copy.deepcopy(ours)
    with pytest.warns(StorageWarning, match="stays in a temporary directory"):
        first.add(*arguments(5))
    assert ours.pos == 5
    ours.close()
    (tmp_path / "run").rename(tmp_path / "earlier")
    second.add(*arguments(5))
    second.close()
    resumed = filled(count=0, scratch_dir=tmp_path / "run")
    assert rbstorage.resume(resumed, truncate=False) == 12
    assert_same_buffers(resumed, first)


@pytest.mark.parametrize("options", [{}, OPTIMIZED])
@pytest.mark.parametrize("by_way_of", ["rbstorage", "memmap"])
def test_a_merge_ends_each_source_as_a_restart_does(tmp_path, options, by_way_of):
    rbstorage.save(source := filled(count=3, **options), tmp_path / "a")
    assert not source.dones[2].any()
    assert main(["convert", *(str(tmp_path / name) for name in "aam"), "--to", by_way_of]) == 0
    assert main(["convert", str(tmp_path / "m"), str(tmp_path / "b")]) == 0
    rbstorage.resume(merged := filled(count=0, **options), tmp_path / "b")
    assert merged.dones[[2, 5]].all()
    assert (merged.timeouts[[2, 5]] == (not options)).all()


def test_a_buffer_shows_its_rows():
    assert "no rows" in repr(filled(count=0)) and "rows=10 of 16" in repr(filled())


def test_loading_a_model_leaves_its_run_alone(tmp_path):
    options = {"scratch_dir": tmp_path / "run", "existsok": True}
    model = DQN(
        "MlpPolicy",
        Walk("state", is_discrete=True),
        replay_buffer_class=sb3.ReplayBuffer,
        replay_buffer_kwargs=options,
    )
    model.learn(20).save(tmp_path / "model")
    before = contents(tmp_path / "run")
    loaded = DQN.load(tmp_path / "model")
    assert loaded.predict(np.zeros(2), deterministic=True) == model.predict(
        np.zeros(2), deterministic=True
    )
    assert loaded.replay_buffer.size() == 0
    del loaded
    assert contents(tmp_path / "run") == before
    assert model.learn(20, reset_num_timesteps=False).replay_buffer.size() == 40


@pytest.mark.parametrize("saves", [False, True])
def test_no_n_step_return_runs_on_across_a_kill(saves, tmp_path):
    def make(count, name="run"):
        return filled(sb3.NStepReplayBuffer, count, 64, gamma=1, scratch_dir=tmp_path / name)

    def run():
        buffer = make(3)
        rbstorage.save(buffer, tmp_path / "saved")
        return buffer, buffer.sample(4)

    killed_after(run)
    buffer = make(0, "elsewhere" if saves else "run")
    assert rbstorage.resume(buffer, tmp_path / "saved" if saves else None) == 6
    for number in range(7, 10):
        buffer.add(*arguments(number))
    batch = buffer.sample(300)
    is_second = batch.actions[:, 0] == 1
    assert {*batch.rewards[is_second, 0].tolist()} == {(1 + 2) / 4}
    assert not batch.dones[is_second].any()


def test_resume_with_other_spaces_is_refused(tmp_path):
    filled(scratch_dir=tmp_path).close()
    other = sb3.ReplayBuffer(16, spaces.Box(0, 1, (3,)), SPACES[1], n_envs=2, scratch_dir=tmp_path)
    with pytest.raises(ValueError, match=r'"observations" is uint8.*float32 of shape \(3,\)'):
        rbstorage.resume(other)
    with pytest.raises(ValueError, match=r"\(4, 32, 32\).*\(3,\)"):
        other.load(filled(buffers.ReplayBuffer))


def test_a_turned_ring_is_imported_into_a_larger_one_oldest_first():
    ours = filled(count=0, size=40)
    ours.load(filled(buffers.ReplayBuffer, 11))
    assert ours.actions[: ours.pos, 0, 0].tolist() == list(range(3, 11))


def her_model(path, **options):
    options["scratch_dir"] = path
    return DQN(
        "MultiInputPolicy",
        make_env("DQN", "her", 2),
        buffer_size=40,
        learning_starts=10**6,
        replay_buffer_class=sb3.HerReplayBuffer,
        replay_buffer_kwargs=options,
        seed=0,
    )


def test_her_finds_its_episodes_again_after_a_restart(tmp_path):
    first = her_model(tmp_path).learn(56).replay_buffer
    first.close()
    resumed = her_model(tmp_path).replay_buffer
    assert rbstorage.resume(resumed, truncate=False) == 40
    is_valid = first.ep_length > 0
    assert np.array_equal(resumed._current_ep_start, first._current_ep_start)
    for name in ("ep_start", "ep_length"):
        assert np.array_equal(getattr(resumed, name)[is_valid], getattr(first, name)[is_valid])
    resumed.close()
    model = her_model(tmp_path)
    rbstorage.resume(buffer := model.replay_buffer)
    assert buffer.ep_length.all()
    model.learn(16)
    times = buffer.observations["observation"][:, :, 1]
    for row, env in zip(*buffer.ep_length.nonzero(), strict=True):
        rows = (buffer.ep_start[row, env] + np.arange(buffer.ep_length[row, env])) % 20
        assert np.allclose(np.diff(times[rows, env]), 1 / 9)
    with pytest.raises(TypeError, match="copy_info_dict"):
        rbstorage.resume(her_model(tmp_path / "other", copy_info_dict=True).replay_buffer)


def test_a_refused_step_costs_her_no_episode(tmp_path):
    model = her_model(tmp_path).learn(40)
    buffer, obs = model.replay_buffer, model._last_obs
    before = buffer.ep_start.copy(), buffer.ep_length.copy()
    assert buffer.ep_length[buffer.pos].all()
    with pytest.raises(SchemaError):
        buffer.add(obs, obs, np.zeros(2), np.zeros(3), np.zeros(2), [{}, {}])
    assert np.array_equal((buffer.ep_start, buffer.ep_length), before)


def test_a_subclass_may_sample_with_indices_of_its_own():
    def sampled(base):
        class Own(base):
            def _get_samples(self, steps, env=None):
                steps, envs = np.array([1, 2]), np.array([0, 1])
                found = [self.actions[steps, envs], self.actions[steps, envs]]
                steps += 1
                return [
                    *found,
                    self.rewards[steps, envs],
                    self.dones[steps[:, None] + [0, 1], envs],
                ]

        return dict(enumerate(filled(Own).sample(2)))

    assert_same(sampled(sb3.ReplayBuffer), sampled(buffers.ReplayBuffer))


def test_an_edit_of_the_coming_observation_is_one_of_the_newest_next_observation():
    ours, theirs = (filled(kind, **OPTIMIZED) for kind in (sb3.ReplayBuffer, buffers.ReplayBuffer))
    for buffer in (ours, theirs):
        buffer.observations[5] = 9
    assert_same(ours.observations[:], theirs.observations[:])


@pytest.mark.parametrize(
    ("count", "options", "flags"), [(6, {}, (1, 1)), (7, {}, (1, 0)), (6, OPTIMIZED, (1, 0))]
)
def test_resume_ends_only_an_episode_that_was_cut_off(count, options, flags, tmp_path):
    filled(count=count, scratch_dir=tmp_path, **options).close()
    rbstorage.resume(buffer := filled(count=0, scratch_dir=tmp_path, **options))
    assert (buffer.dones[count - 1, 0], buffer.timeouts[count - 1, 0]) == flags
    with pytest.raises(RuntimeError, match="has rows already"):
        rbstorage.resume(buffer)


def test_a_loaded_buffer_whose_scratch_dir_cannot_be_made_goes_on_without(tmp_path):
    pickled = pickle.dumps(filled(scratch_dir=tmp_path / "place" / "run"))
    (tmp_path / "place").rename(tmp_path / "other")
    (tmp_path / "place").touch()
    buffer = pickle.loads(pickled)
    with pytest.warns(StorageWarning, match="stays in a temporary directory"):
        buffer.add(*arguments(5))
    assert_same_buffers(buffer, filled(buffers.ReplayBuffer, 6))


def test_her_has_the_episodes_of_its_present_rows(tmp_path):
    model = her_model(tmp_path).learn(30)
    first = model.replay_buffer
    first.observations["desired_goal"] = 5
    larger = sb3.HerReplayBuffer(80, first.observation_space, first.action_space, None, n_envs=2)
    larger.load(first, truncate_last_traj=False)
    assert first.ep_length.any() and np.array_equal(larger.ep_length[:20], first.ep_length)
    assert (larger.observations["desired_goal"][:15] == 5).all()
    first.reset()
    assert not first.ep_length.any()


def test_an_array_that_is_replaced_keeps_its_values():
    ours, theirs = filled(), filled(buffers.ReplayBuffer)
    for buffer in (ours, theirs):
        old = buffer.rewards
        buffer.rewards = buffer.rewards * 100
        old[0] = 3
        buffer.timeouts, buffer.rewards = buffer.rewards, old
        buffer.observations, buffer.next_observations = (
            buffer.next_observations,
            buffer.observations,
        )
    assert_same_buffers(ours, theirs)


def test_rows_that_were_assigned_outlast_a_kill(tmp_path):
    theirs = filled(buffers.ReplayBuffer)

    def run():
        ours = filled(count=0, scratch_dir=tmp_path)
        ours.pos = 5
        for name in NAMES:
            getattr(ours, name)[:5] = getattr(theirs, name)[:5]
        return ours

    killed_after(run)
    rbstorage.resume(ours := filled(count=0, scratch_dir=tmp_path), truncate=False)
    assert_same_buffers(ours, theirs)
