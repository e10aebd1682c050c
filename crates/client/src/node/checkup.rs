//! A node's part of `bonafide doctor`. It sends no secret, so it spends no invite.

use std::{path::Path, sync::Arc};

use bonafide_attest::Source;
use bonafide_core::{Now, TrustDomain, jws, key::Fingerprint, statement::Envelope};
use bonafide_proto::{
    channel::Channel,
    invite::Invite,
    v1::{GetStatementRequest, node_client::NodeClient},
};
use bonafide_runtime::checkup::Checkup;
use bonafide_tls::{UnknownServer, clock};
use futures_util::future::join_all;

use super::Node;
use crate::{
    connect::{nonce, open_as},
    failure::{PATIENCE, within},
    home::{self, Home},
    servers::Server,
};

/// How many milliseconds the server's clock is off ours at least. Without a `pin`, the channel must vouch for it.
pub async fn measure_skew(channel: Channel, domain: &TrustDomain, pin: Option<Fingerprint>) -> anyhow::Result<u64> {
    let (nonce, asked) = (jws::encode(nonce()?), clock::now());
    let request = GetStatementRequest { nonce: nonce.clone() };
    let answer = within(PATIENCE, NodeClient::new(channel).get_statement(request)).await;
    let answer = answer.map_err(|status| anyhow::anyhow!("no statement: {}", status.message()))?;
    let (envelope, answered) = (Envelope::parse(&answer.get_ref().envelope)?, clock::now());
    let pin = pin.unwrap_or(envelope.claimed_key()?.fingerprint());
    // The nonce shows that it is new. Its expiry would hide the very skew that is wanted.
    let (statement, _) = envelope.verify(domain, pin, &nonce, Now { unix_millis: 0, ..answered })?;
    let theirs = statement.issued_at_ms;
    Ok(theirs.abs_diff(theirs.min(answered.unix_millis).max(asked.unix_millis)))
}

enum Trouble {
    Unreachable(std::io::Error),
    Unproven(anyhow::Error),
}

impl Node {
    /// Checks the node's file as a start would, and then each server's key and clock.
    pub async fn examine(
        checkup: &mut Checkup,
        data_dir: &Path,
        (invite, evidence): (Option<Invite>, Option<Arc<dyn Source>>),
        servers: Option<&str>,
    ) {
        checkup.private_file("node", &data_dir.join(home::FILE));
        let node = Home::load(data_dir, invite.as_ref(), None)
            .and_then(|home| Self::at(home, invite, evidence))
            .and_then(|node| node.with_servers(servers));
        let advice = "Correct that. To join afresh, use a new invite and an empty data directory.";
        let Some(node) = checkup.require("node", node, advice) else { return };
        let standing = if node.home.has_joined() { "has joined" } else { "has yet to join" };
        checkup.pass("node", format!("it {standing} {}", node.home.domain()));

        if let Some(problem) = node.servers.look_up(PATIENCE).await {
            checkup.fail("server", problem, "Correct the name in DNS, or give other addresses with --servers.");
        }
        let servers = node.servers.ranked();
        let outcomes = join_all(servers.iter().map(|server| node.probe(server))).await;
        let has_a_server = outcomes.iter().any(Result::is_ok);
        for (server, outcome) in servers.iter().zip(outcomes) {
            let (address, domain) = (server.address, node.home.domain());
            let advice = "Check that the server runs, and that a firewall lets this node reach it.";
            match outcome {
                Ok(skew) => {
                    checkup.pass("server", format!("{address} answers for {domain}, under the pinned key"));
                    checkup.skew("this machine's clock", &format!("that of {address}"), skew);
                }
                Err(Trouble::Unreachable(error)) if has_a_server => {
                    checkup.warn("server", format!("can't reach {address}: {error}"), advice);
                }
                Err(Trouble::Unreachable(error)) => {
                    checkup.fail("server", format!("can't reach {address}: {error}"), advice);
                }
                Err(Trouble::Unproven(error)) => checkup.fail(
                    "server",
                    format!("{address} does not prove that it is this node's server: {error:#}"),
                    "Check the address, and run `doctor` on that server. If the domain was made anew, join afresh.",
                ),
            }
        }
    }

    async fn probe(&self, server: &Server) -> Result<u64, Trouble> {
        let connection = open_as(server, Arc::new(UnknownServer), None).await.map_err(Trouble::Unreachable)?;
        measure_skew(connection.channel, self.home.domain(), Some(self.home.pin())).await.map_err(Trouble::Unproven)
    }
}
