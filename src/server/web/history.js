// The list of chats.

import { element, find, iconButton } from "./dom.js";
import { listChats } from "./store.js";

const list = find("#chats", HTMLElement);

const DAY = 24 * 60 * 60 * 1000;

/** @param {number} time */
function period(time) {
  const days = (new Date().setHours(0, 0, 0, 0) - time) / DAY;
  if (days <= 0) return "Today";
  if (days <= 1) return "Yesterday";
  return days <= 7 ? "Past week" : "Earlier";
}

/** @param {Chat} chat */
export function titleOf({ turns: [first] }) {
  return first?.question.trim().match(/.{1,80}/u)?.[0] ?? "";
}

/**
 * @param {string} currentId
 * @param {(chat: Chat) => void} remove
 */
export function showHistory(currentId, remove) {
  const focused = list.querySelector("a:focus")?.getAttribute("href");
  list.replaceChildren();
  let heading = "";
  for (const chat of listChats()) {
    if (period(chat.changed) !== heading) {
      heading = period(chat.changed);
      list.append(element("h2", {}, heading));
    }
    const link = element("a", { href: `#${chat.id}` }, titleOf(chat));
    if (chat.id === currentId) link.ariaCurrent = "page";
    const button = iconButton("delete", `Delete “${titleOf(chat)}”`, () => remove(chat));
    list.append(element("div", { class: "chat" }, link, button));
    if (link.hash === focused) link.focus();
  }
}
