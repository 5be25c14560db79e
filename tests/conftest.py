pytest_plugins = ["tests.support.labs", "tests.support.servers"]
