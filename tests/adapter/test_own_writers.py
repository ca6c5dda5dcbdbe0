"""Users' own writers get what they get from the stock storage, and interrupted ones are mended."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import (
    PrioritizedSampler,
    RoundRobinWriter,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)

from rbstorage import SafeMemmapStorage, SchemaError
from tests.oracle import assert_same, assert_same_rows, reference, steps

pytestmark = pytest.mark.usefixtures("cleaned_up")


class Delegating(TensorDictRoundRobinWriter):
    def extend(self, data):
        return super().extend(data)


def buffer(max_size, **options):
    return TensorDictReplayBuffer(storage=SafeMemmapStorage(max_size), **options)


def interrupt_a_write(rb, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SafeMemmapStorage, "set", interrupt)
        rb.extend(steps(100, 103))


@pytest.mark.skipif(not hasattr(RoundRobinWriter, "write_at"), reason="no write_at in torchrl")
def test_a_patch_from_a_method_that_write_at_calls_keeps_the_other_keys():
    class Stamping(TensorDictRoundRobinWriter):
        def _replicate_index(self, index):
            self._storage.set(index, TensorDict(step=-index, batch_size=[2]), set_cursor=False)
            return super()._replicate_index(index)

    rb, dense = buffer(10, writer=Stamping()), reference(10, writer=Stamping())
    for each in (rb, dense):
        each.extend(steps(0, 2))
        each.writer.write_at(torch.arange(2), steps(7, 9))
    assert_same_rows(rb, dense)


@pytest.mark.parametrize("set_cursor", [False, True])
def test_a_failure_in_a_method_that_extend_calls_moves_no_cursor(set_cursor):
    class Careless(TensorDictRoundRobinWriter):
        def _replicate_index(self, index):
            with pytest.raises(SchemaError):
                misshapen = TensorDict(step=torch.ones(3, 7).long(), batch_size=[3])
                self._storage.set(index, misshapen, set_cursor=set_cursor)
            return super()._replicate_index(index)

    rb = buffer(10, writer=Careless())
    rb.extend(steps(0, 3))
    assert (rb.writer._cursor, rb.write_count) == (3, 3)


def test_a_storage_subclass_whose_second_write_fails_moves_no_cursor():
    class Annotating(SafeMemmapStorage):
        def set(self, cursor, data, **options):
            super().set(cursor, data, **options)
            with pytest.raises(SchemaError):
                misshapen = TensorDict(step=torch.ones(3, 7).long(), batch_size=[3])
                super().set(cursor, misshapen, set_cursor=False)

    rb = TensorDictReplayBuffer(storage=Annotating(10))
    rb.extend(steps(0, 3))
    assert (rb.writer._cursor, rb.write_count) == (3, 3)


@pytest.mark.filterwarnings("ignore:Row .* is being written:rbstorage.StorageWarning")
def test_a_writer_that_moves_its_own_cursor_gets_those_rows():
    class ByStep(TensorDictRoundRobinWriter):
        def extend(self, data):
            self._cursor = int(data["step"][0])
            return super().extend(data)

    rb, dense = buffer(12, writer=ByStep()), reference(12, writer=ByStep())
    for start in (0, 8, 4):
        assert_same(*(each.extend(steps(start, start + 4)) for each in (rb, dense)))
    assert_same_rows(rb, dense)


@pytest.mark.parametrize("writer", [TensorDictRoundRobinWriter, Delegating])
@pytest.mark.parametrize("before", [0, 4])
def test_extend_fills_the_rows_that_an_interrupted_write_skipped(monkeypatch, writer, before):
    rb, dense = buffer(10, writer=writer()), reference(10)
    for each in (rb, dense) if before else ():
        each.extend(steps(0, before))
    interrupt_a_write(rb, monkeypatch)
    assert_same(*(each.extend(steps(4, 6)) for each in (rb, dense)))
    assert_same_rows(rb, dense)


@pytest.mark.parametrize("before", [0, 4])
def test_add_goes_on_after_an_interrupted_write(monkeypatch, before):
    rb, dense = (make(10, sampler=PrioritizedSampler(10, 1, 1)) for make in (buffer, reference))
    for each in (rb, dense) if before else ():
        each.extend(steps(0, before))
    interrupt_a_write(rb, monkeypatch)
    assert rb.add(steps(4, 5)[0]) == dense.add(steps(4, 5)[0]) == before
    assert_same_rows(rb, dense)
    assert rb.write_count == dense.write_count
    assert set(rb.sample(200)["index"].tolist()) == set(range(before + 1))
