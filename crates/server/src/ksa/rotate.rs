//! A cluster's rotation: starting it, what each step waits for, and moving on.

use std::{sync::Arc, time::Duration};

use bonafide_ca::rotation::{Kind, Rotation, Step, Wait};
use bonafide_proto::{
    convert::Invalid,
    ksa::{DEFAULT_NOTICE_SECONDS, DEFAULT_QUIET_SECONDS},
    v1::{KsaHolder, KsaHolders, KsaRotateRequest, KsaStatus, KsaSurvey},
};
use bonafide_tls::clock;
use tokio::time::timeout;
use tonic::Status;

use super::{
    Cluster, Clusters, Survey,
    cluster::{Signer, Terms},
    forget_renewals, moment, set_algorithm,
};
use crate::{
    Context,
    log::{Actor, SERVER_ACTOR, Write},
    replicas::Lease,
    rotation::locks,
    state::State,
};

pub const DEFAULT_TERMS: Terms = Terms {
    recreate_pods: false,
    notice_seconds: DEFAULT_NOTICE_SECONDS,
    quiet_seconds: DEFAULT_QUIET_SECONDS,
    switched_at: 0,
};
/// A rotation can't be cancelled, so a slip of the finger must not hold a cluster's lock for years.
const LONGEST_TERM_SECONDS: u32 = 30 * 86_400;
/// An API server refuses a withdrawn key after one refresh hint, and the ten seconds for which it caches a token.
const LONGEST_TAIL_SECONDS: u32 = 16;
/// How long a plan waits for the signers' surveys.
const SURVEY_PATIENCE: Duration = Duration::from_secs(15);
/// How long a signer or target that doesn't follow may keep a stolen key valid for all the others.
const EMERGENCY_PATIENCE_SECONDS: i64 = 10;
const TICK: Duration = Duration::from_millis(250);

/// What holds one step up.
#[derive(Default)]
pub struct Holds {
    /// Each must go before the step ends.
    pub now: Vec<KsaHolders>,
    /// These hold a later step.
    pub later: Vec<KsaHolders>,
}

fn one_list(holders: impl IntoIterator<Item = KsaHolder>) -> KsaHolders {
    holders.into_iter().collect()
}

impl Terms {
    /// How long after the signers have dropped the old keys the rotation ends.
    pub fn tail(&self) -> i64 {
        (self.notice_seconds + u32::from(self.notice_seconds > 0)).min(LONGEST_TAIL_SECONDS).into()
    }
}

impl Cluster {
    /// Each signer's answer to the last survey that was asked for.
    pub fn surveys<'a>(&'a self, all: &'a Clusters) -> impl Iterator<Item = (&'a Signer, Option<&'a KsaSurvey>)> {
        self.signers.iter().map(|(id, signer)| {
            let survey = all.surveys.get(&*Survey::key_of(&self.name, id)).map(|record| &record.survey);
            (signer, survey.filter(|survey| survey.number == self.survey))
        })
    }

    pub fn surveyed(&self, all: &Clusters, list: impl Fn(&KsaSurvey) -> &Option<KsaHolders>) -> KsaHolders {
        KsaHolders::merge(self.surveys(all).filter_map(|(_, survey)| list(survey?).clone()))
    }

    fn signers_that(&self, reason: &str, lags: impl Fn(&Signer) -> bool) -> KsaHolders {
        let lagging = self.signers.values().filter(|signer| lags(signer));
        one_list(lagging.map(|signer| KsaHolder::new("signer", &signer.name, reason, 0)))
    }

    /// The signers and targets that don't have the present keys. Those that were passed over hold only the end up.
    fn unaware(&self, step: Step) -> [KsaHolders; 2] {
        let counts = |is_passed_over: bool| !is_passed_over || step == Step::Retire;
        let reason = "it has not listed the present keys; if it is gone for good, `ksa remove-signer` it";
        let targets = self.targets.iter().filter(|one| counts(one.is_passed_over) && !self.is_delivered(one));
        let targets = targets.map(|target| {
            let reason = if target.error.is_empty() { "it has yet to get the present keys" } else { &target.error };
            KsaHolder::new("target", target.name(), reason, 0)
        });
        let lags = |signer: &Signer| counts(signer.is_passed_over) && signer.keys_revision < self.keys_revision;
        [self.signers_that(reason, lags), one_list(targets)]
    }

    /// Whether an emergency has waited long enough for some, while a signer is there to go on with.
    fn may_pass_over(&self, unix: i64) -> bool {
        let is_late = |one: &Rotation| one.step <= Step::Sign && one.is_overdue(EMERGENCY_PATIENCE_SECONDS, unix);
        self.is_in_emergency()
            && self.ring.rotation().is_some_and(is_late)
            && self.signers.values().any(|signer| signer.keys_revision >= self.keys_revision)
            && self.unaware(Step::Publish).iter().any(|list| list.count() > 0)
    }

    /// It runs from when the last key was everywhere, which a signer that was away makes later than the start.
    fn notice(&self, rotation: &Rotation, unix: i64) -> KsaHolders {
        let by_signers = self.signers.values().map(|signer| signer.keys_listed_at);
        let published = by_signers
            .chain(self.targets.iter().map(|target| target.keys_taken_at))
            .fold(rotation.started.unix, i64::max);
        let end = published + i64::from(self.terms.notice_seconds);
        one_list((unix < end).then(|| KsaHolder::new("verifiers", "outside", "they may not have the new keys", end)))
    }

    fn unrenewed(&self, all: &Clusters, kind: Kind) -> [KsaHolders; 2] {
        let silent = self.surveys(all).filter(|(_, survey)| survey.is_none());
        let away = "its API server may still accept the old keys; if it is gone for good, `ksa remove-signer` it";
        let silent = silent.map(|(signer, _)| {
            let reason = if signer.is_passed_over { away } else { "it has not said what it signed" };
            KsaHolder::new("signer", &signer.name, reason, 0)
        });
        let is_blind = self.signers.values().all(|signer| !signer.has_kubeconfig)
            && (self.may_have_secrets || self.has_imported_keys());
        let reason = "its Secrets and pods can't be followed until a signer has --kubeconfig";
        let blind = (is_blind && kind != Kind::Emergency).then(|| KsaHolder::new("cluster", &self.name, reason, 0));
        [one_list(silent.chain(blind)), self.surveyed(all, |survey| &survey.unrenewed)]
    }

    fn unexpired(&self, all: &Clusters, unix: i64) -> [KsaHolders; 2] {
        let reason = "their record went with the signer";
        let lost =
            (self.lost_until > unix).then(|| KsaHolder::new("token", "a removed signer's", reason, self.lost_until));
        [one_list(lost), self.surveyed(all, |survey| &survey.unexpired)]
    }

    /// The pods with extended tokens, until no API server has counted a stale token for the quiet period.
    ///
    /// One signer may know of such a pod while another's API server is the one that it calls.
    fn maybe_stale(&self, all: &Clusters) -> [KsaHolders; 2] {
        let mut pods = self.surveyed(all, |survey| &survey.extended);
        let (nominal_end, quiet) = (pods.end().unwrap_or(0), i64::from(self.terms.quiet_seconds));
        let (mut signers, mut until) = (Vec::new(), None);
        for (signer, survey) in self.surveys(all).filter_map(|(signer, survey)| Some((signer, survey?))) {
            let end = survey.quiet_from.max(nominal_end).saturating_add(quiet);
            if pods.count() == 0 || survey.quiet_to >= end {
                continue;
            }
            until = until.max(Some(end));
            let reason = match &*survey.quiet_error {
                "" if survey.quiet_from > nominal_end => {
                    "its API server has lately counted a stale token, or restarted"
                }
                "" => continue,
                error => &format!("its API server's count of stale tokens can't be read: {error}"),
            };
            let end = if survey.quiet_error.is_empty() { end } else { 0 };
            signers.push(KsaHolder::new("signer", &signer.name, reason, end));
        }
        let Some(until) = until else { return Default::default() };
        pods.named.iter_mut().for_each(|pod| pod.until = until);
        [one_list(signers), pods]
    }

    /// All that the tokens of the outgoing keys hold up, whether a rotation has started or is only planned.
    pub fn token_holds(&self, all: &Clusters, kind: Kind, unix: i64) -> Holds {
        let now = self.unrenewed(all, kind).into();
        if kind == Kind::Emergency {
            return Holds { now, later: Vec::new() };
        }
        Holds { now, later: self.unexpired(all, unix).into_iter().chain(self.maybe_stale(all)).collect() }
    }

    pub fn holds(&self, all: &Clusters, rotation: &Rotation, unix: i64) -> Holds {
        let mut now = Vec::new();
        match rotation.step {
            Step::Publish => {
                let is_new =
                    |signer: &Signer| self.key(&signer.newest_key).is_some_and(|key| key.version == rotation.to);
                now.extend(self.unaware(Step::Publish));
                now.push(self.signers_that("it has not made its new key", |one| !one.is_passed_over && !is_new(one)));
                if rotation.kind != Kind::Emergency {
                    now.push(self.notice(rotation, unix));
                }
                if self.has_imported_keys() && rotation.kind != Kind::Emergency {
                    let reason = "its API server has never called it, and so may know only the key file";
                    now.push(self.signers_that(reason, |signer| signer.in_use_since == 0));
                }
                let has_none = self.signers.values().all(|signer| signer.is_passed_over);
                now.push(one_list(has_none.then(|| KsaHolder::new("cluster", &self.name, "it has no signer", 0))));
            }
            Step::Sign => {
                let lags = |signer: &Signer| !signer.is_passed_over && signer.signing_version < rotation.to;
                now.push(self.signers_that("it still signs with its old key", lags));
            }
            Step::Reissue => return self.token_holds(all, rotation.kind, unix),
            Step::Retire if !rotation.withdrawn => {
                let holds = self.token_holds(all, rotation.kind, unix);
                now.extend(holds.now.into_iter().chain(holds.later));
            }
            Step::Retire => {
                let dropped = self.signers.values().map(|signer| signer.keys_listed_at).max().unwrap_or(0);
                let (end, reason) = (dropped + self.terms.tail(), "its API servers may have the old keys cached");
                now.extend(self.unaware(Step::Retire));
                now.push(one_list((unix < end).then(|| KsaHolder::new("cluster", &self.name, reason, end))));
            }
        }
        Holds { now, later: Vec::new() }
    }

    fn waits(&self, all: &Clusters, rotation: &Rotation, unix: i64) -> bonafide_ca::rotation::Evidence {
        let holders = self.holds(all, rotation, unix).now.into_iter().flat_map(|list| list.named);
        rotation.evidence(holders.map(|holder| Wait::Hold(holder.name)).collect(), 0)
    }

    fn may_advance(&self, all: &Clusters, unix: i64) -> bool {
        self.ring.rotation().is_some_and(|one| one.waits_for(&self.waits(all, one, unix), unix).is_empty())
    }

    fn advance(&mut self, write: &mut Write<'_>, state: &State) {
        let now = moment(write);
        if self.may_pass_over(now.unix) {
            let laggards = self.unaware(Step::Publish).into_iter().flat_map(|list| list.named);
            let names = laggards.map(|holder| holder.name).collect::<Vec<_>>().join(", ");
            tracing::warn!(cluster = self.name, names, "an emergency goes on without some signers or targets");
            write.audit("ksa.rotate.pass_over", format!("{}/{}", self.name, self.ring.newest()), names.into());
            return self.pass_over_laggards();
        }
        let Some(rotation) = self.ring.rotation().filter(|_| self.may_advance(&state.clusters, now.unix)) else {
            return;
        };
        let (step, evidence) = (rotation.step, self.waits(&state.clusters, rotation, now.unix));
        let done = if step == Step::Retire && !rotation.withdrawn {
            self.ring.withdraw_old(now);
            "withdraw"
        } else {
            self.ring.advance(&evidence, now);
            step.name()
        };
        if step == Step::Publish && self.is_in_emergency() {
            self.lost_until = 0;
        }
        if step == Step::Sign {
            self.terms.switched_at = now.unix;
        }
        if self.ring.rotation().is_none() {
            forget_renewals(write, state, &self.name);
            locks::release(write, &self.lock().id);
        }
        write.audit("ksa.rotate.step", format!("{}/{}", self.name, self.ring.newest()), done.into());
        tracing::info!(
            cluster = self.name,
            version = self.ring.newest(),
            done,
            "a cluster's key rotation has moved on"
        );
    }

    fn start(&mut self, request: &KsaRotateRequest, write: &mut Write<'_>, state: &State) -> Result<(), Status> {
        let KsaRotateRequest { recreate_pods, notice_seconds, quiet_seconds, emergency, .. } = *request;
        if notice_seconds.max(quiet_seconds) > LONGEST_TERM_SECONDS {
            return Err(Invalid::new("rotation", "its notice and its quiet period are at most 30 days").into());
        }
        if self.signers.is_empty() {
            return Err(Status::failed_precondition("no signer has joined the cluster yet"));
        }
        set_algorithm(self, &request.algorithm)?;
        let kind = if emergency { Kind::Emergency } else { Kind::Planned };
        let started = self.ring.start(kind, notice_seconds.into(), moment(write));
        let version = started.map_err(|why| Status::failed_precondition(format!("cluster {}: {why}", self.name)))?;
        if emergency {
            locks::seize(write, self.lock());
        } else {
            locks::take(write, state, self.lock())?;
        }
        self.terms = Terms { recreate_pods, notice_seconds, quiet_seconds, switched_at: 0 };
        self.survey_is_open = false;
        forget_renewals(write, state, &self.name);
        let detail = serde_json::json!({ "kind": kind, "terms": self.terms, "algorithm": self.algorithm });
        write.audit("ksa.rotate", format!("{}/{version}", self.name), detail.to_string().into());
        Ok(())
    }
}

impl Context {
    pub async fn start_cluster_rotation(&self, actor: Actor, request: KsaRotateRequest) -> Result<(), Status> {
        let name = request.cluster.clone();
        self.change_cluster(actor, &name, move |cluster, write, state| cluster.start(&request, write, state)).await
    }

    pub async fn plan_cluster_rotation(&self, actor: Actor, request: KsaRotateRequest) -> Result<KsaStatus, Status> {
        let (name, tried) = (&request.cluster, request.clone());
        let ask = move |cluster: &mut Cluster, write: &mut Write<'_>, state: &State| {
            cluster.clone().start(&tried, write, state)?;
            write.discard();
            if !cluster.is_reissuing() {
                cluster.ask_for_survey(write.revision);
            }
            Ok(())
        };
        let mut changes = self.log.state().clusters.changes();
        self.change_cluster(actor, name, ask).await?;
        let is_answered = || {
            let all = &self.log.state().clusters;
            all.get(name).map_or(true, |cluster| cluster.surveys(all).all(|(_, survey)| survey.is_some()))
        };
        let answers = async { while !is_answered() && changes.changed().await.is_ok() {} };
        let _the_plan_names_the_silent = timeout(SURVEY_PATIENCE, answers).await;
        self.cluster_plan(&request)
    }

    /// Moves each cluster's rotation on. A write that fails is logged by the writer, and tried again.
    pub async fn steer_clusters(self: Arc<Self>) {
        let mut changes = self.log.state().clusters.changes();
        loop {
            let (is_turning, due) = {
                let (all, unix) = (&self.log.state().clusters, clock::now().unix());
                let turning = || all.by_name.values().filter(|cluster| cluster.ring.rotation().is_some());
                let due = turning().filter(|cluster| cluster.may_advance(all, unix) || cluster.may_pass_over(unix));
                let due = due.map(|cluster| cluster.name.clone());
                (turning().next().is_some(), due.collect::<Vec<_>>())
            };
            for name in due.iter().filter(|_| self.holds(Lease::Rotate)) {
                let advance = |cluster: &mut Cluster, write: &mut Write<'_>, state: &State| {
                    cluster.advance(write, state);
                    Ok(())
                };
                let _ = self.change_cluster(SERVER_ACTOR, name, advance).await;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = tokio::time::sleep(TICK), if is_turning => {}
            }
        }
    }
}
