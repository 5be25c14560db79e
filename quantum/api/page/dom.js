// Building elements. A string only ever becomes a text node, so no name can become markup.

export const $ = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** el("td.number", {title: "..."}, children...). Properties are optional; false children are left out. */
export function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...present(children));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Replace the children. The focus goes to the new element that has the old one's `key`. */
export function fill(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.key;
  parent.replaceChildren(...present(children));
  if (key) [...parent.querySelectorAll("button")].find((each) => each.key === key)?.focus({ preventScroll: true });
}

/** A user's text on one line: cut short if need be, and unable to turn its neighbours around. */
export const name = (text) => el("bdi.name", { title: text }, text);

export const nameOf = (thing) => thing.name || thing.instance || thing.id.slice(0, 8);

export const number = (value) => value.toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

const TONES = { active: "good", alive: "good", down: "bad", dead: "bad", error: "bad", unknown: "warn", problems: "warn", build: "warn" };

export const toneOf = (state) => TONES[state] ?? "idle";

export const badge = (state) => el(`span.badge.${toneOf(state)}`, state);

/** A heading is its text, or [text, class]. */
export function table(headings, rows, ifEmpty) {
  if (!rows.length) return el("p.empty", ifEmpty);
  const heading = (each) => (Array.isArray(each) ? el(`th.${each[1]}`, each[0]) : el("th", each));
  return el("table", el("thead", el("tr", headings.filter(Boolean).map(heading))), el("tbody", rows));
}

export function pager(parent, { offset, size, total }, go) {
  const step = (label, text, to, disabled) =>
    el("button", { key: label, ariaLabel: label, disabled, onclick: () => go(to) }, text);
  const last = Math.min(offset + size, total);
  fill(
    parent,
    total > size && [
      el("span.quiet", `${number(offset + 1)}–${number(last)} of ${number(total)}`),
      step("Previous", "‹", Math.max(0, offset - size), offset === 0),
      step("Next", "›", offset + size, last === total),
    ],
  );
}
