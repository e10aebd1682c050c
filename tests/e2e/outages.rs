//! Fresh, stale and expired, whichever link is cut.
//!
//! A bound is a promise about time, so these tests probe at the very moment that it ends. A busy machine can only make
//! the probe late, and so never fails them.

use std::time::Duration;

use bonafide_testkit::*;
use bonafide_workload::{Freshness, LiveTrust, Refusal};
use tokio::time::{Instant, sleep_until};

use crate::federation::{kit::*, stand_in::get};

const BOUNDS: &str = "--revocation-bound 2s --max-stale 6s";
const BOUND: Duration = Duration::from_secs(2);
const MAX_STALE: Duration = Duration::from_secs(6);
/// Each hop rounds ages to a millisecond.
const ROUNDING: Duration = Duration::from_millis(10);

/// A receiver in `a.test`, and a caller's token from `b.test`. Each link between the two can be cut.
struct Chain {
    partner: Server,
    partner_link: Relay,
    server: Server,
    server_link: Relay,
    agent: Agent,
    trust: LiveTrust,
    token: String,
}

impl Chain {
    async fn start() -> Self {
        let (partner, server) = tokio::join!(federating("b.test", BOUNDS), Server::start("a.test", BOUNDS));
        let partner_link = Relay::to(partner.federation_address()).await;
        federate(&server, &partner, &format!("--url https://{}/", partner_link.address())).await;
        server.create_entry("/app", "/node", "--federates-with b.test").await;
        let (agent, server_link) = server.relayed_agent("/node").await;
        agent.wait_for_svid("spiffe://a.test/app").await;
        let (trust, token) = (live_trust(&agent).await, mint(&partner, "/app").await);
        Self { partner, partner_link, server, server_link, agent, trust, token }
    }

    fn verdict(&self) -> Result<Freshness, Refusal> {
        self.trust.verify_jwt(&self.token, API).map(|peer| peer.freshness())
    }

    /// Gives a moment at or after which trust was fresh.
    async fn wait_until_fresh(&self) -> Instant {
        wait_until_accepted(&self.agent, &self.token).await;
        let fresh = async || Some(Instant::now()).filter(|_| self.verdict() == Ok(Freshness::Fresh));
        eventually("trust is fresh", fresh).await
    }

    /// Follows trust from a cut that was just made until it has expired. The agent is asked too, if it can answer.
    async fn ages(&self, was_fresh: Instant, agent_answers: bool) {
        let cut = Instant::now() + ROUNDING;
        sleep_until(cut + BOUND).await;
        let verdict = self.verdict();
        assert_ne!(verdict, Ok(Freshness::Fresh));
        if Instant::now() < was_fresh + (MAX_STALE - BOUND) {
            assert_eq!(verdict, Ok(Freshness::Stale), "low-risk calls go on");
        }
        if agent_answers {
            assert_refused(self.agent.validate_jwt(&self.token, API).await, "it was not confirmed within");
        }

        sleep_until(cut + MAX_STALE).await;
        assert_eq!(self.verdict(), Err(Refusal::TrustExpired("b.test".parse().unwrap())));
        if agent_answers {
            assert_refused(self.agent.validate_jwt(&self.token, API).await, "trust in b.test has expired");
            eventually("the bundle is withdrawn", async || !serves_bundle(&self.agent, "b.test").await).await;
            assert_eq!(
                self.agent.metric(r#"bonafide_agent_trust_state{trust_domain="b.test",state="expired"}"#).await,
                1.0
            );
        }
    }

    async fn recovers(&self) {
        self.wait_until_fresh().await;
        eventually("the bundle returns", async || serves_bundle(&self.agent, "b.test").await).await;
    }
}

async fn partner_to_server() {
    let chain = Chain::start().await;
    let (own_token, revoked) = (mint(&chain.server, "/app").await, mint(&chain.partner, "/revoked").await);
    let was_fresh = chain.wait_until_fresh().await;
    chain.partner_link.reset();
    chain.ages(was_fresh, true).await;
    let edge = edge(&chain.server, "b.test").await;
    assert!(edge["state"] == "expired" && edge["last_error"].is_string(), "{edge}");
    assert!(chain.server.admin("status").ok().await.contains("Trust in b.test is expired"));
    wait_until_accepted(&chain.agent, &own_token).await;

    chain.partner.admin("revoke id spiffe://b.test/revoked").ok().await;
    chain.partner_link.restore();
    chain.recovers().await;
    assert_refused(chain.agent.validate_jwt(&revoked, API).await, "is revoked");
}

async fn server_to_agent() {
    let chain = Chain::start().await;
    let was_fresh = chain.wait_until_fresh().await;
    chain.server_link.stall();
    chain.ages(was_fresh, true).await;
    eventually("the agent is not ready", async || !chain.agent.is_ready().await).await;
    chain.server_link.restore();
    chain.recovers().await;
}

async fn agent_to_receiver() {
    let chain = Chain::start().await;
    let was_fresh = chain.wait_until_fresh().await;
    chain.agent.pause().await;
    chain.ages(was_fresh, false).await;
    chain.agent.resume();
    chain.recovers().await;
}

async fn partner_to_its_store() {
    let chain = Chain::start().await;
    let store = rusqlite::Connection::open(chain.partner.data_dir().join("store/bonafide.sqlite")).unwrap();
    store.busy_timeout(Duration::ZERO).unwrap();
    let was_fresh = chain.wait_until_fresh().await;
    eventually("the test has the write lock", async || store.execute_batch("BEGIN IMMEDIATE")).await;
    chain.ages(was_fresh, true).await;
    assert_refused(try_mint(&chain.partner, "/app").await, "signs nothing");
    for path in ["/", "/keys"] {
        assert_eq!(get(chain.partner.federation_address(), path).await.status, 503);
    }
    assert!(!chain.partner.is_ready().await);
    drop(store);
    chain.recovers().await;
    mint(&chain.partner, "/app").await;
}

/// One test, because the four spend their time waiting.
#[tokio::test]
async fn trust_goes_stale_then_expires_then_recovers_whichever_link_is_cut() {
    tokio::join!(partner_to_server(), server_to_agent(), agent_to_receiver(), partner_to_its_store());
}

/// The defaults' order, in seconds: JWTs and high-risk calls end first, then X.509-SVIDs, then all trust.
#[tokio::test]
async fn with_every_server_down_things_stop_in_the_documented_order_and_recover_unaided() {
    let flags = "--jwt-ttl 5s --revocation-bound 5s --x509-ttl 9s --max-stale 10s";
    let mut server = Server::start("a.test", flags).await;
    let agent = app_on(&server, "").await;
    let (trust, domain) = (live_trust(&agent).await, "a.test".parse().unwrap());
    let all_works = async || {
        let token = agent.fetch_jwt(API).await?;
        agent.validate_jwt(&token, API).await?;
        trust.verify_jwt(&token, API)?.require_fresh()?;
        anyhow::Ok(leaf_of(&agent.fetch_x509().await?.svids[0]).not_after)
    };
    let svid_end = eventually("everything works", all_works).await;
    server.kill();
    let cut = Instant::now() + ROUNDING;
    let after = |seconds| sleep_until(cut + Duration::from_secs(seconds));

    after(5).await;
    assert_ne!(trust.freshness(&domain), Freshness::Fresh);
    assert_eq!(agent.fetch_jwt(API).await.unwrap_err().code(), tonic::Code::Unavailable);
    let svid = agent.fetch_x509().await;
    assert!(svid.is_ok() || bonafide_tls::clock::now().unix() >= svid_end, "an SVID is served to its end: {svid:?}");
    after(9).await;
    assert_eq!(agent.fetch_x509().await.unwrap_err().code(), tonic::Code::Unavailable);
    after(10).await;
    assert_eq!(trust.freshness(&domain), Freshness::Expired);

    server.restart().await;
    eventually("everything works again", all_works).await;
}
