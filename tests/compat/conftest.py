_LONGEST = ("test_tempest.py", "test_schemathesis.py")


def pytest_collection_modifyitems(items):
    """Start one long file on each worker.

    xdist gives a worker its next file while two tests of this one remain, so in any other order the
    second long file may queue behind the first while the other worker idles.
    """
    rank = {name: place for place, name in enumerate(_LONGEST)}
    items.sort(key=lambda item: rank.get(item.path.name, len(rank)))
