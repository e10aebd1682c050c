//! `bonafide ksa`.

mod rotate;
pub mod status;

use std::path::PathBuf;

use anyhow::Context;
use bonafide_proto::{
    ksa::{ALGORITHMS, check_name},
    v1::{self, ksa_client::KsaClient},
};
use bonafide_runtime::files;
use clap::builder::PossibleValuesParser;
use serde_json::json;

use super::{
    admin::{ServerArgs, client, whole_seconds},
    daemon,
};
use crate::output::{Output, moment, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Sign the tokens of one kube-apiserver, beside it
    Signer(Box<bonafide_ksa::Options>),
    #[command(flatten)]
    Admin(Admin),
}

#[derive(clap::Args)]
struct Cluster {
    /// The cluster's name
    #[arg(long, value_name = "NAME", value_parser = check_name)]
    cluster: String,
}

#[derive(clap::Subcommand)]
enum Admin {
    /// Register a cluster if it is new, and print the one line with which a signer joins it
    Invite {
        #[command(flatten)]
        of: Cluster,
        /// How long the invite can be used, once
        #[arg(long, value_name = "T", default_value = "10m", value_parser = whole_seconds)]
        ttl: u32,
        /// Where the signer reaches the server [default: the server's --advertise]
        #[arg(long, value_name = "HOST:PORT")]
        address: Option<String>,
        /// The API servers' --service-account-issuer, for OIDC discovery [default: FEDERATION-URL/ksa/NAME]
        #[arg(long, value_name = "URL")]
        issuer: Option<String>,
        /// For the keys that signers make from now on [default: ES256]
        #[arg(long, value_parser = PossibleValuesParser::new(ALGORITHMS))]
        algorithm: Option<String>,
    },
    /// Rotate a cluster's token keys. This can't be paused or cancelled
    Rotate(rotate::Args),
    /// Show a cluster's key versions, and what holds a rotation up
    Status(Cluster),
    /// List the clusters
    List,
    /// List a cluster's signers
    Signers(Cluster),
    /// Give up a signer that is gone for good. What it signed stays valid until the next rotation
    RemoveSigner {
        #[command(flatten)]
        of: Cluster,
        /// Its name or ID
        signer: String,
    },
    /// Forget a cluster that has no signers
    RemoveCluster(Cluster),
    /// Say where a cluster's JWKS must be before a new key signs
    #[command(subcommand)]
    Target(Target),
}

#[derive(clap::Subcommand)]
enum Target {
    /// Publish to a file or a hook, now and at each change
    #[command(group = clap::ArgGroup::new("destination").required(true))]
    Add {
        #[command(flatten)]
        of: Cluster,
        /// An absolute path on the server
        #[arg(long, value_name = "PATH", group = "destination", value_parser = absolute)]
        file: Option<String>,
        /// An https URL to POST to. Its query is never shown, so it may hold a secret
        #[arg(long, value_name = "URL", group = "destination")]
        url: Option<String>,
        /// PEM roots for the URL [default: the system's]
        #[arg(long, value_name = "FILE", conflicts_with = "file")]
        ca: Option<PathBuf>,
        /// PUT in place of POST
        #[arg(long, conflicts_with = "file")]
        put: bool,
    },
    /// List the targets, and whether each has the present keys
    List(Cluster),
    /// Stop publishing to a target, and waiting for it
    Remove {
        #[command(flatten)]
        of: Cluster,
        /// Its path or URL
        target: String,
    },
}

fn absolute(path: &str) -> Result<String, &'static str> {
    if path.starts_with('/') { Ok(path.into()) } else { Err("the server writes the file, so its path begins with /") }
}

impl Args {
    pub fn is_signer(&self) -> bool {
        matches!(self.command, Command::Signer(_))
    }
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    match command {
        Command::Admin(command) => administer(command, output, &server).await,
        Command::Signer(options) => {
            let options = options.with_file()?;
            let (observer, shutdown) = daemon::start(&options.observe)?;
            bonafide_ksa::run(options, observer, shutdown).await
        }
    }
}

async fn administer(command: Admin, output: Output, server: &ServerArgs) -> anyhow::Result<()> {
    let mut ksa = client!(KsaClient, server.connect().await?);
    let named = |Cluster { cluster }| v1::KsaClusterName { cluster };
    match command {
        Admin::Invite { of: Cluster { cluster }, ttl, address, issuer, algorithm } => {
            let [address, issuer, algorithm] = [address, issuer, algorithm].map(Option::unwrap_or_default);
            let request = v1::KsaInviteRequest { cluster, ttl, address, issuer, algorithm };
            let v1::KsaInvite { line, node_id, expires_at } = ksa.invite_signer(request).await?.into_inner();
            output.print(&json!({ "invite": line, "node_id": node_id, "expires_at": moment(expires_at) }), || {
                line.clone()
            })
        }
        Admin::Rotate(args) => rotate::run(args, ksa, output, server).await,
        Admin::Status(of) => status::print(output, ksa.get_cluster(named(of)).await?.get_ref()),
        Admin::List => {
            status::print_clusters(output, &ksa.list_clusters(v1::KsaListRequest {}).await?.get_ref().clusters)
        }
        Admin::Signers(of) => status::print_signers(output, ksa.get_cluster(named(of)).await?.get_ref()),
        Admin::RemoveSigner { of: Cluster { cluster }, signer } => {
            ksa.remove_signer(v1::KsaMember { cluster, name: signer.clone() }).await?;
            output.print(&json!({ "removed": signer }), || format!("removed {}", printable(&signer)))
        }
        Admin::RemoveCluster(of) => {
            let cluster = ksa.remove_cluster(named(of)).await?.into_inner().cluster;
            output.print(&json!({ "removed": cluster }), || format!("removed {cluster}"))
        }
        Admin::Target(Target::Add { of: Cluster { cluster }, file, url, ca, put }) => {
            let read = |path: PathBuf| {
                let roots = bonafide_core::pem::certificates(&files::read(&path)?);
                roots.with_context(|| format!("can't use {}", path.display()))
            };
            let roots = ca.map(read).transpose()?.iter().flatten().map(|der| der.to_vec()).collect();
            let request =
                v1::KsaAddTargetRequest { cluster, destination: file.or(url).unwrap_or_default(), roots, put };
            status::print_targets(output, ksa.add_target(request).await?.get_ref())
        }
        Admin::Target(Target::List(of)) => status::print_targets(output, ksa.get_cluster(named(of)).await?.get_ref()),
        Admin::Target(Target::Remove { of: Cluster { cluster }, target }) => {
            status::print_targets(output, ksa.remove_target(v1::KsaMember { cluster, name: target }).await?.get_ref())
        }
    }
}
