"""Any sequence of operations leaves an `ArrayBuffer` with the bytes of a dense ring."""

import contextlib
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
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

import rbstorage
from rbstorage import ArrayBuffer, SchemaError
from rbstorage.store.writer import Writer
from tests.arrays.steps import assert_same, at, mapped, steps
from tests.oracle import CONFIGS
from tests.runs import THOROUGH

pytestmark = pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")

LAYOUTS = {
    "as it is": lambda x: x,
    "channels last": lambda x: np.ascontiguousarray(np.moveaxis(x, -3, -1)),
    "a transposed view": lambda x: np.moveaxis(np.moveaxis(x, -3, -1).copy(), -1, -3),
    "levels": lambda x: x / np.float32(255),
}
seeds = st.integers(0, 2**16)
has_rows = precondition(lambda self: self.written)


class Machine(RuleBasedStateMachine):
    options = None

    def __init__(self):
        super().__init__()
        self.held = contextlib.ExitStack()

    def teardown(self):
        self.held.close()

    @initialize(
        capacity=st.integers(1, 24),
        n_envs=st.sampled_from([None, 1, 3]),
        layout=st.sampled_from(list(LAYOUTS)),
    )
    def start(self, capacity, n_envs, layout):
        self.capacity, self.n_envs, self.width, self.layout = capacity, n_envs, n_envs or 1, layout
        self.top = Path(self.held.enter_context(tempfile.TemporaryDirectory()))
        self.runs, self.written, self.restarts = 0, 0, set()
        self.buffer = self.new_buffer()
        # The oracle: every row that was ever written, of which the ring keeps the latest.
        self.history = self.flat(self.steps(0, 0))

    def new_buffer(self, directory=None):
        self.runs += 1
        self.directory = directory or self.top / str(self.runs)
        options = {"scratch_dir": self.directory, **self.options}
        return self.held.enter_context(
            ArrayBuffer(self.capacity * self.width, self.n_envs, **options)
        )

    def steps(self, start, stop):
        data = steps(start, stop, self.n_envs)
        for name in ("obs", "next_obs"):
            data[name]["pixels"] = LAYOUTS[self.layout](data[name]["pixels"])
        return data

    def flat(self, data):
        axes = 1 + bool(self.n_envs)
        return mapped(lambda x: x.reshape(len(x) * self.width, *x.shape[axes:]).copy(), data)

    def places(self):
        """For each row of the ring, its place in the history."""
        kept = np.arange(
            max(self.written - self.capacity, 0) * self.width, self.written * self.width
        )
        return kept[np.argsort(kept % (self.capacity * self.width))]

    def note(self, data, index):
        count = len(data["done"])
        rows = np.arange(self.written * self.width, (self.written + count) * self.width)
        assert np.array_equal(np.ravel(index), rows % (self.capacity * self.width))
        self.history = mapped(lambda *both: np.concatenate(both), self.history, self.flat(data))
        self.written += count

    @rule()
    def add(self):
        data = self.steps(self.written, self.written + 1)
        self.note(data, self.buffer.add(at(data, 0)))

    @rule(count=st.integers(0, 30))
    def extend(self, count):
        data = self.steps(self.written, self.written + count)
        self.note(data, self.buffer.extend(data))

    @has_rows
    @rule(seed=seeds, name=st.sampled_from(["obs", "next_obs", "reward", "done"]))
    def edit(self, seed, name):
        rows = np.random.default_rng(seed).integers(len(self.buffer), size=3)
        values = at(self.flat(self.steps(seed % 50, seed % 50 + 3)), slice(len(rows)))[name]
        self.buffer[rows] = {name: values}
        mapped(
            lambda own, new: own.__setitem__(self.places()[rows], new), self.history[name], values
        )

    @has_rows
    @rule()
    def refuse_a_step(self):
        with pytest.raises(SchemaError):
            self.buffer.extend(self.steps(0, 2) | {"number": np.full((2, self.width), 0.5)})

    @has_rows
    @rule(count=st.integers(1, 30))
    def interrupt_a_write_that_has_landed(self, count):
        append = Writer.append

        def interrupted(writer, write):
            append(writer, write)
            raise KeyboardInterrupt

        with mock.patch.object(Writer, "append", interrupted), pytest.raises(KeyboardInterrupt):
            self.buffer.extend(self.steps(90, 90 + count))

    @has_rows
    @rule()
    def sample(self):
        batch = self.buffer.sample(5)
        index = batch.pop("index")
        assert_same(batch, at(self.history, self.places()[index]))

    @has_rows
    @rule(length=st.integers(1, 5))
    def sample_windows(self, length):
        offsets, kept = np.arange(length) * self.width, self.places()
        possible = {
            start
            for start in kept.tolist()
            if start + offsets[-1] <= kept.max()
            and not self.history["done"][start + offsets[:-1]].any()
            and not self.restarts & {*((start + offsets[:-1]) // self.width).tolist()}
        }
        if not possible:
            with pytest.raises(ValueError, match="consecutive steps"):
                self.buffer.sample(1, length=length)
            return
        batch = self.buffer.sample(20 * len(possible), length=length)
        places = kept[batch.pop("index")]
        assert np.array_equal(places, places[:, :1] + offsets)
        assert {*places[:, 0].tolist()} == possible
        assert_same(batch, at(self.history, places))

    @has_rows
    @rule()
    def go_on_with_a_pickle(self):
        self.buffer = self.held.enter_context(pickle.loads(pickle.dumps(self.buffer)))
        self.directory = None

    @has_rows
    @rule(truncate=st.sampled_from([None, False]), from_store=st.booleans())
    def restart(self, truncate, from_store):
        if from_store and self.directory and "disk_budget" not in self.options:
            self.buffer.close()
            self.buffer, checkpoint = self.new_buffer(self.directory), None
        else:
            rbstorage.save(self.buffer, checkpoint := self.top / "saved")
            self.buffer = self.new_buffer()
        assert rbstorage.resume(self.buffer, checkpoint, truncate=truncate) == len(self.places())
        if truncate is None:
            self.restarts.add(self.written - 1)

    @invariant()
    def rows_agree(self):
        assert len(self.buffer) == len(self.places())
        if self.written:
            assert_same(self.buffer[:], at(self.history, self.places()))


@pytest.mark.parametrize("config", CONFIGS)
def test_any_operations_agree_with_a_dense_ring(config):
    examples, phases = (300, list(Phase)) if THOROUGH else (5, [Phase.generate])
    machine = type(f"Machine_{config}", (Machine,), {"options": CONFIGS[config]})
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=25, phases=phases)
    )
