"""Text in a view is read on demand, stored when it is set, and never that of another moment."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorClass, TensorDict, lazy_stack
from torch.utils._pytree import tree_map_only
from torchrl.data import (
    LazyTensorStorage,
    ReplayBuffer,
    SliceSampler,
    TensorStorageCheckpointer,
)

from rbstorage import SafeMemmapStorage, SchemaError
from rbstorage.pool.reader import KindReader


class Step(TensorClass):
    number: torch.Tensor
    task: str


def text(words):
    return NonTensorStack(*(text(each) if isinstance(each, list) else each for each in words))


def flat(words, number=0.0):
    task = text(words)
    return TensorDict(task=task, number=torch.full(task.shape, number), batch_size=task.shape)


def step(words, number=0.0):
    return Step(**dict(flat(words, number).items()), batch_size=[len(words)])


def under_info(inner):
    return TensorDict(info=inner, number=torch.zeros(len(inner)), batch_size=[len(inner)])


def pairs(words):
    return [[word, word * 2] for word in words]


def unlike_agents(words, number=0.0):
    agents = [flat([pair[agent] for pair in pairs(words)], number) for agent in range(2)]
    agents[1]["own"] = torch.zeros(len(words))
    return lazy_stack(agents, 1)


INFO_TASK = ("info", "task")
# How to make rows from words, and the key of the text.
ROOTS = {
    "flat": (flat, "task"),
    "nested": (lambda *args: under_info(flat(*args)), INFO_TASK),
    "tensorclass": (step, "task"),
    "nested tensorclass": (lambda *args: under_info(step(*args)), INFO_TASK),
    "agents": (lambda words, *args: under_info(flat(pairs(words), *args)), INFO_TASK),
    "unlike agents": (lambda *args: under_info(unlike_agents(*args)), INFO_TASK),
}
each_root = pytest.mark.parametrize(("make", "key"), ROOTS.values(), ids=ROOTS)
varied_or_not = pytest.mark.parametrize("words", ["abcd", "aaaa"])


def words_in(data, key="task"):
    *parents, name = (key,) if isinstance(key, str) else key
    for parent in parents:
        data = data.get(parent)
    return (data._tensordict if isinstance(data, Step) else data).get(name).tolist()


def stored(rb):
    """The rows, read without a view."""
    return rb.storage[torch.arange(len(rb))]


@pytest.fixture
def empty():
    with SafeMemmapStorage(6) as storage:
        yield ReplayBuffer(storage=storage)


@pytest.fixture
def rb(empty):
    empty.extend(under_info(flat("abc")))
    return empty


@pytest.fixture
def texts_read(monkeypatch):
    counts, read = [], KindReader.texts

    def counting(self, ids):
        counts.append(len(ids))
        return read(self, ids)

    monkeypatch.setattr(KindReader, "texts", counting)
    return counts


def numbered(count):
    return [f"row {row}" for row in range(count)]


@each_root
def test_a_view_reads_the_text_of_the_rows_that_are_used(make, key, texts_read):
    with SafeMemmapStorage(200) as storage:
        rb, rows = ReplayBuffer(storage=storage), make(numbered(200))
        rb.extend(rows)
        rb.set_("number", torch.ones(200))
        rb.update_({"number": torch.zeros(200)})
        part = storage[:].unlock_()[100:].exclude("number").unsqueeze(0)[0].split(4)[1]
        assert not texts_read
        assert words_in(part, key) == words_in(rows[104:108], key)
        assert words_in(storage[:][[7, 3]], key) == words_in(rows[[7, 3]], key)
        assert 6 <= sum(texts_read) <= 12


@pytest.mark.parametrize("root", ["flat", "nested", "two axes", "dict"])
def test_a_slice_sampler_reads_text_in_proportion_to_the_batch(root, texts_read):
    rows = flat(numbered(400))
    if root == "nested":
        rows = under_info(rows)
    elif root == "two axes":
        rows = flat([numbered(200)] * 2).refine_names(None, "time")
    rows["episode"] = torch.arange(400).view(rows.shape) // 20
    with SafeMemmapStorage(400, ndim=rows.ndim) as storage:
        sampler = SliceSampler(num_slices=2, traj_key="episode")
        rb = ReplayBuffer(storage=storage, sampler=sampler)
        if root == "dict":
            rb.extend([{"task": row["task"], "episode": row["episode"]} for row in rows])
            assert len(storage[:]["episode"]) == 400
            assert storage[8:16]["task"].tolist() == numbered(16)[8:]
        else:
            rb.extend(rows)
            assert len(rb.sample(8)) == 8
        assert 8 <= sum(texts_read) <= 24


DERIVED = {
    "whole": lambda data: data,
    "slice": lambda data: data[1:3],
    "row": lambda data: data[2],
    "list": lambda data: data[[3, 0]],
    "split": lambda data: data.split(2)[1],
    "unbind": lambda data: data.unbind(0)[3],
    "clone": lambda data: data.clone(),
    "pickle": lambda data: pickle.loads(pickle.dumps(data)),
    "cat": lambda data: torch.cat([data, data]),
}


@each_root
@varied_or_not
def test_a_view_reads_as_the_rows_that_were_written(empty, make, key, words):
    empty.extend(make(words))
    for name, derive in DERIVED.items():
        assert words_in(derive(empty[:]), key) == words_in(derive(make(words)), key), name
    empty.extend(empty[1:3])
    assert words_in(stored(empty), key) == words_in(make(words + words[1:3]), key)


def test_text_is_a_list_even_while_every_row_has_the_same(empty):
    empty.extend(flat("aaaa"))
    view = empty[:]
    assert empty["task"] == view["task"] == view.clone()["task"] == list("aaaa")
    empty[3] = TensorDict(task="b")
    assert empty["task"] == view["task"] == view.to_dict()["task"] == list("aaab")
    assert view[1:3]["task"] == ["a", "a"]
    assert repr(view.get("task")) == repr(stored(empty).get("task"))


def test_a_pytree_key_that_is_always_none_is_none(empty):
    empty.extend([{"never": None, "late": word} for word in (None, None, "c")])
    assert empty[:]["never"] is None
    assert empty[:]["late"].tolist() == [None, None, "c"]


# Each turns the middle two of four rows into those of `new`, which has the others as they were.
WRITES = {
    "set_": lambda rb, key, new: rb.set_(key, leaf(new, key)),
    "set_at_": lambda rb, key, new: rb.set_at_(key, leaf(new[1:3], key), torch.tensor([1, 2])),
    "update_": lambda rb, key, new: rb.update_(new),
    "slice set_": lambda rb, key, new: rb.storage[1:3].set_(key, leaf(new[1:3], key)),
    "slice update_": lambda rb, key, new: rb.storage[1:3].update_(new[1:3]),
    "slice of a slice": lambda rb, key, new: rb.storage[1:][:2].copy_(new[1:3]),
    "item": lambda rb, key, new: rb.storage[:].__setitem__(slice(1, 3), new[1:3]),
    "rows": lambda rb, key, new: [rb.storage[:][row].update_(new[row]) for row in (1, 2)],
    "split": lambda rb, key, new: rb.storage[1:].split(2)[0].update_(new[1:3]),
}


def leaf(data, key):
    return text(words_in(data, key))


@each_root
@varied_or_not
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_text_written_through_a_view_is_stored(empty, make, key, words, write):
    empty.extend(make(words))
    kept, new = empty[:], make(f"{words[0]}xy{words[3]}")
    assert words_in(kept, key) != words_in(new, key)
    write(empty, key, new)
    for rows in (stored(empty), empty[:], kept):
        assert words_in(rows, key) == words_in(new, key)


@varied_or_not
@pytest.mark.parametrize(
    "write",
    [
        lambda rb: rb.set_at_("info", flat("xy", 1.0), slice(1, 3)),
        lambda rb: rb.set_at_(INFO_TASK, NonTensorData("x"), 1),
        lambda rb: rb.storage[:]["info"].set_("task", text("wxyz")),
        lambda rb: rb.update_(under_info(flat("wxyz", 1.0)), keys_to_update=["number"]),
        lambda rb: rb.storage[:].update_at_(under_info(flat("xy", 1.0)), slice(1, 3)),
        lambda rb: rb.storage[:].update(under_info(flat("wxyz", 1.0)), inplace=True),
    ],
)
def test_writes_end_as_on_the_stock_storage(empty, words, write):
    stock = ReplayBuffer(storage=LazyTensorStorage(4))
    for each in (stock, empty):
        each.extend(under_info(flat(words)))
        write(each)
    assert words_in(stored(empty), INFO_TASK) == words_in(stored(stock), INFO_TASK)
    assert torch.equal(stored(empty)["info", "number"], stored(stock)["info", "number"])


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda rb: rb.storage[1:2].set_(INFO_TASK, "x"), "axc"),
        (lambda rb: rb.set_("info", flat("xyz")), "xyz"),
        (lambda rb: rb.set_at_(INFO_TASK, text("xy"), torch.tensor([True, False, True])), "xby"),
        (lambda rb: rb[:].unlock_().select(INFO_TASK, inplace=True).set_(INFO_TASK, "x"), "xxx"),
        (lambda rb: torch.stack(list(flat("xy")), out=rb.storage[1:]["info"]), "axy"),
        (lambda rb: rb.storage[:].detach().set_at_(INFO_TASK, "x", 0), "xbc"),
        (lambda rb: rb.set_(INFO_TASK, ["x", "y", "z"]), "xyz"),
        (lambda rb: rb.set_at_(INFO_TASK, "x", np.array([0, 2])), "xbx"),
        (lambda rb: rb.update_({"info": {"task": "x"}, "number": torch.ones(3)}), "xxx"),
        (lambda rb: rb.update_({"info": flat("xyz")}, keys_to_update=[INFO_TASK]), "xyz"),
        (lambda rb: rb.update_({"info": flat("xyz")}, keys_to_update=["info"]), "xyz"),
        (lambda rb: rb.storage[:].update_(info=flat("xyz")), "xyz"),
        (lambda rb: rb.storage[:].select(INFO_TASK).set_at_(INFO_TASK, "x", 0), "xbc"),
        (lambda rb: rb.storage[:].flatten_keys().set_at_("info.task", "x", 0), "xbc"),
        (
            lambda rb: rb.storage[1:].update_(rb.storage[:2].exclude("number", ("info", "number"))),
            "aab",
        ),
    ],
)
def test_other_ways_to_give_text(rb, write, words):
    write(rb)
    assert stored(rb)[INFO_TASK] == list(words)


def test_text_is_stored_along_two_axes():
    with SafeMemmapStorage(8, ndim=2) as storage:
        rb = ReplayBuffer(storage=storage)
        rb.extend(flat([list("abc"), list("def")]))
        rb[:][1, 1:].set_("task", text("xy"))
        rb.set_at_("task", "z", (0, 0))
        assert rb[:]["task"] == [list("zbc"), list("dxy")]
        assert storage[torch.tensor([2]), torch.tensor([1])]["task"] == ["y"]


def test_an_empty_slice_of_agents_has_no_text(empty):
    empty.extend(under_info(flat(pairs("aa"))))
    assert empty[:0][INFO_TASK] == []


def test_one_agent_of_a_row_is_stored_alone(empty):
    empty.extend(under_info(flat(pairs("ab"))))
    empty[:]["info"][:, 1].set_("task", text("xy"))
    assert words_in(stored(empty), INFO_TASK) == [["a", "x"], ["b", "y"]]


@pytest.mark.parametrize(
    ("value", "message"),
    [(NonTensorData(object()), "holds a object"), (text("xy"), r"was given text of shape \(2,\)")],
)
def test_text_that_is_refused_changes_no_key(rb, value, message):
    with pytest.raises(SchemaError, match=rf'\("info", "task"\) {message}'):
        rb.update_({"number": torch.ones(3), "info": {"task": value}})
    assert stored(rb)[INFO_TASK] == list("abc")
    assert not stored(rb)["number"].any()


@pytest.mark.parametrize(
    ("words", "write"),
    [
        ("abc", lambda rb: rb["task"].__setitem__(0, "x")),
        ("abc", lambda rb: rb[:].get("task").__setitem__(0, "x")),
        ("abc", lambda rb: rb[:].get("task")[1:].update_(text("xy"))),
        ("abc", lambda rb: rb[:].get("task")[1].update_(NonTensorData("x"))),
        ("abc", lambda rb: torch.cat([flat("x"), flat("yz")], out=rb.storage[0:])),
        ("aaa", lambda rb: rb[:].split_keys(["task"])[0].set_at_("task", NonTensorData("x"), 1)),
        ("aaa", lambda rb: rb[:].get("task").update_(NonTensorData("x", batch_size=[3]))),
    ],
)
def test_text_taken_out_of_a_view_refuses_writes(empty, words, write):
    empty.extend(flat(words))
    with pytest.raises(SchemaError, match=r'"task" is text that was taken out.*set_at_'):
        write(empty)
    assert words_in(empty[:]) == list(words)


COPIES = [
    lambda view: view.clone(),
    lambda view: view[[0, 1, 2]],
    lambda view: view.to_tensordict(),
    lambda view: view.apply(torch.clone),
    lambda view: torch.cat([view, view]),
    lambda view: pickle.loads(pickle.dumps(view)),
    copy.deepcopy,
]


@varied_or_not
@pytest.mark.parametrize("make_copy", COPIES)
def test_a_copy_of_a_view_is_plain_and_its_own(empty, words, make_copy):
    empty.extend(under_info(flat(words)))
    view = empty[:]
    own = make_copy(view)
    assert type(own) is type(own["info"]) is TensorDict
    own.unlock_().set_at_(INFO_TASK, NonTensorData("x"), 0)
    assert words_in(view, INFO_TASK) == list(words)
    empty.set_(INFO_TASK, "y")
    assert words_in(own, INFO_TASK)[:3] == ["x", *words[1:3]]


@pytest.mark.parametrize(
    "make_copy",
    [
        lambda view: torch.stack([view, view])[1],
        lambda view: view.expand(2, 3).reshape(-1),
        lambda view: view.consolidate(),
        lambda view: pickle.loads(ForkingPickler.dumps(view.consolidate(metadata=True))),
    ],
)
def test_text_is_copied_whenever_the_tensors_are(rb, make_copy):
    own = make_copy(rb[:])
    rb.empty()
    assert words_in(own, INFO_TASK)[:3] == list("abc")


@varied_or_not
@pytest.mark.parametrize("event", ["empty", "loads", "close"])
@pytest.mark.parametrize("is_pytree", [False, True])
def test_a_kept_view_raises_once_its_rows_are_gone(empty, words, event, is_pytree, tmp_path):
    empty.extend([{"task": word} for word in words] if is_pytree else flat(words))
    view = empty.storage[1:]
    assert view.get("task").tolist() == list(words[1:])
    empty.storage.dumps(tmp_path)
    if event == "loads":
        empty.storage.loads(tmp_path)
    else:
        empty.empty() if event == "empty" else empty.storage.close()
    message = "closed" if event == "close" else '"task" was taken before.*emptied or loaded'
    with pytest.raises(RuntimeError, match=message):
        view.get("task").tolist()
    if not is_pytree:
        with pytest.raises(RuntimeError, match=message):
            view.set_("task", "x")


@varied_or_not
def test_the_stock_checkpointer_restores_text(empty, words, tmp_path):
    empty.storage.checkpointer = TensorStorageCheckpointer()
    empty.extend(under_info(flat(words, 1.0)))
    empty.dumps(tmp_path)
    with SafeMemmapStorage(6) as storage:
        other = ReplayBuffer(storage=storage, checkpointer=TensorStorageCheckpointer())
        other.loads(tmp_path)
        assert stored(other)[INFO_TASK] == list(words)
        assert stored(other)["info", "number"].all()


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


@pytest.mark.parametrize("words", ["abc", "aaa"])
def test_text_set_in_a_tensordict_inside_a_dict_is_stored(words):
    with SafeMemmapStorage(3) as storage:
        storage.set(range(3), {"inner": flat(list(words))})
        storage[1:]["inner"].set_("task", text(["X", "Y"]))
        assert list(storage[torch.arange(3)]["inner"]["task"]) == [words[0], "X", "Y"]
