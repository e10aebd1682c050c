//! The machine that a run takes place on.

use std::{
    env, fs,
    process::Command,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    process::{Resource, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use crate::system::{Programs, System};

/// The date, the versions and the hardware.
pub struct Conditions {
    ours: String,
    peers: Vec<(System, String)>,
    pub hardware: String,
}

impl Conditions {
    pub fn text(&self, systems: &[System]) -> String {
        let peers = self.peers.iter().filter(|(system, _)| systems.contains(system));
        peers.fold(self.ours.clone(), |programs, (_, version)| format!("{programs}, {version}"))
    }
}

pub fn conditions(programs: &Programs) -> Result<Conditions> {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let date = now.split('T').next().unwrap_or_default();
    let commit = first_line(Command::new("git").args(["describe", "--always", "--dirty"]));
    let commit = commit.map_or(String::new(), |commit| format!(", commit {commit}"));
    let mut peers = Vec::new();
    if !programs.spire.as_os_str().is_empty() {
        let spire = first_line(Command::new(programs.spire.join("spire-server")).arg("--version"))?;
        peers.push((System::SpireTuned, format!("SPIRE {spire}")));
    }
    for (&system, program) in &programs.proxies {
        let line = first_line(Command::new(program).arg(if system == System::Envoy { "--version" } else { "-v" }))?;
        let is_version = |word: &&str| word.split('.').map(str::parse::<u32>).filter(Result::is_ok).count() == 3;
        let version = line.split([' ', '/', '-']).rfind(is_version);
        peers.push((system, format!("{system} {}", version.with_context(|| format!("{line:?} names no version"))?)));
    }
    let cores = std::thread::available_parallelism()?;
    let processor = proc_field("/proc/cpuinfo", "model name").unwrap_or_else(|_| env::consts::ARCH.into());
    let memory = proc_mebibytes("/proc/meminfo", "MemTotal")? / 1024.0;
    let kernel = first_line(Command::new("uname").arg("-sr"))?;
    let files = first_line(Command::new("findmnt").args(["-no", "FSTYPE", "--target"]).arg(env::temp_dir()))?;
    Ok(Conditions {
        ours: format!("{date}{commit}"),
        peers,
        hardware: format!("{cores} cores ({processor}), {memory:.0} GiB, {kernel}, data on {files}"),
    })
}

/// Of what a command prints. SPIRE prints its version on standard error.
pub fn first_line(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("can't run {command:?}"))?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "{command:?} failed with {}: {}", output.status, text.trim());
    Ok(text.trim_start().lines().next().unwrap_or_default().into())
}

fn proc_field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("can't read {path}"))?;
    let field = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    Ok(field.with_context(|| format!("{path} has no {name}"))?.1.trim().into())
}

pub fn proc_mebibytes(path: &str, name: &str) -> Result<f64> {
    Ok(proc_field(path, name)?.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

/// Lifts the usual limit of 1,024 open files.
pub fn allow_many_connections() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// Keeps this thread on one core until it is dropped, and another core for the process under test, if there is one.
pub struct Cores {
    all: CpuSet,
    ours: CpuSet,
    other: CpuSet,
}

impl Cores {
    pub fn split() -> Result<Self> {
        let (all, mut ours, mut other) = (sched_getaffinity(None)?, CpuSet::new(), CpuSet::new());
        let mut allowed = (0..CpuSet::MAX_CPU).filter(|&core| all.is_set(core));
        let first = allowed.next().context("no core is allowed")?;
        ours.set(first);
        other.set(allowed.next_back().unwrap_or(first));
        sched_setaffinity(None, &ours)?;
        Ok(Self { all, ours, other })
    }

    /// A process that `start` starts stays on the other core.
    pub fn on_the_other<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        sched_setaffinity(None, &self.other)?;
        let started = start();
        sched_setaffinity(None, &self.ours)?;
        started
    }
}

impl Drop for Cores {
    fn drop(&mut self) {
        // It fails only if all of those cores have been taken away since.
        let _ = sched_setaffinity(None, &self.all);
    }
}

/// User and system time of all of a process's threads, past and present, as the scheduler counts it in nanoseconds.
#[expect(unsafe_code, reason = "neither std nor rustix reads another process's CPU clock")]
pub fn cpu_time(pid: u32) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only through its pointer, to a local of the right type.
    let found = unsafe {
        libc::clock_getcpuclockid(pid.cast_signed(), &raw mut clock) == 0
            && libc::clock_gettime(clock, &raw mut time) == 0
    };
    ensure!(found, "can't read the CPU clock of process {pid}");
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}

#[cfg(test)]
mod tests {
    use rustix::time::{ClockId, clock_gettime};

    use super::*;

    #[test]
    fn cpu_time_includes_threads_that_have_ended() {
        let work = Duration::from_millis(20);
        let before = cpu_time(std::process::id()).unwrap();
        let spin = move || while Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap() < work {};
        std::thread::spawn(spin).join().unwrap();
        assert!(cpu_time(std::process::id()).unwrap() - before >= work);
    }
}
