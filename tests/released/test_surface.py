"""The names, arguments, fields and flags of the release da6d32a are still there, and unchanged.

A later release may add to them, but whatever it adds must be optional.
"""

import inspect
import json
import os
import re
from inspect import Parameter

import pytest
import torch
from torchrl.data import LazyMemmapStorage

import rbstorage
from rbstorage import FrameStack, SafeMemmapStorage
from rbstorage.cli.main import main
from tests.released.rows import MAX_SIZE, transitions

NAMES = [
    "CorruptStoreError",
    "FrameStack",
    "SafeMemmapStorage",
    "SchemaError",
    "StorageFullError",
    "StorageWarning",
    "plan",
    "resume",
    "save",
]


class Released:
    """Only the signatures matter. Each name is that of a function, or a method of the storage."""

    def SafeMemmapStorage(
        max_size,
        *,
        scratch_dir=None,
        device="cpu",
        ndim=1,
        existsok=False,
        compilable=False,
        shared_init=False,
        auto_cleanup=None,
        backend="memmap",
        compression="auto",
        frames="auto",
        disk_budget=None,
        ram_budget=None,
        min_free=None,
        preflight="raise",
        preallocate=False,
    ): ...
    def FrameStack(n, dim=-1): ...
    def plan(
        source,
        max_size,
        scratch_dir=None,
        *,
        policy=None,
        rollout_steps=None,
        frames_per_batch=None,
        runs=None,
        disk=None,
        ram=None,
        **options,
    ): ...
    def resume(rb): ...
    def save(rb, path): ...

    def cleanup(self): ...
    def close(self): ...
    def dumps(self, path): ...
    def get(self, index): ...
    def load_state_dict(self, state_dict): ...
    def loads(self, path): ...
    def set(self, cursor, data, *, set_cursor=True): ...
    def state_dict(self): ...
    def stats(self): ...


def names(text):
    return set(text.split())


STATS = names("""
    rows max_rows logical_bytes disk_bytes ram_bytes pinned_bytes dense_bytes frame_bytes planes
    shards ram_shards compressed saving
""")
PLAN = names("""
    max_size stock_bytes deduplicated_bytes compressed_bytes stored_bytes peak_bytes compressed
    index_bytes directory runs disk_room_bytes ram_room_bytes fits verdict disk_full_at_step
    ram_full_at_step max_steps max_steps_on_disk max_steps_compressed keys measured assumed call
""")
PLAN_KEY = names("key dtype shape stock_bytes stored_bytes")
# For each command, the flags that take a value, and those that take none.
FLAGS = {
    "plan": (
        "--steps --shape --dtype --env --size --stack --rollout-steps --frames-per-batch --dir "
        "--backend --compression --runs --disk --ram",
        "--json",
    ),
    "inspect": ("--png --rows", "--json"),
    "verify": ("", "--json"),
    "clean": ("", "--yes -y --json"),
    "demo": ("--steps", "--json"),
}
OTHER_MACHINE = {"disk": "10GB", "ram": "8GB"}


def test_the_package_exports_exactly_these_names():
    assert sorted(rbstorage.__all__) == sorted(["ArrayBuffer", "Episodes", *NAMES])
    assert set(dir(rbstorage)) >= set(NAMES)
    assert [getattr(rbstorage, name).__name__ for name in NAMES] == NAMES


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("CorruptStoreError", RuntimeError),
        ("SchemaError", ValueError),
        ("StorageFullError", OSError),
        ("StorageWarning", UserWarning),
        ("SafeMemmapStorage", LazyMemmapStorage),
    ],
)
def test_base_classes(name, base):
    assert issubclass(getattr(rbstorage, name), base)


@pytest.mark.parametrize("name", [name for name in vars(Released) if not name.startswith("_")])
def test_signatures(name):
    def positional(parameters):
        return [each.name for each in parameters.values() if each.kind < Parameter.VAR_POSITIONAL]

    then = inspect.signature(getattr(Released, name)).parameters
    owner = SafeMemmapStorage if "self" in then else rbstorage
    now = inspect.signature(getattr(owner, name)).parameters
    assert positional(now)[: len(positional(then))] == positional(then)
    assert now.keys() >= then.keys()
    for each in now.values():
        if old := then.get(each.name):
            assert (each.kind, repr(each.default)) == (old.kind, repr(old.default)), each.name
        elif each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            assert each.default is not Parameter.empty, f"{each.name} is new, and required"


def test_plan_takes_every_option_of_the_storage():
    _, *options = inspect.signature(Released.SafeMemmapStorage).parameters.values()
    defaults = {option.name: option.default for option in options}
    assert rbstorage.plan((4, 84, 84), 1000, **OTHER_MACHINE, **defaults).fits


def test_the_attributes_of_a_storage(tmp_path):
    with SafeMemmapStorage(MAX_SIZE, scratch_dir=tmp_path) as storage:
        assert storage.initialized is False
        storage.set(range(5), transitions(0, 5))
        expected = {
            "device": torch.device("cpu"),
            "existsok": False,
            "initialized": True,
            "max_size": MAX_SIZE,
            "ndim": 1,
            "scratch_dir": f"{tmp_path}/",
            "shape": (5,),
            "shared_init": False,
        }
        assert {name: getattr(storage, name) for name in expected} == expected
    assert storage.cleanup() is True


def test_a_frame_stack_is_a_frozen_value():
    stack = FrameStack(4, -3)
    assert (stack.n, stack.dim) == (4, -3)
    assert len({stack, FrameStack(n=4, dim=-3), FrameStack(4)}) == 2
    with pytest.raises(AttributeError):
        stack.n = 2


def test_the_fields_of_stats():
    with SafeMemmapStorage(MAX_SIZE) as storage:
        storage.set(range(5), transitions(0, 5))
        stats = storage.stats()
    assert {name: getattr(stats, name) for name in STATS}.items() <= stats.as_dict().items()
    with pytest.raises(AttributeError):
        stats.rows = 0


def test_the_fields_of_a_plan():
    plan = rbstorage.plan((4, 84, 84), 1000, **OTHER_MACHINE)
    fields = plan.as_dict()
    for name in PLAN - {"keys"}:
        assert getattr(plan, name) == fields[name]
    assert plan.keys[0].key == ("pixels",)
    for key, entry in zip(plan.keys, fields["keys"], strict=True):
        assert {name: getattr(key, name) for name in PLAN_KEY}.items() <= entry.items()
    assert plan.verdict == "disk" and plan._repr_html_().startswith("<")
    with pytest.raises(AttributeError):
        plan.fits = False


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags_of_each_command(command, capsys):
    with_value, without = map(names, FLAGS[command])
    assert main([command, "--help"]) == 0
    # As in "  -y, --yes   Remove them." and "  --png FILE   Draw ...".
    listed = re.findall(r"^  (?:(-\w), )?(--[\w-]+)( \S)?", capsys.readouterr().out, re.MULTILINE)
    takes_value = {flag: bool(value) for *flags, value in listed for flag in flags}
    expected = dict.fromkeys(with_value, True) | dict.fromkeys({*without, "-h", "--help"}, False)
    assert {flag: takes_value.get(flag) for flag in expected} == expected


def test_the_flags_before_a_command(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("rbstorage ")
    for flag in ("-h", "--help"):
        assert main([flag]) == 0
        assert names(capsys.readouterr().out) >= FLAGS.keys()
    assert main(["--no-such-flag"]) == 2


def test_the_json_of_plan(cli_json):
    shape = ["--shape", "4,84,84", "--disk", "10GB", "--ram", "8GB"]
    printed = cli_json("plan", "--steps", "1000", *shape)
    assert printed.keys() >= PLAN and printed["keys"][0].keys() >= PLAN_KEY
    # So the command has the defaults of the function.
    plan = rbstorage.plan((4, 84, 84), 1000, **OTHER_MACHINE)
    assert printed == json.loads(json.dumps(plan.as_dict()))
    assert cli_json("plan", "--steps", "100M", *shape, status=1)["verdict"] == "no"


def test_the_json_of_inspect(cli_json, unpacked):
    (store,) = cli_json("inspect", unpacked("closed-raw"))["stores"]
    assert store.keys() >= names("path status backend rows_written keys tiers")
    assert store.keys() >= STATS - {"pinned_bytes"}
    assert store["keys"][0].keys() >= names("key dtype shape planes tier")
    assert store["tiers"][0].keys() >= names(
        "dtype shape tier compressed shards planes frame_bytes"
    )


def test_the_json_of_inspect_for_a_damaged_store(cli_json, unpacked):
    root = unpacked("closed-raw")
    os.truncate(root / "rbstore/state", 100)
    (store,) = cli_json("inspect", root, status=1)["stores"]
    assert store.keys() >= names("path status error") and store["status"] == "damaged"


def test_the_json_of_verify(cli_json, unpacked):
    root = unpacked("closed-raw")
    os.truncate(root / "rbstore/2_step.column", 8)
    printed = cli_json("verify", root, status=1)
    (store,) = printed["stores"]
    assert printed["ok"] is False
    assert store.keys() >= names("path status ok rows checked_bytes unchecked_rows damage")
    assert store["damage"][0].keys() >= names("file error row_count row_ranges")


def test_the_json_of_clean(cli_json, tmp_path):
    # What a run leaves if it is killed before its first write.
    dead = tmp_path / "rbstorage-12345678"
    (dead / "rbstore").mkdir(parents=True)
    (dead / "rbstore/lock").touch()
    printed = cli_json("clean", tmp_path)
    assert printed.keys() >= names("stores disk_bytes removed")
    assert printed["stores"][0].keys() >= names("path disk_bytes")
    assert (printed["removed"], dead.exists()) == (False, True)
    assert (cli_json("clean", tmp_path, "-y")["removed"], dead.exists()) == (True, False)


@pytest.mark.slow
def test_the_json_of_demo(cli_json, tmp_path, monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    printed = cli_json("demo", "--steps", "20")
    assert printed["steps"] == 20
    assert printed["storages"][0].keys() >= names(
        "storage disk_bytes sample_seconds checked_rows wrong_rows"
    )
