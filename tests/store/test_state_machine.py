"""Any sequence of operations leaves the same bytes as in a dense storage."""

import contextlib
import copy
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer, TensorDictRoundRobinWriter

import rbstorage
from rbstorage import FrameStack, SafeMemmapStorage
from tests.oracle import CONFIGS, assert_same, assert_same_rows, frame, reference
from tests.runs import THOROUGH

pytestmark = pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")

# From (stack, channels, height, width) to each way that pixels arrive.
LAYOUTS = {
    "stack, channels first": lambda x: x,
    "grey": lambda x: x[:, 0],
    "channels joined": lambda x: x.flatten(0, 1),
    "grey, channels last": lambda x: x[:, 0].permute(1, 2, 0),
    "channels last": lambda x: x.flatten(0, 1).permute(1, 2, 0),
    "stack of channels last": lambda x: x.permute(0, 2, 3, 1),
    "vector": lambda x: x[:, 0, 0].flatten(),
}
DTYPES = {
    "uint8": lambda x: x,
    "levels": lambda x: x.float() / 255,
    "float with NaN": lambda x: (x.float() - 99).sqrt(),
    "bfloat16": lambda x: x.bfloat16(),
    "int16": lambda x: x.short() * -100,
    "bool": lambda x: x > 9,
}
FRAMES = [torch.zeros(3, 16, 18, dtype=torch.uint8)]
FRAMES += [frame(number, (3, 16, 18), noise=number % 5 == 0) for number in range(200)]
seeds = st.integers(0, 2**16)
EDITS = {
    "rows": lambda view, key, new, index: view[key].__setitem__(index, new[index]),
    "a slice": lambda view, key, new, index: view[key][1::2].copy_(new[1::2]),
    "part of each row": lambda view, key, new, index: view[key][..., :1].copy_(new[..., :1]),
    "in place": lambda view, key, new, index: view[key][:2].mul_(new[:2] != 0),
    "a tensordict": lambda view, key, new, index: view[-1:].update_({key: new[:1]}),
}


class Marking(TensorDictRoundRobinWriter):
    """A user's writer, which patches each batch once it is written."""

    def extend(self, data):
        index = super().extend(data)
        steps = (index[:, 0] if index.ndim > 1 else index).unique()
        action = self._storage[steps]["action"]
        self._storage[steps] = TensorDict(action=-action.abs(), batch_size=action.shape)
        return index


class Failing:
    """It listens to a storage's writes, and raises at the first."""

    def __init__(self, storage):
        self.storage = storage

    def mark_update(self, index):
        self.storage._attached_entities.remove(self)
        raise LookupError


class Machine(RuleBasedStateMachine):
    options = None

    def __init__(self):
        super().__init__()
        self.held = contextlib.ExitStack()

    def teardown(self):
        self.held.close()

    @initialize(
        capacity=st.integers(1, 24),
        width=st.sampled_from([None, 2, 3]),
        layout=st.sampled_from(list(LAYOUTS)),
        dtype=st.sampled_from(list(DTYPES)),
        writer=st.sampled_from([TensorDictRoundRobinWriter, Marking]),
    )
    def start(self, capacity, width, layout, dtype, writer):
        self.writer, self.views, self.directories = writer, [], 0
        self.top = Path(self.held.enter_context(tempfile.TemporaryDirectory()))
        self.step_shape = (width,) if width else ()
        self.capacity, self.max_size = capacity, capacity * (width or 1)
        self.pixels = lambda first: DTYPES[dtype](LAYOUTS[layout](torch.stack(FRAMES[first:][:4])))
        self.frames = {"pixels": FrameStack(4)} if layout == "vector" else "auto"
        self.rb = self.new_buffer()
        self.dense = reference(self.max_size, ndim=1 + len(self.step_shape), writer=writer())

    def new_buffer(self):
        ndim = 1 + len(self.step_shape)
        options = {"scratch_dir": self.new_path(), "auto_cleanup": True, **self.options}
        storage = SafeMemmapStorage(self.max_size, ndim=ndim, frames=self.frames, **options)
        return TensorDictReplayBuffer(
            storage=self.held.enter_context(storage), writer=self.writer()
        )

    def new_path(self):
        self.directories += 1
        return self.top / str(self.directories)

    def rows(self, count, seed):
        """Time first, as the storage has it."""
        shape = torch.Size((count, *self.step_shape))
        firsts = [(seed + n * (1 + seed % 3)) % 190 for n in range(shape.numel())]
        data = {
            "pixels": torch.stack([self.pixels(first) for first in firsts]),
            "action": torch.tensor(firsts) + seed / 7,
            "next": {"pixels": torch.stack([self.pixels(first + 1) for first in firsts])},
        }
        return TensorDict(data, [len(firsts)]).reshape(shape)

    @property
    def steps(self):
        return len(self.dense) * self.capacity // self.max_size

    def picks(self, seed, count):
        return torch.randperm(self.steps, generator=torch.Generator().manual_seed(seed))[:count]

    def both(self, action):
        for rb in (self.rb, self.dense):
            action(rb)

    @precondition(lambda self: not self.step_shape)
    @rule(seed=seeds)
    def add(self, seed):
        self.both(lambda rb: rb.add(self.rows(1, seed)[0]))

    @rule(count=st.integers(2, 30), seed=seeds)
    def extend(self, count, seed):
        rows = self.rows(count, seed)
        self.rb.extend(rows.transpose(0, -1).contiguous() if self.step_shape else rows.clone())
        # The stock storage mixes up a batch that laps the ring, so it gets a step at a time.
        for at in range(count):
            self.dense.writer.extend(rows[at : at + 1].clone())

    @precondition(lambda self: self.steps > 1)
    @rule(start=st.integers(0, 3))
    def extend_with_a_view_of_itself(self, start):
        part = slice(min(start, self.steps - 1), None)
        self.rb.writer.extend(self.rb.storage[part])
        self.dense.writer.extend(self.dense.storage[part].clone())

    @precondition(lambda self: self.steps)
    @rule(seed=seeds, count=st.integers(1, 5), key=st.sampled_from([None, "pixels", "action"]))
    def overwrite(self, seed, count, key):
        index = self.picks(seed, count)
        rows = self.rows(len(index), seed)
        self.both(lambda rb: rb.storage.__setitem__(index, rows.select(key) if key else rows))

    @precondition(lambda self: self.steps)
    @rule(seed=seeds, key=st.sampled_from(["pixels", "action", ("next", "pixels")]))
    def set_(self, seed, key):
        self.both(lambda rb: rb.set_(key, self.rows(self.steps, seed)[key]))

    @precondition(lambda self: self.steps)
    @rule(seed=seeds, count=st.integers(1, 3))
    def set_at_(self, seed, count):
        index = self.picks(seed, count)
        self.both(lambda rb: rb.set_at_("pixels", self.rows(len(index), seed)["pixels"], index))

    @precondition(lambda self: self.steps)
    @rule(seed=seeds)
    def update_(self, seed):
        self.both(lambda rb: rb.update_(self.rows(self.steps, seed)))

    @precondition(lambda self: self.steps)
    @rule(seed=seeds, edit=st.sampled_from(list(EDITS)), key=st.sampled_from(["pixels", "action"]))
    def edit_through_a_view(self, seed, edit, key):
        new, index = self.rows(self.steps, seed)[key], self.picks(seed, 3)
        self.both(lambda rb: EDITS[edit](rb.storage[:], key, new, index))

    @precondition(lambda self: self.steps)
    @rule(seed=seeds, count=st.integers(1, 30))
    def fail_after_the_write(self, seed, count):
        self.rb.storage.attach(Failing(self.rb.storage))
        rows = self.rows(count + 1, seed)
        with pytest.raises(LookupError):
            self.rb.extend(rows.transpose(0, -1).contiguous() if self.step_shape else rows)

    @precondition(lambda self: self.steps)
    @rule(seed=seeds)
    def fail_after_loading_the_rows(self, seed):
        other = self.new_buffer()
        other.writer.extend(self.rows(2, seed))
        with pytest.raises(KeyError, match="_transforms"):
            self.rb.load_state_dict(
                {name: part for name, part in other.state_dict().items() if name != "_transforms"}
            )

    @precondition(lambda self: self.steps > 2)
    @rule()
    def empty(self):
        self.both(lambda rb: rb.empty())

    @precondition(lambda self: self.steps)
    @rule(seed=seeds)
    def sample(self, seed):
        batches = []
        for rb in (self.rb, self.dense):
            torch.manual_seed(seed)
            batches.append(rb.sample(7))
        assert_same(*batches)

    @precondition(lambda self: self.steps)
    @rule(start=st.integers(-9, 9), step=st.integers(1, 3))
    def slice(self, start, step):
        assert_same(self.rb.storage[start::step], self.dense.storage[start::step])

    @precondition(lambda self: self.steps)
    @rule(way=st.sampled_from(["save", "state_dict", "deepcopy"]))
    def go_on_with_a_copy(self, way):
        if way == "deepcopy":
            self.rb = copy.deepcopy(self.rb)
            self.held.enter_context(self.rb.storage)
            return
        old, self.rb = self.rb, self.new_buffer()
        if way == "state_dict":
            self.rb.load_state_dict(old.state_dict())
            return
        with tempfile.TemporaryDirectory() as path:
            rbstorage.save(old, path)
            self.rb.loads(path)

    @precondition(lambda self: self.steps)
    @rule()
    def keep_a_view(self):
        self.views.append((self.rb.storage, self.rb.storage[:], self.steps))

    @precondition(lambda self: self.steps and self.views)
    @rule(seed=seeds)
    def load_under_views_and_scribble_on_them(self, seed):
        """They keep their values, and refuse edits."""
        own = [view for storage, view, _ in self.views if storage is self.rb.storage]
        before = [view["action"].clone() for view in own]
        self.rb.load_state_dict(self.rb.state_dict())
        for view, action in zip(own, before, strict=True):
            assert_same(view["action"], action)
        for view in own:
            with pytest.raises(RuntimeError, match="emptied or loaded"):
                view["action"].fill_(seed)
            with pytest.raises(RuntimeError, match="emptied or loaded"):
                view["pixels"].clone()
        self.views.clear()

    @precondition(lambda self: self.steps)
    @rule(seed=seeds)
    def rename_the_directory_and_start_a_run_in_its_place(self, seed):
        path = Path(self.rb.storage.scratch_dir)
        if not path.is_relative_to(self.top) or not path.exists():
            return
        path.rename(self.new_path())
        rows = self.rows(1, seed)
        with SafeMemmapStorage(9, scratch_dir=path, auto_cleanup=True, frames=self.frames) as other:
            other.set(range(rows.numel()), rows.reshape(-1))
            self.extend(3, seed + 1)
            assert_same(other[torch.arange(rows.numel())], rows.reshape(-1))

    @invariant()
    def kept_views_show_the_present_values(self):
        for storage, view, steps in self.views:
            if storage is self.rb.storage and (count := min(steps, self.steps)):
                assert_same(view["action"][:count], self.dense.storage[:count]["action"])

    @invariant()
    def rows_agree(self):
        assert_same_rows(self.rb, self.dense)


@pytest.mark.parametrize("config", CONFIGS)
def test_any_operations_agree_with_a_dense_storage(config):
    # Shrinking a failure takes minutes, so it too is left for --thorough.
    examples, phases = (400, list(Phase)) if THOROUGH else (8, [Phase.generate])
    machine = type(f"Machine_{config}", (Machine,), {"options": CONFIGS[config]})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30, phases=phases)
    )
