"""What a plan says beside its verdict."""

import pytest
import torch
from torchrl.envs import ObservationNorm

from rbstorage import plan
from tests import oracle
from tests.planner import envs

MACHINE = {"disk": "100GB", "ram": "48GB"}


class Littered(envs.Wanderer):
    """Each step has a little more noise than the one before."""

    steps = 0

    def _draw(self):
        self.steps += 1
        image = self._background.repeat(1, 1, 1)
        image.view(-1)[: 8 + self.steps // 4].random_(256)
        return image


class Drifting(ObservationNorm):
    """Like VecNorm, it scales each stack a little differently."""

    def _apply_transform(self, obs):
        return obs / (255 + torch.rand(()))


@pytest.mark.parametrize(
    ("source", "options", "is_noted"),
    [
        ((4, 84, 84), {}, True),
        ((4, 84, 84), {"compression": "none"}, False),
        ((17,), {}, False),
        (oracle.steps(0, 40), {}, False),
    ],
)
def test_compression_is_promised_only_where_it_was_not_measured(source, options, is_noted):
    advice = " ".join(plan(source, 10**6, **options, **MACHINE).advice)
    assert ("Compression will shrink" in advice and "--env" in advice) == is_noted


def test_four_small_views_are_not_surely_a_stack():
    planned = plan((4, 15, 40), 10**6, frames="all", **MACHINE)
    assert planned.stored_bytes > 4 * 15 * 40 * 10**6
    assert "--stack 4" in planned.advice[0]


def test_all_is_not_named_for_a_small_saving():
    rows = oracle.steps(0, 40, noise=True).set("state", torch.zeros(40, 64))
    assert plan(rows, 10**6, **MACHINE).advice == ()


@pytest.mark.parametrize(("make_env", "rises"), [(Littered, True), (envs.Wanderer, False)])
def test_bytes_that_still_rise_are_noticed(make_env, rises):
    planned = plan(make_env(), 10**6, rollout_steps=1100, **MACHINE)
    assert any("still rising" in note for note in planned.measured) == rises
    # After 4,100 steps, the whole of a littered frame is noise.
    assert (planned.peak_bytes > 10**6 * envs.SIDE**2) == rises


@pytest.mark.parametrize("is_spoiled", [True, False])
def test_a_transform_that_spoils_sharing_gets_the_live_advice(is_spoiled):
    env = envs.make_env()
    if is_spoiled:
        env.append_transform(Drifting(0.0, 1.0, in_keys=["pixels"]))
    advice = " ".join(plan(env, 10**6, rollout_steps=100, **MACHINE).advice)
    assert ('"pixels" shares few frames' in advice) == is_spoiled
    assert ("Normalising frames" in advice) == is_spoiled
