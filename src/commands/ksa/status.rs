//! Printing a cluster's state.

use bonafide_proto::{
    ksa::key_id,
    v1::{KsaHolder, KsaHolders, KsaKey, KsaStatus, ksa_status},
};
use serde_json::{Value, json};

use crate::output::{Output, headed, moment, printable};

fn is_done(status: &KsaStatus) -> bool {
    status.step.is_empty()
}

fn condition(status: &KsaStatus) -> (&'static str, &'static str) {
    if is_done(status) {
        ("True", "KSASigningKeyRotationCompleted")
    } else {
        ("False", "KSASigningKeyRotationProcessedReason")
    }
}

/// Other people's scripts read these four lines, so they are spelt out.
fn head(status: &KsaStatus) -> String {
    let ((state, reason), KsaStatus { version, token_version, private_key_version, .. }) = (condition(status), status);
    format!(
        "State of KSASigningKeyRotation with KSASigningKeyVersion {version} is -\nstatus: {state},\nreason: {reason},\n\
         message:{{\"tokenVersion\":{token_version},\"privateKeyVersion\":{private_key_version},\
         \"publicKeyVersions\":{}}}\n",
        json!(status.public_key_versions)
    )
}

fn time(unix: i64) -> Option<String> {
    (unix != 0).then(|| moment(unix))
}

pub fn describe(holder: &KsaHolder) -> String {
    let until = time(holder.until).map(|time| format!(" (until {time})")).unwrap_or_default();
    printable(&format!("{} {}: {}{until}", holder.kind, holder.name, holder.reason))
}

/// A heading and up to `most` holders, or nothing if there are none.
pub fn section(heading: &str, holders: Option<&KsaHolders>, most: usize) -> String {
    let Some(holders) = holders.filter(|holders| holders.count() > 0) else { return String::new() };
    let lines: Vec<_> = holders.named.iter().take(most).map(|holder| format!("  {}\n", describe(holder))).collect();
    let rest = holders.count() - lines.len() as u64;
    let rest = if rest > 0 { format!("  and {rest} more\n") } else { String::new() };
    format!("\n{heading}\n{}{rest}", lines.concat())
}

fn text(status: &KsaStatus) -> String {
    let mut text = head(status);
    if !is_done(status) {
        let end = time(status.expected_end).map(|end| format!(", and should finish by {end}")).unwrap_or_default();
        text += &format!("\nThe rotation is at its {} step{end}.\n", status.step);
    }
    text += &section("It waits for:", status.holders.as_ref(), usize::MAX);
    let readers = if is_done(status) { "When the last rotation ended, these pods" } else { "These pods" };
    text + &section(&format!("{readers} had read a replaced token:"), status.secret_readers.as_ref(), usize::MAX)
}

fn holders_json(holders: Option<&KsaHolders>) -> Value {
    let one =
        |one: &KsaHolder| json!({ "kind": one.kind, "name": one.name, "reason": one.reason, "until": time(one.until) });
    holders.iter().flat_map(|holders| &holders.named).map(one).collect()
}

fn signer_json(signer: &ksa_status::Signer) -> Value {
    let waiting = Some(&signer.waiting).filter(|why| !why.is_empty());
    json!({ "id": signer.id, "name": signer.name, "waiting": waiting, "has_kubeconfig": signer.has_kubeconfig })
}

fn target_json(target: &ksa_status::Target) -> Value {
    json!({ "name": target.name, "current": target.current, "error": Some(&target.error).filter(|why| !why.is_empty()) })
}

pub fn outline_json(status: &KsaStatus) -> Value {
    let (state, reason) = condition(status);
    json!({
        "cluster": status.cluster,
        "KSASigningKeyVersion": status.version,
        "status": state,
        "reason": reason,
        "message": {
            "tokenVersion": status.token_version,
            "privateKeyVersion": status.private_key_version,
            "publicKeyVersions": status.public_key_versions,
        },
        "step": (!is_done(status)).then_some(&status.step),
        "emergency": status.emergency,
        "issuer": Some(&status.issuer).filter(|issuer| !issuer.is_empty()),
        "algorithm": status.algorithm,
        "signers": status.signers.iter().map(signer_json).collect::<Value>(),
        "targets": status.targets.iter().map(target_json).collect::<Value>(),
    })
}

pub fn to_json(status: &KsaStatus) -> Value {
    let key = |key: &KsaKey| json!({ "kid": key_id(&key.spki), "version": key.version, "origin": key.origin().as_str_name().to_lowercase() });
    let unnamed = |holders: &Option<KsaHolders>| holders.as_ref().map_or(0, |holders| holders.unnamed);
    let mut json = outline_json(status);
    json["expected_end"] = time(status.expected_end).into();
    json["waits_for"] = holders_json(status.holders.as_ref());
    json["waits_for_more"] = unnamed(&status.holders).into();
    json["secret_readers"] = holders_json(status.secret_readers.as_ref());
    json["more_secret_readers"] = unnamed(&status.secret_readers).into();
    json["secrets_left"] = status.secrets.into();
    json["keys"] = status.keys.iter().map(key).collect();
    json
}

pub fn print(output: Output, status: &KsaStatus) -> anyhow::Result<()> {
    output.print(&to_json(status), || text(status))
}

pub fn print_clusters(output: Output, clusters: &[KsaStatus]) -> anyhow::Result<()> {
    let row = |one: &KsaStatus| {
        let step = if is_done(one) { "-" } else { &one.step };
        [one.cluster.clone(), one.version.to_string(), step.into(), one.signers.len().to_string(), one.issuer.clone()]
    };
    let head = ["CLUSTER", "VERSION", "STEP", "SIGNERS", "ISSUER"];
    output.print_list(clusters, outline_json, || headed(head, clusters.iter().map(row)))
}

pub fn print_signers(output: Output, status: &KsaStatus) -> anyhow::Result<()> {
    let row = |one: &ksa_status::Signer| {
        let state = if one.waiting.is_empty() { "up to date" } else { &one.waiting };
        [&*one.name, &one.id, if one.has_kubeconfig { "yes" } else { "no" }, state].map(String::from)
    };
    let head = ["NAME", "ID", "KUBECONFIG", "STATE"];
    output.print_list(&status.signers, signer_json, || headed(head, status.signers.iter().map(row)))
}

pub fn print_targets(output: Output, status: &KsaStatus) -> anyhow::Result<()> {
    let row = |one: &ksa_status::Target| {
        let state = match (&*one.error, one.current) {
            ("", _) if status.keys.is_empty() => "waits for the cluster's first key",
            ("", true) => "has the present keys",
            ("", false) => "is being sent the keys",
            (error, _) => error,
        };
        [&*one.name, state].map(String::from)
    };
    output.print_list(&status.targets, target_json, || headed(["TARGET", "STATE"], status.targets.iter().map(row)))
}
