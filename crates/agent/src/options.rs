//! The agent's flags and configuration file.

use std::{collections::BTreeMap, fmt, path::PathBuf, str::FromStr};

use anyhow::{Context, bail};
use bonafide_client::{EvidenceOptions, join_option};
use bonafide_policy::Routes;
use bonafide_proto::invite::Invite;
use bonafide_runtime::{
    config::{self, ObserveOptions},
    fill_from,
};
use serde::Deserialize;

use crate::linux;

#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
#[group(id = "agent")]
pub struct Options {
    /// A TOML file with any of these options; flags win over it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// The line that `bonafide node invite` printed; needed only the first time
    #[arg(long, value_name = "INVITE", env = "BONAFIDE_JOIN", hide_env_values = true)]
    pub join: Option<String>,
    /// Where the servers are [default: the invite's addresses]
    #[arg(long, value_name = "HOST:PORT,...")]
    pub servers: Option<String>,
    /// Where to keep the node key [required]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// Where to serve the Workload API, in a directory that only the agent can write [required]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The socket's permissions, in octal [default: 0666, or 0660 with --socket-group]
    #[arg(long, value_name = "MODE")]
    pub socket_mode: Option<Mode>,
    /// The socket's group, by name or number
    #[arg(long, value_name = "GROUP")]
    pub socket_group: Option<String>,
    #[command(flatten)]
    #[serde(default)]
    pub node: EvidenceOptions,
    /// How many X.509-SVIDs to hold before any workload asks [default: 1000]
    #[arg(long, value_name = "COUNT")]
    pub prefetch: Option<usize>,
    /// The largest executable to hash for unix:sha256, in MiB [default: 1024]
    #[arg(long, value_name = "MIB")]
    pub max_hashed_mib: Option<u32>,
    /// A socket of Docker or Podman, for docker selectors. Repeatable [default: their usual ones]
    #[arg(long, value_name = "PATH")]
    pub docker_socket: Option<Vec<PathBuf>>,
    /// Append a JSON line for each authorization decision to this file, or send it as OTLP to this http(s) URL
    /// [default: standard output]
    #[arg(long, value_name = "FILE-OR-URL")]
    pub decision_log: Option<PathBuf>,
    #[command(flatten)]
    #[serde(default)]
    pub kubelet: crate::attest::KubeletOptions,
    /// Named lists of routes, for Envoy and nginx to refer to.
    #[arg(skip)]
    #[serde(default)]
    pub routes: BTreeMap<String, Routes>,
    #[arg(skip)]
    #[serde(default)]
    pub sds: SdsOptions,
    #[command(flatten)]
    #[serde(default)]
    pub observe: ObserveOptions,
}

impl Options {
    /// Fills what the flags leave open from the `--config` file.
    pub fn with_file(mut self) -> anyhow::Result<Self> {
        self.join = join_option::given(self.join);
        let Some(path) = &self.config else { return Ok(self) };
        let file: Self = config::load(path)?;
        fill_from!(self, file: join, servers, data_dir, socket, socket_mode, socket_group);
        self.node = self.node.or(file.node);
        fill_from!(self, file: prefetch, max_hashed_mib, docker_socket, decision_log);
        (self.routes, self.sds) = (file.routes, file.sds);
        self.sds.check().with_context(|| path.display().to_string())?;
        self.kubelet = self.kubelet.or(file.kubelet);
        self.observe = self.observe.or(file.observe);
        Ok(self)
    }

    pub(crate) fn invite(&self) -> anyhow::Result<Option<Invite>> {
        join_option::parse(self.join.as_deref())
    }

    /// The socket's mode and group.
    pub(crate) fn socket_access(&self) -> anyhow::Result<(u32, Option<u32>)> {
        let number = |group: &str| match group.parse() {
            Ok(gid) => Ok(gid),
            Err(_) => linux::group_id(group)?.with_context(|| format!("--socket-group: there is no group {group:?}")),
        };
        let group = self.socket_group.as_deref().map(number).transpose()?;
        let default = if group.is_some() { 0o660 } else { 0o666 };
        Ok((self.socket_mode.map_or(default, |mode| mode.0), group))
    }
}

/// Leaves out the invite.
impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options")
            .field("data_dir", &self.data_dir)
            .field("socket", &self.socket)
            .finish_non_exhaustive()
    }
}

/// The `[sds]` table, with SPIRE's keys.
#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SdsOptions {
    /// The name under which Envoy gets the caller's first X.509-SVID [default: `default`]
    pub default_svid_name: String,
    /// The name of our own domain's roots [default: `ROOTCA`]
    pub default_bundle_name: String,
    /// The name of our roots together with those of each federated domain [default: `ALL`]
    pub default_all_bundles_name: String,
    /// Send roots as plain trusted CAs, in place of Envoy's SPIFFE validator
    pub disable_spiffe_cert_validation: bool,
}

impl Default for SdsOptions {
    fn default() -> Self {
        Self {
            default_svid_name: "default".into(),
            default_bundle_name: "ROOTCA".into(),
            default_all_bundles_name: "ALL".into(),
            disable_spiffe_cert_validation: false,
        }
    }
}

impl SdsOptions {
    fn check(&self) -> anyhow::Result<()> {
        let [svid, own, all] = [&self.default_svid_name, &self.default_bundle_name, &self.default_all_bundles_name];
        let is_plain = |name: &&String| !name.is_empty() && !name.starts_with("spiffe://");
        if svid == own || svid == all || own == all || ![svid, own, all].iter().all(is_plain) {
            bail!("the three names in [sds] must differ, and none may be empty or a SPIFFE ID");
        }
        Ok(())
    }
}

/// File permissions, written in octal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mode(pub u32);

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bits = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8).ok();
        bits.filter(|bits| *bits <= 0o777).map(Self).ok_or("a mode is an octal number up to 0777, such as 0660")
    }
}

impl TryFrom<String> for Mode {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_win_over_the_file_and_an_empty_invite_is_none() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "join = 'line'\nprefetch = 5\nsocket_mode = '0600'\n[observe]\nlog_level = 'warn'")
            .unwrap();
        let config = Some(file.path().into());
        let flags = Options { config, join: Some(String::new()), prefetch: Some(7), ..Options::default() };
        let options = flags.with_file().unwrap();
        assert_eq!((options.join.as_deref(), options.prefetch), (Some("line"), Some(7)));
        assert_eq!(options.socket_access().unwrap(), (0o600, None));
        assert!(options.observe.log_level.is_some());
    }

    #[test]
    fn naming_a_group_closes_the_socket_to_others() {
        let access = |group: &str| Options { socket_group: Some(group.into()), ..Options::default() }.socket_access();
        assert_eq!(access("root").unwrap(), (0o660, Some(0)));
        assert_eq!(access("1234").unwrap(), (0o660, Some(1234)));
        assert!(access("no such group").unwrap_err().to_string().contains("there is no group"));
        assert!(["888", "1777", "rw"].iter().all(|bad| bad.parse::<Mode>().is_err()));
    }
}
