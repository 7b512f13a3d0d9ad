// Chats and settings in the browser's storage. Each chat has a key of its own, so that tabs do not
// overwrite each other's.

const CHAT = "stoker.v1.chat.";
const SETTINGS = "stoker.v1.settings";

/** @param {string} key */
function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key) ?? "null");
  } catch {
    return null;
  }
}

/**
 * Returns false if the storage is full.
 * @param {string} key
 * @param {object} value
 */
function write(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** @returns {Chat} */
export function createChat() {
  const id = Date.now().toString(36) + Math.random().toString(36).slice(2, 6);
  return { id, changed: Date.now(), turns: [] };
}

/**
 * @param {string} id
 * @returns {Chat | undefined}
 */
export function loadChat(id) {
  const chat = read(CHAT + id);
  return chat?.turns?.length ? chat : undefined;
}

/** The latest first. */
export function listChats() {
  return Object.keys(localStorage)
    .flatMap((key) => (key.startsWith(CHAT) && loadChat(key.slice(CHAT.length))) || [])
    .sort((a, b) => b.changed - a.changed);
}

/** @param {Chat} chat */
export function deleteChat(chat) {
  localStorage.removeItem(CHAT + chat.id);
}

/** @param {Chat} chat */
export function saveChat(chat) {
  if (!chat.turns.length) deleteChat(chat);
  return !chat.turns.length || write(CHAT + chat.id, chat);
}

/** @returns {Settings} */
export function loadSettings() {
  return { model: "", system: "", temperature: "", thinking: "", theme: "", ...read(SETTINGS) };
}

/** @param {Settings} settings */
export function saveSettings(settings) {
  return write(SETTINGS, settings);
}
