//! `k8s_psat`: a node proves itself with the projected service account token of its agent's pod.

use std::collections::BTreeSet;

use bonafide_attest::{Allowance, Attempt, Attested, Proof, Verifier};
use bonafide_kubernetes::{PATIENCE, Watched, describe, get};
use bonafide_tls::clock;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use kube::{Api, api::PostParams};
use serde::Deserialize;
use tonic::Status;

use super::{
    Cluster, Clusters,
    objects::{Labels, Node, Pod},
};

pub const NAME: &str = "k8s_psat";
const MAX_TOKEN_BYTES: usize = 16 << 10;

pub struct Attestor {
    clusters: Clusters,
    allowance: Allowance,
}

#[derive(Deserialize)]
struct Payload {
    cluster: String,
    token: String,
}

impl Attestor {
    pub fn new(clusters: Clusters) -> Self {
        Self { clusters, allowance: Allowance::default() }
    }
}

#[tonic::async_trait]
impl Verifier for Attestor {
    async fn verify(&self, attempt: Attempt<'_>) -> Result<Attested, Status> {
        // The parser's own message could quote the token.
        let payload = serde_json::from_slice(attempt.payload).ok();
        let payload = payload.filter(|one: &Payload| (1..=MAX_TOKEN_BYTES).contains(&one.token.len()));
        let Payload { cluster, token } = payload.ok_or_else(|| {
            Status::invalid_argument("the evidence is not JSON with a cluster and a token of at most 16 KiB")
        })?;
        let unknown = || Status::invalid_argument(format!("not configured for cluster {:?}", format!("{cluster:.64}")));
        let cluster = self.clusters.0.get(&cluster).ok_or_else(unknown)?;
        self.allowance.take(attempt.from)?;

        let (pod, node) = cluster.pod_and_node_of(&cluster.review(token).await?).await?;
        let mut values = vec![
            format!("cluster:{}", cluster.name),
            format!("agent_ns:{}", pod.metadata.namespace),
            format!("agent_sa:{}", pod.spec.service_account_name),
            format!("agent_pod_name:{}", pod.metadata.name),
            format!("agent_pod_uid:{}", pod.metadata.uid),
            format!("agent_node_ip:{}", pod.status.host_ip),
            format!("agent_node_name:{}", node.metadata.name),
            format!("agent_node_uid:{}", node.metadata.uid),
        ];
        values.extend(allowed("agent_node_label", &node.metadata.labels, &cluster.options.allowed_node_label_keys));
        values.extend(allowed("agent_pod_label", &pod.metadata.labels, &cluster.options.allowed_pod_label_keys));
        Attested::new(NAME, &attempt.joining.domain, &[&cluster.name, &node.metadata.uid], values, Proof::Fresh)
    }
}

fn allowed(selector: &str, labels: &Labels, keys: &BTreeSet<String>) -> Vec<String> {
    keys.iter().filter_map(|key| Some(format!("{selector}:{key}:{}", labels.get(key)?))).collect()
}

/// What the token is bound to, such as `pod-uid`.
fn bound<'a>(user: &'a UserInfo, what: &str) -> Option<&'a str> {
    match &user.extra.as_ref()?.get(&format!("authentication.kubernetes.io/{what}"))?[..] {
        [only] => Some(only),
        _ => None,
    }
}

impl Cluster {
    /// The cause names the cluster's addresses and accounts, and is not for a stranger.
    fn unreachable(&self, error: anyhow::Error) -> Status {
        tracing::warn!(cluster = self.name, reason = format!("{error:#}"), "can't check a node's token");
        Status::unavailable("the server can't ask the cluster's API server; its log has the cause")
    }

    /// Whose the token is, if it is valid and meant for us.
    async fn review(&self, token: String) -> Result<UserInfo, Status> {
        let ours = &self.options.audience;
        let spec = TokenReviewSpec { token: Some(token), audiences: Some(ours.clone()) };
        let (reviews, review) = (Api::all(self.client.clone()), TokenReview { spec, ..TokenReview::default() });
        let answer = tokio::time::timeout(PATIENCE, reviews.create(&PostParams::default(), &review)).await;
        let answer = answer.map_err(Into::into).and_then(|answer| answer.map_err(describe));
        let status = answer.map_err(|error| self.unreachable(error))?.status.unwrap_or_default();
        if status.authenticated != Some(true) {
            // Only this tells an expired token from a wrong audience, or from a failure of the API server's own.
            let reason = bonafide_web::excerpt(status.error.as_deref().unwrap_or("none given"));
            tracing::warn!(cluster = self.name, reason = reason.as_str(), "the cluster refused a node's token");
            return Err(Status::permission_denied(format!(
                "the cluster does not accept the token for the audiences {ours:?}"
            )));
        }
        // An authenticator that knows no audiences accepts a token for any, and names none of ours here.
        if !status.audiences.unwrap_or_default().iter().any(|audience| ours.contains(audience)) {
            return Err(Status::permission_denied(format!("the token is not for the audiences {ours:?}")));
        }
        Ok(status.user.unwrap_or_default())
    }

    /// The API server remembers a good token for some seconds, so the pod and its node are looked up afresh.
    async fn pod_and_node_of(&self, user: &UserInfo) -> Result<(Pod<Labels>, Node<Labels>), Status> {
        let username = user.username.as_deref().unwrap_or_default();
        let account = username.strip_prefix("system:serviceaccount:");
        let account = account.filter(|account| self.options.service_account_allow_list.contains(*account));
        let (namespace, account) = account
            .and_then(|account| account.split_once(':'))
            .ok_or_else(|| Status::permission_denied(format!("{username:?} is not an allowed service account")))?;
        let (name, uid) = bound(user, "pod-name")
            .zip(bound(user, "pod-uid"))
            .ok_or_else(|| Status::permission_denied("the token is not bound to a pod; use a projected one"))?;

        let pod = get::<Pod<Labels>>(&self.client, &format!("/api/v1/namespaces/{namespace}/pods"), name).await;
        let pod = pod.map_err(|error| self.unreachable(error))?.filter(|pod| {
            (&*pod.metadata.uid, &*pod.spec.service_account_name) == (uid, account)
                && pod.is_live()
                && pod.ends_at().is_none_or(|end| end > clock::now().unix())
        });
        let pod = pod.ok_or_else(|| Status::permission_denied("the token's pod is no longer running"))?;
        let node = get::<Node<Labels>>(&self.client, <Node>::PATH, &pod.spec.node_name).await;
        let node = node.map_err(|error| self.unreachable(error))?;
        let node = node.filter(|node| bound(user, "node-uid").is_none_or(|uid| uid == &*node.metadata.uid));
        Ok((pod, node.ok_or_else(|| Status::permission_denied("the token's node has left the cluster"))?))
    }
}
