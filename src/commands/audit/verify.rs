//! `bonafide audit verify`. The chain is walked here, and not on the server.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use bonafide_core::key::Fingerprint;
use bonafide_runtime::config::Usage;
use bonafide_server::checkpoint::{Break, Chain, Opened, Point};
use serde_json::json;

use super::{
    connect,
    export::{Reader, Remote},
    precise_moment, present_checkpoint,
};
use crate::{
    commands::admin::ServerArgs,
    output::{Output, moment},
};

#[derive(clap::Args)]
pub struct Args {
    /// An export, or - for standard input. It needs --key or --checkpoint [default: the server's trail]
    file: Option<PathBuf>,
    /// The fingerprint of the audit key, or of an earlier one, as `bonafide status` showed it
    #[arg(long, value_name = "FINGERPRINT")]
    key: Option<Fingerprint>,
    /// An earlier checkpoint or export. The trail must lead on from it, under its key or a successor. Repeatable
    #[arg(long, value_name = "FILE")]
    checkpoint: Vec<PathBuf>,
    /// A record that the trail must still hold, as the server's log named it. Repeatable
    #[arg(long, value_name = "SEQUENCE:HASH")]
    holds: Vec<Point>,
    /// Check only the records after this one
    #[arg(long, value_name = "SEQUENCE")]
    after: Option<u64>,
    /// Accept the break with this number and those before it, such as that of a restore
    #[arg(long, value_name = "NUMBER")]
    accept_break: Option<i64>,
}

/// What was known before, from outside the store.
struct Anchors {
    keys: Vec<Fingerprint>,
    marks: Vec<Point>,
}

impl Anchors {
    fn begin(&self, checkpoint: &Opened, start: Point) -> anyhow::Result<Chain> {
        if let Some(pin) = self.keys.iter().find(|pin| !checkpoint.descends_from(**pin)) {
            bail!("the trail is signed by the key {}, which is neither {pin} nor its successor", checkpoint.key);
        }
        let last = &checkpoint.claims.last;
        ensure!(start.sequence <= last.sequence, "the trail begins after its signed end, record {}", last.sequence);
        Chain::new(start, self.marks.iter().chain([last]).cloned())
    }
}

fn check_file(path: &std::path::Path, anchors: &Anchors, after: Option<u64>) -> anyhow::Result<(Opened, u64)> {
    if anchors.keys.is_empty() {
        bail!(Usage("anybody can sign a file with a key of their own, so give --key or --checkpoint".into()));
    }
    let (checkpoint, mut records) = Reader::open(path)?;
    let (pruned, last) = (&checkpoint.claims.pruned, checkpoint.claims.last.sequence);
    let start = checkpoint.document.after.clone().unwrap_or_else(|| pruned.clone());
    let begins_after = start.sequence;
    ensure!(
        start == *pruned || after.is_some_and(|after| begins_after <= after) || anchors.marks.contains(&start),
        "the export leaves out the records up to {begins_after}. Name the export before it with --checkpoint, or pass \
         --after {begins_after}"
    );
    let mut chain = anchors.begin(&checkpoint, start)?;
    while let Some(row) = records.next()? {
        ensure!(chain.at().sequence < last, "the export goes on after its signed end, record {last}");
        chain.take(&row)?;
    }
    ensure!(
        chain.at().sequence > begins_after || begins_after == last,
        "the file holds a checkpoint and no records. FILE is what `audit export` prints, and a checkpoint goes after \
         --checkpoint"
    );
    chain.finish()?;
    Ok((checkpoint, begins_after))
}

async fn check_server(server: &ServerArgs, anchors: &Anchors, after: Option<u64>) -> anyhow::Result<(Opened, u64)> {
    let mut audit = connect(server).await?;
    let mut checkpoint = present_checkpoint(&mut audit).await?;
    loop {
        let walk = async {
            let mut records = Remote::open(&mut audit, &checkpoint, after).await?;
            let (begins_after, mut chain) =
                (records.start.sequence, anchors.begin(&checkpoint, records.start.clone())?);
            while let Some(row) = records.next().await? {
                chain.take(&row)?;
            }
            chain.finish().map(|_| begins_after)
        };
        let fault = match walk.await {
            Ok(begins_after) => return Ok((checkpoint, begins_after)),
            Err(fault) => fault,
        };
        // The retention may have removed records under the walk.
        let later =
            present_checkpoint(&mut audit).await.ok().filter(|one| one.claims.pruned > checkpoint.claims.pruned);
        checkpoint = later.ok_or(fault)?;
    }
}

pub async fn run(args: Args, server: &ServerArgs, output: Output) -> anyhow::Result<()> {
    let mut anchors = Anchors { keys: args.key.into_iter().collect(), marks: args.holds };
    for path in &args.checkpoint {
        let (saved, _) = Reader::open(path).context("--checkpoint")?;
        anchors.keys.push(saved.key);
        anchors.marks.push(saved.claims.last);
    }
    let (Opened { key, claims, .. }, begins_after) = match &args.file {
        Some(path) => check_file(path, &anchors, args.after)?,
        None => check_server(server, &anchors, args.after).await?,
    };
    if let Some(Break { noticed, reason }) = &claims.last_break
        && args.accept_break.is_none_or(|accepted| accepted < *noticed)
    {
        bail!(
            "at {} a server found that {reason}.\nA restore or a failover that lost commits does that too. If you know \
             the cause, pass --accept-break {noticed}",
            precise_moment(*noticed)
        );
    }
    let (first, last, pruned) = (begins_after + 1, claims.last.sequence, claims.pruned.sequence);
    let not_compared: Vec<_> = anchors.marks.iter().map(|mark| mark.sequence).filter(|at| *at < begins_after).collect();
    let json = json!({
        "trust_domain": claims.domain, "first": first, "last": last, "hash": hex::encode(&claims.last.hash),
        "pruned": pruned, "key": key, "signed_at": moment(claims.iat), "not_compared": not_compared,
        "accepted_break": claims.last_break.as_ref().map(|one| one.noticed),
    });
    output.print(&json, || {
        let (domain, signed_at) = (&claims.domain, moment(claims.iat));
        let mut text =
            format!("Records {first} to {last} of {domain} are whole, as signed at {signed_at} by the key {key}.\n");
        if pruned > 0 {
            text += &format!("The retention has removed the records up to {pruned}.\n");
        }
        for sequence in &not_compared {
            text += &format!("Record {sequence} comes before these, and was not compared.\n");
        }
        text
    })
}
