//! Whether a verified peer's call may go ahead. The only crate that knows Cedar.
//!
//! Every front door does the same two things: [`Rules::decide`], and then [`DecisionLog::enforce`].

mod compile;
mod decision;
mod evaluate;
pub mod headers;
mod log;
mod migration;
mod pitfalls;
mod routes;
mod rules;

pub use compile::{MAX_POLICY_BYTES, Policy, PolicyError, SCHEMA};
pub use decision::{Allowed, Call, Decision, Denial, Resource, Risk};
pub use evaluate::{Principal, Verdict};
pub use log::{Counts, DecisionLog, Lost, NextSink};
pub use migration::{Checking, Recognized, SecretHeader, Shown, Tracker};
pub use routes::{PathPattern, Route, RouteError, Routes, overrides_method};
pub use rules::{Explanation, Outcome, Policies, Rules, Shadow};
