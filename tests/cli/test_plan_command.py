import json
import os
import pty
import subprocess
import sys

import pytest

import rbstorage
from rbstorage.units import format_size

MACHINE = ("--disk", "100GB", "--ram", "48GB")
CARTPOLE = ("--shape", "4,3,84,84")
NO_SHAPE = ("plan", "--steps", "1M", *MACHINE)
MILLION = (*NO_SHAPE, *CARTPOLE)


def million_with(*arguments):
    """A second --shape would add a key, so one in `arguments` stands in for the usual."""
    return (*(NO_SHAPE if "--shape" in arguments else MILLION), *arguments)


@pytest.fixture(scope="module")
def expected():
    planned = rbstorage.plan((4, 3, 84, 84), 10**6, disk=100e9, ram=48e9)
    return json.loads(json.dumps(planned.as_dict()))


@pytest.mark.parametrize(
    ("option", "text"),
    [
        *(("--steps", text) for text in ("1000000", "1m", "1e6", "1_000_000", "1,000,000")),
        *(("--shape", text) for text in ("(4, 3, 84, 84)", "[4,3,84,84]", "4x3x84x84")),
        ("--shape", "4 3 84 84"),
        *(("--dtype", text) for text in ("uint8", "torch.uint8", "np.uint8", "UINT8")),
        *(("--disk", text) for text in ("100 gb", "0.1TB", "100G", "1e11")),
        ("--backend", "MEMMAP"),
        ("--stack", "4"),
        ("--shape", "pixels=4,3,84,84:uint8"),
        ("--frames", "auto"),
    ],
)
def test_spellings_agree_with_the_api(cli, expected, option, text):
    run = cli(*million_with("--json", option, text))
    assert (run.status, run.json, run.err) == (0, expected, "")


def test_options_reach_the_plan(cli, expected):
    def stored(*options):
        return cli(*MILLION, "--json", *options).json["stored_bytes"] / expected["stored_bytes"]

    assert stored("--dtype", "float32") == pytest.approx(4, rel=0.02)
    assert stored("--stack", "12") == pytest.approx(1 / 3, rel=0.03)
    changed = ("--runs", "2", "--backend", "zarr", "--compression", "none", "--dir", "/run a")
    planned = cli(*MILLION, "--json", *changed, "--frames-per-batch", "100k").json
    assert planned["disk_room_bytes"] == expected["disk_room_bytes"] // 2
    assert planned["peak_bytes"] > 1.05 * expected["peak_bytes"]
    assert 'scratch_dir="/run a", backend="zarr", compression="none"' in planned["call"]


def test_each_shape_adds_a_key(cli):
    shapes = ("--shape", "rgb=224,224,3", "--shape", "depth=224,224:uint16", "--shape", "17")
    run = cli(*NO_SHAPE, *shapes, "--json")
    keys = {tuple(key["key"]): (key["dtype"], key["shape"]) for key in run.json["keys"]}
    assert keys["rgb",] == keys["next", "rgb"] == ("uint8", [224, 224, 3])
    assert keys["depth",] == keys["next", "depth"] == ("uint16", [224, 224])
    assert keys["observation",] == ("uint8", [17])
    assert run.json["stored_bytes"] == pytest.approx(1e6 * 224 * 224 * 5, rel=0.01)
    assert run.status == 1


def test_shapes_without_names_do_not_replace_each_other(cli, expected):
    twice = cli(*MILLION, *CARTPOLE, "--json").json
    assert twice["stored_bytes"] == pytest.approx(2 * expected["stored_bytes"], rel=0.01)


@pytest.mark.parametrize(("shape", "depth"), [("224,224,4", "4"), ("2,3,224,224", "2")])
def test_the_other_reading_of_a_shape_is_what_stack_gives(cli, shape, depth):
    command = (*NO_SHAPE, "--shape", shape, "--disk", "190GB", "--ram", "8GB")
    cautious, stacked = cli(*command), cli(*command, "--stack", depth, "--json")
    size, text = format_size(stacked.json["stored_bytes"]), " ".join(cautious.out.split())
    assert (cautious.status, stacked.status) == (1, 0)
    assert f"--stack {depth}" in text and f"it takes {size} and fits on disk" in text


def test_frames_all_gives_the_size_that_was_named(cli):
    command = (*NO_SHAPE, "--shape", "state=2048:float32", "--json")
    usual, shared = cli(*command).json, cli(*command, "--frames", "all").json
    assert shared["stored_bytes"] == pytest.approx(usual["stored_bytes"] / 2, rel=0.02)
    assert f'frames="all", it takes {format_size(shared["stored_bytes"])}' in usual["advice"][0]
    assert shared["call"] == 'SafeMemmapStorage(1_000_000, frames="all")'


def test_what_does_not_fit_says_when_and_what_would(cli):
    run = cli(*MILLION, "--steps", "9M")
    text = " ".join(run.out.split())
    assert run.status == 1
    assert "Does not fit. The disk runs out at about step 4,400,000, and RAM at about" in text
    size = text.rpartition("SafeMemmapStorage(")[2].partition(")")[0]
    assert cli(*MILLION, "--steps", size).status == 0


def test_the_table_is_the_apis(cli):
    planned = rbstorage.plan((4, 3, 84, 84), 10**6, disk=100e9, ram=48e9)
    assert cli(*MILLION).out == f"{planned}\n"


@pytest.mark.parametrize("name", ["tests.planner.envs", "tests/planner/envs.py"])
def test_a_users_env_is_measured_and_its_prints_stay_out_of_the_json(cli, monkeypatch, name):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    env = f"{name}:make_noisy_env"
    run = cli("plan", "--steps", "1M", "--env", env, "--rollout-steps", "40", "--json", *MACHINE)
    assert run.json["compressed_bytes"] < run.json["deduplicated_bytes"] < run.json["stock_bytes"]
    assert "banner" in run.err


@pytest.mark.slow
def test_size_and_stack_shape_a_named_env(cli):
    env = ("--env", "ALE/Pong-v5", "--size", "64", "--stack", "2", "--rollout-steps", "40")
    keys = cli("plan", "--steps", "1k", *env, "--json").json["keys"]
    assert next(key["shape"] for key in keys if key["key"] == ["pixels"]) == [2, 64, 64]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--steps", "1.000"), "ambiguous"),
        (("--steps", "1,5M"), "ambiguous"),
        (("--steps", "0"), "--steps must be from 1"),
        (("--steps", "3G"), "--steps must be from 1"),
        (("--steps", "many"), "--steps='many'"),
        (("--shape", "4,3x84x84"), "ambiguous"),
        (("--shape", "4,-3"), "'-3'"),
        (("--shape", "4", "3", "84", "84"), "quotes"),
        (("--shape", "100000,100000"), "limit"),
        (("--shape", "=84,84"), "no key"),
        (("--shape", "84,84:float"), "float32 or float64"),
        (("--shape", "a=84,84", "--shape", "a=17"), "two keys named 'a'"),
        (("--shape", "reward=17"), "two keys named 'reward'"),
        (("--frames", "some"), "auto, all"),
        (("--dtype", "float"), "float32 or float64"),
        (("--dtype", "pixel"), "--dtype='pixel'"),
        (("--disk", "100"), "Did you mean 100GB?"),
        (("--ram", "48 gigs"), "unknown unit"),
        (("--backend", "hdf5"), "memmap, zarr"),
        (("--stack", "5"), "stack of 5"),
        (("--shape", "17", "--stack", "4"), "shape of images"),
        (("--size", "64"), "--size goes with --env"),
        (("--env", "ALE/Pong-v5"), "either"),
        (("--dir", "s3://bucket"), "URL"),
        (("--stepz", "1"), "--steps"),
    ],
)
def test_wrong_usage_is_one_line(cli, arguments, cause):
    cli(*million_with(*arguments)).assert_refused(cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "either"),
        ((*CARTPOLE, "--dir", __file__), "is a file"),
        (("--env", "ALE/Pong-v55"), "ALE/Pong-v5"),
        (("--env", "no_such_module:make"), "no_such_module"),
        (("--env", "tests.planner.envs:make"), "has no 'make'"),
        (("--env", "os:getcwd"), "not a str"),
        (("--env", "os:listdir", "--stack", "2"), "--stack cannot change"),
    ],
)
def test_a_wrong_source_is_one_line(cli, monkeypatch, arguments, cause):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    cli("plan", "--steps", "1M", *arguments).assert_refused(cause)


@pytest.mark.parametrize("command", ["plan", "inspect", "verify", "clean", "demo"])
def test_help_has_examples(cli, command):
    assert command in cli().out
    run = cli(command, "--help")
    assert run.status == 0 and f"  rbstorage {command}" in run.out.partition("Examples:")[2]


def test_shapes_import_no_torch_and_print_on_an_ascii_stream():
    command = [sys.executable, "-X", "importtime", "-m", "rbstorage", *MILLION]
    environ = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environ)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "tensordict", "torchrl", "zarr", "PIL"}
    assert "#" * 40 in done.stdout and "\x1b" not in done.stdout


@pytest.mark.parametrize(("no_color", "is_styled"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_declines(no_color, is_styled):
    ours, theirs = pty.openpty()
    environ = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    command = [sys.executable, "-m", "rbstorage", *MILLION]
    with subprocess.Popen(command, stdout=theirs, env=environ):
        shown = b""
        while b"(1_000_000)" not in shown:
            shown += os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)
    assert (b"\x1b[" in shown) == is_styled


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_closed_pipe_is_not_taken_for_a_verdict(options):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "rbstorage", *MILLION, *options]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_option_is_not_taken_for_a_missing_path(cli, tmp_path):
    cli(*MILLION, "--dir", "--json").assert_refused("--dir needs a path")
    cli("inspect", tmp_path, "--png", "--json").assert_refused("--png needs a path")


def test_a_script_is_found_under_the_home_directory(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "train.py").write_text("other = 1")
    cli("plan", "--steps", "1M", "--env", "~/train.py:make").assert_refused("has no 'make'")


def test_a_script_that_exits_on_import_is_wrong_usage(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "train.py").write_text("raise SystemExit(0)")
    cli("plan", "--steps", "1M", "--env", f"{tmp_path}/train.py:make").assert_refused("exited")
