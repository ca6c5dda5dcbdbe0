"""The storage corrects torchrl's own writers and loads, and leaves other callers alone."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    ReplayBuffer,
    RoundRobinWriter,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)

from rbstorage import SafeMemmapStorage, SchemaError

needs_write_at = pytest.mark.skipif(
    not hasattr(RoundRobinWriter, "write_at"), reason="this torchrl has no write_at"
)


def rows(start, stop):
    return TensorDict(
        x=torch.arange(start, stop), y=torch.ones(stop - start), batch_size=[stop - start]
    )


def misshapen(count):
    return TensorDict(x=torch.ones(count, 7).long(), batch_size=[count])


@pytest.fixture
def storage():
    with SafeMemmapStorage(10) as storage:
        yield storage


@pytest.mark.parametrize("base", [RoundRobinWriter, TensorDictRoundRobinWriter])
def test_a_subclass_that_calls_torchrl_is_moved_back_after_a_failed_write(storage, base):
    class Delegating(base):
        def extend(self, data):
            return super().extend(data)

    rb = ReplayBuffer(storage=storage, writer=Delegating())
    rb.extend(rows(0, 3))
    with pytest.raises(SchemaError):
        rb.extend(misshapen(2))
    assert (rb.writer._cursor, rb.write_count) == (3, 3)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_writer_is_moved_back_after_a_failed_write(storage):
    rb = ReplayBuffer(storage=storage, compilable=True)
    extend = torch.compile(rb.writer.extend, backend="eager")
    extend(rows(0, 3))
    with pytest.raises(SchemaError):
        extend(misshapen(2))
    assert rb.writer._cursor == 3


def test_a_failed_write_in_a_subclass_s_own_code_moves_no_cursor(storage):
    class Stamping(RoundRobinWriter):
        def extend(self, data):
            index = super().extend(data)
            with pytest.raises(SchemaError):
                self._storage.set(index, misshapen(len(index)), set_cursor=False)
            return index

    rb = ReplayBuffer(storage=storage, writer=Stamping())
    rb.extend(rows(0, 3))
    assert (rb.writer._cursor, rb.write_count) == (3, 3)


@needs_write_at
@pytest.mark.filterwarnings("ignore::rbstorage.StorageWarning")
def test_write_at_replaces_whole_rows(storage):
    rb = ReplayBuffer(storage=storage)
    rb.extend(rows(0, 3))
    rb.writer.write_at(torch.arange(2), rows(7, 9).exclude("y"))
    assert rb[:]["y"].tolist() == [0, 0, 1]


@needs_write_at
def test_assigning_by_index_is_a_patch_even_under_torchrl_s_write_at(storage):
    class Listener:
        def mark_update(self, index, **_):
            storage[index] = TensorDict(y=torch.full((2,), 5.0), batch_size=[2])

    rb, listener = ReplayBuffer(storage=storage), Listener()
    rb.extend(rows(0, 3))
    storage.attach(listener)
    rb.writer.write_at(torch.arange(2), rows(7, 9))
    assert rb[:]["x"].tolist() == [7, 8, 2]
    assert rb[:]["y"].tolist() == [5, 5, 1]


def test_assigning_by_index_reaches_a_subclass_s_set():
    class Counting(SafeMemmapStorage):
        writes = 0

        def set(self, *args, **kwargs):
            self.writes += 1
            super().set(*args, **kwargs)

    with Counting(10) as storage:
        storage.set(torch.arange(3), rows(0, 3))
        storage[1] = rows(7, 8)[0]
        assert storage.writes == 2


def test_a_subclass_may_rename_the_argument_of_load_state_dict(storage):
    class Renaming(TensorDictReplayBuffer):
        def load_state_dict(self, saved):
            super().load_state_dict(saved)

    rb = TensorDictReplayBuffer(storage=storage)
    rb.extend(rows(0, 10))
    rb.extend(rows(10, 13))
    with SafeMemmapStorage(20) as other:
        larger = Renaming(storage=other)
        larger.load_state_dict(rb.state_dict())
        larger.extend(rows(13, 14))
        assert larger[:]["x"].tolist() == list(range(3, 14))


def test_a_method_that_is_only_called_loads_is_not_taken_for_torchrl_s(storage, tmp_path):
    class RowsOnly(ReplayBuffer):
        def loads(self, path):
            self.storage.loads(path)

    storage.set(torch.arange(3), rows(0, 3))
    storage.dumps(tmp_path)
    with SafeMemmapStorage(20) as other:
        rb = RowsOnly(storage=other)
        rb.loads(tmp_path)
        assert rb.writer._cursor == 3
        assert "loads" not in vars(rb.writer)
