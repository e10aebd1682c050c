import { h } from "../dom.js";
import {
  address,
  aside,
  badge,
  chips,
  code,
  count,
  fields,
  part,
  prose,
  share,
  steps,
  table,
  when,
} from "../format.js";
import { list, panel } from "../panel.js";

/** @import { Migration, MigrationOutline } from "../types" */

const STAGES = ["observe", "dual", "svid-only", "retired"];

/** @param {MigrationOutline} migration */
const stage = (migration) => [
  steps(STAGES, migration.stage),
  aside(["entered ", when(migration.stage_since)]),
  migration.revoked && badge("the secret is revoked", "bad"),
];

/** @param {Migration} migration */
const report = (migration) => [
  fields({
    Stage: stage(migration),
    Audience: code(migration.audience),
    Secret: migration.form,
    Principal: code(migration.principal),
    "Quiet period": migration.quiet_period,
    "Drill passed": migration.drill && when(migration.drill.at),
  }),
  part("Before it can be retired", migration.obstacles, (texts) =>
    h(
      "ul",
      {},
      texts.map((text) => h("li", {}, prose(text))),
    ),
  ),
  part("Groups", migration.groups, (groups) =>
    table(groups, (group) => group.name, {
      Group: (group) => [group.name, " ", group.rolled_back && badge("rolled back", "warn")],
      "With an SVID": (group) => share(group.svid_percent, 100, `${group.svid_percent}%`),
      Members: (group) => chips(group.members),
    }),
  ),
  part("Calls", migration.counts, (counts) =>
    table(counts, (one) => `${one.group} ${one.path}`, {
      Group: (one) => one.group ?? "none",
      By: (one) => one.path,
      Allowed: (one) => count(one.allowed),
      Denied: (one) => count(one.denied),
      Revoked: (one) => count(one.revoked),
    }),
  ),
  part("Who used the secret", migration.secret_users, (users) =>
    table(users, (user) => user.name, {
      Caller: (user) => code(user.name),
      Calls: (user) => count(user.calls),
      Last: (user) => when(user.last_at),
    }),
  ),
  part("Receivers", migration.receivers, (receivers) =>
    table(receivers, (receiver) => receiver.name, {
      Receiver: (receiver) => [code(receiver.workload ?? "the agent"), aside(receiver.node)],
      State: ({ state }) => badge(state, state === "reporting" ? "good" : "warn"),
      Reported: (receiver) => when(receiver.reported_at) ?? "never",
    }),
  ),
];

/** @param {import("../panel.js").Visit} visit */
export function migrations(visit) {
  const name = visit.parameters.get("name");
  if (name) return [panel(visit, "migration", { title: `Migration ${name}`, parameters: { name }, show: report })];
  return [
    list(visit, "migrations", {
      title: "From static secrets to SVIDs",
      search: "Name or audience",
      empty: "There is no migration. `bonafide migration create` begins one.",
      show: (items) =>
        table(items, ({ name }) => name, {
          Migration: ({ name }) => h("a", { href: address("migrations", { name }) }, name),
          Audience: (migration) => code(migration.audience),
          Stage: stage,
          "With an SVID": ({ groups }) =>
            chips(
              groups.map((group) => `${group.name} ${group.svid_percent}%`),
              4,
            ),
        }),
    }),
  ];
}
