import { h } from "../dom.js";
import { code, fields, folded, quiet, table } from "../format.js";
import { list } from "../panel.js";

/** @param {import("../types").AuditRecord} record */
function details({ detail, hash }) {
  const text = typeof detail === "string" ? detail : detail !== null && JSON.stringify(detail, null, 2);
  return fields({ Detail: text && h("pre", {}, text), Hash: code(hash) });
}

/** @param {import("../panel.js").Visit} visit */
export const audit = (visit) => [
  list(visit, "audit", {
    title: "The trail, newest first",
    search: "Actor, action or subject",
    empty: "Nothing is recorded.",
    show: (items) =>
      table(items, (record) => record.sequence, {
        Record: (record) => quiet(record.sequence),
        "Time (UTC)": ({ time }) => h("time", { datetime: time }, time.slice(0, 19).replace("T", " ")),
        Action: (record) => h("strong", {}, record.action),
        Subject: (record) => folded(record.subject ? code(record.subject) : quiet("none"), details(record)),
        Actor: (record) => code(record.actor),
      }),
  }),
];
