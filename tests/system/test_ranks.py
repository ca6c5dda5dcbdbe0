import pytest

from rbstorage.system.ranks import Rank, current_rank


def test_the_index_is_global_and_the_share_is_the_nodes():
    environ = {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}
    assert current_rank(environ) == Rank(index=11, on_node=8)


def test_a_rank_alone_on_its_node_is_still_a_rank():
    assert current_rank({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}) == Rank(0, 1)


def test_ranks_are_taken_to_share_one_node_unless_the_launcher_says_otherwise():
    assert current_rank({"RANK": "1", "WORLD_SIZE": "4"}) == Rank(1, 4)


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"},
        {"RANK": "3"},
        {"WORLD_SIZE": "4"},
        {"RANK": "-1", "WORLD_SIZE": "4"},
        {"RANK": "4", "WORLD_SIZE": "4"},
        {"RANK": "first", "WORLD_SIZE": ""},
    ],
)
def test_a_single_process_has_no_rank(environ):
    assert current_rank(environ) is None


def test_the_default_is_the_environment_at_the_time_of_the_call(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    assert current_rank() == Rank(1, 2)
