//! Decisions on really verified peers, their log, and policy text.
#![allow(clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails, in its helpers too")]

mod doors;
mod kit;
mod log;
mod migrations;
mod order;
mod records;
mod routes;
mod secrets;
mod sinks;
mod text;
