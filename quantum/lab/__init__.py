"""A small cloud in network namespaces: the demo, a sandbox, and the fixture of the wire tests."""
