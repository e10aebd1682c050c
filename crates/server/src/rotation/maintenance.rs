//! Leases that hold off rotations while somebody works on the domain or on a cluster.

use std::{ops::RangeInclusive, sync::Arc};

use bonafide_proto::{convert::Invalid, v1};
use tonic::Status;

use super::locks::{self, Lock, Scope};
use crate::{Context, log::Actor};

const TTL_SECONDS: RangeInclusive<u32> = 1..=3600;
const MAX_TEXT_BYTES: usize = 255;

fn lock_id(lease: &v1::Maintenance) -> Result<String, Invalid> {
    if lease.id.is_empty() || [&lease.id, &lease.cluster, &lease.command].iter().any(|text| text.len() > MAX_TEXT_BYTES)
    {
        return Err(Invalid::new(
            "lease",
            format!("its ID, cluster and command are at most {MAX_TEXT_BYTES} bytes long"),
        ));
    }
    Ok(format!("maintenance/{}", lease.id))
}

impl Context {
    /// Takes a lease, or renews it.
    pub async fn hold_lease(&self, actor: Actor, lease: v1::Maintenance) -> Result<(), Status> {
        let id: Arc<str> = lock_id(&lease)?.into();
        if !TTL_SECONDS.contains(&lease.ttl) {
            return Err(Invalid::new("lease", "it lasts from 1s to 1h").into());
        }
        let attests_nodes = self.clusters.contains(&lease.cluster);
        let write = self.log.write_alone(actor, move |write, state| {
            let (scope, subject) = match lease.cluster.as_str() {
                "" => (Scope::Domain, state.domain.to_string()),
                name => (Scope::Cluster(name.into()), format!("cluster {name}")),
            };
            let holder = format!("the maintenance of {subject} ({:?}, by {})", lease.command, write.actor);
            if !state.locks.contains_key(&id) {
                // A lease under a mistyped name would leave the real cluster's rotation free to start.
                if scope != Scope::Domain && !attests_nodes {
                    state.clusters.get(&lease.cluster)?;
                }
                write.audit("maintenance.start", subject, holder.clone().into());
            }
            // One more, since this second is partly over.
            let expires_at = Some(write.now.unix() + i64::from(lease.ttl) + 1);
            locks::take(write, state, Lock { id, scope, holder, expires_at })
        });
        write.await
    }

    pub async fn end_lease(&self, actor: Actor, lease: &v1::Maintenance) -> Result<(), Status> {
        let id = lock_id(lease)?;
        let write = self.log.write_alone(actor, move |write, state| {
            if let Some(held) = state.locks.get(id.as_str()) {
                write.audit("maintenance.end", &held.holder, Vec::new());
                locks::release(write, &id);
            }
            Ok(())
        });
        write.await
    }
}
