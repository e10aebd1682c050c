//! The calls that only Linux has.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use tokio::net::TcpStream;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;
const REQUEST_BYTES: u32 = 72;
const HEADER_BYTES: usize = 16;

/// glibc would hand the buffers of large bodies back to the kernel after each burst, and fault them in again.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "neither std nor rustix tunes malloc"))]
pub fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes only numbers, and holds malloc's lock while it stores them.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// The user whose socket made this connection. See sock_diag(7).
pub fn connecting_uid(stream: &TcpStream) -> io::Result<u32> {
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let (theirs, ours) = (canonical(stream.peer_addr()?), canonical(stream.local_addr()?));
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(netlink::SOCK_DIAG))?;
    // The kernel answers before `send` returns.
    rustix::net::send(&socket, &request(theirs, ours), SendFlags::empty())?;
    let mut reply = [0; 512];
    let (length, _) = rustix::net::recv(&socket, &mut reply, RecvFlags::empty())?;
    let uid = owner(&reply[..length], theirs, ours);
    // Had the connection been reset, its ports could be another user's by now, and what it sent still readable.
    stream.peer_addr()?;
    uid.ok_or_else(|| io::Error::other("no open socket in this network namespace made the connection"))
}

/// `nlmsghdr`, and then `inet_diag_req_v2` for one socket in any state.
fn request(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    let family = if source.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let (sequence_and_sender, any_state, any_interface, no_cookie) = ([0; 8], [0xff; 4], [0; 4], [0xff; 8]);
    [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &sequence_and_sender,
        &[family.as_raw() as u8, IPPROTO_TCP, 0, 0],
        &any_state,
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &padded(source),
        &padded(destination),
        &any_interface,
        &no_cookie,
    ]
    .concat()
}

/// The uid in an `inet_diag_msg`, if it describes this very connection.
pub(crate) fn owner(reply: &[u8], source: SocketAddr, destination: SocketAddr) -> Option<u32> {
    fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
        bytes.get(offset..)?.first_chunk().copied()
    }
    let message = reply.get(HEADER_BYTES..).filter(|_| field(reply, 4) == Some(SOCK_DIAG_BY_FAMILY.to_ne_bytes()))?;
    let is_ipv4 = u16::from(*message.first()?) == AddressFamily::INET.as_raw();
    let address = |port_at, ip_at| {
        let ip = if is_ipv4 { IpAddr::from(field::<4>(message, ip_at)?) } else { field::<16>(message, ip_at)?.into() };
        Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes(field(message, port_at)?)))
    };
    let (uid, inode) = (u32::from_ne_bytes(field(message, 64)?), u32::from_ne_bytes(field(message, 68)?));
    // Without an exact match the kernel offers a listener on that port. A closed socket has no inode, and claims uid 0.
    (address(4, 8)? == source && address(6, 24)? == destination && inode != 0).then_some(uid)
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncWriteExt, net::TcpListener};

    use super::*;

    #[tokio::test]
    async fn the_owner_is_known_until_it_closes_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        let own = rustix::process::geteuid().as_raw();
        assert_eq!(connecting_uid(&accepted).unwrap(), own);
        client.shutdown().await.unwrap();
        assert_eq!(connecting_uid(&accepted).unwrap(), own);
        drop(client);
        assert!(connecting_uid(&accepted).is_err());
    }

    #[test]
    fn a_reply_about_anything_else_names_nobody() {
        let (mut rng, address) = (fastrand::Rng::with_seed(3), "127.0.0.1:80".parse().unwrap());
        for _ in 0..5_000 {
            let mut reply = request(address, address)[..HEADER_BYTES].to_vec();
            reply.extend((0..rng.usize(..100)).map(|_| rng.u8(..)));
            reply.truncate(rng.usize(..120));
            assert_eq!(owner(&reply, address, address), None);
        }
    }
}
