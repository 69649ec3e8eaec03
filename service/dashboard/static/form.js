// Keeps what was given to the form, files included, for as long as the browser's tab lives.
// Each entry of the tab's history has its own draft, for Back and reloading. The latest draft of
// each model, and of pasted YAML, is also kept for the links between them and for signing in.
"use strict";

const editor = () => document.querySelector("[data-draft]");
const chooser = () => document.getElementById("field-file");
const listed = () => [...document.querySelectorAll("[name=attached]")];
const controls = (within) => [...within.querySelectorAll("[name]:not([type=hidden], [type=file], [name=attached], button)")];
const keyOf = (control) => control.name + (control.type === "checkbox" ? ` ${control.value}` : "");
const stateOf = (control) => (control.type === "checkbox" ? "checked" : "value");
const fileName = (value) => value.slice(0, value.lastIndexOf(" "));

// It also has the options of candidates that are not the chosen one now.
let typed = {};

function stored(key, update) {
  try {
    if (update) sessionStorage.setItem(`parity-draft ${key}`, JSON.stringify(update));
    return JSON.parse(sessionStorage.getItem(`parity-draft ${key}`));
  } catch {
    return null; // Storage is switched off, or full.
  }
}

function save() {
  for (const control of controls(editor())) typed[keyOf(control)] = control[stateOf(control)];
  // A file that is being replaced must not come back, even if the new one never arrives.
  const chosen = [...(chooser()?.files ?? [])].map((file) => file.name);
  const files = listed()
    .filter((box) => box.checked && !chosen.includes(fileName(box.value).split("/").pop()))
    .map((box) => box.value);
  const draft = { typed, files, address: location.search };
  stored(history.state.draft, draft);
  stored("latest", { ...stored("latest"), [editor().dataset.draft]: draft });
}

function restoreTyped(within) {
  const changed = controls(within).filter((c) => (typed[keyOf(c)] ?? c[stateOf(c)]) !== c[stateOf(c)]);
  for (const control of changed) control[stateOf(control)] = typed[keyOf(control)];
  return changed;
}

function restoreFiles(files) {
  const labels = files.map((value) => {
    const label = document.createElement("label");
    const box = { type: "checkbox", name: "attached", value, checked: true };
    label.append(Object.assign(document.createElement("input"), box), ` ${fileName(value)}`);
    return label;
  });
  document.getElementById("attached")?.replaceChildren(...labels);
}

const checkAgain = (control) => control?.dispatchEvent(new Event("input", { bubbles: true }));

function draftToShow() {
  // If this entry's draft is lost, the files in the page may be ones that were since replaced.
  if (history.state?.draft) return stored(history.state.draft) ?? { typed: {}, files: [] };
  if (editor().dataset.posted) return null;
  const latest = stored("latest")?.[editor().dataset.draft];
  const from = document.referrer && new URL(document.referrer).pathname;
  if (from.endsWith("/sign-in")) return latest?.address === location.search ? latest : null;
  if (/\/new(\/check)?$/.test(from)) return /[?&](job|example)=/.test(location.search) ? null : latest;
  stored("latest", {});
  return null;
}

// Later than pageshow, so that the browser has first put back what it remembers.
addEventListener("pageshow", () => setTimeout(() => {
  const draft = draftToShow();
  const kind = editor().dataset.draft;
  // A posted form has an address that cannot be opened again.
  const query = new URLSearchParams(kind === "yaml" ? { yaml: 1 } : { model: kind });
  const address = editor().dataset.posted ? `${editor().getAttribute("action")}?${query}` : location.href;
  history.replaceState({ draft: history.state?.draft ?? String(Math.random()) }, "", address);
  if (draft) {
    typed = draft.typed;
    restoreTyped(editor());
    restoreFiles(draft.files);
    // The options that the chosen sides have are not in the page yet.
    const side = controls(editor()).find((c) => c.name.endsWith(".name") && c.value);
    side?.dispatchEvent(new Event("change", { bubbles: true }));
    checkAgain(controls(editor())[0]);
  }
  save();
}));

document.addEventListener("input", ({ target }) => {
  if (target.closest("[data-draft]") && history.state?.draft) save();
});

// With no YAML of its own to go back to, that tab shows this form as YAML.
document.addEventListener("click", (event) => {
  if (event.target.id !== "yaml-tab" || stored("latest")?.yaml?.typed.spec) return;
  event.preventDefault();
  document.getElementById("as-yaml").click();
});

// An answer lists the files that its own request had. If they have changed since, it is outdated.
const givenFiles = () => [...listed().filter((box) => box.checked).map((box) => box.value), ...(chooser()?.files ?? [])];
let sentFiles = [];

document.addEventListener("htmx:beforeRequest", () => (sentFiles = givenFiles()));

document.addEventListener("htmx:oobBeforeSwap", (event) => {
  const given = givenFiles();
  const same = given.length === sentFiles.length && given.every((file, at) => file === sentFiles[at]);
  if (event.detail.target.id === "attached" && !same) event.preventDefault();
});

document.addEventListener("htmx:oobAfterSwap", ({ detail }) => {
  if (detail.target.id === "options") checkAgain(restoreTyped(document.getElementById("options"))[0]);
  if (detail.target.id !== "attached") return;
  // A file that was refused stays in the chooser, where it keeps the job from starting.
  if (document.querySelector("#attached [data-stored]")) chooser().value = "";
  save();
});
