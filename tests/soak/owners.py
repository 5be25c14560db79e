"""Looks for an address, a MAC or a VLAN that has two owners, in the API and on the hosts."""

import json
from collections import defaultdict

from quantum_agents.store import Store

_SEGMENT = ("network_type", "physical_network", "segmentation_id")


def saved_state(host):
    """What its agent has heard, and would rebuild the host from."""
    with (host.state_dir / "state.jsonl").open() as file:
        switch = json.loads(file.readline())["switch"]
    return Store(host.state_dir, host.name, switch).read()


def segment_claims(networks):
    return {(tuple(each[f"provider:{key}"] for key in _SEGMENT), each["id"]) for each in networks}


def port_claims(ports):
    for port in ports:
        for address in (port["mac_address"], *(ip["ip_address"] for ip in port["fixed_ips"])):
            yield (port["network_id"], address), port["id"]


def host_claims(host):
    for each in saved_state(host).networks.values():
        yield tuple(getattr(each.segment, key) for key in _SEGMENT), each.network_id


def floating_claims(floating_ips):
    return [(each["floating_ip_address"], each["id"]) for each in floating_ips]


def disputes(claims):
    owners = defaultdict(set)
    for thing, owner in claims:
        owners[thing].add(owner)
    return [f"{thing} belongs to {sorted(ids)}" for thing, ids in owners.items() if len(ids) > 1]


def look(api, hosts):
    """Each list is one moment's. The hosts are judged by the networks that outlast the look."""
    before = segment_claims(api.list("network"))
    carried = [list(host_claims(host)) for host in hosts]
    lasting = before & segment_claims(api.list("network"))
    views = [before, port_claims(api.list("port")), floating_claims(api.list("floatingip"))]
    views += [[*lasting, *claims] for claims in carried]
    return [dispute for view in views for dispute in disputes(view)]
