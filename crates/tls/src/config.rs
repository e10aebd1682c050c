//! The TLS settings of every connection. Resumption is off: it would skip the verifier.

use std::sync::{Arc, LazyLock};

use rustls::{
    CipherSuite, ClientConfig, ConnectionCommon, Error, ServerConfig,
    client::{Resumption, danger::ServerCertVerifier},
    crypto::{
        CryptoProvider,
        aws_lc_rs::{self, kx_group},
    },
    server::{NoServerSessionStorage, danger::ClientCertVerifier},
};

use crate::IdentitySource;

/// aws-lc, with X25519MLKEM768 first.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = aws_lc_rs::default_provider();
        // A client also sends a share for the first classical group. X25519's is part of the hybrid's, and so is free.
        provider.kx_groups = vec![kx_group::X25519MLKEM768, kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
        // As in Go. Processors have instructions for its SHA-256, and few have them for SHA-384.
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        Arc::new(provider)
    });
    PROVIDER.clone()
}

/// TLS 1.3, offering HTTP/2. With `outside`, also TLS 1.2 and HTTP/1.1, for other people's servers.
pub fn client_config(
    verifier: Arc<dyn ServerCertVerifier>,
    identity: IdentitySource,
    outside: bool,
) -> Result<ClientConfig, Error> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(versions(outside))?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(identity));
    config.resumption = Resumption::disabled();
    config.alpn_protocols = protocols(outside);
    Ok(config)
}

/// TLS 1.3, offering HTTP/2. With `outside`, also TLS 1.2 and HTTP/1.1, for other people's clients.
pub fn server_config(
    verifier: Arc<dyn ClientCertVerifier>,
    identity: IdentitySource,
    outside: bool,
) -> Result<ServerConfig, Error> {
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(versions(outside))?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(identity));
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config.alpn_protocols = protocols(outside);
    Ok(config)
}

fn versions(outside: bool) -> &'static [&'static rustls::SupportedProtocolVersion] {
    static TLS13: [&rustls::SupportedProtocolVersion; 1] = [&rustls::version::TLS13];
    if outside { rustls::ALL_VERSIONS } else { &TLS13 }
}

fn protocols(outside: bool) -> Vec<Vec<u8>> {
    if outside { vec![b"h2".to_vec(), b"http/1.1".to_vec()] } else { vec![b"h2".to_vec()] }
}

/// A value that both ends of one connection share and no other connection has (RFC 8446, section 7.5).
/// A node signs it to prove its key, so the proof can't be replayed or relayed.
pub fn channel_binding<Data>(connection: &ConnectionCommon<Data>) -> Result<[u8; 32], Error> {
    connection.export_keying_material([0; 32], b"EXPORTER-bonafide-node-key", None)
}
