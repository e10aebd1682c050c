//! The arguments that commands share to reach the Workload API, and advice on its errors.

use bonafide_core::SpiffeId;
use bonafide_runtime::config::Usage;
use bonafide_workload::{self as workload, Address, Client, ENDPOINT_VARIABLE, Error};

#[derive(Debug, Clone, clap::Args)]
pub struct Endpoint {
    /// The agent's socket, as a path or as unix:///PATH [env: SPIFFE_ENDPOINT_SOCKET]
    #[arg(long, value_name = "SOCKET", value_parser = path_or_uri)]
    pub socket: Option<Address>,
}

impl Endpoint {
    /// It connects at its first call. Pass its errors through [`advise`].
    pub fn client(&self) -> anyhow::Result<Client> {
        self.socket.clone().map_or_else(Address::from_env, Ok).map(Client::new).map_err(advise)
    }
}

/// The flag also takes the plain path that `bonafide agent --socket` was given. The variable is the standard's.
fn path_or_uri(text: &str) -> Result<Address, Error> {
    let has_scheme = text.split('/').next().is_some_and(|first| first.contains(':'));
    if has_scheme || text.is_empty() { text.parse() } else { Ok(Address::Unix(text.into())) }
}

#[derive(Debug, Clone, Default, clap::Args)]
pub struct Choice {
    /// Use the identity whose entry has this hint
    #[arg(long, value_name = "HINT", conflicts_with = "id")]
    pub hint: Option<String>,
    /// Use the identity with this SPIFFE ID
    #[arg(long, value_name = "SPIFFE-ID")]
    pub id: Option<SpiffeId>,
}

impl From<Choice> for workload::Choice {
    fn from(choice: Choice) -> Self {
        choice.id.map(Self::Id).or(choice.hint.map(Self::Hint)).unwrap_or_default()
    }
}

/// The error, with what to do about it.
pub fn advise(error: Error) -> anyhow::Error {
    let advice = match &error {
        Error::NoAddress => return Usage(format!("{error}; set it to unix:///PATH, or pass --socket PATH")).into(),
        Error::Address(_) => return Usage(format!("{ENDPOINT_VARIABLE}: {error}")).into(),
        Error::Unreachable(..) => "check that `bonafide agent` or `bonafide dev` is running, and listens there",
        Error::Denied(_) | Error::NoMatch(..) => {
            "`bonafide explain --pid PID`, run as root or the agent's user, shows which entries a process matches"
        }
        Error::Ambiguous(_) => "choose one with --hint or --id",
        Error::Expired(_) => "check that the agent can reach its server, and this machine's clock",
        Error::Unsupported => "it needs a Bonafide agent",
        _ => return error.into(),
    };
    anyhow::anyhow!("{error}; {advice}")
}
