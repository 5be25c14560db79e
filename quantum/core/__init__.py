"""The rules: a module for each resource, address allocation, bindings and host state.

docs/architecture.md has a map of them. Writers on PostgreSQL take named locks, in the order that
`quantum.db.transaction` gives. Whoever changes a network or anything in it holds that network's.
"""
