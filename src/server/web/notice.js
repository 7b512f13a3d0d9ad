// One line above the composer, for failures and for what can be undone.

import { find } from "./dom.js";

const notice = find("#notice", HTMLElement);
const message = find("#notice p", HTMLElement);
const undoButton = find("#undo", HTMLButtonElement);

/**
 * @param {string} text
 * @param {() => void} [undo]
 */
export function showNotice(text, undo) {
  notice.hidden = false;
  message.textContent = text.charAt(0).toUpperCase() + text.slice(1);
  undoButton.hidden = !undo;
  undoButton.onclick = () => {
    hideNotice();
    undo?.();
  };
}

export function hideNotice() {
  notice.hidden = true;
}

find("#dismiss", HTMLButtonElement).addEventListener("click", hideNotice);
