"""Reads zarr groups with zarr-python or tensorstore, and saves what it saw as .npz files."""

import json
import sys
from pathlib import Path

import numpy as np


class ZarrPython:
    def __init__(self, root):
        import zarr

        self.group = zarr.open_group(root, mode="r")
        self.keys = self.group.attrs["rbstorage"]["keys"]
        for entry in self.keys:
            array = self.group[entry["array"]]
            assert array.metadata.dimension_names[0] == "row" and array.shards

    def attributes(self, name):
        return self.group[name].attrs

    def values(self, name):
        return self.group[name][:]


class TensorStore:
    """It has no notion of a group, so the list of keys comes from the file."""

    def __init__(self, root):
        self.root = root
        self.keys = json.loads((root / "zarr.json").read_text())["attributes"]["rbstorage"]["keys"]

    def open(self, name):
        import tensorstore

        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(self.root / name)}}
        return tensorstore.open(spec, read=True).result()

    def attributes(self, name):
        return self.open(name).spec().to_json()["metadata"]["attributes"]

    def values(self, name):
        return self.open(name).read().result()


def read_group(group):
    result = {}
    for entry in group.keys:
        about, values = group.attributes(entry["array"]), group.values(entry["array"])
        if "planes" in about:
            slots = group.attributes(about["planes"])["slots"]
            planes = group.values(about["planes"])[(values >> 24) * slots + (values & 0xFFFFFF)]
            planes = planes.reshape(len(values), *(about["view"][axis] for axis in about["order"]))
            values = planes.transpose(0, *1 + np.argsort(about["order"]))
            values = values.reshape(len(values), *about["shape"])
        if about["value_dtype"] != "json":
            result["/".join(entry["key"])] = values
    return result


if __name__ == "__main__":
    reader = {"zarr": ZarrPython, "tensorstore": TensorStore}[sys.argv[1]]
    for root in map(Path, sys.argv[2:]):
        np.savez(f"{root}.npz", **read_group(reader(root)))
    assert "rbstorage" not in sys.modules
