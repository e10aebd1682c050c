//! A simulated agent: it attests with a join token, and asks for signatures over mTLS.

use std::{net::Ipv4Addr, sync::Arc};

use anyhow::{Context, Result, bail};
use bonafide_core::SpiffeId;
use bonafide_proto::{
    channel::Channel,
    convert,
    spire::{
        agent::{
            AgentX509svidParams, AttestAgentRequest, agent_client::AgentClient, attest_agent_request,
            attest_agent_response,
        },
        svid::{
            BatchNewX509svidRequest, NewJwtsvidRequest, NewX509svidParams, batch_new_x509svid_response,
            svid_client::SvidClient,
        },
        types::AttestationData,
    },
    v1::NODE_HEADER,
};
use bonafide_tls::{Authorizer, Identity, IdentitySource, PrivateKey, ServerVerifier, client_config};
use tokio::net::TcpSocket;
use tokio_rustls::TlsConnector;

use crate::deployment::Deployment;

pub struct Node {
    pub id: SpiffeId,
    channel: Channel,
}

impl Node {
    /// Each `number` has a loopback address of its own, or SPIRE's limits for one address would be all that is measured.
    pub async fn join(deployment: &Deployment<'_>, number: u8) -> Result<Self> {
        let source = Ipv4Addr::new(127, 0, 1, number);
        let (key, token) = (PrivateKey::generate()?, deployment.admin.join_token(None).await?);
        let (id, identity) = attest(connect(deployment, source, None).await?, &key, token, false).await?;
        Ok(Self { id, channel: connect(deployment, source, Some(identity)).await? })
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub async fn sign_x509(&self, params: Vec<NewX509svidParams>) -> Result<Vec<batch_new_x509svid_response::Result>> {
        let request = BatchNewX509svidRequest { params };
        Ok(SvidClient::new(self.channel.clone()).batch_new_x509svid(request).await?.into_inner().results)
    }

    pub async fn sign_jwt(&self, entry_id: &str, audience: &str) -> Result<String> {
        let request = NewJwtsvidRequest { entry_id: entry_id.into(), audience: vec![audience.into()] };
        let response = SvidClient::new(self.channel.clone()).new_jwtsvid(request).await?.into_inner();
        Ok(response.svid.context("the response holds no token")?.token)
    }
}

/// Joins with a token, as one of our agents or as SPIRE's.
pub async fn attest(channel: Channel, key: &PrivateKey, token: String, as_ours: bool) -> Result<(SpiffeId, Identity)> {
    let data = AttestationData { r#type: "join_token".into(), payload: token.into() };
    let params =
        attest_agent_request::Params { data: Some(data), params: Some(AgentX509svidParams { csr: key.csr()? }) };
    let step = Some(attest_agent_request::Step::Params(params));
    let mut request = tonic::Request::new(futures_util::stream::iter([AttestAgentRequest { step }]));
    if as_ours {
        request.metadata_mut().insert(NODE_HEADER, "bench".parse()?);
    }
    let response = AgentClient::new(channel).attest_agent(request).await?.get_mut().message().await?;
    let Some(attest_agent_response::Step::Result(result)) = response.and_then(|response| response.step) else {
        bail!("attestation ended without a result");
    };
    let svid = result.svid.context("attestation gave no SVID")?;
    let identity = key.identity(svid.cert_chain.into_iter().map(Into::into).collect())?;
    Ok((convert::spire::id("node ID", svid.id.as_ref())?, identity))
}

pub async fn connect(deployment: &Deployment<'_>, source: Ipv4Addr, identity: Option<Identity>) -> Result<Channel> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((source, 0).into())?;
    let stream = socket.connect(deployment.address).await?;
    stream.set_nodelay(true)?;
    let (trust, server) = (deployment.trust.clone(), Authorizer::id(deployment.trust.domain.server_id()));
    let verifier = ServerVerifier::new(Arc::new(move || trust.clone()), server);
    let config = client_config(verifier, IdentitySource::fixed(identity), false)?;
    let stream = TlsConnector::from(Arc::new(config)).connect(deployment.address.ip().into(), stream).await?;
    Ok(Channel::over(stream, None).await?)
}
