//! Thousands of simulated agents on one server: ours on each store, and stock ones beside SPIRE's server.

mod agent;
mod own;
pub mod postgres;
pub mod stage;
mod stock;
pub mod table;

use super::Scenario;

pub const OWN: Scenario = Scenario { rows: &table::OWN, measure: |run| Box::pin(own::measure(run)) };
pub const STOCK: Scenario = Scenario { rows: &table::STOCK, measure: |run| Box::pin(stock::measure(run)) };

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Store {
    Sqlite,
    Postgres,
}

#[derive(clap::Args)]
#[group(id = "fleet")]
pub struct Options {
    /// The fleet's full size. There are half as many stock agents
    #[arg(long, value_name = "AGENTS", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(10..=60_000))]
    pub fleet_size: u32,
    /// The entries of each of our agents
    #[arg(long, value_name = "COUNT", default_value_t = 100, value_parser = clap::value_parser!(u32).range(7..=500))]
    pub fleet_entries: u32,
    /// The entries of each stock agent
    #[arg(long, value_name = "COUNT", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=500))]
    pub stock_entries: u32,
    /// The stores that the fleet is measured on
    #[arg(long, value_delimiter = ',', default_value = "sqlite,postgres")]
    pub stores: Vec<Store>,
    /// How much of the large state every interface is timed on
    #[arg(long, value_name = "PERCENT", default_value_t = 100, value_parser = clap::value_parser!(u8).range(1..=100))]
    pub large_percent: u8,
    /// How long the soak lasts
    #[arg(long, value_name = "T", default_value = "30m", value_parser = humantime::parse_duration)]
    pub soak: std::time::Duration,
}
