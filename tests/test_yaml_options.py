"""Options mean the same whichever reader of YAML they came through, or are refused by name."""

import pytest

import rbstorage
from rbstorage import FrameStack, SafeMemmapStorage
from rbstorage.options import parse_options

yaml = pytest.importorskip("yaml")
omegaconf = pytest.importorskip("omegaconf")

STATE = {"frames": {"state": FrameStack(4)}}


@pytest.fixture(params=[yaml.safe_load, omegaconf.OmegaConf.create], ids=["PyYAML", "OmegaConf"])
def read(request):
    return lambda text: {"max_size": 10, **request.param(text)}


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("max_size: 1e6", {"max_size": 10**6}),
        ("max_size: 1.5e+6", {"max_size": 1_500_000}),
        ("max_size: 1_000_000", {"max_size": 10**6}),
        ("max_size: 1,000,000", {"max_size": 10**6}),
        ("max_size: 1M", {"max_size": 10**6}),
        ("ndim: '2'", {"ndim": 2}),
        ("scratch_dir: 2024", {"scratch_dir": "2024"}),
        ("scratch_dir: 2024-01-15", {"scratch_dir": "2024-01-15"}),
        ("scratch_dir: null", {}),
        ("existsok: on", {"existsok": True}),
        ("existsok: 'no'", {}),
        ("preallocate: 'yes'", {"preallocate": True}),
        ("auto_cleanup: None", {}),
        ("auto_cleanup: no", {"auto_cleanup": False}),
        ("compression: none", {"compression": "none"}),
        ("compression: None", {"compression": "none"}),
        ("compression: off", {"compression": "none"}),
        ("compression: on", {}),
        ("preflight: off", {"preflight": "off"}),
        ("preflight: 'no'", {"preflight": "off"}),
        ("disk_budget: 200GB", {"disk_budget": 200 * 10**9}),
        ("disk_budget: 2e11", {"disk_budget": 200 * 10**9}),
        ("disk_budget: none", {}),
        ("ram_budget: None", {}),
        ("ram_budget: 0", {"ram_budget": 0}),
        ("sync_every: off", {"sync_every": None}),
        ("sync_every: None", {"sync_every": None}),
        ("sync_every: .inf", {"sync_every": None}),
        ("sync_every: 1e2", {"sync_every": 100}),
        ("frames: none", {"frames": None}),
        ("frames: off", {"frames": None}),
        ("frames: All", {"frames": "all"}),
        ("frames: {state: {n: 4}}", STATE),
        ("frames: {state: {n: '4', dim: '-1'}}", STATE),
        ("frames: {state: {_target_: rbstorage.FrameStack, n: 4}}", STATE),
        (
            "frames: {arm: {n: {n: 2, dim: -2}, left: {state: {n: 3}}}}",
            {"frames": {("arm", "n"): FrameStack(2, -2), ("arm", "left", "state"): FrameStack(3)}},
        ),
        ("frames: {arm.state: {n: 4}}", {"frames": {"arm.state": FrameStack(4)}}),
    ],
)
def test_an_option_has_the_meaning_that_was_typed(read, text, meant):
    assert parse_options(**read(text)) == parse_options(**{"max_size": 10, **meant})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_size: 1.000.000", "max_size.*ambiguous"),
        ("max_size: 1e-1", "max_size.*whole number"),
        ("max_size: 200GB", "max_size.*unknown unit"),
        ("scratch_dir: 1.10", "scratch_dir.*quotes"),
        ("scratch_dir: no", "scratch_dir.*off or no in YAML.*quotes"),
        ("existsok: maybe", "existsok must be True or False"),
        ("compression: null", 'compression.*"none".*null or no value in YAML'),
        ("preflight: on", 'preflight.*"raise", "warn".*on or yes in YAML'),
        ("ram_budget: off", "ram_budget.*ambiguous.*0 for no bytes"),
        ("ram_budget: none", "ram_budget.*ambiguous"),
        ("min_free: none", "min_free.*ambiguous"),
        ("sync_every: on", "sync_every.*seconds"),
        ("sync_every: 5min", "sync_every.*seconds"),
        ("frames: on", 'frames must be "auto", "all"'),
        ("frames: [state]", "frames must be.*n: 4"),
        ("frames: {on: {n: 4}}", "key of frames.*quotes"),
        ("frames: {state: 4}", '"state", where it needs n'),
        ("frames: {state: {}}", '"state", where it needs n'),
        ("frames: {state: {N: 4}}", '"state", where it needs n'),
        ("frames: {state: {n: 4, axis: -2}}", "axis.*where it needs n"),
        ("frames: {state: {_target_: other.Class, n: 4}}", "other.Class"),
        ("frames: {state: {n: 4, dim: 0}}", '"state": FrameStack\'s dim'),
    ],
)
def test_an_unclear_option_is_refused_with_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        SafeMemmapStorage(**read(text))


def test_a_directory_named_none_is_still_a_directory_but_gets_a_warning(read):
    with pytest.warns(rbstorage.StorageWarning, match="null in YAML"):
        assert parse_options(**read("scratch_dir: None")).scratch_dir.name == "None"


def test_the_planner_reads_options_as_the_storage_does(read):
    options = read("{max_size: 1e6, preflight: off, compression: off, disk_budget: 200GB}")
    plan = rbstorage.plan((4, 84, 84), disk="1TB", ram="8GB", **options)
    with SafeMemmapStorage(**options) as storage, eval(plan.call) as planned:
        assert planned._options == storage._options


def test_the_planner_reads_its_own_arguments_too(read):
    config = read("{source: [4, 84, 84], max_size: 1e6, frames_per_batch: 1e3, _partial_: off}")
    machine = {"disk": "1TB", "ram": "8GB"}
    expected = rbstorage.plan((4, 84, 84), 10**6, frames_per_batch=1000, **machine)
    assert rbstorage.plan(**config, **machine) == expected


def test_off_is_false_for_torchrls_own_options(read):
    with SafeMemmapStorage(**read("{shared_init: 'off', compilable: null}")) as storage:
        assert storage.shared_init is False
