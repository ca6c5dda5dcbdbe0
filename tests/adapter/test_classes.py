"""Rows come back in the class that they were written in, and never in another of the same name."""

import collections
import copy
import multiprocessing
import pickle
import sys
import uuid

import pytest
import torch
from tensordict import TensorClass, TensorDict, tensorclass
from torchrl.data import LazyMemmapStorage, ReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage, SchemaError, StorageFullError

pytestmark = pytest.mark.usefixtures("cleaned_up")
ROWS = torch.arange(3)
Pair = collections.namedtuple("Pair", "first second")


def new_tensorclass(name, fields="first second", **defaults):
    annotations = dict.fromkeys([*fields.split(), *defaults], torch.Tensor)
    members = {"__annotations__": annotations, "__module__": __name__, **defaults}
    return tensorclass(type(name, (), members))


def new_named_tuple(name, fields="first second"):
    return collections.namedtuple(name, fields)


@pytest.fixture(params=[new_tensorclass, new_named_tuple])
def new_class(request):
    return request.param


@pytest.fixture
def name():
    """No class of another test has it."""
    return f"Step{uuid.uuid4().hex}"


def rows_of(kind, first=ROWS, second=-ROWS):
    return kind(first, second) if issubclass(kind, tuple) else kind(first, second, batch_size=[3])


def buffer(data=None, **options):
    rb = ReplayBuffer(storage=SafeMemmapStorage(10, **options))
    if data is not None:
        rb.extend(data)
    return rb


def class_in(rb):
    (kind,) = {type(rb[index]) for index in (ROWS, slice(None), 0)}
    return kind


def loaded(path, rb=None):
    rb = buffer() if rb is None else rb
    rb.loads(path)
    return rb


def plain(kind):
    return tuple if issubclass(kind, tuple) else TensorDict


def test_each_buffer_and_its_copies_keep_their_own(new_class, name):
    kinds = [new_class(name), new_class(name)]
    buffers = [buffer(rows_of(kind)) for kind in kinds]
    assert list(map(class_in, buffers)) == kinds
    assert list(map(class_in, copy.deepcopy(buffers))) == kinds
    assert list(map(class_in, pickle.loads(pickle.dumps(buffers)))) == kinds


def test_several_of_one_name_may_be_in_one_row(new_class, name):
    outer, left, right = (new_class(name) for _ in range(3))
    read = buffer(rows_of(outer, rows_of(left), rows_of(right)))[ROWS]
    assert (type(read), type(read.first), type(read.second)) == (outer, left, right)
    assert read.second.second.tolist() == [0, -1, -2]


def test_a_class_that_is_defined_again_answers_only_for_loads(
    new_class, name, tmp_path, monkeypatch
):
    old, new = new_class(name), new_class(name)
    monkeypatch.setattr(sys.modules[__name__], name, old, raising=False)
    rb = buffer(rows_of(old))
    twin = copy.deepcopy(rb)
    rbstorage.save(rb, tmp_path / "saved")
    monkeypatch.setattr(sys.modules[__name__], name, new)
    rb.extend(rows_of(new))
    assert [class_in(each) for each in (rb, twin, loaded(tmp_path / "saved"))] == [old, old, new]


def test_a_local_class_is_found_for_as_long_as_it_is_the_only_one(new_class, name, tmp_path):
    kind = new_class(name)
    rb = buffer(rows_of(kind), scratch_dir=tmp_path / "run")
    rbstorage.save(rb, saved := tmp_path / "saved")
    rb.storage.close()
    unlike = new_class(name, "first other")
    rbstorage.resume(resumed := buffer(scratch_dir=tmp_path / "run"))
    with (opened := rbstorage.open(saved)).storage as storage:
        assert [class_in(each) for each in (resumed, loaded(saved), storage)] == [kind] * 3
    assert len(opened) == 3

    twin, rb = new_class(name), loaded(saved)
    assert class_in(rb) is plain(kind)
    rb.extend(rows_of(twin))
    assert class_in(rb) is twin is not unlike


def test_a_subclass_of_tensorclass_that_a_function_defines_is_found(tmp_path):
    class Step(TensorClass):
        first: torch.Tensor
        second: torch.Tensor

    rbstorage.save(buffer(rows_of(Step)), tmp_path / "saved")
    assert class_in(loaded(tmp_path / "saved")) is Step


@pytest.mark.parametrize(
    ("new_class", "fields", "defaults", "is_used"),
    [
        (new_named_tuple, "second first", {}, False),
        (new_named_tuple, "first second third", {}, False),
        (new_tensorclass, "first other", {}, False),
        (new_tensorclass, "first second third", {}, False),
        (new_tensorclass, "second first", {}, True),
        (new_tensorclass, "first second", {"third": None}, True),
    ],
)
def test_a_changed_class_is_used_only_if_it_suits_the_keys(
    new_class, fields, defaults, is_used, name, tmp_path, monkeypatch
):
    # With two of the old class alive, the search by name cannot answer with either.
    old = [new_class(name), new_class(name)]
    rbstorage.save(buffer(rows_of(old[0])), tmp_path / "saved")
    new = new_class(name, fields, **defaults)
    monkeypatch.setattr(sys.modules[__name__], name, new, raising=False)
    assert class_in(loaded(tmp_path / "saved")) is (new if is_used else plain(new))


def test_a_class_that_gains_a_field_in_mid_run_takes_over(name):
    rb, wider = buffer(rows_of(new_tensorclass(name))), new_tensorclass(name, "first second third")
    with pytest.warns(rbstorage.StorageWarning, match='"third" first appeared'):
        rb.extend(wider(ROWS, ROWS, ROWS, batch_size=[3]))
    assert class_in(rb) is wider


def test_a_refused_first_write_leaves_no_class(new_class, name):
    rb, kind = buffer(disk_budget="1MB", ram_budget=0), new_class(name)
    with pytest.raises(StorageFullError):
        rb.extend(rows_of(new_class(name), torch.zeros(3, 10**5)))
    rb.extend(rows_of(kind))
    assert class_in(rb) is kind


def test_a_named_tuple_with_its_fields_in_another_order_is_refused():
    swapped = new_named_tuple("Pair", "second first")
    with pytest.raises(SchemaError, match=r"fields \('second', 'first'\)"):
        buffer(rows_of(Pair)).extend(rows_of(swapped))
    with pytest.raises(SchemaError, match=r"fields \('second', 'first'\)"):
        buffer([Pair(1, 2), swapped(2, 1)])


def test_a_stock_checkpoint_of_named_tuples_takes_the_storages_own(name, tmp_path):
    kind, other = new_named_tuple(name), new_named_tuple(name)
    stock = ReplayBuffer(storage=LazyMemmapStorage(10))
    stock.extend({"0": ROWS, "1": ROWS})
    stock.dumps(tmp_path)
    assert class_in(loaded(tmp_path, buffer(rows_of(kind)))) is kind is not other


def report_classes(storages, pipe):
    reads = [storage[0] for storage in storages]
    pipe.send([(id(type(read)), type(read) is Pair, type(read) is tuple) for read in reads])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_never_gets_another_class(method):
    kinds = [Pair, new_named_tuple("Pair"), new_named_tuple("Pair", "left right")]
    buffers = [buffer(rows_of(kind)) for kind in kinds]
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    worker = context.Process(target=report_classes, args=([rb.storage for rb in buffers], theirs))
    worker.start()
    theirs.close()
    ids, are_pairs, are_plain = zip(*ours.recv(), strict=True)
    worker.join()
    assert are_pairs == (True, False, False)
    # A spawned worker has only the classes that its imports define.
    assert ids == tuple(map(id, kinds)) if method == "fork" else are_plain == (False, True, True)
