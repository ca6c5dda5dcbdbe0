"""A ring has about a hundred shards at most, however little its rows share."""

import pytest
import torch
from tensordict import TensorDict

from tests.buffers import buffer, rows_of

ROWS = 400


@pytest.mark.filterwarnings("ignore:.*shares few frames:rbstorage.StorageWarning")
@pytest.mark.parametrize("config", ["raw", "zstd"])
def test_channels_that_share_nothing_do_not_make_thousands_of_shards(config):
    # They are mostly zeros, as after a ReLU. Channels of noise would not be cut into planes.
    rb, features = buffer(ROWS, config), (torch.randn(2 * ROWS, 64, 16, 16) - 1).relu()
    with rb.storage:
        for part in features.split(8):
            rb.extend(TensorDict(features=part, batch_size=[8]))
            assert rb.storage.stats().shards <= 120
        assert rb.storage.stats().shards >= 50
        assert torch.equal(rows_of(rb)["features"], features[ROWS:])
