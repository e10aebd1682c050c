//! `bonafide doctor agent`: what a start would meet, without changing anything.

use std::path::PathBuf;

use bonafide_client::Node;
use bonafide_runtime::{checkup::Checkup, config::required};
use bonafide_sink::Sink;

use crate::{Options, attest::Attestor};

/// Gives the socket, if an agent listens there.
pub async fn examine(options: Options, checkup: &mut Checkup) -> Option<PathBuf> {
    let configure = || {
        let options = options.with_file()?;
        let paths = (required(options.data_dir.clone(), "data-dir")?, required(options.socket.clone(), "socket")?);
        let (access, proof) = (options.socket_access()?, (options.invite()?, options.node.source()?));
        Attestor::new(&options)?;
        anyhow::Ok((options, paths, access, proof))
    };
    let (options, (data_dir, socket), (mode, group), proof) = checkup.configuration(configure())?;
    checkup.directory("data directory", &data_dir);
    checkup.decision_log(options.decision_log.as_deref().map_or(Ok(None), Sink::check));
    let is_running = checkup.socket(&socket, mode, group).await;
    checkup.metrics_address(options.observe.metrics_listen, is_running).await;
    if checkup.may_look_into(&data_dir) {
        Node::examine(checkup, &data_dir, proof, options.servers.as_deref()).await;
    }
    is_running.then_some(socket)
}
