// The settings panel and the theme. Both are remembered by the browser.

import { byId, stored } from "./dom.js";

const form = byId("settings");
const fields = form.elements;
const storedValues = stored("localStorage", "settings", {});
const storedTheme = stored("localStorage", "theme", "");

/** The settings as `{ system, constraint, options }`, or null if one is wrong, which is then pointed out. */
export function readSettings() {
  if (!form.checkValidity()) {
    showSettings(true);
    form.reportValidity();
    return null;
  }
  const numbers = [...form.querySelectorAll("input")].filter((input) => input.value);
  const options = Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber]));
  const constraint = constraintName();
  if (constraint) options.grammar = { type: fields.syntax.value, value: fields.constraint.value.trim() };
  return { system: fields.system.value.trim(), constraint, options };
}

export function showSettings(show) {
  if (!show && form.contains(document.activeElement)) byId("toggle").focus();
  form.hidden = !show;
  byId("toggle").setAttribute("aria-expanded", show);
}

function constraintName() {
  return fields.syntax.value && fields.constraint.value.trim() ? fields.syntax.selectedOptions[0].text : "";
}

function changed() {
  fields.constraint.hidden = !fields.syntax.value;
  fields.constraint.placeholder = fields.syntax.selectedOptions[0].dataset.example ?? "";
  const active = [fields.system.value.trim() && "System prompt", constraintName()];
  byId("active").textContent = active.filter(Boolean).join(" · ");
  storedValues.set(Object.fromEntries(new FormData(form)));
}

for (const field of form.querySelectorAll("[name]")) field.value = storedValues.get()[field.name] ?? "";
changed();
form.oninput = changed;
byId("defaults").onclick = () => {
  form.reset();
  changed();
};
byId("toggle").onclick = () => {
  showSettings(form.hidden);
  if (!form.hidden && matchMedia("(pointer: fine)").matches) fields.system.focus();
};

const root = document.documentElement.dataset;
root.theme = storedTheme.get();
byId("theme").onclick = () => {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.theme || usual) === "dark" ? "light" : "dark";
  storedTheme.set((root.theme = next === usual ? "" : next)); // back at the system's choice, it follows the system
};
