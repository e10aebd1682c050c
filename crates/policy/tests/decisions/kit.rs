//! A receiver in `home.test` that serves `api`, with an edge to `away.test`.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Duration,
};

use bonafide_ca::{Claims, JwtIssuer, MemoryKey, SubjectKey, Svid, X509Issuer};
use bonafide_core::{
    Attributes, Bundle, Confirmed, DomainTrust, Edge, JwtAuthority, Now, Peer, Revocation, Side, SpiffeId, Stamp,
    Target, Trust, Uptime, X509Authority,
    edge::Grant,
    policy::{AudiencePolicy, PolicyText},
    verify_jwt, verify_x509,
};
use bonafide_policy::{Call, Decision, DecisionLog, Denial, Policies, Policy, Resource, Rules};
use parking_lot::Mutex;
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData};
use serde_json::Value;

/// 2027-01-15T08:00:00Z, when all trust was confirmed.
pub const START: Now = Now { unix_millis: 1_800_000_000_000, uptime: Uptime::from_millis(1_000_000) };
/// Past `max_stale`, so that trust runs out first.
pub const LIFETIME: u32 = 7200;
pub const LOCAL: &str = "spiffe://home.test/web";
pub const FOREIGN: &str = "spiffe://away.test/pay/worker";
pub const PERMIT_ALL: &str = r#"@id("all") @low_risk("List")
    permit (principal, action, resource) unless { action == Action::"List" && false };"#;

pub fn after(seconds: u32) -> Now {
    let uptime = START.uptime + Duration::from_secs(seconds.into());
    Now { unix_millis: START.unix_millis + i64::from(seconds) * 1000, uptime }
}

pub fn attributes(pairs: &[(&str, &str)]) -> Attributes {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

/// On a resource of the tenant `acme`.
pub fn call(action: &str) -> Call {
    let resource = Resource { tenant: Some("acme".into()), attributes: Attributes::new() };
    Call { audience: "api".into(), action: action.into(), resource }
}

struct Authority {
    x509: X509Issuer,
    jwt: JwtIssuer,
}

fn domain(name: &str, sequence: u64) -> (Authority, DomainTrust) {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap().serialize_der();
    let key = MemoryKey::from_der(&key).unwrap();
    let root =
        X509Issuer::create_root(&name.parse().unwrap(), key.clone(), START.unix(), START.unix() + 86_400).unwrap();
    let (x509, jwt) = (X509Issuer::new(&root, key.clone()).unwrap(), JwtIssuer::new(key));
    let (key_id, key) = (jwt.key_id().into(), jwt.public_key().clone());
    let bundle = Bundle {
        x509_authorities: vec![X509Authority::new(root, true).unwrap()],
        jwt_authorities: vec![JwtAuthority { key_id, key, expires_at: None, stamping: true }],
        sequence,
        refresh_hint: None,
    };
    let trust = DomainTrust { confirmed: Confirmed::At(START.uptime), ..DomainTrust::of_bundle(Arc::new(bundle)) };
    (Authority { x509, jwt }, trust)
}

pub struct Receiver {
    home: Authority,
    away: Authority,
    pub rules: Rules,
}

impl Receiver {
    /// The edge admits `/pay`, believes `tenant=acme`, and grants `Read` and `List`.
    pub fn new(policy: &str) -> Self {
        let ((home, local), (away, foreign)) = (domain("home.test", 7), domain("away.test", 9));
        let edge = Edge {
            allow: vec!["spiffe://away.test/pay".parse().unwrap()],
            grants: ["Read", "List"].map(|action| Grant { audience: "api".into(), action: action.into() }).into(),
            allowed_attributes: [("tenant".into(), "acme".into())].into(),
            ..Edge::default()
        };
        let foreign = [("away.test".parse().unwrap(), DomainTrust { edge: Some(Arc::new(edge)), ..foreign })].into();
        let trust = Arc::new(Trust { domain: "home.test".parse().unwrap(), local, foreign });
        let mut receiver = Self { home, away, rules: Rules { trust, policies: Arc::default() } };
        receiver.set_policies(Some(policy), None);
        receiver
    }

    /// As versions 3 and 4.
    pub fn set_policies(&mut self, active: Option<&str>, shadow: Option<&str>) {
        let valid = |version, text: &str| Policy::validate(text).map(|_| PolicyText { version, text: text.into() });
        let (active, shadow) = (active.map(|text| valid(3, text).unwrap()), shadow.map(|text| valid(4, text).unwrap()));
        self.install(AudiencePolicy { active, shadow, migrations: Vec::new() });
    }

    pub fn install(&mut self, policy: AudiencePolicy) {
        self.rules.policies = Arc::new(Policies::compile(&[("api".into(), policy)].into(), &self.rules.policies));
    }

    pub fn trust(&mut self) -> &mut Trust {
        Arc::make_mut(&mut self.rules.trust)
    }

    pub fn edge(&mut self) -> &mut Edge {
        Arc::make_mut(self.trust().foreign.get_mut("away.test").unwrap().edge.as_mut().unwrap())
    }

    /// In our own domain.
    pub fn revoke(&mut self, target: Target) {
        Arc::make_mut(&mut self.trust().local.revocations).extend([Revocation { target, revision: 5 }]);
    }

    fn authority_of(&self, id: &SpiffeId) -> &Authority {
        if id.domain_name() == "home.test" { &self.home } else { &self.away }
    }

    pub fn peer(&self, id: &str, asserted: &[(&str, &str)]) -> Peer {
        let (id, attributes) = (&id.parse().unwrap(), &attributes(asserted));
        let (issued_at, expires_at) = (START.unix(), after(LIFETIME).unix());
        let svid = Svid { id, dns_names: &[], attributes, stamp: Stamp::default(), issued_at, expires_at };
        let key = SubjectKey::from_spki(&KeyPair::generate().unwrap().subject_public_key_info()).unwrap();
        let leaf = self.authority_of(id).x509.sign(svid, &key).unwrap().der;
        verify_x509(&[leaf.into()], Side::Client, &self.rules.trust, START).unwrap()
    }

    /// A token for `audience` that lives a minute.
    pub fn token(&self, id: &str, audience: &str) -> String {
        let (sub, aud, attributes) = (&id.parse().unwrap(), &[audience.into()], &Attributes::new());
        let (iat, exp) = (START.unix(), after(60).unix());
        let claims = Claims { sub, aud, iat, exp, iss: None, stamp: Stamp::default(), attributes };
        self.authority_of(sub).jwt.sign(claims).unwrap()
    }

    pub fn bearer(&self, id: &str, audience: &str) -> Peer {
        verify_jwt(&self.token(id, audience), audience, &self.rules.trust, START).unwrap()
    }

    /// `permitted`, or the denial's label.
    pub fn reason(&self, peer: &Peer, call: Call, now: Now) -> &'static str {
        self.rules.decide(peer, call, now).denial().map_or("permitted", Denial::label)
    }
}

/// A log file that can hang, fill up and recover.
#[derive(Clone, Default)]
pub struct Sink {
    pub written: Arc<Mutex<Vec<u8>>>,
    /// Writes hang while this is held.
    pub gate: Arc<Mutex<()>>,
    /// Writes fail once it holds this many bytes.
    pub full_at: Arc<Mutex<Option<usize>>>,
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        drop(self.gate.lock());
        let mut written = self.written.lock();
        let count = self.full_at.lock().map_or(bytes.len(), |limit| bytes.len().min(limit - written.len()));
        written.extend(&bytes[..count]);
        if count == 0 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(count) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Sink {
    pub fn records(&self) -> Vec<Value> {
        str::from_utf8(&self.written.lock()).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// The one line that a decision leaves in the log.
pub fn record_of(decision: &Arc<Decision>) -> Value {
    let sink = Sink::default();
    let outcome = DecisionLog::new(sink.clone()).unwrap().enforce(decision, START);
    assert_eq!(outcome.err().as_ref(), decision.denial());
    let [record] = sink.records().try_into().unwrap();
    record
}
