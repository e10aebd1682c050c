//! The commands that run beside a workload. They need only an agent's socket, and make up the proxy-only build.

pub mod endpoint;
pub mod exec;
pub mod explain;
pub mod proxy;
pub mod svid;
