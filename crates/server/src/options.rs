//! The server's flags and configuration file, and the checked settings that come of them.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Context;
use bonafide_core::{Bounds, SpiffeId, TrustDomain};
use bonafide_proto::invite::{ADDRESS_LIST, is_address_list};
use bonafide_runtime::{
    config::{self, ObserveOptions, Span, Usage, required},
    fill_from,
};
use serde::Deserialize;

use crate::{
    federation::https_url,
    recovery::BackupOptions,
    replicas::StoreUrl,
    rotation::schedule::{RotationOptions, Schedule},
};

/// The shortest lifetime of any SVID.
pub const MIN_TTL: Duration = Duration::from_secs(5);
const ONE_SECOND: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// TOML file with these options, written with underscores. Flags win
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// The trust domain to serve, such as prod.example [required]
    #[arg(long, value_name = "TD")]
    pub trust_domain: Option<TrustDomain>,
    /// Where the store, the key-encryption key and admin.sock are kept [required]
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A postgres:// URL, for replicas that share one store [default: the embedded store, in DIR/store]
    #[arg(long, value_name = "URL", env = "BONAFIDE_STORE", hide_env_values = true)]
    pub store: Option<StoreUrl>,
    /// The journal, from which a restore takes what happened after its backup. Best on another disk [default: DIR/journal]
    #[arg(long, value_name = "FILE")]
    pub journal: Option<PathBuf>,
    /// How long after its expiry a certificate stays in the ledger [default: 7d]
    #[arg(long, value_name = "T")]
    pub ledger_retention: Option<Span>,
    /// How long records stay in the audit trail [default: for ever]
    #[arg(long, value_name = "T")]
    pub audit_retention: Option<Span>,
    /// How soon a new audit record is covered by a signed checkpoint [default: 10s]
    #[arg(long, value_name = "T")]
    pub audit_checkpoint_every: Option<Span>,
    /// How long after its SVID has expired a node may still come back. Then it is evicted [default: 90d]
    #[arg(long, value_name = "T")]
    pub node_retention: Option<Span>,
    /// Address for agents and remote administrators [default: 0.0.0.0:8081]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// The addresses that invites name [default: the listening address, or this host's name]
    #[arg(long, value_name = "HOST:PORT,...")]
    pub advertise: Option<String>,
    /// Lifetime of X.509-SVIDs [default: 15m]
    #[arg(long, value_name = "T")]
    pub x509_ttl: Option<Span>,
    /// Lifetime of JWT-SVIDs [default: 5m]
    #[arg(long, value_name = "T")]
    pub jwt_ttl: Option<Span>,
    /// The longest lifetime that is issued or accepted. It also caps the default lifetimes [default: 24h]
    #[arg(long, value_name = "T")]
    pub max_svid_ttl: Option<Span>,
    /// How often holders of our bundle should fetch it again [default: 60s]
    #[arg(long, value_name = "T")]
    pub refresh_hint: Option<Span>,
    /// The age past which trust is stale, and high-risk calls are refused [default: 5m, or --max-stale if that is shorter]
    #[arg(long, value_name = "T")]
    pub revocation_bound: Option<Span>,
    /// The age past which trust has expired, and everything is refused [default: 1h, or --revocation-bound if that is longer]
    #[arg(long, value_name = "T")]
    pub max_stale: Option<Span>,
    /// The key-encryption key [default: DIR/kek, made at the first start]
    #[arg(long, value_name = "FILE")]
    pub kek_file: Option<PathBuf>,
    /// An ID that may administer this server over TLS, beside those with an admin entry. Repeatable
    #[arg(long, value_name = "ID")]
    pub admin_id: Option<Vec<SpiffeId>>,
    /// PEM roots whose certificates admit a node by x509pop. Repeatable
    #[arg(long, value_name = "FILE")]
    pub x509pop_ca: Option<Vec<PathBuf>>,
    #[arg(skip)]
    #[serde(default)]
    pub attestors: crate::nodes::AttestorOptions,
    /// Address for the bundle endpoint, statements, OIDC discovery and the CRL [default: none]
    #[arg(long, value_name = "ADDR")]
    pub federation_listen: Option<SocketAddr>,
    /// The URL that federation offers name [default: from --federation-listen]
    #[arg(long, value_name = "URL")]
    pub federation_url: Option<String>,
    /// PEM chain that serves the endpoint in the https_web profile, reloaded on change [default: none; the profile is https_spiffe]
    #[arg(long, value_name = "FILE")]
    pub federation_cert: Option<PathBuf>,
    /// PEM key of --federation-cert
    #[arg(long, value_name = "FILE")]
    pub federation_key: Option<PathBuf>,
    /// The iss claim of JWT-SVIDs: an https URL under which the federation endpoint serves OIDC discovery
    #[arg(long, value_name = "URL")]
    pub jwt_issuer: Option<String>,
    /// The iss claim of the broker's tokens: an https URL with a path, under which the federation endpoint serves it
    #[arg(long, value_name = "URL")]
    pub broker_issuer: Option<String>,
    /// How many tokens each replica's broker gives one SPIFFE ID in a minute [default: 600]
    #[arg(long, value_name = "N")]
    pub broker_rate: Option<std::num::NonZeroU32>,
    #[command(flatten)]
    #[serde(default)]
    pub rotation: RotationOptions,
    #[command(flatten)]
    #[serde(default)]
    pub backup: BackupOptions,
    #[command(flatten)]
    #[serde(default)]
    pub observe: ObserveOptions,
    #[command(flatten)]
    #[serde(default)]
    pub keys: crate::custody::KeyOptions,
}

impl Options {
    /// Fills what the flags leave open from the `--config` file.
    pub fn with_file(mut self) -> anyhow::Result<Self> {
        let Some(path) = &self.config else { return Ok(self) };
        let file: Self = config::load(path)?;
        fill_from!(self, file: trust_domain, data_dir, listen, advertise, x509_ttl, jwt_ttl, max_svid_ttl, refresh_hint);
        fill_from!(self, file: revocation_bound, max_stale, kek_file, admin_id, x509pop_ca, jwt_issuer);
        fill_from!(self, file: federation_listen, federation_url, federation_cert, federation_key, broker_issuer);
        self.attestors = file.attestors;
        fill_from!(self, file: store, journal, ledger_retention, node_retention);
        fill_from!(self, file: audit_retention, audit_checkpoint_every, broker_rate);
        self.backup = self.backup.or(file.backup);
        self.rotation = self.rotation.or(file.rotation);
        self.keys = self.keys.or(file.keys);
        self.observe = self.observe.or(file.observe);
        Ok(self)
    }
}

#[derive(Debug)]
pub struct Settings {
    pub domain: TrustDomain,
    pub data_dir: PathBuf,
    /// `None` for the embedded store.
    pub store: Option<bonafide_store::Address>,
    pub journal: PathBuf,
    pub backup: BackupOptions,
    pub ledger_retention: Duration,
    pub audit_retention: Option<Duration>,
    pub audit_checkpoint_every: Duration,
    pub broker_rate: u32,
    pub node_retention: Duration,
    pub listen: SocketAddr,
    pub advertise: Option<String>,
    pub x509_ttl: Duration,
    pub jwt_ttl: Duration,
    pub refresh_hint: Duration,
    pub bounds: Bounds,
    pub schedule: Schedule,
    pub kek_file: Option<PathBuf>,
    pub keys: crate::custody::KeyOptions,
    pub admin_ids: Vec<SpiffeId>,
    pub x509pop_ca: Vec<PathBuf>,
    pub attestors: crate::nodes::AttestorOptions,
    pub federation_listen: Option<SocketAddr>,
    pub federation_url: Option<String>,
    /// The certificate and key files of the `https_web` profile.
    pub federation_files: Option<(PathBuf, PathBuf)>,
    pub broker_issuer: Option<String>,
    pub jwt_issuer: Option<String>,
}

impl Settings {
    pub fn kek_file(&self) -> PathBuf {
        self.kek_file.clone().unwrap_or_else(|| self.data_dir.join("kek"))
    }
}

pub fn require(holds: bool, message: impl Into<String>) -> Result<(), Usage> {
    if holds { Ok(()) } else { Err(Usage(message.into())) }
}

/// Fills in the bounds that are not given, and says why some can't work.
pub fn bounds(defaults: Bounds, [bound, stale, ttl]: [Option<Duration>; 3]) -> Result<Bounds, Usage> {
    let revocation_bound = bound.unwrap_or(defaults.revocation_bound.min(stale.unwrap_or(Duration::MAX)));
    let max_stale = stale.unwrap_or(defaults.max_stale.max(revocation_bound));
    let max_svid_ttl = ttl.unwrap_or(defaults.max_svid_ttl);
    require(revocation_bound >= ONE_SECOND, "--revocation-bound and --max-stale are at least 1s")?;
    require(max_stale >= revocation_bound, "--max-stale is at least as long as --revocation-bound")?;
    require(max_svid_ttl >= MIN_TTL, "--max-svid-ttl is at least 5s")?;
    Ok(Bounds { revocation_bound, max_stale, max_svid_ttl })
}

impl TryFrom<Options> for Settings {
    type Error = anyhow::Error;

    fn try_from(options: Options) -> anyhow::Result<Self> {
        let given = [options.revocation_bound, options.max_stale, options.max_svid_ttl];
        let bounds = bounds(Bounds::default(), given.map(|span| span.map(|span| span.0)))?;
        let lifetime = |flag, given: Option<Span>, default: Duration| {
            let (ttl, longest) =
                (given.map_or(default.min(bounds.max_svid_ttl), |span| span.0), Span(bounds.max_svid_ttl));
            require((MIN_TTL..=longest.0).contains(&ttl), format!("--{flag} is from 5s to --max-svid-ttl, {longest}"))?;
            anyhow::Ok(ttl)
        };
        let refresh_hint = options.refresh_hint.map_or(Duration::from_mins(1), |span| span.0);
        require(refresh_hint >= ONE_SECOND, "--refresh-hint is at least 1s")?;
        require(options.advertise.as_deref().is_none_or(is_address_list), format!("--advertise {ADDRESS_LIST}"))?;
        let node_retention = options.node_retention.map_or(Duration::from_hours(90 * 24), |span| span.0);
        require(node_retention >= ONE_SECOND, "--node-retention is at least 1s")?;
        let audit_retention = options.audit_retention.map(|span| span.0);
        require(audit_retention.is_none_or(|kept| kept >= ONE_SECOND), "--audit-retention is at least 1s")?;
        let audit_checkpoint_every = options.audit_checkpoint_every.map_or(Duration::from_secs(10), |span| span.0);
        let is_sensible = (Duration::from_millis(100)..=Duration::from_hours(24)).contains(&audit_checkpoint_every);
        require(is_sensible, "--audit-checkpoint-every is from 100ms to 24h")?;
        let federation_files = options.federation_cert.clone().zip(options.federation_key.clone());
        let half_a_pair = options.federation_cert.is_some() != options.federation_key.is_some();
        require(!half_a_pair, "--federation-cert and --federation-key go together")?;
        require(
            options.federation_listen.is_some() || (federation_files.is_none() && options.federation_url.is_none()),
            "--federation-cert and --federation-url need --federation-listen",
        )?;
        let url = |flag: &str, text: Option<&str>| text.map(https_url).transpose().context(Usage(format!("--{flag}")));
        url("federation-url", options.federation_url.as_deref())?;
        let issuer = url("jwt-issuer", options.jwt_issuer.as_deref())?;
        require(issuer.is_none_or(|issuer| issuer.query().is_none()), "--jwt-issuer has no query")?;
        let broker_issuer = crate::broker::checked_issuer(&options)?;

        let BackupOptions { dir, every, keep } = &options.backup;
        require(
            dir.is_some() || (every.is_none() && keep.is_none()),
            "--backup-every and --backup-keep need --backup-dir",
        )?;

        let (domain, data_dir) =
            (required(options.trust_domain, "trust-domain")?, required(options.data_dir, "data-dir")?);
        Ok(Self {
            domain,
            journal: options.journal.unwrap_or_else(|| data_dir.join("journal")),
            backup: options.backup,
            data_dir,
            store: options.store.map(|url| url.0.parse()).transpose().context(Usage("--store".into()))?,
            ledger_retention: options.ledger_retention.map_or(Duration::from_hours(7 * 24), |span| span.0),
            node_retention,
            audit_retention,
            audit_checkpoint_every,
            broker_rate: options.broker_rate.map_or(600, Into::into),
            listen: options.listen.unwrap_or(([0, 0, 0, 0], 8081).into()),
            advertise: options.advertise,
            x509_ttl: lifetime("x509-ttl", options.x509_ttl, Duration::from_mins(15))?,
            jwt_ttl: lifetime("jwt-ttl", options.jwt_ttl, Duration::from_mins(5))?,
            refresh_hint: Duration::from_secs(refresh_hint.as_secs()),
            bounds,
            schedule: Schedule::new(&options.rotation, bounds, refresh_hint, options.jwt_issuer.is_some())?,
            keys: options.keys.checked(options.kek_file.is_some())?,
            kek_file: options.kek_file,
            admin_ids: options.admin_id.unwrap_or_default(),
            x509pop_ca: options.x509pop_ca.unwrap_or_default(),
            attestors: options.attestors,
            federation_listen: options.federation_listen,
            federation_url: options.federation_url,
            federation_files,
            jwt_issuer: options.jwt_issuer,
            broker_issuer,
        })
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    #[test]
    fn giving_a_stated_default_changes_no_setting() {
        let command = Options::augment_args(Command::new("server"));
        let settings = |flag: Option<String>| {
            let words = ["server", "--trust-domain=a.test", "--data-dir=data"].into_iter().chain(flag.as_deref());
            let options = Options::from_arg_matches(&command.clone().get_matches_from(words)).unwrap();
            format!("{:?}", Settings::try_from(options).unwrap())
        };
        let fixed_default = |flag: &clap::Arg| {
            let (name, help) = (flag.get_long()?, flag.get_help()?.to_string());
            let value = help.split_once("[default: ")?.1.split([',', ']']).next()?;
            // The backups' defaults are filled in later.
            let is_fixed = value.starts_with(|first: char| first.is_ascii_digit()) && !name.starts_with("backup");
            is_fixed.then(|| format!("--{name}={value}"))
        };
        let stated: Vec<_> = command.get_arguments().filter_map(fixed_default).collect();
        assert!(stated.len() >= 16, "{stated:?}");
        for flag in stated {
            assert_eq!(settings(Some(flag.clone())), settings(None), "{flag}");
        }
    }
}
