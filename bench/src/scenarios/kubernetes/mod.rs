//! A new pod's first SVID beside SPIRE's, and the memory that following a large cluster takes. Both need root.

mod cluster;
mod crowd;
mod first_svid;

pub use first_svid::call;

use super::Scenario;
use crate::row::{Kind, Row};

const MEDIAN: Row = Row::new("pod-first-p50", "A new pod's first call to its SVID, wall, p50", Kind::Wall).under(50.0);
const WORST: Row = Row::new("pod-first-worst", "The same, the slowest", Kind::Wall).under(50.0);
/// The target is 100 MB.
const MEMORY: Row =
    Row::new("pod-crowd-memory", "The server's peak memory, following 30,000 pods", Kind::Memory).under(95.3);

pub const FIRST_SVID: Scenario = Scenario { rows: &[MEDIAN, WORST], measure: |run| Box::pin(first_svid::measure(run)) };
pub const CROWD: Scenario = Scenario { rows: &[MEMORY], measure: |run| Box::pin(crowd::measure(run)) };
