import { badge, chips, code, fields, folded, pairs, table, when } from "../format.js";
import { list } from "../panel.js";

/** @param {import("../types").Entry} entry */
const details = (entry) =>
  fields({
    Entry: code(entry.entry_id),
    Selectors: chips(entry.selectors),
    Attributes: chips(pairs(entry.attributes)),
    Hint: entry.hint,
    Serves: chips(entry.serves),
    Audiences: chips(entry.audiences),
    "Federates with": chips(entry.federates_with),
    "DNS names": chips(entry.dns_names),
    Profiles: entry.profiles.join(", "),
    Priority: entry.priority !== 0 && entry.priority,
    "X.509 lifetime": entry.x509_ttl,
    "JWT lifetime": entry.jwt_ttl,
    Created: when(entry.created_at),
    Expires: when(entry.expires_at),
  });

/** @param {import("../panel.js").Visit} visit */
export const entries = (visit) => [
  list(visit, "entries", {
    title: "Entries, oldest first",
    search: "ID, parent, selector, attribute or hint",
    empty: "There is no entry. `bonafide entry create` makes one.",
    show: (items) =>
      table(
        items,
        (entry) => entry.entry_id,
        {
          Identity: (entry) => folded([code(entry.id), " ", entry.admin && badge("admin", "warn")], details(entry)),
          Parent: (entry) => code(entry.parent),
          Selectors: (entry) => chips(entry.selectors, 3),
          Attributes: (entry) => chips(pairs(entry.attributes), 3),
        },
        [39, 26, 19, 16],
      ),
  }),
];
