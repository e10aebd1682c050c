import { aside, badge, chips, code, counted, fields, folded, quiet, skew, table, when } from "../format.js";
import { list } from "../panel.js";

/** @import { Node } from "../types" */

const TONES = /** @type {const} */ ({
  connected: "good",
  disconnected: "warn",
  "spire-agent": "plain",
  revoked: "bad",
  banned: "bad",
});

export const NODE_SEARCH = "ID, alias or selector";

/** @param {Node} node */
function behind(node) {
  if (node.state === "spire-agent") return quiet("it does not report");
  if (node.changes_behind === null) return quiet("not heard from");
  const changes = counted(node.changes_behind, "change");
  if (!node.has_latest_trust) return [badge("lacks the latest keys or revocations", "warn"), aside(changes)];
  return node.changes_behind === 0 ? "up to date" : changes;
}

/** @param {Node} node */
const details = (node) =>
  fields({
    ID: code(node.id),
    Aliases: chips(node.aliases),
    Selectors: chips(node.selectors),
    "Agent version": node.agent_version,
    "SVID expires": when(node.expires_at),
    "Confirmed revision": node.revision > 0 && node.revision,
  });

/** @param {Node[]} items */
export const nodeTable = (items) =>
  table(items, (node) => node.id, {
    Node: (node) => folded(code(node.aliases[0] ?? node.id), details(node)),
    State: (node) => badge(node.state, TONES[node.state]),
    Behind: behind,
    "Attested by": (node) => node.attestation_type,
    "Clock skew": (node) => skew(node.skew_ms),
  });

/** @param {import("../panel.js").Visit} visit */
export const nodes = (visit) => [
  list(visit, "nodes", {
    title: "Attested nodes",
    search: NODE_SEARCH,
    empty: "No node has joined. `bonafide node invite` prints the line with which one does.",
    filter: { name: "lagging", label: "Only lagging" },
    show: nodeTable,
  }),
];
