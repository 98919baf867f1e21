// Brings the page up to date in place, so that focus, selection, folds and clicks survive.

const LONGEST_PRESS_MS = 5000; // A release outside the window may never be reported.

let released = Promise.resolve();

addEventListener("pointerdown", () => {
  released = new Promise((resolve) => {
    // The click follows the release, in the same task.
    for (const end of ["pointerup", "pointercancel"]) {
      addEventListener(end, () => setTimeout(resolve), { once: true });
    }
    setTimeout(resolve, LONGEST_PRESS_MS);
  });
});

// Await this before drawing: a click is lost if its target moves while the button is down.
export const untouched = () => released;

export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// Nodes are the same if their tag and data-key are. Those that are alike pair off in order.
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patch(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data === wanted.data) return;
    if (isSelected(node)) node.parentNode.toggleAttribute("data-held", true);
    else node.data = wanted.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue; // The reader folds.
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  show(node, [...wanted.childNodes]);
}

// Makes an element's children look like these, and keeps every node that it can.
export function show(parent, ...children) {
  parent.removeAttribute("data-held");
  const unused = new Map([...parent.childNodes].map((node) => [identity(node), []]));
  for (const node of parent.childNodes) unused.get(identity(node)).push(node);
  const nodes = children.flat(Infinity).map((child) => {
    const wanted = child instanceof Node ? child : new Text(child);
    const node = unused.get(identity(wanted))?.shift();
    if (node) patch(node, wanted);
    return node ?? wanted;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}
