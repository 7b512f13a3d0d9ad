// Markdown as elements. marked and Prism only split the text into tokens; their HTML is never used.

import { copyButton, element } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */

// Without these two rules, whatever looks like a tag is ordinary text.
marked.use({ tokenizer: { html: () => undefined, tag: () => undefined } });

/** Highlighting is done again as a block grows, which a very long one would slow. */
const LONGEST_HIGHLIGHTED = 50_000;

/** @type {Record<string, string>} */
const LANGUAGE_NAMES = { "c++": "cpp", "c#": "csharp", h: "c", rs: "rust", zsh: "bash" };

/** @type {Record<string, keyof HTMLElementTagNameMap>} */
const WRAPPERS = {
  paragraph: "p",
  blockquote: "blockquote",
  strong: "strong",
  em: "em",
  del: "del",
};

/**
 * @param {PrismStream} stream
 * @returns {Node | string}
 */
function highlighted(stream) {
  if (typeof stream === "string") return stream;
  if (Array.isArray(stream)) {
    const fragment = new DocumentFragment();
    for (const item of stream) fragment.append(highlighted(item));
    return fragment;
  }
  const classes = ["token", stream.type, stream.alias ?? []].flat().join(" ");
  return element("span", { class: classes }, highlighted(stream.content));
}

/** @param {MarkdownToken} token */
function codeBlock({ text = "", lang = "" }) {
  const [name = ""] = lang.toLowerCase().split(/\s/);
  const grammar = Prism.languages[LANGUAGE_NAMES[name] ?? name];
  const known = typeof grammar === "object" && text.length <= LONGEST_HIGHLIGHTED;
  return element(
    "figure",
    { class: "code" },
    element("figcaption", {}, element("span", {}, name || "text"), copyButton("Copy code", text)),
    element("pre", { tabindex: 0 }, known ? highlighted(Prism.tokenize(text, grammar)) : text),
  );
}

/**
 * An image is a link too, since loading it would tell another site what the model wrote.
 * @param {MarkdownToken} token
 */
function link({ raw, href = "", text, tokens }) {
  if (!/^(https?|mailto):/i.test(href)) return raw;
  const label = raw.startsWith("[") ? children(tokens) : [raw.startsWith("!") ? text || href : raw];
  return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...label);
}

/** @param {MarkdownToken} token */
function list({ ordered, start, items = [] }) {
  const rows = items.map(({ task, checked, tokens }) =>
    element("li", {}, task && (checked ? "☑ " : "☐ "), ...children(tokens)),
  );
  return ordered ? element("ol", { start: start ?? 1 }, ...rows) : element("ul", {}, ...rows);
}

/** @param {MarkdownToken} token */
function table({ header = [], rows = [], align = [] }) {
  /**
   * @param {"th" | "td"} tag
   * @param {MarkdownToken[]} cells
   */
  const row = (tag, cells) => {
    const made = cells.map((cell) => element(tag, {}, ...children(cell.tokens)));
    for (const [column, cell] of made.entries()) cell.style.textAlign = align[column] ?? "";
    return element("tr", {}, ...made);
  };
  const body = element("tbody", {}, ...rows.map((cells) => row("td", cells)));
  const whole = element("table", {}, element("thead", {}, row("th", header)), body);
  return element("div", { class: "table", tabindex: 0 }, whole);
}

/**
 * Inline text is taken from `raw`, because some versions of marked escape `text` for HTML.
 * @param {MarkdownToken} token
 * @returns {Child[]}
 */
function render(token) {
  const wrapper = WRAPPERS[token.type];
  if (wrapper) return [element(wrapper, {}, ...children(token.tokens))];
  switch (token.type) {
    case "heading":
      return [element(/** @type {"h1"} */ (`h${token.depth}`), {}, ...children(token.tokens))];
    case "code":
      return [codeBlock(token)];
    case "list":
      return [list(token)];
    case "table":
      return [table(token)];
    case "link":
    case "image":
      return [link(token)];
    case "codespan":
      return [element("code", {}, token.raw.replace(/^(`+)( ?)(.*)\2\1$/s, "$3"))];
    case "hr":
    case "br":
      return [element(token.type)];
    case "escape":
      return [token.raw.slice(1)];
    case "space":
    case "def":
    case "checkbox":
      return [];
    default:
      return token.tokens ? children(token.tokens) : [token.raw];
  }
}

/** @param {MarkdownToken[]} tokens */
function children(tokens = []) {
  return tokens.flatMap(render);
}

/** Shows a text that grows. Finished blocks keep their elements, and so the reader's selection. */
export class MarkdownView {
  node = element("div", { class: "prose" });
  /** @type {string[]} */
  #sources = [];

  /** @param {string} text */
  show(text) {
    try {
      // Older versions take a code block that is still open for a paragraph, unless a line ends.
      const options = { ...marked.defaults, breaks: true, mangle: false };
      this.#showBlocks(marked.lexer(`${text}\n`, options));
    } catch {
      // Endless nesting exhausts the stack.
      this.#sources = [];
      this.node.replaceChildren(element("p", { class: "plain" }, text));
    }
  }

  /** @param {MarkdownToken[]} tokens */
  #showBlocks(tokens) {
    const blocks = tokens.filter(({ type }) => type !== "space" && type !== "def");
    let kept = 0;
    while (kept < blocks.length && blocks[kept]?.raw === this.#sources[kept]) kept++;
    while (this.node.childNodes.length > kept) this.node.lastChild?.remove();
    for (const block of blocks.slice(kept)) this.node.append(element("div", {}, ...render(block)));
    this.#sources = blocks.map(({ raw }) => raw);
  }
}
