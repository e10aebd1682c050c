//! A workload's view of an agent.

use std::path::PathBuf;

use bonafide_core::x509::{self, Leaf};
use bonafide_proto::{
    channel::Channel,
    workload::{
        JwtsvidRequest, SECURITY_HEADER, ValidateJwtsvidRequest, X509svid, X509svidRequest, X509svidResponse,
        spiffe_workload_api_client::SpiffeWorkloadApiClient,
    },
};
use tonic::{
    Request, Status, Streaming,
    metadata::MetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
};

use crate::{Command, Words, bonafide, eventually, in_time};

/// Adds `workload.spiffe.io: true` to each call.
#[derive(Clone, Copy)]
pub struct SecurityHeader;

impl Interceptor for SecurityHeader {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(SECURITY_HEADER, MetadataValue::from_static("true"));
        Ok(request)
    }
}

/// The generated client, so that tests see exactly what is on the wire.
pub type WorkloadClient = SpiffeWorkloadApiClient<InterceptedService<Channel, SecurityHeader>>;

/// A stream's next message. A stream that ends without an error counts as `Unavailable`.
pub async fn next_message<T>(stream: &mut Streaming<T>) -> Result<T, Status> {
    in_time("a stream's next message", stream.message()).await?.ok_or_else(|| Status::unavailable("the stream ended"))
}

pub fn leaf_of(svid: &X509svid) -> Leaf {
    Leaf::parse(&x509::split(&svid.x509_svid).unwrap()[0]).unwrap()
}

#[expect(async_fn_in_trait, reason = "tests call it on concrete types")]
pub trait Workload {
    fn socket(&self) -> PathBuf;

    /// A workload command against this agent: `agent.workload("svid fetch x509").json().await`.
    fn workload(&self, args: impl Words) -> Command {
        bonafide(args).socket_env("SPIFFE_ENDPOINT_SOCKET", &self.socket())
    }

    /// A new connection that adds no header.
    async fn channel(&self) -> Channel {
        Channel::unix(&self.socket()).await.unwrap()
    }

    async fn channel_with_header(&self) -> InterceptedService<Channel, SecurityHeader> {
        InterceptedService::new(self.channel().await, SecurityHeader)
    }

    /// A client on a new connection.
    async fn client(&self) -> WorkloadClient {
        SpiffeWorkloadApiClient::new(self.channel_with_header().await)
    }

    async fn x509_stream(&self) -> Result<Streaming<X509svidResponse>, Status> {
        let mut client = self.client().await;
        Ok(in_time("FetchX509SVID", client.fetch_x509svid(X509svidRequest {})).await?.into_inner())
    }

    async fn fetch_x509(&self) -> Result<X509svidResponse, Status> {
        next_message(&mut self.x509_stream().await?).await
    }

    /// Waits until the test's process is given an X.509-SVID for `id`.
    async fn wait_for_svid(&self, id: &str) -> X509svid {
        let fetch = async || {
            let found = self.fetch_x509().await?.svids.into_iter().find(|svid| svid.spiffe_id == id);
            found.ok_or_else(|| Status::not_found("only other SVIDs"))
        };
        eventually(&format!("the agent serves {id}"), fetch).await
    }

    /// The token of the first identity.
    async fn fetch_jwt(&self, audience: &str) -> Result<String, Status> {
        let request = JwtsvidRequest { audience: vec![audience.into()], spiffe_id: String::new() };
        let response = in_time("FetchJWTSVID", self.client().await.fetch_jwtsvid(request)).await?;
        Ok(response.into_inner().svids.remove(0).svid)
    }

    /// The token's SPIFFE ID.
    async fn validate_jwt(&self, token: &str, audience: &str) -> Result<String, Status> {
        let request = ValidateJwtsvidRequest { audience: audience.into(), svid: token.into() };
        Ok(in_time("ValidateJWTSVID", self.client().await.validate_jwtsvid(request)).await?.into_inner().spiffe_id)
    }
}
