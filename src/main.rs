//! The one binary: arguments, output, and putting the roles together.

#[cfg(feature = "full")]
mod commands;
#[cfg_attr(not(feature = "full"), allow(dead_code, reason = "some forms are only for the admin commands"))]
mod exit;
mod manual;
mod output;
mod spire_habits;
mod startup;
#[cfg_attr(not(feature = "full"), allow(dead_code, reason = "the admin commands share parts of it"))]
mod workload;

use crate::exit::ExitCode;
use bonafide_runtime::config::Usage;
use clap::{Args, CommandFactory, Parser};
use workload::{exec, explain, proxy, svid};

/// Federated SPIFFE workload identity
#[derive(Parser)]
#[command(name = "bonafide", version)]
enum Command {
    #[cfg(feature = "full")]
    #[command(flatten)]
    Full(Box<commands::Command>),
    /// Fetch and validate SVIDs as a workload
    Svid(svid::Args),
    /// Show why a process gets the identities that it gets
    Explain(explain::Args),
    /// Run a program with its SVID in files that stay current
    Exec(exec::Args),
    /// Authorize calls to, and add an identity to calls from, a service that knows nothing of SPIFFE
    Proxy(bonafide_proxy::Options),
    /// Print a script that completes these commands in a shell
    Completions(manual::CompletionsArgs),
    /// Print the reference of all commands, or write it as man pages
    Manual(manual::Args),
}

impl Command {
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            #[cfg(feature = "full")]
            Self::Full(command) => return (*command).run().await,
            Self::Exec(args) => return exec::run(args).await,
            Self::Svid(args) => svid::run(args).await,
            Self::Explain(args) => explain::run(args).await,
            Self::Proxy(options) => proxy::run(options).await,
            Self::Completions(args) => manual::completions(args, Self::command()),
            Self::Manual(args) => manual::run(args, Self::command()),
        }
        .map(|()| ExitCode::SUCCESS)
    }

    fn run_to_end(self) -> anyhow::Result<ExitCode> {
        // One thread costs the least for each call.
        let mut builder = match &self {
            #[cfg(feature = "full")]
            Self::Full(command) if command.needs_threads() => tokio::runtime::Builder::new_multi_thread(),
            _ => tokio::runtime::Builder::new_current_thread(),
        };
        let runtime = builder.enable_all().build()?;
        let outcome = runtime.block_on(Box::pin(self.run()));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    }
}

/// Describing every command to clap takes a millisecond and a megabyte, which a daemon would keep. Anything but a
/// daemon's valid arguments is left to the full parser.
fn parse_daemon() -> Option<Command> {
    fn options<T: Args>() -> Option<T> {
        let matches = T::augment_args(clap::Command::new("")).try_get_matches_from(std::env::args_os().skip(1));
        T::from_arg_matches(&matches.ok()?).ok()
    }
    Some(match std::env::args_os().nth(1)?.to_str()? {
        #[cfg(feature = "full")]
        "server" => Command::Full(commands::Command::Server(options()?).into()),
        #[cfg(feature = "full")]
        "agent" => Command::Full(commands::Command::Agent(options()?).into()),
        "proxy" => Command::Proxy(options()?),
        _ => return None,
    })
}

/// clap repeats an argument that it can't place, and an invite holds a token.
fn parse_arguments() -> Command {
    Command::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && error.to_string().contains("bonafide://") {
            Command::command().error(error.kind(), "an invite goes after `agent --join`, or in BONAFIDE_JOIN").exit();
        }
        let arguments: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
        if let Some(tip) = spire_habits::tip(&arguments, &Command::command()).filter(|_| error.use_stderr()) {
            let _ = error.print();
            eprintln!("\ntip: {tip}");
            std::process::exit(error.exit_code());
        }
        error.exit()
    })
}

fn main() {
    let code = parse_daemon().unwrap_or_else(parse_arguments).run_to_end().unwrap_or_else(|error| {
        let message = match error.downcast_ref::<tonic::Status>() {
            Some(status) if error.chain().next().is_some_and(<dyn std::error::Error>::is::<tonic::Status>) => {
                status.message().into()
            }
            _ => format!("{error:#}"),
        };
        message.lines().for_each(|line| eprintln!("error: {}", output::printable(line)));
        if error.is::<Usage>() { ExitCode::USAGE } else { ExitCode::FAILURE }
    });
    code.exit()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_arguments_are_consistent() {
        super::Command::command().debug_assert();
    }
}
