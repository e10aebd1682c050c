//! The keys' part of `bonafide doctor`: each stored key is opened as a start would, and none is made.

use bonafide_keys::{KeyEncryptionKey, blocking};
use bonafide_runtime::checkup::Checkup;
use bonafide_tls::clock;

use super::{Custody, SealedKey, Sealer, Source, marker};
use crate::{
    options::Settings,
    rotation::schedule::can_sign_at,
    state::{Purpose, State},
};

const CHECK: &str = "key manager";
const ADVICE: &str = "Bring back the key-encryption key, or the key manager and this server's access to it. \
                      If the file is lost and a server still runs, use `bonafide kek rescue` before it stops.";

/// `state` is `None` if the store can't be read.
pub async fn examine(settings: &Settings, state: Option<&State>, checkup: &mut Checkup) {
    let kek_file = settings.kek_file();
    let custody = Custody::new(settings, &kek_file);
    let Some(custody) = checkup.require(CHECK, custody, "Correct the options under [keys].") else { return };
    if settings.keys.kek_wrapper.is_none() {
        checkup.private_file(CHECK, &kek_file);
    }
    if let Some(token) = custody.managers.token.clone() {
        let advice = "Check the token, its module and its PIN. Each wrong PIN counts towards the token's lock.";
        if checkup.require(CHECK, blocking(move || token.connect()).await, advice).is_none() {
            return;
        }
        checkup.pass(CHECK, "the PKCS#11 token takes the PIN");
    }
    match state {
        Some(state) if state.meta.is_some() => custody.examine_keys(state, checkup).await,
        Some(_) => custody.examine_first_start(settings, checkup),
        None => checkup.warn(CHECK, "the keys are in the store, so none was tried", "Mend the store first."),
    }
}

impl Custody {
    async fn examine_keys(&self, state: &State, checkup: &mut Checkup) {
        for key in state.keys.values() {
            if checkup.require(CHECK, self.try_key(key).await, ADVICE).is_none() {
                return;
            }
        }
        let place = if self.seals() { self.kek_name() } else { "the PKCS#11 token".into() };
        checkup.pass(CHECK, format!("all {} keys open, with {place}", state.keys.len()));
        if let Ok(key) = state.signing_key(Purpose::X509)
            && !can_sign_at(key, clock::now().unix())
        {
            let advice = "Check this machine's clock before anything else. If it is right, a start replaces the key.";
            checkup.fail("clock", format!("by this machine's clock the {key}, is not valid now"), advice);
        }
    }

    /// A start would move a key that is still under the previous key-encryption key.
    async fn try_key(&self, key: &SealedKey) -> anyhow::Result<()> {
        let Err(error) = self.signing_key(key).await else { return Ok(()) };
        let Some(previous) = self.previous_source() else { return Err(error) };
        let sealer = Sealer::new(previous, self.domain.clone(), self.managers.clone());
        sealer.unseal(key).await.map(drop).or(Err(error))
    }

    fn examine_first_start(&self, settings: &Settings, checkup: &mut Checkup) {
        let advice = "Check --store, or bring the store back with `bonafide restore`.";
        checkup.require("store", marker::check_new_domain(settings), advice);
        match &self.sealer.source {
            _ if !self.seals() => {}
            Source::File(path) if path.exists() => {
                let advice = "Make the file with `bonafide kek`, and let the server's user read it.";
                if checkup.require(CHECK, KeyEncryptionKey::read(path), advice).is_some() {
                    checkup.pass(CHECK, format!("{} is a key-encryption key", path.display()));
                }
            }
            Source::File(path) => checkup.pass(CHECK, format!("{} will be made at the first start", path.display())),
            // Vault makes a missing key when it is first asked to encrypt.
            Source::Wrapper(name) => checkup.warn(
                CHECK,
                format!("{name} has wrapped nothing yet, so it was not tried"),
                "Start the server, which tries it before it stores anything.",
            ),
        }
    }
}
