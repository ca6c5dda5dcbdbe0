import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rbstorage.units import format_size, parse_count, parse_shape, parse_size


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("200GB", 200 * 10**9),
        (" 200 gb ", 200 * 10**9),
        ("200G", 200 * 10**9),
        ("1.5 TiB", 3 * 2**39),
        ("4Gi", 4 * 2**30),
        ("500m", 500 * 10**6),
        ("1,500 MB", 1500 * 10**6),
        ("4.35GB", 4_350_000_000),
        (".5k", 500),
        ("1.1KiB", 1126),
        ("2e9", 2 * 10**9),
        ("512 bytes", 512),
        ("0", 0),
        (0, 0),
        (2e9, 2 * 10**9),
        (10**10 / 3, 3_333_333_333),
        (2**53 + 1, 2**53 + 1),
        (np.int64(7), 7),
        (np.float32(1024), 1024),
    ],
)
def test_sizes_are_read_as_people_type_them(value, expected):
    size = parse_size(value, "disk_budget")
    assert size == expected
    assert type(size) is int


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (-1, "negative"),
        ("-5GB", "negative"),
        (float("nan"), "finite"),
        (float("inf"), "finite"),
        (0.5, "unit may be missing"),
        ("1.5", "unit may be missing"),
        ("1,5GB", "ambiguous"),
        ("0,500GB", "ambiguous"),
        ("1.000", "ambiguous"),
        ("10 Gbit", "unknown unit 'gbit'"),
        ("", "not a number"),
        ("GB", "not a number"),
        ("50%", "not a number"),
        ("1.2.3GB", "not a number"),
        ("1e999999999", "not a number"),
        pytest.param("9" * 10_000, "not a number", id="long"),
        ("1e30", "over the limit"),
    ],
)
def test_a_bad_size_is_named_with_its_cause_and_a_remedy(value, cause):
    with pytest.raises(ValueError, match=rf"^disk_budget=.*{cause}.*200GB") as caught:
        parse_size(value, "disk_budget")
    assert len(str(caught.value)) < 250


@pytest.mark.parametrize("value", [True, np.True_, None, b"1GB", [1], 1j])
def test_a_size_of_the_wrong_type_is_named(value):
    with pytest.raises(TypeError, match=r"^min_free=.*200GB"):
        parse_size(value, "min_free")


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (999, "999 B"),
        (1000, "1.0 kB"),
        (62e6, "62 MB"),
        (999.6e6, "1.0 GB"),
        (6e9, "6.0 GB"),
        (9.96e9, "10 GB"),
        (21.4e9, "21.4 GB"),
        (24e9, "24 GB"),
        (169.344e9, "169 GB"),
        (-2e12, "-2.0 TB"),
    ],
)
def test_sizes_print_in_decimal_units(size, text):
    assert format_size(size) == text


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**17))
def test_a_printed_size_reads_back_within_its_rounding(size):
    assert parse_size(format_size(size), "size") == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("larger", "smaller", "texts"),
    [
        (2**28 + 1, 2**28, ("268,435,457 B", "268,435,456 B")),
        (1.04e9, 999.6e6, ("1,040,000,000 B", "999,600,000 B")),
        (500.4, 500.2, ("501 B", "500 B")),
        (2**29, 2**28, ("537 MB", "268 MB")),
        (2**28, 2**28, ("268 MB", "268 MB")),
    ],
)
def test_sizes_that_are_compared_look_equal_only_if_they_are(larger, smaller, texts):
    assert (format_size(larger, beside=smaller), format_size(smaller, beside=larger)) == texts


@pytest.mark.parametrize(
    "text", ["1000000", "1M", "1m", "1e6", "1E+06", "1_000_000", "1,000,000", "1000k", "1000000.0"]
)
def test_every_spelling_of_a_million_agrees(text):
    assert parse_count(text, "--steps") == 1_000_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,5", "ambiguous"),
        ("1,5M", "ambiguous"),
        ("1.000", "ambiguous"),
        ("1.000.000", "ambiguous"),
        ("1.5", "not a whole number"),
        ("1e-3", "not a whole number"),
        ("-1", "negative"),
        ("1MB", "unknown unit"),
        ("1__0", "not a number"),
        ("many", "not a number"),
    ],
)
def test_a_bad_count_is_named(text, cause):
    with pytest.raises(ValueError, match=rf"^--steps={re.escape(repr(text))} .*{cause}.*1M"):
        parse_count(text, "--steps")


@pytest.mark.parametrize(
    "text",
    [
        "4,3,84,84",
        "(4, 3, 84, 84)",
        "(4, 3, 84, 84,)",
        "[4,3,84,84]",
        "4x3x84x84",
        "4 X 3 X 84 X 84",
        "4 3 84 84",
        "torch.Size([4, 3, 84, 84])",
    ],
)
def test_every_spelling_of_a_shape_agrees(text):
    assert parse_shape(text, "--shape") == (4, 3, 84, 84)


@pytest.mark.parametrize("text", ["17", "(17,)", "[17]"])
def test_a_shape_may_have_one_axis(text):
    assert parse_shape(text, "--shape") == (17,)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("()", "empty"),
        ("4,3x84", "ambiguous"),
        ("3,1,024", "ambiguous"),
        ("4,,84", "has ''"),
        ("4,0,84", "has '0'"),
        ("-1,84", "has '-1'"),
        ("4,84.5", "has '84.5'"),
        ("4,3 84", "has '3 84'"),
        ("(4,84]", "has '(4'"),
    ],
)
def test_a_bad_shape_is_named(text, cause):
    with pytest.raises(ValueError, match=rf"^--shape=.*{re.escape(cause)}.*4,3,84,84"):
        parse_shape(text, "--shape")


def test_the_probes_import_no_heavy_library():
    code = (
        "import sys, rbstorage.units; from rbstorage.system import disk, memory, ranks;"
        "print(sorted({'numpy', 'psutil', 'torch'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    assert output.strip() == b"[]"
