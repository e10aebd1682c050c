import { h } from "../dom.js";
import { address, aside, badge, code, count, share, table, when } from "../format.js";
import { list } from "../panel.js";
import { NODE_SEARCH, nodeTable } from "./nodes.js";

/** @import { Visit } from "../panel.js" */

/** @param {import("../types").Revocation} item */
function confirmations({ revocation: { revision, subject }, confirmed, nodes }) {
  const href = address("revocations", { revision: String(revision), subject });
  return h("a", { href }, share(confirmed, nodes, `${count(confirmed)} of ${count(nodes)} nodes`));
}

/**
 * @param {Visit} visit
 * @param {string} revision
 */
function whoHasConfirmed(visit, revision) {
  const common = { search: NODE_SEARCH, show: nodeTable };
  return [
    h("p", { class: "lead" }, "Who has confirmed the revocation of ", code(visit.parameters.get("subject"))),
    list(visit, "nodes", {
      ...common,
      title: "Not confirmed",
      empty: "Every node has confirmed it.",
      parameters: { unconfirmed: revision },
    }),
    list(visit, "nodes", {
      ...common,
      title: "Confirmed",
      empty: "No node has confirmed it.",
      parameters: { confirmed: revision },
    }),
  ];
}

/** @param {Visit} visit */
export function revocations(visit) {
  const revision = visit.parameters.get("revision");
  if (revision) return whoHasConfirmed(visit, revision);
  return [
    list(visit, "revocations", {
      title: "In force, newest first",
      search: "Subject, reason or who revoked",
      empty: "Nothing is revoked.",
      show: (items) =>
        table(items, ({ revocation }) => `${revocation.revision} ${revocation.subject}`, {
          Subject: ({ revocation }) => [code(revocation.subject), aside(revocation.reason)],
          Kind: ({ revocation }) => badge(revocation.kind, "plain"),
          Revoked: ({ revocation }) => [when(revocation.created_at), aside(`by ${revocation.by}`)],
          Ends: ({ revocation }) => (revocation.blocking ? "when lifted" : when(revocation.carried_until)),
          "Confirmed by": confirmations,
        }),
    }),
  ];
}
