//! A node's life: invitation, joining, renewal, eviction and bans.

mod attestors;
mod first_use;
mod invite;
mod join;
mod replace;
mod svid;
pub(crate) mod x509pop;

use std::sync::Arc;

pub use attestors::{AttestorOptions, Attestors};
use bonafide_core::{Entry, SpiffeId, Target};
pub use first_use::{FirstUse, reopen};
pub use invite::{create_token, token_in, without_tokens};
pub use join::{Applicant, Evidence, checked_version, next_node_number};
use tonic::Status;

use crate::{
    log::Write,
    revoke,
    state::{Node, Standing, State, is_token_alias},
};

pub fn listed<'a>(state: &'a State, id: &SpiffeId) -> Result<&'a Arc<Node>, Status> {
    state.nodes.get(id.as_str()).filter(|node| node.is_listed()).ok_or_else(|| Status::not_found("agent not found"))
}

/// Forgets a node, and a ban on it. It must attest again to return.
pub fn evict(write: &mut Write<'_>, state: &State, id: &SpiffeId) -> Result<(), Status> {
    let node = (**listed(state, id)?).clone();
    let standing = Standing::Evicted { at: write.now.unix() };
    write.put(Node { standing, selectors: Vec::new(), key: None, next_svid: None, ..node });
    delete_token_aliases(write, state, id);
    write.audit("node.evict", id, Vec::new());
    Ok(())
}

/// Shuts a node out until it is evicted, and revokes all that was issued through it.
pub fn ban(write: &mut Write<'_>, state: &State, id: &SpiffeId) -> Result<(), Status> {
    let node = listed(state, id)?;
    if node.standing != Standing::Banned {
        write.put(Node { standing: Standing::Banned, next_svid: None, ..(**node).clone() });
        write.audit("node.ban", id, Vec::new());
        revoke::add(write, state, vec![(Target::Node(node.number), id.to_string())], "the node was banned", false)?;
    }
    Ok(())
}

pub fn delete_token_aliases(write: &mut Write<'_>, state: &State, node: &SpiffeId) {
    for alias in state.entries.children(node, None).filter(|entry| is_token_alias(entry)) {
        write.delete::<Entry>(&alias.id);
        write.audit("entry.delete", &alias.spiffe_id, alias.id.as_bytes().into());
    }
}
