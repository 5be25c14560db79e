"""The rules: a module for each resource, address allocation, bindings and host state.

Writers on PostgreSQL take named locks, always in this order: VIFs, hosts, networks, segment ids.
Whoever changes a network or anything in it holds that network's lock.
"""
