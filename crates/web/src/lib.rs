//! HTTPS clients for other people's services, such as Vault and the clouds' APIs.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use bonafide_core::pem;
use bonafide_runtime::files;
use bonafide_tls::IdentitySource;
use reqwest::{
    ClientBuilder, Response,
    header::{HeaderMap, RETRY_AFTER},
};
use rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
};

/// As in the AWS SDKs: just over one retransmission of a lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(3100);
const TIMEOUT: Duration = Duration::from_secs(10);

/// A client that trusts the PEM roots in `ca_file`, or else the system's. It follows no redirect, since its requests
/// carry secrets in headers that reqwest would send on.
pub fn client(ca_file: Option<&Path>) -> anyhow::Result<ClientBuilder> {
    let anonymous = IdentitySource::fixed(None);
    let Some(path) = ca_file else { return client_as(anonymous, None) };
    client_as(anonymous, Some(&files::read(path)?)).with_context(|| format!("can't use {}", path.display()))
}

/// The same with the PEM roots at hand, and a certificate for a server that asks for one.
pub fn client_as(identity: IdentitySource, roots: Option<&[u8]>) -> anyhow::Result<ClientBuilder> {
    let verifier: Arc<dyn ServerCertVerifier> = match roots {
        Some(roots) => verifier_for(roots)?,
        None => Arc::new(
            rustls_platform_verifier::Verifier::new(bonafide_tls::provider())
                .context("can't read the system's root certificates")?,
        ),
    };
    let mut config = bonafide_tls::client_config(verifier, identity, true)?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    let builder = reqwest::Client::builder().tls_backend_preconfigured(config).user_agent("bonafide");
    Ok(builder.redirect(reqwest::redirect::Policy::none()).connect_timeout(CONNECT_TIMEOUT).timeout(TIMEOUT))
}

fn verifier_for(roots: &[u8]) -> anyhow::Result<Arc<WebPkiServerVerifier>> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(pem::certificates(roots)?);
    Ok(WebPkiServerVerifier::builder_with_provider(store.into(), bonafide_tls::provider()).build()?)
}

/// A response's whole body, if it is within `limit` bytes.
pub async fn body(mut response: Response, limit: usize) -> anyhow::Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        ensure!(body.len() + chunk.len() <= limit, "the answer is larger than {limit} bytes");
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// The wait that an answer asks for. Vault, Kubernetes and the clouds all give it in seconds.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds: u32 = headers.get(RETRY_AFTER)?.to_str().ok()?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.into()))
}

/// A service's own words, short and on one line, for an error of ours.
pub fn excerpt(text: &str) -> String {
    let words =
        text.split(|letter: char| letter.is_whitespace() || letter.is_control()).filter(|word| !word.is_empty());
    words.flat_map(|word| [" ", word]).skip(1).flat_map(str::chars).take(400).collect()
}
