//! What an authority signs, what it accepts from an upstream CA, and an operator's hand on a rotation.
#![allow(clippy::panic, clippy::unwrap_used, reason = "a panic is how a test fails, in its helpers too")]

mod certificates;
mod operator;
mod tokens;
mod upstream;

use std::sync::Arc;

use bonafide_ca::{KeyType, MemoryKey};
use bonafide_core::{Bundle, Now, Trust, TrustDomain, Uptime};

const NOW: i64 = 1_800_000_000;
const CLOCKS: Now = Now { unix_millis: NOW * 1000, uptime: Uptime::from_millis(0) };

fn new_key(key_type: KeyType) -> Arc<MemoryKey> {
    MemoryKey::from_der(&MemoryKey::generate(key_type).unwrap()).unwrap()
}

fn domain() -> TrustDomain {
    "a.test".parse().unwrap()
}

fn trusting(bundle: Bundle) -> Trust {
    Trust::of_bundle(domain(), Arc::new(bundle))
}
