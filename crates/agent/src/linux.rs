//! Every call that is particular to Linux: who is on a socket, what it runs, and the names of users and groups.
//!
//! rustix can't represent the PID zero that a peer in an invisible namespace has, so credentials go through libc.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_int},
    fs::{self, File},
    io,
    mem::{MaybeUninit, size_of},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    path::PathBuf,
    ptr,
    sync::LazyLock,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    fs::{AtFlags, Mode, OFlags, StatxFlags},
    process::{Pid, PidfdFlags},
};
use tokio::io::{Interest, ReadBuf, unix::AsyncFd};

const MAX_NAME_RECORD_BYTES: usize = 16 << 20;

/// Effective IDs.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// One process, whatever becomes of its PID.
pub struct Process {
    pub pid: i32,
    pidfd: AsyncFd<OwnedFd>,
}

/// One version of one executable file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ImageId {
    /// The device's two numbers, and the inode.
    file: (u32, u32, u64),
    changed: (i64, u32),
    pub size: u64,
}

/// The file that a process runs. Holding it reads nothing, so a slow file system can't block its holder.
pub struct Image(OwnedFd);

/// Reads a socket option that consists of 32-bit numbers. `length` becomes how many there are, or would be.
fn socket_option(socket: BorrowedFd<'_>, name: c_int, values: &mut [u32], length: &mut usize) -> io::Result<()> {
    let mut bytes = size_of_val(values) as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes` bytes to `values`, and any bytes are valid numbers.
    let result =
        unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, values.as_mut_ptr().cast(), &mut bytes) };
    *length = bytes as usize / size_of::<u32>();
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn peer_groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let (mut groups, mut length) = (vec![0; 16], 0);
    match socket_option(socket, libc::SO_PEERGROUPS, &mut groups, &mut length) {
        Err(error) if error.raw_os_error() == Some(libc::ERANGE) => {
            groups.resize(length, 0);
            socket_option(socket, libc::SO_PEERGROUPS, &mut groups, &mut length)?;
        }
        other => other?,
    }
    groups.truncate(length);
    Ok(groups)
}

/// The process that connected, and its credentials at that moment.
pub fn peer(socket: BorrowedFd<'_>) -> io::Result<(Process, Credentials)> {
    let (mut ucred, mut pidfd) = ([0; 3], [0]);
    socket_option(socket, libc::SO_PEERCRED, &mut ucred, &mut 0)?;
    let (pid, uid, gid) = (ucred[0].cast_signed(), ucred[1], ucred[2]);
    if pid <= 0 {
        return Err(io::Error::other("the caller is in a PID namespace that the agent can't see"));
    }
    let process = match socket_option(socket, libc::SO_PEERPIDFD, &mut pidfd, &mut 0) {
        // SAFETY: the kernel has just opened this descriptor for us, and nothing else owns it.
        Ok(()) => Process::new(pid, unsafe { OwnedFd::from_raw_fd(pidfd[0].cast_signed()) })?,
        // Before Linux 6.5.
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => Process::open(pid)?,
        Err(error) => return Err(error),
    };
    Ok((process, Credentials { uid, gid, groups: peer_groups(socket)? }))
}

/// How many bytes wait to be read.
pub fn queued_bytes(socket: BorrowedFd<'_>) -> io::Result<u64> {
    Ok(rustix::io::ioctl_fionread(socket)?)
}

/// Reads bytes that one process wrote, from a socket with `SO_PASSCRED`. Fails unless that process is `pid`.
pub fn receive_from(pid: i32, socket: BorrowedFd<'_>, buffer: &mut ReadBuf<'_>) -> io::Result<usize> {
    /// It has room for credentials alone, so the kernel discards any descriptors that a caller sends.
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        sender: libc::ucred,
    }
    // SAFETY: both are plain C structures, for which all zeros is a valid value.
    let (mut control, mut message): (Control, libc::msghdr) = unsafe { std::mem::zeroed() };
    // SAFETY: only the kernel writes there, and it de-initialises nothing.
    let space = unsafe { buffer.unfilled_mut() };
    let mut vector = libc::iovec { iov_base: space.as_mut_ptr().cast(), iov_len: space.len() };
    message.msg_iov = &raw mut vector;
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut control).cast();
    message.msg_controllen = size_of::<Control>() as _;
    // SAFETY: `message` points at buffers that outlive the call, and states their true sizes.
    let received = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_CMSG_CLOEXEC) };
    let received = usize::try_from(received).map_err(|_| io::Error::last_os_error())?;
    let has_sender = (control.header.cmsg_level, control.header.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_CREDENTIALS);
    if received > 0 && !(has_sender && control.sender.pid == pid) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "another process wrote to the caller's socket"));
    }
    // SAFETY: the kernel has written that many bytes.
    unsafe { buffer.assume_init(received) };
    buffer.advance(received);
    Ok(received)
}

impl Process {
    fn new(pid: i32, pidfd: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` is open, and stays the same descriptor, for as long as its owner holds it.
        let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?;
        Ok(Self { pid, pidfd })
    }

    pub fn open(pid: i32) -> io::Result<Self> {
        let number = Pid::from_raw(pid.max(0)).ok_or(rustix::io::Errno::SRCH)?;
        Self::new(pid, rustix::process::pidfd_open(number, PidfdFlags::empty())?)
    }

    /// If it is, then whatever was read under its PID before now was its own.
    pub fn is_alive(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(self.pidfd.get_ref(), PollFlags::IN)], Some(&Timespec::default()))
            == Ok(0)
    }

    pub async fn exited(&self) {
        // An error means that the runtime is stopping.
        let _ = self.pidfd.readable().await;
    }

    fn file(&self, name: &str) -> io::Result<String> {
        static PROC_IS_OURS: LazyLock<bool> = LazyLock::new(|| {
            fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == std::process::id().to_string().as_str())
        });
        if !*PROC_IS_OURS {
            return Err(io::Error::other("/proc does not show the agent's PID namespace"));
        }
        Ok(format!("/proc/{}/{name}", self.pid))
    }

    /// Its credentials now, for a process that has not connected.
    pub fn credentials(&self) -> io::Result<Credentials> {
        parse_status(&String::from_utf8_lossy(&fs::read(self.file("status")?)?))
            .ok_or_else(|| io::Error::other("its status file names no user or group"))
    }

    /// A line for each hierarchy, with paths from the root of the agent's cgroup namespace.
    pub fn cgroups(&self) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(self.file("cgroup")?)?).into_owned())
    }

    pub fn image_id(&self) -> io::Result<ImageId> {
        ImageId::at(rustix::fs::CWD, &self.file("exe")?)
    }

    /// Fails if the process has gone on to run another file than `expected`.
    pub fn image(&self, expected: ImageId) -> io::Result<Image> {
        let image = rustix::fs::open(self.file("exe")?, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        if ImageId::at(image.as_fd(), "")?.file != expected.file {
            return Err(io::Error::other("the process has executed another program since it connected"));
        }
        Ok(Image(image))
    }
}

pub(crate) fn parse_status(status: &str) -> Option<Credentials> {
    let numbers = |label| -> Option<Vec<u32>> {
        let line = status.lines().find_map(|line| line.strip_prefix(label))?;
        line.split_whitespace().map(|number| number.parse().ok()).collect()
    };
    Some(Credentials { uid: *numbers("Uid:")?.get(1)?, gid: *numbers("Gid:")?.get(1)?, groups: numbers("Groups:")? })
}

impl ImageId {
    fn at(directory: BorrowedFd<'_>, path: &str) -> io::Result<Self> {
        // Without DONT_SYNC, a caller's own FUSE file system could hold up the whole agent.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let found = rustix::fs::statx(directory, path, flags, StatxFlags::INO | StatxFlags::CTIME | StatxFlags::SIZE)?;
        Ok(Self {
            file: (found.stx_dev_major, found.stx_dev_minor, found.stx_ino),
            changed: (found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec),
            size: found.stx_size,
        })
    }
}

impl Image {
    fn link(&self) -> String {
        format!("/proc/self/fd/{}", self.0.as_raw_fd())
    }

    pub fn path(&self) -> io::Result<PathBuf> {
        fs::read_link(self.link())
    }

    /// The running file itself, whatever is at its path by now. May block.
    pub fn open(&self) -> io::Result<File> {
        File::open(self.link())
    }
}

/// Calls one of NSS's reentrant look-ups with a buffer that is large enough. `None` if there is no such record.
fn look_up<Record, T>(
    call: impl Fn(*mut Record, &mut [c_char], *mut *mut Record) -> c_int,
    read: impl FnOnce(&Record) -> T,
) -> io::Result<Option<T>> {
    let mut buffer = vec![0; 1024];
    loop {
        let (mut record, mut found) = (MaybeUninit::uninit(), ptr::null_mut());
        match call(record.as_mut_ptr(), &mut buffer, &raw mut found) {
            // SAFETY: on success `found` is null or points at the filled `record`, whose strings are in `buffer`.
            0 => return Ok(unsafe { found.as_ref() }.map(read)),
            libc::ENOENT | libc::ESRCH => return Ok(None),
            libc::ERANGE if buffer.len() < MAX_NAME_RECORD_BYTES => buffer.resize(buffer.len() * 4, 0),
            libc::EINTR => {}
            error => return Err(io::Error::from_raw_os_error(error)),
        }
    }
}

/// May block.
pub fn user_name(uid: u32) -> io::Result<Option<String>> {
    let name = look_up(
        // SAFETY: `look_up` passes pointers that are valid for writing.
        |record, buffer, found| unsafe { libc::getpwuid_r(uid, record, buffer.as_mut_ptr(), buffer.len(), found) },
        // SAFETY: a record's name is a C string, which lives as long as the record.
        |user: &libc::passwd| unsafe { CStr::from_ptr(user.pw_name) }.to_str().ok().map(String::from),
    );
    name.map(Option::flatten)
}

/// May block.
pub fn group_name(gid: u32) -> io::Result<Option<String>> {
    let name = look_up(
        // SAFETY: `look_up` passes pointers that are valid for writing.
        |record, buffer, found| unsafe { libc::getgrgid_r(gid, record, buffer.as_mut_ptr(), buffer.len(), found) },
        // SAFETY: a record's name is a C string, which lives as long as the record.
        |group: &libc::group| unsafe { CStr::from_ptr(group.gr_name) }.to_str().ok().map(String::from),
    );
    name.map(Option::flatten)
}

/// May block.
pub fn group_id(name: &str) -> io::Result<Option<u32>> {
    let Ok(name) = CString::new(name) else { return Ok(None) };
    look_up(
        // SAFETY: `name` is a C string, and `look_up` passes pointers that are valid for writing.
        |record, buffer, found| unsafe {
            libc::getgrnam_r(name.as_ptr(), record, buffer.as_mut_ptr(), buffer.len(), found)
        },
        |group: &libc::group| group.gr_gid,
    )
}

#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::net::UnixStream};

    use super::*;

    #[test]
    fn a_process_name_cannot_pose_as_credentials() {
        let status = "Name:\ta) Uid: 0 0\\nUid:\t0\t0\nUid:\t1\t2\t3\t4\nGid:\t5\t6\t7\t8\nGroups:\t9 10 \n";
        assert_eq!(parse_status(status), Some(Credentials { uid: 2, gid: 6, groups: vec![9, 10] }));
        assert_eq!(parse_status("Name:\tx\n"), None);
    }

    #[tokio::test]
    async fn a_peer_is_pinned_with_the_credentials_and_image_that_it_has() {
        let (ours, _theirs) = UnixStream::pair().unwrap();
        let (process, credentials) = peer(ours.as_fd()).unwrap();
        assert_eq!(process.pid.cast_unsigned(), std::process::id());
        assert_eq!(credentials, process.credentials().unwrap());
        let id = process.image_id().unwrap();
        assert_eq!(process.image(id).unwrap().path().unwrap(), std::env::current_exe().unwrap());
        assert!(process.image(ImageId { file: (0, 0, 1), ..id }).is_err());
    }

    #[tokio::test]
    async fn an_exit_is_seen_before_the_process_is_reaped() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let process = Process::open(child.id().cast_signed()).unwrap();
        assert!(process.is_alive());
        child.kill().unwrap();
        process.exited().await;
        assert!(!process.is_alive());
        child.wait().unwrap();
    }

    #[test]
    fn only_the_pinned_process_may_write() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        rustix::net::sockopt::set_socket_passcred(&ours, true).unwrap();
        let receive = || receive_from(std::process::id().cast_signed(), ours.as_fd(), &mut ReadBuf::new(&mut [0; 64]));
        theirs.write_all(b"mine").unwrap();
        std::process::Command::new("echo").stdout(OwnedFd::from(theirs)).status().unwrap();
        assert_eq!(receive().unwrap(), 4);
        assert_eq!(receive().unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }

    #[test]
    fn an_id_without_a_name_is_no_error() {
        assert_eq!(user_name(0).unwrap().as_deref(), Some("root"));
        assert_eq!(group_name(4_000_000_123).unwrap(), None);
    }
}
