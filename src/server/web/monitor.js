// The live view: what /stats says about the chosen model, for this page and every other client.

import { element, find, shape } from "./dom.js";
import { compact, percent, size, speed, whole } from "./format.js";

const stateLabel = find("#state", HTMLElement);
const readings = find("#readings", HTMLElement);

/** A speed over fewer tokens says more about overhead than about the device. */
const FEWEST_TIMED = 8;

/** @typedef {{depth: number, perSecond: number}} Point */

/**
 * @param {string} title
 * @param {string} figure
 * @param {string} unit
 * @param {import("./dom.js").Child[]} details
 */
function section(title, figure, unit, ...details) {
  const value = element("strong", {}, figure, unit && element("small", {}, ` ${unit}`));
  const heading = element("div", { class: "heading" }, element("h2", {}, title), value);
  return element("section", { "aria-label": title }, heading, ...details);
}

/**
 * A bar of two parts, and its legend.
 * @param {number} total
 * @param {(amount: number) => string} format
 * @param {[string, number][]} parts
 */
function meter(total, format, ...parts) {
  const bar = element("div", { class: "meter" });
  const legend = element("dl", { class: "legend" });
  for (const [index, [name, amount]] of parts.entries()) {
    const colour = { class: index ? "second" : "first" };
    const piece = element("span", colour);
    piece.style.width = `${(100 * amount) / total}%`;
    if (amount) bar.append(piece);
    legend.append(
      element("div", colour, element("dt", {}, name), element("dd", {}, format(amount))),
    );
  }
  return [bar, legend];
}

/**
 * The end of an axis: the first round number that holds `largest`, and whose half is round too.
 * @param {number} largest
 */
function axisEnd(largest) {
  const power = 10 ** Math.floor(Math.log10(largest));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= largest) ?? 10);
}

/**
 * @param {Point[]} points
 * @param {number} deepest
 */
function chart(points, deepest) {
  const [width, height, left, top, bottom] = [272, 92, 28, 6, 74];
  const fastest = axisEnd(1.05 * Math.max(1, ...points.map(({ perSecond }) => perSecond)));
  /** @param {number} share */
  const x = (share) => left + share * (width - left);
  /** @param {number} share */
  const y = (share) => bottom - share * (bottom - top);

  const axes = [0, 0.5, 1].flatMap((share, index) => [
    shape("line", { x1: left, x2: width, y1: y(share), y2: y(share) }),
    shape("text", { x: left - 6, y: y(share) + 3, "text-anchor": "end" }, compact(share * fastest)),
    shape(
      "text",
      { x: x(share), y: height - 3, "text-anchor": ["start", "middle", "end"][index] ?? "" },
      compact(share * deepest) + (share === 1 ? " tokens deep" : ""),
    ),
  ]);
  const dots = points.map(({ depth, perSecond }, index) =>
    shape(
      "circle",
      {
        cx: x(depth / deepest),
        cy: y(perSecond / fastest),
        r: index + 1 < points.length ? 3 : 4.5,
      },
      shape("title", {}, `${speed(perSecond)} t/s at a depth of ${whole(depth)}`),
    ),
  );
  const label = `Speed against depth for the last ${points.length} replies`;
  const frame = { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img" };
  return shape("svg", { ...frame, "aria-label": label }, ...axes, ...dots);
}

/**
 * @param {string} title
 * @param {Point[]} points
 * @param {number} deepest
 */
function speedSection(title, points, deepest) {
  const latest = points.at(-1);
  return latest
    ? section(title, speed(latest.perSecond), "t/s", chart(points, deepest))
    : section(title, "–", "", element("p", {}, "Each reply adds its speed against its depth."));
}

/**
 * Each speed stands at the middle of the tokens that it was measured on.
 * @param {TimedReply[]} replies
 */
function speedSections(replies) {
  const writing = replies
    .filter((reply) => reply.generated_tokens >= FEWEST_TIMED)
    .map((reply) => ({
      depth: reply.prompt_tokens + reply.generated_tokens / 2,
      perSecond: reply.generation_speed,
    }));
  const reading = replies
    .filter((reply) => reply.prompt_tokens - reply.cached_tokens >= FEWEST_TIMED)
    .map((reply) => ({
      depth: (reply.cached_tokens + reply.prompt_tokens) / 2,
      perSecond: reply.prompt_speed,
    }));
  const deepest = axisEnd(Math.max(100, ...[...writing, ...reading].map(({ depth }) => depth)));
  return [
    speedSection("Generation", writing, deepest),
    speedSection("Prompt reading", reading, deepest),
  ];
}

/** @param {LoadedStats} now */
function loadedSections(now) {
  const memory = now.weight_bytes + now.cache_bytes;
  const model = `${compact(now.parameters)} ${now.architecture}, ${now.weight_type}`;
  return [
    section(
      "Device",
      now.device,
      "",
      element("p", {}, now.description, element("br"), `${model}, context ${whole(now.context)}`),
    ),
    section(
      "Memory",
      size(memory),
      "",
      ...meter(memory, size, ["Weights", now.weight_bytes], ["Cache", now.cache_bytes]),
    ),
    section(
      "Cache hits",
      percent(now.cached_tokens, now.prompt_tokens),
      "",
      ...meter(
        now.prompt_tokens,
        whole,
        ["Prompt tokens reused", now.cached_tokens],
        ["Computed", now.prompt_tokens - now.cached_tokens],
      ),
    ),
    section(
      "Cache",
      whole(now.cache_active + now.cache_kept),
      `of ${compact(now.cache_capacity)} tokens`,
      ...meter(now.cache_capacity, whole, ["In use", now.cache_active], ["Kept", now.cache_kept]),
    ),
  ];
}

/**
 * @param {string} text
 * @param {"" | "ready" | "pulsing"} look
 */
export function showState(text, look = "") {
  stateLabel.textContent = text;
  stateLabel.className = `state ${look}`;
}

let shown = "";

/** @param {Stats} stats */
export function showStats(stats) {
  const { loaded, replies } = stats;
  if (!loaded && stats.loading) showState("Loading the model", "pulsing");
  else if (!loaded) showState("Loads on the next message");
  else if (!loaded.healthy) showState("The device has failed");
  else if (!loaded.running && !loaded.waiting) showState("Ready", "ready");
  else showState(`${loaded.running} running, ${loaded.waiting} waiting`, "pulsing");

  // Left alone while nothing changes, so that its text can be selected.
  const text = JSON.stringify(stats);
  if (text === shown) return;
  shown = text;
  const [device, ...usage] = loaded ? loadedSections(loaded) : [];
  readings.replaceChildren(...(device ? [device] : []), ...speedSections(replies), ...usage);
}
