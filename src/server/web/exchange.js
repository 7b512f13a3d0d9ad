// One question to the model, and its reply as it arrives.

import { streamChat } from "./api.js";
import { percent } from "./format.js";

/**
 * @param {Turn[]} turns the last is the one to answer
 * @param {Settings} settings
 */
function requestBody(turns, { model, system, temperature, thinking }) {
  const messages = turns.flatMap(({ question, reply }) => [
    { role: "user", content: question },
    { role: "assistant", content: reply.content, reasoning_content: reply.reasoning },
  ]);
  messages.pop();
  if (system) messages.unshift({ role: "system", content: system });
  return {
    model,
    messages,
    temperature: temperature ? Number(temperature) : undefined,
    enable_thinking: thinking ? thinking === "on" : undefined,
  };
}

export class Exchange {
  activity = "Waiting for the model";
  #stopper = new AbortController();
  #thinkingSince = 0;

  /**
   * Adds a turn to the chat.
   * @param {Chat} chat
   * @param {string} question
   * @param {string} model
   */
  constructor(chat, question, model) {
    this.chat = chat;
    // The note is what a reader finds if the page closes before the reply ends.
    /** @type {Reply} */
    this.reply = { model, content: "", reasoning: "", note: "Interrupted" };
    chat.turns.push({ question, reply: this.reply });
    chat.changed = Date.now();
  }

  stop() {
    this.#stopper.abort();
  }

  /**
   * Throws if the server gave nothing. A later failure becomes the reply's note.
   * @param {Settings} settings
   * @param {() => void} changed
   */
  async run(settings, changed) {
    const { reply } = this;
    const { signal } = this.#stopper;
    try {
      for await (const chunk of streamChat(requestBody(this.chat.turns, settings), signal)) {
        this.#take(chunk);
        changed();
      }
    } catch (error) {
      if (signal.aborted) reply.note = "Stopped";
      else if (error instanceof Error && (reply.content || reply.reasoning))
        reply.note = `Failed: ${error.message}`;
      else throw error;
    }
  }

  /** @param {Chunk} chunk */
  #take({ choices: [choice], prompt_progress: progress, timings }) {
    const { reply } = this;
    if (progress && progress.processed < progress.total)
      this.activity = `Reading the prompt, ${percent(progress.processed, progress.total)}`;
    if (choice?.delta.reasoning_content) {
      this.activity = "Thinking";
      this.#thinkingSince ||= performance.now();
      reply.reasoning += choice.delta.reasoning_content;
    }
    if (choice?.delta.content) {
      if (this.#thinkingSince)
        reply.thoughtSeconds ??= (performance.now() - this.#thinkingSince) / 1000;
      this.activity = "Writing";
      reply.content += choice.delta.content;
    }
    if (choice?.finish_reason)
      reply.note = choice.finish_reason === "length" ? "Cut off at the limit of tokens" : "";
    reply.timings ??= timings;
  }
}
