//! What `bonafide doctor` finds, and the checks that all roles share. No check changes anything.

use std::{fs, io, net::SocketAddr, os::unix::fs::MetadataExt, path::Path, time::Duration};

use bonafide_core::time::CLOCK_SKEW_SECONDS;
use rustix::fs::Access;
use serde::Serialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UnixStream},
    time::timeout,
};

use crate::{config::Span, files, listen};

/// For each answer from another process.
pub const PATIENCE: Duration = Duration::from_secs(10);
/// Enough to cut the shortest lifetimes, and far more than a clock under NTP is off.
const NOTABLE_SKEW: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// It works, but is at risk or could not be checked.
    Warning,
    Failure,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub message: String,
    /// What to do. All but `Ok` have it.
    pub advice: Option<&'static str>,
}

#[derive(Debug, Default)]
pub struct Checkup {
    pub findings: Vec<Finding>,
}

impl Checkup {
    pub fn pass(&mut self, check: &'static str, message: impl Into<String>) {
        self.findings.push(Finding { check, level: Level::Ok, message: message.into(), advice: None });
    }

    pub fn warn(&mut self, check: &'static str, message: impl Into<String>, advice: &'static str) {
        self.findings.push(Finding { check, level: Level::Warning, message: message.into(), advice: Some(advice) });
    }

    pub fn fail(&mut self, check: &'static str, message: impl Into<String>, advice: &'static str) {
        self.findings.push(Finding { check, level: Level::Failure, message: message.into(), advice: Some(advice) });
    }

    /// An error becomes a failure.
    pub fn require<T>(&mut self, check: &'static str, outcome: anyhow::Result<T>, advice: &'static str) -> Option<T> {
        outcome.map_err(|error| self.fail(check, format!("{error:#}"), advice)).ok()
    }

    /// Takes the outcome of the daemon's own validation.
    pub fn configuration<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        let advice = "Correct that. Give `doctor` the same flags and environment as the daemon.";
        let checked = self.require("configuration", outcome, advice)?;
        self.pass("configuration", "it is valid");
        Some(checked)
    }

    /// One that the daemon makes if it is missing, and then keeps to itself. False if it would be refused.
    pub fn directory(&mut self, check: &'static str, path: &Path) -> bool {
        let (shown, own) = (path.display(), rustix::process::geteuid());
        // Root may look at the daemon of any user.
        let owner = fs::metadata(path).ok().filter(|_| own.is_root()).map_or(own.as_raw(), |found| found.uid());
        let advice = "Give the directory to the daemon's user, and `chmod go-w` it. Run `doctor` as that user or root.";
        if self.require(check, files::check_directory(path, owner), advice).is_none() {
            return false;
        }
        let nearest = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
        if !nearest.is_dir() {
            let message = format!("{shown} can't be made: {} is not a directory", nearest.display());
            self.fail(check, message, "Choose another path.");
            return false;
        }
        if let Err(error) = rustix::fs::access(nearest, Access::WRITE_OK | Access::EXEC_OK) {
            let advice = "Let the daemon's user write there, on a file system that is not read-only.";
            self.fail(check, format!("can't write in {}: {error}", nearest.display()), advice);
            return false;
        }
        if nearest == path {
            self.pass(check, format!("only user {owner} can write to {shown}"));
        } else {
            self.pass(check, format!("{shown} will be made at the first start"));
        }
        true
    }

    /// False if this user can't see what is in a directory, where every file would then seem to be missing.
    pub fn may_look_into(&mut self, path: &Path) -> bool {
        let is_closed = fs::read_dir(path).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
        if is_closed {
            let message = format!("this user can't read {}, so the checks end here", path.display());
            self.fail("data directory", message, "Run `doctor` as the daemon's user, or as root.");
        }
        !is_closed
    }

    /// Takes the decision log's file, if it is one, or why its URL is refused.
    pub fn decision_log(&mut self, file: io::Result<Option<&Path>>) {
        let advice = "Correct decision_log, or let the daemon's user write there.";
        let Some(Some(file)) = self.require("decision log", file.map_err(Into::into), advice) else { return };
        match rustix::fs::access(if file.exists() { file } else { files::parent(file) }, Access::WRITE_OK) {
            Ok(()) if file.is_dir() => self.fail("decision log", format!("{} is a directory", file.display()), advice),
            Ok(()) => self.pass("decision log", format!("{} can be written", file.display())),
            Err(error) => self.fail("decision log", format!("can't write {}: {error}", file.display()), advice),
        }
    }

    /// A file that holds a secret, if it exists. Its group may be the daemon's own.
    pub fn private_file(&mut self, check: &'static str, path: &Path) {
        if fs::metadata(path).is_ok_and(|found| found.mode() & 0o006 != 0) {
            let advice = "`chmod o-rw` it. If others could reach it, treat the key as stolen: see docs/runbooks.md.";
            self.warn(check, format!("{} is open to every user", path.display()), advice);
        }
    }

    /// A socket that the daemon serves with this mode and group. True if something listens there.
    pub async fn socket(&mut self, path: &Path, mode: u32, group: Option<u32>) -> bool {
        let shown = path.display();
        let advice = "Choose another path, or move that file away.";
        if self.require("socket", listen::check_socket_path(path), advice).is_none() {
            return false;
        }
        let directory_is_safe = self.directory("socket", files::parent(path));
        match UnixStream::connect(path).await {
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let advice = "Run `doctor` as the daemon's user, or as root.";
                self.fail("socket", format!("this user may not connect to {shown}"), advice);
                return false;
            }
            Err(_) => {
                let advice = "Mend any failure here, and start it. If it stops again, its log says why.";
                self.warn("socket", format!("nothing listens on {shown}, so the daemon is not running"), advice);
                return false;
            }
        }
        let Ok(found) = fs::metadata(path) else { return false };
        let (found_mode, advice) =
            (found.mode() & 0o777, "Restart the daemon, which sets the socket's mode and group.");
        if found_mode & !mode != 0 {
            self.fail("socket", format!("{shown} has mode {found_mode:04o}, which is wider than {mode:04o}"), advice);
        } else if found_mode != mode {
            self.warn("socket", format!("{shown} has mode {found_mode:04o}, not {mode:04o}"), advice);
        } else if let Some(group) = group.filter(|group| *group != found.gid()) {
            self.fail("socket", format!("{shown} has group {}, not {group}", found.gid()), advice);
        } else if directory_is_safe {
            self.pass("socket", format!("{shown} accepts connections, and has mode {mode:04o}"));
        }
        true
    }

    /// An address that a daemon which is not running would listen on.
    pub fn port(&mut self, address: SocketAddr) {
        let advice = "Stop what uses the port (`ss -ltnp` names it), or choose another address of this machine.";
        if self.require("port", listen::tcp(address), advice).is_some() {
            self.pass("port", format!("{address} is free"));
        }
    }

    /// Asks a daemon's `/ready`. False if no daemon answers there.
    pub async fn readiness(&mut self, address: SocketAddr) -> bool {
        let ask = async {
            let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
            stream.write_all(b"GET /ready HTTP/1.0\r\n\r\n").await?;
            stream.take(MAX_ANSWER_BYTES).read_to_string(&mut answer).await?;
            Ok::<_, io::Error>(answer)
        };
        let answer = timeout(PATIENCE, ask).await.ok().and_then(Result::ok).unwrap_or_default();
        match (answer.split(' ').nth(1), answer.split_once("\r\n\r\n").map(|(_, body)| body.trim())) {
            (Some("200"), Some("ready")) => self.pass("ready", "the daemon is ready"),
            (Some("503"), Some(reason)) => {
                let advice = "See the other findings, and the daemon's log.";
                self.fail("ready", format!("the daemon is not ready: {reason}"), advice);
            }
            _ => return false,
        }
        true
    }

    /// The address of `--metrics-listen`, if there is one.
    pub async fn metrics_address(&mut self, address: Option<SocketAddr>, is_running: bool) {
        let Some(address) = address.filter(|address| address.port() != 0) else { return };
        if !is_running {
            self.port(address);
        } else if !self.readiness(address).await {
            let advice = "Restart the daemon, if its configuration has changed since it started.";
            self.warn("ready", format!("the daemon does not answer on {address}"), advice);
        }
    }

    /// `whose` clock is this far from `other`.
    pub fn skew(&mut self, whose: &str, other: &str, millis: u64) {
        let skew = Duration::from_millis(millis);
        let message = format!("{whose} is {} off {other}", Span(Duration::from_secs(skew.as_secs())));
        let advice = "Run NTP on both machines; `timedatectl` shows whether a clock is synchronized.";
        if skew.as_secs() >= CLOCK_SKEW_SECONDS.unsigned_abs() {
            self.fail("clock", format!("{message}, so new certificates are refused"), advice);
        } else if skew >= NOTABLE_SKEW {
            self.warn("clock", message, advice);
        } else {
            self.pass("clock", format!("{whose} is within {} of {other}", Span(NOTABLE_SKEW)));
        }
    }
}
