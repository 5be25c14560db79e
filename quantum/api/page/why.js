// The panel that asks why a port cannot be reached.

import { post } from "./api.js";
import { $, badge, el, fill, name, nameOf } from "./dom.js";
import { addressesOf } from "./tables.js";

const RESULTS = { passed: ["good", "passed"], failed: ["bad", "failed"], not_checked: ["idle", "not checked"] };

let target = null;
let asked = 0;

export function askWhy(port) {
  target = port.id;
  fill($("why-title"), name(nameOf(port)), badge(port.state));
  const fact = (label, value) => value && [el("dt", label), el("dd", value)];
  fill(
    $("why-port"),
    fact("Addresses", port.addresses.length > 0 && addressesOf(port)),
    fact("Network", name(port.network_name || port.network_id)),
    fact("Instance", port.instance !== nameOf(port) && port.instance && name(port.instance)),
    fact("Host", port.host && name(port.host)),
    fact("MAC", el("code", port.mac_address)),
    fact("Port", el("code", port.id)),
  );
  $("why-form").reset();
  $("why-number").disabled = true;
  $("why").showModal();
  ask();
}

async function ask() {
  const mine = ++asked;
  const [source, protocol] = [$("why-source").value.trim(), $("why-protocol").value];
  const diagnosis = { target, ...(source && { source }), ...(protocol && { protocol, port: $("why-number").valueAsNumber }) };
  fill($("why-answer"), el("p.empty", "Walking the path…"));
  const shown = await post("diagnoses", { diagnosis }).then(
    (reply) => answer(reply.diagnosis),
    (error) => el("div.verdict.warn", el("h3", "That cannot be asked"), el("p", error.message)),
  );
  if (mine === asked) fill($("why-answer"), shown);
}

function answer({ question, steps }) {
  const stages = [];
  for (const step of steps) {
    const last = stages.at(-1)?.[0];
    if (last?.stage === step.stage && last.title === step.title) stages.at(-1).push(step);
    else stages.push([step]);
  }
  const line = ({ result, text }) => el("li", el(`span.badge.${RESULTS[result][0]}`, RESULTS[result][1]), el("span", text));
  return [
    el("p.question", question),
    verdict(steps),
    stages.map((stage) => [el("h4", stage[0].title), el("ol.steps", stage.map(line))]),
  ];
}

function verdict(steps) {
  const first = steps.find((step) => step.result === "failed");
  if (!first) {
    const left = steps.filter((step) => step.result === "not_checked");
    const title = left.length > 0 ? "No fault was found in what was checked." : "No fault was found.";
    return el("div.verdict.good", el("h3", title), left.map((step) => el("p", step.text)));
  }
  // Word by word, so that no line breaks inside an option.
  const command = first.fix && el("pre", first.fix.split(/( )/).map((word) => (word === " " ? word : el("span", word))));
  return el("div.verdict.bad", el("h3", first.text), first.advice && el("p", first.advice), command);
}

$("why-form").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("why-protocol").onchange = () => ($("why-number").disabled = !$("why-protocol").value);
$("why-close").onclick = () => $("why").close();
