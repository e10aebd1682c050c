//! `bonafide.v1.Recovery`.

use std::{io, time::Duration};

use bonafide_proto::v1::{self, recovery_server::Recovery};
use tokio::{runtime::Handle, sync::mpsc};
use tonic::{Request, Status};

use super::{Api, Replies, Reply, reply};
use crate::access::Caller;

const PIECE_BYTES: usize = 1 << 20;
/// A caller that stops reading must not hold the store's snapshot open.
const READER_PATIENCE: Duration = Duration::from_mins(1);

struct Pieces(mpsc::Sender<Result<v1::BackupPiece, Status>>);

impl io::Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let data = bytes[..bytes.len().min(PIECE_BYTES)].to_vec();
        let (length, piece) = (data.len(), v1::BackupPiece { data, ..v1::BackupPiece::default() });
        let sent = Handle::current().block_on(self.0.send_timeout(Ok(piece), READER_PATIENCE));
        sent.map(|()| length).or(Err(io::Error::other("the caller has stopped reading")))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tonic::async_trait]
impl Recovery for Api {
    type BackupStream = Replies<v1::BackupPiece>;

    async fn rescue_kek(&self, request: Request<v1::RescueKekRequest>) -> Reply<v1::RescueKekResponse> {
        let (actor, file) = (Caller::of(&request)?.admin()?, self.custody.kek_name());
        self.custody.rescue_kek(&self.log).await.map_err(|error| Status::failed_precondition(format!("{error:#}")))?;
        // It must work while the store is lost too.
        tracing::warn!(file = file.as_str(), by = &*actor, "wrote the key-encryption key again");
        let subject = file.clone();
        self.log.write_later(actor.name(), move |write| write.audit("kek.rescue", subject, Vec::new()));
        reply(v1::RescueKekResponse { file })
    }

    async fn backup(&self, request: Request<v1::BackupRequest>) -> Reply<Self::BackupStream> {
        let busy = |_| Status::resource_exhausted("two backups are being taken already");
        let (context, turn) = (self.0.clone(), self.backups.running.clone().try_acquire_owned().map_err(busy)?);
        let audit = |write: &mut crate::log::Write<'_>| {
            write.audit("store.backup", write.domain(), Vec::new());
            Ok(())
        };
        self.log.write(Caller::of(&request)?.admin()?, audit).await?;
        let (sender, mut pieces) = mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            let mut out = Pieces(sender);
            if let Err(error) = context.write_backup(&mut out) {
                let _gone = out.0.try_send(Err(Status::unavailable(format!("the backup failed: {error:#}"))));
            }
            drop(turn);
        });
        let (journal, key_encryption_key) = (self.settings.journal.display().to_string(), self.custody.kek_name());
        let pieces = Box::pin(async_stream::stream! {
            yield Ok(v1::BackupPiece { data: Vec::new(), journal, key_encryption_key });
            while let Some(piece) = pieces.recv().await {
                yield piece;
            }
        });
        reply(self.while_allowed(Caller::of(&request)?, pieces))
    }
}
