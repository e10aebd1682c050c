//! One cluster's table in the configuration file. Where SPIRE has a key, it has the same name here.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use anyhow::ensure;
use bonafide_runtime::config::Span;
use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterOptions {
    /// The agents' service accounts, as NAMESPACE:NAME [required]
    pub service_account_allow_list: BTreeSet<String>,
    /// The agents' tokens must be for one of these. Give each trust domain its own [default: `["spire-server"]`]
    pub audience: Vec<String>,
    /// How to reach and verify the API server [default: the pod's own service account]
    pub kube_config_file: Option<PathBuf>,
    /// Labels of the node that become node selectors
    pub allowed_node_label_keys: BTreeSet<String>,
    /// Labels of the agent's pod that become node selectors
    pub allowed_pod_label_keys: BTreeSet<String>,
    /// Labels that templates may use. List only those that tenants can't set
    pub allowed_namespace_label_keys: BTreeSet<String>,
    /// NAMESPACE/NAME of an existing ConfigMap, in which the server keeps the bundle and an invite current
    pub bundle_config_map: Option<String>,
    /// Follow pods, nodes and namespaces, for templates and evictions [default: true]
    pub watch: bool,
    /// How long to sign for pods without word from the API server; at least 3s [default: `revocation_bound`]
    pub max_watch_age: Option<Span>,
}

impl Default for ClusterOptions {
    fn default() -> Self {
        Self {
            service_account_allow_list: BTreeSet::new(),
            audience: vec!["spire-server".into()],
            kube_config_file: None,
            allowed_node_label_keys: BTreeSet::new(),
            allowed_pod_label_keys: BTreeSet::new(),
            allowed_namespace_label_keys: BTreeSet::new(),
            bundle_config_map: None,
            watch: true,
            max_watch_age: None,
        }
    }
}

fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

fn is_pair(text: &str, separator: char) -> bool {
    text.split_once(separator).is_some_and(|(namespace, name)| is_name(namespace) && is_name(name))
}

impl ClusterOptions {
    pub(super) fn check(&self, name: &str) -> anyhow::Result<()> {
        ensure!(is_name(name), "a cluster's name holds only letters, digits, dots, dashes and underscores");
        let accounts = &self.service_account_allow_list;
        ensure!(
            !accounts.is_empty() && accounts.iter().all(|account| is_pair(account, ':')),
            "service_account_allow_list must name the agents' service accounts, each as NAMESPACE:NAME"
        );
        ensure!(
            !self.audience.is_empty() && self.audience.iter().all(|audience| !audience.is_empty()),
            "audience can't be empty: a token for the API server itself would then admit a node"
        );
        ensure!(
            self.bundle_config_map.as_deref().is_none_or(|named| is_pair(named, '/')),
            "bundle_config_map reads NAMESPACE/NAME"
        );
        ensure!(self.max_watch_age.is_none_or(|age| age.0 >= Duration::from_secs(3)), "max_watch_age is at least 3s");
        Ok(())
    }
}
