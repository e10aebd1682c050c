//! Putting our agent in the place of SPIRE's. The node keeps its ID and selectors, and so its entries.

use std::sync::Arc;

use bonafide_core::{Selector, SpiffeId, key::Fingerprint};
use bonafide_proto::invite::Invite;
use tonic::Status;

use crate::{
    Context,
    log::{Actor, Write},
    state::{JoinToken, Node, Standing},
};

fn replaceable(write: &Write<'_>, id: &SpiffeId) -> Result<Arc<Node>, Status> {
    let node = write.get::<Node>(id.as_str()).filter(|node| node.standing == Standing::Active && node.key.is_none());
    node.ok_or_else(|| Status::failed_precondition(format!("{id} is not an active node that runs SPIRE's agent")))
}

/// What the node that joins with this token takes over.
pub(super) fn inherited_selectors(write: &Write<'_>, token: &JoinToken) -> Result<Vec<Selector>, Status> {
    Ok(if token.replaces { replaceable(write, &token.node_id)?.selectors.clone() } else { Vec::new() })
}

impl Context {
    pub async fn invite_replacement_for(
        &self,
        actor: Actor,
        node_id: SpiffeId,
        ttl: u32,
        address: &str,
    ) -> Result<(Invite, Arc<JoinToken>), Status> {
        let (token, invite) = self.invite_with_token(address)?;
        let hash = Fingerprint::of(token.as_bytes());
        let store = move |write: &mut Write<'_>| {
            replaceable(write, &node_id)?;
            write.audit("invite.replace", &node_id, Vec::new());
            Ok(write.put(JoinToken { hash, node_id, expires_at: write.now.unix() + i64::from(ttl), replaces: true }))
        };
        Ok((invite, self.log.write(actor, store).await?))
    }
}
