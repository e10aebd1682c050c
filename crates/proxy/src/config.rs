//! The configuration file.

use std::{
    collections::HashSet,
    fmt,
    net::SocketAddr,
    num::NonZeroU32,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use bonafide_core::SpiffeId;
use bonafide_policy::{Call, Resource, Routes};
use bonafide_runtime::config::{self, ObserveOptions, Span};
use bonafide_workload::{Address, Choice};
use http::uri::Authority;
use serde::Deserialize;

const MAX_THREADS: usize = 256;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The agent's socket [default: the variable SPIFFE_ENDPOINT_SOCKET]
    pub(crate) socket: Option<String>,
    /// Use the identity with this SPIFFE ID [default: the only one]
    pub(crate) id: Option<SpiffeId>,
    /// Use the identity whose entry has this hint [default: the only one]
    pub(crate) hint: Option<String>,
    /// Workers, up to 256. Each has its own upstream connections [default: 1]
    pub(crate) threads: usize,
    /// Open connections over all inbound listeners, and as many again over the outbound ones [default: 20000]
    pub(crate) max_connections: usize,
    /// A file to append to, `-` for standard output, or the http(s) URL of a collector that takes OTLP [default: `-`]
    pub(crate) decision_log: PathBuf,
    /// Declares that only trusted programs can reach the outbound listeners, as in a pod
    pub(crate) private_network: bool,
    pub observe: ObserveOptions,
    pub(crate) timeouts: Timeouts,
    /// A listener that verifies each caller, decides its call, and passes it on
    pub(crate) inbound: Vec<Inbound>,
    /// A listener that adds the proxy's identity to a local program's calls
    pub(crate) outbound: Vec<Outbound>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket: None,
            id: None,
            hint: None,
            threads: 1,
            max_connections: 20_000,
            decision_log: "-".into(),
            private_network: false,
            observe: ObserveOptions::default(),
            timeouts: Timeouts::default(),
            inbound: Vec::new(),
            outbound: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// Reaching an upstream, with its name lookup and TLS handshake [default: 5s]
    pub connect: Span,
    /// Inbound: the handshake, then the first head or, with no certificate, admitted call [default: 10s]
    pub header: Span,
    /// From the end of a request to the head of its response. gRPC calls are exempt [default: 60s]
    pub response: Span,
    /// An inbound HTTP connection between calls, until the next one's head is complete [default: 75s]
    pub keep_alive: Span,
    /// A caller's connection on which nothing moves, also in a call. It may take a quarter longer [default: 10m]
    pub idle: Span,
    /// An unused connection to an upstream. Keep it below the upstream's own limit [default: 30s]
    pub pool: Span,
    /// Calls in flight after SIGTERM, or after a reload has taken their listener or route [default: 10s]
    pub shutdown: Span,
}

impl Default for Timeouts {
    fn default() -> Self {
        let [connect, header, response, keep_alive, idle, pool, shutdown] =
            [5, 10, 60, 75, 600, 30, 10].map(Duration::from_secs).map(Span);
        Self { connect, header, response, keep_alive, idle, pool, shutdown }
    }
}

/// What an upstream speaks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Http,
    Http2,
    Tcp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    /// Calls a second or, for `tcp`, connections
    pub per_second: NonZeroU32,
    /// How many may come at once [default: `per_second`]
    pub burst: Option<NonZeroU32>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Inbound {
    /// `IP:PORT`. It always speaks TLS. Port 0 takes a free one, which is logged
    pub listen: SocketAddr,
    /// `HOST:PORT` or `unix:///PATH`, without TLS
    pub upstream: Endpoint,
    /// What the upstream speaks. gRPC needs `http2`. Callers may use either HTTP version [default: `http`]
    #[serde(default)]
    pub protocol: Protocol,
    /// Also admit callers without a client certificate, by `Authorization: Bearer JWT-SVID`
    #[serde(default)]
    pub accept_jwt: bool,
    /// Also admit callers without a client certificate, by the static secret of a migration
    #[serde(default)]
    pub accept_secret: bool,
    /// A limit for each caller's SPIFFE ID, over all its connections
    pub rate_limit: Option<RateLimit>,
    /// An HTTP listener needs one. The first that matches wins, and a request that none matches is denied
    #[serde(default, rename = "route")]
    pub routes: Arc<Routes>,
    /// Required for `tcp`: the audience of the call that each connection stands for
    audience: Option<String>,
    /// Required for `tcp`: that call's action
    action: Option<String>,
    /// For `tcp`: the tenant of that call's resource
    tenant: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outbound {
    /// A loopback `IP:PORT`, or `unix:///PATH`. It speaks no TLS. Other addresses need `private_network`
    pub listen: Endpoint,
    /// The server's `HOST:PORT` or `unix:///PATH`. A name is sent as SNI, and plays no part in the check
    pub upstream: Endpoint,
    /// The ID that the server must prove. For a foreign one, the proxy's entry must federate with its domain
    pub server_id: SpiffeId,
    /// What to speak to the server. Local programs may use either HTTP version [default: `http`]
    #[serde(default)]
    pub protocol: Protocol,
    /// Send a JWT-SVID for this audience in `Authorization`, in place of a client certificate
    pub jwt_audience: Option<String>,
    /// The migration that says which calls still go with their static secret, and with no identity
    pub migration: Option<String>,
    /// The local users that may connect [default: the proxy's own; over TCP with `private_network`, anyone]
    pub uids: Option<Vec<u32>>,
    /// Pass on requests with `Origin`, with a `Sec-Fetch-Site` other than `none`, or for any `Host`
    #[serde(default)]
    pub allow_browsers: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum Endpoint {
    Ip(SocketAddr),
    /// It has a port, and is looked up for each connection.
    Name(Authority),
    Unix(PathBuf),
}

impl TryFrom<String> for Endpoint {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const FORMS: &str = "an address is HOST:PORT or unix:///ABSOLUTE/PATH, with no other scheme";
        if text.starts_with("unix:") {
            return if let Ok(Address::Unix(path)) = text.parse() { Ok(Self::Unix(path)) } else { Err(FORMS) };
        }
        let is_whole = |name: &Authority| {
            !name.host().is_empty() && name.port_u16().is_some() && !name.as_str().contains(['@', '['])
        };
        text.parse().map(Self::Ip).ok().or_else(|| text.parse().ok().filter(is_whole).map(Self::Name)).ok_or(FORMS)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Name(name) => name.fmt(f),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}

impl Config {
    pub(crate) fn load(path: &Path) -> anyhow::Result<Self> {
        let config: Self = config::load(path)?;
        config.check().with_context(|| path.display().to_string())?;
        Ok(config)
    }

    pub(crate) fn agent(&self) -> anyhow::Result<Address> {
        Ok(self.socket.as_deref().map_or_else(Address::from_env, str::parse)?)
    }

    pub(crate) fn choice(&self) -> Choice {
        self.id.clone().map(Choice::Id).or(self.hint.clone().map(Choice::Hint)).unwrap_or_default()
    }

    /// The first key that differs from `running` and can't change without a restart.
    pub(crate) fn needs_restart(&self, running: &Self) -> Option<&'static str> {
        let observe = |config: &Self| {
            let ObserveOptions { metrics_listen, log_level, log_format } = config.observe;
            (metrics_listen, log_level, log_format)
        };
        let changed = [
            ("socket", self.socket != running.socket),
            ("id", self.id != running.id),
            ("hint", self.hint != running.hint),
            ("threads", self.threads != running.threads),
            ("[observe]", observe(self) != observe(running)),
        ];
        changed.into_iter().find_map(|(key, differs)| differs.then_some(key))
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!(self.id.is_none() || self.hint.is_none(), "give id or hint, not both");
        ensure!((1..=MAX_THREADS).contains(&self.threads), "threads is from 1 to {MAX_THREADS}");
        ensure!(self.max_connections > 0, "max_connections is at least 1");
        ensure!(!(self.inbound.is_empty() && self.outbound.is_empty()), "there is no [[inbound]] or [[outbound]]");
        if self.socket.is_some() {
            self.agent()?;
        }
        let Timeouts { connect, header, response, keep_alive, idle, pool, shutdown: _ } = self.timeouts;
        for (name, span) in [
            ("connect", connect),
            ("header", header),
            ("response", response),
            ("keep_alive", keep_alive),
            ("idle", idle),
            ("pool", pool),
        ] {
            ensure!(span.0 >= Duration::from_millis(10), "timeouts.{name} is at least 10ms");
        }
        for inbound in &self.inbound {
            inbound.check().with_context(|| format!("[[inbound]] on {}", inbound.listen))?;
        }
        for outbound in &self.outbound {
            outbound.check(self.private_network).with_context(|| format!("[[outbound]] on {}", outbound.listen))?;
        }
        let inbound = self.inbound.iter().map(|inbound| Endpoint::Ip(inbound.listen));
        let mut seen = HashSet::new();
        for address in inbound.chain(self.outbound.iter().map(|outbound| outbound.listen.clone())) {
            ensure!(seen.insert(address.clone()), "two listeners have the address {address}");
        }
        Ok(())
    }
}

impl Inbound {
    /// What each connection of a TCP listener stands for.
    pub fn tcp_call(&self) -> Option<Call> {
        let given = |name: &Option<String>| name.clone().filter(|name| !name.is_empty());
        let resource = Resource { tenant: self.tenant.clone(), ..Resource::default() };
        Some(Call { audience: given(&self.audience)?, action: given(&self.action)?, resource })
    }

    pub fn audiences(&self) -> impl Iterator<Item = &String> {
        self.routes.iter().map(|route| &route.audience).chain(&self.audience)
    }

    fn check(&self) -> anyhow::Result<()> {
        let has_routes = self.routes.iter().next().is_some();
        if self.protocol == Protocol::Tcp {
            ensure!(self.tcp_call().is_some(), "a TCP listener needs an audience and an action");
            ensure!(!has_routes, "a TCP listener has no routes");
            ensure!(!self.accept_jwt, "a TCP connection can't carry a JWT");
            ensure!(!self.accept_secret, "a TCP connection can't carry a static secret");
        } else {
            let is_bare = [&self.audience, &self.action, &self.tenant].into_iter().all(Option::is_none);
            ensure!(is_bare, "on an HTTP listener, audience, action and tenant belong in an [[inbound.route]]");
            ensure!(has_routes, "an HTTP listener needs an [[inbound.route]]");
        }
        Ok(())
    }
}

impl Outbound {
    /// The local users that may connect. `None` admits anyone.
    pub fn users(&self, private_network: bool) -> Option<Vec<u32>> {
        let is_open = private_network && !matches!(self.listen, Endpoint::Unix(_));
        self.uids.clone().or_else(|| (!is_open).then(|| vec![rustix::process::geteuid().as_raw()]))
    }

    fn check(&self, private_network: bool) -> anyhow::Result<()> {
        match &self.listen {
            Endpoint::Name(_) => bail!("listen takes an IP address, not a name"),
            Endpoint::Ip(address) if !address.ip().to_canonical().is_loopback() && !private_network => {
                bail!("whoever reaches it acts as this workload, so listen on loopback, or set private_network = true")
            }
            _ => {}
        }
        ensure!(self.uids.as_ref().is_none_or(|uids| !uids.is_empty()), "uids is empty, so nobody could connect");
        if let Some(migration) = &self.migration {
            ensure!(!migration.is_empty(), "migration is empty");
            ensure!(self.protocol != Protocol::Tcp, "a TCP connection can't carry a static secret");
        }
        if let Some(audience) = &self.jwt_audience {
            ensure!(!audience.is_empty(), "jwt_audience is empty");
            ensure!(self.protocol != Protocol::Tcp, "a TCP connection can't carry a JWT");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TCP: &str = "[[inbound]]\nlisten = '0.0.0.0:1'\nupstream = 'db:2'\nprotocol = 'tcp'\n";
    const OUT: &str = "[[outbound]]\nupstream = 'api:2'\nserver_id = 'spiffe://a.test/api'\n";

    fn load(text: &str) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Config::load(file.path()).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_mistake_is_named() {
        let local = format!("{OUT}listen = '127.0.0.1:1'\n");
        for (text, message) in [
            (String::new(), "no [[inbound]]"),
            (TCP.into(), "needs an audience and an action"),
            (format!("{TCP}audience = 'a'\naction = 'b'\naccept_jwt = true"), "can't carry a JWT"),
            (format!("{TCP}audience = 'a'\naction = 'b'\naccept_secret = true"), "can't carry a static secret"),
            (format!("{local}protocol = 'tcp'\nmigration = 'a'"), "can't carry a static secret"),
            (TCP.replace("'tcp'", "'http'"), "needs an [[inbound.route]]"),
            (TCP.replace("db:2", "http://db:2"), "line 3: an address is HOST:PORT"),
            (format!("{TCP}rate_limit = {{ per_second = 0 }}"), "line 5"),
            (format!("{OUT}listen = '0.0.0.0:1'"), "private_network"),
            (format!("{OUT}listen = 'localhost:1'"), "not a name"),
            (format!("{local}uids = []"), "uids is empty"),
            (format!("{local}{local}"), "two listeners"),
            (format!("threads = 0\n{local}"), "threads"),
            (format!("hint = 'a'\nid = 'spiffe://a.test/a'\n{local}"), "not both"),
            (format!("timeouts.idle = '0s'\n{local}"), "timeouts.idle"),
        ] {
            let error = load(&text).unwrap_err();
            assert!(error.contains(message), "{text}: {error}");
        }
    }

    #[test]
    fn only_a_private_network_opens_an_outbound_listener() {
        let users = |text: String| {
            let config = load(&text).unwrap();
            config.outbound[0].users(config.private_network)
        };
        let own = Some(vec![rustix::process::geteuid().as_raw()]);
        assert_eq!(users(format!("{OUT}listen = '[::1]:1'")), own);
        assert_eq!(users(format!("private_network = true\n{OUT}listen = 'unix:///run/a'")), own);
        assert_eq!(users(format!("private_network = true\n{OUT}listen = '0.0.0.0:1'")), None);
        assert_eq!(users(format!("private_network = true\n{OUT}listen = '0.0.0.0:1'\nuids = [7]")), Some(vec![7]));
    }

    #[test]
    fn an_address_that_parses_reads_the_same_when_it_is_printed() {
        let (mut rng, mut parsed) = (fastrand::Rng::with_seed(5), 0);
        let pieces = ["unix://", "/", "a", ":", ":80", "127.0.0.1", "[::1]", "@", "-", "."];
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..5)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            if let Ok(endpoint) = Endpoint::try_from(text) {
                assert_eq!(Endpoint::try_from(endpoint.to_string()), Ok(endpoint));
                parsed += 1;
            }
        }
        assert!(parsed > 300);
    }
}
