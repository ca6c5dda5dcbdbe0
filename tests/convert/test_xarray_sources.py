"""What xarray wrote converts to the values and axes that xarray reads, or is refused."""

import shutil
import sys

import numpy as np
import pytest
import torch

from rbstorage.convert import source
from tests import oracle
from tests.convert.formats import assert_fails, convert, grid, loaded, memmap

zarr = pytest.importorskip("zarr", reason=oracle.NO_ZARR_PYTHON)
xarray = pytest.importorskip("xarray")
pytestmark = pytest.mark.filterwarnings("ignore")

GAPPY = np.array([[1.5, np.nan], [0.0, -2.25], [np.nan, 4.0], [7.0, 0.5], [3.0, 1.0]])
WHOLE = np.nan_to_num(GAPPY)
COUNTS = np.array([[0, 200], [3, 255], [128, 0], [1, 2], [9, 9]])
# By name: the values, their attributes, and their encoding.
CODED = {
    "plain": (GAPPY.astype("f4"), {}, {}),
    "integers": (COUNTS, {}, {}),
    "masked": (GAPPY, {}, {"_FillValue": -9999.0}),
    "missing": (GAPPY, {}, {"missing_value": -1.0, "_FillValue": None}),
    "masked_integers": (GAPPY.round(), {}, {"dtype": "i2", "_FillValue": -99}),
    "scaled": (WHOLE, {}, {"dtype": "i2", "scale_factor": 0.25}),
    "shifted": (WHOLE, {}, {"add_offset": 100.0}),
    "packed": (
        GAPPY,
        {},
        {"dtype": "u1", "scale_factor": 0.1, "add_offset": -3, "_FillValue": 255},
    ),
    "unsigned": (COUNTS.astype("i1"), {"_Unsigned": "true"}, {}),
    "signed": (COUNTS.astype("u1"), {"_Unsigned": "false"}, {}),
    "flags": (COUNTS > 100, {}, {}),
    "flags_as_bytes": ((COUNTS > 100).astype("i1"), {"dtype": "bool"}, {}),
    "metres": (WHOLE, {"units": "m"}, {}),
}


@pytest.fixture(params=[2, 3])
def write(request, tmp_path):
    def write(variables, **options):
        xarray.Dataset(variables).to_zarr(tmp_path / "a", zarr_format=request.param, **options)
        return tmp_path / "a"

    return write


def assert_as_xarray(rows, dataset):
    for name, variable in dataset.variables.items():
        oracle.assert_same(rows[name], torch.tensor(variable.values))


@pytest.mark.parametrize("is_zipped", [False, True])
def test_values_are_decoded(cli, tmp_path, write, monkeypatch, is_zipped):
    monkeypatch.setattr(source, "_MOST_BATCH_ROWS", 3)
    variables = {n: (("time", "joint"), v, attrs) for n, (v, attrs, _) in CODED.items()}
    encoding = {name: {**each, "chunks": (2, 2)} for name, (_, _, each) in CODED.items()}
    variables["time"], encoding["time"] = np.arange(5) / 4, {"dtype": "i2", "scale_factor": 0.25}
    path = write(variables, encoding=encoding)
    write({"packed": variables["packed"]}, group="next", encoding={"packed": encoding["packed"]})
    convert(cli, shutil.make_archive(path, "zip", path) if is_zipped else path, tmp_path / "b")
    rows = loaded(tmp_path / "b")
    assert_as_xarray(rows, xarray.open_zarr(path))
    assert_as_xarray(rows["next"], xarray.open_zarr(path, group="next"))
    np.testing.assert_allclose(rows["packed"], GAPPY, atol=0.06)


def test_plain_values_and_text_need_no_xarray(cli, tmp_path, write, monkeypatch):
    words = np.array(["a", "", "c", "d", "e"], object)
    path = write({"x": ("time", GAPPY[:, 0]), "n": ("time", COUNTS[:, 0]), "task": ("time", words)})
    expected = xarray.open_zarr(path).drop_vars("task").load()
    monkeypatch.setitem(sys.modules, "xarray", None)
    convert(cli, path, tmp_path / "b")
    assert_as_xarray(rows := loaded(tmp_path / "b"), expected)
    assert rows.get("task").tolist() == words.tolist()
    zarr.open_array(path / "n").attrs["scale_factor"] = 2.0
    assert_fails(cli, path, path / "n", "scale_factor", "pip install xarray", status=2)


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[s]"])
def test_times_become_integers(cli, tmp_path, write, dtype):
    path = write({"when": ("time", np.arange(7, 10).astype(dtype))})
    expected = xarray.open_zarr(path)["when"].values
    assert str(expected.dtype) in convert(cli, path, tmp_path / "b").err
    assert loaded(tmp_path / "b")["when"].tolist() == expected.astype("int64").tolist()


def test_coordinates_of_other_axes_are_left_out(cli, tmp_path):
    days = np.arange("2024-01-01", "2024-01-03", dtype="datetime64[D]").astype("datetime64[ns]")
    coordinates = {"time": days, "joint": ["a", "b"], "limit": ("joint", [1, 2]), "robot": 7}
    dataset = xarray.Dataset({"angle": (("time", "joint"), GAPPY[:2])}, coordinates)
    dataset.to_zarr(tmp_path / "a")
    assert "joint, limit, robot." in convert(cli, tmp_path / "a", tmp_path / "b").err
    rows = loaded(tmp_path / "b")
    assert set(rows.keys()) == {"angle", "time"}
    assert rows["time"].tolist() == days.astype("int64").tolist()
    oracle.assert_same(rows["angle"], torch.tensor(GAPPY[:2]))


def test_units_that_xarray_cannot_decode(cli, write):
    path = write({"when": ("time", np.arange(3), {"units": "steps since the start"})})
    assert_fails(cli, path, path / "when", "cannot decode", status=2)


@pytest.mark.parametrize("other", [(("joint", "time"), np.eye(3)), ("joint", np.ones(3))])
def test_an_array_whose_first_axis_is_not_the_rows(cli, write, other):
    path = write({"a": (("time", "joint"), np.eye(3)), "b": other})
    assert_fails(cli, path, path / "a", path / "b", "transpose", status=2)


def test_the_default_fill_value_of_zarr_2_is_not_guessed_at(cli, tmp_path):
    root = zarr.open_group(path := tmp_path / "a", mode="w", zarr_format=2)
    array = root.create_array("n", shape=(5,), dtype="u1", fill_value=0)
    array[:] = COUNTS[:, 0]
    convert(cli, path, tmp_path / "b")
    assert loaded(tmp_path / "b")["n"].tolist() == COUNTS[:, 0].tolist()
    array.attrs["_ARRAY_DIMENSIONS"] = ["time"]
    assert np.isnan(xarray.open_zarr(path, consolidated=False)["n"][0])
    assert_fails(cli, path, path / "n", "fill_value 0", status=2)


def test_a_code_without_dimension_names(cli, tmp_path):
    root = zarr.open_group(path := tmp_path / "a", mode="w")
    root.create_array("n", data=COUNTS, attributes={"scale_factor": 0.5})
    assert_fails(cli, path, path / "n", "scale_factor", status=2)


def test_a_group_of_ours_that_xarray_wrote_again(cli, tmp_path):
    rows = grid(3, 3).select("step")
    rows["half"], rows["odd"] = rows["step"].double() / 2, rows["step"] % 2 == 1
    convert(cli, memmap(tmp_path / "a", rows), tmp_path / "b", "--to", "zarr")
    dataset = xarray.open_zarr(tmp_path / "b").drop_encoding()
    dataset.to_zarr(tmp_path / "c", encoding={"half": {"dtype": "i2", "scale_factor": 0.5}})
    convert(cli, tmp_path / "c", tmp_path / "d")
    oracle.assert_same(loaded(tmp_path / "d", 9, ndim=2), rows)
    dataset.assign(step=dataset["step"].T).to_zarr(tmp_path / "e")
    assert_fails(cli, tmp_path / "e", "transpose", status=2)
