// The tree of retained topics, with its search.

import { cause, get, repeat } from "./bridge.js";
import { byId, count, html, message } from "./dom.js";
import { show, untouched } from "./patch.js";

const OPEN_UP_TO = 60; // topics, in a branch that starts unfolded
const TYPING_MS = 200;
const SEARCH_MS = 60000; // A bridge may have 200,000 values to look through.
const REST = 5; // The pause is so many times as long as the bridge took over its answer.

const folds = new Map(); // the reader's choices, by path, which outlast a search

// Returns the root. Each level has a name, a path and children, and may have a value.
function grow(values) {
  const root = { children: new Map() };
  for (const value of values) {
    const names = value.topic.split("/"), levels = value.id.split("/");
    let at = root;
    levels.forEach((level, index) => {
      const path = levels.slice(0, index + 1).join("/");
      if (!at.children.has(level)) at.children.set(level, { name: names[index], path, children: new Map() });
      at = at.children.get(level);
    });
    at.value = value;
  }
  return root;
}

function drawValue(label, value, texts) {
  const { id, doubt } = value;
  const attributes = { class: doubt ? "leaf doubted" : "leaf", "data-key": `value ${id}`, "data-topic": id };
  const notes = doubt ? html("small", { class: "tag warning" }, `may be out of date: ${doubt}`) : [];
  return message(attributes, label, value, texts.get(id) ?? "…", notes);
}

function drawLevels({ children }, view) {
  const levels = [...children.values()]
    .sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  return levels.map((level) => {
    const { name, path, value } = level, total = view.counts[path];
    const label = () => html("bdi", { class: name ? "topic" : "topic quiet" }, name || "(empty)");
    if (!level.children.size) return drawValue(label(), value, view.texts);
    const branch = html("details", { class: "branch", "data-key": path },
      html("summary", {}, label(), html("small", { class: "tag" }, count(total))),
      value ? drawValue(html("span", { class: "topic quiet" }, "(itself)"), value, view.texts) : [],
      drawLevels(level, view));
    branch.open = Boolean(view.search) || (folds.get(path) ?? total <= OPEN_UP_TO);
    return branch;
  });
}

function showTopics(view) {
  const { values, total, found, search } = view;
  const listed = values.length < found ? `, the first ${count(values.length)} shown` : "";
  show(byId("topics-note"), `${search ? `${count(found)} of ` : ""}${count(total)}${listed}`);
  const none = html("p", { class: "quiet" }, search ? "Nothing matches." : "There are none.");
  // A new search starts with new folds.
  show(byId("topics"), html("div", { "data-key": search }, found ? drawLevels(grow(values), view) : none));
}

async function ask(replaced) {
  const asking = new AbortController(); // Hanging up ends the bridge's search.
  replaced.addEventListener("abort", () => asking.abort());
  setTimeout(() => asking.abort(), SEARCH_MS);
  const search = byId("search").value.trim();
  const unfolded = [...byId("topics").querySelectorAll(".leaf[open]")].map((leaf) => leaf.dataset.topic);
  const [listing, ...texts] = await Promise.all([
    get("api/retained", { search }, asking.signal),
    ...unfolded.map(async (topic) => [topic, await get("api/value", { topic })]),
  ]);
  return { ...listing, search, texts: new Map(texts) };
}

async function refresh(signal) {
  const started = performance.now();
  const view = await ask(signal).catch((error) => error);
  const pause = REST * (performance.now() - started);
  await untouched();
  if (signal.aborted) return;
  document.body.classList.toggle("stale-topics", view instanceof Error);
  if (view instanceof Error) return show(byId("topics-note"), cause(view));
  showTopics(view);
  return pause;
}

export function startTopics() {
  const again = repeat(refresh);
  let typing;
  byId("search").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(again, TYPING_MS);
  };
  byId("topics").addEventListener("toggle", ({ target }) => {
    const isSearch = byId("topics").firstChild.dataset.key;
    if (target.matches(".leaf[open]")) again();
    else if (target.matches(".branch") && !isSearch) folds.set(target.dataset.key, target.open);
  }, { capture: true });
}
