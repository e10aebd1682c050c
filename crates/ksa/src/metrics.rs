//! The signer's gauges, which are read when they are scraped.

use std::sync::{Arc, atomic::Ordering};

use bonafide_runtime::observe::Observer;

use crate::signer::Signer;

pub fn watch(observer: &Observer, signer: &Arc<Signer>) {
    type Reading = fn(&Signer) -> f64;
    let readings: [(&str, &str, Reading); _] = [
        ("connected", "1 while the signer follows a server", |signer| {
            signer.is_following.load(Ordering::Relaxed).into()
        }),
        ("newest_version", "The newest version of the cluster's keys that it knows", |signer| {
            signer.served().view.newest_version().into()
        }),
        ("public_keys", "Keys that it lists for the API server", |signer| signer.served().keys.keys.len() as f64),
        ("in_use", "1 once the API server has called", |signer| signer.served().is_in_use.into()),
    ];
    for (name, help, read) in readings {
        let signer = signer.clone();
        observer.gauge(&format!("ksa_{name}"), help, move || read(&signer));
    }
}
