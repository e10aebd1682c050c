// What `/api/VIEW` answers, as far as the page reads it. Moments are in RFC 3339.

export interface Page<T> {
  items: T[];
  /** Empty on the last page. */
  next: string;
  total?: number;
}

export interface Status {
  version: string;
  store: string;
  entries: number;
  nodes: number;
  connected_nodes: number;
  edges: number;
  revocations: number;
  revocation_bound: string;
  notes: string[];
  replicas: { name: string; version: string; up: boolean; age_ms: number; connected_nodes: number; leases: string[] }[];
}

export interface Edge {
  trust_domain: string;
  state: "fresh" | "stale" | "expired";
  age_ms: number | null;
  last_poll: string | null;
  last_error: string | null;
  expires_at: string | null;
  skew_ms: number | null;
  url: string | null;
  profile: string;
  continuity_key: string | null;
  allow: string[];
  grants: string[];
  any_audience: boolean;
  allowed_attributes: string[];
  assigned_attributes: string[];
  revocation_bound: string | null;
  max_stale: string | null;
}

export interface Node {
  id: string;
  aliases: string[];
  state: "connected" | "disconnected" | "spire-agent" | "revoked" | "banned";
  attestation_type: string;
  selectors: string[];
  expires_at: string;
  agent_version: string;
  revision: number;
  changes_behind: number | null;
  has_latest_trust: boolean;
  skew_ms: number | null;
}

export interface Entry {
  entry_id: string;
  id: string;
  parent: string;
  selectors: string[];
  federates_with: string[];
  audiences: string[];
  serves: string[];
  attributes: Record<string, string>;
  dns_names: string[];
  hint: string;
  priority: number;
  profiles: string[];
  x509_ttl: string | null;
  jwt_ttl: string | null;
  expires_at: string | null;
  admin: boolean;
  created_at: string;
}

export interface Versions {
  tokenVersion: number;
  privateKeyVersion: number;
  publicKeyVersions: number[];
}

export interface Key extends Versions {
  purpose: string;
  next_rotation_at: string | null;
  error: string | null;
  rotation: {
    kind: string;
    from: number;
    to: number;
    step: string;
    started_at: string;
    waits_for: { what: string; until: string | null }[];
    overdue: boolean;
  } | null;
}

export interface ClusterOutline {
  cluster: string;
  message: Versions;
  step: string | null;
  emergency: boolean;
  issuer: string | null;
  signers: { id: string; name: string; waiting: string | null }[];
  targets: { name: string; current: boolean; error: string | null }[];
}

export interface Cluster extends ClusterOutline {
  expected_end: string | null;
  waits_for: { kind: string; name: string; reason: string; until: string | null }[];
  waits_for_more: number;
}

export interface Revocation {
  revocation: {
    kind: string;
    subject: string;
    revision: number;
    reason: string;
    by: string;
    created_at: string;
    blocking: boolean;
    carried_until: string;
  };
  confirmed: number;
  nodes: number;
}

export interface MigrationOutline {
  name: string;
  audience: string;
  stage: string;
  stage_since: string;
  form: string;
  principal: string;
  revoked: boolean;
  quiet_period: string;
  groups: { name: string; members: string[]; rolled_back: boolean; svid_percent: number }[];
  drill: { at: string } | null;
}

export interface Migration extends MigrationOutline {
  counts: { group: string | null; path: string; allowed: number; denied: number; revoked: number }[];
  secret_users: { name: string; calls: number; last_at: string }[];
  receivers: { name: string; node: string; workload: string | null; state: string; reported_at: string | null }[];
  obstacles: string[];
}

export interface ProposalOutline {
  id: string;
  proposer: string;
  approver: string | null;
  state: string;
  expires_at: string;
  summary: string;
}

export interface Proposal extends ProposalOutline {
  gives: string[];
  changes: { change: string; kind: string; name: string; diff: string }[];
}

export interface AuditRecord {
  sequence: number;
  time: string;
  actor: string;
  action: string;
  subject: string;
  detail: unknown;
  hash: string;
}

export interface Views {
  status: Status;
  edges: Page<Edge>;
  nodes: Page<Node>;
  entries: Page<Entry>;
  keys: { keys: Key[]; locks: string[] };
  clusters: Page<ClusterOutline>;
  cluster: Cluster;
  revocations: Page<Revocation>;
  migrations: Page<MigrationOutline>;
  migration: Migration;
  proposals: Page<ProposalOutline>;
  proposal: Proposal;
  audit: Page<AuditRecord>;
}
