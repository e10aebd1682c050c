//! `bonafide exec`: runs a program that only reads files, and keeps its SVIDs and bundles current in them.

pub mod contents;
mod credentials;
mod directory;
mod guard;
mod linux;

use std::{
    ffi::OsString,
    fmt::Display,
    io::{ErrorKind, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::Context;
use bonafide_runtime::config::Span;
use bonafide_tls::clock;
use bonafide_workload::{Client, Error, retry};
use clap::builder::NonEmptyStringValueParser;
use rustix::process::Signal;
use tokio::{
    process::{Child, Command},
    sync::mpsc::Receiver,
};

use self::{contents::Contents, credentials::Credentials, directory::Directory, guard::Guard, linux::Caught};
use super::endpoint::{Choice, Endpoint, advise};
use crate::exit::ExitCode;

/// Timers don't see a suspend or a step of the wall clock, so lifetimes are looked at this often.
const TICK: Duration = Duration::from_secs(1);
/// `--signal` waits this long after the start, so that it doesn't kill a program that has yet to set its handler.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also keep a JWT-SVID for this audience in a file. Repeat it for more files
    #[arg(long, value_name = "AUDIENCE", value_parser = NonEmptyStringValueParser::new())]
    audience: Vec<String>,
    /// Keep no X.509-SVID, for an entry that allows only JWT-SVIDs
    #[arg(long, requires = "audience")]
    jwt_only: bool,
    /// Keep the files in DIR/current. DIR must be in memory [default: a new one in XDG_RUNTIME_DIR or /dev/shm]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// Send the command this signal, such as HUP, whenever the files change [default: none]
    #[arg(long, value_name = "SIGNAL", value_parser = linux::parse_signal)]
    signal: Option<Signal>,
    /// How long to wait for the agent and the identity before giving up
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    wait: Span,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    endpoint: Endpoint,
    #[arg(long = guard::FLAG, hide = true, exclusive = true)]
    guard: Option<PathBuf>,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some(path) = &args.guard {
        guard::serve(path)?;
        return Ok(ExitCode::SUCCESS);
    }
    let client = args.endpoint.client()?;
    let mut signals = linux::catch_signals().context("can't catch signals")?;
    // Declared first, it is dismissed only after the directory has removed its files.
    let guard;
    let directory = match &args.dir {
        Some(path) => Directory::fixed(path).await?,
        None => Directory::temporary()?,
    };
    guard = Guard::start(&directory).context("can't start the process that cleans up after a kill")?;
    let credentials = tokio::select! {
        connected = wait_for_identity(&client, &args) => connected.map_err(advise)?,
        signal = fatal_signal(&mut signals) => return Ok(code_for_signal(signal.as_raw())),
    };

    let mut files = Files { published: credentials.snapshot().contents, directory, credentials, complaint: None };
    files.directory.publish(&files.published)?;
    let mut child = match spawn(&mut command(&args, &files.directory.current())?) {
        Ok(child) => child,
        Err(code) => return Ok(code),
    };
    if let Err(error) = guard.watch(&child) {
        say(format_args!("if this process is killed, the command will keep running: {error}"));
    }
    let status = supervise(&mut child, &mut files, &mut signals, args.signal).await?;
    Ok(code_for(status))
}

/// Runs a command, passes our signals on to it, and gives its exit code.
pub async fn run_to_its_end(command: &mut Command) -> anyhow::Result<ExitCode> {
    let mut signals = linux::catch_signals().context("can't catch signals")?;
    let mut child = match spawn(command) {
        Ok(child) => child,
        Err(code) => return Ok(code),
    };
    loop {
        tokio::select! {
            status = child.wait() => return status.map(code_for).context("can't wait for the command"),
            Some(caught) = signals.recv() => caught.forward(&child),
        }
    }
}

fn spawn(command: &mut Command) -> Result<Child, ExitCode> {
    command.spawn().map_err(|error| {
        eprintln!("bonafide: can't run {:?}: {error}", command.as_std().get_program());
        // As shells have it.
        ExitCode(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
    })
}

fn code_for(status: ExitStatus) -> ExitCode {
    status.signal().map_or_else(|| ExitCode(status.code().unwrap_or(1) as u8), code_for_signal)
}

async fn wait_for_identity(client: &Client, args: &Args) -> Result<Credentials, Error> {
    let connect = || Credentials::connect(client, args.choice.clone().into(), &args.audience, !args.jwt_only);
    match connect().await {
        Err(error) if error.may_pass() && !args.wait.0.is_zero() => {
            say(format_args!("waiting up to {} for an identity: {error}", args.wait));
            retry(args.wait.0, connect).await
        }
        outcome => outcome,
    }
}

/// The next signal that would have ended us, had we not caught it.
async fn fatal_signal(signals: &mut Receiver<Caught>) -> Signal {
    while let Some(caught) = signals.recv().await {
        if caught.signal != Signal::WINCH {
            return caught.signal;
        }
    }
    std::future::pending().await
}

fn code_for_signal(number: i32) -> ExitCode {
    ExitCode((128 + number) as u8)
}

fn command(args: &Args, current: &Path) -> anyhow::Result<Command> {
    let (program, arguments) = args.command.split_first().context("there is no command to run")?;
    let mut command = Command::new(program);
    command.args(arguments).env("BONAFIDE_DIR", current).kill_on_drop(true);
    let x509 = |name: &str| (!args.jwt_only).then(|| PathBuf::from(name));
    for (variable, name) in [
        ("BONAFIDE_SVID_FILE", x509(contents::SVID)),
        ("BONAFIDE_KEY_FILE", x509(contents::KEY)),
        ("BONAFIDE_BUNDLE_FILE", x509(contents::BUNDLE)),
        ("BONAFIDE_CRL_FILE", x509(contents::CRL)),
        ("BONAFIDE_JWT_FILE", args.audience.first().map(|audience| contents::token_path(audience))),
        ("BONAFIDE_JWT_BUNDLE_FILE", Some(contents::JWT_BUNDLE.into())),
    ] {
        match name {
            Some(name) => command.env(variable, current.join(name)),
            // One that an outer `exec` set would lead to another identity.
            None => command.env_remove(variable),
        };
    }
    Ok(command)
}

async fn supervise(
    child: &mut Child,
    files: &mut Files,
    signals: &mut Receiver<Caught>,
    on_change: Option<Signal>,
) -> anyhow::Result<ExitStatus> {
    let (started, mut signal_owed) = (Instant::now(), false);
    loop {
        let (changed, next_look) = files.refresh();
        signal_owed |= changed;
        if let Some(signal) = on_change.filter(|_| signal_owed && started.elapsed() >= SETTLING) {
            linux::send(child, signal);
            signal_owed = false;
        }
        tokio::select! {
            status = child.wait() => return status.context("can't wait for the command"),
            Some(caught) = signals.recv() => caught.forward(child),
            () = files.credentials.changed() => {}
            () = tokio::time::sleep(next_look) => {}
        }
    }
}

/// Keeps a directory in step with the credentials.
struct Files {
    credentials: Credentials,
    directory: Directory,
    published: Contents,
    /// The last problem that was reported, so that none is repeated.
    complaint: Option<String>,
}

impl Files {
    /// Whether the files changed, and how soon to look again.
    fn refresh(&mut self) -> (bool, Duration) {
        let now = self.credentials.snapshot();
        let mut complaint = now.problem.map(|problem| problem.to_string());
        let withdrawn = self.published.iter().any(|(name, _)| !now.contents.has(name));
        let mut changed = now.contents != self.published;
        if changed {
            match self.directory.publish(&now.contents) {
                Ok(()) => self.published = now.contents,
                Err(error) => {
                    complaint = Some(format!("{error:#}"));
                    // What is withdrawn goes even if nothing can be written in its place.
                    changed = withdrawn && directory::clear(self.directory.path()).is_ok();
                    if changed {
                        self.published = Contents::default();
                    }
                }
            }
        }
        self.directory.prune(withdrawn);
        if complaint != self.complaint {
            say(complaint.as_deref().unwrap_or("the files are current again"));
            self.complaint = complaint;
        }
        (changed, TICK.min(clock::now().until(now.expires_at)))
    }
}

/// Standard error is the command's too, and may be closed.
fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("bonafide exec: {message}\n").as_bytes());
}
