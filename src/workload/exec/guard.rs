//! A second process that cleans up if `exec` is killed, which `exec` can't do itself.
//!
//! Its standard input is a socket that closes when `exec` dies, and its standard output is the directory's lock.

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use super::{
    directory::{self, Directory},
    linux::{OWN_PROGRAM, ProcessHandle},
};

/// The hidden flag that makes `bonafide exec` a guard.
pub const FLAG: &str = "guard";
/// Between SIGTERM, on which a server also stops its workers, and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

/// Dropping it dismisses the guard.
pub struct Guard {
    process: Child,
    socket: UnixStream,
}

impl Guard {
    pub fn start(directory: &Directory) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(OWN_PROGRAM);
        command.arg0("bonafide").args(["exec", &format!("--{FLAG}")]).arg(directory.path());
        // In a group of its own, it outlives a signal to ours. It waits in one call, and needs no more threads.
        command.process_group(0).env("TOKIO_WORKER_THREADS", "1");
        let process = command.stdin(OwnedFd::from(theirs)).stdout(directory.share_lock()?).spawn()?;
        Ok(Self { process, socket })
    }

    pub fn watch(&self, child: &tokio::process::Child) -> io::Result<()> {
        ProcessHandle::of(child)?.send_over(&self.socket)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _already_gone = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The guard's own life.
pub fn serve(path: &Path) -> io::Result<()> {
    let command = ProcessHandle::receive_from(io::stdin())?;
    // However the wait ends, `exec` is gone.
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    directory::remove(path);
    // A successor may take the directory while the command is still ending.
    let unlocked = io::stdout().as_fd().try_clone_to_owned().and_then(|lock| File::from(lock).unlock());
    if let Some(command) = command {
        command.end(GRACE);
    }
    unlocked
}
