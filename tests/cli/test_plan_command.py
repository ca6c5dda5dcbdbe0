import json
import os
import pty
import subprocess
import sys

import pytest

import rbstorage

MACHINE = ("--disk", "100GB", "--ram", "48GB")
CARTPOLE = ("--shape", "4,3,84,84")
MILLION = ("plan", "--steps", "1M", *CARTPOLE, *MACHINE)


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
    ],
)
def test_spellings_agree_with_the_api(cli, expected, option, text):
    run = cli(*MILLION, "--json", option, text)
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


def test_what_does_not_fit_says_when_and_what_would(cli):
    run = cli(*MILLION, "--steps", "9M")
    text = " ".join(run.out.split())
    assert run.status == 1
    assert "Does not fit. The disk runs out at about step 4,500,000, and RAM at about" in text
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
    cli(*MILLION, *arguments).assert_refused(cause)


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
