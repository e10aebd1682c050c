// The pieces that views are made of.

import { h } from "./dom.js";

/** @import { Content } from "./dom.js" */
/** @typedef {"good" | "warn" | "bad" | "busy" | "plain"} Tone */

/** @param {number} number */
export const count = (number) => number.toLocaleString("en");

/**
 * @param {number} number
 * @param {string} noun
 */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @type {[string, number][]} */
const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
];

/** @param {number} millis */
export function duration(millis) {
  const [unit, size] = UNITS.find(([, size]) => millis >= 2 * size) ?? ["s", 1000];
  return `${Math.round(millis / size)}\u00a0${unit}`;
}

/** @param {string | null} moment In RFC 3339. */
export function when(moment) {
  if (!moment) return null;
  const ahead = Date.parse(moment) - Date.now();
  const text = ahead > 1000 ? `in ${duration(ahead)}` : `${duration(Math.abs(ahead))} ago`;
  return h("time", { datetime: moment, title: moment }, text);
}

/** @param {number | null} millis */
export const skew = (millis) => millis !== null && `${millis < 0 ? "−" : "+"}${count(Math.abs(millis))} ms`;

/** @param {Content} text */
export const code = (text) => h("code", {}, text);

/** @param {Content} text */
export const quiet = (text) => h("span", { class: "quiet" }, text);

/** @param {Content} text */
export const aside = (text) => text && h("div", { class: "quiet" }, text);

/**
 * A message in which commands stand between backticks.
 * @param {string} text
 */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? code(part) : part));

/**
 * @param {string} text
 * @param {Tone} tone
 */
export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);

/**
 * @param {string[]} texts
 * @param {number} most
 */
export function chips(texts, most = Infinity) {
  const shown = texts.slice(0, most).map((text) => h("code", { class: "chip" }, text));
  return (
    texts.length > 0 && h("span", { class: "chips" }, shown, texts.length > most && quiet(`+${texts.length - most}`))
  );
}

/** @param {Record<string, string>} attributes */
export const pairs = (attributes) => Object.entries(attributes).map(([name, value]) => `${name}=${value}`);

/**
 * @param {string} view
 * @param {Record<string, string>} parameters
 */
export const address = (view, parameters) => `#/${view}?${new URLSearchParams(parameters)}`;

/**
 * Names and values. An empty value is left out.
 * @param {Record<string, Content>} all
 */
export function fields(all) {
  const given = Object.entries(all).filter(([, value]) => value || value === 0);
  return h(
    "dl",
    {},
    given.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

/**
 * @param {Content} summary
 * @param {Content} rest
 */
export const folded = (summary, rest) => h("details", {}, h("summary", {}, summary), rest);

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => string | number} keyOf
 * @param {Record<string, (item: T) => Content>} columns
 * @param {number[]} percents The columns' widths, where long texts would otherwise squeeze short ones.
 */
export function table(items, keyOf, columns, percents = []) {
  const all = Object.entries(columns);
  /** @param {T} item */
  const row = (item) =>
    h(
      "tr",
      { "data-key": keyOf(item) },
      all.map(([name, cell]) => h("td", { "data-name": name }, h("div", {}, cell(item)))),
    );
  const head = h(
    "tr",
    {},
    all.map(([name]) => h("th", { scope: "col" }, name)),
  );
  const widths = h(
    "colgroup",
    {},
    percents.map((percent) => h("col", { width: `${percent}%` })),
  );
  return h("table", {}, widths, h("thead", {}, head), h("tbody", {}, items.map(row)));
}

/**
 * A part of a list that came whole, under its heading.
 * @template T
 * @param {string} title
 * @param {T[]} items
 * @param {(items: T[]) => Content} show
 */
export function part(title, items, show) {
  const MOST = 100;
  const rest = items.length > MOST && h("p", { class: "note" }, `And ${count(items.length - MOST)} more.`);
  return items.length > 0 && h("div", { "data-key": title }, h("h3", {}, title), show(items.slice(0, MOST)), rest);
}

/**
 * @param {string[]} names
 * @param {string} current
 */
export function steps(names, current) {
  const reached = names.indexOf(current);
  const step = names.map((name, index) =>
    h("li", { class: index < reached ? "done" : "", "aria-current": index === reached ? "step" : undefined }, name),
  );
  return h("ol", { class: "steps" }, step);
}

/**
 * @param {number} value
 * @param {number} max
 * @param {string} text
 */
export const share = (value, max, text) =>
  h(
    "span",
    { class: "share" },
    h("progress", { value, max, "aria-label": text, class: value < max ? "busy" : "good" }),
    text,
  );
