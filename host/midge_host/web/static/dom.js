// Builds elements and words. Strings only ever become text nodes, so nothing is read as markup.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity));
  return element;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Each row starts with its key.
export function table(headings, rows, ifEmpty) {
  if (!rows.length) return html("p", { class: "quiet" }, ifEmpty);
  const row = (tag, [key, ...cells]) =>
    html("tr", { "data-key": key }, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, row("th", ["", ...headings]), rows.map((cells) => row("td", cells)));
}

export const count = (number) => number.toLocaleString("en");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  const units = [["years", 365 * 86400], ["days", 86400], ["h", 3600], ["min", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit}`;
}

export function size(bytes) {
  const units = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]];
  const [unit, length] = units.find(([, length]) => bytes >= length) ?? ["B", 1];
  return `${(bytes / length).toFixed(length > 1 && bytes < 10 * length ? 1 : 0)} ${unit}`;
}

// A topic and its payload. A long payload unfolds to its whole text.
export function message(attributes, label, { payload, is_long, size: bytes }, text, notes = []) {
  const line = [label, html("bdi", { class: "value" }, payload)];
  if (!is_long) return html("div", attributes, line, notes);
  return html("details", attributes,
    html("summary", {}, line, html("small", { class: "tag" }, size(bytes)), notes),
    html("pre", {}, text));
}
