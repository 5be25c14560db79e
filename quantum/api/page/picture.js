// The picture: external networks, routers, and networks with their guests, from left to right.
// The browser lays out the networks. Each other node goes level with what it leads to.

import { $, badge, el, fill, name, nameOf, number, svg, toneOf } from "./dom.js";

const GAP = 12;
const ICONS = {
  outside: "M12 3a9 9 0 1 0 0 18a9 9 0 0 0 0-18M3 12h18M12 3c-5 5-5 13 0 18M12 3c5 5 5 13 0 18",
  router: "M4 8h15M15 4l4 4-4 4M20 16H5M9 12l-4 4 4 4",
};

let arrange = () => {};
new ResizeObserver(() => arrange()).observe($("picture"));

/** `on` has `port(port)` and `network(network)`, for when one is chosen. */
export function drawPicture(picture, projectId, on) {
  const root = $("picture");
  if (!picture.networks.length && !picture.routers.length) {
    arrange = () => {};
    root.className = "";
    return fill(root, el("p.empty", "There are no networks or routers yet."));
  }
  const routersOf = ({ id }) => picture.routers.filter((router) => router.network_ids.includes(id));
  const networks = new Map(byRouter(picture).map((each) => [each.id, networkNode(each, routersOf(each), projectId, on)]));
  const routers = picture.routers.map((router) => ({
    node: routerNode(router),
    gateway: router.external_network_id,
    leadsTo: router.network_ids.map((id) => networks.get(id)),
  }));
  const outside = picture.outside.map((network) => ({
    node: node("outside", network, network.cidrs.map((cidr) => el("code", cidr)), !network.enabled && badge("disabled")),
    leadsTo: routers.filter((router) => router.gateway === network.id).map((router) => router.node),
  }));
  const wires = svg("svg", { class: "wires", "aria-hidden": "true" });
  const column = (placed) => placed.length > 0 && el("div.column", placed.map((each) => each.node));
  root.className = "drawn";
  fill(root, wires, column(outside), column(routers), el("div.networks", [...networks.values()]));

  arrange = () => {
    [routers, outside].forEach(level);
    const joined = [...outside, ...routers].flatMap(({ node, leadsTo }) => leadsTo.map((to) => wire(node, to)));
    wires.replaceChildren(...joined);
  };
  arrange();
}

/** In the server's order, but with a router's networks together, so that few wires cross. */
function byRouter({ networks, routers }) {
  const place = new Map(networks.map((network, index) => [network.id, index]));
  const beside = (network) => {
    const near = routers.find((router) => router.network_ids.includes(network.id))?.network_ids ?? [network.id];
    return Math.min(...near.map((id) => place.get(id)));
  };
  return [...networks].sort((one, other) => beside(one) - beside(other));
}

function node(kind, thing, ...lines) {
  const icon = svg("svg", { class: "icon", viewBox: "0 0 24 24", role: "img", "aria-label": kind }, svg("path", { d: ICONS[kind] }));
  return el(`div.node.${kind}`, icon, el("div", el("h3", name(nameOf(thing))), lines));
}

function routerNode(router) {
  const reason = router.status_reason && el("p.reason", { title: router.status_reason }, router.status_reason);
  return node("router", router, badge(router.status.toLowerCase()), reason);
}

function networkNode(network, routers, projectId, on) {
  const { total, ports } = network.guests;
  const tags = [...(network.segments ?? []), network.shared && "shared", network.external && "external"];
  const more = total - ports.length;
  return el(
    "div.network",
    el(
      "header",
      el("h3", name(nameOf(network))),
      network.cidrs.map((cidr) => el("code", cidr)),
      !network.enabled && badge("disabled"),
      el(
        "span.tags",
        routers.map((router) => el("span.tag.via", "router ", name(nameOf(router)))),
        projectId === null && el("span.tag", "project ", name(network.project_id)),
        tags.filter(Boolean).map((tag) => el("span.tag", tag)),
      ),
    ),
    el(
      "div.guests",
      ports.map((port) => guestNode(port, on)),
      more > 0 && el("button.guest.more", { key: network.id, onclick: () => on.network(network) }, `${number(more)} more…`),
      total === 0 && el("p.quiet", "No guests."),
    ),
  );
}

function guestNode(port, on) {
  return el(
    `button.guest.${toneOf(port.state)}`,
    { key: port.id, onclick: () => on.port(port) },
    el("strong", name(nameOf(port)), port.state !== "active" && el("em", port.state)),
    el("code", port.addresses[0] ?? "no address"),
    port.floating_ips.length > 0 && el("code.floating", { title: "Its floating IP" }, `↗ ${port.floating_ips[0]}`),
  );
}

/** Where wires meet an element: a network's line, or a node's middle. */
function ends(element) {
  const origin = $("picture").getBoundingClientRect();
  const line = element.querySelector(":scope > header");
  const box = (line ?? element).getBoundingClientRect();
  const y = line ? box.bottom - 1.5 : box.top + box.height / 2;
  return { left: box.left - origin.left, right: box.right - origin.left, y: y - origin.top };
}

function level(placed) {
  const middle = ({ leadsTo }) => leadsTo.reduce((sum, to) => sum + ends(to).y, 0) / leadsTo.length;
  const wanted = placed.map((each) => ({ ...each, y: each.leadsTo.length ? middle(each) : Number.MAX_VALUE }));
  let free = 0;
  for (const { node, y, leadsTo } of wanted.sort((one, other) => one.y - other.y)) {
    const top = leadsTo.length ? Math.max(free, y - node.offsetHeight / 2) : free;
    node.style.top = `${top}px`;
    free = top + node.offsetHeight + GAP;
    node.parentElement.style.minHeight = `${free - GAP}px`;
  }
}

function wire(from, to) {
  const [start, end] = [ends(from), ends(to)];
  const bend = (start.right + end.left) / 2;
  return svg("path", {
    class: from.classList.contains("outside") ? "outside" : "inside",
    d: `M${start.right} ${start.y}C${bend} ${start.y} ${bend} ${end.y} ${end.left} ${end.y}`,
  });
}
