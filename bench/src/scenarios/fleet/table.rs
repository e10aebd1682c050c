//! The rows: our agents by store and size, and stock agents beside SPIRE's server.

use super::Store;
use crate::{
    report::{Figure, Figures, Finding, Target},
    row::{Kind, Line, Row},
    run::Run,
    system::System,
};

/// How many times a tenth's CPU and memory the full size may take.
const GROWTH: f64 = 11.0;
const STORES: [(Store, &str); 2] = [(Store::Sqlite, "SQLite"), (Store::Postgres, "PostgreSQL")];

pub(super) mod rows {
    use super::{Kind, Row};

    pub const AGENTS: Row = Row::new("fleet-agents", "Agents", Kind::Count);
    pub const ENTRIES: Row = Row::new("fleet-entries", "Entries, each with a live X.509-SVID", Kind::Count);
    pub const RATE: Row = Row::new("fleet-rate", "Renewing: X.509-SVIDs a second", Kind::Count);
    pub const LOAD: Row = Row::new("fleet-cpu", "Renewing: CPU", Kind::Cores).under(0.5);
    pub const LOAD_DATABASE: Row = Row::new("fleet-database", "Renewing: the database's share of that", Kind::Cores);
    pub const MEMORY: Row = Row::new("fleet-memory", "Renewing: the server's memory", Kind::Memory).under(1126.0);
    pub const SLOWEST: Row =
        Row::new("fleet-slowest", "The slowest renewal; after 10 min an SVID would expire", Kind::Millis)
            .under(600_000.0);
    pub const IDLE: Row = Row::new("fleet-idle-cpu", "Nothing to renew: CPU", Kind::Cores).under(0.02);
    pub const IDLE_DATABASE: Row =
        Row::new("fleet-idle-database", "Nothing to renew: the database's share of that", Kind::Cores);
    /// A heartbeat is a write and a read, and two may fall within the measurement.
    pub const IDLE_STORE: Row =
        Row::new("fleet-idle-store", "Nothing to renew: store transactions in 30 s", Kind::Count).under(5.0);
    pub const ARRIVAL: Row =
        Row::new("fleet-entry-p99", "A new entry reaches its node, wall, p99", Kind::Millis).under(20.0);
    pub const REVOCATION: Row =
        Row::new("fleet-revocation", "A revocation reaches every agent, wall", Kind::Millis).under(500.0);
    pub const SERVING: Row = Row::new("fleet-restart-serving", "Restart: serving, wall", Kind::Millis).under(5000.0);
    pub const BACK: Row =
        Row::new("fleet-restart-back", "Restart: every agent is back, wall", Kind::Millis).under(15_000.0);
    pub const RESTARTED_MEMORY: Row =
        Row::new("fleet-restart-memory", "Restart: the server's memory then", Kind::Memory).under(1126.0);

    pub const STOCK_AGENTS: Row = Row::new("stock-agents", "Stock agents", Kind::Count);
    pub const STOCK_ENTRIES: Row = Row::new("stock-entries", "Stock agents: entries", Kind::Count);
    pub const STOCK_CPU: Row =
        Row::new("stock-cpu", "Stock agents, polling every 5 s: CPU", Kind::Cores).times_lower(8.0);
    pub const STOCK_MEMORY: Row =
        Row::new("stock-memory", "Stock agents: the server's memory", Kind::Memory).times_lower(5.0);
    pub const STOCK_LATEST: Row = Row::new("stock-slowest", "Stock agents: the slowest poll, wall", Kind::Millis);
    pub const STOCK_JOIN: Row = Row::new("stock-join", "Stock agents: a join, CPU", Kind::Millis).times_lower(5.0);
    pub const STOCK_RESTART: Row =
        Row::new("stock-restart", "Stock agents: a restart, wall", Kind::Millis).times_lower(5.0);
}

use rows::*;

pub const OWN: [Row; 15] = [
    AGENTS,
    ENTRIES,
    RATE,
    LOAD,
    LOAD_DATABASE,
    MEMORY,
    SLOWEST,
    IDLE,
    IDLE_DATABASE,
    IDLE_STORE,
    ARRIVAL,
    REVOCATION,
    SERVING,
    BACK,
    RESTARTED_MEMORY,
];
pub const STOCK: [Row; 7] =
    [STOCK_AGENTS, STOCK_ENTRIES, STOCK_CPU, STOCK_MEMORY, STOCK_LATEST, STOCK_JOIN, STOCK_RESTART];

#[derive(Debug, Clone, Copy)]
pub enum Column {
    Tenth(Store),
    Full(Store),
    Spire,
}

impl Column {
    fn key(self, row: &Row) -> (String, System) {
        match self {
            Self::Tenth(store) => (format!("{}, {store:?}/10", row.name), System::Bonafide),
            Self::Full(store) => (format!("{}, {store:?}", row.name), System::Bonafide),
            Self::Spire => (row.name.into(), System::SpireTuned),
        }
    }
}

pub fn record(run: &Run<'_>, row: &Row, column: Column, value: f64) {
    run.record_as(column.key(row), row.kind, Figure::once(value));
}

pub fn by_store(line: Line, figures: &Figures) -> impl Iterator<Item = (Store, Finding)> {
    STORES.into_iter().map(move |(store, name)| {
        let (label, ours) = (format!("{}, {name}", line.row.label), figures.get(&Column::Full(store).key(line.row)));
        (store, Finding { label, ours: ours.copied(), ..Finding::of(line, figures) })
    })
}

pub fn findings(line: Line, figures: &Figures) -> Vec<Finding> {
    let figure = |column: Column| figures.get(&column.key(line.row));
    let compared = || {
        by_store(line, figures).filter(|(_, finding)| finding.ours.is_some()).map(|(store, finding)| {
            finding.beside("a tenth", figure(Column::Tenth(store))).beside(System::SpireTuned, figure(Column::Spire))
        })
    };
    let growth = compared().filter(|_| [LOAD, MEMORY].contains(line.row)).map(|finding| Finding {
        label: format!("{}: its growth", finding.label),
        target: Some(Target::AtMostTimes(GROWTH)),
        ..finding
    });
    compared().chain(growth).collect()
}
