//! `bonafide svid`: fetch this process's SVIDs, or check another's.

use std::{
    fs,
    io::{ErrorKind, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow, ensure};
use bonafide_core::{Side, attributes, pem, verify::MAX_TOKEN_BYTES};
use bonafide_runtime::{config::Usage, files};
use bonafide_workload::{self as workload, Client, Error, LiveTrust, X509Svid};
use clap::builder::NonEmptyStringValueParser;
use serde_json::json;

use super::{
    endpoint::{Choice, Endpoint, advise},
    exec::contents::{self, Contents},
};
use crate::output::{Output, fields, moment};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Ask the agent for this process's SVIDs
    #[command(subcommand)]
    Fetch(Fetch),
    /// Check a JWT-SVID, from standard input or a file, or an X.509-SVID
    Validate(Validate),
}

#[derive(Debug, clap::Subcommand)]
enum Fetch {
    /// Show the X.509-SVIDs, or write one to files. It never prints a key
    X509 {
        /// Write svid.pem, key.pem and the bundles to this directory, once. `bonafide exec` keeps them current
        #[arg(long, value_name = "DIR")]
        write: Option<PathBuf>,
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        endpoint: Endpoint,
    },
    /// Print a JWT-SVID
    Jwt {
        /// Who the token is for. Repeat it for one token with several audiences
        #[arg(long, value_name = "AUDIENCE", required = true, value_parser = NonEmptyStringValueParser::new())]
        audience: Vec<String>,
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        endpoint: Endpoint,
    },
}

#[derive(Debug, clap::Args)]
struct Validate {
    /// The audience that the token must name
    #[arg(long, value_name = "AUDIENCE", required_unless_present = "x509", value_parser = NonEmptyStringValueParser::new())]
    audience: Option<String>,
    /// Read the token from this file, not from standard input
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Check this PEM chain, leaf first, instead of a token
    #[arg(long, value_name = "FILE", conflicts_with_all = ["audience", "token_file"])]
    x509: Option<PathBuf>,
    #[command(flatten)]
    endpoint: Endpoint,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let output = args.output;
    match args.command {
        Command::Fetch(Fetch::X509 { write, choice, endpoint }) => {
            fetch_x509(&endpoint.client()?, &choice.into(), write.as_deref(), output).await
        }
        Command::Fetch(Fetch::Jwt { audience, choice, endpoint }) => {
            let svid = endpoint.client()?.fetch_jwt_svid(&audience, &choice.into()).await.map_err(advise)?;
            let json = json!({
                "id": svid.id(), "hint": svid.hint(), "audiences": audience,
                "expires_at": moment(svid.expires_at()), "token": svid.token(),
            });
            output.print(&json, || svid.token().into())
        }
        Command::Validate(Validate { x509: Some(chain), endpoint, .. }) => {
            validate_x509(&endpoint.client()?, &chain, output).await
        }
        Command::Validate(Validate { audience, token_file, endpoint, .. }) => {
            validate_jwt(&endpoint.client()?, &audience.unwrap_or_default(), token_file.as_deref(), output).await
        }
    }
}

async fn fetch_x509(
    client: &Client,
    choice: &workload::Choice,
    write: Option<&Path>,
    output: Output,
) -> anyhow::Result<()> {
    let context = client.fetch_x509_svids().await.map_err(advise)?;
    // Showing every identity guesses nothing.
    let svids = match (choice, write) {
        (workload::Choice::Only, None) => context.svids.as_slice(),
        _ => std::slice::from_ref(context.choose(choice).map_err(advise)?),
    };
    let domain = svids[0].id().trust_domain();
    if let Some(directory) = write {
        let mut contents = Contents::default();
        contents.add_x509_svid(&svids[0]);
        contents.add_roots(&domain, &context.roots);
        write_files(directory, &contents)?;
    }

    let federated: Vec<_> =
        context.roots.bundles.keys().filter(|name| **name != domain).map(|name| name.as_str()).collect();
    let as_json = |svid: &X509Svid| {
        json!({
            "id": svid.id(), "hint": svid.hint(), "serial": svid.serial(), "expires_at": moment(svid.expires_at()),
            "chain": pem::encode("CERTIFICATE", svid.chain()),
        })
    };
    let as_text = |svid: &X509Svid| {
        fields([
            ("SPIFFE ID", svid.id().to_string()),
            ("Hint", svid.hint().into()),
            ("Serial", svid.serial().to_string()),
            ("Expires", moment(svid.expires_at())),
        ])
    };
    let written_to = write.map(|directory| directory.display().to_string());
    let json = json!({
        "svids": svids.iter().map(as_json).collect::<Vec<_>>(), "federated_domains": federated, "written_to": written_to,
    });
    output.print(&json, || {
        let rest = fields([("Federated", federated.join(", ")), ("Written to", written_to.unwrap_or_default())]);
        svids.iter().map(as_text).chain([rest]).collect::<Vec<_>>().join("\n")
    })
}

fn write_files(directory: &Path, contents: &Contents) -> anyhow::Result<()> {
    files::own_directory(directory, 0o700)?;
    for (name, text) in contents.iter() {
        let path = directory.join(name);
        files::own_directory(path.parent().unwrap_or(directory), 0o700)?;
        files::write_private(&path, text.as_bytes())?;
    }
    // An earlier run's bundle would keep a former partner trusted.
    let earlier = fs::read_dir(directory.join(contents::FEDERATED)).into_iter().flatten().flatten();
    let earlier = earlier.map(|file| Path::new(contents::FEDERATED).join(file.file_name()));
    for name in earlier.chain([contents::CRL.into()]).filter(|name| name.extension().is_some_and(|end| end == "pem")) {
        let path = directory.join(&name);
        if !contents.has(&name)
            && let Err(error) = fs::remove_file(&path)
        {
            ensure!(error.kind() == ErrorKind::NotFound, "can't remove the outdated {}: {error}", path.display());
        }
    }
    Ok(())
}

async fn validate_jwt(client: &Client, audience: &str, file: Option<&Path>, output: Output) -> anyhow::Result<()> {
    let valid = client.validate_jwt_svid(&read_token(file)?, audience).await.map_err(|error| match error {
        Error::Refused(reason) => anyhow!("the token is refused: {reason}"),
        other => advise(other),
    })?;
    // The claims are the issuer's word. Of a foreign token's attributes, only those that its edge allows count here.
    output.print(&json!({ "id": valid.id, "claims": valid.claims }), || {
        let expires = valid.claims.get("exp").and_then(|exp| exp.as_i64()).map(moment).unwrap_or_default();
        let claims = json!(valid.claims).to_string();
        fields([("SPIFFE ID", valid.id.to_string()), ("Expires", expires), ("Claims", claims)])
    })
}

/// A token is never an argument, where other users could read it.
fn read_token(file: Option<&Path>) -> anyhow::Result<String> {
    if file.is_none() && std::io::stdin().is_terminal() {
        eprintln!("Paste the token, and end it with Enter and Ctrl-D.");
    }
    let bytes = file.map_or_else(files::read_stdin, files::read)?;
    let text = str::from_utf8(&bytes).ok().context("the token is not UTF-8 text")?;
    // A token holds no white space, so any that a terminal or a mail added can go.
    let token: String = text.split_whitespace().collect();
    ensure!(!token.is_empty(), Usage("there is no token; pass it on standard input, or with --token-file".into()));
    ensure!(token.len() <= MAX_TOKEN_BYTES, "the token is longer than the limit of {} KiB", MAX_TOKEN_BYTES >> 10);
    Ok(token)
}

async fn validate_x509(client: &Client, path: &Path, output: Output) -> anyhow::Result<()> {
    let chain = files::read_certificates(path)?;
    let trust = LiveTrust::connect(client).await.map_err(advise)?;
    // A file belongs to neither end of a connection. Like a token, it is judged as for a high-risk call.
    let peer = trust
        .verify_x509(&chain, Side::Client)
        .or_else(|refusal| trust.verify_x509(&chain, Side::Server).or(Err(refusal)))
        .and_then(|peer| peer.require_fresh())
        .map_err(|refusal| anyhow!("the certificate is refused: {refusal}"))?;
    let expires = moment(peer.expires_at());
    output.print(&json!({ "id": peer.id(), "expires_at": expires, "attributes": peer.attributes() }), || {
        let attributes = attributes::encode(peer.attributes());
        fields([("SPIFFE ID", peer.id().to_string()), ("Expires", expires), ("Attributes", attributes)])
    })
}
