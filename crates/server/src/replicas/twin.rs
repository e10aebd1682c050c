//! Noticing another server under this replica's ID, as after a data directory was copied. Each overwrites the other's
//! report, so a revocation or a rotation may count as confirmed while some nodes lack it.

use std::time::Duration;

use bonafide_core::Uptime;
use bonafide_tls::clock;
use parking_lot::Mutex;
use prost::Message;

use super::report::Report;

pub struct Twin {
    /// This process's mark in its reports.
    pub(super) process: u64,
    /// The other's name, and until when it counts as running.
    seen: Mutex<Option<(String, Uptime)>>,
}

impl Default for Twin {
    fn default() -> Self {
        Self { process: fastrand::u64(..), seen: Mutex::default() }
    }
}

impl Twin {
    /// Takes the report that is stored under our ID, at some time after our first heartbeat.
    pub(super) fn look_at(&self, report: &[u8]) {
        let Some(report) = Report::decode(report).ok().filter(|report| report.process != self.process) else { return };
        if self.name().is_none() {
            tracing::error!(
                other = report.name.as_str(),
                "another server has this replica's ID; stop the one whose data directory is a copy, and remove the \
                 file `replica` from it"
            );
        }
        *self.seen.lock() = Some((report.name, clock::uptime() + Duration::from_millis(report.lease_ms)));
    }

    pub fn name(&self) -> Option<String> {
        self.seen.lock().clone().filter(|(_, until)| clock::uptime() < *until).map(|(name, _)| name)
    }
}
