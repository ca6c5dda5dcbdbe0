"""Unequal shards against one buffer that holds the same rows."""

from functools import partial

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import PrioritizedSampler, PrioritizedSliceSampler, SliceSampler

from rbstorage import SchemaError
from tests.buffers import with_text
from tests.oracle import assert_same, reference, skip_on_torchrl_0_13, steps

# The lengths of the episodes in each shard. The last shard stays empty.
EPISODES = [[9, 3, 12, 6, 10], [5, 11], []]
SLICES = {"end_key": ("next", "done"), "truncated_key": None}
SAMPLERS = {
    "uniform": None,
    "prioritized": partial(PrioritizedSampler, 200, 0.7, 0.6),
    "slices": partial(SliceSampler, slice_len=4, **SLICES),
    "a number of slices": partial(SliceSampler, num_slices=3000, **SLICES),
    "prioritized slices": partial(PrioritizedSliceSampler, 200, 0.7, 0.6, slice_len=4, **SLICES),
}


def episodes(first, lengths):
    rows = TensorDict(step=first + torch.arange(sum(lengths)), batch_size=[sum(lengths)])
    rows["next", "done"] = torch.zeros(len(rows), 1, dtype=torch.bool)
    rows["next", "done"][torch.tensor(lengths).cumsum(0) - 1] = True
    return rows


def priority_of(step):
    """Far higher in the short shard, and lowest in the long one."""
    return 0.2 + step % 7 + 20.0 * (step >= 40)


def assert_alike(ours, theirs, unit, rounds=5):
    drawn = [torch.cat([rb.sample(12_000) for _ in range(rounds)]) for rb in (ours, theirs)]
    counts = [batch["step"][::unit].bincount(minlength=200).double() for batch in drawn]
    assert torch.equal(counts[0] > 0, counts[1] > 0)
    # A two-sample chi-squared test, at about one false alarm in a million.
    terms = ((counts[0] - counts[1]) ** 2 / (counts[0] + counts[1]))[counts[0] > 0]
    assert terms.sum() < len(terms) + 6 * (2 * len(terms)) ** 0.5
    assert (drawn[0]["step"].view(-1, unit).diff() == 1).all()
    if "priority_weight" in drawn[1]:
        weights = torch.zeros(200).index_put(
            [drawn[1]["step"][::unit]], drawn[1]["priority_weight"][::unit]
        )
        expected = weights[drawn[0]["step"][::unit]].repeat_interleave(unit)
        torch.testing.assert_close(drawn[0]["priority_weight"], expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", SAMPLERS)
def test_frequencies_and_weights_are_those_of_one_buffer(sharded, name):
    torch.manual_seed(0)
    make = SAMPLERS[name]
    ours, theirs = sharded(3, 300, sampler=make), reference(200, sampler=make)
    for number, lengths in enumerate(EPISODES[:2]):
        rows = episodes(40 * number, lengths)
        ours.update_priority(
            ours.shards[number].extend(rows) + 100 * number, priority_of(rows["step"])
        )
        theirs.update_priority(theirs.extend(rows), priority_of(rows["step"]))
    assert_alike(ours, theirs, 4 if "slices" in name else 1)


@pytest.mark.parametrize("name", ["prioritized", "prioritized slices"])
def test_so_they_are_with_an_axis_of_environments(sharded, name):
    torch.manual_seed(0)
    ours = sharded(2, 200, sampler=SAMPLERS[name], ndim=2)
    theirs = reference(200, ndim=2, sampler=SAMPLERS[name])
    lengths = [[9, 3, 8], [20], [5, 5, 5, 5], [2, 18]]
    rows = torch.stack([episodes(20 * number, each) for number, each in enumerate(lengths)])
    for rb in (ours, theirs):
        rb.update_priority(rb.extend(rows.clone()), priority_of(rows["step"]))
    assert_alike(ours, theirs, 4 if "slices" in name else 1)
    batch = ours.sample(400)
    batch["td_error"] = 1 + 1e12 * (batch["step"] == 65)
    ours.update_tensordict_priority(batch)
    assert 65 in batch["step"] and (ours.sample(40)["step"][::4] == 65).all()


def test_new_rows_get_the_highest_priority_of_any_shard_and_beta_can_change(sharded):
    torch.manual_seed(0)
    make = SAMPLERS["prioritized"]
    ours, theirs = sharded(sampler=make), reference(200, sampler=make)
    ours.update_priority(ours.shards[0].extend(episodes(0, [10])), torch.arange(1.0, 11))
    theirs.update_priority(theirs.extend(episodes(0, [10])), torch.arange(1.0, 11))
    ours.shards[1].extend(episodes(10, [5]))
    theirs.extend(episodes(10, [5]))
    ours.beta = theirs.sampler.beta = 1.0
    assert_alike(ours, theirs, 1, rounds=1)


def test_a_batch_has_whole_rows_with_their_text_and_mixes_the_shards(sharded):
    torch.manual_seed(0)
    rb, rows = sharded(batch_size=64, prefetch=2), with_text(0, 40)
    rows["half"] = rows["step"].bfloat16()
    rb.shards[0].extend(rows[:20])
    rb.shards[1].extend(rows[20:])
    for batch, _ in zip(rb, range(4), strict=False):
        index, expected = batch.pop("index"), rows[batch["step"]]
        assert torch.equal(index, batch["step"] + 80 * (batch["step"] >= 20))
        assert batch.pop("task").tolist() == expected.pop("task").tolist()
        assert_same(batch, expected)
        assert (index // 100).diff().abs().sum() > 10
        batch["pixels"].zero_()


def test_a_seed_repeats_the_samples(sharded):
    (rb := sharded(sampler=SAMPLERS["prioritized"])).extend(episodes(0, [5] * 30))
    drawn = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        drawn.append(rb.sample(20)["step"].tolist())
    assert drawn[0] == drawn[1] != drawn[2]


def test_slices_of_several_lengths_stay_whole(sharded):
    rb = sharded(
        sampler=partial(SliceSampler, slice_len=8, end_key=("next", "done"), strict_length=False)
    )
    rb.shards[0].extend(episodes(0, [3, 20]))
    rb.shards[1].extend(episodes(100, [5, 20]))
    batch = rb.sample(800)
    inside = ~batch["next", "truncated"][:-1, 0]
    assert (batch["step"].diff()[inside] == 1).all() and (~inside).sum() == 99


@skip_on_torchrl_0_13("has no output_layout")
def test_slices_may_have_an_axis_of_their_own(sharded):
    rb = sharded(
        sampler=partial(
            SliceSampler, slice_len=4, end_key=("next", "done"), output_layout="batch_time"
        )
    )
    rb.shards[0].extend(episodes(0, [20]))
    rb.shards[1].extend(episodes(100, [20]))
    batch = rb.sample(80)
    assert batch.shape == (20, 4) and (batch["step"].diff() == 1).all()
    assert torch.equal(batch["index"].view(20, 4), batch["step"])


def test_a_shard_without_a_slice_still_has_the_lowest_priority(sharded):
    make = SAMPLERS["prioritized slices"]
    ours, theirs = sharded(sampler=make), reference(200, sampler=make)
    for number, rows in enumerate([episodes(0, [3]), episodes(40, [9])]):
        index = ours.shards[number].extend(rows) + 100 * number
        ours.update_priority(index, priority_of(rows["step"]))
        theirs.update_priority(theirs.extend(rows), priority_of(rows["step"]))
    assert_alike(ours, theirs, 4, rounds=1)


def test_priorities_in_the_shape_of_their_indices_keep_their_order(sharded):
    rb = sharded(sampler=SAMPLERS["prioritized"], ndim=2)
    rb.extend(episodes(0, [5] * 4).reshape(4, 5))
    batch = rb.sample(600).reshape(20, 30)
    rb.update_priority(batch["index"], 1 + 1e12 * (batch["step"] == 13))
    assert rb.sample(30)["step"].tolist() == [13] * 30


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_priorities_that_are_not_finite_are_refused(sharded, value):
    rb = sharded(sampler=SAMPLERS["prioritized"])
    rows = episodes(0, [5]).set("td_error", torch.ones(5))
    rb.shards[1].extend(rows)
    rows["td_error"][2] = value
    for call in (rb.extend, rb.shards[0].extend, rb.update_tensordict_priority):
        with pytest.raises(ValueError, match=f"1 of 5 priorities .* finite, such as {value}"):
            call(rows.set("index", 100 + torch.arange(5)))
    assert len(rb) == 5 and (rb.sample(50)["priority_weight"] == 1).all()
    rb.shards[1].submit("update_priority", 0, value).result()
    with pytest.raises(RuntimeError, match=f"priorities in shard 1 add up to {value}"):
        rb.sample(5)


def test_a_key_that_one_shard_lacks_reads_as_zero_and_one_that_differs_is_refused(sharded):
    rb = sharded()
    rb.shards[0].extend(steps(0, 9).set(("policy", "value"), torch.ones(9)))
    rb.shards[1].extend(steps(9, 18))
    batch = rb.sample(60)
    assert torch.equal(batch["policy", "value"], (batch["step"] < 9).float())
    for name, other, message in (
        ("step", torch.zeros(3), r'"step" is int64 of shape \(\) in shard 0, but float32'),
        ("task", NonTensorStack(*"abc"), 'Shard 1 has "task", but shard 0 does not'),
    ):
        rb = sharded(folder=name)
        rb.shards[0].extend(steps(0, 3))
        rb.shards[1].extend(steps(3, 6).set(name, other))
        with pytest.raises(SchemaError, match=message):
            rb.sample(60)


def test_nothing_to_sample_is_an_error_that_passes(sharded):
    rb = sharded(sampler=SAMPLERS["slices"], batch_size=8, prefetch=3)
    with pytest.raises(RuntimeError, match="empty"):
        rb.sample()
    rb.extend(episodes(0, [2]))
    with pytest.raises(RuntimeError, match="trajectory of 4 steps"):
        rb.sample()
    rb.extend(episodes(2, [4]))
    assert rb.sample()["step"].tolist() == [2, 3, 4, 5] * 2
