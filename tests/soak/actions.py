"""What users do. Each action makes whatever it needs first, so it can come at any step.

None waits for a host, but for a move.
"""

from tests.lab.gateways import MODES
from tests.soak.checks import PATIENCE
from tests.soak.world import ANYONE, PROJECTS, SERVICES, Instance, Network, Router

_MOST_NETWORKS, _MOST_ROUTERS, _MOST_INSTANCES = 2, 2, 4  # In each project.
_GROUPS = [("default",), ("web",), ("default", "web"), ()]


class Actions:
    def __init__(self, lab, world, random, watcher, faults, members, tell):
        """`members` has a client for each project, and `tell` notes a step."""
        self._lab, self._world, self._random = lab, world, random
        self._watcher, self._faults, self._members, self._tell = watcher, faults, members, tell

    def begin(self):
        """Both projects get the same addresses, on one host and on two."""
        for project, api in self._members.items():
            (default,) = api.list("security_group", name="default")
            self._world.groups[project, "default"] = default["id"]
            self._world.groups[project, "web"] = api.create("security_group", name="web")["id"]
            network = self.add_network(project)
            self.attach(network, self.add_router(project, "distributed"))
            for host in self._lab.hosts[:2]:
                self.boot(network, host)

    def replenish(self):
        """A project with no guests could neither leak nor be leaked to."""
        for project in PROJECTS:
            while len(_of(project, self._world.instances)) < 2:
                self.boot(self._some_network(project))

    def end(self):
        for each in list(self._world.networks):
            self.delete_network(each)
        for each in list(self._world.routers):
            self.delete_router(each)
        self.bury()
        for (project, name), id in self._world.groups.items():
            if name != "default":
                self._members[project].delete("security_group", id)

    def add_network(self, project=None):
        project = project or self._random.choice(PROJECTS)
        if len(own := _of(project, self._world.networks)) >= _MOST_NETWORKS:
            self.delete_network(self._random.choice(own))
        taken = {each.number for each in _of(project, self._world.networks)}
        number, name = min({*range(_MOST_NETWORKS)} - taken), self._world.name(project, "net")
        cidrs = [f"10.0.{number}.0/24", f"fd00:{number}::/64"][: self._random.choice([1, 2])]
        # Where the lab has VLANs, its first plugin gives those.
        kind = self._random.choice([{}, {}, {"provider:network_type": "vxlan"}])
        self._tell(f"make {name}, {' and '.join(cidrs)}")
        id = self._lab.api.create("network", kind, name=name, project_id=project)["id"]
        subnets = []
        for cidr in cidrs:
            slaac = {"ip_version": 6, "ipv6_ra_mode": "slaac", "ipv6_address_mode": "slaac"}
            fields = slaac if ":" in cidr else {"ip_version": 4}
            subnet = self._members[project].create("subnet", fields, network_id=id, cidr=cidr)
            subnets.append(subnet["id"])
        self._world.networks.append(network := Network(name, project, id, number, subnets))
        return network

    def delete_network(self, network=None):
        network = network or self._some_network()
        for instance in [each for each in self._world.instances if each.network is network]:
            self.delete_port(instance)
        self._detach(network)
        self._tell(f"delete {network.name}")
        self._members[network.project].delete("network", network.id)
        self._world.networks.remove(network)

    def hand_over(self):
        """A network goes while a guest's host hears nothing, and another project asks for one."""
        instance = self._some_instance()
        self._faults.kill_agent(instance.guest.host)
        self.delete_network(instance.network)
        (heir,) = set(PROJECTS) - {instance.project}
        network = self.add_network(heir)
        self.attach(network)
        for host in self._random.sample(self._lab.hosts, 2):
            self.boot(network, host)

    def add_router(self, project=None, mode=None):
        project, mode = project or self._random.choice(PROJECTS), mode or self._some_mode()
        if len(own := _of(project, self._world.routers)) >= _MOST_ROUTERS:
            self.delete_router(self._random.choice(own))
        name, gateway = (
            self._world.name(project, "router"),
            {"network_id": self._world.public["id"]},
        )
        self._tell(f"make {name}, {mode}")
        made = self._members[project].create(
            "router", MODES[mode], name=name, external_gateway_info=gateway
        )
        self._world.routers.append(router := Router(name, project, made["id"], mode))
        return router

    def route(self, mode):
        """Put a network that has a guest behind a new router."""
        network = self._some_instance().network
        self.attach(network, self.add_router(network.project, mode))

    def change_mode(self):
        router = self._some_router()
        router.mode = self._some_mode(but=router.mode)
        self._tell(f"make {router.name} {router.mode}")
        fields = {"ha": False} | MODES[router.mode]
        self._members[router.project].update("router", router.id, fields)

    def delete_router(self, router=None):
        router = router or self._some_router()
        for network in self._world.networks:
            if network.router is router:
                self._detach(network)
        self._tell(f"delete {router.name}")
        self._members[router.project].delete("router", router.id)
        self._world.routers.remove(router)

    def attach(self, network=None, router=None):
        network = network or self._some_network()
        router = router or self._some_router(network.project)
        self._detach(network)
        self._tell(f"attach {network.name} to {router.name}")
        network.router = router
        self._change_interfaces("add", network)

    def boot(self, network=None, host=None):
        network = network or self._some_network()
        host, project = host or self._random.choice(self._lab.hosts), network.project
        if len(own := _of(project, self._world.instances)) >= _MOST_INSTANCES:
            self.delete_port(self._random.choice(own))
        name, groups = self._world.name(project, "guest"), self._random.choice(_GROUPS)
        self._tell(f"boot {name} on {host}, on {network.name}, in {groups}")
        fields = self._security(project, groups) | {"dns_name": name}
        port = self._members[project].create("port", fields, network_id=network.id)
        guest = self._lab.guest(port, host, name, wait=False)
        self._watcher.add(guest, project)
        self._world.instances.append(instance := Instance(guest, network, groups))
        return instance

    def move(self):
        guest = self._some_instance().guest
        target = self._random.choice([host for host in self._lab.hosts if host != guest.host])
        self._faults.mend(target)
        self._tell(f"move {guest} from {guest.host} to {target}")
        guest.move(target, PATIENCE)

    def delete_port(self, instance=None):
        """Its guest runs on until `bury`."""
        instance = instance or self._some_instance()
        self._tell(f"delete the port of {instance}")
        self._members[instance.project].delete("port", instance.guest.port_id)
        self._world.instances.remove(instance)
        self._world.orphans.append(instance)
        self._release(instance)

    def bury(self):
        while self._world.orphans:
            guest = self._world.orphans.pop().guest
            self._tell(f"switch {guest} off")
            self._watcher.remove(guest)
            guest.remove()

    def float(self):
        """Give a guest a new floating IP, or one that another has."""
        instance = self._some_instance()
        api = self._members[instance.project]
        if not instance.network.router:
            self.attach(instance.network)
        self._release(instance)
        donors = [each for each in _of(instance.project, self._world.instances) if each.floating]
        if donor := self._random.choice([None, *donors]):
            self._tell(f"give the floating IP of {donor} to {instance}")
            id, donor.floating = donor.floating["id"], None
            instance.floating = api.update("floatingip", id, port_id=instance.guest.port_id)
        else:
            self._tell(f"give {instance} a floating IP")
            fields = {"floating_network_id": self._world.public["id"]}
            instance.floating = api.create("floatingip", fields, port_id=instance.guest.port_id)

    def regroup(self):
        instance = self._some_instance()
        instance.groups = self._random.choice([g for g in _GROUPS if g != instance.groups])
        self._tell(f"put {instance} in {instance.groups}")
        fields = self._security(instance.project, instance.groups)
        self._members[instance.project].update("port", instance.guest.port_id, fields)

    def add_rule(self):
        choices = (PROJECTS, ("default", "web"), SERVICES, (ANYONE, ANYONE, "default", "web"))
        project, group, service, remote = rule = tuple(map(self._random.choice, choices))
        if rule in self._world.rules:
            self.delete_rule(rule)
        self._tell(f"let {remote} reach port {service} in {project}'s group {group}")
        groups = self._world.groups
        self._world.rules[rule] = self._members[project].create(
            "security_group_rule",
            {"remote_ip_prefix": remote}
            if remote == ANYONE
            else {"remote_group_id": groups[project, remote]},
            security_group_id=groups[project, group],
            direction="ingress",
            protocol="udp",
            port_range_min=service,
            port_range_max=service,
        )["id"]
        return rule

    def delete_rule(self, rule=None):
        rule = rule or self._random.choice([*self._world.rules] or [self.add_rule()])
        self._tell(f"delete the rule {rule}")
        self._members[rule[0]].delete("security_group_rule", self._world.rules.pop(rule))

    def _release(self, instance):
        if floating := instance.floating:
            self._tell(f"delete the floating IP of {instance}")
            self._members[instance.project].delete("floatingip", floating["id"])
            instance.floating = None

    def _detach(self, network):
        if network.router:
            for instance in self._world.instances:
                if instance.network is network:
                    self._release(instance)
            self._tell(f"detach {network.name} from {network.router.name}")
            self._change_interfaces("remove", network)
            network.router = None

    def _change_interfaces(self, verb, network):
        path = f"/routers/{network.router.id}/{verb}_router_interface"
        for subnet in network.subnets:
            self._members[network.project].request("PUT", path, {"subnet_id": subnet}, reply=dict)

    def _security(self, project, groups):
        ids = [self._world.groups[project, name] for name in groups]
        return {"security_groups": ids, "port_security_enabled": bool(groups)}

    def _some_mode(self, but=None):
        return self._random.choice([mode for mode in MODES if mode != but])

    def _some_network(self, project=None):
        networks = _of(project, self._world.networks)
        return self._random.choice(networks or [self.add_network(project)])

    def _some_router(self, project=None):
        routers = _of(project, self._world.routers)
        return self._random.choice(routers or [self.add_router(project)])

    def _some_instance(self):
        return self._random.choice(self._world.instances)


def _of(project, things):
    return [each for each in things if project in (None, each.project)]
