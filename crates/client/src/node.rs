//! A node's life: connect, prove who it is, follow, and do the right thing when that ends.

mod checkup;

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use bonafide_attest::Source;
use bonafide_core::{SpiffeId, x509::Leaf};
use bonafide_proto::{
    invite::{ADDRESS_LIST, Invite, is_address_list},
    v1::RenewRequest,
};
use bonafide_runtime::config::Usage;
use bonafide_tls::{Identity, PrivateKey, clock};
pub use checkup::measure_skew;
use parking_lot::Mutex;

use crate::{
    Follower, Lifetime, Link, VERSION, backoff,
    connect::{Connection, Roots},
    evidence::{self, JoinToken},
    failure::{Failure, PATIENCE, within},
    follow::{Received, Updates},
    home::Home,
    link::{Route, client},
    progress::Progress,
    rotation::Reissue,
    scout::Scout,
    servers::{Servers, first},
    session::{Dialler, Session},
};

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// Timers don't count a suspend or see the wall clock jump, so no wait is longer than this.
const RECHECK: Duration = Duration::from_secs(1);
/// A connection that lasted this long ends a run of failures.
const STEADY: Duration = Duration::from_secs(1);

pub struct Node {
    home: Home,
    /// Until it is spent.
    token: Option<String>,
    evidence: Option<Arc<dyn Source>>,
    /// Whether a server has accepted the present key.
    key_was_accepted: bool,
    svid: Option<Svid>,
    servers: Servers,
    roots: Roots,
    progress: Mutex<Progress>,
    scout: Scout,
    link: Link,
    /// The trouble that was logged last, so that a long outage is logged once.
    reported: String,
}

#[derive(Clone)]
struct Svid {
    id: SpiffeId,
    identity: Identity,
    lifetime: Lifetime,
    /// The revision in its stamp.
    revision: u64,
}

impl Node {
    /// Locks `data_dir`. An invite is needed until the node has joined.
    pub fn open(data_dir: &Path, invite: Option<Invite>, evidence: Option<Arc<dyn Source>>) -> anyhow::Result<Self> {
        Self::at(Home::open(data_dir, invite.as_ref())?, invite, evidence)
    }

    fn at(home: Home, invite: Option<Invite>, evidence: Option<Arc<dyn Source>>) -> anyhow::Result<Self> {
        let token = invite.and_then(|invite| invite.token);
        if !home.key_is_saved() && token.is_none() {
            let missing =
                "the invite holds no token, so --node-attestor, or --x509pop-cert and --x509pop-key, are required";
            evidence.as_ref().context(missing)?.check()?;
        }
        Ok(Self {
            key_was_accepted: home.has_joined(),
            servers: Servers::new(home.address(), home.key().spki()),
            home,
            token,
            evidence,
            svid: None,
            roots: Roots::default(),
            progress: Mutex::default(),
            scout: Scout::default(),
            link: Link::default(),
            reported: String::new(),
        })
    }

    /// Uses the addresses of `--servers`, if any, in place of the invite's. They are not saved.
    pub fn with_servers(mut self, addresses: Option<&str>) -> anyhow::Result<Self> {
        if let Some(addresses) = addresses {
            ensure!(is_address_list(addresses), Usage(format!("--servers {ADDRESS_LIST}")));
            self.servers = Servers::new(addresses, self.home.key().spki());
        }
        Ok(self)
    }

    pub fn link(&self) -> Link {
        self.link.clone()
    }

    /// Follows the server through any outage. Returns only when the node can't go on without an operator.
    pub async fn run(mut self, follower: &impl Follower) -> anyhow::Error {
        let link = self.link();
        tokio::select! {
            error = self.keep_following(follower) => error,
            never = link.report_outages(|| follower.disconnected()) => match never {},
        }
    }

    async fn keep_following(&mut self, follower: &impl Follower) -> anyhow::Error {
        let mut failures = 0u32;
        loop {
            let started = clock::uptime();
            let Err(failure) = self.follow_one_server_after_another(follower).await;
            self.servers.set_all_failed(!self.link.is_connected());
            if self.link.is_connected() {
                self.link.lose();
                self.scout.note_outage();
                if clock::uptime().since(started) >= STEADY {
                    failures = 0;
                }
            }
            match failure {
                Failure::Outage(cause) => self.report("can't follow the server; trying again", cause),
                Failure::Lapsed => self.svid = None,
                Failure::NotAttested => self.withdraw(follower),
                Failure::Revoked => {
                    self.withdraw(follower);
                    self.report("serving no identity until the revocation is lifted", "this node is revoked".into());
                }
                Failure::Fatal(error) => {
                    self.withdraw(follower);
                    return error;
                }
            }
            let cap = self.progress.lock().heartbeat().map_or(LONGEST_BACKOFF, |cap| cap.min(LONGEST_BACKOFF));
            tokio::time::sleep(backoff(failures, cap)).await;
            failures = failures.saturating_add(1);
        }
    }

    fn withdraw(&mut self, follower: &impl Follower) {
        self.svid = None;
        let progress = self.progress.get_mut();
        progress.forget_entries();
        if progress.revision > 0 {
            follower.withdraw();
        }
    }

    fn report(&mut self, message: &str, cause: String) {
        if self.reported != cause {
            tracing::warn!(server = self.servers.names(), reason = cause.as_str(), "{message}");
            self.reported = cause;
        }
    }

    /// Ends when a connection is lost before another is ready.
    async fn follow_one_server_after_another(&mut self, follower: &impl Follower) -> Result<Infallible, Failure> {
        let mut session = Box::pin(self.connect(follower)).await?;
        loop {
            let server = session.connection.server.clone();
            session = self.follow(session, follower).await.inspect_err(|_| self.servers.note_failure(&server))?;
        }
    }

    async fn connect(&mut self, follower: &impl Follower) -> Result<Session, Failure> {
        if let Some(svid) = self.svid.as_ref().filter(|svid| !svid.lifetime.is_over(clock::now())) {
            let Self { home, servers, roots, progress, .. } = &*self;
            let outcome = Dialler { home, servers, roots, progress }.any(&svid.identity).await;
            if matches!(outcome, Ok(_) | Err(Failure::Outage(_))) {
                return outcome;
            }
            // The key alone gets either a new SVID or a reason.
        }
        let connect = |server| self.roots.connect(&self.home, server, None);
        let connection = first(self.servers.likeliest().await?, connect).await?;
        let server = connection.server.clone();
        let session = async {
            self.svid = Some(self.authenticate(&connection, follower).await?);
            self.key_was_accepted = true;
            self.home.save_as_joined().map_err(Failure::Fatal)?;
            Session::over(connection, &self.progress).await
        };
        session.await.inspect_err(|_| self.servers.note_failure(&server))
    }

    /// Renews before it joins, so that a lost answer or a spent invite in the environment strands nobody.
    async fn authenticate(&mut self, connection: &Connection, follower: &impl Follower) -> Result<Svid, Failure> {
        if self.home.key_is_saved() {
            match renew(connection, None, self.home.key()).await {
                Err(Failure::NotAttested) => self.withdraw(follower),
                Ok(svid) if self.token.is_some() && !self.key_was_accepted => {
                    tracing::info!(node = %svid.id, "this directory has joined already, so the invite's token is not used");
                    return Ok(svid);
                }
                other => return other,
            }
        }
        let evidence = self.prepare_to_join().map_err(Failure::Fatal)?;
        let chain =
            evidence::attest(&*evidence, connection.channel.clone(), self.home.domain(), self.home.key()).await?;
        self.token = None;
        let svid = Svid::new(chain, self.home.key())?;
        tracing::info!(node = %svid.id, "joined");
        Ok(svid)
    }

    fn prepare_to_join(&mut self) -> anyhow::Result<Arc<dyn Source>> {
        let evidence = match &self.token {
            Some(token) => Some(Arc::new(JoinToken(token.clone())) as _),
            None => self.evidence.clone(),
        };
        let evidence = evidence.context(
            "the server doesn't know this node: it was evicted, was away for over 90 days or never joined; \
             get a new invite with `bonafide node invite` and pass it with --join",
        )?;
        // A key may have been evicted because it leaked, so joining again must not revive it.
        if std::mem::take(&mut self.key_was_accepted) {
            self.home.replace_key()?;
        }
        self.home.save()?;
        Ok(evidence)
    }

    /// Returns the session to go on with, if a better one is found.
    async fn follow(&mut self, session: Session, follower: &impl Follower) -> Result<Session, Failure> {
        let Self { home, servers, roots, progress, scout, link, .. } = self;
        let Session { connection, mut updates, first, .. } = session;
        let svid = Mutex::new(self.svid.clone().ok_or(Failure::Lapsed)?);
        let (node, route) = (svid.lock().id.clone(), Route::new(connection.channel.clone()));
        let dialler = Dialler { home, servers, roots, progress };
        let own_stamp = || svid.lock().revision;
        let reissue = Reissue { home: dialler.home, follower, own_stamp, news: Default::default() };
        let confirmer = updates.confirmer();

        let apply = |mut received: Received, updates: &Updates| {
            let update = &received.update;
            if !node.is_in(&update.trust.domain) || !dialler.roots.advance(&update.trust.local.bundle) {
                return Err(Failure::outage("the server sent an older bundle, or another domain's"));
            }
            if update.is_first {
                link.set(route.clone());
                let (server, revision, entries) = (connection.server.address, update.revision, update.entries.len());
                tracing::info!(%node, %server, revision, entries, resumed = !update.replace, "following the server");
            }
            if received.store_is_lost {
                route.failing.notify_one();
            }
            let sent_at = update.server_unix_millis;
            dialler.progress.lock().note(&mut received);
            reissue.note(&received.update.keys);
            follower.apply(received.update);
            if !received.is_routine {
                updates.confirm(sent_at, reissue.is_pending());
            }
            Ok(())
        };
        apply(first, &updates)?;
        self.reported.clear();
        let apply_all = async {
            loop {
                if let Err(failure) = updates.next().await.and_then(|received| apply(received, &updates)) {
                    break failure;
                }
            }
        };
        let better = scout.find(&dialler, (&connection.server, &route), || svid.lock().identity.clone());
        let outcome = tokio::select! {
            failure = apply_all => Err(failure),
            Err(failure) = keep_renewed(&svid, (&connection, &route), dialler.home.key(), link) => Err(failure),
            never = Box::pin(reissue.run(&connection.channel, link, confirmer)) => match never {},
            better = Box::pin(better) => Ok(better),
        };
        self.svid = Some(svid.into_inner());
        outcome
    }
}

impl Svid {
    fn new(chain: Vec<Vec<u8>>, key: &PrivateKey) -> Result<Self, Failure> {
        let read = || {
            let leaf = Leaf::parse(chain.first().context("it is empty")?)?;
            ensure!(leaf.id.is_reserved(), "it names {}", leaf.id);
            let identity = key.identity(chain.into_iter().map(Into::into).collect())?;
            let (lifetime, revision) = (Lifetime::of_certificate(&leaf, clock::now()), leaf.serial.stamp().revision);
            Ok(Self { lifetime, revision, id: leaf.id, identity })
        };
        read().map_err(|error| Failure::Outage(format!("the node's new SVID is unusable: {error}")))
    }
}

/// Renews on the connection that follows, so that no call or update is lost to a reconnect.
async fn keep_renewed(
    svid: &Mutex<Svid>,
    (connection, route): (&Connection, &Route),
    key: &PrivateKey,
    link: &Link,
) -> Result<Infallible, Failure> {
    loop {
        let lifetime = svid.lock().lifetime;
        while !lifetime.is_due(clock::now()) {
            let wait = lifetime.until_due(clock::now()).min(RECHECK);
            if tokio::time::timeout(wait, link.refused.notified()).await.is_ok() {
                break;
            }
        }
        let mut failures = 0u32;
        let renewed = loop {
            match renew(connection, Some(route), key).await {
                // A server that can't sign may still send revocations, so the connection stays until there is a better.
                Err(Failure::Outage(cause)) if failures == 0 => {
                    tracing::warn!(reason = cause.as_str(), "can't renew the node's SVID; trying again");
                }
                Err(Failure::Outage(_)) => {}
                other => break other?,
            }
            tokio::time::sleep(backoff(failures, LONGEST_BACKOFF)).await;
            failures = failures.saturating_add(1);
        };
        tracing::debug!(node = %renewed.id, "renewed the node's SVID");
        *svid.lock() = renewed;
        // However many calls are refused, they cause no stream of renewals.
        tokio::time::sleep(RECHECK).await;
    }
}

async fn renew(connection: &Connection, route: Option<&Route>, key: &PrivateKey) -> Result<Svid, Failure> {
    let proof = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.pkcs8())
        .ok()
        .and_then(|pair| pair.sign(&SystemRandom::new(), &connection.binding).ok())
        .ok_or_else(|| Failure::Fatal(anyhow!("the node key is not a usable P-256 key")))?;
    let request = RenewRequest { node_key: key.spki(), proof: proof.as_ref().into(), agent_version: VERSION.into() };
    let mut client = client(connection.channel.clone());
    let answer = match route {
        Some(route) => route.watch(client.renew(request)).await?,
        None => within(PATIENCE, client.renew(request)).await?,
    };
    Svid::new(answer.into_inner().chain, key)
}
