// Asks for the page again and again, and swaps in the parts of <main> that the server has changed.

const PAUSE_MS = 2000;
const main = document.querySelector("main");
const status = document.querySelector("#live");

// As served, since the reader changes the page too, by opening a <details> for one.
const served = new WeakMap([...main.children].map((part) => [part, part.outerHTML]));
let tag = "";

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

function update(page) {
  const spare = [...main.children];
  const parts = [...page.querySelector("main").children].map((part) => {
    const same = spare.findIndex((old) => served.get(old) === part.outerHTML);
    served.set(part, part.outerHTML);
    return same < 0 ? part : spare.splice(same, 1)[0];
  });
  const opened = spare.flatMap((old) => [...old.querySelectorAll("details[id][open]")]);
  for (const old of spare) old.remove();
  parts.forEach((part, index) => {
    if (main.children[index] !== part) main.insertBefore(part, main.children[index] ?? null);
  });
  for (const { id } of opened) document.getElementById(id)?.setAttribute("open", "");
}

function show(state) {
  status.className = state.toLowerCase();
  status.textContent = state;
}

async function follow() {
  const began = performance.now();
  if (!getSelection().isCollapsed) {
    show("Paused");
  } else if (!document.hidden) {
    const answer = await ask();
    if (answer.status === 200) {
      update(answer.response);
      tag = answer.getResponseHeader("ETag");
    }
    show([200, 304].includes(answer.status) ? "Live" : "Stale");
  }
  // The server also answers a model's users, so a page takes at most a tenth of its time.
  setTimeout(follow, Math.max(PAUSE_MS, 10 * (performance.now() - began)));
}

show("Live");
setTimeout(follow, PAUSE_MS);
