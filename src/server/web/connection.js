// Keeping in touch with the server: its key, its models and the live view's readings.

import { hasKey, listModels, readStats, ServerError, setKey } from "./api.js";
import { element, find } from "./dom.js";
import { showState, showStats } from "./monitor.js";
import { showNotice } from "./notice.js";
import { monitorPanel } from "./panels.js";
import { settings } from "./settings.js";
import { saveSettings } from "./store.js";

const POLL_MILLISECONDS = 1000;

const picker = find("#model", HTMLSelectElement);
const signIn = find("#sign-in", HTMLDialogElement);
const keyField = find("#key", HTMLInputElement);

/** Set while asking again could only repeat a refusal, and fill the server's log with it. */
let refused = false;

/** @param {unknown} error */
export function reportFailure(error) {
  if (!(error instanceof ServerError)) throw error;
  if (error.status !== 401) return showNotice(error.message);
  refused = true;
  find("#key-hint", HTMLElement).textContent = hasKey()
    ? "The server did not accept that key."
    : "It is the one given to stoker serve, and is kept until this tab closes.";
  if (!signIn.open) signIn.showModal();
}

async function refreshModels() {
  const models = await listModels();
  const names = models.map(({ id }) => id);
  if (!names.includes(settings.model))
    settings.model =
      (models.find(({ status }) => status.value === "loaded") ?? models[0])?.id ?? "";
  if (String(names) !== String([...picker.options].map(({ value }) => value)))
    picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  picker.value = settings.model;
  picker.hidden = refused = !names.length;
  if (refused) {
    showState("No models");
    showNotice("the server's folder holds no models; add one and reload");
  }
}

let stale = true;

export async function refresh() {
  try {
    if (stale) await refreshModels();
    stale = refused;
    if (!refused && monitorPanel.isOpen) showStats(await readStats(settings.model));
  } catch (error) {
    // The server may come back with other models.
    stale = true;
    showState("Not connected");
    if (error instanceof ServerError && error.status === 401) reportFailure(error);
  }
}

function reconnect() {
  stale = true;
  refresh();
}

export async function watchServer() {
  picker.addEventListener("change", () => {
    settings.model = picker.value;
    saveSettings(settings);
    refresh();
  });
  signIn.addEventListener("submit", () => {
    setKey(keyField.value.trim());
    keyField.value = "";
    reconnect();
  });
  monitorPanel.toggle.addEventListener("click", refresh);
  addEventListener("focus", reconnect);
  for (;;) {
    if (!refused && !document.hidden) await refresh();
    await new Promise((wake) => setTimeout(wake, POLL_MILLISECONDS));
  }
}
