//! Reaching the server, and learning its roots from nothing but a pinned key.

use std::{io, sync::Arc};

use bonafide_core::{
    Bundle, Trust, jws,
    statement::{Envelope, StatementError},
};
use bonafide_proto::{
    channel::Channel,
    v1::{GetStatementRequest, node_client::NodeClient},
};
use bonafide_tls::{
    Authorizer, Identity, IdentitySource, ServerVerifier, UnknownServer, channel_binding, client_config, clock,
    refusal_of,
};
use parking_lot::Mutex;
use rustls::{ClientConfig, client::danger::ServerCertVerifier, pki_types::ServerName};
use tokio::net::{TcpStream, ToSocketAddrs};
use tokio_rustls::TlsConnector;

use crate::{
    failure::{Failure, PATIENCE, within},
    home::Home,
    servers::Server,
};

/// Longer than the default heartbeat, so that a stream needs no pings.
const KEEP_ALIVE: std::time::Duration = std::time::Duration::from_secs(45);

pub(crate) struct Connection {
    pub(crate) server: Server,
    pub(crate) channel: Channel,
    pub(crate) binding: [u8; 32],
}

/// Connects to HOST:PORT. If `config` rejects the server, [`bonafide_tls::refusal_of`] the error says why.
pub async fn dial(address: &str, config: impl Into<Arc<ClientConfig>>) -> io::Result<Channel> {
    Ok(open(address, address, config.into()).await?.0)
}

async fn open(name: &str, address: impl ToSocketAddrs, config: Arc<ClientConfig>) -> io::Result<(Channel, [u8; 32])> {
    let host = name.rsplit_once(':').map_or(name, |(host, _)| host).trim_matches(['[', ']']);
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let handshakes = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let stream = TlsConnector::from(config).connect(name, stream).await?;
        let binding = channel_binding(stream.get_ref().1).map_err(io::Error::other)?;
        Ok((Channel::over(stream, Some(KEEP_ALIVE)).await?, binding))
    };
    tokio::time::timeout(PATIENCE, handshakes).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

pub(crate) async fn open_as(
    server: &Server,
    verifier: Arc<dyn ServerCertVerifier>,
    identity: Option<Identity>,
) -> io::Result<Connection> {
    let config = client_config(verifier, IdentitySource::fixed(identity), false).map_err(io::Error::other)?;
    let (channel, binding) = open(&server.name, server.address, Arc::new(config)).await?;
    Ok(Connection { server: server.clone(), channel, binding })
}

/// The newest bundle of our own domain that we have seen.
#[derive(Default)]
pub(crate) struct Roots(Mutex<Option<Arc<Bundle>>>);

impl Roots {
    /// False if `bundle` is older than the one held, which then stays.
    pub(crate) fn advance(&self, bundle: &Arc<Bundle>) -> bool {
        let mut held = self.0.lock();
        let is_current = held.as_ref().is_none_or(|held| held.sequence <= bundle.sequence);
        if is_current {
            *held = Some(bundle.clone());
        }
        is_current
    }

    /// A connection to a verified server. If the roots held don't verify it, the statement supplies newer ones.
    pub(crate) async fn connect(
        &self,
        home: &Home,
        server: Server,
        identity: Option<Identity>,
    ) -> Result<Connection, Failure> {
        let held = self.0.lock().clone();
        if let Some(bundle) = held {
            match verified(home, &server, bundle, identity.clone()).await {
                Err(error) if refusal_of(&error).is_some() => {}
                other => return other.map_err(Failure::outage),
            }
        }
        let bundle = Arc::new(stated_bundle(home, &server).await?);
        if !self.advance(&bundle) {
            return Err(Failure::outage("the server states an older bundle than one that this node has seen"));
        }
        verified(home, &server, bundle, identity).await.map_err(|error| match refusal_of(&error) {
            Some(reason) => Failure::Outage(format!("the server's certificate was refused: {reason}")),
            None => Failure::outage(error),
        })
    }
}

async fn verified(
    home: &Home,
    server: &Server,
    bundle: Arc<Bundle>,
    identity: Option<Identity>,
) -> io::Result<Connection> {
    let trust = Arc::new(Trust::of_bundle(home.domain().clone(), bundle));
    let verifier = ServerVerifier::new(Arc::new(move || trust.clone()), Authorizer::id(home.domain().server_id()));
    open_as(server, verifier, identity).await
}

/// Anyone may be answering here, so nothing but a nonce is sent, and nothing but the signature is believed.
async fn stated_bundle(home: &Home, server: &Server) -> Result<Bundle, Failure> {
    let connection = open_as(server, Arc::new(UnknownServer), None).await.map_err(Failure::outage)?;
    stated_bundle_over(home, &server.name, connection.channel).await
}

/// Also moves the pin, if the key that it names has handed over to another.
pub(crate) async fn stated_bundle_over(home: &Home, server: &str, channel: Channel) -> Result<Bundle, Failure> {
    let pin = home.pin();
    let nonce = jws::encode(nonce().map_err(Failure::Fatal)?);
    let request = GetStatementRequest { nonce: nonce.clone() };
    let answer = within(PATIENCE, NodeClient::new(channel).get_statement(request)).await;
    let answer = answer.map_err(|status| Failure::Outage(format!("no statement: {}", status.message())))?;
    let envelope = Envelope::parse(&answer.get_ref().envelope).map_err(Failure::outage)?;
    let verify = |pin| envelope.verify(home.domain(), pin, &nonce, clock::now());
    match verify(pin) {
        Ok((_, bundle)) => {
            home.check_invite(|earlier| verify(earlier).is_ok()).map_err(Failure::Fatal)?;
            home.move_pin(pin, envelope.claimed_key().map_err(Failure::outage)?.fingerprint());
            Ok(bundle)
        }
        // Before the first join this is a wrong invite. Later, an impostor must not be able to stop the node.
        Err(error @ (StatementError::WrongKey { .. } | StatementError::WrongDomain(_))) if !home.has_joined() => {
            Err(Failure::Fatal(anyhow::anyhow!("the server at {server} is not the one in the invite: {error}")))
        }
        Err(error) => Err(Failure::outage(error)),
    }
}

pub(crate) fn nonce() -> anyhow::Result<[u8; 32]> {
    bonafide_runtime::random()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roots_never_step_back() {
        let roots = Roots::default();
        let advance = |sequence| roots.advance(&Arc::new(Bundle { sequence, ..Bundle::default() }));
        assert_eq!([5, 5, 4, 6, 5].map(advance), [true, true, false, true, false]);
    }
}
