// The conversation on the screen.

import { copyButton, element, find, iconButton } from "./dom.js";
import { speed, whole } from "./format.js";
import { MarkdownView } from "./markdown.js";

const scroller = find("#scroller", HTMLElement);
const transcript = find("#transcript", HTMLElement);
const welcome = find("#welcome", HTMLElement);

/** A reader who is within this many pixels of the end follows a reply as it grows. */
const FOLLOWING = 48;

/** @param {Reply} reply */
function summarize({ model, timings }) {
  if (!timings) return model;
  const prompt = timings.prompt_n + timings.cache_n;
  return [
    model,
    `${whole(timings.predicted_n)} tokens at ${speed(timings.predicted_per_second)} t/s`,
    `${whole(timings.cache_n)} of ${whole(prompt)} cached`,
  ].join(" · ");
}

class ReplyView {
  #title = element("summary");
  #thoughts = new Text();
  #thinking = element(
    "details",
    { class: "thinking" },
    this.#title,
    element("div", { dir: "auto" }, this.#thoughts),
  );
  #answer = new MarkdownView();
  #state = element("span", { class: "state pulsing" });
  #footer = element("footer", {}, this.#state);
  node = element("div", { class: "reply" }, this.#thinking, this.#answer.node, this.#footer);

  /**
   * @param {Reply} reply
   * @param {string | undefined} activity what the model is doing, while it is at work
   * @param {(() => void) | undefined} retry
   */
  show(reply, activity, retry) {
    this.node.ariaBusy = String(Boolean(activity));
    this.#thinking.hidden = !reply.reasoning;
    this.#title.textContent = reply.thoughtSeconds
      ? `Thought for ${Math.ceil(reply.thoughtSeconds)} s`
      : "Thoughts";
    this.#thoughts.appendData(reply.reasoning.slice(this.#thoughts.length));
    this.#answer.show(reply.content);
    this.#state.textContent = activity ?? "";
    if (activity) return;
    this.#footer.replaceChildren(
      ...[
        reply.content && copyButton("Copy reply", reply.content),
        retry && iconButton("retry", "Retry", retry),
        reply.note && element("span", { class: "note" }, reply.note),
        element("span", {}, summarize(reply)),
      ].flatMap((part) => part || []),
    );
  }
}

/** @type {ReplyView | undefined} */
let lastView;

/**
 * @param {Turn[]} turns
 * @param {string | undefined} activity of the last reply
 * @param {() => void} retry
 */
export function showTurns(turns, activity, retry) {
  welcome.hidden = turns.length > 0;
  transcript.replaceChildren();
  for (const turn of turns) {
    const isLast = turn === turns.at(-1);
    lastView = new ReplyView();
    lastView.show(turn.reply, isLast ? activity : undefined, isLast ? retry : undefined);
    const question = element("div", { class: "question", dir: "auto" }, turn.question);
    transcript.append(question, lastView.node);
  }
  scroller.scrollTop = scroller.scrollHeight;
}

/**
 * @param {Reply} reply
 * @param {string | undefined} activity
 * @param {() => void} retry
 */
export function showLastReply(reply, activity, retry) {
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING;
  lastView?.show(reply, activity, retry);
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}
