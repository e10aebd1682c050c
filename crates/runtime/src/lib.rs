//! What every daemon needs: configuration, logs, metrics, health, sockets, private files and shutdown.

mod authority;
pub mod checkup;
pub mod config;
pub mod files;
pub mod grpc;
pub mod held;
mod host;
pub mod http1;
pub mod listen;
pub mod logs;
pub mod observe;
mod random;
pub mod refusals;
mod shutdown;
pub mod strangers;

pub use authority::AnyAuthority;
pub use host::host_name;
pub use random::random;
pub use shutdown::Shutdown;
