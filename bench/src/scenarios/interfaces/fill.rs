//! What the server holds: a little of everything, or ten times the most that is usual.

use std::{net::Ipv4Addr, time::Instant};

use anyhow::{Context, Result, ensure};
use bonafide_ca::{MemoryKey, X509Issuer};
use bonafide_core::{Bundle, JwtAuthority, PublicKey, SpiffeId, TrustDomain, X509Authority, x509};
use bonafide_proto::{
    channel::Channel,
    spire::{
        svid::NewX509svidParams,
        types::{Entry, Selector},
    },
    v1::{
        self, admin_client::AdminClient, approvals_client::ApprovalsClient, broker_client::BrokerClient,
        ksa_client::KsaClient, migrations_client::MigrationsClient, policies_client::PoliciesClient,
        roles_client::RolesClient,
    },
};
use bonafide_tls::{PrivateKey, clock};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{
    ROUNDS,
    world::{AUDIENCE, AWS_ROLE, AZURE_ROLE, GCP_ROLE},
};
use crate::{
    client::{Node, connect, entry, id},
    deployment::Deployment,
};

const IN_FLIGHT: usize = 32;
/// Half of what the server lets one ID keep open.
const PROPOSALS_OF_ONE: usize = 50;
const TEAMS: [&str; 7] = ["payments", "shop", "ml-platform", "kube-system", "Data_Eng", "eu.billing", "observability"];
const GCP_AUDIENCE: &str = "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/bench/providers/own";

#[derive(Clone, Copy)]
pub struct Size {
    pub nodes: usize,
    /// On average.
    pub entries_of_a_node: usize,
    pub on_the_agent: usize,
    pub revocations: usize,
    pub edges: usize,
    pub rules: usize,
    /// Of roles, proposals, broker rules, policies and migrations. A fifth as many clusters.
    pub others: usize,
}

impl Size {
    /// Of the large state. No less than the commands use up.
    pub fn percent(percent: u8) -> Self {
        let of = |large: usize, least: usize| (large * usize::from(percent) / 100).max(least);
        Self {
            nodes: of(5000, 3 * ROUNDS),
            entries_of_a_node: if percent == 0 { 3 } else { 20 },
            on_the_agent: of(1000, 10),
            revocations: of(100_000, 10),
            edges: of(200, 2),
            rules: of(10_000, 10),
            others: of(500, 2 * ROUNDS),
        }
    }
}

pub struct Joined {
    pub id: SpiffeId,
    /// Of one of its workloads' SVIDs.
    pub serial: String,
    /// One of its entries.
    pub entry: String,
}

pub struct Held {
    pub nodes: Vec<Joined>,
    /// One more, which stays connected.
    pub stock: Node,
    pub proposals: Vec<String>,
}

/// Only the first rule is for `caller`. One in fifty names no caller.
pub fn policy(caller: &SpiffeId, rules: usize) -> String {
    let rule = |number: usize| match number {
        0 => format!("permit (principal == Workload::\"{caller}\", action == Action::\"ReportRead\", resource);\n"),
        _ if number.is_multiple_of(50) => {
            format!("forbid (principal, action, resource) when {{ principal.path like \"/old-{number}/*\" }};\n")
        }
        _ => format!(
            "permit (principal == Workload::\"{caller}-{number}\", action == Action::\"Act{}\", resource)\n\
             when {{ principal.tenant == resource.tenant }};\n",
            number % 37
        ),
    };
    (0..rules).map(rule).collect()
}

pub fn foreign_bundle(domain: &TrustDomain) -> Result<Bundle> {
    let (key, now) = (PrivateKey::generate()?, clock::now().unix());
    let root = X509Issuer::create_root(domain, MemoryKey::from_der(key.pkcs8())?, now, now + 86_400)?;
    let key = PublicKey::from_spki(&key.spki())?;
    Ok(Bundle {
        x509_authorities: vec![X509Authority::new(root, false)?],
        jwt_authorities: vec![JwtAuthority { key_id: "only".into(), key, expires_at: None, stamping: false }],
        ..Bundle::default()
    })
}

/// Many share an ID, as a service's pods do, and a few use each optional field.
fn untidy_entry(parent: &SpiffeId, number: usize, edges: usize) -> Result<Entry> {
    let (team, service) = (TEAMS[number % TEAMS.len()], fastrand::usize(..=number / 8));
    let every = |period: usize| number.is_multiple_of(period);
    let selectors = [format!("pod-uid:{:032x}", fastrand::u128(..)), format!("ns:{team}"), format!("sa:s{service}")];
    let selectors = selectors.into_iter().take(1 + number % 3);
    Ok(Entry {
        selectors: selectors.map(|value| Selector { r#type: "k8s".into(), value }).collect(),
        dns_names: every(4).then(|| format!("s{service}.svc.cluster.local")).into_iter().collect(),
        federates_with: every(23).then(|| format!("partner-{}.test", number % edges)).into_iter().collect(),
        hint: if every(11) { format!("hint-{number}") } else { String::new() },
        x509_svid_ttl: if every(13) { 600 + 60 * (number % 50) as i32 } else { 0 },
        ..entry(&id(&format!("ns/{team}/sa/s{service}"))?, parent)
    })
}

/// A stock agent that has an SVID signed for each of its entries.
async fn join(deployment: &Deployment<'_>, number: usize, size: Size, csr: &[u8]) -> Result<(Node, Joined)> {
    let (node, mean) = (Node::join(deployment, 1 + (number % 250) as u8).await?, size.entries_of_a_node);
    let count = 1 + number * 7 % (2 * mean - 1);
    let entries = (0..count).map(|index| untidy_entry(&node.id, number * 2 * mean + index, size.edges));
    let made = deployment.admin.create(entries.collect::<Result<_>>()?).await?;
    let asked = made.iter().map(|entry| NewX509svidParams { entry_id: entry.clone(), csr: csr.into() });
    let signed: Vec<_> = node.sign_x509(asked.collect()).await?.into_iter().filter_map(|one| one.svid).collect();
    ensure!(signed.len() == count, "{count} entries got {} SVIDs", signed.len());
    let leaf = x509::parse(&signed[0].cert_chain[0]).ok().context("an SVID can't be read")?;
    let serial = leaf.raw_serial().iter().map(|byte| format!("{byte:02x}")).collect();
    let joined = Joined { id: node.id.clone(), serial, entry: made[0].clone() };
    Ok((node, joined))
}

/// The real agent's entries. This process matches one in a hundred.
async fn fill_agent(deployment: &Deployment<'_>, channel: &Channel, caller: &SpiffeId, size: Size) -> Result<()> {
    let node = id("node")?;
    let own = v1::Entry {
        spiffe_id: caller.to_string(),
        parent: node.to_string(),
        selectors: vec![format!("unix:uid:{}", rustix::process::geteuid().as_raw())],
        serves: vec![AUDIENCE.into(), "keyed-api".into()],
        federates_with: (0..size.edges).map(|number| format!("partner-{number}.test")).collect(),
        ..Default::default()
    };
    AdminClient::new(channel.clone()).create_entry(own).await?;
    let other = |number: usize| match number % 100 {
        0 => Ok(entry(&id(&format!("also-{number}"))?, &node)),
        _ => untidy_entry(&node, number, size.edges),
    };
    deployment.admin.create_quietly((1..size.on_the_agent).map(other).collect::<Result<_>>()?).await?;
    for (audience, rules) in [(AUDIENCE, size.rules), ("keyed-api", 1)] {
        let request = v1::SetPolicyRequest { audience: audience.into(), text: policy(caller, rules), shadow: false };
        PoliciesClient::new(channel.clone()).set_policy(request).await?;
    }
    Ok(())
}

/// A role, a broker rule, a policy, a migration, and sometimes a cluster.
async fn fill_others(channel: &Channel, caller: &SpiffeId, number: usize) -> Result<()> {
    let (team, audience) = (TEAMS[number % TEAMS.len()], format!("api-{number}"));
    let prefixes = vec![id(&format!("ns/{team}"))?.to_string()];
    let grant = v1::RoleGrant {
        holder: id(&format!("people/p{number}"))?.to_string(),
        role: ["viewer", "registrar", "security-officer"][number % 3].into(),
        scope: Some(v1::RoleScope { prefixes: prefixes.clone(), ..Default::default() }),
        ..Default::default()
    };
    RolesClient::new(channel.clone()).grant_role(grant).await?;

    let (cloud, role, to) = match number {
        0 => ("aws", AWS_ROLE.into(), ""),
        1 => ("gcp", GCP_ROLE.into(), GCP_AUDIENCE),
        2 => ("azure", AZURE_ROLE.into(), ""),
        _ => ("aws", format!("{AWS_ROLE}-of-{number}"), ""),
    };
    let rule = v1::BrokerRule {
        name: format!("rule-{number}"),
        ids: vec![caller.to_string()],
        id_prefixes: prefixes,
        cloud: cloud.into(),
        role,
        audience: to.into(),
        purpose: team.into(),
        ttl: 300,
        ..Default::default()
    };
    BrokerClient::new(channel.clone()).set_broker_rule(rule).await?;

    let request = v1::SetPolicyRequest { audience: audience.clone(), text: policy(caller, 3), shadow: false };
    PoliciesClient::new(channel.clone()).set_policy(request).await?;
    let random = |length: usize| std::iter::repeat_with(|| fastrand::u8(..)).take(length).collect::<Vec<_>>();
    let migration = v1::CreateMigrationRequest {
        name: format!("key-{number}"),
        audience,
        form: "bearer".into(),
        hash: Some(v1::SecretHash { salt: random(16), rounds: 1, digest: random(32) }),
        quiet_period_ms: 86_400_000,
        ..Default::default()
    };
    MigrationsClient::new(channel.clone()).create_migration(migration).await?;
    if number.is_multiple_of(5) {
        let request = v1::KsaInviteRequest { cluster: format!("cluster-{number}"), ttl: 600, ..Default::default() };
        KsaClient::new(channel.clone()).invite_signer(request).await?;
    }
    Ok(())
}

/// Leaves approvals required, which doesn't bind the admin socket.
async fn propose(deployment: &Deployment<'_>, channel: &Channel, caller: &SpiffeId, size: Size) -> Result<Vec<String>> {
    let (mut roles, mut approvals) = (RolesClient::new(channel.clone()), ApprovalsClient::new(channel.clone()));
    let grant = |holder: &SpiffeId, role: &str| v1::RoleGrant {
        holder: holder.to_string(),
        role: role.into(),
        ..Default::default()
    };
    roles.grant_role(grant(caller, "viewer")).await?;
    approvals.set_approvals(v1::ApprovalRule { required: true, proposal_ttl: 3600 }).await?;
    for first in (0..size.others).step_by(PROPOSALS_OF_ONE) {
        let proposer = id(&format!("people/proposer-{first}"))?;
        roles.grant_role(grant(&proposer, "admin")).await?;
        let identity = deployment.admin.mint_x509(&proposer).await?;
        let mut remote = AdminClient::new(connect(deployment, Ipv4Addr::LOCALHOST, Some(identity)).await?);
        for number in (first..size.others).take(PROPOSALS_OF_ONE) {
            let (spiffe_id, parent) = (id(&format!("proposed-{number}"))?.to_string(), id("elsewhere")?.to_string());
            let entry = v1::Entry { spiffe_id, parent, selectors: vec!["unix:uid:7".into()], ..Default::default() };
            let answer = remote.create_entry(entry).await;
            ensure!(answer.as_ref().is_err_and(|status| status.message().contains("waits as proposal")), "{answer:?}");
        }
    }
    let open = approvals.list_proposals(v1::ListProposalsRequest {}).await?.into_inner().proposals;
    ensure!(open.len() == size.others, "{} proposals are open", open.len());
    Ok(open.into_iter().map(|proposal| proposal.id).collect())
}

pub async fn fill(deployment: &Deployment<'_>, channel: &Channel, caller: &SpiffeId, size: Size) -> Result<Held> {
    let (admin, csr, start) = (&deployment.admin, PrivateKey::generate()?.csr()?, Instant::now());
    let done = |what: &str| eprintln!("filled in {what} after {:.1?}", start.elapsed());
    for number in 0..size.edges {
        let trust_domain = format!("partner-{number}.test");
        let bundle = Some((&foreign_bundle(&trust_domain.parse()?)?).into());
        admin.add_granting_edge(v1::Offer { trust_domain, source: None, bundle }, &[(AUDIENCE, "ReportRead")]).await?;
    }
    let joins = (0..size.nodes).map(|number| join(deployment, number, size, &csr));
    let nodes = stream::iter(joins).buffered(IN_FLIGHT).map_ok(|(_, joined)| joined).try_collect().await?;
    let (stock, _) = join(deployment, size.nodes + 1, size, &csr).await?;
    done("nodes, entries and the ledger");
    let gone = (0..size.revocations).map(|number| id(&format!("gone/{number}"))).collect::<Result<Vec<_>>>()?;
    for batch in gone.chunks(5000) {
        admin.revoke(batch).await?;
    }
    done("revocations");
    fill_agent(deployment, channel, caller, size).await?;
    let others = (0..size.others).map(|number| fill_others(channel, caller, number));
    stream::iter(others).buffered(IN_FLIGHT).try_collect::<Vec<()>>().await?;
    let proposals = propose(deployment, channel, caller, size).await?;
    done("the rest");
    Ok(Held { nodes, stock, proposals })
}
