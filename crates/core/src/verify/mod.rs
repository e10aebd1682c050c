//! The one verifier: a pure function of a credential, a [`Trust`] and the time.
//!
//! The profile modules check signatures and shape. Whatever can change while a credential is in use (time, keys,
//! revocations, the edge, freshness) is judged in [`admit`], so that [`Peer::recheck`] judges it the same way.

mod jwt;
mod secret;
mod x509;

use std::sync::Arc;

pub use jwt::{ATTRIBUTES_CLAIM, MAX_TOKEN_BYTES, verify_jwt};
pub use secret::{KnownSecret, Secret, SecretHash, SecretUse};
pub use x509::{MAX_CHAIN_LENGTH, Side, verify_x509};

use crate::{
    Attributes, CredentialName, DomainTrust, Freshness, Now, PublicKey, SpiffeId, Stamp, Trust, TrustDomain,
    key::Fingerprint,
    time::{CLOCK_SKEW_SECONDS, seconds},
};

/// Why a credential was refused. It never quotes the credential.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("malformed credential: {0}")]
    Malformed(&'static str),
    #[error("trust domain {0} is not trusted here")]
    UnknownDomain(TrustDomain),
    #[error("the credential is not signed by a current key of {0}")]
    UnknownKey(TrustDomain),
    #[error("the signature is not valid")]
    Signature,
    #[error("the certificate chain is not valid: {0}")]
    Chain(String),
    #[error("the credential has expired")]
    Expired,
    #[error("the credential is not valid yet")]
    NotYetValid,
    #[error("the credential lives longer than the {0} seconds that max_svid_ttl allows")]
    LivesTooLong(u64),
    #[error("the token is not for this audience")]
    WrongAudience,
    #[error("the credential of {0} is revoked")]
    Revoked(SpiffeId),
    #[error("{0} is blocked in this trust domain")]
    Blocked(SpiffeId),
    #[error("{0} is outside the ID prefixes that its edge admits")]
    NotAdmitted(SpiffeId),
    #[error("the edge to {0} does not grant this audience")]
    AudienceNotGranted(TrustDomain),
    #[error("trust in {0} is stale: it was not confirmed within the revocation bound")]
    Stale(TrustDomain),
    #[error("trust in {0} has expired: it was not confirmed within max_stale")]
    TrustExpired(TrustDomain),
    #[error("the static secret is no longer accepted: its migration asks for an SVID")]
    SecretWithdrawn,
}

impl Refusal {
    /// A word from a fixed set, for metrics and logs.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Malformed(_) => "malformed",
            Self::UnknownDomain(_) => "unknown_domain",
            Self::UnknownKey(_) => "unknown_key",
            Self::Signature => "signature",
            Self::Chain(_) => "chain",
            Self::Expired => "expired",
            Self::NotYetValid => "not_yet_valid",
            Self::LivesTooLong(_) => "lives_too_long",
            Self::WrongAudience => "wrong_audience",
            Self::Revoked(_) => "revoked",
            Self::Blocked(_) => "blocked",
            Self::NotAdmitted(_) => "not_admitted",
            Self::AudienceNotGranted(_) => "audience_not_granted",
            Self::Stale(_) => "stale",
            Self::TrustExpired(_) => "trust_expired",
            Self::SecretWithdrawn => "secret_withdrawn",
        }
    }
}

/// A credential whose signature was good.
#[derive(Debug, Clone)]
struct Credential {
    id: SpiffeId,
    name: CredentialName,
    /// These two are the defaults unless the signer was marked as stamping.
    stamp: Stamp,
    asserted: Attributes,
    not_before: i64,
    expires_at: i64,
    lifetime: i64,
    profile: Profile,
}

#[derive(Debug, Clone)]
enum Profile {
    X509 { root: Fingerprint, spki: Vec<u8> },
    Jwt { key_id: String, key: PublicKey, audience: String, claims: Vec<u8> },
    Secret { audience: String, used: SecretUse },
}

/// Proof that a credential was verified. Only the verifier makes one.
#[derive(Debug, Clone)]
pub struct Peer {
    credential: Arc<Credential>,
    /// For a foreign peer, what its edge lets us believe.
    edge_attributes: Option<Attributes>,
    freshness: Freshness,
}

impl Peer {
    pub fn id(&self) -> &SpiffeId {
        &self.credential.id
    }

    pub fn name(&self) -> CredentialName {
        self.credential.name
    }

    pub fn stamp(&self) -> Stamp {
        self.credential.stamp
    }

    pub fn attributes(&self) -> &Attributes {
        self.edge_attributes.as_ref().unwrap_or(&self.credential.asserted)
    }

    /// When the credential, or any certificate above it, runs out.
    pub fn expires_at(&self) -> i64 {
        self.credential.expires_at
    }

    /// Fresh or stale, at the time of verification.
    pub fn freshness(&self) -> Freshness {
        self.freshness
    }

    /// The key of an X.509-SVID, as SPKI.
    pub fn public_key(&self) -> Option<&[u8]> {
        if let Profile::X509 { spki, .. } = &self.credential.profile { Some(spki) } else { None }
    }

    /// The certificate at which an X.509-SVID's chain ended.
    pub fn root(&self) -> Option<Fingerprint> {
        if let Profile::X509 { root, .. } = &self.credential.profile { Some(*root) } else { None }
    }

    /// The JSON claims of a JWT-SVID as its issuer wrote them. Take attributes from [`Self::attributes`] instead.
    pub fn claims(&self) -> Option<&[u8]> {
        if let Profile::Jwt { claims, .. } = &self.credential.profile { Some(claims) } else { None }
    }

    /// The audience that a JWT-SVID or a static secret was verified for.
    pub fn audience(&self) -> Option<&str> {
        match &self.credential.profile {
            Profile::Jwt { audience, .. } | Profile::Secret { audience, .. } => Some(audience),
            Profile::X509 { .. } => None,
        }
    }

    /// `None` for a peer that showed an SVID.
    pub fn secret(&self) -> Option<&SecretUse> {
        if let Profile::Secret { used, .. } = &self.credential.profile { Some(used) } else { None }
    }

    /// Refuses stale trust too, as a high-risk decision must.
    pub fn require_fresh(self) -> Result<Self, Refusal> {
        if self.freshness == Freshness::Fresh { Ok(self) } else { Err(Refusal::Stale(self.id().trust_domain())) }
    }

    /// Verifies the same credential, for the same audience, under later trust or time. It costs no cryptography.
    pub fn recheck(&self, trust: &Trust, now: Now) -> Result<Self, Refusal> {
        admit(self.credential.clone(), trust, now)
    }
}

/// Only the ID's own domain ever supplies keys.
fn domain_of<'a>(id: &SpiffeId, trust: &'a Trust) -> Result<&'a DomainTrust, Refusal> {
    trust.get(id.domain_name()).ok_or_else(|| Refusal::UnknownDomain(id.trust_domain()))
}

fn admit(mut credential: Arc<Credential>, trust: &Trust, now: Now) -> Result<Peer, Refusal> {
    let domain = domain_of(&credential.id, trust)?;
    let stamping = signer_stamps(&credential.profile, domain, now)
        .ok_or_else(|| Refusal::UnknownKey(credential.id.trust_domain()))?;
    if !stamping && (credential.stamp != Stamp::default() || !credential.asserted.is_empty()) {
        // The signer has lost its mark since the credential was verified.
        let plain = Arc::make_mut(&mut credential);
        (plain.stamp, plain.asserted) = Default::default();
    }
    let id = &credential.id;
    if credential.expires_at <= now.unix() {
        return Err(Refusal::Expired);
    }
    if credential.not_before > now.unix() {
        return Err(Refusal::NotYetValid);
    }
    // A revocation is carried only as long as this cap, so nothing may outlive it.
    let cap = domain.bounds.max_svid_ttl;
    if credential.lifetime > seconds(cap).saturating_add(CLOCK_SKEW_SECONDS) {
        return Err(Refusal::LivesTooLong(cap.as_secs()));
    }
    if domain.revocations.covers(id, credential.stamp, credential.name) {
        return Err(Refusal::Revoked(id.clone()));
    }
    let audience = if let Profile::Jwt { audience, .. } = &credential.profile { Some(&**audience) } else { None };
    let (freshness, edge_attributes) = standing(id, &credential.asserted, audience, trust, now)?;
    Ok(Peer { credential, edge_attributes, freshness })
}

/// What would be believed of `id`, had it shown a good X.509-SVID that asserts these attributes. It makes no [`Peer`].
pub fn suppose(
    id: &SpiffeId,
    asserted: &Attributes,
    trust: &Trust,
    now: Now,
) -> Result<(Freshness, Attributes), Refusal> {
    let roots = &domain_of(id, trust)?.bundle.x509_authorities;
    let stamping = id.is_in(&trust.domain) || roots.iter().any(|root| root.stamping);
    let asserted = if stamping { asserted.clone() } else { Attributes::new() };
    let (freshness, edge_attributes) = standing(id, &asserted, None, trust, now)?;
    Ok((freshness, edge_attributes.unwrap_or(asserted)))
}

/// The freshness of an ID's domain and, if that is foreign, the attributes that its edge lets us believe.
fn standing(
    id: &SpiffeId,
    asserted: &Attributes,
    token_audience: Option<&str>,
    trust: &Trust,
    now: Now,
) -> Result<(Freshness, Option<Attributes>), Refusal> {
    let domain = domain_of(id, trust)?;
    let freshness = trust.freshness_of(domain, now);
    if freshness == Freshness::Expired {
        return Err(Refusal::TrustExpired(id.trust_domain()));
    }
    if id.is_in(&trust.domain) {
        return Ok((freshness, None));
    }
    if trust.local.revocations.blocks(id) {
        return Err(Refusal::Blocked(id.clone()));
    }
    let edge = domain.edge.as_ref().filter(|edge| edge.admits(id)).ok_or_else(|| Refusal::NotAdmitted(id.clone()))?;
    if token_audience.is_some_and(|audience| !edge.grants_audience(audience)) {
        return Err(Refusal::AudienceNotGranted(id.trust_domain()));
    }
    Ok((freshness, Some(edge.attributes_of(id, asserted))))
}

/// Whether the signer is marked as stamping. `None` if it is no longer a key of the domain.
fn signer_stamps(profile: &Profile, domain: &DomainTrust, now: Now) -> Option<bool> {
    match profile {
        // It has no signer: our own server has said whom it stands for.
        Profile::Secret { .. } => Some(true),
        Profile::X509 { root, .. } => {
            domain.bundle.anchors().find(|one| one.fingerprint() == *root).map(|one| one.stamping)
        }
        Profile::Jwt { key_id, key, .. } => domain
            .bundle
            .jwt_authority(key_id)
            .filter(|one| one.key == *key && one.expires_at.is_none_or(|end| now.unix() < end))
            .map(|one| one.stamping),
    }
}
