//! Connections to PostgreSQL, for callers that block. One thread of the process drives them all.

use std::{
    error::Error,
    sync::{Arc, LazyLock},
    time::Duration,
};

use tokio::{runtime::Runtime, task::AbortHandle};
use tokio_postgres::{AsyncMessage, Client};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::{Address, address::NETWORK_PATIENCE};
use crate::{Notice, StoreError, backend::Result};

/// The longest wait for an answer. Another replica may hold the log's lock for two thirds of it.
pub const PATIENCE: Duration = Duration::from_secs(15);

static DRIVER: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).thread_name("postgres").enable_all().build()
});

pub type Notify = Arc<dyn Fn(Notice) + Send + Sync>;

/// With its causes, which is where the driver keeps what the database said.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}

/// The detail of a database's error can quote a row, and is left out.
fn cause(error: &tokio_postgres::Error) -> String {
    error.as_db_error().map_or_else(|| describe(error), |error| error.message().into())
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> Self {
        Self::Postgres(cause(&error))
    }
}

pub fn wait<T>(patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    block_on(within(patience, work))
}

/// Timers and tasks that `work` starts run on the connections' thread.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let _entered = DRIVER.as_ref().map_err(|error| StoreError::Postgres(error.to_string()))?.enter();
    // The caller may be a task of another runtime, whose budget nobody would refill.
    pollster::block_on(tokio::task::unconstrained(work))
}

pub async fn within<T>(patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let in_time = tokio::time::timeout(patience, work).await;
    in_time.map_err(|_| StoreError::Postgres(format!("no answer within {} seconds", patience.as_secs())))?
}

/// Dropping it closes the socket at once, and so undoes an open transaction.
pub struct Connection {
    pub client: Client,
    driver: AbortHandle,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Connection {
    /// `notify` hears of the notifications that don't carry `own_name`. Call it within [`wait`].
    pub async fn open(address: &Address, own_name: String, notify: Notify) -> Result<Self> {
        let tls = MakeRustlsConnect::new(address.tls().map_err(StoreError::Postgres)?);
        let (mut hosts, mut causes) = (address.hosts().into_iter(), Vec::new());
        let (client, mut socket) = loop {
            let Some((place, host, config)) = hosts.next() else { return Err(StoreError::Postgres(causes.join("; "))) };
            let patience = if hosts.len() > 0 { NETWORK_PATIENCE } else { PATIENCE };
            match tokio::time::timeout(patience, config.connect(tls.clone())).await {
                Ok(Ok(connected)) => {
                    address.note_used(place);
                    break connected;
                }
                Ok(Err(error)) => causes.push(format!("{host}: {}", cause(&error))),
                Err(_) => causes.push(format!("{host}: no answer")),
            }
        };
        let driver = tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|context| socket.poll_message(context)).await {
                match message {
                    AsyncMessage::Notification(news) if news.payload() == own_name => {}
                    AsyncMessage::Notification(news) if news.channel() == "bonafide_roll" => notify(Notice::Roll),
                    AsyncMessage::Notification(news) if news.channel() == "bonafide_audit" => notify(Notice::Audit),
                    AsyncMessage::Notification(_) => notify(Notice::Log),
                    _ => {}
                }
            }
            drop(socket);
            notify(Notice::Disconnected);
        });
        Ok(Self { client, driver: driver.abort_handle() })
    }
}
