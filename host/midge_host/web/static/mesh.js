// Shows the mesh as a tree: boards on one side of the bridge, upstream brokers on the other.

import { byId, count, duration, html } from "./dom.js";
import { show } from "./patch.js";

const BOX_PIXELS = 216, LINK_PIXELS = 74; // as in the style sheet

let columns = 1;

// Returns the root. Each place has a name and children, and may have a report and a link.
function arrange(nodes) {
  const unplaced = new Map(nodes.map((node) => [node.name, node]));
  const linked = new Set(nodes.filter((node) => !node.silent).flatMap((node) => node.links)
    .filter((link) => link.kind === "D" && link.up).map((link) => link.name));

  function place(name, link, isBehindFault) {
    const report = link?.kind === "C" ? undefined : unplaced.get(name);
    if (report) unplaced.delete(name);
    // The old parent of a board that has moved still lists it.
    const hasMoved = (child) => linked.has(child.name) && (report.silent || !child.up);
    const children = (report?.links ?? [])
      .filter((child) => (child.kind === "D" && !hasMoved(child)) || (child.kind === "C" && !child.up))
      .sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }))
      .map((child) => place(child.name, child, report.silent));
    return { name, link, report, children, isBehindFault };
  }

  const root = place(nodes[0].name);
  for (const name of unplaced.keys()) root.children.push(place(name));
  return root;
}

const depth = ({ children }) => 1 + Math.max(0, ...children.map(depth));

// Returns the state that colours a box, and the words under its name.
function judge({ name, link, report, isBehindFault }, { findings, kinds }) {
  const level = findings.find((finding) => finding.subject === name)?.level;
  const heard = report ? `heard ${duration(report.age ?? 0)} ago` : "not heard from";
  if (link && link.kind !== "D") {
    const kind = kinds.link[link.kind];
    return link.up ? ["well", kind] : [link.kind === "B" ? "problem" : "warning", `${kind} · down`];
  }
  if (report && !report.silent) {
    return [level ?? "well", `${count(report.clients)} online · ${count(report.queued)} queued`];
  }
  if (isBehindFault) return [level ?? "unreached", "out of reach"];
  if (link && !link.up) return [level ?? "warning", `down · ${heard}`];
  return report ? [level ?? "warning", `silent · ${heard}`] : ["well", "sends no reports"];
}

function drawBox(place, state, chosen) {
  const { name, report } = place, [level, words] = judge(place, state);
  const target = report && { href: `#${encodeURIComponent(name)}`, "aria-current": name === chosen };
  return html(report ? "a" : "div", { class: `box ${level}`, draggable: false, ...target },
    html("b", {}, name), html("small", { class: "quiet" }, words));
}

function drawLink({ link, isBehindFault }) {
  const state = isBehindFault || !link ? "unknown" : link.up ? "up" : "down";
  const label = state === "up" && link.round_trip_ms ? `${link.round_trip_ms} ms` : state;
  return html("span", { class: `link ${state}` }, label);
}

function fit() {
  const mesh = byId("mesh"), needed = columns * (BOX_PIXELS + LINK_PIXELS) - LINK_PIXELS;
  mesh.classList.toggle("stacked", mesh.offsetWidth < needed);
}

export function showMesh(state, chosen) {
  const list = (side, places) => html("ul", { class: side }, places.map((place) =>
    html("li", { "data-key": place.name },
      drawLink(place), drawBox(place, state, chosen), list(side, place.children))));
  const root = arrange(state.nodes);
  const above = root.report.links.filter((link) => "BU".includes(link.kind))
    .map((link) => ({ name: link.name, link, children: [] }));
  columns = depth(root) + Math.min(1, above.length);
  fit();
  show(byId("mesh"), html("div", { class: "tree" },
    list("above", above), drawBox(root, state, chosen), list("below", root.children)));
}

addEventListener("resize", fit);
