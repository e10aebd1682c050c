//! A signed statement of where the trail begins and ends, and the walk along the chain between the two.

use std::{fmt, str::FromStr};

use anyhow::{Context, bail, ensure};
use bonafide_core::{
    PublicKey, TrustDomain,
    jws::{self, Unverified},
    key::Fingerprint,
    succession::{self, Handover},
};
pub use bonafide_store::AuditRow;
use serde::{Deserialize, Serialize};

/// The JWS `typ` of a checkpoint, so that no handover can pass for one.
pub(super) const TYPE: &str = "bonafide-checkpoint+jwt";
pub(super) const FORMAT: u32 = 1;

/// A record's place and hash, which also stand for all before it. The default is the place before the first.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Point {
    pub sequence: u64,
    #[serde(with = "hex")]
    pub hash: Vec<u8>,
}

impl Point {
    pub fn of(row: &AuditRow) -> Self {
        Self { sequence: row.sequence, hash: row.hash.clone() }
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.sequence, hex::encode(&self.hash))
    }
}

impl FromStr for Point {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(sequence, hash): (&str, &str)| {
            Some(Self { sequence: sequence.parse().ok()?, hash: hash.parse::<Fingerprint>().ok()?.0.into() })
        };
        text.split_once(':').and_then(parse).ok_or("it reads SEQUENCE:HASH, as in the server's log")
    }
}

/// A server found that the trail no longer led on from what it had signed.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Break {
    /// In milliseconds since 1970.
    pub noticed: i64,
    pub reason: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    pub domain: TrustDomain,
    pub iat: i64,
    /// The last record that the retention has removed.
    pub pruned: Point,
    pub last: Point,
    /// Every later checkpoint repeats it, so that removing its record hides nothing.
    pub last_break: Option<Break>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Checkpoint {
    pub format: u32,
    /// The audit key, as base64url SPKI.
    pub key: String,
    /// A compact JWS over [`Claims`].
    pub token: String,
    /// From earlier audit keys to this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub handovers: Vec<Handover>,
    /// In an export that leaves records out, the one before its first. The chain vouches for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<Point>,
}

/// A checkpoint that its own key has signed. Whether to believe that key is for the caller to decide.
#[derive(Debug, Clone)]
pub struct Opened {
    pub key: Fingerprint,
    pub claims: Claims,
    pub document: Checkpoint,
}

impl Checkpoint {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        const NONE: &str = "it does not begin with a checkpoint";
        let text = text.trim_start_matches('\u{feff}');
        let Versioned { format } = serde_json::from_str(text).context(NONE)?;
        ensure!(format == FORMAT, "its checkpoint has format {format}, and this release reads format {FORMAT}");
        serde_json::from_str(text).context(NONE)
    }

    pub fn to_line(&self) -> String {
        // Strings and numbers always serialise.
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn open(self) -> anyhow::Result<Opened> {
        let key = jws::decode(&self.key).and_then(|spki| PublicKey::from_spki(&spki).ok());
        let key = key.context("the checkpoint's key is not valid")?;
        let token = Unverified::parse(&self.token).map_err(anyhow::Error::msg)?;
        let is_signed = token.header.typ.as_deref() == Some(TYPE) && token.is_signed_by(&key);
        ensure!(is_signed, "the checkpoint's signature is not valid");
        let claims = serde_json::from_slice(&token.payload).context("the checkpoint's claims are not valid")?;
        Ok(Opened { key: key.fingerprint(), claims, document: self })
    }
}

impl Opened {
    /// Whether its key is `pin`, or one that `pin` has handed over to.
    pub fn descends_from(&self, pin: Fingerprint) -> bool {
        succession::follow(&self.document.handovers, &self.claims.domain, pin) == self.key
    }
}

/// Checks records one at a time, in constant memory.
pub struct Chain {
    at: Point,
    /// Those that are still ahead, the nearest last.
    marks: Vec<Point>,
}

impl Chain {
    /// Begins after `start`, and must pass each of `marks` that is not before it.
    pub fn new(start: Point, marks: impl IntoIterator<Item = Point>) -> anyhow::Result<Self> {
        let mut marks: Vec<_> = marks.into_iter().filter(|mark| mark.sequence >= start.sequence).collect();
        marks.sort_unstable_by(|a, b| b.cmp(a));
        let mut chain = Self { at: start, marks };
        chain.pass_marks().map(|()| chain)
    }

    pub fn at(&self) -> &Point {
        &self.at
    }

    fn pass_marks(&mut self) -> anyhow::Result<()> {
        let sequence = self.at.sequence;
        while let Some(mark) = self.marks.pop_if(|mark| mark.sequence == sequence) {
            ensure!(mark == self.at, "the trail up to record {sequence} is not the one that was signed");
        }
        Ok(())
    }

    pub fn take(&mut self, row: &AuditRow) -> anyhow::Result<()> {
        let (next, found) = (self.at.sequence.saturating_add(1), row.sequence);
        ensure!(found == next, "record {next} is missing, and record {found} stands in its place");
        ensure!(row.hash == row.hash_after(&self.at.hash), "record {next} has been altered");
        self.at = Point::of(row);
        self.pass_marks()
    }

    pub fn finish(self) -> anyhow::Result<Point> {
        if let Some(furthest) = self.marks.first() {
            bail!("the trail ends at record {}, but was signed up to record {}", self.at.sequence, furthest.sequence);
        }
        Ok(self.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_from(rows: &mut [AuditRow], index: usize) {
        for index in index..rows.len() {
            let previous = index.checked_sub(1).map(|before| rows[before].hash.clone()).unwrap_or_default();
            rows[index].sequence = index as u64 + 1;
            rows[index].hash = rows[index].hash_after(&previous);
        }
    }

    fn walk(rows: &[AuditRow], end: &Point) -> anyhow::Result<Point> {
        let mut chain = Chain::new(Point::default(), [end.clone()])?;
        rows.iter().try_for_each(|row| chain.take(row))?;
        chain.finish()
    }

    #[test]
    fn no_change_to_a_trail_reaches_its_signed_end_even_with_new_hashes() {
        let row = |number: u8| AuditRow { actor: "ab".into(), detail: vec![number], ..AuditRow::default() };
        let (mut whole, mut rng): (Vec<_>, _) = ((0..12).map(row).collect(), fastrand::Rng::with_seed(3));
        hash_from(&mut whole, 0);
        let end = Point::of(&whole[11]);
        assert_eq!(walk(&whole, &end).unwrap(), end.to_string().parse().unwrap());
        for _ in 0..1000 {
            let (mut rows, index) = (whole.clone(), rng.usize(..11));
            match rng.u8(..8) {
                0 => rows[index].revision += 1,
                1 => rows[index].unix_millis -= 1,
                2 => (rows[index].actor, rows[index].action) = ("a".into(), "b".into()),
                3 => rows[index].subject.push('x'),
                4 => rows.swap(index, index + 1),
                5 => rows.insert(index, row(99)),
                6 => drop(rows.remove(index)),
                _ => rows.truncate(index),
            }
            if rng.bool() {
                hash_from(&mut rows, index);
            }
            assert!(walk(&rows, &end).is_err());
        }
    }
}
