//! SPIRE's Agent service.

use std::sync::Arc;

use bonafide_core::{Selector, SpiffeId, entry::check_workload_id};
use bonafide_proto::{
    convert::{
        Invalid,
        spire::{self, masked},
    },
    spire::{
        agent::{self as pb, agent_server::Agent},
        types,
    },
    v1::NODE_HEADER,
};
use tonic::{Request, Status, Streaming};

use super::{attest, count, page, selector_match, start_after, x509_svid};
use crate::{
    access::Caller,
    api::{Api, Replies, Reply, node_bytes, reply},
    entries::SetMatch,
    issue::verify_request,
    nodes,
    state::{Node, Standing},
};

struct Filter {
    given: pb::Filter,
    selectors: Option<SetMatch<Selector>>,
    expires_before: Option<i64>,
}

/// Reads Go's "2006-01-02 15:04:05 -0700 -07", whose last part repeats the offset.
fn go_time(text: &str) -> Result<i64, Invalid> {
    let format = time::macros::format_description!(
        "[year]-[month]-[day] [hour]:[minute]:[second] [offset_hour sign:mandatory][offset_minute]"
    );
    let moment = text.split(' ').take(3).collect::<Vec<_>>().join(" ");
    let moment = time::OffsetDateTime::parse(&moment, format);
    Ok(moment
        .map_err(|_| Invalid::new("expiry filter", "it reads like 2027-01-02 15:04:05 -0700 -07"))?
        .unix_timestamp())
}

impl Filter {
    fn new(given: Option<pb::Filter>) -> Result<Self, Invalid> {
        let given = given.unwrap_or_default();
        let selectors = given.by_selector_match.as_ref().filter(|filter| !filter.selectors.is_empty());
        let expires_before =
            (!given.by_expires_before.is_empty()).then(|| go_time(&given.by_expires_before)).transpose()?;
        Ok(Self { selectors: selectors.map(selector_match).transpose()?, expires_before, given })
    }

    fn accepts(&self, node: &Node) -> bool {
        let given = &self.given;
        (given.by_attestation_type.is_empty() || given.by_attestation_type == node.attestation_type)
            && given.by_banned.is_none_or(|banned| banned == (node.standing == Standing::Banned))
            && given.by_can_reattest.is_none_or(|can| can == node.reattestable)
            && self.selectors.as_ref().is_none_or(|wanted| wanted.accepts(&node.selectors))
            && self.expires_before.is_none_or(|before| node.svid.expires_at < before)
    }
}

fn message(node: &Node, mask: Option<&types::AgentMask>) -> types::Agent {
    let (named, banned) =
        (|field: fn(&types::AgentMask) -> bool| mask.is_none_or(field), node.standing == Standing::Banned);
    let decimal_serial = || x509_parser::num_bigint::BigUint::from_bytes_be(node.svid.serial.as_bytes()).to_string();
    types::Agent {
        id: Some((&node.id).into()),
        attestation_type: masked(named(|mask| mask.attestation_type), || node.attestation_type.clone()),
        // SPIRE bans an agent by erasing its serial.
        x509svid_serial_number: masked(named(|mask| mask.x509svid_serial_number) && !banned, decimal_serial),
        x509svid_expires_at: masked(named(|mask| mask.x509svid_expires_at), || node.svid.expires_at),
        selectors: masked(named(|mask| mask.selectors), || node.selectors.iter().map(Into::into).collect()),
        banned: named(|mask| mask.banned) && banned,
        can_reattest: named(|mask| mask.can_reattest) && node.reattestable,
        agent_version: masked(named(|mask| mask.agent_version), || node.agent_version.clone()),
    }
}

impl Api {
    fn agent_id(&self, id: Option<&types::Spiffeid>) -> Result<SpiffeId, Invalid> {
        let (id, domain) = (spire::id("agent ID", id)?, &self.settings.domain);
        if id.is_agent() && id.is_in(domain) {
            Ok(id)
        } else {
            Err(Invalid::new("agent ID", format!("{id} is not under spiffe://{domain}/spire/agent")))
        }
    }
}

#[tonic::async_trait]
impl Agent for Api {
    async fn count_agents(&self, request: Request<pb::CountAgentsRequest>) -> Reply<pb::CountAgentsResponse> {
        let rights = Caller::of(&request)?.rights().clone();
        let (filter, state) = (Filter::new(request.into_inner().filter)?, self.log.state());
        let found =
            state.nodes.listed("").filter(|node| filter.accepts(node) && rights.sees_node(&state, node)).count();
        reply(pb::CountAgentsResponse { count: count(found) })
    }

    async fn list_agents(&self, request: Request<pb::ListAgentsRequest>) -> Reply<pb::ListAgentsResponse> {
        let (rights, request) = (Caller::of(&request)?.rights().clone(), request.into_inner());
        let (filter, state) = (Filter::new(request.filter)?, self.log.state());
        let nodes = state
            .nodes
            .listed(start_after(request.page_size, &request.page_token))
            .filter(|node| filter.accepts(node) && rights.sees_node(&state, node));
        let (nodes, next_page_token) =
            page(nodes.cloned(), request.page_size, |node| node_bytes(node), |node: &Arc<Node>| node.id.to_string())?;
        drop(state);
        let agents = nodes.iter().map(|node| message(node, request.output_mask.as_ref())).collect();
        reply(pb::ListAgentsResponse { agents, next_page_token })
    }

    async fn get_agent(&self, request: Request<pb::GetAgentRequest>) -> Reply<types::Agent> {
        let (id, mask) = (self.agent_id(request.get_ref().id.as_ref())?, request.get_ref().output_mask);
        let (rights, state) = (Caller::of(&request)?.rights(), self.log.state());
        let node = Some(nodes::listed(&state, &id)?).filter(|node| rights.sees_node(&state, node));
        reply(message(node.ok_or_else(|| Status::not_found("agent not found"))?, mask.as_ref()))
    }

    async fn delete_agent(&self, request: Request<pb::DeleteAgentRequest>) -> Reply<()> {
        let id = self.agent_id(request.get_ref().id.as_ref())?;
        reply(
            self.log
                .urgent()
                .write_alone(Caller::of(&request)?.admin()?, move |write, state| nodes::evict(write, state, &id))
                .await?,
        )
    }

    async fn ban_agent(&self, request: Request<pb::BanAgentRequest>) -> Reply<()> {
        let id = self.agent_id(request.get_ref().id.as_ref())?;
        reply(
            self.log
                .urgent()
                .write_alone(Caller::of(&request)?.admin()?, move |write, state| nodes::ban(write, state, &id))
                .await?,
        )
    }

    type AttestAgentStream = Replies<pb::AttestAgentResponse>;

    async fn attest_agent(
        &self,
        request: Request<Streaming<pb::AttestAgentRequest>>,
    ) -> Reply<Self::AttestAgentStream> {
        let connection = Caller::of(&request)?.connection.clone();
        let own_agent =
            request.metadata().get(NODE_HEADER).map(|version| String::from_utf8_lossy(version.as_bytes()).into());
        reply(Box::pin(attest::exchange(self.0.clone(), connection, own_agent, request.into_inner())))
    }

    async fn renew_agent(&self, request: Request<pb::RenewAgentRequest>) -> Reply<pb::RenewAgentResponse> {
        let node = Caller::of(&request)?.node()?;
        let key = verify_request(request.get_ref().params.as_ref().map_or(&[], |params| &params.csr))?.into_key();
        reply(pb::RenewAgentResponse { svid: Some(x509_svid(&node.id, self.renew_spire_agent(node, key).await?, "")) })
    }

    async fn create_join_token(&self, request: Request<pb::CreateJoinTokenRequest>) -> Reply<types::JoinToken> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let ttl = u32::try_from(request.ttl).ok().filter(|ttl| *ttl > 0);
        let ttl = ttl.ok_or_else(|| Status::invalid_argument("ttl is required, you must provide one"))?;
        let alias = request.agent_id.map(|id| spire::id("agent ID", Some(&id))).transpose()?;
        alias
            .iter()
            .try_for_each(|id| check_workload_id(id, &self.settings.domain))
            .map_err(|error| Invalid::new("agent ID", error))?;
        let value = match request.token {
            token if token.is_empty() => uuid::Builder::from_random_bytes(crate::random()?).into_uuid().to_string(),
            token => token,
        };
        let write = self.log.write(actor, move |write| {
            let expires_at = nodes::create_token(write, &value, &value, alias, ttl)?.expires_at;
            Ok(types::JoinToken { value, expires_at })
        });
        reply(write.await?)
    }

    async fn post_status(&self, request: Request<pb::PostStatusRequest>) -> Reply<pb::PostStatusResponse> {
        self.note_agent_version(Caller::of(&request)?.node()?, &request.get_ref().agent_version)?;
        reply(pb::PostStatusResponse {})
    }
}
