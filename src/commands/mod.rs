//! The commands that a proxy-only build leaves out: one module for each, and those that several share.

mod admin;
pub mod apply;
pub mod audit;
pub mod bundle;
mod confirm;
pub mod console;
pub mod credentials;
pub mod daemon;
pub mod dev;
pub mod doctor;
pub mod entry;
pub mod federation;
pub mod import;
pub mod kek;
pub mod ksa;
pub mod maintenance;
pub mod migration;
pub mod node;
pub mod policy;
pub mod proposal;
pub mod recovery;
pub mod revoke;
pub mod role;
pub mod rotate;
mod rotation_poll;
mod selector_notes;
pub mod status;

use crate::exit::ExitCode;
use crate::workload::{endpoint, exec};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a server and an agent in one process, and give your user an identity
    Dev(dev::Args),
    /// Run a trust domain's server
    Server(Box<bonafide_server::Options>),
    /// Run a node's agent, which serves the Workload API
    Agent(Box<bonafide_agent::Options>),
    /// Invite, list, evict and ban nodes
    Node(node::Args),
    /// Say which workloads get which identities
    Entry(Box<entry::Args>),
    /// Trust other domains along one-way edges
    Federation(Box<federation::Args>),
    /// Say who may do what at each audience
    Policy(policy::Args),
    /// Set entries, edges and policies from a file, in one change
    Apply(apply::Args),
    /// Print all entries, edges and policies as a file for `apply`
    Export(apply::ExportArgs),
    /// Exchange a workload's SVID for a cloud's role, and say who gets which
    Credentials(Box<credentials::Args>),
    /// Move a trust domain here from SPIRE
    Import(Box<import::Args>),
    /// Say which IDs may administer what
    Role(role::Args),
    /// Require a second identity's approval for changes
    Approvals(proposal::RuleArgs),
    /// Review, approve and reject the changes that wait
    Proposal(proposal::Args),
    /// Revoke identities, nodes and single credentials
    Revoke(revoke::Args),
    /// Rotate the domain's keys, and show how far that has come
    Rotate(rotate::Args),
    /// Hold off rotations while a command runs
    Maintenance(maintenance::Args),
    /// Move an audience's callers from a static secret to SVIDs
    Migration(migration::Args),
    /// Show the server's state, and the revocation bounds that hold
    Status(status::Args),
    /// Look at the domain in a browser, read-only and with your own rights
    Console(console::Args),
    /// Check configuration, sockets, clocks, keys, the store and partners, and say what to do
    Doctor(Box<doctor::Args>),
    /// Show, follow, export and verify the audit trail
    Audit(Box<audit::Args>),
    /// Sign a Kubernetes cluster's service-account tokens, and rotate their keys
    Ksa(Box<ksa::Args>),
    /// Make a key-encryption key, or get a lost one back from a running server
    Kek(kek::Args),
    /// Write the whole store to a file, while the server runs
    Backup(recovery::BackupArgs),
    /// Fill an empty store from a backup, and bring it up to date from the journal
    Restore(Box<recovery::RestoreArgs>),
    /// Show a trust domain's public keys
    Bundle(bundle::Args),
}

impl Command {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Maintenance(args) => return maintenance::run(args).await,
            Self::Doctor(args) => return doctor::run(*args).await,
            Self::Dev(args) => dev::run(args).await,
            Self::Server(options) => daemon::server(*options).await,
            Self::Agent(options) => daemon::agent(*options).await,
            Self::Node(args) => node::run(args).await,
            Self::Entry(args) => entry::run(*args).await,
            Self::Federation(args) => federation::run(*args).await,
            Self::Policy(args) => policy::run(args).await,
            Self::Apply(args) => apply::run(args).await,
            Self::Export(args) => apply::export(args).await,
            Self::Credentials(args) => credentials::run(*args).await,
            Self::Import(args) => import::run(*args).await,
            Self::Role(args) => role::run(args).await,
            Self::Approvals(args) => proposal::run_rule(args).await,
            Self::Proposal(args) => proposal::run(args).await,
            Self::Revoke(args) => revoke::run(args).await,
            Self::Rotate(args) => rotate::run(args).await,
            Self::Migration(args) => migration::run(args).await,
            Self::Status(args) => status::run(args).await,
            Self::Console(args) => console::run(args).await,
            Self::Audit(args) => audit::run(*args).await,
            Self::Ksa(args) => ksa::run(*args).await,
            Self::Kek(args) => kek::run(args).await,
            Self::Backup(args) => recovery::backup(args).await,
            Self::Restore(args) => recovery::restore(*args).await,
            Self::Bundle(args) => bundle::run(args).await,
        }
        .map(|()| ExitCode::SUCCESS)
    }

    pub fn needs_threads(&self) -> bool {
        match self {
            Self::Server(_) => true,
            // No token should wait while a list of pods is read.
            Self::Ksa(args) => args.is_signer(),
            _ => false,
        }
    }
}
