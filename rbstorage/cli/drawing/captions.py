"""What is written above a row's frames."""

import json
from collections.abc import Sequence

import numpy as np

from rbstorage.cli.drawing.keys import END_FLAGS
from rbstorage.cli.drawing.rows import Reader
from rbstorage.cli.values import dotted
from rbstorage.format.manifest import Column
from rbstorage.format.schema import JSON, without_next

_MOST_NUMBERS = 16
_MOST_CHARACTERS = 500


def _numbers(value: np.ndarray) -> str:
    first = value.ravel()[:_MOST_NUMBERS].tolist()
    shown = [str(each) if isinstance(each, int) else f"{each:.4g}" for each in first]
    if value.size > _MOST_NUMBERS:
        shown.append("...")
    return shown[0] if value.size == 1 else f"[{', '.join(shown)}]"


def _text(stored: np.ndarray) -> str:
    values = [json.loads(each or b"null") for each in stored.flat]
    value = values[0] if len(values) == 1 else values
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def caption(reader: Reader, columns: Sequence[Column], row: int) -> list[str]:
    """A heading with the row's scalars, then a paragraph for each other key."""
    heading, paragraphs = [f"row {row}"], []
    if (envs := reader.snapshot.manifest.width) > 1:
        heading.append(f"env {row % envs}")
    names = [without_next(column.field.key) for column in columns]
    for column, short in zip(columns, names, strict=True):
        value, key = reader.read(column, row), column.field.key
        is_outcome = dotted(key[-1:]) in ("reward", *END_FLAGS) and names.count(short) == 1
        name = dotted(short if is_outcome else key)
        if column.field.dtype == JSON:
            paragraphs.append(f"{name}: {_text(value)}")
        elif dotted(key[-1:]) in END_FLAGS and value.size == 1:
            heading += [name] if value.any() else []
        elif value.size == 1:
            heading.append(f"{name} {_numbers(value)}")
        else:
            paragraphs.append(f"{name}: {_numbers(value)}")
    return ["    ".join(heading), *paragraphs]
