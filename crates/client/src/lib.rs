//! A node's side of a Bonafide server: join, renew, follow and fail over.
//!
//! [`Node::run`] keeps one connection alive and tells a [`Follower`] what the server sends. Other tasks ask for
//! signatures through a [`Link`].

mod connect;
mod evidence;
mod failure;
mod follow;
mod home;
pub mod join_option;
mod lifetime;
mod link;
mod node;
mod progress;
mod rotation;
mod scout;
mod servers;
mod session;

pub use bonafide_proto::backoff::backoff;
pub use connect::dial;
pub use evidence::EvidenceOptions;
pub use follow::{Follower, Update};
pub use lifetime::Lifetime;
pub use link::Link;
pub use node::{Node, measure_skew};

const VERSION: &str = env!("CARGO_PKG_VERSION");
