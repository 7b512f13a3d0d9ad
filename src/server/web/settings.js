// The user's choices, and the dialog that changes them.

import { find } from "./dom.js";
import { loadSettings, saveSettings } from "./store.js";

export const settings = loadSettings();

const dialog = find("#settings", HTMLDialogElement);

const fields = /** @type {const} */ ([
  ["system", HTMLTextAreaElement],
  ["temperature", HTMLInputElement],
  ["thinking", HTMLSelectElement],
  ["theme", HTMLSelectElement],
]);

function applyTheme() {
  document.documentElement.dataset.theme = settings.theme;
}

for (const [name, type] of fields) {
  /** @type {new () => HTMLTextAreaElement | HTMLInputElement | HTMLSelectElement} */
  const anyField = type;
  const field = find(`#settings [name=${name}]`, anyField);
  field.value = settings[name];
  field.addEventListener("input", () => {
    if (field.validity.valid) settings[name] = field.value;
    saveSettings(settings);
    applyTheme();
  });
}

applyTheme();
find("#open-settings", HTMLButtonElement).addEventListener("click", () => dialog.showModal());
