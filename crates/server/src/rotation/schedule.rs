//! When keys rotate by themselves, and how much notice a new one gives.

use std::time::Duration;

use bonafide_ca::rotation::Ring;
use bonafide_core::{Bounds, time::seconds};
use bonafide_runtime::{
    config::{LONGEST_SPAN, Span, Usage},
    fill_from,
};
use serde::Deserialize;

use crate::{
    options::{MIN_TTL, require},
    state::{Purpose, SealedKey},
};

const DAY: Duration = Duration::from_hours(24);
const HINTS_OF_NOTICE: u32 = 3;

/// The table `[rotation]` of the server's file.
#[derive(Debug, Clone, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RotationOptions {
    /// How long the X.509 and JWT keys sign before they rotate by themselves [default: 30d]
    #[arg(long, value_name = "T")]
    pub rotate_every: Option<Span>,
    /// The same for the continuity key [default: 365d]
    #[arg(long, value_name = "T")]
    pub rotate_continuity_every: Option<Span>,
    /// The same for the audit key [default: 365d]
    #[arg(long, value_name = "T")]
    pub rotate_audit_every: Option<Span>,
    /// How long a scheduled rotation publishes its key before that signs [default: 7d, or a quarter of --rotate-every if that is shorter]
    #[arg(long, value_name = "T")]
    pub publish_ahead: Option<Span>,
    /// The same for `rotate broker`, and `rotate jwt` with a --jwt-issuer, whose verifiers cache keys for long [default: 1d, or --publish-ahead if that is shorter]
    #[arg(long, value_name = "T")]
    pub oidc_publish_ahead: Option<Span>,
    /// Lifetime of the X.509 key's certificate [default: three times --rotate-every]
    #[arg(long, value_name = "T")]
    pub ca_ttl: Option<Span>,
}

impl RotationOptions {
    pub fn or(mut self, file: Self) -> Self {
        fill_from!(self, file: rotate_every, rotate_continuity_every, rotate_audit_every);
        fill_from!(self, file: publish_ahead, oidc_publish_ahead, ca_ttl);
        self
    }
}

/// All in seconds.
#[derive(Debug)]
pub struct Schedule {
    every: i64,
    continuity_every: i64,
    audit_every: i64,
    publish_ahead: i64,
    planned_jwt_notice: i64,
    planned_broker_notice: i64,
    longest_svid: i64,
    /// Three refresh hints.
    pub least_notice: i64,
    pub ca_ttl: i64,
}

impl Schedule {
    /// Refuses lifetimes that can't work together.
    pub fn new(options: &RotationOptions, bounds: Bounds, hint: Duration, has_issuer: bool) -> Result<Self, Usage> {
        let given = |span: Option<Span>, default| span.map_or(default, |span| span.0);
        let (every, least_notice) = (given(options.rotate_every, 30 * DAY), hint.saturating_mul(HINTS_OF_NOTICE));
        let continuity_every = given(options.rotate_continuity_every, 365 * DAY);
        let audit_every = given(options.rotate_audit_every, 365 * DAY);
        let ahead = given(options.publish_ahead, (7 * DAY).min(every / 4).max(least_notice));
        let oidc_ahead = given(options.oidc_publish_ahead, DAY.min(ahead).max(least_notice));
        let ca_ttl = given(options.ca_ttl, every.saturating_mul(3).min(LONGEST_SPAN));
        let longest =
            [every, continuity_every, audit_every, ahead, oidc_ahead, ca_ttl].into_iter().max().unwrap_or_default();
        require(longest <= LONGEST_SPAN, "a key's lifetime, and its notice, are at most 18250d")?;
        require(continuity_every >= MIN_TTL, "--rotate-continuity-every is at least 5s")?;
        require(audit_every >= MIN_TTL, "--rotate-audit-every is at least 5s")?;
        for (flag, notice) in [("publish-ahead", ahead), ("oidc-publish-ahead", oidc_ahead)] {
            let least = Span(least_notice);
            require(notice >= least_notice, format!("--{flag} is at least three times --refresh-hint, {least}"))?;
        }
        let overlap = ahead.saturating_add(bounds.max_svid_ttl);
        let sum = format!("--publish-ahead ({}) plus --max-svid-ttl ({})", Span(ahead), Span(bounds.max_svid_ttl));
        let why = "so that one rotation ends before the next begins";
        require(every >= overlap, format!("--rotate-every ({}) is at least {sum}, {why}", Span(every)))?;
        require(
            ca_ttl >= every + overlap,
            format!("--ca-ttl is at least --rotate-every ({}) plus {sum}, so that no SVID is cut short", Span(every)),
        )?;
        Ok(Self {
            every: seconds(every),
            continuity_every: seconds(continuity_every),
            audit_every: seconds(audit_every),
            publish_ahead: seconds(ahead),
            planned_jwt_notice: seconds(if has_issuer { oidc_ahead } else { least_notice }),
            planned_broker_notice: seconds(oidc_ahead),
            longest_svid: seconds(bounds.max_svid_ttl),
            least_notice: seconds(least_notice),
            ca_ttl: seconds(ca_ttl),
        })
    }

    /// The notice of an operator's rotation. A continuity key needs none: its predecessor introduces it.
    pub fn planned_notice(&self, purpose: Purpose) -> i64 {
        // One more, since the second in which it starts is partly over.
        match purpose {
            Purpose::X509 => self.least_notice + 1,
            Purpose::Jwt => self.planned_jwt_notice + 1,
            Purpose::Broker => self.planned_broker_notice + 1,
            Purpose::Continuity | Purpose::Audit => 0,
        }
    }

    /// When the key's certificate begins to cut SVIDs short. An upstream CA may have granted far less than we asked.
    pub fn last_good_moment(&self, key: &SealedKey) -> i64 {
        key.expires_at().map_or(i64::MAX, |end| end - self.longest_svid.min((end - key.created_at) / 3))
    }

    /// When the schedule publishes the successor of `key`, which signs now.
    pub fn next_rotation(&self, ring: &Ring, key: &SealedKey) -> i64 {
        let (since, last) = (ring.signing_since().unix, self.last_good_moment(key));
        match key.purpose {
            Purpose::Continuity => since + self.continuity_every,
            Purpose::Audit => since + self.audit_every,
            _ => (since + self.every - self.publish_ahead)
                .min(last - self.publish_ahead.min((last - key.created_at) / 2)),
        }
    }

    /// The notice of a rotation that replaces `key` when the schedule would, and is published at `unix`.
    pub fn scheduled_notice(&self, ring: &Ring, key: &SealedKey, unix: i64) -> i64 {
        let wanted = self.publish_ahead + (self.next_rotation(ring, key) - unix).max(0);
        match key.purpose {
            Purpose::Continuity | Purpose::Audit => 0,
            _ => wanted.min(self.last_good_moment(key).saturating_sub(unix)).max(self.least_notice + 1),
        }
    }

    /// By when the schedule will have retired a key that has no certificate to say so.
    pub fn retired_by(&self, created_at: i64) -> i64 {
        created_at + self.publish_ahead + self.every + self.longest_svid
    }
}

/// False if its certificate is over, or was made under a clock that was far ahead.
pub fn can_sign_at(key: &SealedKey, unix: i64) -> bool {
    key.expires_at().is_none_or(|end| unix + 1 < end && key.created_at < unix + seconds(DAY))
}

#[cfg(test)]
mod tests {
    use bonafide_ca::{KeyType, MemoryKey, X509Issuer, rotation::Moment};

    use super::*;

    const START: i64 = 1_800_000_000;

    /// The days after which a root that lasts `days` gets a successor, and the notice of one that is `late` days late.
    fn plan(days: i64, late: i64) -> (i64, i64) {
        let (day, signer) = (seconds(DAY), MemoryKey::from_der(&MemoryKey::generate(KeyType::P256).unwrap()).unwrap());
        let root = X509Issuer::create_root(&"a.test".parse().unwrap(), signer, START, START + days * day).unwrap();
        let key = serde_json::json!({
            "purpose": "x509", "version": 1, "created_at": START, "spki": "", "sealed": "", "certificate": hex::encode(root),
        });
        let (key, ring) = (serde_json::from_value(key).unwrap(), Ring::new(Moment { revision: 1, unix: START }));
        let schedule = Schedule::new(&Default::default(), Bounds::default(), Duration::from_mins(1), false).unwrap();
        let due = schedule.next_rotation(&ring, &key);
        ((due - START) / day, schedule.scheduled_notice(&ring, &key, due + late * day) / day)
    }

    #[test]
    fn a_key_is_published_seven_days_ahead_unless_its_predecessor_would_run_out() {
        assert_eq!(plan(90, 0), (23, 7));
        assert_eq!(plan(90, 40), (23, 7));
        assert_eq!(plan(90, 64), (23, 2));
        assert_eq!(plan(9, 0), (4, 4));
    }
}
