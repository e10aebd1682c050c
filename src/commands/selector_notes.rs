//! Selectors that will never match where they stand. Other people's attestors may give any, so none is refused.

const OF_NODES: [&str; 7] = ["aws_iid", "azure_imds", "gcp_iit", "k8s_psat", "tpm", "tpm_devid", "x509pop"];

/// Each workload attestor, with the names that follow its type. `entry` checks those of `unix` as it parses them.
const OF_WORKLOADS: [(&str, &str); 4] = [
    ("unix", ""),
    ("docker", "image_id image_config_digest label env"),
    ("systemd", "id fragment_path"),
    (
        "k8s",
        "cluster ns sa node-name pod-uid pod-name pod-label pod-owner pod-owner-uid container-name container-image \
         pod-image pod-init-image pod-image-count pod-init-image-count",
    ),
];

pub fn note(selector: &str, is_alias: bool) -> Option<String> {
    let mut parts = selector.split(':');
    let (kind, name) = (parts.next()?, parts.next()?);
    match OF_WORKLOADS.iter().find(|(known, _)| *known == kind) {
        Some(_) if is_alias => Some(format!(
            "an entry under the server names nodes, and no node has {selector}; a workload's parent is a node or its alias"
        )),
        Some((_, names)) if !names.is_empty() && !names.split(' ').any(|known| known == name) => {
            Some(format!("Bonafide's agent gives no process {kind}:{name}; after {kind}: it knows {names}"))
        }
        None if !is_alias && OF_NODES.contains(&kind) => Some(format!(
            "only nodes have {selector}; name them by an entry whose parent is spiffe://TD/spire/server, and make that the parent"
        )),
        None if kind == "azure_imds" && name != "vm-tag" && selector != selector.to_lowercase() => {
            Some(format!("Azure may change the case of a name, so write {selector} in lower case"))
        }
        _ => None,
    }
}
