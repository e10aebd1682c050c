//! `bonafide.v1.Declarations`.

use bonafide_proto::v1::{self, apply_response::Difference, declarations_server::Declarations};
use prost::Message;
use tonic::{Request, Status, Streaming};

use super::{Api, MAX_PAGE_ITEMS, Replies, Reply, fill_page, reply};
use crate::{
    access::Caller,
    apply::{self, Declared, Item},
    log::Log,
};

/// For all the messages of one call together.
const MAX_APPLY_BYTES: usize = 256 << 20;
const MAX_DECLARATIONS: usize = 1_000_000;

fn in_pages<T: Message + 'static, R: 'static>(
    items: impl Iterator<Item = T> + Send + 'static,
    message: fn(Vec<T>) -> R,
) -> Reply<Replies<R>> {
    let mut items = items.peekable();
    let pages = std::iter::from_fn(move || {
        let page = fill_page(&mut items, MAX_PAGE_ITEMS, Message::encoded_len);
        (!page.is_empty()).then(|| Ok(message(page)))
    });
    reply(Box::pin(futures_util::stream::iter(pages)))
}

async fn receive(
    log: &Log,
    mut parts: Streaming<v1::ApplyRequest>,
) -> Result<(Declared, v1::apply_request::Finish), Status> {
    let (mut declared, mut bytes, mut count) = (Declared::default(), 0, 0);
    while let Some(part) = parts.message().await? {
        (bytes, count) = (bytes + part.encoded_len(), count + part.declarations.len());
        if bytes > MAX_APPLY_BYTES || count > MAX_DECLARATIONS {
            return Err(Status::resource_exhausted(format!(
                "one apply takes at most {MAX_DECLARATIONS} items, of 256 MiB together"
            )));
        }
        for declaration in part.declarations {
            declared.add(log, declaration).await?;
        }
        if let Some(finish) = part.finish {
            return Ok((declared, finish));
        }
    }
    Err(Status::invalid_argument("the declarations were cut short"))
}

#[tonic::async_trait]
impl Declarations for Api {
    type ApplyStream = Replies<v1::ApplyResponse>;
    type ExportStream = Replies<v1::ExportResponse>;

    async fn apply(&self, request: Request<Streaming<v1::ApplyRequest>>) -> Reply<Self::ApplyStream> {
        let actor = Caller::of(&request)?.admin()?;
        let (declared, finish) = receive(&self.log, request.into_inner()).await?;
        declared.check_entries(|entry| self.check_template(entry))?;
        let write = self.log.write_alone(actor, move |write, state| {
            let differences = declared.apply(write, state, finish.prune)?;
            if finish.dry_run {
                write.make_dry_run();
            }
            Ok(differences)
        });
        let differences = write.await?.into_iter().map(|sides| {
            let [before, after] = sides.map(|side| side.map(Into::into));
            Difference { before, after }
        });
        in_pages(differences, |differences| v1::ApplyResponse { differences })
    }

    async fn export(&self, request: Request<v1::ExportRequest>) -> Reply<Self::ExportStream> {
        let (caller, state) = (Caller::of(&request)?, self.log.state());
        let mut items = apply::export(&state);
        items.retain(|item| !matches!(item, Item::Entry(entry) if !caller.rights().sees_entry(&state, entry)));
        drop(state);
        let pages = in_pages(items.into_iter().map(Into::into), |declarations| v1::ExportResponse { declarations })?;
        reply(self.while_allowed(caller, pages.into_inner()))
    }
}
