import gc
import sys

pytest_plugins = [
    "tests.support.labs",
    "tests.support.libvirt",
    "tests.support.servers",
    "tests.support.xen_fixtures",
]


def pytest_collection_finish():
    # Hypothesis also draws from the literals of whichever modules happen to be loaded, so a
    # seeded test would get other inputs after other tests.
    if providers := sys.modules.get("hypothesis.internal.conjecture.providers"):
        providers.is_local_module_file = lambda path: False
    # Or each full collection would walk every test and module, and pause the servers in here.
    gc.collect()
    gc.freeze()
