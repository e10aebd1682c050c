//! The logged-in connection to a token, which is made again from nothing after a failure.

use std::{
    sync::{
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use cryptoki::{
    context::{CInitializeArgs, CInitializeFlags, Pkcs11},
    error::{Error, RvError},
    session::{Session, UserType},
    slot::Slot,
    types::AuthPin,
};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use zeroize::Zeroizing;

use super::Settings;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Device {
    settings: Settings,
    state: RwLock<State>,
    /// Counts links. An object's handle is good for one of them.
    generation: AtomicU64,
    broken: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Loaded once: few modules survive being unloaded.
    module: Option<Pkcs11>,
    link: Option<Link>,
    /// Tokens lock themselves after a few wrong PINs, so this one is never tried again.
    refused_pin: Option<Zeroizing<String>>,
    closed: bool,
}

struct Link {
    module: Pkcs11,
    slot: Slot,
    is_write_protected: bool,
    /// The login lasts for as long as any session is open, so none is closed.
    idle: Mutex<mpsc::Receiver<Session>>,
    give_back: mpsc::Sender<Session>,
}

impl Link {
    fn open(&self) -> Result<Session, Error> {
        if self.is_write_protected {
            self.module.open_ro_session(self.slot)
        } else {
            self.module.open_rw_session(self.slot)
        }
    }

    /// If the token allows no more sessions, it waits for one of ours.
    fn take(&self) -> anyhow::Result<Session> {
        let idle = self.idle.lock();
        match idle.try_recv().or_else(|_| self.open()) {
            Err(Error::Pkcs11(RvError::SessionCount, _)) => Ok(idle.recv()?),
            other => Ok(other?),
        }
    }

    fn put_back(&self, session: Session) {
        let _we_hold_the_receiver = self.give_back.send(session);
    }
}

impl Device {
    pub fn new(settings: Settings) -> Self {
        Self { settings, state: RwLock::default(), generation: AtomicU64::new(0), broken: AtomicBool::new(true) }
    }

    /// It does not change during [`Self::with_session`]'s work.
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub fn with_session<T>(&self, work: impl FnOnce(&Session) -> anyhow::Result<T>) -> anyhow::Result<T> {
        let state = if self.broken.load(Relaxed) {
            let mut state = self.state.write();
            if self.broken.load(Relaxed) {
                state.connect(&self.settings)?;
                self.generation.fetch_add(1, Relaxed);
                self.broken.store(false, Relaxed);
            }
            RwLockWriteGuard::downgrade(state)
        } else {
            self.state.read()
        };
        let link = state.link.as_ref().context("the PKCS#11 token is not connected")?;
        let outcome = link.take().and_then(|session| {
            let outcome = work(&session);
            link.put_back(session);
            outcome
        });
        // Modules report a token that went away in many ways, a key that can't be found among them.
        outcome.inspect_err(|_| self.broken.store(true, Relaxed))
    }

    pub fn close(&self) {
        if let Some(mut state) = self.state.try_write_for(CLOSE_TIMEOUT) {
            state.disconnect();
            state.closed = true;
        }
    }
}

impl State {
    fn disconnect(&mut self) {
        self.link = None;
        // Only a module that is initialised anew looks for its tokens again.
        let _not_initialised = self.module.clone().map(Pkcs11::finalize);
    }

    fn connect(&mut self, Settings { module: path, label, pin: source }: &Settings) -> anyhow::Result<()> {
        ensure!(!self.closed, "the server is shutting down");
        self.disconnect();
        let module = self.module.clone().map_or_else(|| Pkcs11::new(path), Ok);
        let module = module.with_context(|| format!("can't load the PKCS#11 module {}", path.display()))?;
        self.module = Some(module.clone());
        match module.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
            Ok(()) | Err(Error::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => {}
            Err(error) => return Err(error).context("can't initialise the PKCS#11 module"),
        }
        let mut slots = module.get_slots_with_token()?;
        slots.retain(|slot| module.get_token_info(*slot).is_ok_and(|token| token.label() == label));
        let [slot] = slots[..] else {
            bail!("the PKCS#11 module has {} tokens labelled {label:?}, where one is needed", slots.len());
        };
        let (token, (give_back, idle)) = (module.get_token_info(slot)?, mpsc::channel());
        let link =
            Link { module, slot, is_write_protected: token.write_protected(), idle: Mutex::new(idle), give_back };
        let (session, pin) = (link.open()?, source.read()?);
        let wrong_pin = format!("the PKCS#11 token {label:?} refused the PIN in {source}");
        ensure!(self.refused_pin.as_ref() != Some(&pin), wrong_pin);
        // A supervisor starts a server with a wrong PIN again and again, and no start knows of the one before.
        ensure!(
            !(token.user_pin_final_try() && token.user_pin_count_low()),
            "one more wrong PIN would lock the PKCS#11 token {label:?}; check {source}, and log in once with another tool"
        );
        match session.login(UserType::User, Some(&AuthPin::from(pin.as_str()))) {
            Ok(()) | Err(Error::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => {}
            Err(Error::Pkcs11(RvError::PinIncorrect | RvError::PinLenRange | RvError::PinInvalid, _)) => {
                self.refused_pin = Some(pin);
                bail!(wrong_pin);
            }
            Err(error) => return Err(error).with_context(|| format!("can't log in to the PKCS#11 token {label:?}")),
        }
        link.put_back(session);
        self.link = Some(link);
        Ok(())
    }
}
