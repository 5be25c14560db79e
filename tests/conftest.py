import gc

pytest_plugins = [
    "tests.support.labs",
    "tests.support.libvirt",
    "tests.support.servers",
    "tests.support.xen_fixtures",
]


def pytest_collection_finish():
    """Or each full collection would walk every test and module, and pause the servers in here."""
    gc.collect()
    gc.freeze()
