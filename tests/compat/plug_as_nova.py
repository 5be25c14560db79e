"""Run on a lab's host by os-vif's Python: plugs or unplugs a port with the real `ovs` plugin.

The VIF is made from the same fields of the port as Nova reads for `binding:vif_type` `ovs`.
"""

import json
import sys

import os_vif
from os_vif import objects
from oslo_config import cfg
from vif_plug_ovs import ovs, privsep

verb, (port, network) = sys.argv[1], json.load(sys.stdin)
cfg.CONF.register_opts(ovs.OvsPlugin.CONFIG_OPTS, "os_vif_ovs")
cfg.CONF.set_override("ovsdb_connection", "unix:/run/openvswitch/db.sock", "os_vif_ovs")
os_vif.initialize()
privsep.vif_plug.set_client_mode(False)  # This is root already.

details = port["binding:vif_details"]
assert (port["binding:vif_type"], details["ovs_hybrid_plug"]) == ("ovs", False)
bridge = details["bridge_name"][:14]
vif = objects.vif.VIFOpenVSwitch(
    plugin="ovs",
    id=port["id"],
    address=port["mac_address"],
    vif_name=f"tap{port['id']}"[:14],
    bridge_name=bridge,
    has_traffic_filtering=details["port_filter"],
    network=objects.network.Network(id=network["id"], bridge=bridge, mtu=network["mtu"]),
    port_profile=objects.vif.VIFPortProfileOpenVSwitch(
        interface_id=port["id"], datapath_type=details["datapath_type"], create_port=True
    ),
)
getattr(os_vif, verb)(vif, objects.instance_info.InstanceInfo(uuid=port["device_id"], name="vm"))
