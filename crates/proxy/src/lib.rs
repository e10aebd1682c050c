//! The proxy, for services that know nothing of SPIFFE. docs/proxy.md is its manual.
//!
//! It verifies, decides, drains and cuts through `bonafide_workload::receiver`, and adds only the forwarding.

mod body;
mod checkup;
mod config;
mod config_file;
mod connection;
mod dial;
mod failure;
mod inbound;
mod limits;
mod linux;
mod listeners;
mod metrics;
mod outbound;
mod pool;
mod proxy;
mod rate;
mod rewrite;
mod run;
mod upstream;
mod wire;
mod workers;

pub use checkup::examine;
pub use config::Config;
pub use config_file::ConfigFile;
pub use run::{Options, run};
