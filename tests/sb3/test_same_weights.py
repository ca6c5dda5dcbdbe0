"""With one seed, a run learns the very same weights as on Stable-Baselines3's own buffers."""

import functools

import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import buffers, vec_env

import rbstorage.sb3
from tests.runs import THOROUGH
from tests.sb3.envs import Walk

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore:The last trajectory"),
    pytest.mark.filterwarnings("error::rbstorage.StorageWarning"),
]

LEAN = {"handle_timeout_termination": False}
# The observation, the class, its arguments, and a wrapper.
SETUPS = {
    "state": ("state", "ReplayBuffer", {}, None),
    "normalized": ("state", "ReplayBuffer", {}, vec_env.VecNormalize),
    "stacked": ("pixels", "ReplayBuffer", {}, functools.partial(vec_env.VecFrameStack, n_stack=4)),
    "optimized": ("pixels", "ReplayBuffer", LEAN, None),
    "n-step": ("pixels", "NStepReplayBuffer", {"n_steps": 3, "gamma": 0.99}, None),
    "dict": ("dict", "DictReplayBuffer", {}, None),
    "her": ("goal", "HerReplayBuffer", {}, vec_env.VecNormalize),
    "her with infos": ("goal", "HerReplayBuffer", {"copy_info_dict": True}, None),
}
ALGORITHMS = ("DQN", "SAC", "TD3")
# Without --thorough, the algorithms take turns.
CASES = [
    (algorithm, setup, n_envs)
    for place, setup in enumerate(SETUPS)
    for n_envs in (1, 3)
    for turn, algorithm in enumerate(ALGORITHMS)
    if THOROUGH or turn == (place + n_envs) % 3
]


def make_env(algorithm, setup, n_envs):
    observation, _, _, wrapper = SETUPS[setup]
    env = vec_env.DummyVecEnv([lambda: Walk(observation, is_discrete=algorithm == "DQN")] * n_envs)
    return wrapper(env) if wrapper else env


def make_model(algorithm, setup, n_envs, *, is_ours):
    observation, name, arguments, _ = SETUPS[setup]
    theirs = sb3 if name == "HerReplayBuffer" else buffers
    policy = {"state": "MlpPolicy", "pixels": "CnnPolicy"}.get(observation, "MultiInputPolicy")
    small = {"pixels": {"features_dim": 4}, "dict": {"cnn_output_dim": 4}}.get(observation, {})
    return getattr(sb3, algorithm)(
        policy,
        make_env(algorithm, setup, n_envs),
        buffer_size=20 * n_envs,
        learning_starts=12 * n_envs,
        batch_size=16,
        train_freq=4,
        replay_buffer_class=getattr(rbstorage.sb3 if is_ours else theirs, name),
        replay_buffer_kwargs=dict(arguments),
        optimize_memory_usage=arguments is LEAN,
        policy_kwargs={"net_arch": [8], "features_extractor_kwargs": small},
        seed=1,
        device="cpu",
    )


def weights(model):
    return torch.cat([each.detach().flatten().clone() for each in model.policy.parameters()])


def history(algorithm, setup, n_envs, path, *, is_ours):
    """The weights at the start, once the ring has turned, and after a save and a load."""
    model = make_model(algorithm, setup, n_envs, is_ours=is_ours)
    found = [weights(model), weights(model.learn(32 * n_envs))]
    assert model.replay_buffer.full
    model.save(path / "model")
    model.save_replay_buffer(path / "buffer")
    model = type(model).load(path / "model", make_env(algorithm, setup, n_envs), device="cpu")
    model.load_replay_buffer(path / "buffer")
    assert type(model.replay_buffer).__module__.startswith("rbstorage") == is_ours
    return [*found, weights(model.learn(24 * n_envs))]


@pytest.mark.parametrize(("algorithm", "setup", "n_envs"), CASES)
def test_the_weights_are_the_same(algorithm, setup, n_envs, tmp_path):
    theirs, ours = (history(algorithm, setup, n_envs, tmp_path, is_ours=each) for each in (0, 1))
    assert not torch.equal(theirs[0], theirs[1]) and not torch.equal(theirs[1], theirs[2])
    assert all(map(torch.equal, theirs, ours))


@pytest.mark.parametrize("setup", ["state", "optimized", "n-step", "dict", "her with infos"])
def test_a_buffer_that_their_class_saved_can_be_imported(setup, tmp_path):
    first = make_model("DQN", setup, 3, is_ours=False).learn(100)
    first.save_replay_buffer(tmp_path / "buffer")
    theirs = make_model("DQN", setup, 3, is_ours=False)
    theirs.load_replay_buffer(tmp_path / "buffer")
    expected = weights(theirs.learn(72))
    ours = make_model("DQN", setup, 3, is_ours=True)
    ours.replay_buffer.load(tmp_path / "buffer")
    assert torch.equal(weights(ours.learn(72)), expected)
