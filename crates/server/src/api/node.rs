//! `bonafide.v1.Node`, for our own agents.

use bonafide_core::Selector;
use bonafide_proto::{
    convert::{Invalid, parse_all},
    v1::{self, node_server::Node, sign_x509_response::Item},
};
use tonic::{Request, Status, Streaming};

use super::{Api, Replies, Reply, batch::reply_batch, reply};
use crate::{
    access::Caller,
    issue::{IssuedX509, X509Order},
};

fn subject(subject: Option<&v1::Subject>) -> Result<(&str, Vec<Selector>), Invalid> {
    let subject = subject.ok_or_else(|| Invalid::new("request", "it has no subject"))?;
    Ok((&subject.entry_id, parse_all("workload selector", &subject.workload)?))
}

#[tonic::async_trait]
impl Node for Api {
    async fn get_statement(&self, request: Request<v1::GetStatementRequest>) -> Reply<v1::GetStatementResponse> {
        let draft = self.draft_for_agent(request.into_inner().nonce)?;
        reply(v1::GetStatementResponse { envelope: self.sign_statement(&draft)? })
    }

    async fn renew(&self, request: Request<v1::RenewRequest>) -> Reply<v1::RenewResponse> {
        let (connection, renewal) = (&Caller::of(&request)?.connection, request.get_ref());
        let certificate =
            self.renew_by_key(connection, &renewal.node_key, &renewal.proof, &renewal.agent_version).await?;
        reply(v1::RenewResponse { chain: certificate.chain() })
    }

    async fn report_counts(&self, request: Request<v1::CountsReport>) -> Reply<v1::ReportCountsResponse> {
        let node = Caller::of(&request)?.node()?.clone();
        self.take_report(&node, request.into_inner()).await?;
        reply(v1::ReportCountsResponse {})
    }

    type FollowStream = Replies<v1::Update>;

    async fn follow(&self, _: Request<Streaming<v1::FollowRequest>>) -> Reply<Self::FollowStream> {
        Err(Status::internal("the router gives this call to `follow::serve`"))
    }

    async fn sign_x509(&self, request: Request<v1::SignX509Request>) -> Reply<v1::SignX509Response> {
        let orders = request.get_ref().items.iter().map(|item| {
            subject(item.subject.as_ref()).map(|(entry_id, workload)| X509Order { entry_id, workload, csr: &item.csr })
        });
        let issued = self.issue_x509_batch(Caller::of(&request)?.node()?, orders.collect::<Result<_, _>>()?).await?;
        let item = |result: Result<IssuedX509, Status>| match result {
            Ok(issued) => {
                Item { chain: issued.certificate.chain(), entry_revision: issued.entry.revision, ..Item::default() }
            }
            Err(status) => Item { code: status.code().into(), message: status.message().into(), ..Item::default() },
        };
        reply_batch(v1::SignX509Response { items: issued.into_iter().map(item).collect() })
    }

    async fn sign_jwt(&self, request: Request<v1::SignJwtRequest>) -> Reply<v1::SignJwtResponse> {
        let (entry_id, workload) = subject(request.get_ref().subject.as_ref())?;
        let permit = self.permit_for_node(Caller::of(&request)?.node()?, entry_id, &workload)?;
        let issued = self.issue_jwt(permit, &request.get_ref().audiences).await?;
        reply(v1::SignJwtResponse {
            token: issued.token,
            issued_at: issued.issued_at,
            expires_at: issued.expires_at,
            stamp_revision: issued.stamp.revision,
            stamp_node: issued.stamp.node,
            entry_revision: issued.entry.revision,
            key_id: issued.key_id,
        })
    }
}
