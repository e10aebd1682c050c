//! The verifier, the bundle parser, the statement and freshness, against credentials that are made here.
#![allow(clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails, in its helpers too")]

mod bundles;
mod edges;
mod freshness;
mod issuers;
mod jwt;
mod keys;
mod mutations;
mod peers;
mod revocation;
mod statement;
mod x509;
