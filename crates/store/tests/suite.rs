//! What a server may rely on from its store. It runs on SQLite, or on the PostgreSQL that `BONAFIDE_TEST_STORE` names,
//! as the interoperability tests make it do.
#![allow(clippy::unwrap_used)]

use std::{
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

use bonafide_store::{
    AuditRecord, Beat, Change, Holders, LedgerRow, MAX_KEY_BYTES, Notice, Position, Retention, Revision, Store,
    StoreError,
};

const START: fn() -> Position = Position::default;
const KEEP_ALL: Retention = Retention { commits: u32::MAX, expired_before: 0, silence: Duration::from_hours(1) };

/// A new, empty database.
enum Database {
    Sqlite(PathBuf, #[expect(dead_code, reason = "removed when dropped")] tempfile::TempDir),
    Postgres(String),
}

impl Database {
    fn new() -> Self {
        let Ok(url) = std::env::var("BONAFIDE_TEST_STORE") else {
            let directory = tempfile::tempdir().unwrap();
            return Self::Sqlite(directory.path().join("store.sqlite"), directory);
        };
        let name = format!("suite_{}", fastrand::u64(..));
        Self::Postgres(url.clone()).sql(&format!("CREATE DATABASE {name}"));
        Self::Postgres(format!("{url}?dbname={name}"))
    }

    fn try_open(&self, notices: mpsc::Sender<Notice>) -> Result<Store, StoreError> {
        match self {
            Self::Sqlite(path, _) => Store::open(path),
            Self::Postgres(url) => Store::connect(&url.parse().unwrap(), move |notice| _ = notices.send(notice)),
        }
    }

    fn open(&self) -> Store {
        self.try_open(mpsc::channel().0).unwrap()
    }

    /// Goes behind the store's back. `@` stands for the tables' prefix. Returns the first column, as numbers.
    fn sql(&self, sql: &str) -> Vec<i64> {
        match self {
            Self::Sqlite(path, _) => {
                let connection = rusqlite::Connection::open(path).unwrap();
                let mut statement = connection.prepare(&sql.replace('@', "")).unwrap();
                statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
            }
            Self::Postgres(url) => tokio::runtime::Runtime::new().unwrap().block_on(async {
                let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
                tokio::spawn(connection);
                client.query(&sql.replace('@', "bonafide_"), &[]).await.unwrap().iter().map(|row| row.get(0)).collect()
            }),
        }
    }
}

fn change(key: &str, value: Option<&str>) -> Change {
    Change { kind: 1, key: key.into(), value: value.map(Into::into) }
}

fn revision(number: u64, changes: Vec<Change>) -> Revision {
    let audit = vec![AuditRecord { action: "test", subject: format!("{number}\0"), detail: Vec::new() }];
    Revision { number, changes, audit, ..Revision::default() }
}

fn commit(store: &mut Store, after: Position, changes: Vec<Change>) -> Position {
    let (locked, followed) = store.lock(after).unwrap();
    locked.commit(&[revision(followed.position.revision + 1, changes)], &[]).unwrap()
}

fn load(store: &mut Store) -> (Position, Vec<Change>) {
    let mut records = Vec::new();
    let each = |kind, key: &str, value: &[u8]| {
        records.push(Change { kind, key: key.into(), value: Some(value.into()) });
        Ok::<_, StoreError>(())
    };
    (store.load(each).unwrap(), records)
}

#[test]
fn commits_survive_reopening_and_keys_keep_their_case_and_every_character() {
    let database = Database::new();
    let (mut store, mut rng) = (database.open(), fastrand::Rng::with_seed(1));
    let longest: String = ['z'].into_iter().chain((1..MAX_KEY_BYTES).map(|_| rng.alphanumeric())).collect();
    let odd =
        [change("A", Some("")), change("a", Some("2")), change("b'\"\0é", Some("\0")), change(&longest, Some("5"))];
    let first = commit(&mut store, START(), [&odd[..], &[change("c", Some("3"))]].concat());
    assert_eq!(database.open().follow(START()).unwrap().changes.len(), 5);
    let second = commit(&mut store, first, vec![change("c", None)]);
    drop(store);
    assert_eq!(load(&mut database.open()), (second, odd.into()));
    if let Database::Sqlite(path, _) = &database {
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
    }
}

#[test]
fn a_commit_during_a_load_is_not_in_it_and_is_followed_afterwards() {
    let database = Database::new();
    let mut starting = database.open();
    let before = ["a", "b", "c"].map(|key| change(key, Some("1")));
    let meanwhile = vec![change("a", Some("2")), change("c", None), change("d", Some("2"))];
    let (first, mut loaded) = (commit(&mut database.open(), START(), before.to_vec()), Vec::new());
    let each = |kind, key: &str, value: &[u8]| {
        if loaded.is_empty() {
            std::thread::scope(|scope| _ = scope.spawn(|| commit(&mut database.open(), first, meanwhile.clone())));
        }
        loaded.push(Change { kind, key: key.into(), value: Some(value.into()) });
        Ok::<_, StoreError>(())
    };
    assert_eq!(starting.load(each).unwrap(), first);
    assert_eq!(loaded, before);
    let followed = starting.follow(first).unwrap().changes;
    assert!(followed.len() == 3 && meanwhile.iter().all(|one| followed.contains(one)), "{followed:?}");
}

#[test]
fn a_load_that_is_given_up_leaves_the_store_usable_on_its_one_connection() {
    let database = Database::new();
    let mut store = database.open();
    let many: Vec<_> = (0..5000).map(|number| change(&format!("{number:04}"), Some("1"))).collect();
    let first = commit(&mut store, START(), many.clone());
    let refuse = |_, _: &str, _: &[u8]| {
        if let Database::Postgres(_) = database {
            let ours = "datname = current_database() AND application_name = 'bonafide'";
            assert_eq!(database.sql(&format!("SELECT count(*) FROM pg_stat_activity WHERE {ours}")), [1]);
        }
        Err(StoreError::Damaged("as the caller sees it"))
    };
    assert!(matches!(store.load(refuse), Err(StoreError::Damaged("as the caller sees it"))));
    let second = commit(&mut store, first, vec![change("0000", None)]);
    assert_eq!(load(&mut store), (second, many[1..].into()));
}

#[test]
fn a_callers_error_ends_a_load_that_leaves_kinds_out() {
    let database = Database::new();
    let mut store = database.open();
    commit(&mut store, START(), [1, 2, 3].map(|kind| Change { kind, ..change("a", Some("1")) }).into());
    let mut seen = Vec::new();
    let outcome = store.load_except(&[2], |kind, _, _| {
        seen.push(kind);
        if kind == 1 { Err(StoreError::Changed) } else { Ok(()) }
    });
    assert!(matches!(outcome, Err(StoreError::Changed)));
    assert_eq!(seen, [1]);
}

#[test]
fn a_load_that_loses_its_connection_fails_and_the_next_one_is_whole() {
    let database = Database::new();
    let mut store = database.open();
    // More than the sockets' buffers hold.
    let value = "x".repeat(64 << 10);
    let many: Vec<_> = (0..500).map(|number| change(&format!("{number:03}"), Some(&value))).collect();
    let position = commit(&mut store, START(), many.clone());
    if let Database::Postgres(_) = database {
        let end = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
                   WHERE datname = current_database() AND application_name = 'bonafide'";
        let outcome = store.load(|_, key, _| {
            assert!(key != "000" || database.sql(end) == [1]);
            Ok::<_, StoreError>(())
        });
        assert!(matches!(outcome, Err(StoreError::Postgres(_))), "{outcome:?}");
    }
    assert!(load(&mut store) == (position, many));
}

#[test]
fn the_last_change_to_a_record_in_a_commit_wins() {
    let database = Database::new();
    let mut store = database.open();
    let revisions = [
        revision(1, vec![change("a", Some("1")), change("b", Some("1")), change("a", Some("2"))]),
        revision(1, vec![]),
        revision(2, vec![change("b", None), change("c", None), change("c", Some("3"))]),
    ];
    let position = store.lock(START()).unwrap().0.commit(&revisions, &[]).unwrap();
    assert_eq!(load(&mut store), (position, vec![change("a", Some("2")), change("c", Some("3"))]));
    assert_eq!(database.sql("SELECT revision FROM @audit ORDER BY sequence"), [1, 1, 2]);
}

#[test]
fn a_refused_or_dropped_commit_leaves_no_change_no_audit_record_and_no_gap() {
    let database = Database::new();
    let mut store = database.open();
    drop(store.lock(START()).unwrap());
    let skipping = revision(7, vec![change("lost", Some("1"))]);
    let refused = store.lock(START()).unwrap().0.commit(std::slice::from_ref(&skipping), &[]);
    assert!(matches!(refused, Err(StoreError::Gap(7))));
    // The last statement of the commit fails.
    database.sql("ALTER TABLE @ledger RENAME TO elsewhere");
    let failed = store.lock(START()).and_then(|(locked, _)| locked.commit(&[revision(1, skipping.changes)], &[row(1)]));
    assert!(failed.is_err());
    database.sql("ALTER TABLE elsewhere RENAME TO @ledger");

    let first = commit(&mut database.open(), START(), vec![change("a", Some("1"))]);
    assert_eq!((first.revision, load(&mut store)), (1, (first, vec![change("a", Some("1"))])));
    assert_eq!(database.sql("SELECT sequence FROM @audit"), [1]);
    let asked_for = Revision { skips: true, ..revision(7, vec![change("b", Some("1"))]) };
    assert_eq!(store.lock(first).unwrap().0.commit(&[asked_for], &[]).unwrap().revision, 7);
    assert_eq!(database.open().follow(first).unwrap().changes, [change("b", Some("1"))]);
}

#[test]
fn writers_that_start_together_make_one_schema_and_lose_no_update() {
    let database = Database::new();
    if let Database::Sqlite(..) = database {
        // One server owns the file; only the writes below may overlap.
        database.open();
    }
    let count = || {
        let (mut store, mut at, mut counter) = (database.open(), START(), 0);
        for _ in 0..10 {
            // SQLite gives up on a lock after a second.
            while let Err(error) = store.lock(at).and_then(|(locked, followed)| {
                counter = followed.changes.first().map_or(counter, |change| change.value.as_ref().unwrap()[0]) + 1;
                let changes = vec![Change { kind: 1, key: "counter".into(), value: Some(vec![counter]) }];
                at = locked.commit(&[revision(followed.position.revision + 1, changes)], &[])?;
                Ok(())
            }) {
                assert!(error.to_string().contains("locked"), "{error}");
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(count)));
    let (position, records) = load(&mut database.open());
    assert_eq!((position.revision, &records[0].value), (40, &Some(vec![40])));
    assert_eq!(database.sql("SELECT revision FROM @audit ORDER BY sequence"), (1..=40).collect::<Vec<_>>());
}

#[test]
fn following_gives_removals_and_present_values_until_the_log_is_pruned() {
    let database = Database::new();
    let mut store = database.open();
    let first = commit(&mut store, START(), ["a", "b", "c"].map(|key| change(key, Some("1"))).into());
    let second = commit(&mut store, first, vec![change("a", Some("2")), change("b", None)]);
    let third = commit(&mut store, second, vec![change("a", Some("3"))]);
    let followed = store.follow(first).unwrap();
    assert_eq!((followed.position, followed.changes), (third, vec![change("b", None), change("a", Some("3"))]));
    assert!(!store.prune(Retention { commits: 1, ..KEEP_ALL }).unwrap());
    assert!(matches!(store.follow(first), Err(StoreError::Pruned(1))));
    assert_eq!(store.follow(second).unwrap().position, third);
    store.prune(Retention { commits: 0, ..KEEP_ALL }).unwrap();
    assert_eq!(store.follow(third).unwrap().changes, []);
}

#[test]
fn a_log_that_went_back_is_noticed_also_once_it_has_grown_again() {
    let database = Database::new();
    let mut store = database.open();
    let first = commit(&mut store, START(), vec![change("a", Some("1"))]);
    let lost = commit(&mut store, first, vec![change("a", Some("2"))]);
    database.sql("DELETE FROM @log WHERE revision = 2");
    let mut at = first;
    for _ in 0..3 {
        assert!(matches!(store.follow(lost), Err(StoreError::WentBack(2))));
        assert!(matches!(store.lock(lost), Err(StoreError::WentBack(2))));
        at = commit(&mut database.open(), at, vec![change("b", Some("1"))]);
    }
}

fn row(expires_at: i64) -> LedgerRow {
    let (id, node) = (format!("id-{expires_at}"), u32::MAX - expires_at as u32);
    LedgerRow { serial: vec![1], id, node, key_version: 1, issued_at: 0, expires_at }
}

#[test]
fn the_ledger_takes_no_revision_and_is_pruned_by_expiry_in_steps() {
    let database = Database::new();
    let (mut store, rows) = (database.open(), (1..=2503).map(row).collect::<Vec<_>>());
    let revocation = commit(&mut database.open(), START(), vec![change("a", Some("1"))]);
    assert_eq!(store.record_issued(&rows, START()).unwrap().position, revocation);
    let retention = Retention { expired_before: 2500, ..KEEP_ALL };
    assert_eq!([store.prune(retention).unwrap(), store.prune(retention).unwrap()], [true, false]);

    let (ledger, mut all, mut some) = (store.ledger_reader(), Vec::new(), Vec::new());
    ledger.unexpired(0, |row| all.push(row)).unwrap();
    assert_eq!(all, rows[2499..]);
    let holders = Holders { ids: [row(2500).id, row(2501).id].into(), nodes: [row(2503).node].into() };
    ledger.unexpired_of(2500, &holders, |row| some.push(row)).unwrap();
    assert_eq!(some, [row(2501), row(2503)]);
    assert_eq!(load(&mut store).0, revocation);
}

fn beat(replica: &str, lease_time: Duration) -> Beat {
    Beat { replica: replica.into(), report: replica.into(), leases: vec!["poll", "prune"], lease_time }
}

#[test]
fn a_lease_has_one_holder_until_it_leaves_or_runs_out() {
    let database = Database::new();
    let (mut store, long) = (database.open(), Duration::from_hours(1));
    let mut holders_after = |beat: Beat, leaving: &str| {
        store.leave(leaving).unwrap();
        store.beat(&beat).unwrap();
        let roll = store.roll().unwrap();
        assert!(roll.iter().all(|one| one.report == one.replica.as_bytes() && one.age < Duration::from_mins(1)));
        roll.iter().map(|one| format!("{}:{}", one.replica, one.leases.join("+"))).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(holders_after(beat("a", long), ""), "a:poll+prune");
    assert_eq!(holders_after(beat("b", long), ""), "a:poll+prune b:");
    assert_eq!(holders_after(beat("b", Duration::from_millis(20)), "a"), "b:poll+prune");
    let began = Instant::now();
    while holders_after(beat("c", long), "") != "b: c:poll+prune" {
        assert!(began.elapsed() < Duration::from_secs(30), "the lease never ran out");
    }
    store.prune(Retention { silence: Duration::ZERO, ..KEEP_ALL }).unwrap();
    assert_eq!(store.roll().unwrap(), []);
}

#[test]
fn a_shared_store_tells_the_others_of_commits_and_beats_but_not_of_the_ledger() {
    let (database, (sender, notices)) = (Database::new(), mpsc::channel());
    let (mut listener, mut other) = (database.try_open(sender).unwrap(), database.open());
    let own = commit(&mut listener, START(), vec![change("a", Some("1"))]);
    other.record_issued(&[row(1)], own).unwrap();
    other.beat(&beat("other", Duration::ZERO)).unwrap();
    let theirs = commit(&mut other, own, vec![change("a", Some("2"))]);
    if listener.is_shared() {
        let next = || notices.recv_timeout(Duration::from_secs(30)).unwrap();
        assert_eq!([next(), next()], [Notice::Roll, Notice::Log]);
    }
    assert_eq!(listener.follow(own).unwrap().position, theirs);
}

#[test]
fn a_store_of_a_newer_release_is_refused_untouched() {
    let database = Database::new();
    let mut running = database.open();
    let reopen = || database.try_open(mpsc::channel().0);
    if let Database::Sqlite(path, _) = &database {
        drop(running);
        database.sql("PRAGMA user_version = 99");
        let before = std::fs::read(path).unwrap();
        assert!(matches!(reopen(), Err(StoreError::Newer(99))));
        assert_eq!(std::fs::read(path).unwrap(), before);
    } else {
        database.sql("UPDATE @format SET version = 99");
        assert!(matches!(reopen(), Err(StoreError::Newer(99))));
        assert!(matches!(running.lock(START()), Err(StoreError::Newer(99))));
        assert_eq!(database.sql("SELECT version::bigint FROM @format"), [99]);
    }
}

#[test]
fn a_file_of_another_program_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let other = directory.path().join("other.sqlite");
    rusqlite::Connection::open(&other).unwrap().execute_batch("CREATE TABLE mine (x)").unwrap();
    assert!(matches!(Store::open(&other), Err(StoreError::Foreign)));
}

#[test]
fn a_backup_fills_a_store_of_either_kind_whole_or_not_at_all() {
    let (database, directory) = (Database::new(), tempfile::tempdir().unwrap());
    let mut store = database.open();
    let large = (0..30).map(|number| change(&format!("{number:02}"), Some(&"x".repeat(100_000)))).collect();
    let first = commit(&mut store, START(), large);
    store.record_issued(&[row(1), row(2)], first).unwrap();
    let backup_of = |store: &Store| {
        let mut file = Vec::new();
        (store.ledger_reader().write_backup(&mut file, "a.test", 5).unwrap(), file)
    };
    let (summary, file) = backup_of(&store);
    assert_eq!((summary.revision, summary.records, summary.ledger_rows, summary.audit_rows), (1, 30, 2, 1));
    assert_eq!(bonafide_store::check_backup(&file[..], drop).unwrap(), summary);

    let (other, nothing) = (Database::new(), change("none", None));
    let (mut embedded, mut same_kind) = (Store::open(&directory.path().join("store")).unwrap(), other.open());
    embedded.restore(START(), &file[..], &nothing).unwrap();
    let held = commit(&mut same_kind, START(), vec![change("held", Some("1"))]);
    let mut flipped = file.clone();
    flipped[2_500_000] ^= 1;
    for damaged in [&file[..file.len() - 1], &file[..1_500_000], &flipped, &[&file[..], b"x"].concat(), b"text"] {
        assert!(matches!(same_kind.restore(held, damaged, &nothing), Err(StoreError::File(..))));
    }
    assert!(matches!(same_kind.restore(START(), &file[..], &nothing), Err(StoreError::Changed)));
    assert_eq!(load(&mut same_kind), (held, vec![change("held", Some("1"))]));
    same_kind.restore(held, &backup_of(&embedded).1[..], &nothing).unwrap();
    assert!(backup_of(&same_kind).1 == file);
}

#[test]
fn the_audit_trail_is_one_chain_whoever_writes_it() {
    let database = Database::new();
    let mut store = database.open();
    for _ in 0..3 {
        commit(
            &mut database.open(),
            START(),
            vec![change("a", Some("1")), Change { kind: 9, ..change("b", Some("")) }],
        );
    }
    let (mut head, mut kinds) = (bonafide_store::AuditHead::default(), Vec::new());
    let check = |row: bonafide_store::AuditRow| {
        assert_eq!((row.sequence, &row.hash), (head.sequence + 1, &row.hash_after(&head.hash)));
        (head.sequence, head.hash) = (row.sequence, row.hash);
        std::ops::ControlFlow::Continue(())
    };
    store.ledger_reader().audit(0, check).unwrap();
    assert_eq!((head.sequence, store.ledger_reader().audit_head().unwrap()), (3, head));
    let note = |kind, _: &str, _: &[u8]| {
        kinds.push(kind);
        Ok::<_, StoreError>(())
    };
    store.load_except(&[1], note).unwrap();
    assert_eq!(kinds, [9]);
}

#[test]
fn the_audit_trail_is_read_backwards_and_pruned_from_its_beginning() {
    let database = Database::new();
    let (mut store, mut position) = (database.open(), START());
    let (reader, mut appended) = (store.ledger_reader(), store.ledger_reader().audit_appended());
    for _ in 0..5 {
        appended.mark_unchanged();
        position = commit(&mut store, position, vec![change("a", Some("1"))]);
        assert!(appended.has_changed().unwrap());
    }
    assert!(!store.prune_audit(2).unwrap());
    let mut seen = Vec::new();
    let note = |row: bonafide_store::AuditRow| {
        seen.push(row.sequence);
        std::ops::ControlFlow::Continue(())
    };
    reader.audit_before(5, note).unwrap();
    assert_eq!(seen, [4, 3]);
}
