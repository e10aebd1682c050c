//! A receiver in a migration: where it looks for the secret, what it counts, and when it reports.

use std::{sync::Arc, time::Duration};

use bonafide_core::{
    Now, Refusal, Target, jws,
    migration::{DRILL_AUDIENCE, Form, Group, Migration, Path, Probe, Report, Stage},
    policy::{AudiencePolicy, PolicyText, PolicyTexts},
    verify::{Secret, SecretHash},
};
use bonafide_policy::{Call, Decision, DecisionLog, Denial, Policies, Recognized, Shown, Tracker};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::timeout};

use crate::kit::*;

const LEGACY: &str = "spiffe://home.test/legacy/key";
const KEY: (&str, &str) = ("x-key", "hunter2");

fn secret(text: &str, revision: u64) -> Secret {
    let hash = SecretHash::of(text.as_bytes(), [7; 16], 1.try_into().unwrap());
    Secret { hash, audience: "api".into(), principal: LEGACY.parse().unwrap(), attributes: attributes(&[]), revision }
}

/// Its one group, `web`, holds [`LOCAL`].
fn migration() -> Migration {
    Migration {
        name: "key".into(),
        version: 2,
        stage: Stage::Dual,
        form: Form::Header("x-key".into()),
        groups: vec![Group {
            name: "web".into(),
            members: vec![LOCAL.parse().unwrap()],
            percent: 0,
            is_rolled_back: false,
        }],
        is_revoked: false,
        report_every: Duration::from_hours(1),
        secret: Some(secret(KEY.1, 2)),
        probe: None,
    }
}

fn texts(migrations: &[Migration]) -> PolicyTexts {
    let active = Some(PolicyText { version: 3, text: PERMIT_ALL.into() });
    let migrations = migrations.iter().cloned().map(Arc::new).collect();
    [("api".into(), AudiencePolicy { active, shadow: None, migrations })].into()
}

struct Door {
    receiver: Receiver,
    tracker: Arc<Tracker>,
    log: DecisionLog,
}

impl Door {
    fn new(migrations: &[Migration]) -> Self {
        let log = DecisionLog::new(std::io::sink()).unwrap();
        let mut door = Self { receiver: Receiver::new(PERMIT_ALL), tracker: Arc::default(), log };
        door.install(migrations);
        door
    }

    fn install(&mut self, migrations: &[Migration]) {
        let texts = texts(migrations);
        self.tracker.follow(&texts);
        self.receiver.rules.policies = Arc::new(Policies::compile_tracked(&texts, &Policies::default(), &self.tracker));
        self.tracker.put_in_force(&texts);
    }

    /// The decision on a request from 192.0.2.1, if that offers a secret.
    async fn request(&self, headers: &[(&str, &str)]) -> Option<Arc<Decision>> {
        let shown = || Shown {
            headers: headers.iter().map(|(name, value)| (*name, value.as_bytes())).collect(),
            address: "::ffff:192.0.2.1".parse().ok(),
        };
        for _ in 0..6 {
            match self.receiver.rules.recognize(&call("Read"), shown, START) {
                Recognized::NoSecret => return None,
                Recognized::Peer(peer) => return Some(self.receiver.rules.decide(&peer, call("Read"), START)),
                Recognized::Refused(decision) => return Some(decision),
                Recognized::Unchecked(checking) => checking.done().await,
            }
        }
        panic!("the secret was never checked")
    }

    async fn reason(&self, headers: &[(&str, &str)]) -> &'static str {
        self.request(headers).await.map_or("no secret", |one| one.denial().map_or("permitted", Denial::label))
    }

    fn enforce(&self, decision: &Arc<Decision>) {
        let _either_way = self.log.enforce(decision, START);
    }

    fn deny(&self, denial: Denial) {
        self.enforce(&self.receiver.rules.deny(None, call("Read"), denial));
    }

    async fn last_reports(&self, now: Now) -> Vec<Report> {
        let reports = Mutex::new(Vec::new());
        let send = |report| {
            reports.lock().push(report);
            async { true }
        };
        assert!(self.tracker.report_last(&self.receiver.rules.trust, now, send).await);
        reports.into_inner()
    }

    /// Reports in the background, to a server that takes all but the first report on the migration `lost`.
    fn reporting(&self, lost: &'static str) -> Reports {
        let (tracker, trust) = (self.tracker.clone(), self.receiver.rules.trust.clone());
        let (sender, reports) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let send = |report: Report| {
                let is_taken = report.sequence > 1 || report.migration != lost;
                sender.send(report).unwrap();
                async move {
                    tokio::task::yield_now().await;
                    is_taken
                }
            };
            tracker.report_forever(|| Some((trust.clone(), START)), send).await;
        });
        Reports(reports)
    }
}

struct Reports(mpsc::UnboundedReceiver<Report>);

impl Reports {
    /// The next one's sequence and version, and whether it is the last.
    async fn next(&mut self) -> (u64, u64, bool) {
        let report = timeout(Duration::from_secs(30), self.0.recv()).await.unwrap().unwrap();
        (report.sequence, report.version, report.is_last)
    }

    async fn stay_quiet(&mut self) {
        assert!(timeout(Duration::from_millis(150), self.0.recv()).await.is_err());
    }
}

fn rows(report: &Report) -> Vec<(&str, Path, [u64; 3])> {
    report.rows.iter().map(|row| (&*row.group, row.path, [row.allowed, row.denied, row.revoked])).collect()
}

fn users(report: &Report) -> Vec<(&str, u64, u64)> {
    report.users.iter().map(|user| (&*user.name, user.calls, user.age.as_secs())).collect()
}

#[tokio::test]
async fn a_secret_counts_only_alone_and_never_beside_what_may_be_an_svid() {
    let door = Door::new(&[migration()]);
    for (headers, expected) in [
        (&[KEY][..], "permitted"),
        (&[KEY, ("authorization", "Basic YTpi")], "permitted"),
        (&[("x-key", "guess")], "wrong_secret"),
        (&[("x-other", KEY.1)], "no secret"),
        (&[KEY, KEY], "no secret"),
        (&[KEY, ("Authorization", "bearer broken")], "no secret"),
        (&[KEY, ("authorization", "Basic YTpi, Bearer broken")], "no secret"),
    ] {
        assert_eq!(door.reason(headers).await, expected, "{headers:?}");
    }
    let door = Door::new(&[Migration { form: Form::Bearer, ..migration() }]);
    assert_eq!(door.reason(&[("authorization", "Bearer hunter2")]).await, "permitted");
    let svid = format!("Bearer e30.{}.AA", jws::encode(format!(r#"{{"sub":"{LOCAL}"}}"#)));
    assert_eq!(door.reason(&[("authorization", &svid)]).await, "no secret");
}

#[tokio::test]
async fn the_service_sees_the_secret_in_the_first_stage_and_the_third_refuses_it() {
    for (stage, is_passed_on, reason) in [
        (Stage::Observe, true, "permitted"),
        (Stage::Dual, false, "permitted"),
        (Stage::SvidOnly, false, "secret_withdrawn"),
    ] {
        let door = Door::new(&[Migration { stage, ..migration() }]);
        let header = door.request(&[KEY]).await.unwrap().secret_header().cloned().unwrap();
        assert_eq!((&*header.name, header.is_passed_on, door.reason(&[KEY]).await), (KEY.0, is_passed_on, reason));
    }
}

#[tokio::test]
async fn a_new_version_keeps_the_counts_and_a_new_secret_replaces_the_old() {
    let mut door = Door::new(&[migration()]);
    door.enforce(&door.request(&[KEY]).await.unwrap());
    door.install(&[Migration { version: 3, ..migration() }]);
    let report = &door.last_reports(START).await[0];
    assert_eq!((report.version, report.is_last, rows(report)), (3, true, vec![("", Path::Secret, [1, 0, 0])]));

    door.install(&[migration()]);
    door.install(&[Migration { secret: Some(secret("new", 4)), ..migration() }]);
    assert_eq!([door.reason(&[KEY]).await, door.reason(&[("x-key", "new")]).await], ["wrong_secret", "permitted"]);
}

#[tokio::test]
async fn each_call_counts_for_its_group_its_path_and_its_own_migration() {
    let other = Migration { name: "other".into(), secret: Some(secret("other", 3)), ..migration() };
    let mut door = Door::new(&[migration(), other]);
    let running = door.request(&[KEY, ("bonafide-caller", LOCAL)]).await.unwrap();
    door.enforce(&running);
    door.enforce(&running);
    running.note_running(after(8));
    door.enforce(&door.request(&[KEY, ("bonafide-caller", "no ID")]).await.unwrap());
    door.enforce(&door.request(&[("x-key", "guess")]).await.unwrap());
    door.deny(Denial::NoCredential);
    door.deny(Denial::SecretUnchecked);
    door.deny(Refusal::Signature.into());
    let peer = door.receiver.peer(LOCAL, &[]);
    door.enforce(&door.receiver.rules.decide(&peer, call("Read"), START));
    // A refused handshake has no audience. It counts if its caller is known.
    for refusal in [Refusal::Revoked(peer.id().clone()), Refusal::Signature] {
        door.enforce(&door.receiver.rules.deny(None, Call::default(), refusal.into()));
    }
    door.enforce(&door.receiver.rules.decide(&peer, Call { audience: "elsewhere".into(), ..call("Read") }, START));
    door.receiver.revoke(Target::Id(LEGACY.parse().unwrap()));
    door.enforce(&door.request(&[KEY]).await.unwrap());

    let [key, other] = door.last_reports(after(10)).await.try_into().unwrap();
    let (strangers, by_svid) = (("", Path::Svid, [0, 1, 0]), ("web", Path::Svid, [1, 0, 1]));
    assert_eq!(rows(&key), [("", Path::Secret, [1, 2, 1]), strangers, ("web", Path::Secret, [2, 0, 0]), by_svid]);
    assert_eq!(users(&key), [("192.0.2.1", 2, 10), (LOCAL, 2, 2)]);
    assert_eq!(rows(&other), [("", Path::Secret, [0, 2, 0]), strangers, by_svid]);
    assert_eq!(users(&other), [("unchecked", 1, 10)]);
}

#[tokio::test]
async fn a_report_has_at_most_256_rows_and_128_users_and_loses_no_call() {
    let caller = |number| format!("spiffe://home.test/n{number}");
    let group =
        |n| Group { name: format!("g{n}"), members: vec![caller(n).parse().unwrap()], ..migration().groups.remove(0) };
    let door = Door::new(&[Migration { groups: (0..260).map(group).collect(), ..migration() }]);
    for number in (0..260).chain([0]) {
        door.enforce(&door.request(&[KEY, ("bonafide-caller", &caller(number))]).await.unwrap());
    }
    door.deny(Refusal::Signature.into());
    let report = &door.last_reports(START).await[0];
    assert_eq!((report.rows.len(), report.users.len()), (256, 128));
    let expected = [("", Path::Secret, [6, 0, 0]), ("", Path::Svid, [0, 1, 0]), ("g0", Path::Secret, [2, 0, 0])];
    assert_eq!(rows(report)[..3], expected);
    assert_eq!(users(report)[..2], [("others", 133, 0), (&caller(0), 2, 0)]);
}

#[tokio::test]
async fn a_claimed_id_of_over_512_bytes_counts_by_its_address() {
    let door = Door::new(&[migration()]);
    for (bytes, is_taken) in [(512, true), (513, false)] {
        let claimed = format!("{LOCAL:a<bytes$}");
        let record = record_of(&door.request(&[KEY, ("bonafide-caller", &claimed)]).await.unwrap());
        assert_eq!(record["secret_user"], if is_taken { &claimed } else { "192.0.2.1" });
    }
}

#[tokio::test]
async fn a_change_is_reported_at_once_and_so_is_the_end_of_serving() {
    let without_secret = Migration { secret: None, version: 9, ..migration() };
    for unserved in [vec![], vec![without_secret]] {
        let mut door = Door::new(&[migration()]);
        let mut reports = door.reporting("");
        assert_eq!(reports.next().await, (1, 2, false));
        door.install(&[migration()]);
        reports.stay_quiet().await;
        door.install(&[Migration { version: 3, ..migration() }]);
        assert_eq!(reports.next().await, (2, 3, false));
        door.install(&unserved);
        assert_eq!(reports.next().await, (3, 3, true));
        reports.stay_quiet().await;
        assert_eq!(door.last_reports(START).await, []);
    }
}

#[tokio::test]
async fn the_end_of_one_migration_leaves_the_others_and_a_retired_one_reports_no_more() {
    let named = |name: &str| Migration { name: name.into(), ..migration() };
    let mut door = Door::new(&[named("gone"), named("kept"), named("retired")]);
    door.install(&[named("kept"), Migration { stage: Stage::Retired, secret: None, ..named("retired") }]);
    let mut reports = door.reporting("");
    assert_eq!([reports.next().await, reports.next().await], [(1, 2, true), (1, 2, false)]);
    reports.stay_quiet().await;
    assert!(door.last_reports(START).await.iter().map(|report| &report.migration).eq(["kept"]));
}

#[tokio::test]
async fn a_lost_report_is_sent_again_after_a_second() {
    let (door, start) = (Door::new(&[migration()]), std::time::Instant::now());
    let mut reports = door.reporting("key");
    assert_eq!([reports.next().await, reports.next().await], [(1, 2, false), (2, 2, false)]);
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_lost_last_report_is_kept_when_another_migrations_arrives() {
    let mut door = Door::new(&[migration(), Migration { name: "other".into(), ..migration() }]);
    door.install(&[]);
    let mut reports = door.reporting("key");
    assert_eq!(
        [reports.next().await, reports.next().await, reports.next().await],
        [(1, 2, true), (1, 2, true), (2, 2, true)]
    );
}

#[test]
fn wrong_guesses_are_remembered_and_past_their_credit_get_a_fifth_of_the_time() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let (door, start) = (Door::new(&[migration()]), std::time::Instant::now());
        let first = || Shown { headers: vec![("x-key", b"first")], address: None };
        // The first hash takes 2.7 seconds, since its one thread is taken. That is charged as 13.5, with 10 of credit.
        let (release, taken) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || taken.recv());
        assert!(matches!(door.receiver.rules.recognize(&call("Read"), first, START), Recognized::Unchecked(_)));
        tokio::time::sleep(Duration::from_millis(1)).await;
        tokio::time::sleep(Duration::from_millis(2700)).await;
        drop(release);
        assert_eq!(door.reason(&[("x-key", "second")]).await, "wrong_secret");
        assert!(start.elapsed() >= Duration::from_millis(3400));
        assert!(matches!(door.receiver.rules.recognize(&call("Read"), first, START), Recognized::Refused(_)));
    });
}

#[tokio::test]
async fn a_receiver_learns_that_some_last_report_was_lost() {
    let door = Door::new(&[migration(), Migration { name: "other".into(), ..migration() }]);
    let send = |report: Report| async move { report.migration == "other" };
    assert!(!door.tracker.report_last(&door.receiver.rules.trust, START, send).await);
}

#[tokio::test]
async fn a_probe_is_reported_often_until_it_is_revoked() {
    let mut door = Door::new(&[]);
    let probe = Probe { token: door.receiver.token(LEGACY, DRILL_AUDIENCE), secret: secret(LEGACY, 2) };
    let drilling = [Migration { probe: Some(probe), ..migration() }];
    door.install(&drilling);
    let mut reports = door.reporting("");
    assert_eq!([reports.next().await, reports.next().await], [(1, 2, false), (2, 2, false)]);
    assert_eq!(door.last_reports(START).await[0].probe, ["accepted", "accepted"]);

    door.install(&drilling);
    door.receiver.revoke(Target::Id(LEGACY.parse().unwrap()));
    assert_eq!(door.last_reports(START).await[0].probe, ["revoked", "revoked"]);
}
