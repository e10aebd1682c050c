//! The SQL of the writer's connection. A whole batch goes in each statement, as arrays.

use tokio_postgres::{Client, Error, Statement};

/// A replica that freezes while it holds the log's lock loses it. A commit is durable whatever the database's default.
/// Plans are made once, when the tables may still be empty, so the planner is left no choice but the indexes.
pub const SETTINGS: &str = "
    SET idle_in_transaction_session_timeout = '10s';
    SET lock_timeout = '15s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET plan_cache_mode = force_generic_plan;
    SET jit = off;
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET enable_hashjoin = off;
    SET enable_mergejoin = off;
    LISTEN bonafide_audit;
    LISTEN bonafide_log;
    LISTEN bonafide_roll";

/// The number spells "BONAFIDE". Migrations take the same lock.
pub const LOCK: &str = "BEGIN; SELECT pg_advisory_xact_lock(4778123771922433093)";

pub const AUDIT_HEAD: &str = "SELECT sequence, hash FROM bonafide_audit ORDER BY sequence DESC LIMIT 1";

macro_rules! statements {
    ($($name:ident: $sql:expr,)*) => {
        pub struct Statements {
            $(pub $name: Statement,)*
        }

        impl Statements {
            pub async fn prepare(client: &Client) -> Result<Self, Error> {
                let ($($name,)*) = tokio::try_join!($(client.prepare($sql),)*)?;
                Ok(Self { $($name,)* })
            }
        }
    };
}

statements! {
    // One statement, and so one snapshot. Without changes it has one row, with no kind.
    tail: "
        SELECT (SELECT version FROM bonafide_format), (SELECT min(revision) FROM bonafide_log),
               (SELECT mark FROM bonafide_log WHERE revision = $1), last.revision, last.mark, changed.kind, changed.key,
               (SELECT value FROM bonafide_records WHERE kind = changed.kind AND key = changed.key)
        FROM (SELECT revision, mark FROM bonafide_log ORDER BY revision DESC LIMIT 1) AS last
        LEFT JOIN (
            SELECT DISTINCT kind, key FROM bonafide_log, unnest(kinds, keys) AS pair (kind, key) WHERE revision > $1
        ) AS changed ON true",
    append: "
        WITH changed (kind, key, value) AS (SELECT * FROM unnest($3::smallint[], $4::bytea[], $5::bytea[])),
        put AS (
            INSERT INTO bonafide_records SELECT * FROM changed WHERE value IS NOT NULL
            ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value
        ),
        removed AS (
            DELETE FROM bonafide_records WHERE ctid = ANY (ARRAY(
                SELECT (SELECT ctid FROM bonafide_records WHERE kind = changed.kind AND key = changed.key)
                FROM changed WHERE value IS NULL
            ))
        )
        INSERT INTO bonafide_log SELECT $1::bigint, $2::bigint, $3, $4 WHERE $1 IS NOT NULL
        RETURNING pg_notify('bonafide_log', $6)",
    audit_head: AUDIT_HEAD,
    audit: "
        INSERT INTO bonafide_audit
        SELECT * FROM unnest(
            $1::bigint[], $2::bigint[], $3::bigint[], $4::bytea[], $5::text[], $6::bytea[], $7::bytea[], $8::bytea[],
            $9::bytea[]
        ) WHERE (SELECT count(*) FROM pg_notify('bonafide_audit', $10)) = 1",
    prune_audit: "
        DELETE FROM bonafide_audit WHERE sequence = ANY (ARRAY(
            SELECT sequence FROM bonafide_audit WHERE sequence <= $1 ORDER BY sequence LIMIT $2
        ))",
    record: "
        INSERT INTO bonafide_ledger
        SELECT * FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[], $5::bytea[], $6::text[])",
    beat: "
        WITH leased AS (
            INSERT INTO bonafide_leases AS held SELECT name, $1, now(), $4 FROM unnest($3::text[]) AS name ORDER BY name
            ON CONFLICT (name) DO UPDATE SET replica = $1, renewed_at = now(), seconds = $4
            WHERE held.replica = $1 OR abs(extract(epoch FROM now() - held.renewed_at)) >= held.seconds
        )
        INSERT INTO bonafide_replicas VALUES ($1, now(), $2)
        ON CONFLICT (replica) DO UPDATE SET beaten_at = now(), report = $2 RETURNING pg_notify('bonafide_roll', $5)",
    roll: "
        SELECT replica, abs(extract(epoch FROM clock_timestamp() - beaten_at))::double precision, report,
               ARRAY(SELECT name FROM bonafide_leases WHERE replica = present.replica ORDER BY name)
        FROM bonafide_replicas AS present ORDER BY replica",
    leave: "
        WITH freed AS (DELETE FROM bonafide_leases WHERE replica = $1)
        DELETE FROM bonafide_replicas WHERE replica = $1 RETURNING pg_notify('bonafide_roll', $2)",
    prune: "
        WITH silent AS (
            DELETE FROM bonafide_replicas WHERE extract(epoch FROM now() - beaten_at) >= $3::double precision
        ),
        log AS (
            DELETE FROM bonafide_log WHERE revision = ANY (ARRAY(
                SELECT revision FROM bonafide_log
                WHERE revision < (SELECT revision FROM bonafide_log ORDER BY revision DESC LIMIT 1 OFFSET $1)
                ORDER BY revision LIMIT $4
            )) RETURNING 1
        ),
        ledger AS (
            DELETE FROM bonafide_ledger WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM bonafide_ledger WHERE expires_at < $2 LIMIT $4
            )) RETURNING 1
        )
        SELECT greatest((SELECT count(*) FROM log), (SELECT count(*) FROM ledger))",
}
