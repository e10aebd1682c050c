//! Accepting connections from callers that have proved nothing yet.

use std::net::SocketAddr;

pub use bonafide_proto::strangers::{Eviction, Room, Stranger, Strangers, host_of};
use tokio::net::{TcpListener, TcpStream};

use crate::listen;

/// Runs `each` in a task of its own for every connection that there is room for, until it ends or is evicted.
pub async fn serve<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    room: Room,
    each: impl FnOnce(TcpStream, SocketAddr, Stranger) -> F + Clone + Send + 'static,
) {
    let strangers = Strangers::default();
    loop {
        let (stream, address) = listen::accept(|| listener.accept()).await;
        let Some((stranger, eviction)) = strangers.admit(address.ip(), room) else { continue };
        let each = each.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = each(stream, address, stranger) => {}
                () = eviction.comes() => {}
            }
        });
    }
}
