//! What still rests on the outgoing keys, from the record and one look at the cluster. No I/O and no clock.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use bonafide_proto::v1::{KsaHolder, KsaSurvey, KsaView};

use super::{
    current_key_ids,
    objects::{Account, Pod, Reading, Secret},
};
use crate::{
    claims::{DEFAULT_LIFETIME, Grant, mark},
    record::Tokens,
};

pub struct Snapshot {
    pub pods: Vec<Pod>,
    pub accounts: Vec<Account>,
    pub secrets: Vec<Secret>,
}

impl Snapshot {
    /// Those that the API server refuses anyway, because their pod or service account has gone.
    pub fn void_grants(&self, tokens: &Tokens) -> HashSet<Arc<Grant>> {
        let accounts = self.accounts.iter().map(|account| &*account.metadata.uid);
        let uids: HashSet<_> = self.pods.iter().map(|pod| &*pod.metadata.uid).chain(accounts).collect();
        let is_void =
            |grant: &&Arc<Grant>| grant.pod.iter().chain([&grant.account]).any(|one| !uids.contains(&*one.uid));
        tokens.grants.keys().filter(is_void).cloned().collect()
    }
}

pub struct Inputs<'a, 'b> {
    pub view: &'b KsaView,
    pub tokens: &'b Tokens,
    pub snapshot: &'a Snapshot,
    /// The marks of the tokens that any signer has renewed.
    pub renewed: &'b HashSet<u64>,
    pub refusals: &'b HashMap<String, String>,
    pub unix: i64,
}

pub struct Findings<'a> {
    pub survey: KsaSurvey,
    /// The marks that the other signers don't have yet.
    pub renewed_here: Vec<u64>,
    /// The UIDs of the pods that `--recreate-pods` is for.
    pub outdated: HashSet<&'a str>,
    /// Whether any signer may know of a pod with an old, extended token.
    pub may_be_stale: bool,
}

/// The last old token in one of a pod's files.
#[derive(Clone, Copy, Default)]
struct Slot {
    nominal_end: i64,
    is_extended: bool,
}

#[derive(Default)]
struct Lists {
    unrenewed: Vec<KsaHolder>,
    unexpired: Vec<KsaHolder>,
    extended: Vec<KsaHolder>,
    secret_readers: Vec<KsaHolder>,
}

impl From<Lists> for KsaSurvey {
    fn from(lists: Lists) -> Self {
        let [unrenewed, unexpired, extended, secret_readers] =
            [lists.unrenewed, lists.unexpired, lists.extended, lists.secret_readers]
                .map(|list| Some(list.into_iter().collect()));
        Self { unrenewed, unexpired, extended, secret_readers, ..Self::default() }
    }
}

/// Before a rotation, a survey is about all that there is.
fn is_outgoing(view: &KsaView, version: u32) -> bool {
    !view.has_retired(version) && (view.reissue.is_none() || version < view.signing_version)
}

/// The tokens that are waited for until they expire.
fn by_expiry(view: &KsaView, tokens: &Tokens, unix: i64, counts: impl Fn(&Grant) -> bool) -> Vec<KsaHolder> {
    let grants = tokens.grants.iter().filter(|(grant, _)| is_outgoing(view, grant.version) && counts(grant));
    let grants = grants.filter(|(_, expiry)| expiry.actual > unix).map(|(grant, expiry)| match &grant.pod {
        Some(pod) => {
            let reason = "its old token is valid, and a signer without --kubeconfig can't follow the pod";
            KsaHolder::new("pod", format!("{}/{}", grant.namespace, pod.name), reason, expiry.actual)
        }
        None => {
            let name = format!("{}/{} for {}", grant.namespace, grant.account.name, grant.audience);
            KsaHolder::new("token", name, "it is bound to no pod", expiry.actual)
        }
    });
    let gaps = tokens.gaps.iter().filter(|(version, gap)| is_outgoing(view, **version) && gap.until > unix);
    let reason = "a signer's record lacks them, after a power cut or because it was full";
    grants.chain(gaps.map(|(_, gap)| KsaHolder::new("token", "unrecorded ones", reason, gap.until))).collect()
}

/// What a signer without a kubeconfig can say.
pub fn blind(view: &KsaView, tokens: &Tokens, unix: i64) -> KsaSurvey {
    let lists = Lists { unexpired: by_expiry(view, tokens, unix, |_| true), ..Lists::default() };
    KsaSurvey { quiet_error: "it has no --kubeconfig".into(), ..lists.into() }
}

impl<'a> Inputs<'a, '_> {
    pub fn survey(&self) -> Findings<'a> {
        let Self { view, tokens, snapshot, unix, .. } = *self;
        let void = snapshot.void_grants(tokens);
        let unbound = |grant: &Grant| grant.pod.is_none() && !void.contains(grant);
        let mut lists = Lists { unexpired: by_expiry(view, tokens, unix, unbound), ..Lists::default() };
        let mut findings = Findings {
            survey: KsaSurvey::default(),
            renewed_here: Vec::new(),
            outdated: HashSet::new(),
            may_be_stale: false,
        };
        let secrets = self.follow_secrets(&mut lists, &mut findings);
        self.follow_pods(&mut lists, &mut findings);
        findings.renewed_here.sort_unstable();
        Findings { survey: KsaSurvey { secrets, ..lists.into() }, ..findings }
    }

    fn pods(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.snapshot.pods.iter().filter(|pod| pod.is_running)
    }

    fn is_recreating(&self) -> bool {
        self.view.reissue.is_some_and(|reissue| reissue.recreate_pods)
    }

    fn holder(&self, pod: &Pod, reason: &str, until: i64) -> KsaHolder {
        let reason = match self.refusals.get(&pod.metadata.uid) {
            _ if !self.is_recreating() => reason.into(),
            Some(refusal) => format!("{reason}; its eviction was refused: {refusal}"),
            None if pod.metadata.controller().is_none() => format!("{reason}; no controller would recreate it"),
            None => reason.into(),
        };
        KsaHolder::new("pod", pod.metadata.path(), reason, until)
    }

    /// Returns how many are still to be signed again.
    fn follow_secrets(&self, lists: &mut Lists, findings: &mut Findings<'a>) -> u64 {
        let current = current_key_ids(self.view);
        // An empty one counts, since a token of the old key may be on its way into it.
        let is_old = |secret: &Secret| match &secret.key_id {
            _ if secret.metadata.deletion_timestamp.is_some() => false,
            Some(id) => self.view.reissue.is_none() || !current.contains(id),
            None => !secret.immutable,
        };
        let is_emergency = self.view.reissue.is_some_and(|reissue| reissue.emergency);
        let mut count = 0;
        for secret in self.snapshot.secrets.iter().filter(|secret| is_old(secret)) {
            count += 1;
            let reason = match secret.immutable {
                true if is_emergency => continue,
                true => "it is immutable, so it can't be signed again: delete it and make it anew",
                false if self.view.reissue.is_none() => continue,
                false => "it has yet to be signed again",
            };
            lists.unrenewed.push(KsaHolder::new("secret", secret.metadata.path(), reason, 0));
        }
        let by_name: HashMap<_, _> =
            self.snapshot.secrets.iter().map(|one| ((&one.metadata.namespace, &one.metadata.name), one)).collect();
        for (pod, (name, reading)) in self.pods().flat_map(|pod| pod.secrets.iter().map(move |one| (pod, one))) {
            let Some(secret) = by_name.get(&(&pod.metadata.namespace, name)) else { continue };
            let has_read_old =
                secret.metadata.annotations.reissued_at.parse().is_ok_and(|at| pod.metadata.created() <= at);
            if !has_read_old && !is_old(secret) {
                continue;
            }
            // A pod is named once, and these sort before a plain mount.
            let reason = match reading {
                Reading::Environment => format!("has the Secret {name} in its environment, and needs a restart"),
                Reading::SubPath => format!("has the Secret {name} in a subPath mount, and needs a restart"),
                Reading::Mount => format!("mounts the Secret {name}, and must read it again"),
            };
            if *reading != Reading::Mount && has_read_old && self.is_recreating() && pod.metadata.controller().is_some()
            {
                findings.outdated.insert(&pod.metadata.uid);
                lists.unrenewed.push(self.holder(pod, &reason, 0));
            }
            lists.secret_readers.push(KsaHolder::new("pod", pod.metadata.path(), reason, 0));
        }
        count
    }

    fn follow_pods(&self, lists: &mut Lists, findings: &mut Findings<'a>) {
        let Self { view, tokens, unix, .. } = *self;
        let (mut recorded, mut renewed_here) = (HashMap::<&str, BTreeMap<i64, Slot>>::new(), HashSet::new());
        for (grant, expiry) in &tokens.grants {
            let Some(pod) = &grant.pod else { continue };
            if is_outgoing(view, grant.version) {
                let slot = recorded.entry(&pod.uid).or_default().entry(grant.lifetime).or_default();
                slot.nominal_end = slot.nominal_end.max(expiry.nominal);
                slot.is_extended |= expiry.actual > expiry.nominal.max(unix);
            } else if grant.version == view.signing_version {
                renewed_here.insert((&*pod.uid, grant.lifetime));
            }
        }
        let switched = view.reissue.map_or(unix, |reissue| reissue.since);
        let gaps = tokens.gaps.iter().filter(|(version, _)| is_outgoing(view, **version));
        let unrecorded = gaps.map(|(_, gap)| gap.signed_by).fold(view.recorded_since, i64::max).min(switched);

        for pod in self.snapshot.pods.iter().filter(|pod| !pod.has_ended) {
            let (uid, created) = (&*pod.metadata.uid, pod.metadata.created());
            let has_tokens_from = |time: i64| pod.is_running && !pod.tokens.is_empty() && created <= time;
            if view.reissue.is_some_and(|reissue| reissue.emergency) {
                if has_tokens_from(switched) && self.is_recreating() && pod.metadata.controller().is_some() {
                    findings.outdated.insert(uid);
                    lists.unrenewed.push(self.holder(pod, "its token no longer works", 0));
                }
                continue;
            }
            let mut slots = recorded.remove(uid).unwrap_or_default();
            // Another signer may have its old token, and our clock may differ from that one's.
            if created <= switched + bonafide_core::time::CLOCK_SKEW_SECONDS {
                findings.may_be_stale = true;
                let lifetimes: HashSet<_> = pod.tokens.iter().chain(slots.keys()).collect();
                let here = lifetimes.into_iter().filter(|lifetime| renewed_here.contains(&(uid, **lifetime)));
                let marks = here.map(|lifetime| mark(uid, *lifetime));
                findings.renewed_here.extend(marks.filter(|mark| !self.renewed.contains(mark)));
            }
            for lifetime in pod.tokens.iter().filter(|_| has_tokens_from(unrecorded)) {
                let slot = slots.entry(*lifetime).or_default();
                slot.nominal_end = slot.nominal_end.max(unrecorded.saturating_add(*lifetime));
                slot.is_extended |= *lifetime == DEFAULT_LIFETIME;
            }
            slots.retain(|_, slot| slot.is_extended || slot.nominal_end > unix);
            if has_tokens_from(switched - 1) || !slots.is_empty() {
                findings.outdated.insert(uid);
            }
            for (lifetime, Slot { nominal_end, is_extended }) in slots {
                // Another signer may have given it a later token, though none after the switch.
                let ends = [nominal_end, switched.saturating_add(lifetime)];
                let until = ends.into_iter().find(|end| *end > unix).unwrap_or(0);
                if !renewed_here.contains(&(uid, lifetime)) && !self.renewed.contains(&mark(uid, lifetime)) {
                    lists.unrenewed.push(self.holder(pod, "the kubelet has not renewed its token", until));
                } else if nominal_end > unix {
                    lists.unexpired.push(self.holder(pod, "its old token is within its nominal lifetime", until));
                }
                if is_extended {
                    lists.extended.push(self.holder(pod, "it may still use its old, extended token", nominal_end));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use bonafide_proto::v1::{KsaHolders, KsaReissue};
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        claims::{Expiry, Named},
        record::Gap,
    };

    /// 1970-01-01T01:00:00Z.
    const CREATED: i64 = 3600;
    const SWITCHED: i64 = 10_000;
    const YEAR: i64 = 365 * 86_400;

    struct World {
        view: KsaView,
        tokens: Tokens,
        snapshot: Snapshot,
        renewed: HashSet<u64>,
    }

    fn pod(name: &str, spec: Value) -> Pod {
        let metadata = json!({
            "namespace": "n", "name": name, "uid": name, "creationTimestamp": "1970-01-01T01:00:00Z",
            "ownerReferences": [{ "uid": "set", "controller": true }],
        });
        let mut pod = json!({ "metadata": metadata, "spec": spec });
        pod["spec"]["nodeName"] = "node".into();
        serde_json::from_value(pod).unwrap()
    }

    fn names(list: &Option<KsaHolders>) -> Vec<&str> {
        list.iter().flat_map(|list| &list.named).map(|holder| &*holder.name).collect()
    }

    impl World {
        fn new() -> Self {
            let volumes =
                json!([{ "projected": { "sources": [{ "serviceAccountToken": { "expirationSeconds": 3607 } }] } }]);
            let accounts = vec![serde_json::from_value(json!({ "metadata": { "uid": "sa" } })).unwrap()];
            let reissue = Some(KsaReissue { since: SWITCHED, ..KsaReissue::default() });
            Self {
                view: KsaView { published_versions: vec![1, 2], signing_version: 2, reissue, ..KsaView::default() },
                tokens: Tokens::default(),
                snapshot: Snapshot {
                    pods: vec![pod("p", json!({ "volumes": volumes }))],
                    accounts,
                    secrets: Vec::new(),
                },
                renewed: HashSet::new(),
            }
        }

        fn sign(&mut self, version: u32, pod: Option<&str>, at: i64) {
            let named = |name: &str| Named { name: name.into(), uid: name.into() };
            let (namespace, audience, pod) = ("n".into(), "api".into(), pod.map(named));
            let grant = Grant { version, namespace, account: named("sa"), pod, audience, lifetime: DEFAULT_LIFETIME };
            self.tokens.grants.insert(grant.into(), Expiry { nominal: at + DEFAULT_LIFETIME, actual: at + YEAR });
        }

        fn at(&self, unix: i64) -> Findings<'_> {
            let Self { view, tokens, snapshot, renewed } = self;
            Inputs { view, tokens, snapshot, renewed, refusals: &HashMap::new(), unix }.survey()
        }

        /// How many are unrenewed, unexpired and extended.
        fn holding(&self, unix: i64) -> [usize; 3] {
            let survey = self.at(unix).survey;
            [survey.unrenewed, survey.unexpired, survey.extended].map(|list| names(&list).len())
        }
    }

    #[test]
    fn a_pod_holds_until_any_signer_has_renewed_its_token_and_the_nominal_lifetime_is_over() {
        let mut world = World::new();
        world.sign(1, Some("p"), 9000);
        world.sign(1, Some("gone"), 9000);
        assert_eq!([11_000, 90_000].map(|unix| world.holding(unix)), [[1, 0, 1]; 2]);

        let mut other = World::new();
        other.sign(2, Some("p"), 11_000);
        world.renewed.extend(other.at(11_000).renewed_here);
        assert_eq!([12_606, 12_607].map(|unix| world.holding(unix)), [[0, 1, 1], [0, 0, 1]]);
        world.snapshot.pods[0].has_ended = true;
        assert_eq!(world.holding(11_000), [0; 3]);
    }

    #[test]
    fn a_pod_from_before_the_adoption_or_a_gap_is_followed_by_its_specification() {
        let mut world = World::new();
        world.view.recorded_since = CREATED - 1;
        assert_eq!(world.holding(11_000), [0; 3]);
        world.view.recorded_since = 9000;
        assert_eq!(world.holding(11_000), [1, 0, 1]);
        world.sign(2, Some("p"), 11_000);
        assert_eq!([12_606, 12_607].map(|unix| world.holding(unix)), [[0, 1, 1], [0, 0, 1]]);

        let mut cut = World::new();
        cut.tokens.gaps.insert(1, Gap { signed_by: 9000, until: 16_200 });
        assert_eq!([16_199, 16_200].map(|unix| cut.holding(unix)), [[1, 1, 1], [1, 0, 1]]);
    }

    #[test]
    fn a_token_without_a_pod_holds_until_it_expires_or_its_account_goes() {
        let mut world = World::new();
        world.sign(1, None, 9000);
        world.sign(2, None, 11_000);
        assert_eq!(names(&world.at(8999 + YEAR).survey.unexpired), ["n/sa for api"]);
        assert_eq!(world.holding(9000 + YEAR), [0; 3]);
        world.snapshot.accounts.clear();
        assert_eq!(world.holding(11_000), [0; 3]);
    }

    #[test]
    fn the_readers_of_a_secret_are_named_and_only_those_that_cannot_reread_are_recreated() {
        let mut world = World::new();
        let volumes = json!([{ "name": "v", "secret": { "secretName": "s" } }]);
        let part = json!([{ "volumeMounts": [{ "name": "v", "subPath": "token" }] }]);
        world.snapshot.pods = vec![
            pod("env", json!({ "containers": [{ "env": [{ "valueFrom": { "secretKeyRef": { "name": "s" } } }] }] })),
            pod("from", json!({ "initContainers": [{ "envFrom": [{ "secretRef": { "name": "s" } }] }] })),
            pod("mount", json!({ "volumes": volumes })),
            pod("other", json!({ "volumes": [{ "secret": { "secretName": "t" } }] })),
            pod("part", json!({ "volumes": volumes, "containers": part })),
        ];
        let secret = json!({ "metadata": { "namespace": "n", "name": "s" }, "data": { "token": "b2xk" } });
        world.snapshot.secrets = vec![serde_json::from_value(secret).unwrap()];
        world.view.reissue = Some(KsaReissue { since: SWITCHED, recreate_pods: true, ..KsaReissue::default() });
        let before = world.at(11_000);
        assert_eq!(names(&before.survey.secret_readers), ["n/env", "n/from", "n/mount", "n/part"]);
        assert_eq!((names(&before.survey.unrenewed), before.outdated.len()), (vec!["n/s"], 0));

        world.snapshot.secrets[0].metadata.annotations.reissued_at = "11000".into();
        assert_eq!(world.at(11_001).outdated, ["env", "from", "part"].into());
    }
}
