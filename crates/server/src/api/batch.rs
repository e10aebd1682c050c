//! Answers that have a status for each item, whose refusals the router then records.

use bonafide_proto::{
    spire::{bundle, entry, svid, trustdomain},
    v1,
};
use tonic::{Response, Status};

use super::Reply;
use crate::audit::RefusedItems;

pub trait Batch {
    fn statuses(&self) -> impl Iterator<Item = (i32, &str)>;
}

macro_rules! batches {
    ($($response:ty),*) => {$(
        impl Batch for $response {
            fn statuses(&self) -> impl Iterator<Item = (i32, &str)> {
                self.results.iter().filter_map(|one| one.status.as_ref()).map(|status| (status.code, &*status.message))
            }
        }
    )*};
}
batches!(
    entry::BatchCreateEntryResponse,
    entry::BatchUpdateEntryResponse,
    entry::BatchDeleteEntryResponse,
    bundle::BatchFederatedBundleResponse,
    bundle::BatchDeleteFederatedBundleResponse,
    trustdomain::BatchResponse,
    trustdomain::BatchDeleteResponse,
    svid::BatchNewX509svidResponse
);

impl Batch for v1::SignX509Response {
    fn statuses(&self) -> impl Iterator<Item = (i32, &str)> {
        self.items.iter().map(|item| (item.code, &*item.message))
    }
}

pub fn reply_batch<T: Batch>(message: T) -> Reply<T> {
    let refused = message.statuses().filter(|(code, _)| *code != 0);
    let refused: Vec<_> = refused.map(|(code, reason)| Status::new(code.into(), reason)).collect();
    let mut response = Response::new(message);
    if !refused.is_empty() {
        response.extensions_mut().insert(RefusedItems(refused));
    }
    Ok(response)
}
