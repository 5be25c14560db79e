// Signing in, what is being looked at, and keeping it fresh.

import { Refusal, get, token } from "./api.js";
import { $, el, fill, name, nameOf, pager } from "./dom.js";
import { drawPicture } from "./picture.js";
import { drawHosts, drawPorts, drawRanges, drawSubnets, drawSummary } from "./tables.js";
import { askWhy } from "./why.js";

const REFRESH_MS = 5000;
const REST = 20; // It also rests this many times as long as a refresh took, to spare a busy server.
const TYPING_MS = 150;
const SIZES = { picture: 6, hosts: 6, ranges: 4, subnets: 10, ports: 25 };

const offsets = Object.fromEntries(Object.keys(SIZES).map((part) => [part, 0]));
let narrowed = {};
let status = null;
let freshAt = null;
let timer;

const project = () => new URLSearchParams(location.hash.slice(1)).get("project") ?? "";

/** Draw only what has changed, so that a refresh does not take away a selection. */
const drawn = {};
function ifChanged(part, data, draw) {
  const text = JSON.stringify(data);
  if (drawn[part] !== text) draw();
  drawn[part] = text;
}

/** Gives nothing if a later request for the same part has begun. */
const latest = {};
async function read(part, query) {
  const mine = (latest[part] = {});
  const paged = part in SIZES ? { offset: offsets[part], limit: SIZES[part] } : null;
  const reply = await get(paged ? `status/${part}` : part, { project_id: project(), ...paged, ...query });
  return latest[part] === mine ? Object.values(reply)[0] : null;
}

/** Draw a part's pager. False if its page has gone, and it must be shown again from the last one. */
function paged(part, total, show) {
  const size = SIZES[part];
  if (offsets[part] && offsets[part] >= total) {
    offsets[part] = Math.max(0, Math.ceil(total / size) - 1) * size;
    return false;
  }
  pager($(`${part}-pages`), { offset: offsets[part], size, total }, (offset) => {
    offsets[part] = offset;
    attempt(show);
  });
  return true;
}

/** For a list that came whole, and is filtered and paged here. */
function showSome(part, every, wordsOf, draw) {
  const again = () => showSome(part, every, wordsOf, draw);
  const filter = $(`${part}-filter`);
  filter.hidden = every.length <= SIZES[part] && !filter.value;
  filter.oninput = () => {
    offsets[part] = 0;
    again();
  };
  const wanted = filter.value.trim().toLowerCase();
  const rows = every.filter((each) => wordsOf(each).join(" ").toLowerCase().includes(wanted));
  if (!paged(part, rows.length, again)) return again();
  const page = rows.slice(offsets[part], offsets[part] + SIZES[part]);
  ifChanged(part, [page, status.project_id], () => draw(page));
}

async function showStatus() {
  const found = await read("status");
  if (!found) return;
  status = found;
  const isAdmin = status.hosts !== null;
  $("sign-in").hidden = true;
  $("session").hidden = $("cloud").hidden = false;
  $("admins").hidden = $("state-unknown").hidden = $("project").disabled = !isAdmin;
  $("role").textContent = status.role;
  const projects = [...new Set([...status.projects, status.project_id ?? []].flat())];
  ifChanged("projects", [projects, status.project_id], () => {
    const option = (id) => el("option", { value: id, selected: id === status.project_id }, id);
    fill($("project"), isAdmin && el("option", { value: "" }, "All projects"), projects.map(option));
  });
  const { attention, networks, routers, ports, hosts } = status;
  ifChanged("summary", [attention, networks, routers, ports, hosts?.length], () => drawSummary(status));
  const toPorts = (host) => narrow({ host: host.name }, "Host ", host.name);
  showSome("hosts", hosts ?? [], (each) => [each.name], (page) => drawHosts(page, toPorts));
  showSome("ranges", status.ranges ?? [], (each) => [each.network_type, each.physical_network], drawRanges);
  const wordsOf = (subnet) => [subnet.cidr, subnet.network_name, subnet.project_id];
  showSome("subnets", status.subnets, wordsOf, (page) => drawSubnets(page, status.project_id));
}

async function showPicture() {
  const picture = await read("picture");
  if (!picture) return;
  if (!paged("picture", picture.total, showPicture)) return showPicture();
  const on = { port: askWhy, network: (each) => narrow({ network_id: each.id }, "Network ", nameOf(each)) };
  ifChanged("picture", [picture, status.project_id], () => drawPicture(picture, status.project_id, on));
}

async function showPorts() {
  const found = await read("ports", { search: $("search").value, state: $("state").value, ...narrowed });
  if (!found) return;
  if (!paged("ports", found.total, showPorts)) return showPorts();
  ifChanged("ports", [found, status.project_id], () => drawPorts(found, status, askWhy));
}

function findPorts() {
  offsets.ports = 0;
  attempt(showPorts);
}

function narrow(filter, kind, text) {
  narrowed = filter;
  $("narrowed").hidden = !text;
  if (text) {
    $("search").value = $("state").value = "";
    fill($("narrowed"), kind, name(text), " ×");
    $("ports-card").scrollIntoView();
  }
  findPorts();
}

/** A failed read is never shown as an empty cloud: what is there stays, marked as old. */
async function attempt(work) {
  try {
    await work();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    if (error.status === 403 && project()) return location.replace("#"); // A link to another's project.
    if (error.status === 401) return signOut("That token is unknown, expired or revoked. Use another.");
    if (error.status === 403) return signOut(error.message);
    const since = freshAt ? ` This is how things stood at ${freshAt.toLocaleTimeString()}.` : "";
    $("stale").textContent = `${error.message}${since} The page keeps trying.`;
    $("stale").hidden = false;
    $("cloud").classList.add("old");
  }
}

async function refresh() {
  if (!token.get()) return;
  const began = performance.now();
  if (!document.hidden) {
    await attempt(async () => {
      await showStatus();
      if (status) await Promise.all([showPicture(), showPorts()]);
      freshAt = new Date();
      $("stale").hidden = true;
      $("cloud").classList.remove("old");
    });
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, Math.min(60_000, Math.max(REFRESH_MS, REST * (performance.now() - began))));
}

/** By loading the page again, so that nothing of the token's view is left in it. */
function signOut(reason) {
  token.forget();
  sessionStorage.setItem("quantum-refusal", reason);
  location.reload();
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const secret = $("token").value.trim();
  $("token").value = "";
  if (!/^[!-~]+$/.test(secret)) return signOut("That is no token: it has a space, or is not ASCII. Paste it again.");
  token.set(secret);
  refresh();
};
$("sign-out").onclick = () => signOut("");
$("project").onchange = () => (location.hash = $("project").value && new URLSearchParams({ project: $("project").value }));
$("state").onchange = findPorts;
$("narrowed").onclick = () => narrow({});
let typing;
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(findPorts, TYPING_MS);
};
addEventListener("hashchange", () => {
  for (const part in offsets) offsets[part] = 0;
  narrowed = {};
  $("narrowed").hidden = true;
  refresh();
});
document.addEventListener("visibilitychange", refresh);

if (token.get()) {
  refresh();
} else {
  $("refusal").textContent = sessionStorage.getItem("quantum-refusal");
  sessionStorage.removeItem("quantum-refusal");
  $("sign-in").hidden = false;
  $("token").focus();
}
