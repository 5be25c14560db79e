pytest_plugins = ["tests.support.labs"]
