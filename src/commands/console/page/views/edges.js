import { session } from "../api.js";
import { h, svg } from "../dom.js";
import { address, aside, badge, chips, code, duration, fields, folded, quiet, skew, table, when } from "../format.js";
import { list } from "../panel.js";

/** @import { Visit } from "../panel.js" */
/** @import { Edge } from "../types" */

const TONES = /** @type {const} */ ({ fresh: "good", stale: "warn", expired: "bad" });
const SEARCH = "Domain, state or grant";
const EMPTY = "This domain trusts no other. `bonafide federation add` makes an edge.";
/** More curves than this can't be told apart. */
const EDGES_IN_GRAPH = 10;

/** @param {Edge} edge */
function age(edge) {
  if (edge.profile === "by_hand") return "set by hand";
  return edge.age_ms === null ? "never confirmed" : `confirmed ${duration(edge.age_ms)} ago`;
}

/**
 * @param {Edge} edge
 * @param {number} most
 */
const grants = (edge, most) =>
  chips(edge.grants, most) || quiet(edge.any_audience ? "any audience, no action" : "authenticates only");

/** @param {Edge} edge */
function spoke(edge) {
  const link = address("edges", { search: edge.trust_domain });
  const state = h("span", {}, badge(edge.state, TONES[edge.state]), " ", quiet(age(edge)));
  return h(
    "li",
    { class: TONES[edge.state], "data-key": edge.trust_domain },
    h("a", { class: "domain", href: link }, h("strong", {}, edge.trust_domain), state),
    h("div", { class: "grants" }, grants(edge, 2)),
    h("div", { class: "arrow" }),
  );
}

/**
 * Rows of equal height, whose lines a stretched drawing then gathers at our own domain.
 * @param {Edge[]} all
 */
function draw(all) {
  const curves = all.map((edge, row) => {
    const [from, to] = [row + 0.5, all.length / 2];
    return svg("path", { class: TONES[edge.state], d: `M0 ${from}C.6 ${from} .4 ${to} 1 ${to}` });
  });
  const fan = svg(
    "svg",
    { viewBox: `0 0 1 ${all.length}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    curves,
  );
  const own = h("div", { class: "domain own" }, h("strong", {}, session()?.trust_domain), quiet("this domain"));
  return h(
    "figure",
    {},
    h("div", { class: "graph" }, h("ul", {}, all.map(spoke)), h("div", { class: "fan" }, fan), own),
    h("figcaption", {}, "An arrow lets that domain's workloads call this one's, within its grants."),
  );
}

/** @param {Visit} visit */
export const graph = (visit) =>
  list(visit, "edges", {
    title: "Trust domains",
    search: SEARCH,
    empty: EMPTY,
    parameters: { size: String(EDGES_IN_GRAPH) },
    show: draw,
  });

/** @param {Edge} edge */
const details = (edge) =>
  fields({
    Endpoint: edge.url && code(edge.url),
    Profile: edge.profile,
    "Continuity key": edge.continuity_key && code(edge.continuity_key),
    Admits: chips(edge.allow),
    Grants: chips(edge.grants),
    "May assert": chips(edge.allowed_attributes),
    "Is assigned": chips(edge.assigned_attributes),
    "Stale after": edge.revocation_bound,
    "Expired after": edge.max_stale,
    "Runs out": when(edge.expires_at),
    "Last poll": when(edge.last_poll),
    "Clock skew": skew(edge.skew_ms),
  });

/** @param {Visit} visit */
export const edges = (visit) => [
  list(visit, "edges", {
    title: "Domains that this one trusts",
    search: SEARCH,
    empty: EMPTY,
    show: (items) =>
      table(
        items,
        (edge) => edge.trust_domain,
        {
          Domain: (edge) => folded(code(edge.trust_domain), details(edge)),
          Freshness: (edge) => [badge(edge.state, TONES[edge.state]), " ", quiet(age(edge)), aside(edge.last_error)],
          Admits: (edge) => chips(edge.allow, 3),
          Grants: (edge) => grants(edge, 3),
        },
        [26, 26, 26, 22],
      ),
  }),
];
