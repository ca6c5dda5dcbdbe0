"""Manifests as text. Each version of the format has a module that names its members."""

import json
from typing import Any

from rbstorage.format.manifest import FORMAT_VERSION, Manifest
from rbstorage.format.state import manifest_digest
from rbstorage.format.versions import v1, v2

# The most keys, nested deepest, with the longest names, take 202 MB once JSON has escaped them.
MAX_MANIFEST_BYTES = 2**28

# Version 3 adds only forms of the delta codec, so its manifest is that of version 2.
_LOADERS = {1: v1.load, 2: v2.load, 3: v2.load}


class NewerVersionError(ValueError):
    """A later release wrote the file."""


def check_version(version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerVersionError(
            f"has format version {version}, but this rbstorage reads up to version {FORMAT_VERSION}"
        )


def load_manifest(text: bytes, digest: int | None = None) -> Manifest:
    """The text may have been altered in any way. Every fault is a ValueError."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    version: Any = document.get("version") if isinstance(document, dict) else None
    check_version(version)
    if digest is not None and manifest_digest(text) != digest:
        raise ValueError("its checksum does not match")
    if type(version) is not int or version not in _LOADERS:
        raise ValueError("it has an impossible version")
    return _LOADERS[version](document)


def dump_manifest(manifest: Manifest) -> bytes:
    """In the latest version, which every store gets before it is changed."""
    # A manifest is frozen, so its text can be kept on it.
    kept = vars(manifest)
    if "_text" not in kept:
        kept["_text"] = v2.dump(manifest)
    return bytes(kept["_text"])
