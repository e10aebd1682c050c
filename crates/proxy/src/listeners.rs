//! The listening sockets of one side, kept across reloads.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Weak},
};

use anyhow::bail;
use bonafide_runtime::{
    listen::{self, UnixSocket},
    strangers::Room,
};
use tokio::{
    net::{TcpListener, TcpStream, UnixStream},
    sync::watch,
    task::JoinHandle,
};
use tokio_util::either::Either;

use crate::{
    config::Endpoint,
    connection::{Connection, Settings, Side},
    wire::Socket,
};

/// Who may use an outbound socket is settled by peer credentials, not by its mode.
const SOCKET_MODE: u32 = 0o666;

type Bound = Either<TcpListener, UnixSocket>;

/// An address, with its settings for each worker.
pub type Wanted<S> = (Endpoint, Vec<Settings<S>>);

/// Dropping it closes the socket, and tells its connections to drain.
struct Listener<S> {
    settings: Vec<watch::Sender<Arc<Settings<S>>>>,
    accepting: JoinHandle<()>,
}

impl<S> Drop for Listener<S> {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

pub struct Listeners<S> {
    by_address: HashMap<Endpoint, Listener<S>>,
    /// Each connection holds a receiver, also after its listener is removed.
    open: watch::Sender<()>,
    /// Each connection holds a clone. The sides count apart, so that strangers can't shut out local programs.
    places: Arc<()>,
}

/// A change that can no longer fail. Dropping it leaves all as it was.
pub struct Change<S>(Vec<(Wanted<S>, Option<Bound>)>);

impl<S: Side> Listeners<S> {
    pub fn new() -> Self {
        Self { by_address: HashMap::new(), open: watch::Sender::new(()), places: Arc::default() }
    }

    /// Stops accepting, and waits for the connections to drain. Each ends by `timeouts.shutdown`.
    pub async fn close(self) {
        drop(self.by_address);
        self.open.closed().await;
    }

    pub fn settings(&self, address: &Endpoint) -> Option<Arc<Settings<S>>> {
        Some(self.by_address.get(address)?.settings.first()?.borrow().clone())
    }

    /// Binds the addresses that are new.
    pub fn prepare(&self, wanted: impl Iterator<Item = Wanted<S>>) -> anyhow::Result<Change<S>> {
        let with_socket = |wanted: Wanted<S>| {
            let bound = (!self.by_address.contains_key(&wanted.0)).then(|| bind(&wanted.0)).transpose()?;
            Ok((wanted, bound))
        };
        wanted.map(with_socket).collect::<anyhow::Result<_>>().map(Change)
    }

    pub fn commit(&mut self, change: Change<S>) {
        let mut earlier = std::mem::take(&mut self.by_address);
        for ((address, settings), bound) in change.0 {
            let settings = settings.into_iter().map(Arc::new);
            if let Some(bound) = bound {
                let port = if let Either::Left(tcp) = &bound { tcp.local_addr().ok() } else { None };
                tracing::info!(side = S::NAME, address = %port.map_or(address.clone(), Endpoint::Ip), "listening");
                let (settings, receivers) = settings.map(watch::channel).unzip();
                let places = Arc::downgrade(&self.places);
                let accepting = tokio::spawn(accept_forever(bound, receivers, self.open.subscribe(), places));
                self.by_address.insert(address, Listener { settings, accepting });
            } else if let Some(listener) = earlier.remove(&address) {
                listener.settings.iter().zip(settings).for_each(|(worker, new)| _ = worker.send_replace(new));
                self.by_address.insert(address, listener);
            }
        }
    }
}

fn bind(address: &Endpoint) -> anyhow::Result<Bound> {
    match address {
        Endpoint::Ip(address) => listen::tcp(*address).map(Either::Left),
        Endpoint::Unix(path) => listen::unix(path, SOCKET_MODE, None).map(Either::Right),
        Endpoint::Name(name) => bail!("can't listen on the name {name}"),
    }
}

async fn accept_forever<S: Side>(
    bound: Bound,
    settings: Vec<watch::Receiver<Arc<Settings<S>>>>,
    open: watch::Receiver<()>,
    places: Weak<()>,
) {
    let common = settings[0].borrow().common.clone();
    let half_of_descriptors = listen::share_of_descriptors(2);
    loop {
        let (socket, address) = match &bound {
            Either::Left(tcp) => {
                let (stream, address) = listen::accept(|| tcp.accept()).await;
                (Either::Left(stream), Some(address.ip()))
            }
            Either::Right(unix) => (Either::Right(listen::accept(|| unix.listener.accept()).await.0), None),
        };
        // The listeners hold one themselves.
        let (taken, max_connections) = (places.strong_count().saturating_sub(1), settings[0].borrow().max_connections);
        let room = Room::at_receiver(taken, max_connections, half_of_descriptors);
        let stranger = match address.filter(|_| S::IS_PUBLIC).map(|address| common.strangers.admit(address, room)) {
            Some(Some(stranger)) => Some(stranger),
            _ if taken >= max_connections => {
                let detail = "this side has as many as max_connections allows";
                common.metrics.refused_connection("max_connections", detail);
                continue;
            }
            Some(None) => {
                common.metrics.refused_connection("strangers", "too many callers have yet to show a credential");
                continue;
            }
            None => None,
        };
        let worker = common.workers.least_busy();
        let (settings, open, place) = (settings[worker.index].clone(), open.clone(), places.upgrade());
        worker.runtime.clone().spawn(async move {
            match if worker.index == 0 { Ok(socket) } else { adopt(socket) } {
                Ok(socket) => Connection::supervise(settings, socket, stranger).await,
                Err(error) => tracing::warn!(%error, "can't hand a connection to a worker"),
            }
            drop((place, worker, open));
        });
    }
}

/// Moves a socket to the current thread's event loop.
fn adopt(socket: Socket) -> io::Result<Socket> {
    match socket {
        Either::Left(tcp) => TcpStream::from_std(tcp.into_std()?).map(Either::Left),
        Either::Right(unix) => UnixStream::from_std(unix.into_std()?).map(Either::Right),
    }
}
