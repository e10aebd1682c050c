//! `bonafide status`.

use bonafide_core::time::CLOCK_SKEW_SECONDS;
use bonafide_proto::v1::{
    self, EdgeStatus, ServerStatus, admin_client::AdminClient, federation_client::FederationClient,
    rotator_client::RotatorClient,
};
use serde_json::{Value, json};

use super::admin::{ServerArgs, client, span, span_ms};
use crate::output::{Output, fields, headed, moment};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

/// How long one kind of receiver may go on accepting a revoked credential of one domain.
struct Bound {
    domain: String,
    receiver: &'static str,
    millis: u64,
    why: &'static str,
}

fn bounds(status: &ServerStatus, edges: &[EdgeStatus]) -> Vec<Bound> {
    const HIGH: &str = "Bonafide: ValidateJWTSVID and high-risk calls";
    const LOW: &str = "Bonafide: low-risk calls";
    let (own, lifetime) = (status.bounds.unwrap_or_default(), "the longest lifetime that an entry gives");
    let mut rows = vec![
        (&status.trust_domain, HIGH, own.revocation_bound_ms, "revocation_bound"),
        (&status.trust_domain, LOW, own.max_stale_ms, "max_stale"),
        (&status.trust_domain, "SPIFFE SDKs and SPIRE: X.509", status.longest_x509_ttl * 1000, lifetime),
        (&status.trust_domain, "SPIFFE SDKs and SPIRE: JWT", status.longest_jwt_ttl * 1000, lifetime),
    ];
    for (edge, status) in edges.iter().filter_map(|status| Some((status.edge.as_ref()?, status))) {
        let (domain, bounds) = (&edge.trust_domain, status.bounds.unwrap_or_default());
        if edge.source.as_ref().is_some_and(|source| !source.pin.is_empty()) {
            rows.push((domain, HIGH, bounds.revocation_bound_ms, "revocation_bound"));
            rows.push((domain, LOW, bounds.max_stale_ms, "max_stale"));
        } else {
            let longest = bounds.max_svid_ttl_ms + CLOCK_SKEW_SECONDS.unsigned_abs() * 1000;
            rows.push((domain, "Bonafide", longest, "max_svid_ttl and clock skew: it publishes no revocations"));
            rows.push((domain, "Bonafide: an ID that we block", bounds.revocation_bound_ms, "revocation_bound"));
        }
        rows.push((
            domain,
            "SPIFFE SDKs and SPIRE",
            bounds.max_svid_ttl_ms,
            "max_svid_ttl, if the partner keeps to it",
        ));
    }
    rows.into_iter()
        .map(|(domain, receiver, millis, why)| Bound { domain: domain.clone(), receiver, millis, why })
        .collect()
}

fn notes(status: &ServerStatus, edges: &[EdgeStatus]) -> Vec<String> {
    let bound = status.bounds.unwrap_or_default().revocation_bound_ms;
    let notes = [
        (!status.journal_error.is_empty(), format!("A restore would undo new revocations: {}.", status.journal_error)),
        (!status.backup_error.is_empty(), format!("The scheduled backup failed: {}.", status.backup_error)),
        (!status.store_error.is_empty(), format!("This replica has lost its store: {}.", status.store_error)),
        (
            status.store_age_ms >= bound,
            format!("The store has taken no write for {}: nothing is signed.", span_ms(status.store_age_ms)),
        ),
        (
            status.replicas.iter().filter(|replica| replica.up).count() == 1,
            format!("There is a single replica. If it is down for {}, high-risk calls fail closed.", span_ms(bound)),
        ),
        (
            status.spire_nodes > 0,
            format!("{} nodes run SPIRE's agent, which reads no revocations.", status.spire_nodes),
        ),
        (
            status.worst_skew_ms >= 5000,
            format!("A node's clock is {} off; `node list` shows which.", span_ms(status.worst_skew_ms)),
        ),
        (!status.twin.is_empty(), format!("{} has this replica's ID; `doctor` says what to do.", status.twin)),
        (status.crl_too_large, "The CRL is over 1 MiB, so agents don't serve it; the server's URL does.".into()),
    ];
    let not_fresh = edges.iter().filter(|edge| edge.state != "fresh").filter_map(|status| {
        Some(format!(
            "Trust in {} is {}; `federation list` shows why.",
            status.edge.as_ref()?.trust_domain,
            status.state
        ))
    });
    notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note).chain(not_fresh).collect()
}

pub async fn run(Args { output, server }: Args) -> anyhow::Result<()> {
    let (json, text) = report(server.connect().await?).await?;
    output.print(&json, || text)
}

/// As JSON, and as text.
pub async fn report(channel: bonafide_proto::channel::Channel) -> anyhow::Result<(Value, String)> {
    let status = AdminClient::new(channel.clone()).get_status(v1::GetStatusRequest {}).await?.into_inner();
    let rotations = RotatorClient::new(channel.clone()).get_rotations(v1::GetRotationsRequest {}).await?.into_inner();
    let the_move = super::import::move_status(&channel).await?;
    let edges =
        client!(FederationClient, channel).list_edges(v1::ListEdgesRequest::default()).await?.into_inner().edges;
    let (bounds, mut notes) = (bounds(&status, &edges), notes(&status, &edges));
    notes.extend(rotations.keys.iter().flat_map(super::rotate::notes));
    notes.extend(super::import::notes(&the_move));
    let mut json = to_json(&status, &edges, &bounds, &notes);
    json["nodes_without_revocation"] = the_move.spire_agents.into();
    let row = |bound: &Bound| [bound.domain.clone(), bound.receiver.into(), span_ms(bound.millis), bound.why.into()];
    let head = ["REVOKED IN", "RECEIVER", "REFUSES WITHIN", "SET BY"];
    let text = format!("{}\n{}\n{}", summary(&status, &edges), headed(head, bounds.iter().map(row)), notes.join("\n"));
    Ok((json, text))
}

fn summary(status: &ServerStatus, edges: &[EdgeStatus]) -> String {
    let head = [
        ("Trust domain", status.trust_domain.clone()),
        ("Server", format!("{}, up {}", status.version, span(status.uptime))),
        ("Store", format!("{}, revision {}", status.store, status.revision)),
        ("Last backup", status.last_backup_at.map(moment).unwrap_or_default()),
        ("Listening on", status.listen_address.clone()),
        ("Federation on", status.federation_address.clone()),
        ("Metrics on", status.metrics_address.clone()),
        ("Entries", status.entries.to_string()),
        ("Nodes", format!("{}, {} connected", status.nodes, status.connected_nodes)),
        ("Edges", edges.len().to_string()),
        ("Revocations", status.revocations.to_string()),
        ("Lifetimes", format!("X.509 {}, JWT {}", span(status.x509_ttl), span(status.jwt_ttl))),
        ("Bundle sequence", status.bundle_sequence.to_string()),
    ];
    let key = |key: &v1::server_status::Key| {
        let expiry = key.expires_at.map_or(String::new(), |at| format!(", expires {}", moment(at)));
        ("Key", format!("{} version {}, {}{expiry}", key.purpose, key.version, key.fingerprint))
    };
    let replica = |replica: &v1::server_status::Replica| {
        let v1::server_status::Replica { name, version, revision, connected_nodes, .. } = replica;
        let leases = if replica.leases.is_empty() { "none".into() } else { replica.leases.join(" ") };
        let up = format!("{name}: {version}, revision {revision}, {connected_nodes} nodes, leases: {leases}");
        ("Replica", if replica.up { up } else { format!("{name}: silent for {}", span_ms(replica.age_ms)) })
    };
    fields(head.into_iter().chain(status.replicas.iter().map(replica)).chain(status.keys.iter().map(key)))
}

fn to_json(status: &ServerStatus, edges: &[EdgeStatus], bounds: &[Bound], notes: &[String]) -> Value {
    let key = |key: &v1::server_status::Key| json!({ "purpose": key.purpose, "version": key.version, "fingerprint": key.fingerprint, "expires_at": key.expires_at.map(moment) });
    let bound = |bound: &Bound| json!({ "trust_domain": bound.domain, "receiver": bound.receiver, "within_ms": bound.millis, "set_by": bound.why });
    let replica = |replica: &v1::server_status::Replica| {
        json!({
            "name": replica.name,
            "version": replica.version,
            "up": replica.up,
            "age_ms": replica.age_ms,
            "revision": replica.revision,
            "connected_nodes": replica.connected_nodes,
            "leases": replica.leases,
        })
    };
    let own = status.bounds.unwrap_or_default();
    json!({
        "trust_domain": status.trust_domain,
        "version": status.version,
        "uptime_seconds": status.uptime,
        "store": status.store,
        "store_age_ms": status.store_age_ms,
        "revision": status.revision,
        "last_backup_at": status.last_backup_at.map(moment),
        "store_error": (!status.store_error.is_empty()).then_some(&status.store_error),
        "replicas": status.replicas.iter().map(replica).collect::<Value>(),
        "listen_address": status.listen_address,
        "federation_address": (!status.federation_address.is_empty()).then_some(&status.federation_address),
        "metrics_address": status.metrics_address,
        "entries": status.entries,
        "nodes": status.nodes,
        "connected_nodes": status.connected_nodes,
        "spire_nodes": status.spire_nodes,
        "worst_skew_ms": status.worst_skew_ms,
        "edges": edges.len(),
        "revocations": status.revocations,
        "x509_ttl": span(status.x509_ttl),
        "jwt_ttl": span(status.jwt_ttl),
        "revocation_bound": span_ms(own.revocation_bound_ms),
        "max_stale": span_ms(own.max_stale_ms),
        "max_svid_ttl": span_ms(own.max_svid_ttl_ms),
        "bundle_sequence": status.bundle_sequence,
        "keys": status.keys.iter().map(key).collect::<Value>(),
        "bounds": bounds.iter().map(bound).collect::<Value>(),
        "notes": notes,
    })
}
