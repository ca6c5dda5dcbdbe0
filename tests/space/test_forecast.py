"""The pure forecast, on measurements that are made up."""

import pytest

from rbstorage.format.manifest import Manifest
from rbstorage.space.forecast import Evidence, Rate, forecast
from rbstorage.space.room import Limits
from rbstorage.space.verdict import Machine, describe
from rbstorage.system.disk import Disk
from rbstorage.system.memory import Memory

ROWS, GB = 100_000, 10**9
RING = Manifest("", "memmap", "store", "", shape=(ROWS,))
# One plane of 1,000 bytes a row, which compresses to 400.
STEP = Rate(1, 1000, 400)


def stacks(rate=STEP, **changes):
    """What 1,000 transitions of stacks of four show."""
    frame_bytes = int(1000 * rate.stored_bytes)
    evidence = Evidence(rate, rate, 10, 1000, frame_bytes, 1000, 5000, overall=rate)
    return forecast(RING, evidence._replace(**changes))


def test_steady_rows_are_multiplied_out():
    found = stacks()
    assert found.expected.frame_bytes == found.least.frame_bytes == ROWS * 400
    assert found.expected.stored_bytes < found.expected.peak_bytes < found.cautious.peak_bytes


def test_first_stacks_count_once_in_a_ring_of_any_size():
    need = stacks(frame_bytes=1000 * 400 + 123_000).expected
    assert need.frame_bytes == ROWS * 400 + 123_000
    assert need.resized(2000).frame_bytes == 2000 * 400 + 123_000


def test_quiet_rows_of_the_past_do_not_lower_it():
    assert stacks(frame_bytes=1000).expected.frame_bytes == ROWS * 400


def test_advice_goes_by_the_latest_rows_if_they_are_noisier():
    found = stacks(latest=Rate(1, 1000, 700))
    assert found.expected.frame_bytes == ROWS * 400
    assert found.cautious.frame_bytes > ROWS * 700


def test_no_frame_is_expected_to_be_larger_than_it_is_raw():
    assert stacks(growth=2.0).cautious.frame_bytes == ROWS * 1000


def test_scattered_rows_share_nothing():
    found = stacks(scatters=True)
    assert found.expected.frame_bytes == 5 * found.least.frame_bytes == ROWS * 2000


def test_advice_counts_on_sharing_for_short_episodes_but_not_for_shuffled_rows():
    assert stacks(STEP.times(2)).cautious.rate.planes == 2
    assert stacks(STEP.times(2), overall=STEP.times(4)).cautious.rate.planes == 5


def test_the_digest_index_takes_ram_from_the_fallback_and_may_not_fit_itself():
    def machine(available_bytes):
        disk = Disk(100 * GB, 50 * GB, None, 4096, None)
        return Machine(Limits(), disk, Memory(16 * GB, available_bytes))

    need = stacks().expected.resized(10**7)
    assert need.index_bytes > 12 * need.steps
    roomy, short = machine(4 * GB), machine(need.index_bytes - 1)
    assert roomy.room(need.with_frames_times(0)).ram_bytes == (
        roomy.room(need).ram_bytes + need.index_bytes
    )
    assert (roomy.judge(need), short.judge(need)) == ("disk", "no")
    assert "of RAM for the frame index" in describe(need, short, "/scratch", '"pixels"')


@pytest.mark.parametrize("room_bytes", [10**6, 10**7])
def test_the_step_at_which_the_room_is_full(room_bytes):
    need = stacks().expected
    assert need.full_at_step(room_bytes) == (room_bytes - need.dense_bytes) // 400
    assert need.full_at_step(need.stored_bytes) is None
