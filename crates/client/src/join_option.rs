//! The value of `--join`, as the agent and the token signer both take it.

use bonafide_proto::invite::Invite;
use bonafide_runtime::config::Usage;

/// An environment variable that is set to nothing counts as not set.
pub fn given(line: Option<String>) -> Option<String> {
    line.filter(|line| !line.trim().is_empty())
}

pub fn parse(line: Option<&str>) -> anyhow::Result<Option<Invite>> {
    Ok(line.map(str::parse::<Invite>).transpose().map_err(|error| Usage(error.to_string()))?)
}
