//! The gRPC services. They convert and page; the rules are in the modules that they call.
//!
//! Every call here has passed the table in `access`.

mod admin;
mod approvals;
mod audit;
mod batch;
mod broker;
mod declarations;
mod federation;
pub mod follow;
mod importer;
mod ksa;
mod migrations;
mod node;
mod policies;
mod recovery;
mod revoker;
mod roles;
mod rotator;
mod search;
mod spire;

use std::{ops::Deref, pin::Pin, sync::Arc};

use futures_util::{Stream, StreamExt};
use tonic::{Response, Status};

use crate::{Context, access::Caller};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// The most items in one batch of writes.
const MAX_BATCH: usize = 10_000;
/// The most items on one page, whatever size is asked for.
const MAX_PAGE_ITEMS: usize = 10_000;
/// A page stays under the 4 MiB that gRPC clients accept by default.
const MAX_PAGE_BYTES: usize = 3 << 20;
/// What a message's numbers and framing add to an item's text, generously.
const ITEM_OVERHEAD_BYTES: usize = 128;

#[derive(Clone)]
pub(crate) struct Api(pub Arc<Context>);

impl Deref for Api {
    type Target = Arc<Context>;

    fn deref(&self) -> &Arc<Context> {
        &self.0
    }
}

impl Api {
    /// Ends an administrator's stream once its call would no longer be admitted.
    fn while_allowed<T: Send + 'static>(&self, caller: &Caller, mut items: Replies<T>) -> Replies<T> {
        let (context, caller, mut changes) = (self.0.clone(), caller.clone(), self.log.changes());
        Box::pin(async_stream::stream! {
            loop {
                let item = tokio::select! {
                    item = items.next() => match item {
                        None => break,
                        item => item,
                    },
                    Ok(()) = changes.changed() => None,
                };
                if let Err(refusal) = context.authorize_again(&caller) {
                    yield Err(refusal);
                    break;
                }
                if let Some(item) = item {
                    yield item;
                }
            }
        })
    }
}

fn reply<T>(message: T) -> Reply<T> {
    Ok(Response::new(message))
}

fn check_batch<T>(items: &[T]) -> Result<(), Status> {
    if items.len() > MAX_BATCH {
        return Err(Status::invalid_argument(format!("a batch holds at most {MAX_BATCH} items")));
    }
    Ok(())
}

/// Takes up to `size` items, and fewer if they are large. A page is empty only if there are no items.
fn fill_page<T>(
    items: &mut std::iter::Peekable<impl Iterator<Item = T>>,
    size: usize,
    bytes_of: impl Fn(&T) -> usize,
) -> Vec<T> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    while page.len() < size.min(MAX_PAGE_ITEMS) {
        let fits = |item: &T| {
            bytes += bytes_of(item) + ITEM_OVERHEAD_BYTES;
            page.is_empty() || bytes <= MAX_PAGE_BYTES
        };
        let Some(item) = items.next_if(fits) else { break };
        page.push(item);
    }
    page
}

/// One page, and the token of the next if there is one.
fn page<T>(
    items: impl Iterator<Item = T>,
    size: usize,
    bytes_of: impl Fn(&T) -> usize,
    token_of: impl Fn(&T) -> String,
) -> (Vec<T>, String) {
    let mut items = items.peekable();
    let page = fill_page(&mut items, size, bytes_of);
    let token = page.last().filter(|_| items.peek().is_some()).map(token_of).unwrap_or_default();
    (page, token)
}

fn entry_bytes(entry: &bonafide_core::Entry) -> usize {
    let listed = entry.selectors.len() + entry.dns_names.len() + entry.federates_with.len();
    entry.text_bytes() + 8 * (listed + entry.audiences.len() + entry.serves.len() + 2 * entry.attributes.len())
}

fn node_bytes(node: &crate::state::Node) -> usize {
    2 * node.id.as_str().len() + node.selectors.iter().map(|selector| selector.as_str().len() + 8).sum::<usize>() + 512
}
