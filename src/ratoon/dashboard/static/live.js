// Asks for the page again and again, and changes <main> in place to what the server now says.
//
// What the reader did stays: typed text, focus, selection, open <details> and scroll. An element
// with an id is followed when it moves, so give one to each row of a list that grows at its top.
// An element with `data-keep` gets its new attributes and keeps its children, for a script to draw.
// `ratoon:refreshed` is dispatched on `document` after each change.

import { Idiomorph } from "./idiomorph-0.8.0.js";

const PAUSE_MS = 2000;
const main = document.querySelector("main");
const status = document.querySelector("#live");
const edited = new WeakSet();
let tag = "";
let latest = 0;

main.addEventListener("input", ({ target }) => {
  edited.add(target);
  // Choosing one of a radio group changes the others too.
  if (target.type === "radio") document.getElementsByName(target.name).forEach(edited.add, edited);
});
main.addEventListener("reset", ({ target }) => {
  for (const field of target.querySelectorAll("input, select, textarea")) edited.delete(field);
});

// Unlike fetch, this parses the answer itself, so no text is ever turned into HTML here.
function ask() {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("GET", location.href);
    request.setRequestHeader("If-None-Match", tag);
    request.responseType = "document";
    request.timeout = 60_000;
    request.onloadend = () => resolve(request);
    request.send();
  });
}

function copyAttributes(from, to) {
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name)) to.removeAttribute(name);
  for (const { name, value } of from.attributes) to.setAttribute(name, value);
}

const callbacks = {
  beforeNodeMorphed(old, fresh) {
    if (edited.has(old) && old.name === fresh.name) return false;
    if (!(old.hasAttribute?.("data-keep") && fresh.hasAttribute("data-keep"))) return true;
    copyAttributes(fresh, old);
    return false;
  },
  beforeAttributeUpdated: (name, element) => !(name === "open" && element.matches("details, dialog")),
};

function update(page) {
  const focused = document.activeElement;
  Idiomorph.morph(main, page.querySelector("main").childNodes, { morphStyle: "innerHTML", callbacks });
  // An element that was moved has lost the focus.
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
  document.dispatchEvent(new Event("ratoon:refreshed"));
}

function show(state) {
  status.className = state.toLowerCase();
  status.textContent = state;
}

function isSelecting() {
  return !getSelection().isCollapsed;
}

// Brings the page up to date now, as after a write, unless `mustWait` says otherwise by then.
export async function refresh(mustWait = () => false) {
  const asked = ++latest;
  const answer = await ask();
  if (asked !== latest || mustWait()) return;
  if (answer.status === 200) {
    update(answer.response);
    tag = answer.getResponseHeader("ETag");
  }
  show([200, 304].includes(answer.status) ? "Live" : "Stale");
}

async function follow() {
  const began = performance.now();
  if (isSelecting()) show("Paused");
  else if (!document.hidden) await refresh(isSelecting);
  // The server also answers a model's users, so a page takes at most a tenth of its time.
  setTimeout(follow, Math.max(PAUSE_MS, 10 * (performance.now() - began)));
}

show("Live");
setTimeout(follow, PAUSE_MS);
