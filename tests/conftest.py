import contextlib
import gc
import json

import pytest
import torch
from hypothesis import HealthCheck, settings

from rbstorage import SafeMemmapStorage, kernel
from rbstorage.cli.main import main
from rbstorage.store import Store
from tests import runs
from tests.oracle import CONFIGS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Threads only get in each other's way on batches this small.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def sb3_logs(tmp_path_factory):
    """Every model that learns would leave a directory in /tmp."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SB3_LOGDIR", str(tmp_path_factory.mktemp("sb3")))
        yield


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run property tests for much longer")
    parser.addoption("--kernel", default=kernel.selected(), choices=kernel.INSTRUCTION_SETS)


def pytest_configure(config):
    kernel.select(config.getoption("--kernel"))
    runs.THOROUGH = config.getoption("--thorough")


@pytest.fixture(params=CONFIGS)
def make_storage(request):
    """Makes storages of each backend, codec and tier in turn, and closes them afterwards."""
    with contextlib.ExitStack() as held:
        yield lambda max_size, **options: held.enter_context(
            SafeMemmapStorage(max_size, **CONFIGS[request.param], **options)
        )


def pytest_collection_modifyitems(items):
    for item in items:
        if "make_storage" in item.fixturenames:
            item.add_marker(pytest.mark.filterwarnings("ignore:.*to RAM:rbstorage.StorageWarning"))


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all the objects of torch's modules.


@pytest.fixture
def cleaned_up(monkeypatch):
    """A storage left to the garbage collector would close during some later test."""
    stores, create = [], Store.create

    def create_and_note(options):
        stores.append(create(options))
        return stores[-1]

    monkeypatch.setattr(Store, "create", create_and_note)
    yield
    for store in stores:
        if not store.is_closed:
            store.close(remove=True)


@pytest.fixture
def cli_json(capfd):
    """Runs a command with --json, checks its exit status, and gives what it printed."""

    def run(*arguments, status=0):
        capfd.readouterr()
        assert main([*map(str, arguments), "--json"]) == status
        return json.loads(capfd.readouterr().out)

    return run
