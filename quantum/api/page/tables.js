// The summary, and the tables of hosts, room and ports.

import { $, badge, count, el, fill, name, nameOf, number, table } from "./dom.js";

const NEARLY_FULL = 0.9;

export function drawSummary({ attention, networks, routers, ports, hosts }) {
  const needed = attention.length > 0;
  $("attention").className = needed ? "bad" : "good";
  fill(
    $("attention"),
    el("h2", needed ? "Needs attention" : "Nothing needs attention"),
    needed && el("ul", attention.map((line) => el("li", line))),
  );
  const figure = (label, value, total) =>
    el("div", el("dt", label), el("dd", number(value), total !== undefined && el("small", ` / ${number(total)}`)));
  fill(
    $("counts"),
    figure("Networks", networks),
    figure("Routers", routers),
    figure("Ports active", ports.active, Object.values(ports).reduce((sum, each) => sum + each)),
    hosts && figure("Hosts alive", hosts.filter((host) => host.alive).length, hosts.length),
  );
}

export function drawHosts(hosts, choose) {
  const row = (host) =>
    el(
      "tr",
      el(
        "td",
        el("strong", name(host.name)),
        el("p.quiet", [host.hypervisor, host.switch, host.network_host && "network host"].filter(Boolean).join(" · ")),
        host.problems.map((text) => el("p.reason.warn", { title: text }, text)),
        host.strays.length > 0 && el("p.reason", { title: host.strays.join("\n") }, `Stray: ${host.strays.join(" ")}`),
      ),
      el("td", badge(!host.alive ? "dead" : host.problems.length ? "problems" : "alive"), !host.enabled && el("p", badge("disabled"))),
      el("td.number.quiet", ago(host.silent_seconds)),
      el(
        "td.number",
        el("button.link", { key: host.name, title: "List its ports", onclick: () => choose(host) }, number(host.ports)),
        host.ports_down > 0 && el("p.bad", `${number(host.ports_down)} down`),
      ),
    );
  const headings = ["Host", "Agent", ["Heard", "number"], ["Ports", "number"]];
  fill($("hosts"), table(headings, hosts.map(row), "No host is found."));
}

function ago(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

export function drawRanges(ranges) {
  const row = ({ network_type, physical_network, low, high, used }) =>
    gauge(`${network_type.toUpperCase()} ${low}–${high}`, [physical_network], used, high - low + 1);
  fill($("ranges"), table(["Range", " ", ["Ids used", "number"]], ranges.map(row), "No range is found."));
}

export function drawSubnets(subnets, projectId) {
  const row = ({ cidr, network_name, network_id, project_id, used, size }) =>
    gauge(cidr, [network_name || network_id.slice(0, 8), projectId === null && project_id], used, size);
  fill($("subnets"), table(["Subnet", " ", ["Addresses used", "number"]], subnets.map(row), "No subnet is found."));
}

function gauge(title, where, used, size) {
  const share = size && used / size;
  const tone = share === 1 ? "bad" : share >= NEARLY_FULL ? "warn" : "roomy";
  const percent = Math.floor((100 * used) / size);
  const bar = el("div");
  bar.style.width = used ? `max(3px, ${100 * share}%)` : "0";
  return el(
    "tr",
    el("td.space", el("strong", title), el("p.quiet", where.filter(Boolean).map(name))),
    el("td.gauge", el(`div.meter.${tone}`, bar)),
    el(
      "td.number",
      el(`strong.${tone}`, !size ? "no pool" : used && !percent ? "<1%" : `${percent}%`),
      el("p.quiet", `${number(used)} of `, size < 1e10 ? number(size) : ["about 2", el("sup", Math.round(Math.log2(size)))]),
    ),
  );
}

export function drawPorts({ ports, total }, { project_id, hosts }, ask) {
  const row = (port) =>
    el(
      "tr",
      el("td", el("strong", name(nameOf(port))), port.instance !== nameOf(port) && port.instance && el("p.quiet", name(port.instance))),
      el("td", badge(port.state), port.state === "down" && port.reason && el("p.reason", { title: port.reason }, port.reason)),
      el("td", addressesOf(port)),
      el("td", name(port.network_name || port.network_id.slice(0, 8))),
      project_id === null && el("td", name(port.project_id)),
      hosts && el("td", name(port.host)),
      el("td.number", el("button", { key: port.id, ariaLabel: `Why? ${nameOf(port)}`, onclick: () => ask(port) }, "Why?")),
    );
  const headings = ["Port", "State", "Addresses", "Network", project_id === null && "Project", hosts && "Host", [count(total, "port"), "number"]];
  fill($("ports"), table(headings, ports.map(row), "No guest's port is found."));
}

export const addressesOf = (port) => [
  port.addresses.map((address) => el("code.line", address)),
  port.floating_ips.map((address) => el("code.line.floating", { title: "A floating IP" }, `↗ ${address}`)),
];
