//! The signer's flags and configuration file.

use std::path::PathBuf;

use anyhow::ensure;
use bonafide_client::join_option;
use bonafide_core::time::seconds;
use bonafide_proto::{invite::Invite, ksa::check_name};
use bonafide_runtime::{
    config::{self, ObserveOptions, Span, Usage, required},
    fill_from,
};
use serde::Deserialize;

/// kube-apiserver doesn't start with a lower maximum.
const SHORTEST_MAXIMUM_SECONDS: i64 = 600;
/// The longest lifetime that Kubernetes lets anybody ask for.
const LONGEST_TOKEN_SECONDS: i64 = 1 << 32;

#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
#[group(id = "signer")]
pub struct Options {
    /// A TOML file with any of these options; flags win over it
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// The cluster's name, as it was given to `ksa invite` [required]
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<String>,
    /// The line that `bonafide ksa invite` printed; needed only the first time
    #[arg(long, value_name = "INVITE", env = "BONAFIDE_JOIN", hide_env_values = true)]
    pub join: Option<String>,
    /// Where to keep the keys, and the record of tokens [required]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The API server's --service-account-signing-endpoint: a path, or @NAME for an abstract socket [required]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Reaches the API server beside this signer, to fill token Secrets and to follow pods
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// PEM keys that the cluster has now. The first private one goes on signing; may be repeated
    #[arg(long, value_name = "FILE")]
    #[serde(default)]
    pub import_key: Vec<PathBuf>,
    /// PEM keys that only the controller manager signed with. They stay out of OIDC discovery; may be repeated
    #[arg(long, value_name = "FILE")]
    #[serde(default)]
    pub import_legacy_key: Vec<PathBuf>,
    /// The only user who may call [default: the signer's own]
    #[arg(long, value_name = "UID")]
    pub api_server_uid: Option<u32>,
    /// What `ksa status` calls this signer [default: the host's name]
    #[arg(long, value_name = "NAME")]
    pub name: Option<String>,
    /// The key that seals the signing keys [default: DATA-DIR/kek, made at the first start]
    #[arg(long, value_name = "FILE")]
    pub kek_file: Option<PathBuf>,
    /// Shorten longer tokens to this. Below a year, it also shortens those that Kubernetes extends [default: no limit]
    #[arg(long, value_name = "T")]
    pub max_token_ttl: Option<Span>,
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
        fill_from!(self, file: cluster, join, data_dir, socket, kubeconfig, api_server_uid, name, kek_file);
        fill_from!(self, file: max_token_ttl);
        if self.import_key.is_empty() {
            self.import_key = file.import_key;
        }
        if self.import_legacy_key.is_empty() {
            self.import_legacy_key = file.import_legacy_key;
        }
        self.observe = self.observe.or(file.observe);
        Ok(self)
    }
}

pub(crate) struct Settings {
    pub cluster: String,
    pub name: String,
    pub invite: Option<Invite>,
    pub data_dir: PathBuf,
    pub socket: PathBuf,
    pub kubeconfig: Option<PathBuf>,
    pub import_key: Vec<PathBuf>,
    pub import_legacy_key: Vec<PathBuf>,
    pub api_server_uid: u32,
    pub kek_file: Option<PathBuf>,
    pub max_token_seconds: i64,
}

impl TryFrom<Options> for Settings {
    type Error = anyhow::Error;

    fn try_from(options: Options) -> anyhow::Result<Self> {
        let named = |flag: &str, name: &str| check_name(name).map_err(|why| Usage(format!("--{flag}: {why}")));
        let max_token_seconds = options.max_token_ttl.map_or(LONGEST_TOKEN_SECONDS, |ttl| seconds(ttl.0));
        ensure!(max_token_seconds >= SHORTEST_MAXIMUM_SECONDS, Usage("--max-token-ttl is at least 10m".into()));
        let invite = join_option::parse(options.join.as_deref())?;
        let data_dir = required(options.data_dir, "data-dir")?;
        ensure!(
            invite.as_ref().is_some_and(|invite| invite.token.is_some())
                || data_dir.join(crate::keyring::FILE).exists(),
            Usage(
                "a new signer needs --join, or BONAFIDE_JOIN, with the line that `bonafide ksa invite` prints".into()
            )
        );
        Ok(Self {
            cluster: named("cluster", &required(options.cluster, "cluster")?)?,
            name: named("name", &options.name.unwrap_or_else(bonafide_runtime::host_name))?,
            invite,
            data_dir,
            socket: required(options.socket, "socket")?,
            kubeconfig: options.kubeconfig,
            import_key: options.import_key,
            import_legacy_key: options.import_legacy_key,
            api_server_uid: options.api_server_uid.unwrap_or_else(|| rustix::process::geteuid().as_raw()),
            kek_file: options.kek_file,
            max_token_seconds,
        })
    }
}
