"""LazyRows against a dense twin that gets the same operations."""

import contextlib
import copy
import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.envs import ToTensorImage

from rbstorage.adapter.view.lazy_rows import LazyRows, lazy_rows
from rbstorage.adapter.view.windows import RowSource

T = torch.tensor


class CountingRows(RowSource):
    key = '"pixels"'

    def __init__(self, values):
        self.values, self.dtype, self.row_shape = values, values.dtype, tuple(values.shape[1:])
        self.rows_read = self.rows_written = 0

    def read(self, rows):
        assert rows.dtype == np.int64 and rows.ndim == 1 and (rows >= 0).all()
        self.rows_read += len(rows)
        return self.values[torch.from_numpy(rows)].contiguous()

    def write(self, rows, values):
        assert type(values) is torch.Tensor and values.shape == (len(rows), *self.row_shape)
        self.rows_written += len(rows)
        self.values[torch.from_numpy(rows)] = values.detach()


def twins(lead_shape=(6, 5), row_shape=(2, 4, 3), dtype=torch.int32):
    shape = (*lead_shape, *row_shape)
    dense = torch.arange(math.prod(shape)).reshape(shape).to(dtype).clone()
    source = CountingRows(dense.reshape(-1, *row_shape).clone())
    return lazy_rows(source, lead_shape), dense, source


def assert_same(got, expected):
    got = got.materialize() if isinstance(got, LazyRows) else got
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(params=[contextlib.nullcontext, torch.inference_mode])
def mode(request):
    return request.param


@pytest.mark.parametrize(
    ("view", "row_count"),
    [
        (lambda x: x[1:5:2, 3], 2),
        (lambda x: x[2, 3, 1, ..., 0], 1),
        (lambda x: x.permute(4, 1, 2, 0, 3)[:, 0], 6),
        (lambda x: x.flatten(0, 1)[7:9].reshape(2, -1), 2),
        (lambda x: x.view(-1)[20:50], 3),
        (lambda x: x[0, 0].expand(9, 2, 4, 3).unsqueeze(0), 1),
        (lambda x: x.detach().contiguous().unbind(1)[2].split(4)[1], 2),
        (lambda x: x.view(torch.uint8)[1], 5),
        (lambda x: x[0].unfold(0, 3, 1), 5),
        (lambda x: x[:0], 0),
        (lambda x: x[1].unsqueeze_(0).transpose_(0, 2).squeeze_(), 5),
        (lambda x: x.unsafe_chunk(2)[1], 15),
    ],
)
def test_views_read_nothing_and_then_only_their_rows(view, row_count, mode):
    lazy, dense, source = twins()
    with mode():
        lazy = view(lazy)
        assert isinstance(lazy, LazyRows) and '"pixels"' in repr(lazy)
        assert_same(torch.zeros_like(lazy), torch.zeros_like(view(dense)))
        assert source.rows_read == 0
        assert_same(lazy, view(dense))
    assert source.rows_read == row_count


def test_a_view_does_not_depend_on_the_capacity():
    _, dense, source = twins((4,))
    assert_same(lazy_rows(source, (10**15,))[:][T([3, 1])], dense[[3, 1]])


@pytest.mark.parametrize(
    ("read", "row_count"),
    [
        (lambda x: x[T([4, -2, 0])], 15),
        (lambda x: x[:, :, 0][T([4, -2, 0])], 10),
        (lambda x: x[:, T([[1], [3]])], 12),
        (lambda x: x[T([0, 5]), T([4, -1])], 2),
        (lambda x: x[T([1, 1]), :, T([0, 1])], 5),
        (lambda x: x[torch.eye(6, 5, dtype=torch.bool)], 5),
        (lambda x: x.transpose(0, 1)[np.array([2])], 6),
        (lambda x: x[T([], dtype=torch.long)], 0),
        (lambda x: x.index_select(1, T([4, 4])), 12),
        (lambda x: x.gather(0, torch.full((2, 5, 2, 4, 3), 3)), 5),
    ],
)
def test_indexing_reads_only_the_chosen_rows(read, row_count, mode):
    lazy, dense, source = twins()
    with mode():
        got = read(lazy)
    assert type(got) is torch.Tensor and source.rows_read == row_count
    assert_same(got, read(dense))


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: x[T([6])],
        lambda x: x[:, T([-6])],
        lambda x: x[T([0, 1]), T([0, 1, 2])],
        lambda x: x[T([True, False])],
        lambda x: x[T([0.5])],
        lambda x: x.__setitem__(T([0, 6]), 1),
        lambda x: x.__setitem__(T([0, 1]), torch.zeros(7, dtype=x.dtype)),
        lambda x: x.index_select(0, T([-1])),
        lambda x: x.gather(0, torch.full((1, 1, 1, 1, 1), 6)),
        lambda x: x[0].expand(2, 5, 2, 4, 3).add_(1),
        lambda x: x.as_strided((31, 24), (24, 1)),
    ],
)
def test_bad_input_fails_as_on_a_dense_tensor(bad):
    lazy, dense, source = twins()
    with pytest.raises((IndexError, RuntimeError)) as expected:
        bad(dense)
    with pytest.raises(expected.type):
        bad(lazy)
    assert source.rows_written == 0


@pytest.mark.parametrize(
    ("write", "rows_read", "rows_written"),
    [
        (lambda x: x[1].copy_(T(7)), 0, 5),
        (lambda x: x.transpose(0, 1)[2].zero_(), 0, 6),
        (lambda x: x[1, 2, 0].fill_(9), 1, 1),
        (lambda x: x[1].add_(x[2]), 10, 5),
        (lambda x: x[1].apply_(lambda value: value + 1), 5, 5),
        (lambda x: x.view(-1)[20:30].neg_(), 2, 2),
        (lambda x: x.__setitem__((T([0, -1]), T([1, 1])), 3), 0, 2),
        (lambda x: x.__setitem__((T([1, 1]), 0, T([0, 1])), 3), 1, 1),
        (lambda x: x.index_put_((T([2, 2]),), T(1, dtype=x.dtype), accumulate=True), 5, 5),
        (lambda x: torch.add(x[0], 1, out=x[3]), 10, 5),
        (lambda x: torch._foreach_copy_([x[0, 0, 0], x[0, 0, 1]], [x[1, 1, 1], x[2, 2, 0]]), 4, 2),
    ],
)
def test_writes_reach_the_source(write, rows_read, rows_written, mode):
    lazy, dense, source = twins()
    with mode():
        write(lazy)
    write(dense)
    assert (source.rows_read, source.rows_written) == (rows_read, rows_written)
    assert_same(lazy, dense)


def draw_view(draw, x):
    dim, other = (draw(st.integers(0, x.ndim - 1)) for _ in range(2))
    size, step = x.shape[dim], draw(st.integers(1, 3))
    start = draw(st.integers(0, size - 1))
    views = [
        lambda x: x[(slice(None),) * dim + (slice(start, None, step),)],
        lambda x: x.narrow(dim, 0, start + 1),
        lambda x: x.select(dim, start) if x.ndim > 1 else x,
        lambda x: x.transpose(dim, other),
        lambda x: x.flatten(min(dim, other), max(dim, other)),
        lambda x: x.unflatten(dim, (2, -1)) if size % 2 == 0 else x.unsqueeze(dim),
        lambda x: x.unfold(dim, min(size, 2), step),
        lambda x: x.diagonal(0, dim, other) if dim != other else x.movedim(dim, -1),
    ]
    return draw(st.sampled_from(views))


def draw_index(draw, x):
    count = draw(st.integers(0, 3))
    if draw(st.integers(0, 4)) == 0:
        shape = x.shape[: count + 1]
        return torch.arange(shape.numel()).reshape(shape) % draw(st.integers(1, 4)) == 0
    index = []
    for size in x.shape[: draw(st.integers(1, 4))]:
        numbers = st.lists(st.integers(-size, size - 1), min_size=count, max_size=count)
        index.append(T(draw(numbers), dtype=torch.long) if draw(st.booleans()) else slice(None))
    return tuple(index)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_chains_agree_with_a_dense_tensor(data):
    draw = data.draw
    shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3).map(tuple)
    lazy_root, dense_root, _ = twins(draw(shapes), draw(shapes))
    lazy, dense = lazy_root, dense_root
    for _ in range(draw(st.integers(1, 5))):
        view = draw_view(draw, dense)
        lazy, dense = view(lazy), view(dense)
        assert_same(lazy, dense)
        index = draw_index(draw, dense)
        assert_same(lazy[index], dense[index])
        # New values depend on the old alone, so the order among duplicates cannot matter.
        lazy[index] = dense[index] = dense[index] * 3 + 1
        if draw(st.integers(0, 5)) == 0:
            lazy[-1:] = dense[-1:] = 5
        assert_same(lazy_root, dense_root)


def through_torch_save(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "export",
    [
        copy.deepcopy,
        through_torch_save,
        torch.from_dlpack,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: pickle.loads(ForkingPickler.dumps(x)),
        lambda x: T(x.numpy()),
        lambda x: torch.from_numpy(np.array(x)),
        lambda x: T(x.tolist(), dtype=x.dtype),
        lambda x: x.share_memory_().clone(),
    ],
)
def test_exports_are_plain_tensors(export):
    lazy, dense, _ = twins()
    got = export(lazy[1:3, :, 1])
    assert type(got) is torch.Tensor
    assert_same(got, dense[1:3, :, 1])


def test_numpy_refuses_a_write_that_would_be_lost():
    with pytest.raises(ValueError, match="read-only"):
        twins()[0].numpy()[0] = 1


@pytest.mark.parametrize(
    "action",
    [
        torch.to_dlpack,
        lambda x: x.data_ptr(),
        lambda x: x.untyped_storage().tolist(),
        lambda x: x.resize_(3),
        lambda x: x.set_(x.clone()),
        lambda x: x.clone().set_(x),
        lambda x: setattr(x, "data", x.clone()),
        lambda x: torch.add(x[0], 1, out=x[:0]),
        lambda x: torch._foreach_add_([x[0], x[0]], 1),
    ],
)
def test_what_needs_real_memory_is_refused(action):
    lazy, dense, _ = twins()
    with pytest.raises(RuntimeError, match=r'"pixels".*clone'):
        action(lazy)
    assert_same(lazy, dense)


def test_modules_train_on_it():
    lazy, dense, _ = twins((6,), dtype=torch.float32)
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.Linear(2, 1))
    grads = [torch.autograd.grad(net(x[1:4]).sum(), list(net.parameters())) for x in (lazy, dense)]
    torch.testing.assert_close(*grads)


def batch(pixels):
    return TensorDict(pixels=pixels, step=torch.zeros(6, 5), batch_size=[6, 5]).lock_()


@pytest.mark.parametrize(
    "use",
    [
        lambda td, path: td.set_("pixels", td["pixels"] + 1),
        lambda td, path: td.set_at_("pixels", td["pixels"][:2] + 1, T([4, 2])),
        lambda td, path: td.update_(td.apply(lambda x: x + 1)),
        lambda td, path: td.__setitem__(T([3, 0]), td[1:3].clone()) or td,
        lambda td, path: td[0].copy_(td[1]),
        lambda td, path: td.clone().zero_(),
        lambda td, path: td.to_tensordict(),
        lambda td, path: td.transpose(0, 1).contiguous().flatten(),
        lambda td, path: td.memmap(path, copy_existing=True).to_tensordict(),
        lambda td, path: td.consolidate(),
        lambda td, path: td.state_dict(),
        lambda td, path: torch.stack([td, td], 1),
        lambda td, path: torch.cat([td[:1], td[4:]]),
        lambda td, path: pickle.loads(pickle.dumps(td)),
        lambda td, path: ToTensorImage()(td[1:3].copy()),
    ],
)
def test_tensordict_treats_it_as_a_tensor(use, tmp_path):
    lazy, dense, source = twins(dtype=torch.uint8)
    assert "pixels" in repr(batch(lazy)[:]) and source.rows_read == 0
    got, expected = use(batch(lazy), tmp_path / "lazy"), use(batch(dense), tmp_path / "dense")
    assert_same(got["pixels"], expected["pixels"])
    assert_same(lazy, dense)
