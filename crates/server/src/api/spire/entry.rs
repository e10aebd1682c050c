//! SPIRE's Entry service.

use std::sync::Arc;

use bonafide_core::{
    Entry, TrustDomain,
    entry::{check_member_id, check_workload_id},
};
use bonafide_proto::{
    convert::{
        Invalid, parse_all,
        spire::{self, entry_message},
    },
    entry_page::EntryPage,
    spire::{
        entry::{self as pb, entry_server},
        types,
    },
};
use tonic::{Code, Request, Status, Streaming};

use super::{count, page, relation, selector_match, start_after, sync};
use crate::{
    access::Caller,
    api::{Api, Replies, Reply, batch::reply_batch, check_batch, entry_bytes, reply},
    entries::{self, Creation, Filter, SetMatch},
};

fn filter(domain: &TrustDomain, filter: Option<pb::Filter>) -> Result<Filter, Invalid> {
    let filter = filter.unwrap_or_default();
    let id = |what, id: Option<types::Spiffeid>, check: fn(&_, &_) -> Result<(), _>| {
        let id = id.map(|id| spire::id(what, Some(&id))).transpose()?;
        id.iter().try_for_each(|id| check(id, domain)).map_err(|error| Invalid::new(what, error))?;
        Ok(id)
    };
    let federates_with = |filter: types::FederatesWithMatch| {
        const WHAT: &str = "federates with filter";
        SetMatch::new(WHAT, relation(filter.r#match)?, parse_all(WHAT, &filter.trust_domains)?)
    };
    Ok(Filter {
        spiffe_id: id("SPIFFE ID filter", filter.by_spiffe_id, check_workload_id)?,
        parent: id("parent ID filter", filter.by_parent_id, check_member_id)?,
        selectors: filter.by_selectors.as_ref().map(selector_match).transpose()?,
        federates_with: filter.by_federates_with.map(federates_with).transpose()?,
        // SPIRE's command line always sends these two, and means no filter by "" and by false.
        hint: filter.by_hint.filter(|hint| !hint.is_empty()),
        only_downstream: filter.by_downstream == Some(true),
        hides_templates: true,
    })
}

/// SPIRE's tools could neither read a template nor make one, and a controller would delete it as a stray.
fn find_plain(id: &str, found: Option<Arc<Entry>>) -> Result<Arc<Entry>, Status> {
    entries::find(id, found.filter(|entry| !entry.is_template()))
}

fn result(outcome: Result<Arc<Entry>, Status>, mask: Option<&types::EntryMask>) -> pb::EntryResult {
    pb::EntryResult { status: Some((&outcome).into()), entry: outcome.ok().map(|entry| entry_message(&entry, mask)) }
}

#[tonic::async_trait]
impl entry_server::Entry for Api {
    async fn count_entries(&self, request: Request<pb::CountEntriesRequest>) -> Reply<pb::CountEntriesResponse> {
        let rights = Caller::of(&request)?.rights().clone();
        let (filter, state) = (filter(&self.settings.domain, request.into_inner().filter)?, self.log.state());
        let one_by_one = || filter.apply(&state, None).filter(|entry| rights.sees_entry(&state, entry)).count();
        let found = filter.count(&state).filter(|_| rights.sees_every_entry(&state)).unwrap_or_else(one_by_one);
        reply(pb::CountEntriesResponse { count: count(found) })
    }

    async fn list_entries(&self, request: Request<pb::ListEntriesRequest>) -> Reply<EntryPage> {
        let (rights, request) = (Caller::of(&request)?.rights().clone(), request.into_inner());
        let filter = filter(&self.settings.domain, request.filter)?;
        let start = entries::parse_page_token(start_after(request.page_size, &request.page_token))?;
        let (found, next_page_token) = {
            let state = self.log.state();
            page(
                filter.apply(&state, start).filter(|entry| rights.sees_entry(&state, entry)).cloned(),
                request.page_size,
                |entry| entry_bytes(entry),
                |entry| entries::page_token(entry),
            )?
        };
        reply(EntryPage::to_send(found.iter().map(|entry| &**entry), request.output_mask.as_ref(), next_page_token))
    }

    async fn get_entry(&self, request: Request<pb::GetEntryRequest>) -> Reply<types::Entry> {
        let (rights, request, state) = (Caller::of(&request)?.rights(), request.get_ref(), self.log.state());
        let found = state.entries.get(&request.id).filter(|entry| rights.sees_entry(&state, entry));
        let entry = find_plain(&request.id, found.cloned())?;
        reply(entry_message(&entry, request.output_mask.as_ref()))
    }

    async fn batch_create_entry(
        &self,
        request: Request<pb::BatchCreateEntryRequest>,
    ) -> Reply<pb::BatchCreateEntryResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        check_batch(&request.entries)?;
        let wanted: Vec<_> = request.entries.into_iter().map(spire::new_entry).collect();
        let write = self.log.write(actor, |write| {
            write.expect_entries(wanted.len());
            Ok(wanted.into_iter().map(|entry| entries::create(write, entry?)).collect::<Vec<_>>())
        });
        let mask = request.output_mask.as_ref();
        let describe = |creation| match creation {
            Ok(Creation::Similar(entry)) if entry.is_template() => result(Err(entries::too_similar(&entry)), mask),
            Ok(Creation::New(entry)) => result(Ok(entry), mask),
            // Cilium and others take the existing entry's ID from this result.
            Ok(Creation::Similar(entry)) => pb::EntryResult {
                status: Some(types::Status {
                    code: Code::AlreadyExists.into(),
                    message: "similar entry already exists".into(),
                }),
                ..result(Ok(entry), mask)
            },
            Err(status) => result(Err(status), mask),
        };
        reply_batch(pb::BatchCreateEntryResponse { results: write.await?.into_iter().map(describe).collect() })
    }

    async fn batch_update_entry(
        &self,
        request: Request<pb::BatchUpdateEntryRequest>,
    ) -> Reply<pb::BatchUpdateEntryResponse> {
        let actor = Caller::of(&request)?.admin()?;
        let pb::BatchUpdateEntryRequest { entries: messages, input_mask, output_mask } = request.into_inner();
        check_batch(&messages)?;
        let write = self.log.write(actor, move |write| {
            let update = |message: types::Entry| {
                find_plain(&message.id, write.get(&message.id))?;
                entries::update(write, &message.id.clone(), |entry| {
                    Ok(spire::update_entry(entry, message, input_mask.as_ref())?)
                })
            };
            Ok(messages.into_iter().map(update).collect::<Vec<_>>())
        });
        let results = write.await?.into_iter().map(|outcome| result(outcome, output_mask.as_ref())).collect();
        reply_batch(pb::BatchUpdateEntryResponse { results })
    }

    async fn batch_delete_entry(
        &self,
        request: Request<pb::BatchDeleteEntryRequest>,
    ) -> Reply<pb::BatchDeleteEntryResponse> {
        let (actor, ids) = (Caller::of(&request)?.admin()?, request.into_inner().ids);
        check_batch(&ids)?;
        let write = self.log.write(actor, |write| {
            let delete = |id: String| {
                let status = Some((&entries::delete(write, &id, "entry.delete")).into());
                pb::batch_delete_entry_response::Result { status, id }
            };
            Ok(ids.into_iter().map(delete).collect())
        });
        reply_batch(pb::BatchDeleteEntryResponse { results: write.await? })
    }

    async fn get_authorized_entries(
        &self,
        request: Request<pb::GetAuthorizedEntriesRequest>,
    ) -> Reply<pb::GetAuthorizedEntriesResponse> {
        let (view, mask) = (sync::View::of(self, Caller::of(&request)?)?, request.get_ref().output_mask);
        reply(pb::GetAuthorizedEntriesResponse { entries: view.messages(&view.entries, mask.as_ref()) })
    }

    type SyncAuthorizedEntriesStream = Replies<pb::SyncAuthorizedEntriesResponse>;

    async fn sync_authorized_entries(
        &self,
        request: Request<Streaming<pb::SyncAuthorizedEntriesRequest>>,
    ) -> Reply<Self::SyncAuthorizedEntriesStream> {
        let caller = Caller::of(&request)?.clone();
        reply(Box::pin(sync::responses(self.0.clone(), caller, request.into_inner())))
    }
}
