//! A domain's signed word on its current bundle and revocations, in answer to one poller's nonce.
//!
//! It is signed by the domain's continuity key, which invites and federation offers pin. A poller therefore needs
//! no TLS root to believe it, and a replay is never taken for fresh.

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{IgnoredAny, SeqAccess, Visitor},
};

use crate::{
    Bundle, Now, PublicKey, Revocation, TrustDomain, X509Authority,
    bundle::{BundleError, Role},
    jws::{self, Unverified},
    key::Fingerprint,
    succession::{self, Handover, MAX_HANDOVERS},
    time::CLOCK_SKEW_SECONDS,
};

/// The JWS `typ` of a statement.
pub const TYPE: &str = "bonafide-statement+jwt";
pub const VERSION: u32 = 1;
pub const MAX_BYTES: usize = 64 << 20;
pub const MAX_NONCE_BYTES: usize = 128;

/// What is signed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    pub version: u32,
    pub domain: TrustDomain,
    /// Rises with every change to the bundle or the revocations.
    pub sequence: u64,
    /// Of the bundle document that travels beside it.
    pub bundle_hash: Fingerprint,
    /// The root certificates and JWT keys that stamp.
    pub stamping: Vec<Fingerprint>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Upstream>,
    /// If set, `revocations` holds only what was added after the statement with this sequence.
    pub since: Option<u64>,
    pub revocations: Vec<Revocation>,
    pub nonce: String,
    /// How long the server held the poll before it answered.
    pub held_ms: u64,
    /// How long before the answer the server last heard from its store.
    pub age_ms: u64,
    /// The server's wall clock, for showing skew.
    pub issued_at_ms: i64,
    pub expires_at: i64,
}

/// What the bundle document can't say of a domain whose root is an upstream CA's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Upstream {
    /// The document's roots that are the upstream's.
    pub roots: Vec<Fingerprint>,
    /// The domain's intermediates, as base64url DER. Under those roots, only they issue its SVIDs.
    pub issuers: Vec<String>,
}

impl Upstream {
    pub fn of(bundle: &Bundle) -> Option<Self> {
        let in_role = |role| bundle.x509_authorities.iter().filter(move |authority| authority.role == role);
        let issuers: Vec<_> = in_role(Role::Issuer).map(|issuer| jws::encode(issuer.der())).collect();
        let roots: Vec<_> = in_role(Role::Upstream).map(X509Authority::fingerprint).collect();
        (!issuers.is_empty() || !roots.is_empty()).then_some(Self { roots, issuers })
    }

    fn restore(&self, bundle: &mut Bundle) -> Result<(), BundleError> {
        if self.issuers.len() + self.roots.len() > crate::bundle::MAX_AUTHORITIES {
            return Err(BundleError::TooManyKeys);
        }
        for root in bundle.x509_authorities.iter_mut().filter(|root| self.roots.contains(&root.fingerprint())) {
            root.role = Role::Upstream;
        }
        for issuer in &self.issuers {
            let der = jws::decode(issuer).ok_or(BundleError::Certificate)?;
            bundle.x509_authorities.push(X509Authority::new(der, false)?.in_role(Role::Issuer));
        }
        bundle.check()
    }
}

/// What travels.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// The continuity key, as base64url SPKI.
    pub key: String,
    /// A compact JWS over a [`Statement`].
    pub statement: String,
    /// The standard bundle document.
    pub bundle: String,
    /// How earlier continuity keys lead to `key`, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "first_handovers")]
    pub handovers: Vec<Handover>,
}

/// Keeps one more than are allowed. Nobody has signed the list, and all of it could take several times its size.
fn first_handovers<'de, D: Deserializer<'de>>(list: D) -> Result<Vec<Handover>, D::Error> {
    struct First;
    impl<'de> Visitor<'de> for First {
        type Value = Vec<Handover>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list of handovers")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
            let first = std::iter::from_fn(|| items.next_element::<Handover>().transpose()).take(MAX_HANDOVERS + 1);
            let first = first.collect::<Result<Vec<_>, _>>()?;
            while items.next_element::<IgnoredAny>()?.is_some() {}
            Ok(first)
        }
    }
    list.deserialize_seq(First)
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StatementError {
    #[error("the statement is malformed: {0}")]
    Malformed(&'static str),
    #[error("a statement has at most {MAX_BYTES} bytes and {MAX_HANDOVERS} handovers")]
    TooLarge,
    #[error("the statement is signed by key {found}, not by the pinned key {pinned} or a successor of it")]
    WrongKey { pinned: Fingerprint, found: Fingerprint },
    #[error("the statement's signature is not valid")]
    Signature,
    #[error("the statement has version {0}, and this release reads version {VERSION}")]
    Version(u32),
    #[error("the statement speaks for {0}")]
    WrongDomain(TrustDomain),
    #[error("the statement answers another request: it is a replay")]
    Replayed,
    #[error("the statement has expired: compare the two machines' clocks")]
    Expired,
    #[error("the bundle is not the one that the statement names")]
    WrongBundle,
    #[error(transparent)]
    Bundle(#[from] BundleError),
}

/// The fingerprints by which a statement marks the keys of `bundle` that stamp.
pub fn stamping_keys(bundle: &Bundle) -> Vec<Fingerprint> {
    let roots = bundle.x509_authorities.iter().filter(|root| root.stamping).map(|root| root.fingerprint());
    roots.chain(bundle.jwt_authorities.iter().filter(|one| one.stamping).map(|one| one.key.fingerprint())).collect()
}

impl Envelope {
    pub fn parse(json: &[u8]) -> Result<Self, StatementError> {
        if json.len() > MAX_BYTES {
            return Err(StatementError::TooLarge);
        }
        let envelope: Self =
            jws::parse_object(json).ok_or(StatementError::Malformed("it is not the expected JSON object"))?;
        if envelope.handovers.len() > MAX_HANDOVERS { Err(StatementError::TooLarge) } else { Ok(envelope) }
    }

    /// The key that claims to have signed. Believe it only if something else vouches for the sender.
    pub fn claimed_key(&self) -> Result<PublicKey, StatementError> {
        let key = jws::decode(&self.key).and_then(|spki| PublicKey::from_spki(&spki).ok());
        key.ok_or(StatementError::Malformed("its key is not valid"))
    }

    /// The statement, and its bundle with the stamping keys marked. Pin [`Self::claimed_key`] from then on.
    pub fn verify(
        &self,
        domain: &TrustDomain,
        pin: Fingerprint,
        nonce: &str,
        now: Now,
    ) -> Result<(Statement, Bundle), StatementError> {
        let key = self.claimed_key()?;
        if key.fingerprint() != pin && key.fingerprint() != succession::follow(&self.handovers, domain, pin) {
            return Err(StatementError::WrongKey { pinned: pin, found: key.fingerprint() });
        }
        let token = Unverified::parse(&self.statement).map_err(StatementError::Malformed)?;
        if token.header.typ.as_deref() != Some(TYPE) || !token.is_signed_by(&key) {
            return Err(StatementError::Signature);
        }
        let statement: Statement =
            jws::parse_object(&token.payload).ok_or(StatementError::Malformed("its claims are not valid"))?;
        if statement.version != VERSION {
            return Err(StatementError::Version(statement.version));
        }
        if statement.domain != *domain {
            return Err(StatementError::WrongDomain(statement.domain));
        }
        if statement.nonce != nonce {
            return Err(StatementError::Replayed);
        }
        if statement.expires_at.saturating_add(CLOCK_SKEW_SECONDS) <= now.unix() {
            return Err(StatementError::Expired);
        }
        if statement.bundle_hash != Fingerprint::of(self.bundle.as_bytes()) {
            return Err(StatementError::WrongBundle);
        }
        let mut bundle = Bundle::from_json(self.bundle.as_bytes())?;
        if let Some(upstream) = &statement.upstream {
            upstream.restore(&mut bundle)?;
        }
        for root in &mut bundle.x509_authorities {
            root.stamping = statement.stamping.contains(&root.fingerprint());
        }
        for authority in &mut bundle.jwt_authorities {
            authority.stamping = statement.stamping.contains(&authority.key.fingerprint());
        }
        Ok((statement, bundle))
    }
}
