// A panel asks for one view again and again, and shows it. Each succeeds or fails alone.

import { ask, Refusal } from "./api.js";
import { byId, h, update } from "./dom.js";
import { count, prose } from "./format.js";

/** @import { Content } from "./dom.js" */
/** @import { Page, Views } from "./types" */

const REFRESH_MS = 2000;
/** The server records each refusal in its audit trail. */
const REFUSED_REFRESH_MS = 300_000;
/** A slow question, such as a search of a million entries, is repeated after this many times as long as it took. */
const PATIENCE = 10;
const SLOWEST_REFRESH_MS = 60_000;
/** After this, what is shown no longer counts as live. */
const OVERDUE_MS = 3000;
const TYPING_MS = 200;

/**
 * What a view is opened with. Its panels stop at `signal`.
 * @typedef {{parameters: URLSearchParams, signal: AbortSignal}} Visit
 */

/** @type {Map<() => void, number | null>} Each running panel's refresh, and the status of its last failure. */
const running = new Map();
/** @type {Set<() => void>} Those of them whose answer is overdue. */
const overdue = new Set();
let isPaused = false;

function showLiveness() {
  const failures = [...running.values()];
  /** @type {[boolean, string, string][]} */
  const states = [
    [failures.includes(0) || failures.includes(401), "Console ended", "bad"],
    [failures.includes(503), "Server lost", "bad"],
    [overdue.size > 0, "No answer", "warn"],
    [isPaused, "Paused", "plain"],
  ];
  const [, text, tone] = states.find(([applies]) => applies) ?? [true, "Live", "good"];
  update(byId("liveness"), h("span", { class: `badge ${tone}` }, text));
}

/** @returns {boolean} Whether refreshing is now paused. */
export function togglePause() {
  isPaused = !isPaused;
  if (!isPaused) for (const refresh of running.keys()) refresh();
  showLiveness();
  return isPaused;
}

/** @param {Refusal} refusal */
function explain({ status, message }) {
  if (status === 403) return `You have no right to see this: ${message}.`;
  if (status === 503) return `The server is lost: ${message}. Trying again.`;
  if (status === 0 || status === 401) return "This console has ended. Run `bonafide console` for a new link.";
  return `That failed: ${message}.`;
}

/**
 * @template {keyof Views} V
 * @param {Visit} visit
 * @param {V} view
 * @param {() => Record<string, string>} parameters
 * @param {(answer: Views[V]) => Content} show
 */
function watch({ signal }, view, parameters, show) {
  const [problem, body] = [h("div", { role: "alert" }), h("div", { class: "body", "aria-busy": "true" })];
  let [asking, timer, tookBefore] = [new AbortController(), 0, 0];

  /** @param {number} millis */
  function later(millis) {
    timer = window.setTimeout(() => (isPaused || document.hidden ? later(REFRESH_MS / 4) : refresh()), millis);
  }

  function stop() {
    asking.abort();
    clearTimeout(timer);
  }

  function showOverdue() {
    overdue.add(refresh);
    body.classList.add("outdated");
    showLiveness();
  }

  async function refresh() {
    stop();
    asking = new AbortController();
    const [ours, began] = [asking.signal, performance.now()];
    timer = window.setTimeout(showOverdue, OVERDUE_MS);
    const answer = await ask(view, parameters(), ours).catch((/** @type {Refusal} */ refusal) => refusal);
    if (ours.aborted) return;
    clearTimeout(timer);
    overdue.delete(refresh);
    const refusal = answer instanceof Refusal ? answer : null;
    // What was last known stays, dimmed, while the server is away.
    const isAway = refusal !== null && [0, 503].includes(refusal.status);
    if (!isAway) update(body, answer instanceof Refusal ? null : show(answer));
    body.classList.toggle("outdated", isAway);
    body.removeAttribute("aria-busy");
    update(
      problem,
      refusal && h("p", { class: refusal.status === 403 ? "note" : "note bad" }, prose(explain(refusal))),
    );
    running.set(refresh, refusal?.status ?? null);
    showLiveness();
    // A question is slow only if it was so twice: once may be a server that stalled.
    const took = refusal ? 0 : performance.now() - began;
    const pause = Math.min(PATIENCE * Math.min(took, tookBefore), SLOWEST_REFRESH_MS);
    tookBefore = took;
    later(refusal?.status === 403 ? REFUSED_REFRESH_MS : Math.max(REFRESH_MS, pause));
  }

  signal.addEventListener("abort", () => {
    stop();
    running.delete(refresh);
    overdue.delete(refresh);
  });
  refresh();
  const askAnew = () => {
    body.setAttribute("aria-busy", "true");
    refresh();
  };
  return { parts: [problem, body], askAnew, isBusy: () => body.hasAttribute("aria-busy") };
}

/**
 * @template {keyof Views} V
 * @param {Visit} visit
 * @param {V} view
 * @param {{title: string, plain?: boolean, parameters?: Record<string, string>, show: (answer: Views[V]) => Content}} options
 */
export function panel(visit, view, { title, plain, parameters = {}, show }) {
  const { parts } = watch(visit, view, () => parameters, show);
  if (plain) return h("section", { "aria-label": title }, parts);
  return h("section", { class: "card", "aria-label": title }, h("div", { class: "bar" }, h("h2", {}, title)), parts);
}

/**
 * Keeps a choice in the address, so that a reload or a bookmark has it.
 * @param {URLSearchParams} parameters
 * @param {string} name
 * @param {string} value
 */
function remember(parameters, name, value) {
  if (value) parameters.set(name, value);
  else parameters.delete(name);
  history.replaceState(null, "", `${location.hash.split("?")[0] || "#/"}${parameters.size ? `?${parameters}` : ""}`);
}

/**
 * A list that the server searches and pages.
 * @template {{[V in keyof Views]: Views[V] extends Page<unknown> ? V : never}[keyof Views]} L
 * @param {Visit} visit
 * @param {L} view
 * @param {object} options
 * @param {string} options.title
 * @param {string} options.search What can be searched for.
 * @param {string} options.empty What to say when there is nothing.
 * @param {(items: Views[L]["items"]) => Content} options.show
 * @param {Record<string, string>} [options.parameters]
 * @param {{name: string, label: string}} [options.filter] A parameter that a checkbox sets.
 */
export function list(visit, view, { title, search, empty, show, parameters, filter }) {
  const input = h("input", { type: "search", placeholder: search, "aria-label": `Search: ${title}`, maxlength: 2048 });
  const checkbox = h("input", { type: "checkbox" });
  input.value = visit.parameters.get("search") ?? "";
  checkbox.checked = filter !== undefined && visit.parameters.has(filter.name);
  const [back, forth] = [h("button", { "data-hotkey": "p" }, "Previous"), h("button", { "data-hotkey": "n" }, "Next")];
  const place = h("span", { class: "quiet" });
  const pager = h("div", { class: "pager", hidden: "" }, place, back, forth);
  /** @type {string[]} The token of each page up to this one, but the first. */
  let trail = [];
  let [next, typing] = ["", 0];

  const asked = () => ({
    ...parameters,
    ...(filter && checkbox.checked ? { [filter.name]: "" } : {}),
    search: input.value,
    page: trail.at(-1) ?? "",
  });
  const { parts, askAnew, isBusy } = watch(visit, view, asked, (page) => {
    next = page.next;
    pager.hidden = !next && trail.length === 0;
    update(place, `Page ${trail.length + 1}${page.total === undefined ? "" : ` · ${count(page.total)} in all`}`);
    // A button that is really disabled would drop the focus.
    back.ariaDisabled = String(trail.length === 0);
    forth.ariaDisabled = String(!next);
    if (page.items.length > 0) return show(page.items);
    if (next) return h("p", { class: "empty" }, "Nothing so far. The next page searches on.");
    const nothing = input.value.trim() || checkbox.checked ? "Nothing matches." : empty;
    return h("p", { class: "empty" }, prose(trail.length > 0 ? "There is no more." : nothing));
  });

  /** @param {string[]} tokens */
  function turnTo(tokens) {
    if (visit.signal.aborted) return;
    trail = tokens;
    askAnew();
    if (section.getBoundingClientRect().top < 0) section.scrollIntoView();
  }
  back.onclick = () => trail.length > 0 && turnTo(trail.slice(0, -1));
  forth.onclick = () => next && !isBusy() && turnTo([...trail, next]);
  input.oninput = () => {
    [trail, next] = [[], ""];
    clearTimeout(typing);
    typing = window.setTimeout(() => turnTo([]), TYPING_MS);
    remember(visit.parameters, "search", input.value);
  };
  checkbox.onchange = () => {
    if (filter) remember(visit.parameters, filter.name, checkbox.checked ? "1" : "");
    turnTo([]);
  };

  const bar = h("div", { class: "bar" }, h("h2", {}, title), filter && h("label", {}, checkbox, filter.label), input);
  const section = h("section", { class: "card", "aria-label": title }, bar, parts, pager);
  return section;
}
