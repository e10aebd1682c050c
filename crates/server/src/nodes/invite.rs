//! Join tokens, and the invites that carry them.

use std::sync::Arc;

use bonafide_core::{Entry, Selector, SpiffeId, jws, key::Fingerprint};
use bonafide_proto::{
    convert::Invalid,
    invite::{ADDRESS_LIST, Invite, is_address_list},
};
use bonafide_tls::clock;
use tonic::Status;

use crate::{
    Context, entries,
    log::{Actor, Write},
    state::{JoinToken, Node, Stored, TOKEN_ALIAS_SELECTOR},
};

const MAX_TOKEN_BYTES: usize = 255;
const TOKEN_PATH: &str = "/spire/agent/join_token/";

/// SPIRE's API makes a join token part of its node's ID. This is the key that such a token is stored under.
pub fn token_in(node: &SpiffeId) -> Option<String> {
    node.path().strip_prefix(TOKEN_PATH).map(|token| Fingerprint::of(token.as_bytes()).to_string())
}

/// `text`, less the part of each such ID in it that may be a token.
pub fn without_tokens(text: &str) -> String {
    let is_of_path = |one: char| one.is_ascii_alphanumeric() || "._-/".contains(one);
    let mut parts = text.split(TOKEN_PATH);
    let mut shown = parts.next().unwrap_or_default().to_owned();
    parts.for_each(|part| shown.extend([TOKEN_PATH, "not-shown", part.trim_start_matches(is_of_path)]));
    shown
}

/// Stores a token for the node `/spire/agent/join_token/NAME`, and the entry that gives that node its alias.
pub fn create_token(
    write: &mut Write<'_>,
    token: &str,
    name: &str,
    alias: Option<SpiffeId>,
    ttl: u32,
) -> Result<Arc<JoinToken>, Status> {
    let node_id = SpiffeId::from_parts(write.domain().as_str(), &format!("{TOKEN_PATH}{name}"));
    let node_id = node_id.ok().filter(|_| name.len() <= MAX_TOKEN_BYTES).ok_or_else(|| {
        Invalid::new("token", format!("it is at most {MAX_TOKEN_BYTES} letters, digits, dots, dashes or underscores"))
    })?;
    let record = JoinToken {
        hash: Fingerprint::of(token.as_bytes()),
        node_id,
        expires_at: write.now.unix() + i64::from(ttl),
        replaces: false,
    };
    // A spent token stands in its node's ID for all to see, so it can't be a secret again.
    if write.get::<JoinToken>(&record.key()).is_some() || write.get::<Node>(record.node_id.as_str()).is_some() {
        return Err(Status::already_exists("this token exists already, or has been used"));
    }
    // With SPIRE's API the node's ID holds the token, so the audit trail gets only the alias.
    write.audit("invite.create", alias.as_ref().map_or("", SpiffeId::as_str), Vec::new());
    if let Some(alias) = alias {
        let selector = Selector::new(TOKEN_ALIAS_SELECTOR, record.node_id.as_str());
        let entry = Entry::new(alias, record.node_id.clone(), selector);
        entry.check(write.domain()).map_err(|error| Status::invalid_argument(error.0))?;
        if write.similar(&entry).is_none() {
            let entry = entries::as_new(write, entry);
            write.put(entry);
        }
    }
    Ok(write.put(record))
}

impl Context {
    /// An invite without a token, which only says where the server is and which key it has.
    pub fn open_invite(&self, address: &str) -> Result<Invite, Status> {
        let address = if address.is_empty() { &self.addresses.advertised } else { address };
        if !is_address_list(address) {
            return Err(Invalid::new("address", format!("it {ADDRESS_LIST}")).into());
        }
        let pin = self.log.state().continuity_pin()?;
        Ok(Invite { address: address.into(), domain: self.settings.domain.clone(), pin, token: None })
    }

    /// The same with a new token, which is still to be stored.
    pub fn invite_with_token(&self, address: &str) -> Result<(String, Invite), Status> {
        let token = jws::encode(crate::random::<32>()?);
        Ok((token.clone(), Invite { token: Some(token), ..self.open_invite(address)? }))
    }

    /// An invite for one node. Its token, unlike those of SPIRE's API, is no part of the node's ID.
    pub async fn invite(
        &self,
        actor: Actor,
        alias: SpiffeId,
        ttl: u32,
        address: &str,
    ) -> Result<(Invite, Arc<JoinToken>), Status> {
        let (token, invite) = self.invite_with_token(address)?;
        let name = entries::new_id(clock::now().unix_millis);
        let record = self.log.write(actor, move |write| create_token(write, &token, &name, Some(alias), ttl)).await?;
        Ok((invite, record))
    }
}
