"""`rbstorage demo`."""

from dataclasses import asdict

from rbstorage.cli import output, values
from rbstorage.cli.output import BAD_NEWS, FINE, UsageError
from rbstorage.errors import StorageFullError
from rbstorage.terminal import table
from rbstorage.units import format_size

_PROJECTED_STEPS = 1_000_000


def run(steps_text: str, as_json: bool) -> int:
    steps = values.count(steps_text, "--steps")
    try:
        with output.stdout_to_stderr(), output.progress(f"Playing {steps:,} steps") as report:
            from rbstorage.demo import compare as demo

            results = demo.compare(steps, report)
    except ImportError as error:
        raise UsageError(str(error)) from None
    except StorageFullError as error:
        output.complain(str(error))
        return BAD_NEWS
    checked_rows = sum(result.checked_rows for result in results)
    wrong_rows = sum(result.wrong_rows for result in results)
    status = BAD_NEWS if wrong_rows else FINE
    if as_json:
        output.print_json({"steps": steps, "storages": list(map(asdict, results))})
        return status

    rows = table(
        "Storage", "On disk", "Each step", "Saving", f"sample({demo.BATCH_ROWS})", "1M steps"
    )
    for result in results:
        step_bytes = result.disk_bytes / steps
        rows.add_row(
            result.storage,
            format_size(result.disk_bytes),
            format_size(step_bytes),
            f"{results[0].disk_bytes / max(result.disk_bytes, 1):.1f}x",
            f"{1000 * result.sample_seconds:.1f} ms",
            format_size(step_bytes * _PROJECTED_STEPS),
        )
    console = output.make_console()
    console.print(f"{steps:,} steps of {demo.ENV_NAME}, in stacks of four frames", style="bold")
    console.line()
    console.print(rows)
    console.line()
    console.print("The last column is projected, and the others are measured.")
    if wrong_rows:
        verdict = f"{wrong_rows:,} of {checked_rows:,} sampled rows differ from {demo.STOCK}'s."
    else:
        verdict = f"All {checked_rows:,} sampled rows equal {demo.STOCK}'s, in every key."
    console.print(verdict, style="bold red" if wrong_rows else "green")
    return status
