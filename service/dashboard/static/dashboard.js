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
