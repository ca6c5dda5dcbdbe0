"""Has each format's own package write a tiny data set, and freezes it with what that reads back.

    python tests/convert/make_fixtures.py robomimic|minari|lerobot

Run it in an environment that has the package. It needs no rbstorage. Each zip in `fixtures/` has
the data set under `source`, the values under our keys in `expected.npz`, and `versions.json`.

    robomimic     robomimic 0.3.0
    minari-*      minari 0.6.0
    lerobot-v2.1  lerobot 0.3.3, with torchcodec to read video
    lerobot-v3.0  lerobot 0.4.4, likewise
"""

import argparse
import importlib.metadata
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

FIXTURES = Path(__file__).parent / "fixtures"
RANDOM = np.random.default_rng(0)


def picture(step, height=32, width=48):
    """A block that moves, so that no two steps look alike."""
    pixels = np.full((height, width, 3), (40, 90, 200), np.uint8)
    pixels[step % 24 : step % 24 + 8, step % 37 : step % 37 + 8] = (250, 9 * step % 256, 30)
    return pixels


def flat(tree, name):
    if not isinstance(tree, dict | tuple):
        return {name: np.asarray(tree)}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for part, each in items for k, v in flat(each, f"{name}/{part}").items()}


def freeze(name, source, pieces, *packages):
    """`pieces` are the episodes or steps in order, each with an array of steps for every key."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.move(source, Path(folder, "source"))
        expected = {key: np.concatenate([each[key] for each in pieces]) for key in pieces[0]}
        np.savez_compressed(Path(folder, "expected.npz"), **expected)
        versions = {package: importlib.metadata.version(package) for package in packages}
        Path(folder, "versions.json").write_text(json.dumps(versions))
        shutil.make_archive(FIXTURES / name, "zip", folder)


def robomimic(folder):
    import h5py
    from robomimic.envs.env_base import EnvBase
    from robomimic.scripts import dataset_states_to_obs as script
    from robomimic.utils import file_utils, obs_utils
    from robomimic.utils.dataset import SequenceDataset

    def observe(state):
        env.state = step = int(state[0])
        depth = picture(step)[..., :1] / np.float32(77)
        return {"agentview_image": picture(step), "agentview_depth": depth, "eef_pos": state}

    # It stands in for the simulator, from which robomimic's script records the observations.
    env = mock.Mock(EnvBase)
    env.reset_to = lambda state: observe(state["states"])
    env.step = lambda action: (observe(np.full(3, env.state + 1.0)), 0, False, {})
    env.get_reward = lambda: env.state / 10
    env.is_success = lambda: {"task": env.state % 3 == 0}
    env.serialize = lambda: {"env_name": "Lift", "type": 1, "env_kwargs": {}}
    with h5py.File(folder / "states.hdf5", "w") as file:
        for number, length in {0: 3, 1: 1, 2: 4, 10: 2}.items():
            demo = file.create_group(f"data/demo_{number}")
            demo["states"] = (5.0 * number + np.arange(length))[:, None].repeat(3, 1)
            demo["actions"] = RANDOM.normal(size=(length, 7))
            demo.attrs.update(num_samples=length, model_file=f"<mujoco model='{number}'/>")
        file["data"].attrs["env_args"] = json.dumps(env.serialize())
    options = argparse.Namespace(dataset=str(folder / "states.hdf5"), output_name="image.hdf5")
    vars(options).update(n=None, shaped=False, done_mode=0, compress=True, exclude_next_obs=False)
    vars(options).update(camera_names=[], camera_height=32, camera_width=48)
    vars(options).update(copy_rewards=False, copy_dones=False)
    with mock.patch.object(script.EnvUtils, "create_env_for_data_processing", return_value=env):
        script.dataset_states_to_obs(options)
    path = str(folder / "image.hdf5")
    masks = {"train": ["demo_10", "demo_0", "demo_1"], "20_percent": ["demo_10", "demo_2"]}
    for name, demos in masks.items():
        file_utils.create_hdf5_filter_key(path, demos, name)

    names = list(observe(np.zeros(3)))
    obs_utils.initialize_obs_modality_mapping_from_dict({"low_dim": names})
    data, episodes = SequenceDataset(path, names, ["actions"], hdf5_cache_mode=None), []
    for demo in data.demos:
        keys = {name: name for name in ("actions", "states", "dones")} | {"next/reward": "rewards"}
        keys |= {f"obs/{name}": f"obs/{name}" for name in names}
        keys |= {f"next/obs/{name}": f"next_obs/{name}" for name in names}
        episode = {ours: data.get_dataset_for_ep(demo, own)[()] for ours, own in keys.items()}
        whole = {f"mask/{n}": demo in file_utils.get_demos_for_filter_key(path, n) for n in masks}
        whole["episode_id"] = int(demo.removeprefix("demo_"))
        whole["model_file"] = data.hdf5_file["data"][demo].attrs["model_file"]
        whole["env_args"] = data.hdf5_file["data"].attrs["env_args"]
        episodes.append(episode | {k: [v] * len(episode["actions"]) for k, v in whole.items()})
    data.close_and_delete_hdf5_handle()
    freeze("robomimic", path, episodes, "robomimic", "h5py")


def minari(folder):
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    import gymnasium
    import minari
    from gymnasium import spaces

    class Env(gymnasium.Env):
        observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (32, 48, 3), np.uint8),
            grey=spaces.Box(0, 255, (32, 32), np.uint8),
            mission=spaces.Text(20, charset="abcdefghijklmnopqrstuvwxyzé 0123456789"),
            arm=spaces.Tuple([spaces.Box(-9, 9, (2, 3)), spaces.Discrete(99)]),
            lights=spaces.MultiBinary(3),
        )
        action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), grip=spaces.MultiDiscrete([2, 3]))
        count = 0

        def reset(self, seed=None, options=None):
            self.left = options["steps"]
            return self.observe()

        def step(self, action):
            self.left -= 1
            observation, info = self.observe()
            is_over, is_odd = not self.left, bool(self.count % 2)
            return observation, self.count / 4, is_over and is_odd, is_over and not is_odd, info

        def observe(self):
            self.count += 1
            observation = self.observation_space.sample() | {
                "camera": picture(self.count),
                # At first it stands still, so that its JPEG files have one length.
                "grey": picture(max(self.count, 4), 32, 32)[..., 0],
                "mission": f"clé {self.count}",
            }
            return observation, {"success": not self.left, "goal": {"at": RANDOM.random((2, 2))}}

    for storage in ("hdf5", "arrow", "parquet"):
        env = minari.DataCollector(Env(), record_infos=True, data_format=storage)
        env.observation_space.seed(0), env.action_space.seed(0)
        for seed, length in enumerate([3, 1, 2]):
            env.reset(seed=seed, options={"steps": length})
            for _ in range(length):
                env.step(env.action_space.sample())
        env.create_dataset(f"{storage}-v0")
        data, episodes = minari.load_dataset(f"{storage}-v0"), []
        for each in data:
            states = flat(each.observations, "observations") | flat(each.infos, "infos")
            episode = {key: values[:-1] for key, values in states.items()}
            episode |= {f"next/{key}": values[1:] for key, values in states.items()}
            episode |= flat(each.actions, "actions") | {"next/reward": each.rewards}
            episode |= {"next/terminated": each.terminations, "next/truncated": each.truncations}
            (whole,) = data.storage.get_episode_metadata([each.id])
            whole["episode_id"] = whole.pop("id")
            length = whole.pop("total_steps")
            for name, value in whole.items():
                episode |= {key: [item] * length for key, item in flat(value, name).items()}
            episodes.append(episode)
        packages = ("minari", "gymnasium", "pillow", "h5py", "pyarrow")
        freeze(f"minari-{storage}", folder / f"{storage}-v0", episodes, *packages)


def lerobot(folder):
    os.environ["HF_HUB_OFFLINE"], os.environ["HF_HOME"] = "1", str(folder / "cache")
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    camera = {"shape": (64, 80, 3), "names": ["height", "width", "channels"]}
    features = {
        "observation.images.top": {**camera, "dtype": "video"},
        "observation.images.wrist": {**camera, "dtype": "image", "shape": (32, 48, 3)},
        "observation.state": {"dtype": "float32", "shape": (2, 3), "names": None},
        "action": {"dtype": "float32", "shape": (2,), "names": None},
        "action.gripper": {"dtype": "int64", "shape": (1,), "names": None},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
        "note": {"dtype": "string", "shape": (1,), "names": None},
    }
    root, step = folder / "data", 0
    data = LeRobotDataset.create("local/tiny", 30, features, root=root)
    for length in (5, 2, 4):
        for left in reversed(range(length)):
            step += 1
            task = f"push the block {step // 4} é"
            frame = {
                "observation.images.top": picture(3 * step, 64, 80),
                "observation.images.wrist": picture(step),
                "observation.state": RANDOM.random((2, 3), np.float32),
                "action": RANDOM.random(2, np.float32),
                "action.gripper": np.array([step]),
                "next.reward": RANDOM.random(1, np.float32),
                "next.done": np.array([left < 2]),
                "note": f"step {step}",
            }
            if CODEBASE_VERSION == "v2.1":
                data.add_frame(frame, task)
            else:
                data.add_frame(frame | {"task": task})
        data.save_episode()
    if CODEBASE_VERSION != "v2.1":
        data.finalize()

    ours = {"task": "language_instruction", "next.done": "lerobot/done"}
    ours["action.gripper"] = "action.gripper"
    data, steps = LeRobotDataset("local/tiny", root, video_backend="torchcodec"), []
    for item in map(data.__getitem__, range(len(data))):
        steps.append({"splits/train": [True]})
        for name, value in item.items():
            value = np.asarray(value)
            if name in data.meta.camera_keys:
                levels = (value * 255).round().astype(np.uint8)
                assert np.array_equal(levels / np.float32(255), value)
                value = levels
            key = ours.get(name, name.replace(".images.", ".image.").replace(".", "/"))
            steps[-1][key] = value[None]
    packages = ("lerobot", "datasets", "pyarrow", "av", "torchcodec")
    freeze(f"lerobot-{CODEBASE_VERSION}", root, steps, *packages)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"robomimic": robomimic, "minari": minari, "lerobot": lerobot}[sys.argv[1]](Path(scratch))
