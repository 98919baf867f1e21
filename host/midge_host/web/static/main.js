// Asks the bridge for its state every two seconds, and says why if that fails.

import { Refusal, cause, get, repeat } from "./bridge.js";
import { byId, html, plural } from "./dom.js";
import { showMesh } from "./mesh.js";
import { showNode } from "./node.js";
import { show, untouched } from "./patch.js";
import { startTail } from "./tail.js";
import { startTopics } from "./topics.js";

let answeredAt;

const withCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

function showVerdict(level, text) {
  const verdict = byId("verdict");
  verdict.className = level;
  if (verdict.textContent !== text) verdict.textContent = text;
  document.title = `${text} · Midge`;
}

function showFindings(findings) {
  const worst = findings[0]?.level;
  const alike = findings.filter((finding) => finding.level === worst).length;
  showVerdict(worst ?? "well", worst ? plural(alike, worst) : "All is well");
  show(byId("findings"), findings.map(({ level, subject, text, remedy }) =>
    html("li", { class: level, "data-key": `${subject} ${remedy}` },
      html("b", {}, subject), `: ${text}. `, html("span", { class: "quiet" }, withCode(remedy)))));
}

function showTrouble(error) {
  const since = answeredAt ? ` What you see is from ${answeredAt.toLocaleTimeString("en-GB")}.` : "";
  showVerdict("problem", error instanceof Refusal ? "Not up to date" : "The bridge does not answer");
  show(byId("trouble"), `${cause(error)}${since} The page keeps trying.`);
}

async function refresh(signal) {
  const chosen = new URLSearchParams(`node=${location.hash.slice(1)}`);
  const state = await get("api/state", chosen).catch((error) => error);
  await untouched();
  if (signal.aborted) return;
  document.body.classList.toggle("stale", state instanceof Error);
  if (state instanceof Error) return showTrouble(state);
  answeredAt = new Date();
  const node = state.nodes.find(({ name }) => name === chosen.get("node")) ?? state.nodes[0];
  show(byId("trouble"));
  show(byId("about"), `${state.nodes[0].version} · ${plural(state.nodes.length, "node")}`);
  showFindings(state.findings);
  showMesh(state, node.name);
  showNode(node, state);
}

addEventListener("hashchange", repeat(refresh));
startTopics();
startTail();
