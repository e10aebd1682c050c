//! A PKCS#11 token.
//!
//! A module's calls may block for ever and can't be interrupted, so only this module's own threads make them, and
//! callers wait for a bounded time.

mod link;
mod signing;
mod wrapping;

use std::{
    path::PathBuf,
    sync::{Arc, Weak, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow};
use cryptoki::session::Session;
use link::Device;
use parking_lot::Mutex;
pub use signing::TokenKey;
use tokio::runtime::{Handle, RuntimeFlavor};

use crate::Secret;

/// How many calls the token works on at once.
const WORKERS: usize = 8;
const MAX_WAITING: usize = 256;
/// For everything but a signature. An RSA key can take a small device many seconds.
const SLOW_TIMEOUT: Duration = Duration::from_secs(60);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Settings {
    pub module: PathBuf,
    pub label: String,
    pub pin: Secret,
}

type Job = Box<dyn FnOnce(&Device) + Send>;

/// A process has one, since a module is initialised for the whole process.
pub struct Token {
    device: Arc<Device>,
    jobs: mpsc::SyncSender<Job>,
    /// The signing keys in use.
    keys: Mutex<Vec<Weak<TokenKey>>>,
}

impl Token {
    /// Starts its threads. The module is loaded by the first call.
    pub fn new(settings: Settings) -> anyhow::Result<Arc<Self>> {
        let (jobs, queue) = mpsc::sync_channel::<Job>(MAX_WAITING);
        let token = Arc::new(Self { device: Arc::new(Device::new(settings)), jobs, keys: Mutex::default() });
        let (queue, thread) = (Arc::new(Mutex::new(queue)), || std::thread::Builder::new().name("pkcs11".into()));
        for _ in 0..WORKERS {
            let (queue, device) = (queue.clone(), token.device.clone());
            thread().spawn(move || std::iter::from_fn(|| queue.lock().recv().ok()).for_each(|job| job(&device)))?;
        }
        // The probe has a thread of its own, so that a busy token doesn't pass for a broken one.
        let probed = Arc::downgrade(&token);
        thread().spawn(move || {
            while probed.upgrade().map(|token| token.keys_in_use().iter().for_each(|key| key.probe())).is_some() {
                std::thread::sleep(PROBE_INTERVAL);
            }
        })?;
        Ok(token)
    }

    /// Fails unless the token is there, and takes the PIN.
    pub fn connect(&self) -> anyhow::Result<()> {
        self.call(SLOW_TIMEOUT, |_| Ok(()))
    }

    fn keys_in_use(&self) -> Vec<Arc<TokenKey>> {
        let mut keys = self.keys.lock();
        keys.retain(|key| key.strong_count() > 0);
        keys.iter().filter_map(Weak::upgrade).collect()
    }

    /// Why one of the keys in use does not sign, if so. It does not call the token.
    pub fn can_sign(&self) -> Result<(), String> {
        self.keys_in_use().iter().try_for_each(|key| key.health())
    }

    /// Lets go of the module for good. One that is in a call when the process exits may crash it.
    pub fn close(&self) {
        self.device.close();
    }

    /// Blocks for `limit` at most. An async worker first hands its other tasks to another thread.
    fn call<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl Fn(&Session) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let ((answer, answered), asked) = (mpsc::sync_channel(1), Instant::now());
        let job = move |device: &Device| {
            if asked.elapsed() < limit {
                let _given_up = answer.send(device.with_session(work));
            }
        };
        self.jobs.try_send(Box::new(job)).map_err(|_| anyhow!("too many calls wait for the PKCS#11 token"))?;
        let wait = || answered.recv_timeout(limit).ok().context("the PKCS#11 token did not answer in time")?;
        let can_hand_over =
            Handle::try_current().is_ok_and(|tokio| tokio.runtime_flavor() == RuntimeFlavor::MultiThread);
        if can_hand_over { tokio::task::block_in_place(wait) } else { wait() }
    }

    /// For a rare call, which may be the first in weeks: the token may have been away and back since the last.
    fn call_anew<T: Send + 'static>(
        &self,
        work: impl Fn(&Session) -> anyhow::Result<T> + Clone + Send + 'static,
    ) -> anyhow::Result<T> {
        self.call(SLOW_TIMEOUT, work.clone()).or_else(|_| self.call(SLOW_TIMEOUT, work))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_calls_run_and_256_wait() {
        let settings = Settings { module: PathBuf::new(), label: String::new(), pin: Secret::File(PathBuf::new()) };
        let (token, stuck) = (Token::new(settings).unwrap(), Arc::new(parking_lot::RwLock::new(())));
        let ((began, running), _held) = (mpsc::channel(), stuck.write());
        for _ in 0..9 {
            let (began, stuck) = (began.clone(), stuck.clone());
            let job = move |_: &Device| {
                let _the_test_may_be_over = began.send(());
                drop(stuck.read());
            };
            assert!(token.jobs.try_send(Box::new(job)).is_ok());
        }
        (0..8).for_each(|_| running.recv_timeout(SLOW_TIMEOUT).unwrap());
        let failure = || token.call(Duration::ZERO, |_| Ok(())).unwrap_err().to_string();
        (1..256).for_each(|_| assert!(failure().contains("did not answer in time")));
        assert!(failure().contains("too many calls") && running.try_recv().is_err());
    }
}
