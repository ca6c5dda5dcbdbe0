"""A queue moves the tensors that it sends to shared memory, while a write may be reading them."""

import itertools

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from rbstorage import SafeMemmapStorage
from rbstorage.adapter.tree import copy_to_array
from rbstorage.arrays.nesting import as_array
from rbstorage.store import Write
from tests import injection
from tests.buffers import assert_holds, buffer, ring, write
from tests.oracle import steps


def movable(data):
    """Returns a copy of `data`, and a function that moves it and spoils where it was."""
    arrays = {key: each.numpy().copy() for key, each in data.items(True, True)}
    data = data.empty().update({key: torch.from_numpy(each) for key, each in arrays.items()})

    def move():
        for key, array in arrays.items():
            data[key].share_memory_()
            array[...] = 77

    return data, move


class MovesAtCall(injection.Intercepted):
    def __init__(self, number, move):
        self.calls_left, self.move = number, move

    def intercept(self, name, *arguments, **options):
        self.calls_left -= 1
        if not self.calls_left:
            self.move()
        return injection.real(name)(*arguments, **options)


@pytest.mark.parametrize("config", ["delta", "zstd"])
@pytest.mark.parametrize("written", [0, 10, 70])
def test_tensors_may_move_at_any_system_call_of_a_write(config, written):
    for number in itertools.count(1, 1 if written else 7):
        rb = write(buffer(config=config), 0, written)
        data, move = movable(steps(written, written + 3))
        with pytest.MonkeyPatch.context() as patch:
            injection.inject(patch, calls := MovesAtCall(number, move))
            rb.extend(data)
        has_moved = calls.calls_left <= 0
        # The stand-in lives on, and each moved tensor holds a descriptor.
        calls.calls_left, calls.move = 0, None
        assert_holds(rb, ring(written + 3))
        rb.storage.close()
        if not has_moved:
            break
    assert number > 2


@pytest.mark.parametrize("rows", [[0, 1, 2], [0, 0, 1]])
def test_python_reads_no_tensor_whose_memory_is_gone(rows, tmp_path, monkeypatch):
    """The trial before an earlier store is replaced, and dropping repeats, are not the kernel's."""
    write(buffer(scratch_dir=tmp_path), 0, 3).storage.close()
    # The C library unmaps an allocation this large when it is freed.
    frames = (torch.arange(3, dtype=torch.uint8) + 1).repeat_interleave(2**24).view(3, 2**12, 2**12)
    begin = Write.__init__

    def moving(*arguments, **options):
        frames.share_memory_()
        begin(*arguments, **options)

    monkeypatch.setattr(Write, "__init__", moving)
    with SafeMemmapStorage(3, scratch_dir=tmp_path, existsok=True, auto_cleanup=True) as storage:
        storage.set(torch.tensor(rows), frames)
        assert torch.equal(storage[torch.tensor([rows[-1]])], frames[-1:])


@pytest.mark.parametrize("copy", [copy_to_array, lambda tensor: as_array(("step",), tensor)])
def test_a_copy_is_made_again_if_its_tensor_moves(copy):
    data, move = movable(steps(0, 3))
    moves = [move]

    class MovesOnceItIsAnArray(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, np.ndarray) and moves:
                moves.pop()()
            return result

    with MovesOnceItIsAnArray():
        assert copy(data["step"]).tolist() == [0, 1, 2]
    assert not moves
