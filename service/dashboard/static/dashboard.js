// Conveniences only: every page works without this file.
"use strict";

const page = document.documentElement;
page.classList.add("has-script");

function remembered(theme) {
  try {
    if (theme) localStorage.setItem("parity-theme", theme);
    return localStorage.getItem("parity-theme");
  } catch {
    return theme; // Storage is switched off.
  }
}

if (remembered()) page.dataset.theme = remembered();

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  page.dataset.theme = remembered((page.dataset.theme ?? system) === "dark" ? "light" : "dark");
}

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // Over plain HTTP a page may not use the clipboard.
    getSelection().selectAllChildren(source);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", (event) => {
  const { target } = event;
  if (target.dataset.press) {
    event.preventDefault();
    document.getElementById(target.dataset.press).click();
  }
  if (target.closest("[data-switch-theme]")) switchTheme();
  if (target.dataset.copy) copy(target);
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") document.querySelector(".menu[open] summary")?.click();
  const typing = event.target.matches("input, textarea, select");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const control = document.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (!control) return;
  event.preventDefault();
  control.focus();
  control.click();
});

function revealWhatMatters() {
  for (const box of document.querySelectorAll("[data-scroll-end]")) box.scrollTop = box.scrollHeight;
  for (const box of document.querySelectorAll(".maps .scroll")) {
    const cell = box.querySelector(".map a:not([tabindex])");
    if (cell) box.scrollLeft += cell.getBoundingClientRect().right - box.getBoundingClientRect().right + 60;
  }
  for (const box of document.querySelectorAll(".log.tail, .followed .scroll")) {
    const line = box.querySelector(".trouble, [aria-current]");
    if (line) box.scrollTop = line.offsetTop - box.clientHeight / 2;
    else if (box.matches(".log")) box.scrollTop = box.scrollHeight;
  }
}

document.addEventListener("DOMContentLoaded", () => {
  revealWhatMatters();
  document.getElementById("log")?.addEventListener("toggle", revealWhatMatters);
  document.querySelector("[aria-invalid=true]")?.focus();
  startDownload();
});

function startDownload() {
  const link = document.querySelector("[data-start]");
  link?.removeAttribute("data-start");
  link?.click();
}

// What is typed into the form is kept for this tab, to outlast another candidate, Back and signing in.
const editor = () => document.querySelector("[data-draft]");
const controls = (within) => [...within.querySelectorAll("[name]:not([type=hidden], [type=file], [name=attached], button)")];
const keyOf = (control) => control.name + (control.type === "checkbox" ? ` ${control.value}` : "");
const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");

function draft(update) {
  const key = `parity-draft-${editor().dataset.draft}`;
  try {
    if (update) sessionStorage.setItem(key, JSON.stringify(update));
    return JSON.parse(sessionStorage.getItem(key)) ?? {};
  } catch {
    return {}; // Storage is switched off.
  }
}

const typed = () => Object.fromEntries(controls(editor()).map((c) => [keyOf(c), c[stateOf(c)]]));

function restore(within) {
  const kept = draft();
  const changed = controls(within).filter((c) => (kept[keyOf(c)] ?? c[stateOf(c)]) !== c[stateOf(c)]);
  for (const control of changed) control[stateOf(control)] = kept[keyOf(control)];
  // One event is enough to have the form checked again.
  changed[0]?.dispatchEvent(new Event("input", { bubbles: true }));
}

document.addEventListener("input", ({ target, isTrusted }) => {
  if (target.closest("[data-draft]") && (isTrusted || target.matches("select"))) {
    draft({ ...draft(), [keyOf(target)]: target[stateOf(target)] });
  }
});

addEventListener("pageshow", () => {
  if (!editor()) return;
  const kind = editor().dataset.draft;
  const filled = editor().dataset.posted || /[?&](job|example)=/.test(location.search);
  const returning = performance.getEntriesByType("navigation")[0].type !== "navigate";
  const fromEditor = !filled && /\/new([?/]|$)/.test(document.referrer);
  // A posted form has an address that cannot be opened again.
  const address = new URLSearchParams(kind === "yaml" ? { yaml: 1 } : { model: kind });
  if (editor().dataset.posted) history.replaceState(null, "", `${editor().getAttribute("action")}?${address}`);
  if (!returning && !fromEditor && !document.referrer.includes("/sign-in")) return draft(typed());
  restore(editor());
  const side = controls(editor()).find((c) => c.name.endsWith(".name") && c.value);
  side?.dispatchEvent(new Event("change", { bubbles: true }));
});

document.addEventListener("htmx:oobAfterSwap", ({ detail }) => {
  // The chosen files are stored by now, and listed.
  const chooser = detail.target.id === "attached" && document.getElementById("field-file");
  const listed = chooser && [...document.querySelectorAll("#attached label")].map((each) => each.textContent.trim());
  if (chooser && [...chooser.files].every((file) => listed.includes(file.name))) chooser.value = "";
  if (detail.target.id === "options") restore(document.getElementById("options"));
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.elements.once) return;
  if (form.dataset.sent) event.preventDefault();
  form.dataset.sent = "yes";
  setTimeout(() => delete form.dataset.sent, 1500);
});

// Polling replaces a part of the page; what was scrolled or opened should outlast that.
let scrolled = [];
let opened = [];
const boxes = () => [...document.querySelectorAll(".scroll")];

document.addEventListener("htmx:beforeSwap", () => {
  scrolled = boxes().map((box) => [box.scrollLeft, box.scrollTop]);
  opened = [...document.querySelectorAll("details[open][id]")].map((each) => each.id);
});

document.addEventListener("htmx:afterSwap", () => {
  boxes().forEach((box, number) => box.scrollTo(...(scrolled[number] ?? [0, 0])));
  for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
  startDownload();
});

document.addEventListener("htmx:afterRequest", ({ detail }) => {
  if (detail.successful) document.getElementById("offline").hidden = true;
  for (const field of document.querySelectorAll(".field")) {
    const wrong = field.querySelector(".problems p") !== null;
    field.querySelector("[aria-describedby]")?.setAttribute("aria-invalid", wrong);
  }
});

for (const failure of ["htmx:sendError", "htmx:responseError"]) {
  document.addEventListener(failure, () => (document.getElementById("offline").hidden = false));
}
