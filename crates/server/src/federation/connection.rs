//! Keeping an authenticated connection between polls, while a new handshake would accept its endpoint too.

use std::{sync::Arc, time::Duration};

use bonafide_core::{Bundle, Trust, Uptime};
use bonafide_tls::clock;
use parking_lot::Mutex;
use reqwest::Client;
use rustls::{
    DigitallySignedStruct, Error, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::{
    Profile,
    fetch::{self, PollError},
};

/// An endpoint and its redirects' targets. One that shows ever new certificates gets a new client.
const MAX_CHAINS: usize = 8;

#[derive(Debug, PartialEq)]
struct Shown {
    leaf: CertificateDer<'static>,
    intermediates: Vec<CertificateDer<'static>>,
    name: ServerName<'static>,
    ocsp: Vec<u8>,
}

/// The profile's verifier, with all that it has accepted.
#[derive(Debug)]
struct Recording {
    verifier: Arc<dyn ServerCertVerifier>,
    accepted: Mutex<Vec<Shown>>,
}

impl Recording {
    fn still_accepts_all(&self) -> bool {
        let accepts = |Shown { leaf, intermediates, name, ocsp }: &Shown| {
            self.verifier.verify_server_cert(leaf, intermediates, name, ocsp, UnixTime::now()).is_ok()
        };
        let accepted = self.accepted.lock();
        accepted.len() <= MAX_CHAINS && accepted.iter().all(accepts)
    }
}

impl ServerCertVerifier for Recording {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified = self.verifier.verify_server_cert(leaf, intermediates, name, ocsp, now)?;
        let intermediates = intermediates.iter().map(|one| one.clone().into_owned()).collect();
        let shown = Shown { leaf: leaf.clone().into_owned(), intermediates, name: name.to_owned(), ocsp: ocsp.into() };
        let mut accepted = self.accepted.lock();
        if !accepted.contains(&shown) {
            accepted.push(shown);
        }
        Ok(verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verifier.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verifier.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}

/// The bundle that the profile checks its endpoint against, if it takes one.
fn bundle_for(profile: &Profile, trust: &Trust) -> Option<Arc<Bundle>> {
    let Profile::Spiffe { endpoint_id } = profile else { return None };
    Some(trust.get(endpoint_id.domain_name())?.bundle.clone())
}

/// A client that authenticates the endpoint, and each redirect's target, by one profile and nothing else.
pub struct Authenticated {
    pub client: Client,
    recording: Arc<Recording>,
    bundle: Option<Arc<Bundle>>,
    made: Uptime,
}

impl Authenticated {
    pub fn new(profile: &Profile, trust: &Trust) -> Result<Self, PollError> {
        Self::with(fetch::verifier(profile, trust)?, bundle_for(profile, trust))
    }

    fn with(verifier: Arc<dyn ServerCertVerifier>, bundle: Option<Arc<Bundle>>) -> Result<Self, PollError> {
        let recording = Arc::new(Recording { verifier, accepted: Mutex::default() });
        Ok(Self { client: fetch::client(recording.clone())?, recording, bundle, made: clock::uptime() })
    }

    /// Whether it may poll again. `lifetime` bounds how long a host that the name has left goes on being asked.
    pub fn is_still_good(&self, profile: &Profile, trust: &Trust, lifetime: Duration) -> bool {
        clock::uptime().since(self.made) < lifetime
            && self.bundle == bundle_for(profile, trust)
            && self.recording.still_accepts_all()
    }
}

#[cfg(test)]
mod tests {
    use bonafide_tls::UnknownServer;

    use super::*;

    #[test]
    fn a_client_is_given_up_when_it_is_old_or_a_chain_no_longer_passes_or_there_are_many() {
        let (web, hour) = (Profile::Web { roots: Vec::new() }, Duration::from_hours(1));
        let trust = Trust::of_bundle("b.test".parse().unwrap(), Arc::default());
        let kept = Authenticated::with(Arc::new(UnknownServer), None).unwrap();
        let show = |leaf: usize| {
            let (leaf, name) = (CertificateDer::from(vec![0; leaf]), ServerName::try_from("b.test").unwrap());
            kept.recording.verify_server_cert(&leaf, &[], &name, &[], UnixTime::now()).unwrap();
        };
        (0..3 * MAX_CHAINS).for_each(|poll| show(poll % MAX_CHAINS));
        assert!(kept.is_still_good(&web, &trust, hour) && !kept.is_still_good(&web, &trust, Duration::ZERO));
        show(MAX_CHAINS);
        assert!(!kept.is_still_good(&web, &trust, hour));

        let spiffe = Profile::Spiffe { endpoint_id: "spiffe://b.test/server".parse().unwrap() };
        let strict = Authenticated::new(&spiffe, &trust).unwrap();
        assert!(strict.is_still_good(&spiffe, &trust, hour));
        strict.recording.accepted.lock().extend(kept.recording.accepted.lock().pop());
        assert!(!strict.is_still_good(&spiffe, &trust, hour));
    }
}
