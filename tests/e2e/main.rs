//! End-to-end tests: real `bonafide` processes, driven as their users drive them.
#![allow(clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails, in its helpers too")]

mod agent;
mod apply;
mod broker;
mod commands;
mod conformance;
mod doors;
mod durability;
mod exec;
mod federation;
mod fleet;
mod import;
mod keys;
mod ksa;
mod kubernetes;
mod library;
mod migration;
mod nodes;
mod outages;
mod policy;
mod proxy_inbound;
mod proxy_lifecycle;
mod proxy_outbound;
mod proxy_rig;
mod proxy_service;
mod receiver;
mod recovery;
mod reference;
mod revocation;
mod rotation;
mod sds;
mod server_api;
mod simulated;
mod svid;
mod upstream;
mod workload_api;
