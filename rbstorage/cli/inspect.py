"""`rbstorage inspect`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from rbstorage.cli import output, values
from rbstorage.cli.episodes import describe_episodes, episode_lines
from rbstorage.cli.output import BAD_NEWS, FINE, UsageError
from rbstorage.errors import CorruptStoreError
from rbstorage.format import files
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, show_key
from rbstorage.format.shards.record import NO_CODEC
from rbstorage.snapshot import Snapshot, open_live, stats_of, status_of
from rbstorage.system.directory import Directory
from rbstorage.terminal import print_trimmed, table
from rbstorage.units import format_size

_STATUSES = {
    "checkpoint": "a checkpoint",
    "live": "a store that is in use",
    "closed": "a closed store",
    "interrupted": "a store whose run ended without closing it",
    "unwritten": "a store",
}


def _tier(in_ram: bool) -> str:
    return "ram" if in_ram else "disk"


def _key(column: Column) -> dict[str, Any]:
    field = column.field
    return {
        "key": field.key,
        "dtype": field.dtype,
        "shape": field.shape,
        "planes": column.layout.planes if column.layout else 0,
        "tier": _tier(column.in_ram),
    }


def _shard_groups(snapshot: Snapshot) -> list[dict[str, Any]]:
    groups: dict[tuple[int, bool, str], list[int]] = {}
    for record in snapshot.manifest.shards:
        totals = groups.setdefault((record.kind, record.in_ram, record.codec), [0, 0, 0])
        for place, amount in enumerate((1, record.planes, record.occupied_bytes(0))):
            totals[place] += amount
    return [
        {
            "dtype": snapshot.manifest.kinds[kind].dtype,
            "shape": snapshot.manifest.kinds[kind].shape,
            "tier": _tier(in_ram),
            "compressed": codec != NO_CODEC,
            "codec": codec,
            **dict(zip(("shards", "planes", "frame_bytes"), totals, strict=True)),
        }
        for (kind, in_ram, codec), totals in sorted(groups.items())
    ]


def describe(root: Path) -> dict[str, Any]:
    snapshot = open_live(root)
    found = {"path": str(root), "status": status_of(root, snapshot)}
    if snapshot is None or not snapshot.manifest.columns:
        return {**found, "rows": 0, "episodes": None, "keys": []}
    manifest = snapshot.manifest
    ram_bytes = sum(column.size for column in manifest.columns if column.in_ram)
    ram_bytes += sum(record.occupied_bytes(0) for record in manifest.shards if record.in_ram)
    disk_bytes = files.occupied_bytes(Directory(root))
    stats = stats_of(manifest, snapshot.state, disk_bytes=disk_bytes, ram_bytes=ram_bytes).as_dict()
    del stats["pinned_bytes"]  # Only the run knows where its checkpoints are.
    return {
        **found,
        "backend": manifest.backend,
        **stats,
        "rows_written": snapshot.tally.rows_written,
        "episodes": describe_episodes(root, snapshot),
        "keys": [_key(c) for c in manifest.columns if not c.field.is_empty_container],
        "tiers": _shard_groups(snapshot),
    }


def _type(entry: dict[str, Any]) -> str:
    return "JSON" if entry["dtype"] == JSON else f"{entry['dtype']} {entry['shape']}"


def _show(store: dict[str, Any], console: Console) -> None:
    console.print(f"{store['path']}: {_STATUSES[store['status']]}", style="bold", soft_wrap=True)
    if not store["keys"]:
        console.print("It has no rows on record.")
        return
    written_bytes = store["logical_bytes"] / store["saving"]
    in_ram = f" and {format_size(store['ram_bytes'])} in RAM" if store["ram_bytes"] else ""
    if in_ram and store["status"] != "live":
        in_ram += " (lost with the run)"
    console.print(
        f"{store['rows']:,} of {store['max_rows']:,} rows, {store['rows_written']:,} written in "
        f"all, {store['backend']} backend",
        f"{format_size(store['disk_bytes'])} on disk{in_ram}",
        f"The written rows take {format_size(written_bytes)}, "
        f"{store['saving']:.1f}x less than {format_size(store['logical_bytes'])} of arrays",
        *episode_lines(store["episodes"], store["rows"]),
        sep="\n",
    )
    console.line()
    keys = table("Key", "Each row", "Stored as", "Tier", left=4)
    for key in store["keys"]:
        form = f"ids of {key['planes']:,} planes" if key["planes"] else "values"
        form = "ids of texts" if key["dtype"] == JSON else form
        keys.add_row(show_key(key["key"]), _type(key), form, key["tier"])
    print_trimmed(console, keys)
    if store["tiers"]:
        shards = table("Planes of", "Tier", "Codec", "Shards", "Planes", "Size", left=3)
        for group in store["tiers"]:
            codec = group["codec"] if group["compressed"] else "raw"
            amounts = f"{group['shards']:,}", f"{group['planes']:,}"
            size = format_size(group["frame_bytes"])
            shards.add_row(_type(group), group["tier"], codec, *amounts, size)
        console.line()
        print_trimmed(console, shards)


def _check_drawing(
    roots: list[Path], rows: str | None, keys: Sequence[str], png: str | None, gif: str | None
) -> None:
    if (rows is not None or keys) and not (png or gif):
        option = "--key" if keys else "--rows"
        raise UsageError(f"{option} chooses what is drawn. Add --png rows.png or --gif rows.gif.")
    if (png or gif) and len(roots) > 1:
        option = "--png" if png else "--gif"
        raise UsageError(f"{option} draws one store, but there are {len(roots)}. Give {roots[0]}.")
    if png and gif and os.path.realpath(png) == os.path.realpath(gif):
        raise UsageError(f"--png and --gif both name {png}. Give each its own file.")


def run(
    directory: str,
    rows: str | None,
    keys: Sequence[str],
    png: str | None,
    gif: str | None,
    as_json: bool,
) -> int:
    roots = values.stores(directory)
    _check_drawing(roots, rows, keys, png, gif)
    drawn: list[str] = []
    found, status = [], FINE
    for root in roots:
        try:
            if png or gif:
                from rbstorage.cli.drawing.files import draw

                drawn = draw(root, rows, keys, png, gif)
            found.append(describe(root))
        except CorruptStoreError as error:
            found.append({"path": str(root), "status": "damaged", "error": str(error)})
            status = BAD_NEWS
    if as_json:
        output.print_json({"stores": found})
        return status
    console = output.make_console()
    for place, store in enumerate(found):
        console.line(place > 0)
        if "error" in store:
            output.complain(store["error"])
        else:
            _show(store, console)
    if drawn:
        console.print("", *drawn, sep="\n", soft_wrap=True)
    return status
