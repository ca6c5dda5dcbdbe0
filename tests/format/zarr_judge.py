"""Reads zarr groups with zarr-python and tensorstore, and saves what each saw as .npz files."""

import sys
from pathlib import Path

import numpy as np
import tensorstore
import zarr


def with_zarr(path):
    return zarr.open_array(path, mode="r")[:]


def with_tensorstore(path):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    return tensorstore.open(spec, read=True).result().read().result()


def read_group(root, read):
    group, result = zarr.open_group(root, mode="r"), {}
    for entry in group.attrs["rbstorage"]["keys"]:
        array, values = group[entry["array"]], read(root / entry["array"])
        about = array.attrs
        assert array.metadata.dimension_names[0] == "row" and array.shards
        if "planes" in about:
            slots = group[about["planes"]].attrs["slots"]
            planes = read(root / about["planes"])[(values >> 24) * slots + (values & 0xFFFFFF)]
            planes = planes.reshape(len(values), *(about["view"][axis] for axis in about["order"]))
            values = planes.transpose(0, *1 + np.argsort(about["order"]))
            values = values.reshape(len(values), *about["shape"])
        if about["dtype"] != "json":
            result["/".join(entry["key"])] = values
    return result


if __name__ == "__main__":
    for root in map(Path, sys.argv[2:]):
        for read in (with_zarr, with_tensorstore):
            np.savez(Path(sys.argv[1], f"{root.name}-{read.__name__}"), **read_group(root, read))
    assert "rbstorage" not in sys.modules
