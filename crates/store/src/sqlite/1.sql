CREATE TABLE records (
    kind  INTEGER NOT NULL,
    key   TEXT    NOT NULL,
    value BLOB    NOT NULL,
    PRIMARY KEY (kind, key)
) STRICT, WITHOUT ROWID;

-- Which records each commit changed, as JSON pairs of kind and key. A follower takes their values from `records`, so
-- no destroyed key lingers here.
CREATE TABLE log (
    revision INTEGER PRIMARY KEY,
    mark     INTEGER NOT NULL,
    changed  TEXT    NOT NULL
) STRICT;
INSERT INTO log VALUES (0, 0, '[]');

-- Ordered by expiry, so that new rows land together, and both "still valid" and pruning are one range.
CREATE TABLE ledger (
    expires_at  INTEGER NOT NULL,
    serial      BLOB    NOT NULL,
    id          TEXT    NOT NULL,
    node        INTEGER NOT NULL,
    key_version INTEGER NOT NULL,
    issued_at   INTEGER NOT NULL,
    PRIMARY KEY (expires_at, serial)
) STRICT, WITHOUT ROWID;

CREATE TABLE audit (
    sequence INTEGER PRIMARY KEY,
    revision INTEGER NOT NULL,
    unix_ms  INTEGER NOT NULL,
    actor    TEXT    NOT NULL,
    action   TEXT    NOT NULL,
    subject  TEXT    NOT NULL,
    detail   BLOB    NOT NULL,
    hash     BLOB    NOT NULL,
    seal     BLOB    NOT NULL
) STRICT;
-- They name the ledger's node numbers, and are few among the rest.
CREATE INDEX audit_joins ON audit (sequence) WHERE action IN ('node.attest', 'node.import');

CREATE TABLE replicas (
    replica   TEXT PRIMARY KEY,
    beaten_at REAL NOT NULL,
    report    BLOB NOT NULL
) STRICT;

CREATE TABLE leases (
    name       TEXT PRIMARY KEY,
    replica    TEXT NOT NULL,
    renewed_at REAL NOT NULL,
    seconds    REAL NOT NULL
) STRICT;
