"""Freezes what this checkout stores, as tests/formats/NUMBER. It starts a lab, so it needs root.

scripts/as-root.sh .venv/bin/python -m tests.formats.make NUMBER [server|agent]
"""

import base64
import json
import re
import shutil
import sqlite3
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import msgspec
from sqlalchemy import make_url

from quantum.config import Config
from quantum.core.why import questions
from quantum.lab.cloud import Lab
from quantum.lab.probes import ping
from quantum.model import HostBridge
from quantum.model.questions import Question
from quantum.server import maintenance
from quantum.server.settings import read_settings
from quantum.statedir import StateFolder
from quantum_agents.remote.cables import Cables
from quantum_agents.remote.plan import Cable
from quantum_agents.store import Store
from quantum_agents.takeover import keeper
from tests.formats import frozen
from tests.support.postgres import Postgres
from tests.support.protocol import orders, report
from tests.support.routing import SINGLE, Pretender, new_floating, new_router, public
from tests.support.servers import PARTS, Cloud
from tests.support.v1 import Tenant
from tests.support.waiting import wait_for

CONFIG = """\
[server]
plugins = basic_vlan, cluster, vxlan, flat_dhcp
listeners = diary
# Nothing may lapse, however long after the freezing a test runs.
agent_down_seconds = 3000000000
keep_changes_seconds = 3000000000
keep_unheard_seconds = 3000000000
keep_history_days = 36500

[flat_dhcp]
flat_interface = eth9
fixed_range = 172.20.0.0/24

[metadata]
address = 198.19.255.254

[webhooks]
allowed_addresses = 127.0.0.1
"""
ODD = "tab\t 'quote' \\N \"é\" 😀\nline"
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBlueBlueBlueBlueBlueBlueBlueBlueBlueBlueBlu me@home"


def populate(cloud):
    """Every table gets rows. It gives the tokens, the requests to repeat, and more to read."""
    api, red = cloud.api, cloud.client("red")
    tokens = {"admin": cloud.admin_token, "member": cloud.token("red")}
    tokens["agent"] = cloud.token(role="agent", hosts=["host1"])
    tokens["revoked"] = (revoked := api.create("token", project_id="red", role="member"))["secret"]
    api.delete("token", revoked["id"])
    host, plugger = Pretender(cloud, "host1", network_host=True), cloud.host("host2")
    api.update("cluster", "east", hosts=["host1"])
    api.update("quota", "red", port=77)
    outside = public(cloud, is_default=True)
    defaults = {"auto_allocation_defaults": {"network_name": "mine"}}
    api.request("PUT", "/auto-allocation-defaults", defaults, reply=dict)
    api.request("GET", "/auto-allocated-topology/blue", reply=dict)
    cloud.network("10.7.0.0/24", **{"provider:network_type": "vxlan"})
    pool = red.create("subnetpool", prefixes=["10.8.0.0/16"], default_prefixlen=24)
    red.create(
        "subnet", network_id=red.create("network")["id"], ip_version=4, subnetpool_id=pool["id"]
    )
    network = cloud.network("10.0.0.0/24", "fd00::/64", client=red, name=ODD, tags=["a", ODD])
    port = cloud.port(
        network,
        "host1",
        project_id="red",
        name="hold",
        dns_name="web",
        allowed_address_pairs=[{"ip_address": "10.0.0.99"}],
        extra_dhcp_opts=[{"opt_name": "bootfile-name", "opt_value": "pxelinux.0"}],
    )
    cloud.port(network, project_id="red", ip_allocation="deferred")
    api.delete("port", (gone := cloud.port(network, project_id="red"))["id"])
    new_router(red, outside, network, **SINGLE)
    new_floating(red, outside, port)
    old = Tenant(api.url, tokens["member"], "red")
    socket = old.port(old.network())
    assert old.plug(socket, str(uuid.uuid4())).status == 204
    host.says()
    lease = {"port_id": port["id"], "mac_address": port["mac_address"], "seconds_ago": 0}
    report(cloud, "host1", leases=[{**lease, **port["fixed_ips"][0], "lifetime": 3e9}])
    vif = {"instance": "web", "host": "host2", "network_id": network["id"], "ssh_keys": [KEY]}
    vif["user_data"] = base64.b64encode(bytes(range(256))).decode()
    with ThreadPoolExecutor() as threads:
        plug = threads.submit(api.create, "vif", vif)
        orders(cloud, "host2", "plug")
        wait_for(lambda: plugger.sync() or plug.done(), "the plug")
        plug.result()
    red.create("webhook", url="http://127.0.0.1:9/", events=["router.deleted"])
    question = Question(id="frozen", seconds=1)
    cloud._serving._server.config.app._app.service.write(
        lambda ctx: questions.ask(ctx, {"host2": question})
    )
    repeats = {}
    for key, name in [("made", "once"), ("refused", 5)]:
        body, headers = {"network": {"name": name}}, {"Idempotency-Key": key}
        answer = cloud.http("POST", "/v2.0/networks", body, token=tokens["member"], headers=headers)
        repeats[key] = {"body": body, "answer": answer[:2]}
    cloud.restart()  # flat_dhcp then gives its router the default external network.
    wait_for(lambda: not cloud.api.get("listener", "diary")["behind"], "the listener")
    more = [
        f"/v1.1/tenants/red{socket}/attachment",
        f"/v2.0/address-history/{gone['fixed_ips'][0]['ip_address']}",
        f"/v2.0/ports/{port['id']}/bindings",
        "/v2.0/auto-allocated-topology/blue",
    ]
    return tokens, repeats, more


def reads(cloud, more):
    """By role, all that there is to read."""
    links = [each["links"][0]["href"] for each in cloud.http("GET", "/v2.0").body["resources"]]
    others = ("clusters", "quotas", "quotas/red/details", "network-ip-availabilities")
    paths = [link.removeprefix(cloud.api.url) for link in links]
    paths += [f"/v2.0/{name}" for name in (*others, "auto-allocation-defaults")]
    return {
        "admin": [*dict.fromkeys(paths), *more],
        "member": ["/v2.0/networks?fields=id", "/v2.0/ports?fields=id"],
        "agent": ["/v2.0/hosts/host1/state"],
        "revoked": ["/v2.0/networks"],
    }


def freeze_server(format, scratch):
    (format / "server.conf").write_text(CONFIG)
    write(format / "migrations.json", frozen.migrations())
    state, config = scratch / "state", f"{CONFIG}[diary]\nfolder = {scratch}\n"
    with patch.object(StateFolder, "name", "frozen"), Cloud(state, config) as cloud:
        tokens, repeats, more = populate(cloud)
        answers = {
            role: {path: frozen.answer(cloud, path, tokens[role]) for path in paths}
            for role, paths in reads(cloud, more).items()
        }
    # Upkeep would see to it, so it waits until the server has stopped. Its router has since gone.
    cloud.sql(f"INSERT INTO backlog VALUES ('{uuid.uuid4()}', 'router', '{uuid.uuid4()}')")
    assert {status for status, _ in answers["admin"].values()} == {200}
    write(format / "api.json", {"tokens": tokens, "repeats": repeats, "answers": answers})
    shutil.rmtree(format / "server", ignore_errors=True)
    frozen.freeze_folder(state, format / "server")
    parsed = Config(config)
    maintenance.back_up(parsed, read_settings(parsed, state), scratch / "quantum.db")
    with closing(sqlite3.connect(scratch / "quantum.db")) as connection:
        (format / "sqlite.sql").write_text("".join(f"{line}\n" for line in connection.iterdump()))
    with Postgres() as postgres:
        url = postgres.new_database()
        maintenance.copy(parsed, read_settings(parsed, scratch), url)
        options = "--inserts", "--no-owner", "--no-privileges"
        dump = postgres._tool("pg_dump", *options, make_url(url).database).decode()
    # Comments, psql's own commands, and settings that only some versions have.
    dump = re.sub(r"(?m)^(--|\\(un)?restrict |SET \w+_timeout ).*\n|^\n", "", dump)
    (format / "postgresql.sql").write_text(dump)


def freeze_agent(format, scratch):
    options = {"hosts": 1, "network_hosts": ["host1"], "switch": "ovs", "datapath": "netdev"}
    with Lab.up(scratch / "lab", **options) as lab:
        (host,) = lab.hosts
        red, blue = lab.network("10.0.0.0/24", "fd00::/64"), lab.network("10.0.0.0/24")
        lab.router(red), lab.router(blue, **SINGLE)
        lab.allow("icmp", source="203.0.113.0/24")
        lab.api.delete("port", lab.port(red, host)["id"])
        web = lab.guest(lab.port(red, dns_name="web"), host, "web")
        floating = lab.floating_ip(web)
        host.agent.restart()  # So that the file has a full snapshot, and then updates.
        group = lab.api.create("security_group", name="closed")
        closed = lab.port(red, security_groups=[group["id"]])
        guests = [web, lab.guest(red, host, "db"), lab.guest(closed, host, "closed")]
        guests.append(lab.guest(blue, host, "stranger"))
        assert ping(web, guests[1].address)
        host.agent.stop()
        nics = {
            guest.name: {"port_id": guest.port_id, "mac": guest.mac, "address": guest.address}
            for guest in guests
        }
        write(format / "guests.json", {"floating": floating, "guests": nics})

        # What only flat_dhcp's takeover keeps, as in the midst of one.
        bridge = HostBridge(name="br100", interface="eth0")
        takeover = host.state_dir / "takeover"
        record = keeper._Record("eth0", proven=True, tries=1, reason="the agent ended half-way")
        keeper.Keeper(takeover, bool)._write(bridge, record)
        (takeover / "pending.json").write_bytes(
            msgspec.json.encode(host.call(keeper._plan, bridge))
        )

        state = Store(host.state_dir, host.name, "ovs br-int").read()
        Store(remote := scratch / "remote", "*").open()
        Cables(remote).save({Cable("web", web.mac)})
        (store := Store(remote / "host-host1", "host1")).open()
        few = msgspec.structs.replace(state.as_update(), peers=(), routers=(), ports=())
        store.record(state.updated(few), few)
        for name, folder in [("agent", host.state_dir), ("remote-agent", remote)]:
            shutil.rmtree(format / name, ignore_errors=True)
            frozen.freeze_folder(folder, format / name)


def write(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    number, *parts = sys.argv[1:] or sys.exit(__doc__)
    sys.path.append(str(PARTS))
    (target := frozen.HERE / str(int(number))).mkdir(exist_ok=True)
    for part in parts or ("server", "agent"):
        with tempfile.TemporaryDirectory() as temporary:
            {"server": freeze_server, "agent": freeze_agent}[part](target, Path(temporary))
