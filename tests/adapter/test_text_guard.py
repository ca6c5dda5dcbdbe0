"""A view refuses in-place writes to its text, and is otherwise an ordinary tensordict."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorClass, TensorDict
from torch.utils._pytree import tree_map_only
from torchrl.data import ReplayBuffer

from rbstorage import SafeMemmapStorage, SchemaError


class Step(TensorClass):
    number: torch.Tensor
    word: str


def tasks(words):
    return TensorDict(task=NonTensorStack(*words), level=torch.zeros(3), batch_size=[3])


@pytest.fixture
def empty():
    with SafeMemmapStorage(5) as storage:
        yield ReplayBuffer(storage=storage)


@pytest.fixture
def rb(empty):
    empty.extend(TensorDict(info=tasks("abc"), number=torch.zeros(3), batch_size=[3]))
    return empty


@pytest.mark.parametrize(
    "write",
    [
        lambda rb: rb.set_(("info", "task"), NonTensorStack(*"xyz")),
        lambda rb: rb.set_("info", tasks("xyz")),
        lambda rb: rb.set_at_(("info", "task"), NonTensorData("x"), 1),
        lambda rb: rb.update_({"number": torch.ones(3), "info": tasks("xyz")}),
        lambda rb: rb.update_({"info": tasks("xyz")}, keys_to_update=[("info", "task")]),
        lambda rb: rb[:]["info"].set_("task", NonTensorStack(*"xyz")),
        lambda rb: rb[:]["info"].update_(tasks("xyz")),
    ],
)
def test_nested_text_is_refused_and_nothing_is_written(rb, write):
    with pytest.raises(SchemaError, match=r'\("info", "task"\) is text'):
        write(rb)
    assert list(rb[:]["info", "task"]) == list("abc")
    assert not rb[:]["number"].any()


def test_tensors_beside_text_are_written_in_place(rb):
    rb.set_("info", tasks("xyz").exclude("task"))
    rb.set_(("info", "level"), torch.ones(3))
    rb.set_at_("number", torch.tensor(7.0), 1)
    assert rb[1]["info", "level"] == 1 and rb[1]["number"] == 7
    source = TensorDict(info=tasks("xyz"), number=torch.ones(3), batch_size=[3])
    rb.update_(source, keys_to_update=["number"])
    assert rb[1]["info", "task"] == "b" and rb[1]["number"] == 1


def test_text_in_a_tensorclass_is_refused(empty):
    def step(word):
        return Step(number=torch.zeros(3), word=word, batch_size=[3])

    empty.extend(step("a"))
    for write in (
        lambda: empty.set_("word", NonTensorData("x", batch_size=[3])),
        lambda: empty.set_at_("word", NonTensorData("x"), 1),
        lambda: empty.update_(step("x")),
        lambda: empty.update_({"word": "x"}),
    ):
        with pytest.raises(SchemaError, match='"word" is text'):
            write()
    empty.set_("number", torch.ones(3))
    assert (empty[1].word, empty[1].number) == ("a", 1)


@pytest.mark.parametrize(
    "derive",
    [
        lambda view: view.clone(),
        lambda view: view.clone(False),
        lambda view: view[1:],
        lambda view: view.to_tensordict(),
        lambda view: view.consolidate(),
        lambda view: torch.cat([view, view]),
        lambda view: pickle.loads(ForkingPickler.dumps(view.consolidate(metadata=True))),
        lambda view: pickle.loads(pickle.dumps(view)),
        copy.copy,
        copy.deepcopy,
    ],
)
def test_what_is_made_from_a_view_is_a_plain_tensordict(rb, derive):
    derived = derive(rb[:])
    assert type(derived) is type(derived["info"]) is TensorDict
    assert derived[-1]["info", "task"] == "c"


def test_a_saved_view_loads_without_this_package(rb, tmp_path):
    view = rb[:]
    view.memmap(tmp_path)
    assert b"rbstorage" not in pickle.dumps(view) + pickle.dumps(view.state_dict())
    assert not any(b"rbstorage" in path.read_bytes() for path in tmp_path.rglob("meta.json"))


def test_a_view_is_a_pytree(empty):
    empty.extend(TensorDict(word="a", number=torch.zeros(3), batch_size=[3]))
    mapped = tree_map_only(torch.Tensor, lambda leaf: leaf + 1, empty[:])
    assert type(mapped) is TensorDict
    assert mapped["number"].tolist() == [1, 1, 1]
