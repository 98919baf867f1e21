// The live tail of messages. Whatever stops it, it says why and tries again.

import { PATIENCE_MS, cause, repeat, request } from "./bridge.js";
import { byId, count, html, message } from "./dom.js";
import { isSelected, untouched } from "./patch.js";

const LINES_MAX = 200;

let filter = "#", isPaused = false;

function note(text, level = "") {
  byId("tail-note").className = `quiet ${level}`;
  if (byId("tail-note").textContent !== text) byId("tail-note").textContent = text;
}

const isInUse = (line) => line.matches(":focus-within, :has([open])") || isSelected(line);

function showBatch({ messages, skipped }) {
  const tail = byId("tail"), time = new Date().toLocaleTimeString("en-GB");
  const kept = [...tail.children].filter(isInUse);
  // What is being read stays where it is, while new lines come in above it.
  const { top } = tail.getBoundingClientRect();
  const inView = [...tail.children].filter((line) => line.getBoundingClientRect().bottom > top);
  const anchor = kept.find((line) => line.offsetTop - inView[0].offsetTop < tail.clientHeight)
    ?? (tail.scrollTop ? inView[0] : null);
  const before = anchor?.getBoundingClientRect().top;
  if (skipped) tail.prepend(html("li", { class: "quiet" }, `${count(skipped)} more`));
  for (const each of messages) {
    const label = [html("time", { class: "quiet" }, time), html("bdi", { class: "topic" }, each.topic)];
    tail.prepend(html("li", {}, message({}, label, each, each.text)));
  }
  for (const line of [...tail.children].slice(LINES_MAX)) if (!kept.includes(line)) line.remove();
  if (anchor?.isConnected) tail.scrollTop += anchor.getBoundingClientRect().top - before;
}

// Yields the server's events. An EventSource would hide why the server refused.
async function* batches(replaced) {
  const connection = new AbortController(), hangUp = () => connection.abort();
  replaced.addEventListener("abort", hangUp);
  let timer = setTimeout(hangUp, PATIENCE_MS), text = "";
  try {
    const response = await request("api/tail", { filter }, connection.signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let piece; !(piece = await reader.read()).done;) {
      clearTimeout(timer);
      timer = setTimeout(hangUp, PATIENCE_MS);
      const events = (text + piece.value).split("\n\n");
      text = events.pop();
      yield* events.map((event) => JSON.parse(event.slice("data: ".length)));
    }
  } finally {
    hangUp();
  }
}

async function listen(signal) {
  // A browser allows few connections to one server, so a hidden page gives its own up.
  if (isPaused || document.hidden) return note("paused");
  try {
    for await (const batch of batches(signal)) {
      await untouched();
      if (signal.aborted) return;
      note("listening");
      if (batch.messages.length) showBatch(batch);
    }
    note("connecting");
  } catch (error) {
    if (!signal.aborted) note(cause(error), "problem");
  }
}

export function startTail() {
  const readFilter = () => { filter = byId("filter").value || "#"; };
  readFilter();
  note("connecting");
  const restart = repeat(listen);
  byId("pause").onclick = () => {
    isPaused = !isPaused;
    byId("pause").textContent = isPaused ? "Resume" : "Pause";
    restart();
  };
  byId("filter").onchange = () => {
    readFilter();
    byId("tail").replaceChildren();
    note("connecting");
    restart();
  };
  document.onvisibilitychange = restart;
}
