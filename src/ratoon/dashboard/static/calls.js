// The keys of the pages on calls, and the sending of a correction.

import { refresh } from "./live.js";

const TYPING = "textarea, select, input:not([type=checkbox])";
let isSending = false;

function move(by) {
  const links = [...document.querySelectorAll(".calls > li > a")];
  links[Math.max(links.indexOf(document.activeElement) + by, 0)]?.focus();
}

function press(key) {
  const control = [...document.querySelectorAll("[data-key]")].find((e) => e.dataset.key === key);
  if (control?.matches(TYPING)) {
    control.focus();
    control.select();
  } else {
    control?.click();
  }
  return Boolean(control);
}

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (event.isComposing) return;
  if (key === "Enter" && hasModifier && target.form?.id === "correct") {
    event.preventDefault();
    target.form.querySelector("[value=corrected]").click();
  } else if (target.matches(TYPING)) {
    if (key === "Escape") target.blur();
  } else if (!hasModifier) {
    if (key === "j" || key === "k") move(key === "j" ? 1 : -1);
    // A key that is held down would judge one call of the queue after another, unread.
    else if (!event.repeat && press(key)) event.preventDefault();
  }
});

function said(form, verdict) {
  const { answer, tool_calls, test } = form.elements;
  const written = { answer: answer.value, tool_calls: tool_calls?.value ?? "" };
  return { verdict, test: test.checked, ...(verdict === "corrected" && written) };
}

// Returns why it failed, or "".
async function send(form, verdict) {
  // A page that was opened with the key in its address may not fetch a path relative to that.
  const url = location.origin + (verdict === "undo" ? form.dataset.undo : form.dataset.save);
  try {
    const response = await fetch(url, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      referrerPolicy: "same-origin", // or the browser may withhold the Origin that the guard needs
      body: JSON.stringify({ call: form.dataset.call, ...(verdict !== "undo" && said(form, verdict)) }),
    });
    return response.ok ? "" : (await response.json()).error.message;
  } catch {
    return "The server cannot be reached.";
  }
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.dataset.call) return;
  event.preventDefault();
  if (isSending) return;
  isSending = true;
  const verdict = event.submitter.value;
  const problem = await send(form, verdict);
  isSending = false;
  form.querySelector(".problem").textContent = problem && `Not saved. ${problem}`;
  if (problem) return;
  if (form.dataset.back) return location.assign(form.dataset.back);
  if (form.dataset.then && verdict !== "undo") return location.assign(form.dataset.then);
  if (document.activeElement.matches(TYPING)) document.activeElement.blur();
  form.reset();
  await refresh();
});

// Enter on the checkbox would otherwise press the form's first button.
document.addEventListener("keypress", (event) => {
  if (event.key === "Enter" && event.target.name === "test") event.preventDefault();
});

// Going back to a call shows its correction, and not the page as it was left.
addEventListener("pageshow", (event) => event.persisted && refresh());
