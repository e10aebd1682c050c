//! `bonafide doctor signer`: what a start would meet, without changing anything.

use bonafide_client::Node;
use bonafide_runtime::checkup::Checkup;

use crate::{
    Options, door,
    keyring::{self, Keyring},
    options::Settings,
};

pub async fn examine(options: Options, checkup: &mut Checkup) {
    let configure = || {
        let options = options.with_file()?;
        let (metrics, settings) = (options.observe.metrics_listen, Settings::try_from(options)?);
        settings.kubeconfig.as_deref().map(|file| bonafide_kubernetes::connect(Some(file))).transpose()?;
        anyhow::Ok((metrics, settings))
    };
    let Some((metrics, settings)) = checkup.configuration(configure()) else { return };
    checkup.directory("data directory", &settings.data_dir);

    let is_running = match door::abstract_name(&settings) {
        None => checkup.socket(&settings.socket, door::mode(&settings), None).await,
        Some(name) if door::is_taken(name) => {
            checkup.pass("socket", format!("@{name} accepts connections"));
            true
        }
        Some(name) => {
            let advice = "Mend any failure here, and start it in the API server's network namespace.";
            checkup.warn("socket", format!("nothing listens on @{name}, so the daemon is not running"), advice);
            false
        }
    };
    checkup.metrics_address(metrics, is_running).await;
    if !checkup.may_look_into(&settings.data_dir) {
        return;
    }

    checkup.private_file("keys", &settings.kek_file.clone().unwrap_or_else(|| settings.data_dir.join("kek")));
    if settings.data_dir.join(keyring::FILE).exists() {
        let advice = "Check --cluster and --kek-file, or put the signer's files back from a copy.";
        if let Some(keyring) = checkup.require("keys", Keyring::read(&settings), advice) {
            checkup.pass("keys", format!("the keys open, and version {} signs", keyring.view.signing_version));
        }
    }
    Node::examine(checkup, &settings.data_dir, (settings.invite.clone(), None), None).await;
}
