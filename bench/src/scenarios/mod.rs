//! What the benchmark does. A new scenario is a file here, named in the list of its `Section`.

use anyhow::Result;
use futures_util::future::LocalBoxFuture;

use crate::{row::Row, run::Run};

pub struct Scenario {
    pub rows: &'static [Row],
    /// Called once for each system, or once for all the proxies, if any of the rows was asked for.
    pub measure: for<'a> fn(&'a Run<'a>) -> LocalBoxFuture<'a, Result<()>>,
}

pub mod adoption;
pub mod backup;
pub mod decisions;
mod entries;
pub mod federation;
pub mod fleet;
pub mod interfaces;
pub mod ksa;
pub mod kubernetes;
mod large;
mod memory;
mod propagation;
pub mod proxy;
mod signing;
pub mod soak;
mod startup;
mod workload_api;

pub const BESIDE_SPIRE: &[Scenario] = &[
    propagation::SCENARIO,
    startup::SCENARIO,
    signing::SCENARIO,
    workload_api::SCENARIO,
    entries::SCENARIO,
    memory::SCENARIO,
    large::SCENARIO,
];
