// Shows one node: its figures, their history, its backlogs and its events.

import { byId, count, duration, html, size, svg, table } from "./dom.js";

const GAP_SECONDS = 35; // between two points, beyond which the node was not heard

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
    .map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
}

function backlogs(node, kinds) {
  const rows = node.backlogs.map((backlog) => [
    backlog.name,
    (kinds.backlog[backlog.kind] ?? backlog.kind) + (backlog.unclaimed ? ", unclaimed" : ""),
    count(backlog.count),
    [
      html("progress", { value: backlog.size, max: backlog.quota || 1 }),
      ` ${Math.round((100 * backlog.size) / (backlog.quota || 1))}%`,
    ],
    backlog.age === null ? "" : duration(backlog.age),
  ]);
  return table(["Name", "Kind", "Messages", "Fill", "Oldest"], rows, "There are none.");
}

function events(node) {
  const recent = node.events.toReversed()
    .map(([at, , text]) => [`${duration(node.uptime + (node.age ?? 0) - at)} ago`, text]);
  const counted = Object.entries(node.counters).sort()
    .filter(([name]) => /^(dropped|refused)\//.test(name))
    .map(([name, times]) => [`${count(times)} times`, name.replace("/", ": ").replaceAll("_", " ")]);
  return table([], [...recent, ...counted], "Nothing since it started.");
}

export function showNode(node, { history, kinds }) {
  const reset = node.reset ? ` after ${node.reset}` : "";
  const heard = node.age === undefined ? "" : `, heard ${duration(node.age)} ago`;
  byId("node-name").textContent = node.name;
  byId("node-about").textContent = `${node.platform}, up ${duration(node.uptime)}${reset}${heard}`;
  byId("figures").replaceChildren(...figures(node));
  byId("charts").replaceChildren(...charts(node, history));
  byId("backlogs").replaceChildren(backlogs(node, kinds));
  byId("events").replaceChildren(events(node));
}
