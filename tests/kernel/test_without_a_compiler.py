"""Where the kernel is not built, everything still works, and delta files still open."""

import subprocess
import sys
from pathlib import Path

from tests.buffers import buffer, write

SCRIPT = """
import sys, warnings
sys.modules["rbstorage.kernel._native"] = None
import rbstorage
from rbstorage.cli.main import main
from rbstorage.snapshot import Snapshot
from tests.buffers import assert_holds, buffer, ring, write

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    rb, other = (buffer(compression="auto", scratch_dir=each) for each in (sys.argv[1], None))
    rbstorage.resume(rb)
    assert_holds(write(rb, 40, 70), ring(70))
print(sum("without its compiled kernel" in str(each.message) for each in caught))
print(*sorted({each.codec for each in Snapshot.open(rb.storage._store.root).manifest.shards}))
main(["--version"])
"""


def test_a_delta_store_goes_on_under_zstd(tmp_path):
    write(buffer(config="delta", scratch_dir=tmp_path), 0, 40).storage.close()
    command, root = [sys.executable, "-c", SCRIPT, tmp_path], Path(__file__).parents[2]
    warnings, codecs, _, kernel = subprocess.check_output(command, cwd=root).splitlines()[-4:]
    assert (warnings, codecs) == (b"1", b"delta zstd")
    assert kernel.startswith(b"kernel: not built")
