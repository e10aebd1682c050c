//! What `exec` needs of Linux: file system types, signals and pidfds.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
        recvmsg, sendmsg,
    },
    process::{Pid, PidfdFlags, Signal, getpgid, getpgrp, kill_process, pidfd_open, pidfd_send_signal},
};
use signal_hook::iterator::{SignalsInfo, exfiltrator::WithRawSiginfo};
use tokio::{process::Child, sync::mpsc};

/// This program, even if an upgrade has replaced its file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";
const TMPFS: u32 = 0x0102_1994;
const RAMFS: u32 = 0x8584_58f6;

/// The signals that are passed on to the command, and that `--signal` can name.
const SIGNALS: [(&str, Signal); 8] = [
    ("HUP", Signal::HUP),
    ("INT", Signal::INT),
    ("QUIT", Signal::QUIT),
    ("TERM", Signal::TERM),
    ("USR1", Signal::USR1),
    ("USR2", Signal::USR2),
    ("ALRM", Signal::ALARM),
    ("WINCH", Signal::WINCH),
];

pub fn is_in_memory(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| [TMPFS, RAMFS].contains(&(found.f_type as u32)))
}

pub fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Reads `HUP`, `SIGHUP` or `hup`.
pub fn parse_signal(text: &str) -> Result<Signal, String> {
    let upper = text.to_ascii_uppercase();
    let found = SIGNALS.iter().find(|(name, _)| *name == upper.strip_prefix("SIG").unwrap_or(&upper));
    found.map(|(_, signal)| *signal).ok_or_else(|| format!("it is one of {}", SIGNALS.map(|(name, _)| name).join(", ")))
}

/// A signal that was sent to us.
pub struct Caught {
    pub signal: Signal,
    /// A terminal sends Ctrl-C and the like to a whole process group.
    from_terminal: bool,
}

impl Caught {
    /// Passes it on, unless the command has had it too: many programs take a second Ctrl-C as an order to abort.
    pub fn forward(&self, child: &Child) {
        if !(self.from_terminal && pid_of(child).is_some_and(|pid| getpgid(Some(pid)) == Ok(getpgrp()))) {
            send(child, self.signal);
        }
    }
}

/// Catches [`SIGNALS`], except those that we were started to ignore, as by `nohup`. The command inherits that.
pub fn catch_signals() -> io::Result<mpsc::Receiver<Caught>> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let numbers = SIGNALS.iter().map(|(_, signal)| signal.as_raw());
    let wanted = numbers.filter(|number| mask.unwrap_or(0) & (1 << (number - 1)) == 0);
    // Tokio's signals don't say who sent them.
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(wanted)?;
    let (sender, receiver) = mpsc::channel(SIGNALS.len());
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for info in signals.forever() {
            let Some(signal) = Signal::from_named_raw(info.si_signo) else { continue };
            let typed = [Signal::INT, Signal::QUIT, Signal::WINCH].contains(&signal);
            if sender.blocking_send(Caught { signal, from_terminal: typed && info.si_code == libc::SI_KERNEL }).is_err()
            {
                break;
            }
        }
    })?;
    Ok(receiver)
}

/// `None` once the child is reaped, when its number may be another process's.
fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.try_into().ok()?)
}

pub fn send(child: &Child, signal: Signal) {
    if let Some(Err(error)) = pid_of(child).map(|pid| kill_process(pid, signal)) {
        super::say(format_args!("can't signal the command: {error}"));
    }
}

/// A process itself, not its number, which another may come to have.
pub struct ProcessHandle(OwnedFd);

impl ProcessHandle {
    pub fn of(child: &Child) -> io::Result<Self> {
        Ok(Self(pidfd_open(pid_of(child).ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?))
    }

    pub fn send_over(&self, socket: impl AsFd) -> io::Result<()> {
        let (mut space, handles) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [self.0.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&handles));
        sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// `None` if the other end closed without sending one.
    pub fn receive_from(socket: impl AsFd) -> io::Result<Option<Self>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut receive = || recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC);
        rustix::io::retry_on_intr(&mut receive)?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut handles) => handles.next().map(Self),
            _ => None,
        }))
    }

    /// SIGTERM, and SIGKILL if it is still there after `grace`.
    pub fn end(&self, grace: Duration) {
        // Each step fails only if the process has gone, or is no longer ours to signal.
        let _ = pidfd_send_signal(&self.0, Signal::TERM);
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::try_from(grace).unwrap_or_default()));
        let _ = pidfd_send_signal(&self.0, Signal::KILL);
    }
}
