// Ties the page together: which chat is open, and sending, stopping and retrying.

import { refresh, reportFailure, watchServer } from "./connection.js";
import { find } from "./dom.js";
import { Exchange } from "./exchange.js";
import { showHistory, titleOf } from "./history.js";
import { hideNotice, showNotice } from "./notice.js";
import { closeDrawers } from "./panels.js";
import { settings } from "./settings.js";
import { createChat, deleteChat, loadChat, saveChat } from "./store.js";
import { showLastReply, showTurns } from "./transcript.js";

const composer = find("#composer", HTMLFormElement);
const draft = find("#draft", HTMLTextAreaElement);
const sendButton = find("#send", HTMLButtonElement);
const stopButton = find("#stop", HTMLButtonElement);
const announcer = find("#announcer", HTMLElement);

// A phone's keyboard has no Shift+Enter, and would cover the page if it opened unasked.
const hasKeyboard = matchMedia("(pointer: fine)").matches;

/**
 * By the id of their chats. A reply goes on while another chat is open.
 * @type {Map<string, Exchange>}
 */
const running = new Map();
let current = createChat();

function focusDraft() {
  if (hasKeyboard) draft.focus();
}

function showComposer() {
  stopButton.hidden = !running.has(current.id);
  sendButton.hidden = !stopButton.hidden;
  sendButton.disabled = !draft.value.trim();
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight}px`;
}

function showChat() {
  document.title = current.turns.length ? `${titleOf(current)} – stoker` : "stoker";
  history.replaceState(null, "", current.turns.length ? `#${current.id}` : location.pathname);
  showHistory(current.id, remove);
  showComposer();
  showTurns(current.turns, running.get(current.id)?.activity, retry);
}

/** @param {string} id */
function open(id) {
  current = running.get(id)?.chat ?? loadChat(id) ?? createChat();
  showChat();
}

/** @param {Chat} chat */
function save(chat) {
  if (!saveChat(chat))
    showNotice("this browser's storage is full, so the chat was not saved; delete older ones");
}

/** @param {Chat} listed */
function remove(listed) {
  const chat = running.get(listed.id)?.chat ?? listed;
  running.get(chat.id)?.stop();
  running.delete(chat.id);
  deleteChat(chat);
  if (chat.id === current.id) current = createChat();
  showChat();
  closeDrawers();
  focusDraft();
  showNotice(`deleted “${titleOf(chat)}”`, () => {
    save(chat);
    open(chat.id);
  });
}

/** @param {Exchange} exchange */
function showProgress({ chat, reply }) {
  if (chat === current && chat.turns.at(-1)?.reply === reply)
    showLastReply(reply, running.get(chat.id)?.activity, retry);
}

/**
 * If the server refuses, or a retry gives no answer, the chat is left as it was.
 * @param {string} question
 * @param {Turn} [replaced]
 */
async function ask(question, replaced) {
  const chat = current;
  const exchange = new Exchange(chat, question, settings.model);
  running.set(chat.id, exchange);
  hideNotice();
  announcer.textContent = "";
  if (!replaced) save(chat);
  showChat();
  let frame = 0;
  try {
    await exchange.run(settings, () => {
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => showProgress(exchange));
    });
    announcer.textContent = exchange.reply.note || exchange.reply.content;
  } catch (error) {
    if (!replaced) {
      chat.turns.pop();
      draft.value = [question, draft.value].filter(Boolean).join("\n\n");
    }
    reportFailure(error);
  }
  if (replaced && !exchange.reply.content) chat.turns.splice(-1, 1, replaced);
  cancelAnimationFrame(frame);
  if (running.get(chat.id) !== exchange) return; // its chat was deleted
  running.delete(chat.id);
  save(chat);
  if (chat === current && chat.turns.at(-1)?.reply !== exchange.reply) showChat();
  showProgress(exchange);
  showHistory(current.id, remove);
  showComposer();
  refresh();
}

function retry() {
  const turn = current.turns.pop();
  if (turn) ask(turn.question, turn);
  focusDraft();
}

function stop() {
  running.get(current.id)?.stop();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = draft.value;
  if (!question.trim() || running.has(current.id)) return;
  draft.value = "";
  ask(question);
  focusDraft();
});
draft.addEventListener("input", showComposer);
draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
  event.preventDefault();
  composer.requestSubmit();
});
stopButton.addEventListener("click", () => {
  stop();
  focusDraft();
});
find("#new-chat", HTMLButtonElement).addEventListener("click", () => {
  if (current.turns.length) history.pushState(null, "", location.pathname);
  open("");
  closeDrawers();
  focusDraft();
});
find("#chats", HTMLElement).addEventListener("click", ({ target }) => {
  if (target instanceof HTMLAnchorElement) closeDrawers();
});
addEventListener("keydown", ({ key }) => {
  if (key === "Escape" && !document.querySelector("dialog[open]") && !closeDrawers()) stop();
});
addEventListener("hashchange", () => open(location.hash.slice(1)));
addEventListener("pagehide", () => {
  for (const { chat } of running.values()) saveChat(chat);
});
// Another tab has changed a chat.
addEventListener("storage", ({ key }) => {
  if (key?.endsWith(current.id)) open(current.id);
  else showHistory(current.id, remove);
});

open(location.hash.slice(1));
focusDraft();
watchServer();
