//! Validating, setting, rolling back and removing policies.

use std::{collections::BTreeSet, sync::Arc};

use bonafide_core::entry::check_audience;
use bonafide_policy::Policy;
use bonafide_proto::v1;
use tokio::sync::Semaphore;
use tonic::Status;

use crate::{
    log::Write,
    state::{PolicyHead, PolicyVersion, State, version_key},
};

const KEPT_VERSIONS: usize = 20;
const MAX_AUDIENCES: usize = 100_000;
/// For all active and shadow versions together, since one node may need them all in one message.
const MAX_BYTES_IN_USE: usize = 64 << 20;

/// Text that has passed validation, and its place.
pub struct ValidPolicy {
    pub audience: String,
    pub shadow: bool,
    text: Arc<str>,
}

impl ValidPolicy {
    pub async fn new(v1::SetPolicyRequest { audience, text, shadow }: v1::SetPolicyRequest) -> Result<Self, Status> {
        /// One at a time, so that validation takes one core at most.
        static TURN: Semaphore = Semaphore::const_new(1);
        check_audience(&audience).map_err(|error| Status::invalid_argument(error.0))?;
        let turn = TURN.acquire().await;
        let validation = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            Policy::validate(&text).and_then(|_| Policy::normalize(&text))
        });
        let text = validation.await.map_err(|_| Status::unavailable("the server is shutting down"))?;
        Ok(Self { audience, shadow, text: text.map_err(|error| Status::invalid_argument(error.to_string()))?.into() })
    }

    /// If that text is in that place already, it has passed once, and a large one takes long to validate.
    pub fn in_use(state: &State, request: &v1::SetPolicyRequest) -> Option<Self> {
        let text = state.policy_text(&request.audience, request.shadow)?.text;
        (*text == *request.text).then(|| Self { audience: request.audience.clone(), shadow: request.shadow, text })
    }

    pub fn text(&self) -> &str {
        &self.text
    }
}

fn head(write: &Write<'_>, audience: &str) -> PolicyHead {
    let empty = || PolicyHead { audience: audience.into(), ..PolicyHead::default() };
    write.get(audience).map_or_else(empty, Arc::unwrap_or_clone)
}

fn text_of(write: &Write<'_>, audience: &str, version: u64) -> Option<Arc<str>> {
    write.get::<PolicyVersion>(&version_key(audience, version)).map(|version| version.text.clone())
}

pub fn no_policy(audience: &str, shadow: bool) -> Status {
    Status::not_found(format!("the audience {audience} has no {}policy", if shadow { "shadow " } else { "" }))
}

pub fn not_kept(audience: &str, version: u64) -> Status {
    Status::not_found(format!("the policy of {audience} has no version {version}; `policy history` lists those kept"))
}

fn put_in_use(head: &mut PolicyHead, shadow: bool, version: Option<u64>) {
    if shadow {
        head.shadow = version;
    } else {
        head.previous = std::mem::replace(&mut head.active, version).or(head.previous);
    }
}

/// False if that text is in that place already.
fn add_version(write: &mut Write<'_>, action: &'static str, policy: ValidPolicy, copy_of: Option<u64>) -> bool {
    let ValidPolicy { audience, shadow, text } = policy;
    let mut head = head(write, &audience);
    if head.in_use(shadow).and_then(|version| text_of(write, &audience, version)).is_some_and(|old| old == text) {
        return false;
    }
    let version = head.kept.last().map_or(1, |last| last + 1);
    head.kept.push(version);
    put_in_use(&mut head, shadow, Some(version));
    let needed = [head.active, head.shadow, head.previous];
    if head.kept.len() > KEPT_VERSIONS
        && let Some(oldest) = head.kept.iter().position(|kept| !needed.contains(&Some(*kept)))
    {
        write.delete::<PolicyVersion>(&version_key(&audience, head.kept.remove(oldest)));
    }
    let (created_at, actor) = (write.now.unix(), write.actor.clone());
    write.put_audited(action, &head.audience, PolicyVersion { audience, version, created_at, actor, copy_of, text });
    write.put(head);
    true
}

/// False if nothing changes. Call [`check_room`] after the last one of a write.
pub fn set(write: &mut Write<'_>, policy: ValidPolicy) -> bool {
    add_version(write, if policy.shadow { "policy.shadow" } else { "policy.set" }, policy, None)
}

/// False if that version's text is the active one.
pub fn roll_back(write: &mut Write<'_>, audience: &str, to: Option<u64>) -> Result<bool, Status> {
    let version = to.or(head(write, audience).previous).ok_or_else(|| {
        Status::failed_precondition(format!("no earlier version of the policy of {audience} has been active"))
    })?;
    let text = text_of(write, audience, version).ok_or_else(|| not_kept(audience, version))?;
    let policy = ValidPolicy { audience: audience.into(), shadow: false, text };
    Ok(add_version(write, "policy.rollback", policy, Some(version)))
}

pub fn promote(write: &mut Write<'_>, audience: &str) -> Result<(), Status> {
    let mut head = head(write, audience);
    let version = head.shadow.take().ok_or_else(|| no_policy(audience, true))?;
    put_in_use(&mut head, false, Some(version));
    write.put_audited("policy.promote", audience, head);
    Ok(())
}

/// Takes the active or the shadow version out of use. False if there is none.
pub fn remove(write: &mut Write<'_>, audience: &str, shadow: bool) -> bool {
    let mut head = head(write, audience);
    let was_there = head.in_use(shadow).is_some();
    if was_there {
        put_in_use(&mut head, shadow, None);
        write.put_audited(if shadow { "policy.drop_shadow" } else { "policy.remove" }, audience, head);
    }
    was_there
}

/// Checks the domain's limits, after a write has set the policies of `written`.
pub fn check_room<'a>(
    write: &Write<'_>,
    state: &'a State,
    written: impl IntoIterator<Item = &'a str>,
) -> Result<(), Status> {
    let written: BTreeSet<_> = written.into_iter().collect();
    let new = written.iter().filter(|name| !state.policies.contains_key(**name)).count();
    if state.policies.len() + new > MAX_AUDIENCES {
        return Err(Status::resource_exhausted(format!("a domain has policies for at most {MAX_AUDIENCES} audiences")));
    }
    let bytes = |head: Arc<PolicyHead>| -> usize {
        let texts = head.active.iter().chain(&head.shadow).filter_map(|one| text_of(write, &head.audience, *one));
        texts.map(|text| text.len()).sum()
    };
    let of_others = state.all_policy_bytes - written.iter().map(|name| state.policy_bytes(name)).sum::<usize>();
    if of_others + written.into_iter().filter_map(|name| write.get(name)).map(bytes).sum::<usize>() > MAX_BYTES_IN_USE {
        return Err(Status::resource_exhausted("a domain's active and shadow policies take at most 64 MiB together"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bonafide_core::Bounds;
    use bonafide_store::Store;

    use super::*;
    use crate::log::Log;

    #[tokio::test]
    async fn a_domain_has_policies_for_100000_audiences() {
        let (directory, removed) = (tempfile::tempdir().unwrap(), Arc::new(PolicyHead::default()));
        let mut state = State::new("a.test".parse().unwrap(), Bounds::default());
        state.policies = (1..100_000).map(|number| (format!("{number:05}").into(), removed.clone())).collect();
        let log = Log::open(Store::open(&directory.path().join("store")).unwrap(), state).unwrap();
        for (audience, shadow, refusal) in
            [("last", false, None), ("more", false, Some(tonic::Code::ResourceExhausted)), ("last", true, None)]
        {
            let write = log.write_alone("test", move |write, state| {
                set(write, ValidPolicy { audience: audience.into(), shadow, text: "".into() });
                check_room(write, state, [audience])
            });
            assert_eq!(write.await.err().map(|status| status.code()), refusal, "{audience}");
        }
    }
}
