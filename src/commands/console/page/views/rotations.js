import { h } from "../dom.js";
import { address, aside, badge, code, count, fields, part, quiet, steps, table, when } from "../format.js";
import { list, panel } from "../panel.js";

/** @import { Cluster, ClusterOutline, Key, Versions } from "../types" */

const STEPS = ["publish", "sign", "reissue", "retire"];

/** @param {Versions} key */
const versions = (key) =>
  `signs with ${key.privateKeyVersion}, publishes ${key.publicKeyVersions.join(" and ") || "none"}`;

/** @param {Key} key */
function progress({ rotation, next_rotation_at, error }) {
  const failure = error && h("div", {}, badge("held up", "bad"), " ", error);
  if (!rotation) return [quiet(["next ", when(next_rotation_at)]), failure];
  return [
    steps(STEPS, rotation.step),
    h("div", {}, `${rotation.kind}, version ${rotation.from} to ${rotation.to}, began `, when(rotation.started_at)),
    rotation.waits_for.map(({ what, until }) => aside([`Waits for ${what}`, until && [", ending ", when(until)]])),
    rotation.overdue && badge("overdue", "bad"),
    failure,
  ];
}

/** @param {ClusterOutline} cluster */
const clusterProgress = ({ step, emergency }) =>
  step ? [steps(STEPS, step), emergency && badge("emergency", "bad")] : quiet("none under way");

/** @param {Cluster} cluster */
const clusterReport = (cluster) => [
  fields({
    Issuer: cluster.issuer && code(cluster.issuer),
    Versions: versions(cluster.message),
    Rotation: clusterProgress(cluster),
    "Should finish": when(cluster.expected_end),
  }),
  part("It waits for", cluster.waits_for, (holders) =>
    table(holders, (holder) => `${holder.kind} ${holder.name}`, {
      Kind: (holder) => holder.kind,
      Name: (holder) => code(holder.name),
      Reason: (holder) => holder.reason,
      Ends: (holder) => when(holder.until),
    }),
  ),
  cluster.waits_for_more > 0 && h("p", { class: "note" }, `And ${count(cluster.waits_for_more)} that are not named.`),
  part("Signers", cluster.signers, (signers) =>
    table(signers, (signer) => signer.id, {
      Signer: (signer) => code(signer.name),
      State: (signer) => signer.waiting ?? badge("up to date", "good"),
    }),
  ),
  part("Targets", cluster.targets, (targets) =>
    table(targets, (target) => target.name, {
      Target: (target) => code(target.name),
      State: (target) => [
        target.current ? badge("has the keys", "good") : badge("lacks them", "warn"),
        aside(target.error),
      ],
    }),
  ),
];

/** @param {import("../panel.js").Visit} visit */
export function rotations(visit) {
  const name = visit.parameters.get("cluster");
  if (name) return [panel(visit, "cluster", { title: `Cluster ${name}`, parameters: { name }, show: clusterReport })];
  return [
    panel(visit, "keys", {
      title: "The domain's keys",
      show: ({ keys, locks }) => [
        table(keys, (key) => key.purpose, {
          Key: (key) => h("strong", {}, key.purpose),
          Versions: versions,
          Rotation: progress,
        }),
        locks.map((holder) => h("p", { class: "note" }, `A lock is held by ${holder}.`)),
      ],
    }),
    list(visit, "clusters", {
      title: "Kubernetes token keys",
      search: "Cluster",
      empty: "No cluster is registered.",
      show: (items) =>
        table(items, ({ cluster }) => cluster, {
          Cluster: ({ cluster }) => h("a", { href: address("rotations", { cluster }) }, cluster),
          Versions: (cluster) => versions(cluster.message),
          Rotation: clusterProgress,
          Signers: (cluster) => cluster.signers.length,
        }),
    }),
  ];
}
