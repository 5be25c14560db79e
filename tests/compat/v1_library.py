"""Run by Python 2.7: calls all of python-quantumclient's library, and prints what it gave."""

import json
import sys

import quantumclient

port_number, token, tenant, version, data_format, interface = sys.argv[1:]
client = (quantumclient.Client if version == "1.0" else quantumclient.ClientV11)(
    "127.0.0.1",
    int(port_number),
    tenant=tenant,
    format=data_format,
    auth_token=token,
    version=version,
)
seen = {}


def fault(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return type(error).__name__


net = client.create_network({"network": {"name": "web"}})["network"]["id"]
client.update_network(net, {"network": {"name": "a<&>b"}})
port = client.create_port(net)["port"]["id"]
spare = client.create_port(net, {"port": {"state": "ACTIVE"}})["port"]["id"]
client.update_port(net, port, {"port": {"state": "ACTIVE"}})
plug = {"attachment": {"id": interface}}
client.attach_resource(net, port, plug)
faults = [
    fault(client.show_network, "nonesuch"),
    fault(client.delete_network, net),
    fault(client.show_port, net, "nonesuch"),
    fault(client.update_port, net, port, {"port": {"state": "ASLEEP"}}),
    fault(client.delete_port, net, port),
    fault(client.attach_resource, net, spare, plug),
    fault(lambda: client.show_network(net, tenant="another")),
]
client.tenant = tenant  # A call that fails does not put it back.
if version == "1.1":
    seen["filtered"] = [
        client.list_ports(net, attachment=interface),
        client.list_networks(name="x"),
    ]
client.delete_port(net, spare)
for names, arguments in [
    ("list_networks list_networks_details", ()),
    ("show_network show_network_details list_ports list_ports_details", (net,)),
    ("show_port show_port_details show_port_attachment", (net, port)),
]:
    for name in names.split():
        seen[name] = getattr(client, name)(*arguments)
client.detach_resource(net, port)
seen["detached"] = client.show_port_attachment(net, port)
client.delete_network(net)
seen["deleted"] = client.list_networks()
json.dump({"net": net, "port": port, "faults": faults, "seen": seen}, sys.stdout)
