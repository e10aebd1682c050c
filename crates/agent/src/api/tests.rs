//! What callers see of other domains, with updates fed to the agent directly.

use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
};
use bonafide_client::{Follower, Link, Update};
use bonafide_core::{
    Bundle, Confirmed, DomainTrust, Edge, Entry, JwtAuthority, PublicKey, Revocation, Target, Trust, jws,
};
use bonafide_proto::{
    v1::local_server::Local,
    workload::{spiffe_workload_api_server::SpiffeWorkloadApi, *},
};
use bonafide_runtime::observe::Observer;
use bonafide_tls::clock;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::StreamExt;
use serde_json::json;
use tonic::Request;

use super::*;
use crate::{
    attest::{Attestor, Caller},
    entries::tests::entry,
    fair::Owner,
    metrics::Metrics,
};

const PARTNER_ID: &str = "spiffe://b.test/worker";

struct Fixture {
    session: Arc<Session>,
    /// Our own a.test, and b.test and c.test, all with one key.
    trust: Trust,
    key: EcdsaKeyPair,
}

impl Fixture {
    fn new() -> Self {
        let metrics = Metrics::new(&Observer::serve(None, &Shutdown::default()).unwrap());
        let agent = Agent::new(
            Link::default(),
            Attestor::new(&Default::default()).unwrap(),
            metrics,
            &crate::Options { prefetch: Some(0), ..Default::default() },
        )
        .unwrap();
        let caller = Arc::new(Caller::of_pid(std::process::id().cast_signed()).unwrap());
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let public = PublicKey::from_spki(key.public_key().as_der().unwrap().as_ref()).unwrap();
        let authority = JwtAuthority { key_id: "k".into(), key: public, expires_at: None, stamping: true };
        let bundle = Arc::new(Bundle { jwt_authorities: vec![authority], ..Bundle::default() });
        let mut trust = Trust::of_bundle("a.test".parse().unwrap(), bundle);
        for name in ["b.test", "c.test"].map(|name| name.parse().unwrap()) {
            let allowed_attributes = [("tenant".into(), "acme".into())].into();
            let edge = Some(Arc::new(Edge { allowed_attributes, ..Edge::whole_domain(&name) }));
            trust.foreign.insert(name, DomainTrust { edge, ..trust.local.clone() });
        }
        Self { session: Session::new(agent, caller, Quota::new("streams", STREAMS)), trust, key }
    }

    /// Gives the caller one entry, which federates with these domains.
    fn federate(&self, domains: &[&str]) {
        let own = format!("unix:uid:{}", self.session.caller.credentials.uid);
        let federates_with = domains.iter().map(|name| name.parse().unwrap()).collect();
        self.apply(vec![Entry { federates_with, ..entry("web", &[&own]) }], None);
    }

    fn apply(&self, entries: Vec<Entry>, crls: Option<Vec<Vec<u8>>>) {
        let (trust, deleted_entries) = (Arc::new(self.trust.clone()), Vec::new());
        let update = Update {
            keys: Default::default(),
            is_first: false,
            awaits_pods: false,
            revision: 1,
            replace: false,
            deleted_entries,
            entries,
            trust,
            policies: Arc::default(),
            crls,
            server_unix_millis: 0,
        };
        self.session.agent.apply(update);
    }

    fn change(&mut self, change: impl FnOnce(&mut Trust)) {
        change(&mut self.trust);
        self.apply(Vec::new(), None);
    }

    fn partner_token(&self) -> String {
        self.token_with(json!({"tenant": "acme", "role": "admin"}), 0)
    }

    /// Its claims are padded to `width`.
    fn token_with(&self, attributes: serde_json::Value, width: usize) -> String {
        let claims =
            json!({"sub": PARTNER_ID, "aud": "api", "exp": clock::now().unix() + 600, "attributes": attributes});
        let claims = claims.to_string();
        let claims = " ".repeat(width.saturating_sub(claims.len())) + &claims;
        let signed = format!("{}.{}", jws::encode(r#"{"alg":"ES256","kid":"k"}"#), jws::encode(claims));
        format!("{signed}.{}", jws::encode(self.key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
    }

    async fn validate(&self, token: &str) -> Result<prost_types::Struct, String> {
        let request = Request::new(ValidateJwtsvidRequest { audience: "api".into(), svid: token.into() });
        let answer = self.session.validate_jwtsvid(request).await.map_err(|status| status.message().to_owned())?;
        Ok(answer.into_inner().claims.unwrap())
    }
}

/// The message that is ready now, if there is one.
fn ready<T>(stream: &mut session::Messages<T>) -> Option<T> {
    stream.next().now_or_never().map(|message| message.unwrap().unwrap())
}

#[tokio::test]
async fn a_caller_gets_only_the_usable_bundles_that_it_federates_with() {
    let mut fixture = Fixture::new();
    fixture.federate(&["b.test", "missing.test"]);
    let mut stream = fixture.session.fetch_jwt_bundles(Request::new(JwtBundlesRequest {})).await.unwrap().into_inner();
    let mut domains = || ready(&mut stream).map(|message| message.bundles.into_keys().collect::<Vec<_>>().join(" "));
    let (both, ours) = (Some("spiffe://a.test spiffe://b.test".to_owned()), Some("spiffe://a.test".to_owned()));
    assert_eq!(domains(), both);

    let mut partner_becomes = |change: &dyn Fn(&mut DomainTrust)| {
        fixture.change(|trust| change(trust.foreign.get_mut("b.test").unwrap()));
    };
    let confirmed = |minutes| Confirmed::At(clock::uptime() - Duration::from_mins(minutes));
    for (age, expected) in [(0, None), (10, None), (61, ours.clone()), (0, both)] {
        partner_becomes(&|partner| partner.confirmed = confirmed(age));
        assert_eq!(domains(), expected, "{age}");
    }
    partner_becomes(&|partner| partner.bundle = Arc::default());
    assert_eq!(domains(), ours);
    fixture.change(|trust| drop(trust.foreign.remove("c.test")));
    assert_eq!(domains(), None);
}

#[tokio::test]
async fn crls_are_sent_when_they_change() {
    let fixture = Fixture::new();
    fixture.federate(&[]);
    let mut stream =
        fixture.session.fetch_x509_bundles(Request::new(X509BundlesRequest {})).await.unwrap().into_inner();
    assert!(ready(&mut stream).unwrap().crl.is_empty());
    for expected in [Some(vec![Bytes::from("crl")]), None] {
        fixture.apply(Vec::new(), Some(vec!["crl".into()]));
        assert_eq!(ready(&mut stream).map(|message| message.crl), expected);
    }
}

#[tokio::test]
async fn a_foreign_token_is_judged_afresh_each_time_that_it_is_shown() {
    let mut fixture = Fixture::new();
    let (token, original) = (fixture.partner_token(), fixture.trust.clone());
    fixture.federate(&["c.test"]);
    assert!(fixture.validate(&token).await.unwrap_err().contains("b.test is not trusted here"));

    fixture.federate(&["b.test"]);
    let believed = std::collections::BTreeMap::from([("tenant".to_owned(), "acme".into())]);
    assert_eq!(fixture.validate(&token).await.unwrap().fields["attributes"], believed.into());

    let only = |target| Arc::new([Revocation { target, revision: 1 }].into_iter().collect());
    for cause in ["revoked", "blocked", "stale", "not trusted"] {
        fixture.change(|trust| {
            let (partner, id) = (trust.foreign.get_mut("b.test").unwrap(), PARTNER_ID.parse().unwrap());
            match cause {
                "revoked" => partner.revocations = only(Target::Id(id)),
                "blocked" => trust.local.revocations = only(Target::Block(id)),
                "stale" => partner.confirmed = Confirmed::At(clock::uptime() - Duration::from_mins(6)),
                _ => trust.foreign.clear(),
            }
        });
        assert!(fixture.validate(&token).await.unwrap_err().contains(cause), "{cause}");
        fixture.change(|trust| *trust = original.clone());
        fixture.validate(&token).await.unwrap();
    }
}

#[tokio::test]
async fn a_receiver_hears_of_its_own_domains_at_each_update_until_the_node_is_withdrawn() {
    let fixture = Fixture::new();
    fixture.federate(&["b.test"]);
    let mut stream = fixture.session.watch_trust(Request::new(v1::WatchTrustRequest {})).await.unwrap().into_inner();
    for has_content in [true, false] {
        let domains = ready(&mut stream).unwrap().domains;
        let told: Vec<_> = domains.iter().map(|domain| (&*domain.name, domain.content.is_some())).collect();
        assert_eq!(told, [("a.test", has_content), ("b.test", has_content)]);
        assert!(ready(&mut stream).is_none());
        fixture.apply(Vec::new(), None);
    }
    fixture.session.agent.withdraw();
    assert_eq!(stream.next().await.unwrap().unwrap_err().code(), Code::PermissionDenied);
}

#[tokio::test]
async fn four_mib_of_verifications_are_remembered() {
    let fixture = Fixture::new();
    fixture.federate(&["b.test"]);
    // With its kind, its audience and the overhead, it counts as 4 KiB.
    let token = fixture.token_with(json!({}), 2784);
    assert_eq!(token.len() + "jwtapi".len() + 256, 4096);
    fixture.validate(&token).await.unwrap();
    let cache = &mut fixture.session.agent.state.lock().validated;
    let peer = bonafide_core::verify_jwt(&token, "api", &fixture.trust, clock::now()).unwrap();
    for (others, count) in [((4 << 20) - 4096, 2), ((4 << 20) - 4095, 1)] {
        cache.insert(&"other".into(), [0; 32], peer.clone(), others - 256);
        assert_eq!(cache.count(), count);
    }
}

/// A test of the real socket would need 131,200 descriptors.
#[tokio::test]
async fn a_process_has_8192_connections_and_all_have_65536() {
    let api = Api::new(Fixture::new().session.agent.clone(), u64::MAX);
    let take_all = |uid| std::iter::from_fn(|| api.connections.take(Owner { uid, pid: 1 }).ok()).collect::<Vec<_>>();
    let held: Vec<_> = (0..20).map(take_all).collect();
    assert_eq!((held[0].len(), held[19].len(), api.connections.in_use()), (8192, 0, 65_536));
}
