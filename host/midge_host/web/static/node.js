// Shows one node: its figures, their history, its backlogs and its events.

import { byId, count, duration, html, plural, size, svg, table } from "./dom.js";
import { show } from "./patch.js";

const GAP_SECONDS = 35; // between two points, beyond which the node was not heard
const FILLING = 0.8;

function trace(history, key, top) {
  const start = history[0].time, span = Math.max(1, history.at(-1).time - start);
  const runs = [];
  history.forEach((point, index) => {
    if (!index || point.time - history[index - 1].time > GAP_SECONDS) runs.push([]);
    runs.at(-1).push([(100 * (point.time - start)) / span, 100 - (96 * point[key]) / top]);
  });
  return runs.flatMap((run) => [
    svg("path", { class: `area ${key}`, d: `M${run[0][0]},100 L${run.join(" ")} V100 Z` }),
    svg("path", { class: `line ${key}`, d: `M${run[0]} L${run.join(" ")}` }),
  ]);
}

// The scale starts at zero, and ends a little above the highest point, or at the ceiling.
function chart(title, now, history, keys, format, ceiling = Infinity) {
  const highest = Math.max(1, ...history.flatMap((point) => keys.map((key) => point[key])));
  const top = Math.min(highest * 1.25, ceiling);
  const span = history.length > 1 ? duration(history.at(-1).time - history[0].time) : "";
  return html("figure", {},
    html("figcaption", {}, html("span", { class: "quiet" }, title), html("b", {}, now)),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
      span ? keys.flatMap((key) => trace(history, key, top)) : []),
    html("small", { class: "quiet" }, span ? `Last ${span}, 0 to ${format(top)}` : "Gathering…"));
}

function charts({ heap, store }, history) {
  const last = history.at(-1) ?? { received: 0, sent: 0 };
  const rate = (value) => value.toFixed(value < 10 ? 1 : 0);
  const traffic = ["received", "sent"].map((key, index) =>
    html("span", { class: key }, ` ${rate(last[key])} ${index ? "out" : "in"}`));
  const used = `${size(store.used)} of ${size(store.size)}`;
  const free = heap && `${size(heap.free)} of ${size(heap.size)}`;
  return [
    chart("Messages a second", traffic, history, ["received", "sent"], rate),
    chart("Store used", used, history, ["store"], size, store.size),
    heap ? chart("Heap free", free, history, ["heap"], size, heap.size) : [],
  ].flat();
}

function figures(node) {
  const use = (used, limit) => count(used) + (node.limits ? ` of ${count(node.limits[limit])}` : "");
  return [
    ["Clients", use(node.clients, "clients")],
    ["Persistent sessions", node.limits && use(node.persistent, "sessions")],
    ["Subscriptions", use(node.subscriptions, "subscriptions")],
    ["Retained", use(node.retained, "retained")],
    ["Queued", count(node.queued)],
    ["Lost", node.lost && count(node.lost)],
    ["Room for an outage", node.outage_hours !== null && duration(node.outage_hours * 3600)],
    ["Lowest free heap", node.heap && size(node.heap.lowest)],
    ["Free system heap", node.heap?.system_free && size(node.heap.system_free)],
    ["Erases a block", node.store.wear !== null && count(node.store.wear)],
    ["Longest turn", `${count(node.delay_ms)} ms`],
  ].filter(([, value]) => value)
    .map(([name, value]) =>
      html("div", { "data-key": name }, html("dt", {}, name), html("dd", {}, value)));
}

function backlogs(node, kinds) {
  const under = (text) => html("small", { class: "quiet" }, text);
  const rows = node.backlogs.map(({ name, kind, unclaimed, count: messages, size, quota, age }) => [
    `${kind} ${name}`,
    [html("bdi", {}, name), under((kinds.backlog[kind] ?? kind) + (unclaimed ? ", unclaimed" : ""))],
    [count(messages), under(age === null ? "" : `oldest ${duration(age)}`)],
    [
      html("progress", { value: size, max: quota || 1, class: size >= FILLING * quota ? "warning" : "" }),
      ` ${Math.round((100 * size) / (quota || 1))}%`,
    ],
  ]);
  return table(["Name", "Messages", "Fill"], rows, "There are none.");
}

function events(node) {
  const now = node.uptime + (node.age ?? 0);
  const recent = node.events
    .map(([at, , text]) => [text, `${duration(Math.max(0, now - at))} ago`, text]);
  const counted = Object.entries(node.counters).sort()
    .filter(([name]) => /^(dropped|refused)\//.test(name))
    .map(([name, times]) => [name, plural(times, "time"), name.replace("/", ": ").replaceAll("_", " ")]);
  return table([], [...recent.toReversed(), ...counted], "Nothing since it started.");
}

function about({ platform, uptime, reset, age, silent }) {
  if (silent) return `Out of reach. These figures are from ${duration(age)} ago`;
  const heard = age === undefined ? "" : `, heard ${duration(age)} ago`;
  return `${platform}, up ${duration(uptime)}${reset ? ` after ${reset}` : ""}${heard}`;
}

export function showNode(node, { history, kinds }) {
  document.body.classList.toggle("silent", node.silent);
  show(byId("node-name"), node.name);
  show(byId("node-about"), about(node));
  show(byId("figures"), figures(node));
  show(byId("charts"), charts(node, history));
  show(byId("backlogs"), backlogs(node, kinds));
  show(byId("events"), events(node));
}
