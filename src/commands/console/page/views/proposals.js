import { h } from "../dom.js";
import { address, badge, chips, code, fields, part, table, when } from "../format.js";
import { list, panel } from "../panel.js";

/** @import { Proposal, ProposalOutline } from "../types" */

/** @param {ProposalOutline} proposal */
const state = ({ state }) => badge(state, state === "waiting" ? "warn" : "good");

/** @param {string} line */
function diffLine(line) {
  if (line.startsWith("  +")) return h("ins", {}, line);
  return line.startsWith("  -") ? h("del", {}, line) : line;
}

/** @param {Proposal["changes"][number]} change */
const difference = ({ change, kind, name, diff }) =>
  h("div", { class: "diff" }, `${change} ${kind} `, code(name), h("pre", {}, diff.split(/^/m).map(diffLine)));

/** @param {Proposal} proposal */
const report = (proposal) => [
  fields({
    Change: proposal.summary,
    State: state(proposal),
    Proposer: code(proposal.proposer),
    Approver: proposal.approver && code(proposal.approver),
    Expires: when(proposal.expires_at),
    "Gives the roles of": chips(proposal.gives),
    "To approve": proposal.state === "waiting" && code(`bonafide proposal approve ${proposal.id}`),
  }),
  part("What it changes", proposal.changes, (changes) => changes.map(difference)),
];

/** @param {import("../panel.js").Visit} visit */
export function proposals(visit) {
  const name = visit.parameters.get("id");
  if (name) return [panel(visit, "proposal", { title: `Proposal ${name}`, parameters: { name }, show: report })];
  return [
    list(visit, "proposals", {
      title: "Those that you made or may approve",
      search: "Proposer or change",
      empty: "No change waits for approval.",
      show: (items) =>
        table(items, ({ id }) => id, {
          Proposal: ({ id }) => h("a", { href: address("proposals", { id }) }, code(id)),
          Change: (proposal) => proposal.summary,
          Proposer: (proposal) => code(proposal.proposer),
          State: state,
          Expires: (proposal) => when(proposal.expires_at),
        }),
    }),
  ];
}
