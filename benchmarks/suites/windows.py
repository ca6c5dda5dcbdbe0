"""An epoch of windows in a DataLoader, against HDF5, mp4 and LazyMemmapStorage."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
from pathlib import Path

import h5py
import numpy as np
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader, Dataset
from torchrl.data import LazyMemmapStorage

import rbstorage
from benchmarks import machine, scenes
from benchmarks.contenders import STOCK
from benchmarks.recordings import Recording
from benchmarks.report import ABSENT, Report, Table, Target, number
from benchmarks.scale import Scale
from benchmarks.timing import speedup, take_turns
from benchmarks.video import VIDEO
from rbstorage.convert.api import convert
from rbstorage.units import format_size

OURS, HDF5, MP4 = "rbstorage", "HDF5", "mp4"
# The least speed over each peer, and the aim.
_GOALS = {HDF5: (2, 5), MP4: (10, 30), STOCK: (0.8, 1.5)}
# As Diffusion Policy has them.
_FRAMES, _ACTIONS = np.arange(-1, 1), np.arange(-1, 15)
_BATCH, _WORKERS, _MOST_ROUNDS, _CHECKED_WINDOWS = 64, 2, 3, 256
_FRAMES_A_SECOND = 30
# LeRobot's, which are chosen for seeking: every second frame is a key frame.
_VIDEO_OPTIONS = {"g": "2", "crf": "30"}


def run(scale: Scale, directory: Path) -> Report:
    names = scale.lengths(("cartpole", "walker", VIDEO)) or [scale.readers_scene]
    rows, targets = [], []
    for scene, recording in scenes.load(scale, names):
        with machine.scratch(directory) as parent, contextlib.ExitStack() as held:
            loaders = _loaders(recording, parent, held)
            _check(loaders)
            epochs = {name: functools.partial(_epoch, each) for name, each in loaders.items()}
            timings = take_turns(epochs, min(scale.rounds, _MOST_ROUNDS))
            del loaders, epochs  # That ends the workers.
            cells = {
                name: f"{number(len(recording) / timing.median)} "
                f"({format_size(machine.du(parent / name))})"
                for name, timing in timings.items()
            }
        rows.append([scene, *(cells.get(name, ABSENT) for name in (OURS, *_GOALS))])
        for peer in (each for each in _GOALS if each in timings):
            (least, aim), ratio = _GOALS[peer], speedup(timings, OURS, peer)
            name = f"an epoch of windows, speed over {peer}"
            targets.append(Target(name, ratio, "at least", least, scene, aim))
    return Report([Table("Windows", ["Windows a second (disk)", OURS, *_GOALS], rows)], targets)


def _epoch(loader: DataLoader) -> None:
    """A byte of each page is read, since a loader may hand over frames that are not yet mapped."""
    for batch in loader:
        batch["obs"]["pixels"].view(-1)[::4096].numpy().sum()


def _loaders(
    recording: Recording, parent: Path, held: contextlib.ExitStack
) -> dict[str, DataLoader]:
    planes = recording.planes()[np.arange(len(recording)) + recording.episode]
    planes = planes.reshape(len(planes), -1, *planes.shape[-2:])
    frames = np.ascontiguousarray(np.moveaxis(planes, 1, -1))
    actions = recording.action.reshape(len(frames), -1).astype(np.float32)
    edges = np.searchsorted(recording.episode, np.arange(recording.episode[-1] + 2))
    datasets: dict[str, Dataset] = {
        HDF5: _Hdf5Windows(parent / HDF5, frames, actions, edges),
        STOCK: _StockWindows(parent / STOCK, frames, actions, edges),
    }
    if importlib.util.find_spec("av") and frames.shape[-1] == 3:
        datasets[MP4] = _Mp4Windows(parent / MP4, frames, actions, edges)
    source = parent / HDF5 / "demos.hdf5"
    convert([source], parent / OURS, OURS, lambda title: contextlib.nullcontext(lambda share: None))
    episodes = held.enter_context(rbstorage.Episodes(parent / OURS))
    datasets[OURS] = episodes.windows({("obs", "pixels"): _FRAMES, "actions": _ACTIONS})
    machine.flush(parent)
    return {
        name: DataLoader(
            dataset,
            batch_size=_BATCH,
            shuffle=True,
            num_workers=_WORKERS,
            multiprocessing_context="fork",
            persistent_workers=True,  # Or starting them would be much of so short an epoch.
            collate_fn=(lambda batch: batch) if name == STOCK else None,
        )
        for name, dataset in datasets.items()
    }


def _check(loaders: dict[str, DataLoader]) -> None:
    """Raise unless each loader's workers give HDF5's values, or for mp4 nearly its frames."""
    count = len(loaders[HDF5].dataset)
    indices = np.linspace(0, count - 1, _CHECKED_WINDOWS).astype(int).tolist()
    batches = {}
    for name, loader in loaders.items():
        (batch,) = DataLoader(
            loader.dataset,
            batch_sampler=[indices],
            num_workers=1,
            multiprocessing_context="fork",
            collate_fn=loader.collate_fn,
        )
        batches[name] = TensorDict(batch)
    expected = batches.pop(HDF5)
    for name, batch in batches.items():
        for key, value in expected.items(include_nested=True, leaves_only=True):
            allowed = 8 if (name, key) == (MP4, ("obs", "pixels")) else 0
            is_alike = (batch[key].shape, batch[key].dtype) == (value.shape, value.dtype)
            if not is_alike or (batch[key].float() - value.float()).abs().mean() > allowed:
                raise RuntimeError(f"The windows of {name} differ from HDF5's in {key!r}.")


class _PeerWindows(Dataset):
    """What the peers share. Actions are small, so they keep them in RAM, as robomimic does."""

    def __init__(
        self, directory: Path, frames: np.ndarray, actions: np.ndarray, edges: np.ndarray
    ) -> None:
        self._directory, self._actions, self._edges = directory, actions, edges
        self._episode_of = np.arange(len(edges) - 1).repeat(np.diff(edges))
        # Each worker opens the files for itself, once.
        self._opened: dict[int, object] = {}
        directory.mkdir()
        self._write(frames)

    def _write(self, frames: np.ndarray) -> None:
        raise NotImplementedError

    def _read(self, episode: int, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self._actions)

    def __getitem__(self, index: int) -> dict:
        episode = self._episode_of[index]
        first, last = self._edges[episode], self._edges[episode + 1] - 1
        seen = np.minimum(np.maximum(index + _FRAMES, first), last)
        acted = np.minimum(np.maximum(index + _ACTIONS, first), last)
        frames = self._read(episode, seen[0] - first, seen[-1] + 1 - first)
        if len(frames) < len(seen):
            frames = frames[seen - seen[0]]
        return _window(
            frames, self._actions[acted], seen != index + _FRAMES, acted != index + _ACTIONS
        )


def _window(frames: object, actions: object, frame_mask: object, action_mask: object) -> dict:
    masks = {"obs": {"pixels": frame_mask}, "actions": action_mask}
    return {"obs": {"pixels": frames}, "actions": actions, "is_pad": masks}


class _Hdf5Windows(_PeerWindows):
    def _write(self, frames: np.ndarray) -> None:
        with h5py.File(self._directory / "demos.hdf5", "w") as file:
            for episode, (start, stop) in enumerate(itertools.pairwise(self._edges)):
                file[f"data/demo_{episode}/obs/pixels"] = frames[start:stop]
                file[f"data/demo_{episode}/actions"] = self._actions[start:stop]

    def _read(self, episode: int, start: int, stop: int) -> np.ndarray:
        if not self._opened:
            file = h5py.File(self._directory / "demos.hdf5", "r")
            for each in range(len(self._edges) - 1):
                self._opened[each] = file[f"data/demo_{each}/obs/pixels"]
        return self._opened[episode][start:stop]


class _Mp4Windows(_PeerWindows):
    def _write(self, frames: np.ndarray) -> None:
        import av

        for episode, (start, stop) in enumerate(itertools.pairwise(self._edges)):
            with av.open(self._directory / f"{episode}.mp4", "w") as file:
                stream = file.add_stream("libx264", _FRAMES_A_SECOND, _VIDEO_OPTIONS)
                stream.height, stream.width = frames.shape[1:3]
                for frame in frames[start:stop]:
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
                file.mux(stream.encode())

    def _read(self, episode: int, start: int, stop: int) -> np.ndarray:
        import av

        if episode not in self._opened:
            file = av.open(self._directory / f"{episode}.mp4")
            file.streams.video[0].thread_count = 1  # Each core has a worker already.
            self._opened[episode] = file, av.video.reformatter.VideoReformatter()
        file, converter = self._opened[episode]
        stream = file.streams.video[0]
        ticks = round(1 / (_FRAMES_A_SECOND * stream.time_base))
        file.seek(int(start * ticks), stream=stream)
        wanted = (frame for frame in file.decode(stream) if frame.pts >= start * ticks)
        frames = itertools.islice(wanted, int(stop - start))
        return np.stack([converter.reformat(each, format="rgb24").to_ndarray() for each in frames])


class _StockWindows(_PeerWindows):
    """It gathers a whole batch at once, and only the keys that each offset needs."""

    def _write(self, frames: np.ndarray) -> None:
        steps = TensorDict({"pixels": frames, "actions": self._actions}, [len(frames)])
        self._storage = LazyMemmapStorage(len(steps), scratch_dir=self._directory)
        self._storage.set(torch.arange(len(steps)), steps)

    def __getitems__(self, indices: list[int]) -> dict:
        steps, index = self._storage[:], np.array(indices)[:, None]
        episode = self._episode_of[index]
        values, masks = [], []
        for key, offsets in (("pixels", _FRAMES), ("actions", _ACTIONS)):
            rows = np.clip(index + offsets, self._edges[episode], self._edges[episode + 1] - 1)
            gathered = steps[key].index_select(0, torch.from_numpy(rows.reshape(-1)))
            values.append(gathered.unflatten(0, rows.shape))
            masks.append(torch.from_numpy(rows != index + offsets))
        return _window(*values, *masks)
