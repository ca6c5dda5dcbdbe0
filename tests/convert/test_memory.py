import tempfile
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from benchmarks import machine
from tests.convert.formats import FORMATS, checkpoint, convert, memmap, texts

ROWS, VALUES = 6_000, 1024


def peak_bytes(action):
    """The private memory that `action` adds at most. The page cache is the system's to size."""
    before = machine.settled_private_bytes()
    with machine.Peak(machine.private_bytes) as peak:
        action()
        peak.look()
    return peak.value - before


@pytest.mark.parametrize("name", FORMATS)
def test_long_texts_are_read_a_few_at_a_time(cli, tmp_path, name):
    path = checkpoint(
        tmp_path / "a", TensorDict(task=texts(["x" * 2**16] * 2048), batch_size=[2048])
    )
    assert peak_bytes(lambda: convert(cli, path, tmp_path / "b", "--to", name)) < 2**27


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_ten_times_the_rows_take_no_more_memory(cli, tmp_path_factory, name):
    def there_and_back(rows):
        with tempfile.TemporaryDirectory(dir=tmp_path_factory.getbasetemp()) as directory:
            a, b, c = (Path(directory, each) for each in "abc")
            memmap(a, TensorDict(state=torch.ones(VALUES).expand(rows, -1), batch_size=[rows]))
            return peak_bytes(
                lambda: (convert(cli, a, b, "--to", name), convert(cli, b, c, "--to", "memmap"))
            )

    usual, large = there_and_back(ROWS), there_and_back(10 * ROWS)
    assert large - usual < 9 * ROWS * VALUES * 4 / 4
