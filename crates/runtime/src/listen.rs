//! Listening sockets.

use std::{
    collections::VecDeque,
    fs::{self, Permissions},
    io,
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use rustix::{
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use tokio::{
    net::{TcpListener, TcpSocket, UnixListener},
    task::JoinHandle,
    time::{Instant, timeout_at},
};

use crate::files;

/// The kernel lowers it to its own limit.
const BACKLOG: u16 = u16::MAX;
const MAX_SOCKET_PATH_BYTES: usize = 107;
/// Enough to send a request, and short enough that a full backlog of silent callers is soon worked off.
const SHORTEST_STAY: Duration = Duration::from_millis(10);

/// A Unix socket that removes its file when it is dropped.
#[derive(Debug)]
pub struct UnixSocket {
    pub listener: UnixListener,
    path: PathBuf,
}

impl Drop for UnixSocket {
    fn drop(&mut self) {
        // The next start replaces a file that is left behind.
        let _ = fs::remove_file(&self.path);
    }
}

/// Refuses a path that is too long, or that another kind of file has.
pub fn check_socket_path(path: &Path) -> anyhow::Result<()> {
    let shown = path.display();
    ensure!(
        path.as_os_str().len() <= MAX_SOCKET_PATH_BYTES,
        "the socket path {shown} is longer than the {MAX_SOCKET_PATH_BYTES} bytes that Linux allows"
    );
    if let Ok(found) = fs::symlink_metadata(path) {
        ensure!(found.file_type().is_socket(), "{shown} exists and is not a socket");
    }
    Ok(())
}

/// Listens at `path`, in a directory that only this user can write, in place of a dead process's socket.
pub fn unix(path: &Path, mode: u32, group: Option<u32>) -> anyhow::Result<UnixSocket> {
    let shown = path.display();
    check_socket_path(path)?;
    files::own_directory(files::parent(path), 0o755)?;
    if fs::symlink_metadata(path).is_ok() {
        if std::os::unix::net::UnixStream::connect(path).is_ok() {
            bail!("another process is listening on {shown}");
        }
        fs::remove_file(path).with_context(|| format!("can't remove the old socket {shown}"))?;
    }
    let bind = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // Accepted sockets inherit this, and can then tell which process wrote each byte.
        rustix::net::sockopt::set_socket_passcred(&socket, true)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
        // Nobody can connect before `listen`, so the umask's mode is never in force.
        std::os::unix::fs::chown(path, None, group)?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        rustix::net::listen(&socket, BACKLOG.into())?;
        UnixListener::from_std(socket.into())
    };
    Ok(UnixSocket { listener: bind().with_context(|| format!("can't listen on {shown}"))?, path: path.into() })
}

pub fn tcp(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit these.
        socket.set_nodelay(true)?;
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG.into())
    };
    bind().with_context(|| format!("can't listen on {address}"))
}

/// The next connection. A failure, such as running out of descriptors, is waited out.
pub async fn accept<T, F: Future<Output = io::Result<T>>>(mut try_accept: impl FnMut() -> F) -> T {
    loop {
        match try_accept().await {
            Ok(connection) => return connection,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                tracing::warn!(%error, "can't accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// The connections of a listener whose callers can't be told apart. When it is full, the oldest makes way, so that
/// stalled ones keep nobody out.
pub struct Newest {
    open: VecDeque<(Instant, JoinHandle<()>)>,
    capacity: usize,
}

impl Newest {
    pub fn new(capacity: usize) -> Self {
        Self { open: VecDeque::new(), capacity }
    }

    /// Takes the task that serves a new connection, and returns once there is room for it.
    pub async fn keep(&mut self, connection: JoinHandle<()>) {
        self.open.retain(|(_, task)| !task.is_finished());
        if self.open.len() >= self.capacity
            && let Some((since, mut oldest)) = self.open.pop_front()
            && timeout_at(since + SHORTEST_STAY, &mut oldest).await.is_err()
        {
            oldest.abort();
            let _its_socket_is_closed = oldest.await;
        }
        self.open.push_back((Instant::now(), connection));
    }
}

/// Raises the limit on open files as far as this process may, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this is refused, the present limit stands.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// One in `parts` of the files that this process may have open.
pub fn share_of_descriptors(parts: u64) -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    usize::try_from(limit / parts).unwrap_or(usize::MAX)
}
