//! What a running server says of itself and of its partners.

use anyhow::Context;
use bonafide_core::TrustDomain;
use bonafide_proto::{
    channel::Channel,
    v1::{
        self, EdgeStatus, KeyStatus, KsaStatus, ServerStatus, admin_client::AdminClient,
        federation_client::FederationClient, ksa_client::KsaClient, rotator_client::RotatorClient,
    },
};
use bonafide_runtime::checkup::{Checkup, PATIENCE};
use bonafide_tls::clock;
use tokio::time::timeout;
use tonic::{Response, Status};

use crate::{
    commands::admin::{client, span_ms},
    output::moment,
};

/// A bundle that was set by hand needs a person to replace it.
const EXPIRY_NOTICE_SECONDS: i64 = 7 * 24 * 3600;

async fn answer<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> anyhow::Result<T> {
    let answer = timeout(PATIENCE, call).await.ok().context("the server did not answer in time")?;
    answer.map(Response::into_inner).map_err(|status| anyhow::anyhow!("{}", status.message()))
}

/// `is_remote` says that the server may have another clock than ours.
pub async fn ask(channel: anyhow::Result<Channel>, is_remote: bool, checkup: &mut Checkup) {
    let advice = "Check the address and your rights. On its machine, run `bonafide doctor server` with its flags.";
    let Some(channel) = checkup.require("server", channel, advice) else { return };
    let status = answer(AdminClient::new(channel.clone()).get_status(v1::GetStatusRequest {})).await;
    let Some(status) = checkup.require("server", status, advice) else { return };
    checkup.pass("server", format!("version {} serves {}", status.version, status.trust_domain));
    store(&status, checkup);
    replicas(&status, checkup);

    if status.connected_nodes > 0 {
        checkup.skew("the clock of the furthest node in `node list`", "the server's", status.worst_skew_ms);
    }
    if is_remote && let Ok(domain) = status.trust_domain.parse::<TrustDomain>() {
        let skew = bonafide_client::measure_skew(channel.clone(), &domain, None).await;
        if let Some(skew) = checkup.require("clock", skew, advice) {
            checkup.skew("this machine's clock", "the server's", skew);
        }
    }

    let rotations = answer(RotatorClient::new(channel.clone()).get_rotations(v1::GetRotationsRequest {})).await;
    match rotations {
        Ok(rotations) => rotations.keys.iter().for_each(|key| rotation(key, checkup)),
        // A viewer whose role has limits may not see them.
        Err(error) => checkup.warn("rotation", format!("rotations were not checked: {error}"), advice),
    }
    match answer(client!(KsaClient, channel.clone()).list_clusters(v1::KsaListRequest {})).await {
        Ok(listed) => listed.clusters.iter().for_each(|status| cluster(status, checkup)),
        Err(error) => checkup.warn("token keys", format!("clusters were not checked: {error}"), advice),
    }
    let edges = answer(client!(FederationClient, channel).list_edges(v1::ListEdgesRequest::default())).await;
    if let Some(listed) = checkup.require("partner", edges, advice) {
        listed.edges.iter().for_each(|edge| partner(edge, checkup));
    }
}

fn store(status: &ServerStatus, checkup: &mut Checkup) {
    let (age, bound) = (status.store_age_ms, status.bounds.unwrap_or_default().revocation_bound_ms);
    if !status.store_error.is_empty() {
        let advice = "If the store has gone back to an older copy, restart the server. Otherwise bring the database \
                      back, or free its disk, and the server recovers by itself.";
        checkup.fail("store", format!("the server has lost its store: {}", status.store_error), advice);
    } else if age >= bound {
        let advice = "The store hangs, or the keys can't sign. The server's /ready and its log say which.";
        checkup.fail("store", format!("there has been no heartbeat for {}", span_ms(age)), advice);
    } else {
        checkup.pass("store", "it takes the server's writes");
    }
    if !status.journal_error.is_empty() {
        let advice = "Free or mend the journal's disk. Until then a restore would undo new revocations.";
        checkup.fail("journal", status.journal_error.clone(), advice);
    }
    if !status.backup_error.is_empty() {
        let advice = "Free or mend --backup-dir, and take one now with `bonafide backup`.";
        checkup.fail("backups", format!("the scheduled backup failed: {}", status.backup_error), advice);
    }
}

fn replicas(status: &ServerStatus, checkup: &mut Checkup) {
    for replica in status.replicas.iter().filter(|replica| !replica.up) {
        let message = format!("{} has been silent for {}", replica.name, span_ms(replica.age_ms));
        checkup.warn("replicas", message, "Run `bonafide doctor server` on its machine.");
    }
    if !status.twin.is_empty() {
        checkup.fail(
            "replicas",
            format!("{} has this replica's ID, so neither sees the other's nodes", status.twin),
            "One data directory is a copy. Stop that server, remove the file `replica` from it, and start it again.",
        );
    }
}

fn rotation(key: &KeyStatus, checkup: &mut Checkup) {
    let purpose = &key.purpose;
    if !key.error.is_empty() {
        let advice = "Mend the key manager or the upstream CA. The server keeps trying.";
        checkup.fail("rotation", format!("the {purpose} key can't rotate: {}", key.error), advice);
    } else if let Some(rotation) = key.rotation.as_ref().filter(|rotation| rotation.overdue) {
        let message = format!("the {purpose} key's rotation is held at {}", rotation.step);
        checkup.warn("rotation", message, "`bonafide rotate status` names what it waits for.");
    }
}

fn cluster(status: &KsaStatus, checkup: &mut Checkup) {
    let name = &status.cluster;
    for signer in status.signers.iter().filter(|signer| !signer.waiting.is_empty()) {
        checkup.warn(
            "token keys",
            format!("the signer {} of {name}: {}", signer.name, signer.waiting),
            "Run `bonafide doctor signer` there, and check its API server's --service-account-signing-endpoint.",
        );
    }
    for target in status.targets.iter().filter(|target| !target.error.is_empty()) {
        let message = format!("the keys of {name} don't reach {}: {}", target.name, target.error);
        checkup.warn("token keys", message, "Mend the target or remove it, since it holds any rotation.");
    }
}

fn partner(status: &EdgeStatus, checkup: &mut Checkup) {
    let Some(edge) = &status.edge else { return };
    let (domain, is_by_hand) = (&edge.trust_domain, edge.source.is_none());
    let advice = if is_by_hand {
        "Get the partner's present bundle, and set it with `bonafide federation repin`."
    } else {
        "Check the way to its URL, and ask the partner. If its key or URL has changed, review a new offer and use \
         `bonafide federation repin`."
    };
    let mut message = format!("trust in {domain} is {}", status.state);
    if !status.last_error.is_empty() {
        message = format!("{message}, and the last poll failed: {}", status.last_error);
    }
    let near_end = status.expires_at.filter(|end| is_by_hand && *end < clock::now().unix() + EXPIRY_NOTICE_SECONDS);
    if status.state != "fresh" {
        checkup.fail("partner", message, advice);
    } else if !status.last_error.is_empty() {
        checkup.warn("partner", message, advice);
    } else if let Some(end) = near_end {
        checkup.warn("partner", format!("{message}, but runs out at {}", moment(end)), advice);
    } else {
        checkup.pass("partner", message);
    }
    if let Some(skew) = status.skew_ms {
        checkup.skew(&format!("the clock of {domain}"), "the server's", skew.unsigned_abs());
    }
}
