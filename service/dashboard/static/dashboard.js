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

document.addEventListener("click", ({ target }) => {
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
});

// Polling replaces a part of the page; where its boxes were scrolled to should outlast that.
let scrolled = [];
const boxes = () => [...document.querySelectorAll(".scroll")];

document.addEventListener("htmx:beforeSwap", () => {
  scrolled = boxes().map((box) => [box.scrollLeft, box.scrollTop]);
});

document.addEventListener("htmx:afterSwap", () => {
  boxes().forEach((box, number) => box.scrollTo(...(scrolled[number] ?? [0, 0])));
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
