-- What users can name is kept as bytes: `text` refuses a zero byte, and depends on the database's encoding.
CREATE TABLE bonafide_format (version integer NOT NULL);
INSERT INTO bonafide_format VALUES (0);

CREATE TABLE bonafide_records (
    kind  smallint NOT NULL,
    key   bytea    NOT NULL,
    value bytea    NOT NULL,
    PRIMARY KEY (kind, key)
);

-- Which records each commit changed. A follower takes their values from the records, so no destroyed key lingers here.
CREATE TABLE bonafide_log (
    revision bigint     PRIMARY KEY,
    mark     bigint     NOT NULL,
    kinds    smallint[] NOT NULL,
    keys     bytea[]    NOT NULL
);
INSERT INTO bonafide_log VALUES (0, 0, '{}', '{}');

CREATE TABLE bonafide_ledger (
    expires_at  bigint NOT NULL,
    issued_at   bigint NOT NULL,
    node        bigint NOT NULL,
    key_version bigint NOT NULL,
    serial      bytea  NOT NULL,
    id          text   NOT NULL
);
CREATE INDEX ON bonafide_ledger (expires_at);

CREATE TABLE bonafide_audit (
    sequence bigint PRIMARY KEY,
    revision bigint NOT NULL,
    unix_ms  bigint NOT NULL,
    actor    bytea  NOT NULL,
    action   text   NOT NULL,
    subject  bytea  NOT NULL,
    detail   bytea  NOT NULL,
    hash     bytea  NOT NULL,
    seal     bytea  NOT NULL
);
-- They name the ledger's node numbers, and are few among the rest.
CREATE INDEX bonafide_audit_joins ON bonafide_audit (sequence) WHERE action IN ('node.attest', 'node.import');

CREATE TABLE bonafide_replicas (
    replica   text        PRIMARY KEY,
    beaten_at timestamptz NOT NULL,
    report    bytea       NOT NULL
);

CREATE TABLE bonafide_leases (
    name       text             PRIMARY KEY,
    replica    text             NOT NULL,
    renewed_at timestamptz      NOT NULL,
    seconds    double precision NOT NULL
);
