//! Who asks for a write.

use std::{fmt, ops::Deref, sync::Arc};

use bonafide_core::{Peer, SpiffeId};
use bonafide_tls::clock;

use crate::{roles::Review, state::State};

/// One made from a name alone is the server or a node, which roles don't concern. So an administrator's goes to the
/// log as it is, and never as its name.
#[derive(Clone)]
pub struct Actor {
    name: Arc<str>,
    pub(super) administrator: Option<Administrator>,
}

#[derive(Clone)]
pub struct Administrator {
    /// `None` on the admin socket.
    pub peer: Option<Peer>,
    /// The server's `--admin-id`s.
    pub admin_ids: Arc<[SpiffeId]>,
}

impl Actor {
    pub fn administrator(name: Arc<str>, administrator: Administrator) -> Self {
        Self { name, administrator: Some(administrator) }
    }

    /// Whether neither a role's limits nor approvals hold it back.
    pub(super) fn is_unchecked(&self, state: &State) -> bool {
        self.administrator.as_ref().is_none_or(|caller| {
            state.approvals.rule.is_none()
                && Review::of(state, caller, clock::now()).is_ok_and(|review| review.rights.is_everything())
        })
    }

    pub fn name(&self) -> Arc<str> {
        self.name.clone()
    }
}

impl From<Arc<str>> for Actor {
    fn from(name: Arc<str>) -> Self {
        Self { name, administrator: None }
    }
}

impl From<&str> for Actor {
    fn from(name: &str) -> Self {
        Self { name: name.into(), administrator: None }
    }
}

impl From<String> for Actor {
    fn from(name: String) -> Self {
        Self { name: name.into(), administrator: None }
    }
}

impl Deref for Actor {
    type Target = str;

    fn deref(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for Actor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
