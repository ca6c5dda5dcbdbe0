"""A run that is killed and resumed goes on as one that never stopped, whatever it samples with."""

import inspect
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torchrl import data

import rbstorage
from rbstorage import SafeMemmapStorage
from tests.buffers import killed_after
from tests.oracle import assert_same, skip_on_torchrl_0_13

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("error::rbstorage.StorageWarning"),
    skip_on_torchrl_0_13("lacks most of these parts"),
]
SIZE, IDS = 40, ("collector", "traj_ids")


def rows(start, stop):
    step = torch.arange(start, stop)
    after = {"done": step[:, None] % 7 == 6, "reward": (step[:, None] * 13 % 31).float()}
    return TensorDict(
        {
            "step": step,
            "step_count": step % 7,
            "policy_version": (step // 10).clamp(max=5),
            "query": step % 4,
            "achieved_goal": step[:, None].float(),
            "desired_goal": -torch.ones(len(step), 1),
            "td_error": 1.0 + step % 5,
            "pixels": step.to(torch.uint8).view(-1, 1, 1).expand(-1, 16, 16),
            IDS: step // 7,
            "next": after,
        },
        [len(step)],
    )


def part(name, **options):
    return lambda: getattr(data, name)(**options)


PRIORITIES = {"max_capacity": SIZE, "alpha": 0.7, "beta": 0.5}
# By name, what makes each argument of the buffer, and under "kind" its class.
SETUPS = {
    "RandomSampler": {"sampler": part("RandomSampler")},
    "SamplerWithoutReplacement": {"sampler": part("SamplerWithoutReplacement")},
    "ConsumingSampler": {"sampler": part("ConsumingSampler", max_sample_count=2)},
    "PrioritizedSampler": {"sampler": part("PrioritizedSampler", **PRIORITIES)},
    "StalenessAwareSampler": {"sampler": part("StalenessAwareSampler", max_staleness=30)},
    "PromptGroupSampler": {"sampler": part("PromptGroupSampler", num_groups=2, strategy="recency")},
    "SliceSampler": {"sampler": part("SliceSampler", slice_len=3, cache_values=True)},
    "fragmented": {"sampler": part("SliceSampler", slice_len=3, fragmented=True)},
    "SliceSamplerWithoutReplacement": {
        "sampler": part("SliceSamplerWithoutReplacement", slice_len=3, strict_length=False)
    },
    "PrioritizedSliceSampler": {
        "sampler": part("PrioritizedSliceSampler", slice_len=3, cache_values=True, **PRIORITIES)
    },
    "StreamingSliceSampler": {"sampler": part("StreamingSliceSampler", slice_len=3)},
    "Transition": {"sample_unit": part("Transition")},
    "Sequence": {"sample_unit": part("Sequence", length=3)},
    "SubgoalTriplet": {"sample_unit": part("SubgoalTriplet")},
    "RoundRobinWriter": {"writer": part("RoundRobinWriter", track_generations=True)},
    "TensorDictRoundRobinWriter": {
        "writer": part("TensorDictRoundRobinWriter", track_generations=True)
    },
    "TensorDictMaxValueWriter": {"writer": part("TensorDictMaxValueWriter")},
    "prefetch": {"prefetch": lambda: 1},
    "rate limit": {"kind": "RateLimitedReplayBuffer", "samples_per_insert": lambda: 3},
    "hindsight": {"kind": "HERReplayBuffer", "reward_fn": lambda: goal_as_reward},
}
# These are abstract, cannot write, or only hold others, each of which is resumed by itself.
NOT_PARTS_OF_A_RUN = {"Sampler", "SampleUnit", "Writer", "ImmutableDatasetWriter"}
NOT_PARTS_OF_A_RUN |= {"SamplerEnsemble", "WriterEnsemble"}


def goal_as_reward(batch):
    return batch["desired_goal"]


def make(name, storage):
    setup = dict(SETUPS[name])
    kind = getattr(data, setup.pop("kind", "TensorDictReplayBuffer"))
    parts = {argument: make_part() for argument, make_part in setup.items()}
    return kind(storage=storage, batch_size=6, generator=torch.Generator().manual_seed(1), **parts)


def write_five(rb, start):
    # Once it is full, torchrl's hindsight buffer can sample only after writes of one row.
    size = 1 if isinstance(rb, data.HERReplayBuffer) else 5
    return torch.cat([rb.extend(part) for part in rows(start, start + 5).split(size)])


def train(rb, start, stop):
    """Returns the batches, and all else that the loop could observe."""
    torch.manual_seed(start)  # Some samplers do not use the buffer's generator.
    seen = []
    for at in range(start, stop, 5):
        seen.append(write_five(rb, at))
        if isinstance(rb.sampler, data.StalenessAwareSampler):
            rb.sampler.increment_consumer_version()
        if at >= 10:
            batch, info = rb.sample(return_info=True)
            rb.synchronize()
            if isinstance(rb.sampler, data.PrioritizedSampler):
                rb.update_priority(info["index"], 1.0 + batch["step"] % 3)
            seen += [batch, torch.tensor([len(rb), *rb.stats().values()])]
    return seen


def test_every_part_that_torchrl_exports_is_tried():
    bases = (data.replay_buffers.Sampler, data.SampleUnit, data.Writer)
    classes = inspect.getmembers(data, inspect.isclass)
    exported = {name for name, kind in classes if issubclass(kind, bases)}
    assert exported - NOT_PARTS_OF_A_RUN <= SETUPS.keys()


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize(("saved_at", "killed_at"), [(25, 25), (25, 35), (50, 75), (50, 150)])
def test_a_resumed_run_goes_on_as_one_that_never_stopped(name, saved_at, killed_at, tmp_path):
    def until_the_kill(storage):
        rb = make(name, storage)
        train(rb, 0, saved_at)
        if isinstance(storage, SafeMemmapStorage):
            rbstorage.save(rb, tmp_path / "saved")
        for at in range(saved_at, killed_at, 5):
            write_five(rb, at)
        return rb

    storage = partial(SafeMemmapStorage, SIZE, scratch_dir=tmp_path / "run")
    killed_after(lambda: until_the_kill(storage()))
    resumed, unstopped = make(name, storage()), until_the_kill(data.LazyTensorStorage(SIZE))
    rbstorage.resume(resumed, tmp_path / "saved", truncate=False)
    runs = (train(rb, killed_at, killed_at + 30) for rb in (resumed, unstopped))
    for got, expected in zip(*runs, strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("method", ["resume", "loads", "storage.loads"])
def test_a_second_buffer_samples_and_keeps_the_rows(method, tmp_path):
    with SafeMemmapStorage(SIZE, scratch_dir=tmp_path / "run") as storage:
        (rb := data.TensorDictReplayBuffer(storage=storage)).extend(rows(0, 30))
        rbstorage.save(rb, tmp_path / "saved")
    storage = SafeMemmapStorage(SIZE, scratch_dir=tmp_path / "run", existsok=True)
    rb, second = data.TensorDictReplayBuffer(storage=storage), make("PrioritizedSampler", storage)
    {
        "resume": lambda: rbstorage.resume(rb),
        "loads": lambda: rb.loads(tmp_path / "saved"),
        "storage.loads": lambda: storage.loads(tmp_path / "saved" / "storage"),
    }[method]()
    second.extend(rows(30, 35))
    assert torch.cat([second.sample()["step"] for _ in range(300)]).unique().tolist() == [
        *range(35)
    ]


def test_each_of_two_buffers_keeps_the_priorities_that_it_loads(tmp_path):
    def pair():
        storage = SafeMemmapStorage(SIZE)
        return [make("PrioritizedSampler", storage) for _ in range(2)]

    (saved := pair())[0].extend(rows(0, 30))
    for number, rb in enumerate(saved):
        rb.update_priority(torch.arange(30), torch.rand(30))
        rbstorage.save(rb, tmp_path / str(number))
    for number, rb in enumerate(loaded := pair()):
        rb.loads(tmp_path / str(number))
    for got, expected in zip(loaded, saved, strict=True):
        assert_same(*(rb.sampler._sum_tree[torch.arange(30)] for rb in (got, expected)))


def test_a_cached_sampler_forgets_the_episodes_that_a_load_replaces(tmp_path):
    source, rb = (make("PrioritizedSliceSampler", SafeMemmapStorage(SIZE)) for _ in range(2))
    source.extend(rows(3, 33))
    rbstorage.save(source, tmp_path / "saved")
    rb.extend(rows(0, 30))
    rb.sample()
    rb.loads(tmp_path / "saved")
    ids = torch.cat([rb.sample()[IDS] for _ in range(100)]).view(-1, 3)
    assert (ids == ids[:, :1]).all()


@pytest.mark.parametrize("form", ["directory", "archive"])
def test_resume_does_not_start_empty_beside_a_checkpoint_of_torchrls(form, tmp_path):
    from torchrl.checkpoint import Checkpoint

    (rb := make("RandomSampler", SafeMemmapStorage(SIZE))).extend(rows(0, 5))
    (tmp_path / "runs").mkdir()
    Checkpoint(format=form, replay_buffer=rb).save(tmp_path / "runs" / "step-5")
    with pytest.raises(ValueError, match=r"step-5.* holds saved rows"):
        rbstorage.resume(make("RandomSampler", SafeMemmapStorage(SIZE)), tmp_path / "runs")


@pytest.mark.parametrize(("written", "resumed"), [("rank-0", ""), ("", "rank-0")])
def test_resume_does_not_start_empty_beside_a_run_of_other_ranks(written, resumed, tmp_path):
    with SafeMemmapStorage(SIZE, scratch_dir=tmp_path / written) as storage:
        make("RandomSampler", storage).extend(rows(0, 5))
    with pytest.raises(ValueError, match="started in another way"):
        rbstorage.resume(
            make("RandomSampler", SafeMemmapStorage(SIZE, scratch_dir=tmp_path / resumed))
        )
