"""The forecast's promises, for seeded data of many kinds on tight budgets.

What a ring needs is found by turning it with no limit, never by asking the forecaster.
"""

import random
from dataclasses import replace

import pytest

from tests.runs import cases
from tests.space.rings import LAPS, STACK, Data, turn

SEEDS = cases([3], thorough=range(12))


def steps(rng):
    size = rng.randrange(600, 1600)
    batch = size // rng.choice([12, 20, 40])
    return Data(size, batch, 64, rng.randrange(2**32), noise=rng.choice([0.5, 1]))


def clips(rng):
    size, clip = rng.randrange(40, 90), rng.randrange(8, 24)
    return replace(steps(rng), max_size=size, batch=rng.choice([1, 2, 4]), clip=clip)


def shuffled_rows(rng):
    data = steps(rng)
    return replace(data, shuffled=int(data.max_size * rng.choice([0.1, 0.5, 1, 50])))


def many_environments(rng):
    data = steps(rng)
    envs = data.max_size // rng.choice([12, 25, 50])
    return replace(data, envs=envs, batch=envs // rng.choice([1, 1, 2]))


def max_value_writer(rng):
    size = rng.randrange(200, 400)
    return replace(steps(rng), max_size=size, batch=size // 20, side=96, is_ranked=True)


def assert_advice_holds(outcome, data, directory, budget):
    messages = [*outcome.forecasts, *filter(None, [outcome.overflow])]
    assert all(message.advised_size for message in outcome.forecasts), outcome
    advised = {
        replace(data.as_it_is_at(message.row), max_size=message.advised_size): message
        for message in messages
        if message.advised_size
    }
    for smaller, message in advised.items():
        again = turn(smaller, directory, budget)
        assert not again.is_refused and not again.overflow, f"{data} {(message, again)}"


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [steps, clips, shuffled_rows, many_environments, max_value_writer])
def test_data_that_keeps_its_nature(kind, seed, tmp_path):
    rng = random.Random(f"{kind.__name__} {seed}")
    data = kind(rng)
    need = turn(data, tmp_path).peak_bytes
    for share in rng.uniform(0.3, 0.7), rng.uniform(0.75, 1), rng.uniform(1, 1.15):
        budget = int(share * need)
        outcome = turn(data, tmp_path, budget)
        if outcome.is_refused:
            assert budget < need, f"{data} {(share, outcome)}"
            assert turn(data, tmp_path, budget, preflight="off").overflow, (
                f"{data} {(share, outcome)}"
            )
        if outcome.is_refused or outcome.overflow:
            assert outcome.forecasts, f"{data} {(share, outcome)}"
            first = outcome.forecasts[0]
            # Nothing can be told sooner than at the first write.
            assert first.used_bytes <= budget / 2 or first.row < data.batch, (
                f"{data} {(budget, share, outcome)}"
            )
        assert_advice_holds(outcome, data, tmp_path, budget)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("laps_of_drift", [0, 1], ids=["sudden", "gradual"])
@pytest.mark.parametrize("lap", [0, 1], ids=["filling", "turning"])
def test_data_that_grows_noisier(lap, laps_of_drift, seed, tmp_path):
    rng = random.Random(f"{lap} {laps_of_drift} {seed}")
    data = steps(rng)
    start = int(data.max_size * (lap + rng.uniform(0.1, 0.8)))
    drift = (start, start + 1 + laps_of_drift * data.max_size)
    data = replace(data, noise=rng.uniform(0.1, 0.4), later_noise=1, drift=drift)
    quiet, noisy = (turn(data.as_it_is_at(row), tmp_path).peak_bytes for row in drift)
    for share in rng.uniform(0.1, 0.3), rng.uniform(0.3, 0.7):
        budget = int(quiet + share * (noisy - quiet))
        outcome = turn(data, tmp_path, budget, rows=drift[1] + LAPS * data.max_size)
        assert outcome.is_refused or outcome.overflow, f"{data} {(share)}"
        if not outcome.forecasts:
            # No warning can come before the first write that has any of the new data.
            assert outcome.overflow.row - data.batch < start - STACK + 1, f"{data} {outcome}"
            assert outcome.overflow.advised_size
        assert_advice_holds(outcome, data, tmp_path, budget)
