//! The RPCs that no command, library call or other part of the table reaches.

use anyhow::{Context, Result};
use bonafide_core::TrustDomain;
use bonafide_proto::{
    channel::Channel,
    convert::spire::bundle_message,
    envoy::{
        auth::{
            AttributeContext, CheckRequest, HttpRequest, attribute_context, authorization_client::AuthorizationClient,
        },
        secret::{DiscoveryRequest, SECRET_TYPE, secret_discovery_service_client::SecretDiscoveryServiceClient},
    },
    kubernetes::{FetchKeysRequest, MetadataRequest, external_jwt_signer_client::ExternalJwtSignerClient},
    spire::{
        agent::{self, agent_client::AgentClient},
        bundle::{self, bundle_client::BundleClient},
        debug::{GetInfoRequest, debug_client::DebugClient},
        entry::{self, entry_client::EntryClient},
        localauthority::{Nothing, local_authority_client::LocalAuthorityClient},
        trustdomain::{self, trust_domain_client::TrustDomainClient},
        types::{self, federation_relationship::BundleEndpointProfile},
    },
    v1::{AuthorizeRequest, authorizer_client::AuthorizerClient},
    workload::SECURITY_HEADER,
};
use bonafide_tls::PrivateKey;
use futures_util::{StreamExt, stream};
use tonic::{IntoRequest, metadata::MetadataValue};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use super::{
    ROUNDS, RPCS,
    fill::foreign_bundle,
    world::{AUDIENCE, SIGNER_SOCKET, World},
};
use crate::{client::check_status, deployment::AGENT_SOCKET};

/// Each line is a label, a call, and what must hold for its answer. They run in order, once in each round.
macro_rules! rpcs {
    ($world:expr, $answer:ident; $($label:literal: $client:ident.$method:ident($request:expr) => $is_right:expr,)*) => {$(
        let (mut client, request) = ($client.clone(), $request);
        let $answer = $world.sample(&RPCS, $label, async { Ok(client.$method(request).await?.into_inner()) }).await?;
        anyhow::ensure!($is_right, "{} gave a wrong answer", $label);
    )*};
}

fn is_done(status: &Option<types::Status>) -> bool {
    check_status(status.as_ref()).inspect_err(|error| eprintln!("{error}")).is_ok()
}

impl World<'_> {
    pub async fn time_rpcs(&self) -> Result<()> {
        for round in 0..ROUNDS {
            self.time_entries(round).await?;
            self.time_agents().await?;
            self.time_domains(round).await?;
            self.time_sockets().await?;
        }
        self.command("federation add --offer offer --allow spiffe://origin.test").await?;
        let edges = TrustDomainClient::new(self.channel.clone());
        for _ in 0..ROUNDS {
            let request = trustdomain::RefreshBundleRequest { trust_domain: "origin.test".into() };
            self.sample(&RPCS, "`RefreshBundle`", async { Ok(edges.clone().refresh_bundle(request).await?) }).await?;
        }
        self.command("federation remove origin.test").await.map(drop)
    }

    async fn time_entries(&self, round: usize) -> Result<()> {
        let (entries, own) = (EntryClient::new(self.channel.clone()), EntryClient::new(self.held.stock.channel()));
        let id = self.held.nodes[round].entry.clone();
        let get = entry::GetEntryRequest { id: id.clone(), output_mask: None };
        let stored = entries.clone().get_entry(get.clone()).await?.into_inner();
        let count = |filter: entry::Filter| entry::CountEntriesRequest { filter: Some(filter) };
        let list = |filter| entry::ListEntriesRequest { filter: Some(filter), page_size: 100, ..Default::default() };
        let selectors = types::SelectorMatch { selectors: stored.selectors.clone(), r#match: 0 };
        let domains = types::FederatesWithMatch { trust_domains: vec!["partner-1.test".into()], r#match: 3 };
        let hint = format!("changed-{round}");
        let update = entry::BatchUpdateEntryRequest {
            entries: vec![types::Entry { hint: hint.clone(), ..stored.clone() }],
            ..Default::default()
        };
        let none = entry::Filter::default;
        rpcs! { self, answer;
            "`GetEntry`": entries.get_entry(get) => answer.id == id,
            "`CountEntries`": entries.count_entries(count(none())) => answer.count as usize > self.size.nodes,
            "`BatchUpdateEntry`": entries.batch_update_entry(update) => is_done(&answer.results[0].status),
            "`ListEntries` by ID": entries.list_entries(list(entry::Filter { by_spiffe_id: stored.spiffe_id.clone(), ..none() }))
                => !answer.entries.is_empty() && answer.entries.iter().all(|one| one.spiffe_id == stored.spiffe_id),
            "`ListEntries` by parent": entries.list_entries(list(entry::Filter { by_parent_id: stored.parent_id.clone(), ..none() }))
                => answer.entries.iter().any(|one| one.id == id),
            "`ListEntries` by selectors": entries.list_entries(list(entry::Filter { by_selectors: Some(selectors), ..none() }))
                => answer.entries.len() == 1,
            "`ListEntries` by hint": entries.list_entries(list(entry::Filter { by_hint: Some(hint), ..none() }))
                => answer.entries.len() == 1,
            "`ListEntries` by domain": entries.list_entries(list(entry::Filter { by_federates_with: Some(domains), ..none() }))
                => !answer.entries.is_empty(),
            "`GetAuthorizedEntries`": own.get_authorized_entries(entry::GetAuthorizedEntriesRequest::default())
                => !answer.entries.is_empty(),
        }
        Ok(())
    }

    async fn time_agents(&self) -> Result<()> {
        let (agents, own) = (AgentClient::new(self.channel.clone()), AgentClient::new(self.held.stock.channel()));
        let (debug, keys) = (DebugClient::new(self.channel.clone()), LocalAuthorityClient::new(self.channel.clone()));
        let (id, nodes) = (Some(types::Spiffeid::from(&self.held.stock.id)), self.size.nodes);
        let list = |filter| agent::ListAgentsRequest { filter, page_size: 10, ..Default::default() };
        let banned = agent::Filter { by_banned: Some(true), ..Default::default() };
        let params = Some(agent::AgentX509svidParams { csr: PrivateKey::generate()?.csr()? });
        let token = agent::CreateJoinTokenRequest { ttl: 600, ..Default::default() };
        rpcs! { self, answer;
            "`CountAgents`": agents.count_agents(agent::CountAgentsRequest::default()) => answer.count as usize > nodes,
            "`ListAgents`": agents.list_agents(list(None)) => answer.agents.len() == 10,
            "`ListAgents` that are banned": agents.list_agents(list(Some(banned))) => answer.agents.is_empty(),
            "`GetAgent`": agents.get_agent(agent::GetAgentRequest { id: id.clone(), output_mask: None }) => answer.id == id,
            "`CreateJoinToken`": agents.create_join_token(token) => !answer.value.is_empty(),
            "`PostStatus`": own.post_status(agent::PostStatusRequest::default()) => answer == agent::PostStatusResponse {},
            "`RenewAgent`": own.renew_agent(agent::RenewAgentRequest { params }) => answer.svid.is_some_and(|svid| svid.id == id),
            "`GetInfo`": debug.get_info(GetInfoRequest {}) => answer.agents_count as usize > nodes,
            "`GetX509AuthorityState`": keys.get_x509_authority_state(Nothing {}) => answer.active.is_some(),
            "`GetJWTAuthorityState`": keys.get_jwt_authority_state(Nothing {}) => answer.active.is_some(),
        }
        let health = HealthClient::new(self.channel.clone());
        rpcs! { self, answer;
            "health `Check`": health.check(HealthCheckRequest::default()) => answer.status() == ServingStatus::Serving,
        }
        let watch = async { Ok(health.clone().watch(HealthCheckRequest::default()).await?.get_mut().message().await?) };
        let first = self.sample(&RPCS, "health `Watch`", watch).await?.unwrap_or_default();
        anyhow::ensure!(first.status() == ServingStatus::Serving, "the server is not healthy");
        let admin = &self.deployment.admin;
        self.sample(&RPCS, "`MintX509SVID`", admin.mint_x509(&self.caller)).await?;
        let token = self.sample(&RPCS, "`MintJWTSVID`", self.token()).await?;
        crate::client::check_jwt(&token, AUDIENCE, &self.caller, &self.deployment.trust)
    }

    async fn time_domains(&self, round: usize) -> Result<()> {
        let (bundles, edges) = (BundleClient::new(self.channel.clone()), TrustDomainClient::new(self.channel.clone()));
        let name = format!("passing-{round}.test");
        let domain: TrustDomain = name.parse()?;
        let new = || anyhow::Ok(vec![bundle_message(&domain, &foreign_bundle(&domain)?, None)]);
        let put = |bundle| bundle::BatchPutFederatedBundleRequest { bundle, output_mask: None };
        let update = bundle::BatchUpdateFederatedBundleRequest { bundle: new()?, ..Default::default() };
        let get = bundle::GetFederatedBundleRequest { trust_domain: name.clone(), output_mask: None };
        let delete = bundle::BatchDeleteFederatedBundleRequest { trust_domains: vec![name.clone()], mode: 0 };
        // Our own endpoint, whose certificate no public root vouches for, so that each poll ends at once.
        let edge = |path: &str| {
            vec![types::FederationRelationship {
                trust_domain: name.clone(),
                bundle_endpoint_url: format!("{}/{path}", self.web),
                bundle_endpoint_profile: Some(BundleEndpointProfile::HttpsWeb(Default::default())),
                trust_domain_bundle: None,
            }]
        };
        let add = trustdomain::BatchCreateRequest { federation_relationships: edge("a"), output_mask: None };
        let change = trustdomain::BatchUpdateRequest { federation_relationships: edge("b"), ..Default::default() };
        let show = trustdomain::GetRequest { trust_domain: name.clone(), output_mask: None };
        let remove = trustdomain::BatchDeleteRequest { trust_domains: vec![name.clone()] };
        rpcs! { self, answer;
            "`BatchCreateFederatedBundle`": bundles.batch_create_federated_bundle(put(new()?)) => is_done(&answer.results[0].status),
            "`BatchUpdateFederatedBundle`": bundles.batch_update_federated_bundle(update) => is_done(&answer.results[0].status),
            "`BatchSetFederatedBundle`": bundles.batch_set_federated_bundle(put(new()?)) => is_done(&answer.results[0].status),
            "`GetFederatedBundle`": bundles.get_federated_bundle(get) => answer.trust_domain == name,
            "`CountBundles`": bundles.count_bundles(bundle::CountBundlesRequest {}) => answer.count as usize > self.size.edges,
            "`ListFederatedBundles`": bundles.list_federated_bundles(bundle::ListFederatedBundlesRequest::default())
                => answer.bundles.len() == self.size.edges + 1,
            "`BatchDeleteFederatedBundle`": bundles.batch_delete_federated_bundle(delete) => is_done(&answer.results[0].status),
            "`BatchCreateFederationRelationship`": edges.batch_create_federation_relationship(add) => is_done(&answer.results[0].status),
            "`BatchUpdateFederationRelationship`": edges.batch_update_federation_relationship(change) => is_done(&answer.results[0].status),
            "`GetFederationRelationship`": edges.get_federation_relationship(show) => answer.bundle_endpoint_url.ends_with("/b"),
            "`ListFederationRelationships`": edges.list_federation_relationships(trustdomain::ListRequest::default())
                => answer.federation_relationships.len() == 1,
            "`BatchDeleteFederationRelationship`": edges.batch_delete_federation_relationship(remove) => is_done(&answer.results[0].status),
        }
        Ok(())
    }

    /// The agent's and the token signer's.
    async fn time_sockets(&self) -> Result<()> {
        let (channel, token) = (Channel::unix(&self.agent.file(AGENT_SOCKET)).await?, self.token().await?);
        let signer = ExternalJwtSignerClient::new(Channel::unix(&self.signer.file(SIGNER_SOCKET)).await?);
        let (sds, envoy) =
            (SecretDiscoveryServiceClient::new(channel.clone()), AuthorizationClient::new(channel.clone()));
        let authorizer = AuthorizerClient::new(channel);
        let secrets = DiscoveryRequest {
            resource_names: vec![self.caller.to_string(), "ALL".into()],
            type_url: SECRET_TYPE.into(),
            ..Default::default()
        };
        let headers = [("authorization".into(), format!("Bearer {token}"))].into();
        let http = Some(HttpRequest { method: "GET".into(), path: "/".into(), headers, ..Default::default() });
        let attributes = Some(AttributeContext {
            source: None,
            request: Some(attribute_context::Request { http }),
            context_extensions: [("audience".into(), AUDIENCE.into()), ("action".into(), "ReportRead".into())].into(),
        });
        let (audience, action) = (AUDIENCE.into(), "ReportRead".into());
        let mut question = AuthorizeRequest { token, audience, action, ..Default::default() }.into_request();
        question.metadata_mut().insert(SECURITY_HEADER, MetadataValue::from_static("true"));
        rpcs! { self, answer;
            "SDS `FetchSecrets`": sds.fetch_secrets(secrets.clone()) => answer.resources.len() == 2,
            "ext_authz `Check`": envoy.check(CheckRequest { attributes }) => answer.status.is_some_and(|status| status.code == 0),
            "`Authorize`": authorizer.authorize(question) => answer.allowed,
            "the token signer's `FetchKeys`": signer.fetch_keys(FetchKeysRequest {}) => answer.keys.len() == 1,
            "the token signer's `Metadata`": signer.metadata(MetadataRequest {}) => answer.max_token_expiration_seconds > 0,
        }
        let (mut sds, requests) = (sds, stream::iter([secrets]).chain(stream::pending()));
        let first = async { sds.stream_secrets(requests).await?.get_mut().message().await?.context("it ended") };
        let first = self.sample(&RPCS, "SDS `StreamSecrets`", first).await?;
        anyhow::ensure!(first.resources.len() == 2, "the stream gave {} secrets", first.resources.len());
        Ok(())
    }
}
