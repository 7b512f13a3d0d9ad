// The side panels: columns in a wide window, and drawers over the conversation in a narrow one.

import { find } from "./dom.js";

const main = find("main", HTMLElement);
const scrim = find("#scrim", HTMLElement);

class Panel {
  /**
   * @param {string} id
   * @param {string} width of the narrowest window in which it is a column
   */
  constructor(id, width) {
    this.node = find(`#${id}`, HTMLElement);
    this.toggle = find(`[aria-controls=${id}]`, HTMLButtonElement);
    this.fits = matchMedia(`(min-width: ${width})`);
    const close = find(`#${id} .close`, HTMLButtonElement);
    close.addEventListener("click", closeDrawers);
    this.toggle.addEventListener("click", () => {
      this.show(!this.isOpen);
      if (this.isDrawer) close.focus();
    });
    this.fits.addEventListener("change", () => this.show(this.fits.matches));
  }

  get isOpen() {
    return !this.node.hidden;
  }

  get isDrawer() {
    return this.isOpen && !this.fits.matches;
  }

  /** @param {boolean} open */
  show(open) {
    this.node.hidden = !open;
    this.node.classList.toggle("floating", !this.fits.matches);
    this.toggle.ariaExpanded = String(open);
    main.inert = panels.some((panel) => panel.isDrawer);
    scrim.hidden = !main.inert;
  }
}

export const monitorPanel = new Panel("monitor", "72rem");
const panels = [new Panel("history", "52rem"), monitorPanel];

/** Returns whether one was open. */
export function closeDrawers() {
  const drawers = panels.filter((panel) => panel.isDrawer);
  for (const drawer of drawers) {
    drawer.show(false);
    drawer.toggle.focus();
  }
  return drawers.length > 0;
}

for (const panel of panels) panel.show(panel.fits.matches);
scrim.addEventListener("click", closeDrawers);
