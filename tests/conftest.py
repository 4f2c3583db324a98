import contextlib
import gc
import os
import signal
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from gpus import IS_SIMULATED, LINKS, set_link
from harness import Resources
from hosts import Cluster, why_no_cluster
from hypothesis import HealthCheck, settings
from running import running_fork_server

HAS_GPUS = dist.is_nccl_available() and torch.cuda.device_count() > 0

os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
# torch asks DNS for the name behind every store connection, and a lost answer costs 5 s. Ask nobody.
os.environ["RES_OPTIONS"] = "attempts:0"
# The records of the tests' failures must not crowd out the user's own.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["TMPDIR"] = tempfile.tempdir = os.path.join(tempfile.gettempdir(), f"tests-{os.getuid()}")
    os.makedirs(tempfile.tempdir, exist_ok=True)
# Ranks are forked from this process, and OpenMP's threads do not survive that.
torch.set_num_threads(1)
if HAS_GPUS:
    # torch rebuilds a thread pool at its first use after a fork. Autograd's threads, one for each GPU, would race to.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
# A shell starts its background jobs with Ctrl+C ignored, which the ranks would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="start every program in a new interpreter")


def pytest_configure(config):
    config.addinivalue_line("markers", "simulator: an `nccl` test that real GPUs cannot run")
    is_worker = hasattr(config, "workerinput")
    if sys.platform == "linux" and not is_worker and not config.getoption("fresh"):
        server = contextlib.ExitStack()
        server.enter_context(running_fork_server())
        config.add_cleanup(server.close)


def pytest_report_header():
    return [] if HAS_GPUS else ["There is no GPU, so the NCCL tests are deselected. `make test-gpu` runs them."]


def _is_a_further_case(item):
    if sample := item.get_closest_marker("sample"):
        return item.callspec.id not in sample.args
    is_on_tcp = hasattr(item, "callspec") and item.callspec.params.get("either_transport") == "tcp"
    return is_on_tcp and not item.get_closest_marker("both_transports")


def _has_its_gpus(item):
    if item.get_closest_marker("simulator"):
        return IS_SIMULATED
    return HAS_GPUS or not item.get_closest_marker("nccl")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _has_its_gpus(item)])
    items[:] = filter(_has_its_gpus, items)
    for item in filter(_is_a_further_case, items):
        item.add_marker("slow")
    # A test that takes minutes must not begin last. Each worker starts with two, so they are spread out.
    for place, item in enumerate([item for item in items if item.get_closest_marker("timeout")]):
        items.insert(2 * place, items.pop(items.index(item)))


def pytest_collection_finish():
    # Ranks are forked from this process. Their collections would otherwise copy and visit all of torch's objects.
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    # Triton prints pages about leaks if its objects are still frozen at exit.
    gc.unfreeze()


@pytest.fixture
def cluster(tmp_path):
    if reason := why_no_cluster():
        pytest.skip(reason)
    with Cluster(tmp_path) as hosts:
        yield hosts


@pytest.fixture(params=["shm", "tcp"])
def either_transport(request, monkeypatch):
    """What "auto" comes to on one host."""
    if request.param == "tcp":
        monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "TCP")
    return request.param


@pytest.fixture(params=LINKS)
def either_link(request):
    """One run in which NCCL reports a dead peer, and one in which it does not."""
    set_link(request.param)
    return request.param


@pytest.fixture(autouse=True)
def nothing_is_left_behind(request):
    before, excepthook = Resources.now(), sys.excepthook
    yield
    if request.node.get_closest_marker("nccl"):
        assert not torch.cuda.is_initialized(), "no rank that is forked from this process could use CUDA now"
        for name in LINKS["network"].keys() - before.environment.keys():
            os.environ.pop(name, None)
    before.assert_restored()
    assert sys.excepthook is excepthook
    assert not dist.is_initialized()
