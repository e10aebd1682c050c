//! JWT-SVIDs: the cache, and getting new ones from the server.

use std::{collections::HashMap, sync::Arc, time::Duration};

use aws_lc_rs::digest;
use bonafide_client::Lifetime;
use bonafide_core::{CredentialName, Entry, Now, Stamp, Trust, jws};
use bonafide_proto::v1::{SignJwtRequest, Subject};
use bonafide_tls::clock;
use tokio::sync::watch;
use tonic::{Code, Status};

use crate::{
    agent::Agent,
    entries::Entries,
    fair::{FairCache, Owner},
};

const CACHE_BYTES: usize = 8 << 20;
/// Refreshing starts no more calls while this many are under way.
const MAX_REFRESHING: usize = 1024;
/// For the wait for a turn and the call together.
const PATIENCE: Duration = Duration::from_secs(10);

type Key = [u8; 32];
/// `Aborted` means that the server knows the entry otherwise than we do, so an update is on its way.
type Outcome = Result<String, Status>;

/// One entry's token for one set of audiences.
#[derive(Clone)]
pub struct Wish {
    pub entry: Arc<Entry>,
    audiences: Arc<[String]>,
    key: Key,
}

impl Wish {
    /// `audiences` are sorted, without repeats.
    pub fn new(entry: Arc<Entry>, audiences: Arc<[String]>) -> Self {
        let revision = entry.revision.to_be_bytes();
        let key = key_of([entry.id.as_bytes(), &revision].into_iter().chain(audiences.iter().map(String::as_bytes)));
        Self { entry, audiences, key }
    }
}

/// A hash that tells lists apart whatever their items contain.
pub fn key_of<'a>(items: impl IntoIterator<Item = &'a [u8]>) -> Key {
    let (mut context, mut key) = (digest::Context::new(&digest::SHA256), [0; 32]);
    for item in items {
        context.update(&item.len().to_be_bytes());
        context.update(item);
    }
    key.copy_from_slice(context.finish().as_ref());
    key
}

struct Token {
    text: String,
    wish: Wish,
    stamp: Stamp,
    name: CredentialName,
    key_id: String,
    lifetime: Lifetime,
    /// Whether a caller has had this very token.
    asked: bool,
}

impl Token {
    fn is_revoked(&self, trust: &Trust) -> bool {
        trust.local.revocations.covers(&self.wish.entry.spiffe_id, self.stamp, self.name)
    }

    fn is_good(&self, trust: &Trust, now: Now) -> bool {
        !self.lifetime.is_over(now)
            && !self.is_revoked(trust)
            && trust.local.bundle.jwt_authority(&self.key_id).is_some()
    }
}

pub struct Tokens {
    cache: FairCache<Token>,
    signing: HashMap<Key, watch::Receiver<Option<Outcome>>>,
    /// The revision since which the domain's present key has signed.
    key_since: u64,
    /// False once a sweep has found no token that predates it.
    is_reissuing: bool,
}

impl Default for Tokens {
    fn default() -> Self {
        Self { cache: FairCache::new(CACHE_BYTES), signing: HashMap::new(), key_since: 0, is_reissuing: false }
    }
}

impl Tokens {
    pub fn count(&self) -> usize {
        self.cache.count()
    }

    pub fn forget(&mut self, entry: &Arc<str>) {
        self.cache.forget(entry);
    }

    /// Has the next sweeps replace the tokens of an earlier key.
    pub fn reissue(&mut self, key_since: u64) {
        self.is_reissuing |= std::mem::replace(&mut self.key_since, key_since) != key_since && self.count() > 0;
    }

    pub fn is_reissuing(&self) -> bool {
        self.is_reissuing
    }

    pub fn cached(&mut self, wish: &Wish, trust: &Trust, now: Now) -> Option<String> {
        let token = self.cache.get(&wish.entry.id, &wish.key).filter(|token| token.is_good(trust, now))?;
        token.asked = true;
        Some(token.text.clone())
    }

    /// Drops what is no longer good and refreshes what is due, so that no caller waits for a token that it had before.
    pub fn sweep(&mut self, agent: &Arc<Agent>, trust: &Trust, now: Now) {
        let (mut due, is_connected) = (Vec::new(), agent.link.is_connected());
        self.is_reissuing = false;
        self.cache.retain(|token| {
            let (is_good, is_outdated) = (token.is_good(trust, now), token.stamp.revision < self.key_since);
            let is_due = is_outdated || token.lifetime.is_due(now);
            due.extend((is_good && is_connected && is_due).then(|| token.wish.clone()));
            self.is_reissuing |= is_good && is_outdated;
            is_good
        });
        for wish in due {
            if self.signing.len() < MAX_REFRESHING {
                self.share(agent, wish, Owner::AGENT);
            }
        }
    }

    /// A token that nobody has asked for since its last refresh is given up. That waits until the server has answered
    /// once more, so that an outage never costs a good token.
    fn keep(&mut self, token: Token) {
        let Wish { entry, audiences, key } = token.wish.clone();
        let replaced = self.cache.remove(&entry.id, &key);
        if token.asked || replaced.is_some_and(|replaced| replaced.asked) {
            let bytes = token.text.len() + audiences.iter().map(String::len).sum::<usize>();
            self.cache.insert(&entry.id, key, token, bytes);
        }
    }

    /// Joins the call for this wish, or starts it. It runs on even if its first caller hangs up.
    fn share(&mut self, agent: &Arc<Agent>, wish: Wish, owner: Owner) -> watch::Receiver<Option<Outcome>> {
        let start = |agent: Arc<Agent>| {
            let (announce, outcome) = watch::channel(None);
            let wish = wish.clone();
            tokio::spawn(async move {
                // Boxed, since a spawn copies its future several times.
                let outcome = Box::pin(sign(&agent, &wish, owner)).await;
                agent.state.lock().jwt.signing.remove(&wish.key);
                announce.send_replace(Some(outcome));
            });
            outcome
        };
        self.signing.entry(wish.key).or_insert_with(|| start(agent.clone())).clone()
    }
}

/// A token from the server. Concurrent callers share one call, unless each must have a token of its own.
pub async fn fetch(agent: &Arc<Agent>, wish: &Wish, owner: Owner) -> Outcome {
    if wish.entry.unique_jwt {
        // Boxed, so that the usual case doesn't carry its size.
        return Box::pin(sign(agent, wish, owner)).await;
    }
    let mut outcome = agent.state.lock().jwt.share(agent, wish.clone(), owner);
    let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
    outcome.unwrap_or_else(|| Err(Status::unavailable("the agent is stopping")))
}

async fn sign(agent: &Agent, wish: &Wish, owner: Owner) -> Outcome {
    let entry = &wish.entry;
    let call = async {
        let _turn = agent.jwt_turns.take(owner).await?;
        let subject = Some(Subject { entry_id: (*entry.id).into(), workload: Vec::new() });
        agent.link.sign_jwt(SignJwtRequest { subject, audiences: wish.audiences.to_vec() }).await
    };
    let late = |_| Err(Status::unavailable("the server is too slow"));
    let asked = std::time::Instant::now();
    let answer = tokio::time::timeout(PATIENCE, call).await.unwrap_or_else(late);
    agent.metrics.time_signing("jwt", asked);
    agent.metrics.count_signing("jwt", answer.is_ok());
    let answer = answer.map_err(|status| match status.code() {
        Code::NotFound => Status::aborted(status.message()),
        Code::InvalidArgument | Code::PermissionDenied | Code::ResourceExhausted => {
            Status::new(status.code(), status.message())
        }
        _ => Status::unavailable(format!("can't get a JWT-SVID: {}", status.message())),
    })?;

    let (mut state, now) = (agent.state.lock(), clock::now());
    let token = Token {
        wish: wish.clone(),
        stamp: Stamp { revision: answer.stamp_revision, node: answer.stamp_node },
        name: CredentialName::Token(jws::fingerprint(&answer.token)),
        key_id: answer.key_id,
        lifetime: Lifetime::new(answer.issued_at, answer.expires_at, now),
        asked: owner != Owner::AGENT,
        text: answer.token,
    };
    // A key that we don't know yet may be newer than our bundle, but not if the token predates the present key.
    let has_lost_its_key = |trust: &Trust| {
        token.stamp.revision < state.jwt.key_since && trust.local.bundle.jwt_authority(&token.key_id).is_none()
    };
    let is_revoked = state.trust.as_ref().is_some_and(|trust| token.is_revoked(trust) || has_lost_its_key(trust));
    if is_revoked || answer.entry_revision != entry.revision || !is_current(&state.entries, entry) {
        return Err(Status::aborted("the entry changed while its token was signed"));
    }
    if token.lifetime.is_over(now) {
        return Err(Status::unavailable(
            "a new token has already expired: compare this machine's clock with the server's",
        ));
    }
    let text = token.text.clone();
    if !entry.unique_jwt {
        state.jwt.keep(token);
    }
    Ok(text)
}

fn is_current(entries: &Entries, entry: &Entry) -> bool {
    // A template's instance changes with its namespace's labels, at the same revision.
    entries.get(&entry.id).is_some_and(|held| **held == *entry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_separator_makes_two_lists_one_key() {
        let key = |items: &[&str]| key_of(items.iter().map(|item| item.as_bytes()));
        let keys = [key(&["a", "b"]), key(&["ab"]), key(&["a,b"]), key(&["a\0b"]), key(&["a", "", "b"]), key(&["a"])];
        assert_eq!(keys.iter().collect::<std::collections::HashSet<_>>().len(), keys.len());
    }

    #[test]
    fn each_hit_is_checked_against_revocations_without_waiting_for_a_sweep() {
        use bonafide_core::{Bundle, JwtAuthority, PublicKey, Revocation, Target};

        let key = PublicKey::from_spki(&bonafide_tls::PrivateKey::generate().unwrap().spki()).unwrap();
        let jwt_authorities = vec![JwtAuthority { key_id: "k".into(), key, expires_at: None, stamping: true }];
        let trust = Trust::of_bundle("a.test".parse().unwrap(), Bundle { jwt_authorities, ..Bundle::default() }.into());
        let wish = Wish::new(crate::entries::tests::entry("web", &[]).into(), ["api".to_owned()].into());
        let (mut tokens, now, name) = (Tokens::default(), clock::now(), CredentialName::Token(jws::fingerprint("t")));
        tokens.keep(Token {
            text: "t".into(),
            wish: wish.clone(),
            stamp: Stamp { revision: 1, node: 7 },
            name,
            key_id: "k".into(),
            lifetime: Lifetime::new(now.unix(), now.unix() + 300, now),
            asked: true,
        });
        for target in [Target::Id(wish.entry.spiffe_id.clone()), Target::Node(7), Target::Credential(name)] {
            let mut later = trust.clone();
            later.local.revocations = Arc::new([Revocation { target, revision: 2 }].into_iter().collect());
            assert_eq!([&trust, &later].map(|trust| tokens.cached(&wish, trust, now)), [Some("t".to_owned()), None]);
        }
    }
}
