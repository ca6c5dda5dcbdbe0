"""Non-tensor values read back with the types that were written, and released texts unchanged."""

import collections
import json

import pytest
import torch
import torchrl.data
from hypothesis import example, given
from hypothesis import strategies as st
from tensordict import NonTensorData, TensorDict
from torchrl.data import ReplayBuffer

from rbstorage import SafeMemmapStorage, SchemaError
from rbstorage.adapter.tree.json_values import decode_value, encode_values
from rbstorage.format.paths import SNAPSHOT_DIR
from tests.format import plain_reader

TEXTS = st.text('[]\t"\\,a\u00e9', max_size=6)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXTS


def values(*sequences):
    def containers(inner):
        lists = st.lists(inner, max_size=3)
        return st.one_of(st.dictionaries(TEXTS, inner, max_size=3), *map(lists.map, sequences))

    return st.recursive(SCALARS, containers, max_leaves=10)


def encoded(value):
    return encode_values(("key",), [value], ()).item()


def row(value):
    return TensorDict(x=torch.ones(()), info=NonTensorData(value))


@given(values(list, tuple))
@example(["[\t", ("\\", [()]), {"[": ('"[',)}])
def test_any_value_round_trips_and_is_json(value):
    text = encoded(value)
    assert repr(decode_value(text)) == repr(value)
    assert repr(plain_reader.read_value(text or b"null")) == repr(value)
    assert json.dumps(json.loads(text or b"null")) == json.dumps(value)


@given(values(list).filter(lambda value: value is not None))
@example({"__tuple__": ["[\t1]"]})
def test_a_value_without_tuples_has_the_text_of_the_first_release(value):
    released = json.dumps(value).encode()
    assert encoded(value) == released
    assert repr(decode_value(released)) == repr(value)


@pytest.mark.filterwarnings("ignore:.*they are in RAM:rbstorage.StorageWarning")
def test_tuples_and_lists_stay_apart_in_batches_views_and_checkpoints(make_storage, tmp_path):
    written = [(1, 2), [1, 2], (), {"a": [(None, "b")]}]
    rb, restored = ReplayBuffer(storage=make_storage(10)), ReplayBuffer(storage=make_storage(10))
    for value in written:
        rb.add(row(value))
    rb.dumps(tmp_path)
    restored.loads(tmp_path)
    for rows in (rb[torch.arange(4)], rb[:], restored[:]):
        assert [rows[at]["info"] for at in range(4)] == written
    assert plain_reader.read(tmp_path / "storage" / SNAPSHOT_DIR)["info",] == written


@pytest.mark.parametrize(
    ("value", "found"),
    [
        (collections.namedtuple("Point", "x")(1), "a Point"),
        ((1, [torch.float32]), "a dtype"),
        (({1: 2},), "a dict with a key of type int"),
    ],
)
def test_what_would_read_back_as_another_type_is_refused(value, found):
    with (
        SafeMemmapStorage(10) as storage,
        pytest.raises(SchemaError, match=f'"info" holds {found}'),
    ):
        storage.set(0, row(value))


@pytest.mark.skipif(not hasattr(torchrl.data, "VideoClipRef"), reason="no VideoClipRef in torchrl")
def test_video_references_keep_their_files_and_frames():
    with SafeMemmapStorage(10) as storage:
        rb = ReplayBuffer(storage=storage)
        for name in ("a.mp4", "b.mp4"):
            clip = torchrl.data.VideoClipRef(name, frame_index=torch.arange(3))
            rb.extend(TensorDict(camera=clip, batch_size=[3]))
        same_file, mixed = rb[torch.tensor([4, 5])]["camera"], rb[torch.tensor([2, 3])]["camera"]
        assert type(same_file) is torchrl.data.VideoClipRef
        assert (same_file.sources, same_file.frame_index.tolist()) == (("b.mp4",), [1, 2])
        assert [mixed[at].sources for at in range(2)] == [("a.mp4",), ("b.mp4",)]
