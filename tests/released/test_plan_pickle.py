"""`plan.pickle` is `plan((4, 3, 84, 84), 10**6, disk="100GB", ram="48GB")`, pickled by da6d32a."""

import pickle

from tests.released.rows import FIXTURES


def test_a_released_plan_prints_and_has_no_advice():
    plan = pickle.loads((FIXTURES / "plan.pickle").read_bytes())
    assert "advice" not in vars(plan)
    assert plan.advice == plan.as_dict()["advice"] == ()
    assert "Fits on disk." in repr(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan
