//! How much of the server one caller with a credential may hold, so that a stolen one can't use up its memory.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bonafide_core::{Peer, SpiffeId};
use bonafide_runtime::grpc::{self, Reply};
use bytes::Bytes;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::{Status, body::Body};

use crate::access::{self, Listed};

/// An agent needs one, but a dead one is noticed only after minutes.
const CONNECTIONS_PER_NODE: usize = 32;
/// For all of one ID's calls. Each counts as its largest request message.
const BYTES_PER_CALLER: usize = 16 << 20;
const LEAST_CALL_BYTES: usize = 16 << 10;
/// For a short request whose answer is all of a node's entries.
const LISTING_BYTES: usize = 1 << 20;

/// With its number, so that the SVID of a node that was evicted can't push out its successor.
type NodeName = (SpiffeId, u32);

#[derive(Default)]
pub struct Shares {
    /// Oldest first.
    connections: Mutex<HashMap<NodeName, VecDeque<Arc<Notify>>>>,
    bytes: Mutex<HashMap<SpiffeId, usize>>,
}

/// One of a node's connections.
pub struct Seat {
    shares: Arc<Shares>,
    node: NodeName,
    evict: Arc<Notify>,
}

/// What one call holds.
pub struct Charge {
    shares: Arc<Shares>,
    caller: SpiffeId,
    bytes: AtomicUsize,
}

impl Shares {
    /// `evict` is rung once the node has too many newer connections.
    pub fn seat(self: &Arc<Self>, peer: &Peer, evict: Arc<Notify>) -> Seat {
        let (node, mut connections) = ((peer.id().clone(), peer.stamp().node), self.connections.lock());
        let held = connections.entry(node.clone()).or_default();
        held.push_back(evict.clone());
        if held.len() > CONNECTIONS_PER_NODE
            && let Some(oldest) = held.pop_front()
        {
            oldest.notify_one();
        }
        Seat { shares: self.clone(), node, evict }
    }

    pub fn charge(self: &Arc<Self>, caller: &SpiffeId, call: Listed) -> Result<Arc<Charge>, Status> {
        let charge = Charge { shares: self.clone(), caller: caller.clone(), bytes: AtomicUsize::new(0) };
        charge.raise_to(match (call.service, call.method) {
            (access::ENTRY, "GetAuthorizedEntries" | "SyncAuthorizedEntries") => LISTING_BYTES,
            _ => LEAST_CALL_BYTES,
        })?;
        Ok(Arc::new(charge))
    }
}

impl Charge {
    fn raise_to(&self, bytes: usize) -> Result<(), Status> {
        let more = bytes.saturating_sub(self.bytes.load(Relaxed));
        // A message over the limit is refused as such, by its decoder.
        if more == 0 || bytes > grpc::MAX_REQUEST_BYTES {
            return Ok(());
        }
        let mut all = self.shares.bytes.lock();
        let held = all.entry(self.caller.clone()).or_default();
        if *held + more > BYTES_PER_CALLER {
            return Err(Status::resource_exhausted("one caller's calls in progress take at most 16 MiB; try again"));
        }
        *held += more;
        self.bytes.fetch_add(more, Relaxed);
        Ok(())
    }

    pub fn meter(self: Arc<Self>, request: Body) -> Body {
        grpc::watch_largest_message(request, move |bytes| self.raise_to(bytes))
    }

    /// Keeps the charge until the answer has been sent, however slowly its caller reads.
    pub fn hold_through(self: Arc<Self>, reply: Reply) -> Reply {
        Box::pin(async move {
            let response = reply.await?;
            // HTTP/2 drops a body once it has queued its frames, so a large frame has to hold the charge itself.
            let charged = move |data: Bytes| match data.len() > LEAST_CALL_BYTES {
                true => Bytes::from_owner(Unsent { data, _charge: self.clone() }),
                false => data,
            };
            Ok(response.map(|body| Body::new(body.map_frame(move |frame| frame.map_data(&charged)))))
        })
    }
}

struct Unsent {
    data: Bytes,
    _charge: Arc<Charge>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let mut all = self.shares.bytes.lock();
        if let Some(held) = all.get_mut(&self.caller) {
            *held -= *self.bytes.get_mut();
            if *held == 0 {
                all.remove(&self.caller);
            }
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut connections = self.shares.connections.lock();
        if let Some(held) = connections.get_mut(&self.node) {
            held.retain(|one| !Arc::ptr_eq(one, &self.evict));
            if held.is_empty() {
                connections.remove(&self.node);
            }
        }
    }
}
