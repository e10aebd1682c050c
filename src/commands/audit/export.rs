//! An export: a checkpoint on the first line, and then one line for each record that it covers.

use std::io::{self, BufRead, BufWriter, Read, Write};

use anyhow::{Context, ensure};
use bonafide_proto::v1;
use bonafide_server::checkpoint::{AuditRow, Checkpoint, Opened, Point};
use serde::{Deserialize, Serialize};

use super::{Client, precise_moment, present_checkpoint};

/// Above the largest record, a policy's text, with each of its bytes escaped twice.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// Nothing but what the hash covers, so that nothing can be changed unnoticed.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    sequence: u64,
    revision: u64,
    time: String,
    actor: String,
    action: String,
    subject: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
    /// For a detail that is not text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    detail_hex: Option<String>,
    hash: String,
}

impl From<AuditRow> for Line {
    fn from(AuditRow { sequence, revision, unix_millis, actor, action, subject, detail, hash, .. }: AuditRow) -> Self {
        let text = str::from_utf8(&detail).ok().filter(|text| !text.contains(char::is_control)).map(String::from);
        let detail_hex = text.is_none().then(|| hex::encode(&detail));
        let (time, hash) = (precise_moment(unix_millis), hex::encode(hash));
        Self { sequence, revision, time, actor, action, subject, detail: text, detail_hex, hash }
    }
}

impl TryFrom<Line> for AuditRow {
    type Error = anyhow::Error;

    fn try_from(line: Line) -> anyhow::Result<Self> {
        let Line { sequence, revision, time, actor, action, subject, detail, detail_hex, hash } = line;
        let since_1970 = humantime::parse_rfc3339(&time)?.duration_since(std::time::UNIX_EPOCH)?;
        let detail = match (detail, detail_hex) {
            (Some(text), None) => text.into(),
            (None, Some(digits)) => hex::decode(digits)?,
            _ => anyhow::bail!("a record has either detail or detail_hex"),
        };
        let (unix_millis, hash) = (since_1970.as_millis().try_into()?, hex::decode(hash)?);
        Ok(Self { sequence, revision, unix_millis, actor, action, subject, detail, hash, seal: Vec::new() })
    }
}

/// The records that a checkpoint covers, as a server sends them.
pub struct Remote {
    pub start: Point,
    last: u64,
    pages: tonic::Streaming<v1::AuditPage>,
    page: std::vec::IntoIter<v1::AuditRecord>,
}

impl Remote {
    pub async fn open(audit: &mut Client, checkpoint: &Opened, after: Option<u64>) -> anyhow::Result<Self> {
        let (start, last) = (checkpoint.claims.pruned.clone(), checkpoint.claims.last.sequence);
        let after = after.filter(|after| *after > start.sequence);
        ensure!(
            after.is_none_or(|after| after <= last),
            "the trail ends at record {last}, before the one given to --after"
        );
        let request = v1::ReadAuditRequest {
            after: after.map_or(start.sequence, |after| after - 1),
            raw: true,
            ..Default::default()
        };
        let pages = audit.read_audit(request).await?.into_inner();
        let mut remote = Self { start, last, pages, page: Vec::new().into_iter() };
        if let Some(after) = after {
            let row = remote.next().await?.filter(|row| row.sequence == after);
            remote.start = Point::of(&row.with_context(|| format!("record {after} is missing"))?);
        }
        Ok(remote)
    }

    pub async fn next(&mut self) -> anyhow::Result<Option<AuditRow>> {
        loop {
            if let Some(v1::AuditRecord {
                sequence, revision, unix_millis, actor, action, subject, detail, hash, ..
            }) = self.page.next()
            {
                let row = AuditRow {
                    sequence,
                    revision,
                    unix_millis,
                    actor,
                    action,
                    subject,
                    detail,
                    hash,
                    seal: Vec::new(),
                };
                return Ok((sequence <= self.last).then_some(row));
            }
            let Some(page) = self.pages.message().await? else { return Ok(None) };
            self.page = page.records.into_iter();
        }
    }
}

/// It checks nothing, so that a trail that was tampered with can be kept as evidence.
pub async fn run(mut audit: Client, after: Option<u64>) -> anyhow::Result<()> {
    let checkpoint = present_checkpoint(&mut audit).await?;
    let pruned = checkpoint.claims.pruned.sequence;
    ensure!(
        after.is_none_or(|after| after >= pruned),
        "the retention has removed the records up to {pruned}; leave --after out"
    );
    let mut records = Remote::open(&mut audit, &checkpoint, after).await?;
    let after = Some(records.start.clone()).filter(|start| *start != checkpoint.claims.pruned);
    let mut out = BufWriter::new(io::stdout());
    writeln!(out, "{}", Checkpoint { after, ..checkpoint.document }.to_line())?;
    while let Some(row) = records.next().await? {
        writeln!(out, "{}", serde_json::to_string(&Line::from(row))?)?;
    }
    Ok(out.flush()?)
}

/// Reads an export, or a saved checkpoint, a line at a time.
pub struct Reader {
    input: Box<dyn BufRead>,
    line: String,
    number: u64,
}

impl Reader {
    /// `-` is standard input.
    pub fn open(path: &std::path::Path) -> anyhow::Result<(Opened, Self)> {
        let open = || {
            let input: Box<dyn BufRead> = match path.as_os_str() == "-" {
                true => Box::new(io::stdin().lock()),
                false => Box::new(io::BufReader::new(std::fs::File::open(path)?)),
            };
            let mut reader = Self { input, line: String::new(), number: 0 };
            ensure!(reader.advance()?, "it is empty");
            // A checkpoint that `jq` or an editor has spread over several lines.
            if reader.line.trim_start_matches('\u{feff}').trim() == "{" {
                reader.input.by_ref().take(MAX_LINE_BYTES).read_to_string(&mut reader.line)?;
            }
            anyhow::Ok((Checkpoint::parse(&reader.line)?.open()?, reader))
        };
        open().with_context(|| format!("can't use {}", path.display()))
    }

    /// To the next line that is not blank, if there is one.
    fn advance(&mut self) -> anyhow::Result<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = self.input.by_ref().take(MAX_LINE_BYTES + "\r\n".len() as u64).read_line(&mut self.line);
            let length = read.with_context(|| format!("can't read line {}", self.number))?;
            let text = self.line.lines().next().unwrap_or_default();
            ensure!(text.len() as u64 <= MAX_LINE_BYTES, "line {} is longer than 64 MiB", self.number);
            if length == 0 || !self.line.trim_start_matches('\u{feff}').trim().is_empty() {
                return Ok(length > 0);
            }
        }
    }

    pub fn next(&mut self) -> anyhow::Result<Option<AuditRow>> {
        if !self.advance()? {
            return Ok(None);
        }
        let row = serde_json::from_str::<Line>(&self.line).map_err(anyhow::Error::from).and_then(AuditRow::try_from);
        row.map(Some).with_context(|| format!("line {} is no audit record", self.number))
    }
}
