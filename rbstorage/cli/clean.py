"""`rbstorage clean`."""

from rbstorage.cli import output, values
from rbstorage.cli.output import FINE
from rbstorage.store import find_leftovers
from rbstorage.system.disk import temporary_roots
from rbstorage.units import format_size


def run(directory: str | None, remove: bool, as_json: bool) -> int:
    places = temporary_roots() if directory is None else [values.directory(directory).absolute()]
    found = list(find_leftovers(places, remove=remove))
    total_bytes = sum(size for _, size in found)
    if as_json:
        stores = [{"path": str(path), "disk_bytes": size} for path, size in found]
        output.print_json({"stores": stores, "disk_bytes": total_bytes, "removed": remove})
        return FINE
    lines = [f"{format_size(size):>8}  {path}" for path, size in found]
    what = f"{len(found):,} temporary store{'s' * (len(found) > 1)}, {format_size(total_bytes)}"
    if not found:
        lines.append(f"No dead run left a temporary store in {' or '.join(map(str, places))}.")
    else:
        lines.append(
            f"Removed {what}." if remove else f"Dead runs left {what}. --yes removes them."
        )
    output.make_console().print(*lines, sep="\n", soft_wrap=True)
    return FINE
