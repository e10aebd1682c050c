//! `bonafide rotate`.

use std::time::Duration;

use anyhow::Context;
use bonafide_proto::{
    channel::Channel,
    v1::{self, KeyStatus, key_status::Wait, rotator_client::RotatorClient},
};
use serde_json::{Value, json};

use super::{admin::ServerArgs, confirm::confirm, rotation_poll::RotationPoll};
use crate::output::{Output, headed, moment, printable};

const SLOWEST_POLL: Duration = Duration::from_secs(1);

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
    /// Rotate the key that signs X.509-SVIDs
    X509(Start),
    /// Rotate the key that signs JWT-SVIDs
    Jwt(Start),
    /// Rotate the key that invites and federation offers pin
    Continuity(Start),
    /// Rotate the key that signs the broker's tokens for clouds
    Broker(Start),
    /// Rotate the key that signs the audit trail's checkpoints
    Audit(Start),
    /// Show each key's versions, the step of its rotation and what that waits for
    Status {
        /// Show progress until no rotation is under way
        #[arg(long)]
        wait: bool,
    },
}

#[derive(clap::Args)]
struct Start {
    /// The key may be stolen: withdraw it at once. Calls fail until their credentials have been replaced
    #[arg(long)]
    emergency: bool,
    /// Show progress until the rotation has ended
    #[arg(long)]
    wait: bool,
    /// Don't ask first
    #[arg(long)]
    skip_prompt: bool,
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let mut rotator = RotatorClient::new(server.connect().await?);
    let (purpose, start) = match command {
        Command::X509(start) => ("x509", start),
        Command::Jwt(start) => ("jwt", start),
        Command::Continuity(start) => ("continuity", start),
        Command::Broker(start) => ("broker", start),
        Command::Audit(start) => ("audit", start),
        Command::Status { wait } => {
            let all = watch(&server, rotator, |key| wait && key.rotation.is_some()).await?;
            return output.print(&status_json(&all), || describe(&all.keys, &all.locks));
        }
    };
    let request = v1::RotateRequest { purpose: purpose.into(), emergency: start.emergency, dry_run: false };
    if !start.skip_prompt {
        let planned = rotator.rotate(v1::RotateRequest { dry_run: true, ..request.clone() }).await?.into_inner();
        let domain = rotator.get_rotations(v1::GetRotationsRequest {}).await?.into_inner().trust_domain;
        confirm(&consequences(&domain, &planned)).await?;
    }
    let mut key = rotator.rotate(request).await?.into_inner();
    if start.wait {
        // A later rotation is none of ours, unless it has pre-empted this one.
        let to = key.public_key_versions.last().copied().unwrap_or_default();
        let is_running = |key: &KeyStatus| {
            let is_ours = |one: &v1::key_status::Rotation| one.from < to || one.kind == "emergency";
            key.purpose == purpose && key.rotation.as_ref().is_some_and(is_ours)
        };
        let keys = watch(&server, rotator, is_running).await?.keys;
        key = keys.into_iter().find(|key| key.purpose == purpose).context("the server no longer lists the key")?;
    }
    output.print(&to_json(&key), || describe(std::slice::from_ref(&key), &[]))
}

fn consequences(domain: &str, key: &KeyStatus) -> String {
    let (rotation, purpose) = (key.rotation.clone().unwrap_or_default(), &key.purpose);
    let signs_at = rotation.waits.iter().filter_map(|wait| wait.until).max();
    let signs = signs_at.map_or("as soon as it is published".into(), |at| format!("from {}", moment(at)));
    let effect = match (purpose.as_str(), rotation.kind.as_str()) {
        ("continuity", _) => "Nodes and partners move their pins to the new key by themselves.".into(),
        ("audit", _) => "The old key vouches for the new one, so saved checkpoints stay of use.".into(),
        ("broker", "emergency") => {
            "The old key is withdrawn at once. A cloud accepts the old key, and refuses the new \
                                    one, until it has fetched our keys again."
                .into()
        }
        (_, "emergency") => "The old key is withdrawn at once. Everything that it signed is refused, connections \
                             under it are cut, and calls fail until their credentials have been replaced."
            .into(),
        _ => format!("The new key signs {signs}. The old one stays until all that it signed has expired."),
    };
    let (kind, from, to) = (&rotation.kind, rotation.from, rotation.to);
    format!(
        "This starts the {kind} rotation of {domain}'s {purpose} key, from version {from} to {to}.\n{effect}\n\
         A rotation can't be paused or cancelled."
    )
}

/// Reports each change to the keys that `is_running` picks, until there are none. It outlasts a server's restart.
async fn watch(
    server: &ServerArgs,
    mut rotator: RotatorClient<Channel>,
    is_running: impl Fn(&KeyStatus) -> bool,
) -> anyhow::Result<v1::Rotations> {
    let mut all = rotator.get_rotations(v1::GetRotationsRequest {}).await?.into_inner();
    let (mut shown, mut poll) = (Vec::new(), RotationPoll::new(SLOWEST_POLL));
    loop {
        let lines: Vec<_> = all.keys.iter().filter(|key| is_running(key)).map(progress).collect();
        if lines.is_empty() {
            return Ok(all);
        }
        for line in lines.iter().filter(|line| !shown.contains(*line)) {
            eprintln!("{}", printable(line));
            poll.hurry();
        }
        shown = lines;
        poll.wait().await;
        match rotator.get_rotations(v1::GetRotationsRequest {}).await {
            Ok(answer) => (all, poll.is_away) = (answer.into_inner(), false),
            Err(status) => {
                // An admin SVID may have been replaced by this very rotation; a second refusal is for good.
                let is_refused = poll.is_away && status.code() == tonic::Code::PermissionDenied;
                match poll.reconnect(server).await {
                    Some(_) if is_refused => return Err(status.into()),
                    Some(channel) => rotator = RotatorClient::new(channel),
                    None => {}
                }
            }
        }
    }
}

fn waits(key: &KeyStatus) -> Vec<String> {
    let text = |wait: &Wait| wait.until.map_or(wait.what.clone(), |at| format!("{} (until {})", wait.what, moment(at)));
    key.rotation.iter().flat_map(|rotation| &rotation.waits).map(text).collect()
}

fn progress(key: &KeyStatus) -> String {
    let (step, waits) = (key.rotation.as_ref().map_or("", |rotation| &rotation.step), waits(key));
    let waits = if waits.is_empty() { String::new() } else { format!(", waiting for {}", waits.join("; ")) };
    let error = if key.error.is_empty() { String::new() } else { format!(", held up: {}", key.error) };
    format!("{}: {step}{waits}{error}", key.purpose)
}

fn describe(keys: &[KeyStatus], locks: &[String]) -> String {
    let head = ["KEY", "TOKEN VERSION", "PRIVATE KEY VERSION", "PUBLIC KEY VERSIONS", "ROTATION", "STEP"];
    let row = |key: &KeyStatus| {
        let (rotation, step) = match &key.rotation {
            Some(one) => (format!("{}, {} to {}", one.kind, one.from, one.to), one.step.clone()),
            None => (format!("next at {}", moment(key.next_rotation_at)), "-".into()),
        };
        let (token, private) = (key.token_version.to_string(), key.private_key_version.to_string());
        [key.purpose.clone(), token, private, format!("{:?}", key.public_key_versions), rotation, step]
    };
    let mut notes = Vec::new();
    for key in keys {
        notes.extend(waits(key).iter().map(|wait| format!("The {} rotation waits for {wait}.", key.purpose)));
        notes.extend(alert(key));
    }
    notes.extend(locks.iter().map(|holder| format!("A lock is held by {holder}.")));
    let notes: Vec<_> = notes.iter().map(|note| printable(note)).collect();
    format!("{}\n{}", headed(head, keys.iter().map(row)), notes.join("\n"))
}

/// What `status` says of a key that is rotating, or should be.
pub fn notes(key: &KeyStatus) -> Vec<String> {
    let running = key.rotation.as_ref().map(|v1::key_status::Rotation { to, step, .. }| {
        format!("The {} key is rotating to version {to}, at its {step} step; `rotate status` shows more.", key.purpose)
    });
    running.into_iter().chain(alert(key)).map(|note| printable(&note)).collect()
}

/// What an operator must look into.
fn alert(key: &KeyStatus) -> Option<String> {
    if !key.error.is_empty() {
        return Some(format!("The {} key can't rotate: {}.", key.purpose, key.error));
    }
    let rotation = key.rotation.as_ref().filter(|rotation| rotation.overdue)?;
    Some(format!("The {} rotation is overdue at its {} step.", key.purpose, rotation.step))
}

pub fn status_json(all: &v1::Rotations) -> Value {
    json!({ "keys": all.keys.iter().map(to_json).collect::<Value>(), "locks": all.locks })
}

fn to_json(key: &KeyStatus) -> Value {
    let rotation = key.rotation.as_ref().map(|rotation| {
        let wait = |wait: &Wait| json!({ "what": wait.what, "until": wait.until.map(moment) });
        json!({
            "kind": rotation.kind,
            "from": rotation.from,
            "to": rotation.to,
            "step": rotation.step,
            "started_at": moment(rotation.started_at),
            "step_began_at": moment(rotation.step_began_at),
            "waits_for": rotation.waits.iter().map(wait).collect::<Value>(),
            "overdue": rotation.overdue,
        })
    });
    json!({
        "purpose": key.purpose,
        "tokenVersion": key.token_version,
        "privateKeyVersion": key.private_key_version,
        "publicKeyVersions": key.public_key_versions,
        "next_rotation_at": key.rotation.is_none().then(|| moment(key.next_rotation_at)),
        "rotation": rotation,
        "error": (!key.error.is_empty()).then_some(&key.error),
    })
}
