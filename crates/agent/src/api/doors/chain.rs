//! A peer's certificates, from the headers and fields in which a proxy passes them on.

use bonafide_core::{Refusal, pem};
use bonafide_proto::envoy::auth::attribute_context::Peer;
use percent_encoding::percent_decode;
use rustls_pki_types::CertificateDer;

pub type Chain = Result<Vec<CertificateDer<'static>>, Refusal>;

/// Percent-encoded PEM, as Envoy and nginx pass a certificate on.
pub fn escaped_chain(text: &[u8]) -> Chain {
    let pem: Vec<u8> = percent_decode(text).collect();
    pem::certificates(&pem).or(Err(Refusal::Malformed("the certificate is not percent-encoded PEM")))
}

/// The leaf is always the one from Envoy's handshake. Envoy passes intermediates on only in the forwarded header;
/// whoever wrote that, they count only if they lead from this leaf to a root of its domain.
pub fn chain_of(source: &Peer, forwarded: Option<&[u8]>) -> Option<Chain> {
    if source.certificate.is_empty() {
        let unseen = Refusal::Malformed("Envoy did not pass the certificate on; set include_peer_certificate");
        return (!source.principal.is_empty()).then_some(Err(unseen));
    }
    let listed = forwarded.and_then(|value| str::from_utf8(value).ok()?.rsplit_once("Chain=\"")?.1.split('"').next());
    let more = listed.and_then(|text| escaped_chain(text.as_bytes()).ok()).unwrap_or_default();
    Some(escaped_chain(source.certificate.as_bytes()).map(|mut chain| {
        if chain.len() == 1 && more.first() == chain.first() {
            chain = more;
        }
        chain
    }))
}

#[cfg(test)]
mod tests {
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

    use super::*;

    #[test]
    fn the_forwarded_header_adds_intermediates_and_never_a_leaf() {
        let escaped = |chain: &[u8]| {
            utf8_percent_encode(&pem::encode("CERTIFICATE", chain.chunks(1)), NON_ALPHANUMERIC).to_string()
        };
        let read = |leaf: &[u8], forwarded: &[u8]| {
            let source = Peer { certificate: escaped(leaf), ..Peer::default() };
            let header =
                format!("By=spiffe://a.test/web;Hash=00;Chain=\"{}\";URI=spiffe://b.test/x", escaped(forwarded));
            chain_of(&source, Some(header.as_bytes())).map(|chain| chain.unwrap().iter().map(|der| der[0]).collect())
        };
        assert_eq!(read(&[1], &[1, 2]), Some(vec![1, 2]));
        assert_eq!(read(&[1], &[3, 2]), Some(vec![1]));
        assert_eq!(read(&[1], &[]), Some(vec![1]));
        assert_eq!(read(&[], &[1, 2]), None);

        let (mut rng, source) = (fastrand::Rng::with_seed(5), Peer { certificate: escaped(&[1]), ..Peer::default() });
        let pieces = ["Chain=\"", "\"", ";", ",", "%", "é", &escaped(&[1]), &escaped(&[2]), &escaped(&[3])[..40]];
        for _ in 0..2000 {
            let header: String = (0..rng.usize(..8)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            assert_eq!(*chain_of(&source, Some(header.as_bytes())).unwrap().unwrap()[0], [1], "{header}");
        }
    }
}
