"""Walks a path: each guest's own standing, the way there, and the way back. No I/O."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from quantum.core.why import guests, hosts, routers, rules
from quantum.core.why.case import Case, Gateway, Guest, within
from quantum.core.why.evidence import Evidence
from quantum.core.why.findings import Finding, failed, openstack, passed, unchecked
from quantum.core.why.questions import Heard
from quantum.core.why.subjects import ANYONE
from quantum.model.diagnosis import Diagnosis, Stage, Step
from quantum.model.questions import Question

_BEYOND = "What lies beyond the external network is not Quantum's."


def questions(case: Case, id: str, seconds: float) -> dict[str, Question]:
    """What to ask each host."""
    evidence = Evidence(case.hosts, {})
    _Walk(case, evidence).stages()
    return evidence.questions(id, seconds)


def diagnose(case: Case, heard: Mapping[str, Heard]) -> Diagnosis:
    steps: list[Step] = []
    for stage, title, findings in _Walk(case, Evidence(case.hosts, heard)).stages():
        for finding in findings:
            text, advice, fix = finding.told(case.caller)
            step = Step(
                stage=stage,
                title=title,
                check=finding.check,
                result=finding.result,
                text=text,
                advice=advice,
                fix=fix,
            )
            # One fault may stand in the way of several steps.
            if not any(text == each.text and (advice or stage == each.stage) for each in steps):
                steps.append(step)
    first = next((step for step in steps if step.result == "failed"), None)
    return Diagnosis(
        question=_question(case),
        reachable=first is None,
        cause=first.text if first else None,
        fix=first.fix if first else None,
        steps=tuple(steps),
    )


def _question(case: Case) -> str:
    target = _name(case, case.target, case.target_address)
    if case.target and case.floating:
        target += f" at {case.target_address}"
    if not (case.source or case.source_address):
        return f"Is {target} on its network?"
    source = _name(case, case.source, case.source_address)
    return f"Can {source} reach {target}" + (f" by {case.service}?" if case.service else "?")


def _name(case: Case, guest: Guest | None, address: str) -> str:
    return guest.name if guest else "outside" if address == ANYONE[case.version] else address


class _Walk:
    def __init__(self, case: Case, evidence: Evidence) -> None:
        self._case = case
        self._evidence = evidence
        self._seen_as = case.source_address
        """The source's address, as far as the walk has come."""
        self._first_router: Gateway | None = None
        self._last_router: Gateway | None = None
        self._arrives = False
        """Whether there is a route to the target, working or not."""

    def stages(self) -> list[tuple[Stage, str, list[Finding]]]:
        case = self._case
        if case.floating and not case.target:
            text = f"Floating IP {case.target_address} leads to no port."
            advice = f"Run `openstack floating ip set --port PORT {case.target_address}`."
            lost = failed("floating", text, advice=advice, owner=case.floating.project_id)
            return [("target", case.target_address, [lost])]
        both: dict[Stage, Guest | None] = {"source": case.source, "target": case.target}
        ends = [(stage, guest) for stage, guest in both.items() if guest]
        found: list[tuple[Stage, str, list[Finding]]] = [
            (
                stage,
                ", ".join(filter(None, [guest.name, guest.address])),
                guests.standing(case, self._evidence, guest),
            )
            for stage, guest in ends
        ]
        if not (case.source_address and all(guest.address for _, guest in ends)):
            text = "No path was walked. Name a source, or a TCP or UDP port such as 22."
            if not all(guest.address for _, guest in ends):
                text = "No path was walked, as a guest has no address."
            return [*found, ("there", "The way there", [unchecked("route", text)])]
        sound = not any(_fails(findings) for *_, findings in found)
        there = self._there()
        back = list(self._back()) if self._arrives else []
        if case.target:
            clear = sound and not _fails([*there, *back])
            there += self._at_target(case.target, sent=not _fails(there, "egress"), clear=clear)
        if not back or _fails(there, "interface"):
            back = [unchecked("route", "The way back was not walked.")]
        return [*found, ("there", "The way there", there), ("back", "The way back", back)]

    def _there(self) -> list[Finding]:
        case, source, target = self._case, self._case.source, self._case.target
        if source is None:
            assert target
            found = self._from_outside(target)
            if case.floating and case.asked_by_fixed:
                text = f"{target.address} itself was not tried. Connect to {case.target_address}."
                found.insert(0, unchecked("floating", text))
            return found
        found = []
        if case.service:
            found.append(rules.judge(case, source, "egress", case.service, case.target_address))
        return [*found, *self._from_guest(source)]

    def _at_target(self, target: Guest, *, sent: bool, clear: bool) -> Iterator[Finding]:
        """No packet is sent that the rules of either end would stop."""
        case, service = self._case, self._case.service
        if service is None:
            yield unchecked("ingress", "Security groups were not judged. Name a TCP or UDP port.")
            return
        yield (verdict := rules.judge(case, target, "ingress", service, self._seen_as))
        if not (case.source or case.caller.is_admin or self._seen_as == ANYONE[case.version]):
            # The guest's answer goes to a stranger, whom it must be allowed to call.
            sent = rules.judge(case, target, "egress", service, self._seen_as).result == "passed"
        if sent and verdict.result == "passed":
            yield guests.knock(case, self._evidence, target, service, self._seen_as, clear=clear)
        else:
            yield unchecked("guest", f"Nothing was sent to {target.name}.")

    def _from_guest(self, source: Guest) -> list[Finding]:
        case, target = self._case, self._case.target
        to = _name(case, target, case.target_address)
        hop = source.next_hop(case.target_address)
        if target and not case.floating and self._adjacent(source, target):
            self._arrives = True
            return [self._cross(source, source.host, target.host, f"{source.name} and {to}")]
        if hop == "" and target and case.floating:
            return self._from_outside(target)
        if hop == "" and target:
            text = (
                f"The guest {to} is on another network, but {source.name}'s own subnet also "
                f"holds {target.address}, so {source.name} looks for it there."
            )
            advice = "Reach it by a floating IP, or give the networks CIDRs that do not overlap."
            return [failed("route", text, advice=advice, owner=source.port.project_id)]
        if hop == "":
            return [guests.neighbour(case, self._evidence, source, case.target_address)]
        if (gateway := routers.at(case, source, hop)) is None:
            found = [routers.foreign(case, self._evidence, source, hop, to)]
            if target and case.floating:
                self._seen_as = ANYONE[case.version]
                found += self._from_outside(target)
                return found
            if found[0].result == "passed":
                found.append(unchecked("beyond", "What that router does is not known."))
            self._arrives = True
            return found
        self._first_router = gateway
        found = self._through(gateway, source, lambda host: self._routed(gateway, source, host))
        if target and not self._arrives and self._goes_outside(gateway, target):
            if gateway.external and target.network.id != gateway.external.id:
                found += self._from_outside(target)
            else:
                self._arrives = gateway.external is not None
        return found

    def _routed(self, gateway: Gateway, source: Guest, host: str) -> Iterator[Finding]:
        case, target, name = self._case, self._case.target, gateway.name
        yield self._cross(source, source.host, host, f"{source.name} and {name}")
        yield routers.running(case, self._evidence, gateway, host)
        if target and not case.floating and gateway.on(target.subnet):
            self._arrives, self._last_router = True, gateway
            yield self._cross(target, host, target.host, f"{name} and {target.name}")
            return
        extra = [r for r in gateway.router.routes if within(case.target_address, r.destination)]
        if extra and not case.floating:
            yield unchecked("beyond", f"{name} hands it on by an extra route, which is not walked.")
        elif target and not self._goes_outside(gateway, target):
            yield self._unjoined(gateway, target)
        elif gateway.external is None:
            yield routers.no_external(case, gateway)
        else:
            self._translate(gateway, source, host)
            if not (case.floating and case.floating.router_id == gateway.router.id):
                yield from routers.external(
                    case, self._evidence, gateway, host, case.target_address
                )
            if target is None:
                self._arrives = True
                yield unchecked("beyond", _BEYOND)

    def _from_outside(self, target: Guest) -> list[Finding]:
        case, floating = self._case, self._case.floating
        hop = target.next_hop(self._seen_as)
        if floating:
            gateway = next(each for each in case.gateways if each.router.id == floating.router_id)
        elif hop == "":
            self._arrives = True
            return [unchecked("trunk", f"{self._seen_as} is on its subnet, and was not probed.")]
        elif found := routers.at(case, target, hop):
            gateway = found
        else:
            first = routers.foreign(case, self._evidence, target, hop, "outside")
            beside = [each for each in case.gateways if each.on(target.subnet) and each.external]
            if beside and case.version == 4 and beside[0].router.enable_snat:
                return [first, routers.no_floating(case, beside[0], target)]
            self._arrives = True
            known = "Whether that router lets outside in is not known."
            return [first, unchecked("beyond", known)] if first.result == "passed" else [first]
        if gateway.external is None:
            return [routers.no_external(case, gateway)]
        if not (floating or self._is_routed(gateway)):
            return [routers.no_floating(case, gateway, target)]
        self._arrives, self._last_router = True, gateway
        remote = self._seen_as
        if floating and floating.masqueraded and (interface := gateway.on(target.subnet)):
            self._seen_as = interface.ip_address
        return self._through(gateway, target, lambda h: self._inward(gateway, target, h, remote))

    def _inward(self, gateway: Gateway, target: Guest, host: str, remote: str) -> Iterator[Finding]:
        case, evidence, interface = self._case, self._evidence, gateway.on(target.subnet)
        if gateway is not self._first_router:
            yield from routers.external(case, evidence, gateway, host, remote)
        yield routers.running(case, evidence, gateway, host)
        if case.floating:
            yield routers.translation(evidence, gateway, host, case.floating)
        elif interface and gateway.router.distributed and not interface.vouched:
            yield failed(
                "route",
                f"{gateway.name} may not route {interface.cidr} outside, as it could be anyone's.",
                advice="Use a shared subnet pool, or a router that is not distributed.",
                owner=gateway.router.project_id,
            )
        else:
            yield unchecked("beyond", "The upstream router needs a route to the guest's subnet.")
        yield self._cross(target, host, target.host, f"{gateway.name} and {target.name}")

    def _back(self) -> Iterator[Finding]:
        case, source, target = self._case, self._case.source, self._case.target
        gateway = self._last_router
        if target and not (source and not case.floating and self._adjacent(source, target)):
            hop, to = target.next_hop(self._seen_as), _name(case, source, self._seen_as)
            back = routers.at(case, target, hop)
            if hop == "":
                yield passed("route", f"Replies go straight to {self._seen_as}.")
            elif back is None:
                yield routers.foreign(case, self._evidence, target, hop, to)
            elif back is not gateway and not (case.floating and case.floating.divert_to):
                yield unchecked("route", f"Replies leave by {back.name}, which is not walked.")
            else:
                yield self._returning(gateway or back)
            if source and gateway and back is gateway and gateway.on(source.subnet):
                between = f"{gateway.name} and {source.name}"
                if gateway.router.distributed and not case.floating:
                    host = routers.places(gateway, target)[0]
                    yield routers.running(case, self._evidence, gateway, host)
                    yield self._cross(source, host, source.host, between)
        elif target is None and self._first_router:
            yield self._returning(self._first_router)
        yield passed("replies", "Security groups pass the replies of what they allow.")

    def _returning(self, gateway: Gateway) -> Finding:
        if any(routers.is_active(self._evidence, gateway, host) for host in gateway.homes):
            return passed("route", f"Replies go back by {gateway.name}.")
        return unchecked("route", f"Replies need {gateway.name}, which was not seen working.")

    def _through(
        self, gateway: Gateway, guest: Guest, walk: Callable[[str], Iterable[Finding]]
    ) -> list[Finding]:
        """Both hosts of a failover pair are asked, and the one that says it is active counts."""
        ways = {host: list(walk(host)) for host in routers.places(gateway, guest)}
        active = (host for host in ways if routers.is_active(self._evidence, gateway, host))
        return ways[next(active, next(iter(ways)))]

    def _cross(self, guest: Guest, one: str, other: str, between: str) -> Finding:
        return hosts.crossing(self._evidence, guest.network, guest.segment, one, other, between)

    def _adjacent(self, source: Guest, target: Guest) -> bool:
        """DHCP also gives a guest a direct route to each other IPv4 subnet of its segment."""
        if source.segment != target.segment:
            return False
        if source.next_hop(target.address) == "":
            return True
        leased = all(each.subnet and each.subnet.enable_dhcp for each in (source, target))
        return self._case.version == 4 and leased

    def _is_routed(self, gateway: Gateway) -> bool:
        return self._case.version == 6 or not gateway.router.enable_snat

    def _goes_outside(self, gateway: Gateway, target: Guest) -> bool:
        """Whether the target can be reached by way of an external network."""
        if self._case.floating or target.network.external:
            return True
        its = routers.at(self._case, target, target.subnet.gateway_ip if target.subnet else None)
        return bool(its and its is not gateway and its.external and self._is_routed(its))

    def _translate(self, gateway: Gateway, source: Guest, host: str) -> None:
        own = [each for each in source.floating if each.router_id == gateway.router.id]
        outer = routers.outer_address(self._case, gateway, host)
        hairpin = self._case.floating and self._case.floating.router_id == gateway.router.id
        if own:
            self._seen_as = own[0].floating_ip_address
        elif outer and (hairpin or not self._is_routed(gateway)):
            self._seen_as = outer[0]

    def _unjoined(self, gateway: Gateway, target: Guest) -> Finding:
        subnet = target.subnet
        assert subnet
        text = f"{gateway.name} has no interface on subnet {subnet.cidr}."
        if routers.at(self._case, target, subnet.gateway_ip) or not subnet.gateway_ip:
            advice = "Put both subnets on one router, or reach the guest by a floating IP."
            return failed("interface", text, advice=advice, owner=subnet.project_id)
        mine = gateway.router.project_id == subnet.project_id
        return failed(
            "interface",
            text,
            advice="Add the subnet to it.",
            fix=openstack("router", "add", "subnet", gateway.router.id, subnet.id),
            owner=subnet.project_id if mine else None,
        )


def _fails(findings: Iterable[Finding], check: str = "") -> bool:
    return any(each.result == "failed" and check in ("", each.check) for each in findings)
