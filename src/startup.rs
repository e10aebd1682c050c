//! How each daemon starts.

use bonafide_runtime::{Shutdown, config::ObserveOptions, logs, observe::Observer};

/// Sets up what every daemon has: logs, signals, health and metrics.
pub fn start(options: &ObserveOptions) -> anyhow::Result<(Observer, Shutdown)> {
    logs::init(options);
    // The first key takes aws-lc some 20 ms of seeding, which can pass while the daemon reads its files.
    std::thread::spawn(bonafide_tls::PrivateKey::generate);
    let shutdown = Shutdown::on_signals()?;
    Ok((Observer::serve(options.metrics_listen, &shutdown)?, shutdown))
}
