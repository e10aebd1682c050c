//! A `postgres://` URL, and the TLS that it asks for.

use std::{
    fmt,
    fs::File,
    io::Read,
    net::IpAddr,
    str::FromStr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bonafide_core::pem;
use percent_encoding::percent_decode_str;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio_postgres::{
    Config,
    config::{Host, SslMode, TargetSessionAttrs},
};

use super::connection::describe;

pub(super) const NETWORK_PATIENCE: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 5432;
const MAX_FILE_BYTES: u64 = 4 << 20;

/// It never repeats the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct AddressError(String);

/// Shown without its user and password.
#[derive(Clone)]
pub struct Address {
    config: Config,
    root_file: Option<String>,
    /// The certificate and the key.
    client_files: Option<(String, String)>,
    /// The place of the host that last took a connection, which all clones share.
    last_used: Arc<AtomicUsize>,
}

fn is_local(host: &Host) -> bool {
    match host {
        Host::Unix(_) => true,
        Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|address: IpAddr| address.is_loopback()),
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(url: &str) -> Result<Self, AddressError> {
        let invalid = |why: &str| AddressError(why.into());
        let (base, query) = url.trim().split_once('?').unwrap_or((url.trim(), ""));
        if !["postgres://", "postgresql://"].iter().any(|scheme| base.starts_with(scheme)) {
            return Err(invalid("it reads postgres://USER@HOST:PORT/DATABASE"));
        }
        // The driver knows none of libpq's TLS parameters.
        let (mut tls, mut others) = ([const { None }; 4], Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            match ["sslmode", "sslrootcert", "sslcert", "sslkey"].iter().position(|known| *known == name) {
                Some(index) => tls[index] = Some(percent_decode_str(value).decode_utf8_lossy().into_owned()),
                None => others.push(pair),
            }
        }
        let [mode, root_file, certificate, key] = tls;
        let parsed = format!("{base}?{}", others.join("&")).parse::<Config>();
        // The driver's own message can quote a piece of a password that was not percent-encoded.
        let mut config = parsed.or(Err(invalid(
            "it has a port or parameter that is not valid; percent-encode a password, or put it in PGPASSWORD",
        )))?;
        if config.get_hosts().is_empty() {
            return Err(invalid("it names no host"));
        }
        if config.get_hosts().iter().any(|host| matches!(host, Host::Tcp(name) if name.contains('@')))
            || config.get_dbname().is_some_and(|name| name.contains('@'))
        {
            return Err(invalid("it has a second @; percent-encode a password, or put it in PGPASSWORD"));
        }
        let (hosts, ports, addresses) =
            (config.get_hosts().len(), config.get_ports().len(), config.get_hostaddrs().len());
        if ![0, 1, hosts].contains(&ports) || ![0, hosts].contains(&addresses) {
            return Err(invalid("it needs one port or hostaddr for each host"));
        }
        if certificate.is_some() != key.is_some() {
            return Err(invalid("sslcert and sslkey go together"));
        }

        let stays_here =
            config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        config.ssl_mode(match mode.as_deref() {
            Some("disable") => SslMode::Disable,
            None | Some("prefer" | "allow") if stays_here && root_file.is_none() && key.is_none() => SslMode::Disable,
            None | Some("prefer" | "allow" | "require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(_) => return Err(invalid("sslmode is verify-full or disable")),
        });
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            // A Secret that was made from a file ends with that file's line break.
            config.password(password.trim_end_matches(['\r', '\n']));
        }
        let root_file = root_file.filter(|file| file != "system");
        Ok(Self { config, root_file, client_files: certificate.zip(key), last_used: Arc::default() })
    }
}

fn read<T, E: fmt::Display>(file: &str, parse: fn(&[u8]) -> Result<T, E>) -> Result<T, String> {
    let mut text = Vec::new();
    let read = File::open(file).and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut text));
    if read.map_err(|error| format!("can't read {file}: {error}"))? as u64 > MAX_FILE_BYTES {
        return Err(format!("{file} is larger than the limit of 4 MiB"));
    }
    parse(&text).map_err(|error| format!("can't use {file}: {error}"))
}

fn name(host: &Host) -> String {
    match host {
        Host::Tcp(name) => name.clone(),
        Host::Unix(directory) => directory.display().to_string(),
    }
}

impl Address {
    /// Each host by itself, with its place and name. The driver would wait for ever on one that accepts and then says
    /// nothing. The one last used comes first, so that a silent one is not waited for again.
    pub(super) fn hosts(&self) -> Vec<(usize, String, Config)> {
        let all = &self.config;
        let alone = |(index, host): (usize, &Host)| {
            let mut one = Config::new();
            let port = all.get_ports().get(index).or(all.get_ports().first()).copied().unwrap_or(DEFAULT_PORT);
            one.host(name(host)).port(port);
            all.get_hostaddrs().get(index).into_iter().for_each(|address| _ = one.hostaddr(*address));
            all.get_user().into_iter().for_each(|user| _ = one.user(user));
            all.get_password().into_iter().for_each(|password| _ = one.password(password));
            all.get_dbname().into_iter().for_each(|database| _ = one.dbname(database));
            all.get_options().into_iter().for_each(|options| _ = one.options(options));
            one.application_name(all.get_application_name().unwrap_or("bonafide"));
            one.ssl_mode(all.get_ssl_mode()).ssl_negotiation(all.get_ssl_negotiation());
            one.channel_binding(all.get_channel_binding());
            // A standby's answers may be old, so none is ever used.
            one.target_session_attrs(TargetSessionAttrs::ReadWrite);
            one.connect_timeout(NETWORK_PATIENCE).tcp_user_timeout(2 * NETWORK_PATIENCE);
            one.keepalives(true).keepalives_idle(2 * NETWORK_PATIENCE).keepalives_interval(NETWORK_PATIENCE);
            (index, name(host), one)
        };
        let mut hosts: Vec<_> = all.get_hosts().iter().enumerate().map(alone).collect();
        hosts.rotate_left(self.last_used.load(Relaxed));
        hosts
    }

    pub(super) fn note_used(&self, place: usize) {
        self.last_used.store(place, Relaxed);
    }

    /// Always checks the chain and the host's name. The files are read anew for each connection.
    pub(super) fn tls(&self) -> Result<ClientConfig, String> {
        let failed = |error: rustls::Error| describe(&error);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().map_err(failed)?;
        let mut roots = RootCertStore::empty();
        if let Some(file) = &self.root_file {
            roots.add_parsable_certificates(read(file, pem::certificates)?);
        }
        let builder = if self.root_file.is_none() && self.config.get_ssl_mode() != SslMode::Disable {
            builder.with_platform_verifier().map_err(failed)?
        } else {
            builder.with_root_certificates(roots)
        };
        let mut config = match &self.client_files {
            Some((chain, key)) => builder
                .with_client_auth_cert(read(chain, pem::certificates)?, read(key, pem::private_key)?)
                .map_err(failed)?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".into()];
        Ok(config)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.config.get_hosts().iter().map(name).collect();
        write!(f, "postgres://{}/{}", hosts.join(","), self.config.get_dbname().unwrap_or_default())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connection_that_stays_on_this_machine_goes_without_tls_unasked() {
        let is_tls = |url: &str| url.parse::<Address>().unwrap().config.get_ssl_mode() == SslMode::Require;
        for plain in ["u@127.0.0.1:5/d", "u@[::1]/d", "u@%2Frun%2Fpg/d", "u@localhost/d", "u@db/d?sslmode=disable"] {
            assert!(!is_tls(&format!("postgres://{plain}")), "{plain}");
        }
        for tls in [
            "u@db/d",
            "u@db/d?sslmode=prefer",
            "u@localhost,db/d",
            "u@localhost/d?hostaddr=192.0.2.1",
            "u@localhost/d?sslrootcert=%2Fca.pem",
            "u@localhost/d?application_name=x&sslmode=require",
        ] {
            assert!(is_tls(&format!("postgresql://{tls}")), "{tls}");
        }
    }

    #[test]
    fn a_password_is_never_shown_however_it_is_mistyped() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..3000 {
            let noise: String =
                (0..rng.usize(..4)).map(|_| char::from(*rng.choice(b"@:/?&=%#[], ").unwrap())).collect();
            let url = format!("postgres://user:hunter{noise}secret@db:5432/name?sslmode=verify-full");
            let shown = format!("{:?}", url.parse::<Address>());
            assert!(!shown.contains("hunter") && !shown.contains("secret"), "{url}: {shown}");
        }
    }
}
