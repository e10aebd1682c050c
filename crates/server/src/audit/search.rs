//! Reading the trail a page at a time, so that a slow reader holds neither memory nor a snapshot.

use std::ops::ControlFlow;

use bonafide_proto::v1;
use bonafide_store::{AuditHead, AuditRow, LedgerReader};
use tonic::Status;

use super::{checkpoint::Point, detail};
use crate::Context;

/// One read looks at no more records than this, whatever it finds.
const MAX_SEARCHED: usize = 100_000;
const MAX_PAGE_RECORDS: usize = 10_000;
const DEFAULT_PAGE_RECORDS: usize = 100;
const MAX_PAGE_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Filter(pub v1::AuditFilter);

/// Whether `text` is `wanted`, or continues it after `separator`.
fn is_within(text: &str, wanted: &str, separator: char) -> bool {
    let ends_there = |rest: &str| rest.is_empty() || rest.starts_with(separator) || wanted.ends_with(separator);
    wanted.is_empty() || text.strip_prefix(wanted).is_some_and(ends_there)
}

impl Filter {
    fn selects(&self, row: &AuditRow) -> bool {
        let v1::AuditFilter { actor, action, subject, since_unix_millis, until_unix_millis, contains } = &self.0;
        (*since_unix_millis == 0 || row.unix_millis >= *since_unix_millis)
            && (*until_unix_millis == 0 || row.unix_millis <= *until_unix_millis)
            && is_within(&row.actor, actor, '/')
            && is_within(&row.action, action, '.')
            && is_within(&row.subject, subject, '/')
            && [&row.actor, &row.action, &row.subject].iter().any(|text| text.contains(contains.as_str()))
    }
}

struct Page {
    filter: Filter,
    size: usize,
    is_raw: bool,
    records: Vec<v1::AuditRecord>,
    bytes: usize,
    searched: usize,
    /// The last record that was looked at.
    reached: Option<Point>,
}

impl Page {
    fn new(filter: Filter, size: usize, is_raw: bool) -> Self {
        Self { filter, size, is_raw, records: Vec::new(), bytes: 0, searched: 0, reached: None }
    }

    fn last_seen(&self) -> Option<u64> {
        self.reached.as_ref().map(|reached| reached.sequence)
    }

    fn is_full(&self) -> bool {
        self.records.len() >= self.size || self.bytes >= MAX_PAGE_BYTES || self.searched >= MAX_SEARCHED
    }

    fn offer(&mut self, row: AuditRow) -> ControlFlow<()> {
        self.searched += 1;
        let reached = self.reached.get_or_insert_default();
        reached.sequence = row.sequence;
        reached.hash.clone_from(&row.hash);
        if self.filter.selects(&row) {
            let detail_text = if self.is_raw { String::new() } else { detail::text(&row.action, &row.detail) };
            let AuditRow { sequence, revision, unix_millis, actor, action, subject, detail, hash, .. } = row;
            let record =
                v1::AuditRecord { sequence, revision, unix_millis, actor, action, subject, detail, hash, detail_text };
            self.bytes += prost::Message::encoded_len(&record);
            self.records.push(record);
        }
        if self.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}

impl Context {
    pub async fn audit_page(&self, request: v1::ListAuditRequest) -> Result<v1::AuditPage, Status> {
        let size = Some(request.page_size as usize).filter(|size| *size > 0).unwrap_or(DEFAULT_PAGE_RECORDS);
        let mut page = Page::new(Filter(request.filter.unwrap_or_default()), size.min(MAX_PAGE_RECORDS), false);
        let (before, since, timeline) = (request.before, page.filter.0.since_unix_millis, self.trail.timeline.clone());
        let read = move |reader: &LedgerReader| {
            let AuditHead { sequence: newest, hash: newest_hash } = reader.audit_head()?;
            let older = if since > 0 { timeline.older_through(reader, since)? } else { 0 };
            let offer = |row: AuditRow| if row.sequence > older { page.offer(row) } else { ControlFlow::Break(()) };
            reader.audit_before(if before == 0 { newest.saturating_add(1) } else { before }, offer)?;
            let next_before = page.last_seen().filter(|reached| page.is_full() && *reached > 1).unwrap_or(0);
            Ok(v1::AuditPage { records: page.records, next_before, newest, newest_hash })
        };
        self.read_beside_writer(read).await
    }

    /// The next records after `after`, which it moves on. Its hash may be empty. True if there may be more already.
    pub async fn audit_after(
        &self,
        after: &mut Point,
        filter: Filter,
        is_raw: bool,
    ) -> Result<(Vec<v1::AuditRecord>, bool), Status> {
        let (Point { sequence, hash }, mut page) = (after.clone(), Page::new(filter, MAX_PAGE_RECORDS, is_raw));
        let (since, timeline) = (page.filter.0.since_unix_millis, self.trail.timeline.clone());
        let read = move |reader: &LedgerReader| {
            let may_skip = since > 0 && hash.is_empty();
            let start = if may_skip { sequence.max(timeline.older_through(reader, since)?) } else { sequence };
            // A restored store uses its numbers again, so the read begins with the record that the caller has had.
            let mut leads_on = sequence == 0;
            reader.audit(start.saturating_sub(1), |row| {
                leads_on = row.sequence != sequence || hash.is_empty() || row.hash == hash;
                if row.sequence == start {
                    return if leads_on { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
                }
                if since > 0 {
                    timeline.note(page.last_seen().unwrap_or(start), &row);
                }
                page.offer(row)
            })?;
            Ok(leads_on.then_some(page))
        };
        let page = self.read_beside_writer(read).await?.ok_or_else(|| {
            Status::failed_precondition(format!(
                "the trail ends before record {sequence}, or has another in its place. If the store was restored, \
                 `bonafide audit --action store.recover` shows from where its records are new"
            ))
        })?;
        let has_more = page.is_full();
        if let Some(reached) = page.reached {
            *after = reached;
        }
        Ok((page.records, has_more))
    }
}
