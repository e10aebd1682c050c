//! `bonafide doctor server`: what a start would meet, without changing anything.

use std::{ops::ControlFlow, path::PathBuf};

use anyhow::Context;
use bonafide_runtime::checkup::{Checkup, PATIENCE};
use futures_util::{StreamExt, stream};

use crate::{
    ADMIN_SOCKET, Options, custody, federation, kubernetes, nodes, options::Settings, recovery, replicas, state::State,
};

const PARTNERS_AT_ONCE: usize = 64;

/// Gives the admin socket, if a server listens there.
pub async fn examine(options: Options, checkup: &mut Checkup) -> Option<PathBuf> {
    let configured = async {
        let options = options.with_file()?;
        let (metrics, settings) = (options.observe.metrics_listen, Settings::try_from(options)?);
        nodes::Attestors::load(&settings).await?;
        kubernetes::Clusters::new(&settings)?;
        settings.federation_files.clone().map(federation::web_identity).transpose()?;
        anyhow::Ok((metrics, settings))
    };
    let (metrics, settings) = checkup.configuration(configured.await)?;
    checkup.directory("data directory", &settings.data_dir);
    if let Some(directory) = &settings.backup.dir {
        checkup.directory("backups", directory);
    }
    let socket = settings.data_dir.join(ADMIN_SOCKET);
    let is_running = checkup.socket(&socket, 0o600, None).await;
    if !checkup.may_look_into(&settings.data_dir) {
        return None;
    }
    if !is_running {
        [settings.listen].into_iter().chain(settings.federation_listen).for_each(|address| checkup.port(address));
    }
    checkup.metrics_address(metrics, is_running).await;

    let state = examine_store(&settings, is_running, checkup);
    custody::examine(&settings, state.as_ref(), checkup).await;
    // A server that runs knows more of its partners.
    if let Some(state) = state.filter(|_| !is_running) {
        reach_partners(&state, checkup).await;
    }
    is_running.then_some(socket)
}

fn read_store(settings: &Settings) -> anyhow::Result<State> {
    replicas::check_place(settings)?;
    let (mut state, file) = (State::new(settings.domain.clone(), settings.bounds), replicas::embedded(settings));
    if settings.store.is_some() || file.exists() {
        let loaded = state.load(|each| {
            let mut outcome = Ok(());
            let mut take = |kind: u8, key: &str, value: &[u8]| {
                outcome = each(kind, key, value);
                if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            let position = match &settings.store {
                Some(address) => bonafide_store::inspect_database(address, &mut take)?,
                None => bonafide_store::inspect_file(&file, &mut take)?,
            };
            outcome.map(|()| position)
        });
        loaded.with_context(|| format!("can't read the store {}", replicas::store_name(settings)))?;
    }
    replicas::check_domain(settings, &state)?;
    Ok(state)
}

fn examine_store(settings: &Settings, is_running: bool, checkup: &mut Checkup) -> Option<State> {
    let advice = "Check --store, --trust-domain and that the database runs. A store that is lost or damaged comes \
                  back with `bonafide restore`: see docs/runbooks.md.";
    let state = checkup.require("store", read_store(settings), advice)?;
    let name = replicas::store_name(settings);
    if state.meta.is_some() {
        checkup.pass("store", format!("{name} holds {} at revision {}", state.domain, state.revision));
    } else {
        checkup.pass("store", format!("{name} holds nothing yet, so a start makes a new trust domain"));
    }
    // A server that runs is writing its journal, and reports on it.
    if !is_running {
        let journal =
            recovery::own_journal(&settings.journal, recovery::read_journal(&settings.journal), &state.lineage);
        checkup.require("journal", journal, "docs/recovery.md says what the journal holds, and when to move it away.");
    }
    Some(state)
}

/// Only whether each endpoint answers. What it says is for a running server to judge.
async fn reach_partners(state: &State, checkup: &mut Checkup) {
    let Ok(client) = federation::unauthenticated_client() else { return };
    let sources =
        state.edges.values().filter_map(|edge| Some((edge.domain.clone(), edge.source.as_ref()?.url.clone())));
    let calls = sources.map(|(domain, url)| {
        let call = client.get(url).timeout(PATIENCE).send();
        async move { (domain, call.await.and_then(reqwest::Response::error_for_status)) }
    });
    let answers: Vec<_> = stream::iter(calls).buffered(PARTNERS_AT_ONCE).collect().await;
    for (domain, answer) in answers {
        match answer {
            Ok(_) => checkup.pass("partner", format!("the endpoint of {domain} answers")),
            Err(error) => checkup.warn(
                "partner",
                format!("the endpoint of {domain} fails: {}", federation::PollError::from(error).message),
                "Check the way from this machine to its URL, and ask the partner whether its endpoint is up.",
            ),
        }
    }
}
