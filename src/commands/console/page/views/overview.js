import { h } from "../dom.js";
import { badge, chips, code, count, duration, folded, prose, table } from "../format.js";
import { panel } from "../panel.js";
import { graph } from "./edges.js";

/** @import { Status } from "../types" */

const NOTES_SHOWN = 4;

/**
 * @param {string} view
 * @param {string} name
 * @param {string} value
 */
const tile = (view, name, value) => h("a", { class: "card", href: `#/${view}` }, name, h("strong", {}, value));

/** @param {string[]} texts */
const bullets = (texts) =>
  h(
    "ul",
    {},
    texts.map((text) => h("li", {}, prose(text))),
  );

/** @param {Status} status */
function summary(status) {
  const tiles = [
    tile("nodes", "Nodes connected", `${count(status.connected_nodes)} of ${count(status.nodes)}`),
    tile("entries", "Entries", count(status.entries)),
    tile("edges", "Edges", count(status.edges)),
    tile("revocations", "Revocations", count(status.revocations)),
  ];
  const [first, rest] = [status.notes.slice(0, NOTES_SHOWN), status.notes.slice(NOTES_SHOWN)];
  const replicas = table(status.replicas, (replica) => replica.name, {
    Replica: (replica) => code(replica.name),
    State: (replica) => (replica.up ? badge("up", "good") : badge(`silent for ${duration(replica.age_ms)}`, "bad")),
    Version: (replica) => replica.version,
    Nodes: (replica) => count(replica.connected_nodes),
    Leases: (replica) => chips(replica.leases),
  });
  return [
    h("div", { class: "tiles" }, tiles),
    first.length > 0 &&
      h(
        "div",
        { class: "card notes" },
        bullets(first),
        rest.length > 0 && folded(`${rest.length} more`, bullets(rest)),
      ),
    status.replicas.length > 1 && h("div", { class: "card", "data-key": "replicas" }, replicas),
  ];
}

/** @param {import("../panel.js").Visit} visit */
export const overview = (visit) => [
  panel(visit, "status", { title: "Status", plain: true, show: summary }),
  graph(visit),
];
