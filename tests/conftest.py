pytest_plugins = [
    "tests.support.labs",
    "tests.support.libvirt",
    "tests.support.servers",
    "tests.support.xen_fixtures",
]
