//! `bonafide.v1.Audit`.

use std::time::Duration;

use bonafide_proto::v1::{self, audit_server::Audit};
use tonic::{Request, Status};

use super::{Api, Replies, Reply, reply};
use crate::{
    access::Caller,
    audit::{Filter, checkpoint::Point},
};

/// A follower of a busy trail gets pages, and not a read for each commit.
const FOLLOW_SPACING: Duration = Duration::from_millis(100);

#[tonic::async_trait]
impl Audit for Api {
    async fn list_audit(&self, request: Request<v1::ListAuditRequest>) -> Reply<v1::AuditPage> {
        reply(self.audit_page(request.into_inner()).await?)
    }

    type ReadAuditStream = Replies<v1::AuditPage>;

    async fn read_audit(&self, request: Request<v1::ReadAuditRequest>) -> Reply<Self::ReadAuditStream> {
        let (context, caller) = (self.0.clone(), Caller::of(&request)?.clone());
        let busy = |_| Status::resource_exhausted("too many readers are following the audit trail");
        let place = self.trail.streams.clone().try_acquire_owned().map_err(busy)?;
        let v1::ReadAuditRequest { filter, after, after_hash, follow, raw } = request.into_inner();
        let mut after = Point { sequence: after, hash: after_hash };
        let (filter, mut appended) = (Filter(filter.unwrap_or_default()), self.ledger.audit_appended());
        let pages: Self::ReadAuditStream = Box::pin(async_stream::try_stream! {
            let _held_with_the_stream = place;
            loop {
                appended.mark_unchanged();
                let (records, has_more) = context.audit_after(&mut after, filter.clone(), raw).await?;
                if !records.is_empty() {
                    yield v1::AuditPage { records, ..v1::AuditPage::default() };
                }
                if has_more {
                    continue;
                }
                if !follow {
                    break;
                }
                tokio::time::sleep(FOLLOW_SPACING).await;
                let goes_on = tokio::select! {
                    changed = appended.changed() => changed.is_ok(),
                    () = context.shutdown.begun() => false,
                };
                goes_on.then_some(()).ok_or_else(|| Status::unavailable("the server is shutting down"))?;
            }
        });
        reply(self.while_allowed(&caller, pages))
    }

    async fn get_checkpoint(&self, _: Request<v1::GetCheckpointRequest>) -> Reply<v1::AuditCheckpoint> {
        reply(v1::AuditCheckpoint { document: self.present_checkpoint().await?.to_line() })
    }

    async fn list_holders(&self, request: Request<v1::ListHoldersRequest>) -> Reply<v1::HolderList> {
        reply(self.holders(request.into_inner()).await?)
    }
}
