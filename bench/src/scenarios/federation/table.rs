//! The rows. SPIRE can't revoke, so a target is a limit, or a multiple of the plain setting's figure.

use crate::{
    report::{Figures, Finding},
    row::{Kind, Line, Row},
    system::System,
};

const REFUSAL_MILLIS: f64 = 100.0;
/// What "the same" allows for noise.
const SAME: f64 = 1.2;
/// 2% of a core.
const IDLE_MICROS: f64 = 20_000.0;

pub(super) mod rows {
    use super::{super::Setting, IDLE_MICROS, Kind, REFUSAL_MILLIS, Row, SAME};

    const fn wall(name: &'static str, label: &'static str) -> Row {
        Row::new(name, label, Kind::Wall)
    }

    const fn cpu(name: &'static str, label: &'static str) -> Row {
        Row::new(name, label, Kind::SerialCpu)
    }

    pub const P50: Row = wall("fed-refusal-p50", "Revoke to refusal in the partner domain, wall, p50");
    pub const P99: Row =
        wall("fed-refusal-p99", "Revoke to refusal in the partner domain, wall, p99").under(REFUSAL_MILLIS);
    pub const NEW: Row = cpu("fed-verify-new", "`ValidateJWTSVID`: a new foreign token");
    pub const SEEN: Row = cpu("fed-verify-seen", "`ValidateJWTSVID`: a foreign token seen before");
    pub const ARRIVAL: Row = wall("fed-entry-p50", "New entry to its SVID, wall, p50");
    pub const IDLE: Row = cpu("fed-idle", "An idle second");
    pub const PLAIN: [Row; 6] = [P50, P99, NEW, SEEN, ARRIVAL, IDLE];

    pub const LIST_P50: Row = wall("fed-list-refusal-p50", "100,000 revocations: revoke to refusal, wall, p50");
    pub const LIST_P99: Row =
        wall("fed-list-refusal-p99", "100,000 revocations: revoke to refusal, wall, p99").under(REFUSAL_MILLIS);
    pub const LIST_NEW: Row =
        cpu("fed-list-verify-new", "100,000 revocations: a new foreign token").at_most_times(SAME);
    pub const LIST_SEEN: Row =
        cpu("fed-list-verify-seen", "100,000 revocations: a foreign token seen before").at_most_times(SAME);
    pub const LONG_LIST: [Row; 4] = [LIST_P50, LIST_P99, LIST_NEW, LIST_SEEN];

    pub const CROWD_P50: Row =
        wall("fed-edges-refusal-p50", "200 edges, 20 hanging: revoke to refusal, wall, p50").at_most_times(SAME);
    pub const CROWD_P99: Row =
        wall("fed-edges-refusal-p99", "200 edges, 20 hanging: revoke to refusal, wall, p99").under(REFUSAL_MILLIS);
    pub const CROWD_ARRIVAL: Row =
        wall("fed-edges-entry-p50", "200 edges, 20 hanging: new entry to its SVID, wall, p50").at_most_times(SAME);
    pub const CROWD_IDLE: Row = cpu("fed-edges-idle", "200 edges, 20 hanging: an idle second").under(IDLE_MICROS);
    pub const CROWDED: [Row; 4] = [CROWD_P50, CROWD_P99, CROWD_ARRIVAL, CROWD_IDLE];

    pub const REPLACED: Row =
        wall("emergency-replace", "Emergency rotation to 10,000 new SVIDs on 10 nodes, wall, p50").under(3000.0);
    pub const OLD_KEY: Row =
        wall("emergency-refusal", "Emergency rotation to refusal in the partner domain, wall, p50").under(1000.0);
    pub const EMERGENCY: [Row; 2] = [REPLACED, OLD_KEY];

    pub(in super::super) fn refusal(setting: Setting) -> [&'static Row; 2] {
        match setting {
            Setting::Plain => [&P50, &P99],
            Setting::LongList => [&LIST_P50, &LIST_P99],
            Setting::Crowded => [&CROWD_P50, &CROWD_P99],
        }
    }

    pub(in super::super) fn validation(setting: Setting) -> Option<[&'static Row; 2]> {
        match setting {
            Setting::Plain => Some([&NEW, &SEEN]),
            Setting::LongList => Some([&LIST_NEW, &LIST_SEEN]),
            Setting::Crowded => None,
        }
    }

    /// What has nothing to do with the edges.
    pub(in super::super) fn bystanders(setting: Setting) -> Option<[&'static Row; 2]> {
        match setting {
            Setting::Plain => Some([&ARRIVAL, &IDLE]),
            Setting::LongList => None,
            Setting::Crowded => Some([&CROWD_ARRIVAL, &CROWD_IDLE]),
        }
    }
}

/// Beside its counterpart in the plain setting, if it has one.
pub fn finding(line: Line, figures: &Figures) -> Finding {
    let plain = line.row.name.replace("-list", "").replace("-edges", "");
    let counterpart = figures.get(&(plain.clone(), System::Bonafide)).filter(|_| plain != line.row.name);
    Finding::of(line, figures).beside("one edge, no revocations", counterpart)
}
