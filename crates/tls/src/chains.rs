//! Sparing a client that comes back the signature checks on its chain.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bonafide_core::{Bundle, Now, Peer, Refusal, Side, Trust, verify_x509};
use hashlink::LruCache;
use rustls::pki_types::CertificateDer;

const MAX_CHAINS: usize = 1000;
/// A longer chain is still accepted, but verified in full each time.
const MAX_CHAIN_BYTES: usize = 4 << 10;

type Known = LruCache<Vec<Vec<u8>>, (Peer, Arc<Bundle>)>;

/// Clients' chains whose signatures were good, each with the bundle that they were good under.
///
/// All else is judged anew each time, and each handshake still proves that the client holds the key.
pub struct KnownChains(Mutex<Known>);

impl Default for KnownChains {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_CHAINS)))
    }
}

impl KnownChains {
    /// Gives what [`verify_x509`] would for a client.
    pub(crate) fn verify(&self, chain: &[CertificateDer<'_>], trust: &Trust, now: Now) -> Result<Peer, Refusal> {
        let bundle_of = |peer: &Peer| trust.get(peer.id().domain_name()).map(|domain| &domain.bundle);
        let key: Vec<_> = chain.iter().map(|der| der.to_vec()).collect();
        let known = self.lock().get(&key).cloned().filter(|(peer, bundle)| bundle_of(peer) == Some(bundle));
        if let Some(peer) = known.and_then(|(peer, _)| peer.recheck(trust, now).ok()) {
            return Ok(peer);
        }
        let peer = verify_x509(chain, Side::Client, trust, now)?;
        if let Some(bundle) = bundle_of(&peer).filter(|_| key.iter().map(Vec::len).sum::<usize>() <= MAX_CHAIN_BYTES) {
            self.lock().insert(key, (peer.clone(), bundle.clone()));
        }
        Ok(peer)
    }

    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for KnownChains {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("KnownChains")
    }
}

#[cfg(test)]
mod tests {
    use bonafide_core::{Revocation, Target, X509Authority};
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, KeyUsagePurpose, SanType};

    use super::*;
    use crate::clock;

    const ID: &str = "spiffe://a.test/client";

    fn domain() -> (Trust, CertificateDer<'static>) {
        let (mut root, mut leaf) = (CertificateParams::default(), CertificateParams::default());
        (root.is_ca, root.key_usages) = (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
        (leaf.is_ca, leaf.key_usages) = (IsCa::ExplicitNoCa, vec![KeyUsagePurpose::DigitalSignature]);
        leaf.subject_alt_names = vec![SanType::URI(ID.try_into().unwrap())];
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
        let leaf = leaf.signed_by(&KeyPair::generate().unwrap(), &root).unwrap();
        let x509_authorities = vec![X509Authority::new(root.der().to_vec(), false).unwrap()];
        let bundle = Arc::new(Bundle { x509_authorities, ..Bundle::default() });
        (Trust::of_bundle("a.test".parse().unwrap(), bundle), leaf.der().clone())
    }

    #[test]
    fn a_thousand_chains_are_kept() {
        let ((trust, leaf), chains) = (domain(), KnownChains::default());
        let peer = chains.verify(std::slice::from_ref(&leaf), &trust, clock::now()).unwrap();
        for number in 1..=1000_u32 {
            assert!(chains.lock().contains_key(&vec![leaf.to_vec()]), "{number}");
            chains.lock().insert(vec![number.to_be_bytes().to_vec()], (peer.clone(), Arc::default()));
        }
        assert!(!chains.lock().contains_key(&vec![leaf.to_vec()]));
    }

    #[test]
    fn a_known_chain_is_refused_whenever_an_unknown_one_would_be() {
        let ((trust, leaf), (other_root, impostor), now) = (domain(), domain(), clock::now());
        let chains = KnownChains::default();
        let verify = |leaf: &CertificateDer<'_>, trust: &Trust, now| {
            chains.verify(std::slice::from_ref(leaf), trust, now).map_err(|refusal| refusal.label())
        };
        let expires_at = verify(&leaf, &trust, now).unwrap().expires_at();
        assert_eq!(verify(&leaf, &trust, now).unwrap().id().as_str(), ID);
        assert_eq!(chains.lock().len(), 1);

        let mut revoked = trust.clone();
        let revocation = Revocation { target: Target::Id(ID.parse().unwrap()), revision: 1 };
        revoked.local.revocations = Arc::new([revocation].into_iter().collect());
        assert_eq!(verify(&leaf, &revoked, now).err(), Some("revoked"));
        assert_eq!(verify(&leaf, &other_root, now).err(), Some("signature"));
        assert_eq!(verify(&impostor, &trust, now).err(), Some("signature"));
        assert!(verify(&leaf, &trust, Now { unix_millis: expires_at * 1000, ..now }).is_err());
    }
}
