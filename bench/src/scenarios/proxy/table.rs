//! The rows and their targets.

use crate::{
    report::{Figures, Finding, Target},
    row::{Kind, Line},
    system::System,
};

pub(super) mod rows {
    use super::super::{
        HELD_CONNECTIONS,
        Protocol::{self, Http1, Http2},
        Size::{Large, Small},
        Work,
    };
    use crate::row::{
        Kind::{Latency, Memory, SerialCpu, Wall},
        Row,
    };

    pub const H1_SMALL: Row = Row::new("proxy-h1-small", "HTTP/1.1, 100 B", SerialCpu).times_lower(3.0);
    pub const H2_SMALL: Row = Row::new("proxy-h2-small", "HTTP/2, 100 B", SerialCpu).times_lower(3.0);
    pub const H1_LARGE: Row = Row::new("proxy-h1-large", "HTTP/1.1, 1 MiB", SerialCpu).times_lower(1.4);
    pub const H2_LARGE: Row = Row::new("proxy-h2-large", "HTTP/2, 1 MiB", SerialCpu).times_lower(1.4);
    pub const H1_NEW: Row = Row::new("proxy-h1-new", "HTTP/1.1, new connection", SerialCpu).times_lower(1.4);
    pub const H2_NEW: Row = Row::new("proxy-h2-new", "HTTP/2, new connection", SerialCpu).times_lower(1.4);
    pub const P99: Row = Row::new("proxy-p99", "Latency at 2,000 a second, wall, p99", Latency).times_lower(1.0);
    pub const IDLE: Row = Row::new("proxy-memory-idle", "Memory: idle", Memory).times_lower(4.0);
    pub const HELD: Row = Row::new("proxy-memory-held", "Memory: 1,000 connections", Memory);
    pub const BESIDE_OTHERS: [Row; 9] = [H1_SMALL, H2_SMALL, H1_LARGE, H2_LARGE, H1_NEW, H2_NEW, P99, IDLE, HELD];

    pub const CUT_P50: Row =
        Row::new("proxy-cut-p50", "Revoke to a cut connection in the partner domain, wall, p50", Wall);
    pub const CUT_P99: Row =
        Row::new("proxy-cut-p99", "Revoke to a cut connection in the partner domain, wall, p99", Wall).under(100.0);
    pub const CUT: [Row; 2] = [CUT_P50, CUT_P99];

    pub(in super::super) const WORK: [(&Row, Protocol, Work); 9] = [
        (&H1_SMALL, Http1, Work::KeptAlive(Small)),
        (&H2_SMALL, Http2, Work::KeptAlive(Small)),
        (&H1_LARGE, Http1, Work::KeptAlive(Large)),
        (&H2_LARGE, Http2, Work::KeptAlive(Large)),
        (&H1_NEW, Http1, Work::NewConnections),
        (&H2_NEW, Http2, Work::NewConnections),
        (&P99, Http1, Work::FixedLoad),
        (&IDLE, Http1, Work::Memory(0)),
        (&HELD, Http1, Work::Memory(HELD_CONNECTIONS)),
    ];
}

/// A row's own target is against Envoy. Each but those on memory should also be lower than the other two.
pub fn findings(line: Line, figures: &Figures) -> Vec<Finding> {
    let (mut findings, others) =
        (vec![Finding::among(line, &[System::Envoy], figures)], [System::Haproxy, System::Nginx]);
    if rows::BESIDE_OTHERS.contains(line.row) {
        let target = (line.row.kind != Kind::Memory).then_some(Target::TimesLower(1.0));
        findings.push(Finding { label: "The same".into(), target, ..Finding::among(line, &others, figures) });
    }
    findings
}
