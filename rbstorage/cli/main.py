"""The commands and their options. A command's work is the `run` of the module of its name.

Each imports that module late, so that the others start quickly.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any

import click

from rbstorage.cli import output
from rbstorage.cli.output import BAD_NEWS, FINE, WRONG_USAGE, UsageError, complain

# As a shell reports SIGINT and SIGPIPE.
_INTERRUPTED, _READER_LEFT = 130, 141
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")


def _examples(*lines: str) -> str:
    # "\b" keeps the paragraph from being wrapped.
    return "\b\nExamples:\n" + "\n".join(f"  rbstorage {line}" for line in lines)


def _path(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """click would take the option that follows for the missing path."""
    if text is not None and (not text or text.startswith("--")):
        raise UsageError(f"{option.opts[0]} needs a path, not {text!r}.")
    return text


def _show_version(context: click.Context, option: click.Parameter, asked: bool) -> None:
    if asked:
        from importlib import metadata

        from rbstorage import kernel

        installed = next(iter(metadata.distributions(name="rbstorage")), None)
        print("rbstorage", installed.version if installed else "(not installed)")
        print(f"kernel: compiled, {kernel.selected()}")
        context.exit()


@click.group(
    epilog="Exit status: 0 fine, 1 does not fit or is damaged, 2 wrong usage.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--version", is_flag=True, expose_value=False, callback=_show_version, help="Show the version."
)
def commands() -> None:
    """Plan, inspect, verify, convert and clean the files of SafeMemmapStorage."""


@commands.command(
    epilog=_examples(
        "plan --steps 1M --shape 4,3,84,84",
        "plan --steps 1M --shape rgb=224,224,3 --shape depth=224,224:uint16",
        "plan --steps 1M --env ALE/Pong-v5 --dir /scratch --runs 8",
        "plan --steps 1M --env dm_control:cartpole-swingup --disk 100GB --ram 48GB",
        "plan --steps 500k --env my_module:make_env --json",
    )
)
@click.option("--steps", metavar="N", required=True, help="The max_size: 1000000, 1M or 1e6.")
@click.option(
    "--shape",
    "shapes",
    metavar="[KEY=]SHAPE[:DTYPE]",
    multiple=True,
    help="The shape of one observation, such as 4,3,84,84. Repeat it for more keys.",
)
@click.option("--dtype", metavar="TYPE", help="The dtype of --shape (default: uint8).")
@click.option(
    "--env", metavar="NAME", help="A Gymnasium id, dm_control:DOMAIN-TASK or MODULE:NAME."
)
@click.option("--size", metavar="N", help="The side of --env's frames (default: 84).")
@click.option("--stack", metavar="N", help="Frames in a stack (default: 4, or from --shape).")
@click.option("--rollout-steps", metavar="N", help="Steps to measure (default: 500 to 8,000).")
@click.option("--frames-per-batch", metavar="N", help="Rows in the largest write (default: 1,000).")
@click.option(
    "--dir",
    "directory",
    metavar="DIR",
    callback=_path,
    help="The scratch_dir (default: a temporary directory).",
)
@click.option("--backend", metavar="NAME", default="memmap", help="memmap (the default) or zarr.")
@click.option(
    "--compression", metavar="NAME", default="auto", help="auto (the default), delta, zstd or none."
)
@click.option(
    "--frames",
    metavar="WHICH",
    default="auto",
    help="The keys to share: auto (the default) or all.",
)
@click.option("--runs", metavar="N", help="Runs or ranks that share the machine (default: 1).")
@click.option("--disk", metavar="SIZE", help="Free disk of another machine, such as 100GB.")
@click.option("--ram", metavar="SIZE", help="Memory of another machine, such as 48GB.")
@_json_option
def plan(**typed: Any) -> int:
    """Say whether a buffer will fit, and what would."""
    from rbstorage.cli import plan

    return plan.run(plan.PlanRequest(**typed))


@commands.command(
    short_help="Show what a store or checkpoint holds.",
    epilog=_examples(
        "inspect /scratch/run",
        "inspect checkpoint --rows 0,500,-1 --png rows.png",
        "inspect checkpoint --rows 500-700 --key next.pixels --key action --gif rows.gif",
    ),
)
@click.argument("directory", metavar="DIR")
@click.option(
    "--png", metavar="FILE", callback=_path, help="Draw some rows' frames as a contact sheet."
)
@click.option(
    "--gif", metavar="FILE", callback=_path, help="Animate one environment's rows, oldest first."
)
@click.option(
    "--rows",
    metavar="ROWS",
    help="The rows to draw: 0,500 or 10-15 (default: eight, or for --gif the last 200 steps).",
)
@click.option(
    "--key",
    "keys",
    metavar="KEY",
    multiple=True,
    help="An image key to draw (default: all), or another key to add to the captions. "
    "Repeat it for more keys.",
)
@_json_option
def inspect(**typed: Any) -> int:
    """Show what DIR, a scratch_dir or a checkpoint, holds. Safe while a run is writing."""
    from rbstorage.cli import inspect

    return inspect.run(**typed)


@commands.command(
    short_help="Check a store or checkpoint for damage.",
    epilog=_examples("verify checkpoint", "verify /scratch/run --json"),
)
@click.argument("directory", metavar="DIR")
@_json_option
def verify(directory: str, as_json: bool) -> int:
    """Check the checksums in DIR, a scratch_dir or a checkpoint. Safe while a run is writing."""
    from rbstorage.cli import verify

    return verify.run(directory, as_json)


@commands.command(
    short_help="Copy or merge buffers and data sets into another format.",
    epilog=_examples(
        "convert demos.hdf5 demos --keys obs.agentview_image,actions",
        "convert lerobot/pusht demos --resize 128x96",
        "convert run-1/checkpoint run-2/checkpoint merged",
        "convert checkpoint rows.zarr --to zarr",
        "convert stock_scratch_dir checkpoint --rows 250000",
    ),
)
@click.argument("paths", metavar="SOURCE... TARGET", nargs=-1)
@click.option(
    "--to",
    "target_format",
    type=click.Choice(["rbstorage", "zarr", "memmap"], case_sensitive=False),
    help="The format of TARGET (default: rbstorage).",
)
@click.option(
    "--keys",
    metavar="KEY,...",
    multiple=True,
    help="Read only these keys, and the episode ids and end flags (default: all).",
)
@click.option("--resize", metavar="WIDTHxHEIGHT", help="Scale video as it is decoded.")
@click.option(
    "--rows", metavar="N", help="The len(rb) of a stock scratch_dir, which does not record it."
)
@click.option(
    "--id-key",
    "id_keys",
    metavar="KEY",
    multiple=True,
    help="A key of episode ids to keep apart, besides the usual ones. Repeat it for more keys.",
)
def convert(paths: tuple[str, ...], **typed: Any) -> int:
    """Write the rows of every SOURCE, oldest first, to TARGET, which must not exist yet.

    A SOURCE is a checkpoint of this or of the stock storage, a run's scratch_dir,
    a TensorDict.memmap directory, a Zarr group, or a data set of robomimic, Minari or
    LeRobot.
    """
    from rbstorage.cli import convert

    if len(paths) < 2:
        raise UsageError(f"convert needs a SOURCE and a TARGET, but got {len(paths)} path(s).")
    return convert.run(paths[:-1], paths[-1], **typed)


@commands.command(
    short_help="List or remove the temporary stores of dead runs.",
    epilog=_examples("clean", "clean --yes", "clean /scratch/tmp --yes"),
)
@click.argument("directory", metavar="[DIR]", required=False)
@click.option("--yes", "-y", is_flag=True, help="Remove them.")
@_json_option
def clean(directory: str | None, yes: bool, as_json: bool) -> int:
    """List the temporary stores that dead runs left in DIR, or in the usual directories."""
    from rbstorage.cli import clean

    return clean.run(directory, yes, as_json)


@commands.command(epilog=_examples("demo", "demo --steps 20k"))
@click.option("--steps", metavar="N", default="5000", help="Steps to collect (default: 5,000).")
@_json_option
def demo(steps: str, as_json: bool) -> int:
    """Compare with LazyMemmapStorage on Atari Pong."""
    from rbstorage.cli import demo

    return demo.run(steps, as_json)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if sys.platform == "win32":
        complain("Linux or macOS is needed. On Windows, run it under WSL 2.")
        return WRONG_USAGE
    try:
        with output.warnings_as_complaints():
            status = commands.main(arguments, prog_name="rbstorage", standalone_mode=False)
        sys.stdout.flush()
    except click.Abort:
        return _INTERRUPTED
    except click.ClickException as error:
        message = error.format_message()
        is_split = "extra argument" in message
        complain(f"{message}. Put quotes around a value that has spaces." if is_split else message)
        return WRONG_USAGE
    except (BrokenPipeError, SystemExit) as error:
        # click and rich turn a broken pipe into status 1, which here means damage.
        if isinstance(error, SystemExit) and error.code != 1:
            raise
        # The reader has left, and Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _READER_LEFT
    except (UsageError, OSError) as error:
        complain(str(error))
        return WRONG_USAGE
    except Exception:
        # Python would exit with the same status, but print the message as it is.
        output.print_traceback()
        return BAD_NEWS
    return status or FINE
