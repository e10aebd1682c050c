//! The external signer of one kube-apiserver's service-account tokens.
//!
//! It signs from what its disk holds. The server only tells it which versions count, and the other signers' keys.

mod checkup;
mod claims;
mod cluster;
mod door;
mod follow;
mod import;
mod key;
mod keyring;
mod metrics;
mod options;
mod record;
mod signer;

use std::time::Duration;

use bonafide_client::Node;
use bonafide_runtime::{Shutdown, observe::Observer};
pub use checkup::examine;
pub use options::Options;

use crate::{door::Door, keyring::Keyring, options::Settings, signer::Signer};

/// How long a new signer waits for the server, which would tell it if the key that it imports has been retired.
const FIRST_WORD: Duration = Duration::from_secs(3);

/// Serves until the shutdown begins. Once it has keys, nothing that the server does or says ends it.
pub async fn run(options: Options, observer: Observer, shutdown: Shutdown) -> anyhow::Result<()> {
    let settings = Settings::try_from(options)?;
    let api_server = settings.kubeconfig.as_deref().map(|file| bonafide_kubernetes::connect(Some(file))).transpose()?;
    let node = Node::open(&settings.data_dir, settings.invite.clone(), None)?;
    let keyring = Keyring::open(&settings)?;
    bonafide_runtime::listen::raise_descriptor_limit();
    // Before joining, so that a socket that can't be had doesn't cost the invite.
    let door = Door::open(&settings)?;
    let signer = Signer::new(settings, keyring, &observer)?;
    metrics::watch(&observer, &signer);

    let tasks = Shutdown::default();
    tasks.spawn(door.serve(signer.clone(), tasks.clone()));
    tasks.spawn(cluster::keep_surveying(signer.clone(), api_server.clone()));
    if let Some(client) = api_server {
        tasks.spawn(cluster::keep_secrets(signer.clone(), client));
    }
    let alone = signer.clone();
    tasks.spawn(async move {
        tokio::time::sleep(FIRST_WORD).await;
        alone.blocking(|signer| signer.serve(&signer.keyring.lock())).await;
    });
    let link = node.link();
    let follow = async {
        let error = tokio::select! {
            error = node.run(&*signer) => error,
            error = follow::cluster(&signer, link) => error,
        };
        let has_joined = signer.served().view.revision != 0;
        if !has_joined && !signer.served().is_in_use {
            return error;
        }
        // Its API server can't start, or verify any token, without the keys.
        tracing::error!(
            error = format!("{error:#}"),
            signs = !has_joined,
            "this signer is on its own until it is started with a new invite from `bonafide ksa invite`"
        );
        signer.dismiss(has_joined);
        std::future::pending().await
    };
    let outcome = tokio::select! {
        error = follow => Err(error),
        () = shutdown.begun() => Ok(()),
    };
    tasks.begin();
    let closed = signer.record.lock().close();
    outcome.and(closed)
}
