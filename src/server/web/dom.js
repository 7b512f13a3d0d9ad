// Building elements. Strings only ever become text nodes, so nothing is parsed as HTML.

/** @typedef {Node | string | false | undefined} Child */
/** @typedef {Record<string, string | number>} Attributes */

/**
 * @template {Element} T
 * @param {T} node
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  for (const child of children) if (child) node.append(child);
  return node;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function shape(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * An element of index.html.
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 */
export function find(selector, type) {
  const found = document.querySelector(selector);
  if (!(found instanceof type)) throw new Error(`the page lacks ${selector}`);
  return found;
}

/** @param {string} name */
function icon(name) {
  return shape("svg", { "aria-hidden": "true" }, shape("use", { href: `#icon-${name}` }));
}

/**
 * @param {string} name
 * @param {string} label
 * @param {() => void} act
 */
export function iconButton(name, label, act) {
  const attributes = { type: "button", class: "icon", "aria-label": label, title: label };
  const button = element("button", attributes, icon(name));
  button.addEventListener("click", act);
  return button;
}

/**
 * Nothing where the browser withholds the clipboard, as over plain HTTP from another machine.
 * @param {string} label
 * @param {string} text
 */
export function copyButton(label, text) {
  if (!navigator.clipboard) return undefined;
  const button = iconButton("copy", label, async () => {
    await navigator.clipboard.writeText(text);
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}
