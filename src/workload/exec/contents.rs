//! The names and texts of the files that a workload is given.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use bonafide_core::{TrustDomain, pem};
use bonafide_workload::{Bundles, JwtSvid, X509Bundles, X509Svid};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub const SVID: &str = "svid.pem";
pub const KEY: &str = "key.pem";
pub const SVID_AND_KEY: &str = "svid-and-key.pem";
pub const BUNDLE: &str = "bundle.pem";
pub const CRL: &str = "crl.pem";
pub const JWT_BUNDLE: &str = "jwt-bundle.json";
pub const FEDERATED: &str = "federated";

const MAX_NAME_BYTES: usize = 255;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Texts by relative path. It has no `Debug`, since they are keys and tokens.
#[derive(Default, PartialEq, Eq)]
pub struct Contents(BTreeMap<PathBuf, String>);

impl Contents {
    pub fn iter(&self) -> impl Iterator<Item = (&PathBuf, &String)> {
        self.0.iter()
    }

    pub fn has(&self, name: &Path) -> bool {
        self.0.contains_key(name)
    }

    pub fn add_x509_svid(&mut self, svid: &X509Svid) {
        let (chain, key) = (pem::encode("CERTIFICATE", svid.chain()), pem::encode("PRIVATE KEY", [svid.private_key()]));
        self.0.insert(SVID_AND_KEY.into(), format!("{chain}{key}"));
        self.0.extend([(SVID.into(), chain), (KEY.into(), key)]);
    }

    pub fn add_jwt_svid(&mut self, audience: &str, svid: &JwtSvid) {
        self.0.insert(token_path(audience), svid.token().into());
    }

    pub fn add_roots(&mut self, own: &TrustDomain, roots: &X509Bundles) {
        for (domain, bundle) in &roots.bundles {
            self.0.insert(bundle_path(domain, own, BUNDLE, ".pem"), bundle.x509_pem());
        }
        if !roots.crls.is_empty() {
            self.0.insert(CRL.into(), pem::encode("X509 CRL", &roots.crls));
        }
    }

    pub fn add_jwt_keys(&mut self, own: &TrustDomain, bundles: &Bundles) {
        for (domain, bundle) in bundles {
            self.0.insert(bundle_path(domain, own, JWT_BUNDLE, ".json"), bundle.to_oidc_jwks());
        }
    }
}

/// Merged into our own, a partner's keys could vouch for our IDs.
fn bundle_path(domain: &TrustDomain, own: &TrustDomain, own_name: &str, ending: &str) -> PathBuf {
    if domain == own { own_name.into() } else { Path::new(FEDERATED).join(file_name(domain.as_str(), ending)) }
}

pub fn token_path(audience: &str) -> PathBuf {
    Path::new("jwt").join(file_name(audience, ".token"))
}

/// Any text as one name of its own: percent-encoded, or if that is too long for a name, `@` and its SHA-256.
fn file_name(text: &str, ending: &str) -> String {
    let name = format!("{}{ending}", utf8_percent_encode(text, ESCAPED));
    if name.len() <= MAX_NAME_BYTES {
        name
    } else {
        format!("@{}{ending}", hex::encode(bonafide_core::sha256(text.as_bytes())))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bonafide_core::{Bundle, JwtAuthority, PublicKey};
    use bonafide_tls::PrivateKey;

    use super::*;

    #[test]
    fn no_audience_leaves_its_directory_or_shares_a_name() {
        let long = "é".repeat(200);
        let audiences = ["..", ".", "../key.pem", "/etc/passwd", "a/b", "a%2Fb", "a\0b", &long, &format!("{long}x")];
        let paths: std::collections::BTreeSet<_> = audiences.map(token_path).into();
        assert_eq!(paths.len(), audiences.len());
        for path in paths {
            assert_eq!(path.parent(), Some(Path::new("jwt")));
            assert!(path.file_name().unwrap().len() <= MAX_NAME_BYTES);
        }
        assert_eq!(token_path("https://a.test/x"), Path::new("jwt/https%3A%2F%2Fa.test%2Fx.token"));
    }

    #[test]
    fn each_domain_keeps_a_file_of_its_own() {
        let bundle = |key_id: &str| {
            let key = PublicKey::from_spki(&PrivateKey::generate().unwrap().spki()).unwrap();
            let authority = JwtAuthority { key_id: key_id.into(), key, expires_at: None, stamping: false };
            Arc::new(Bundle { jwt_authorities: vec![authority], ..Bundle::default() })
        };
        let own: TrustDomain = "a.test".parse().unwrap();
        let mut roots = X509Bundles::default();
        roots.bundles = [(own.clone(), bundle("our key")), ("b.test".parse().unwrap(), bundle("their key"))].into();
        roots.crls = vec![vec![1].into(), vec![2].into()];
        let mut contents = Contents::default();
        contents.add_roots(&own, &roots);
        contents.add_jwt_keys(&own, &roots.bundles);

        let holding =
            |text| contents.iter().filter(|file| file.1.contains(text)).map(|file| file.0).collect::<Vec<_>>();
        assert_eq!(holding("our key"), [Path::new(JWT_BUNDLE)]);
        assert_eq!(holding("their key"), [Path::new("federated/b.test.json")]);
        assert!(contents.has(Path::new("federated/b.test.pem")));
        assert_eq!(contents.0[Path::new(CRL)].matches("BEGIN X509 CRL").count(), 2);
    }
}
