def pytest_addoption(parser):
    group = parser.getgroup("soak")
    group.addoption("--seed", type=int, help="of the soak (default: fixed; random for a long one)")
    group.addoption("--steps", type=int, default=0, help="soak for at least this many steps")
    group.addoption("--minutes", type=float, default=0, help="soak for at least this long")
