//! SPIRE's SVID service.

use bonafide_core::{SpiffeId, entry::check_workload_id};
use bonafide_proto::{
    convert::{Invalid, spire},
    spire::{
        svid::{self as pb, svid_server::Svid},
        types,
    },
};
use tonic::{Request, Status};

use super::x509_svid;
use crate::{
    access::Caller,
    api::{Api, Reply, batch::reply_batch, reply},
    issue::{IssuedJwt, IssuedX509, Permit, X509Order, verify_request},
    log::Mint,
};

fn x509_message(issued: IssuedX509) -> types::X509svid {
    x509_svid(&issued.entry.spiffe_id, issued.certificate, &issued.entry.hint)
}

fn jwt_message(IssuedJwt { entry, token, issued_at, expires_at, .. }: IssuedJwt) -> types::Jwtsvid {
    types::Jwtsvid { token, id: Some((&entry.spiffe_id).into()), expires_at, issued_at, hint: entry.hint.clone() }
}

impl Api {
    /// No entry stands behind a minted SVID, so who asked for it goes to the audit trail.
    async fn permit_to_mint(
        &self,
        caller: &Caller,
        action: &'static str,
        id: SpiffeId,
        dns_names: Vec<String>,
        ttl: i32,
        audiences: &[String],
    ) -> Result<Permit, Status> {
        check_workload_id(&id, &self.settings.domain).map_err(|error| Invalid::new("SPIFFE ID", error))?;
        let terms = format!("{action}, ttl {ttl}, audiences {audiences:?}");
        let mint = Mint { id: id.clone(), dns_names: dns_names.clone(), terms };
        let permit = self.permit_for_id(id.clone(), dns_names, ttl.try_into().unwrap_or(0))?;
        let audit = self.log.write(caller.admin()?, move |write| {
            write.mint = Some(mint);
            write.audit(action, id, Vec::new());
            Ok(())
        });
        audit.await?;
        Ok(permit)
    }
}

#[tonic::async_trait]
impl Svid for Api {
    async fn mint_x509svid(&self, request: Request<pb::MintX509svidRequest>) -> Reply<pb::MintX509svidResponse> {
        let csr = verify_request(&request.get_ref().csr)?;
        let (id, dns_names) = csr.names().map_err(|error| Status::invalid_argument(error.to_string()))?;
        let key = csr.into_key();
        let permit = self
            .permit_to_mint(Caller::of(&request)?, "svid.mint_x509", id, dns_names, request.get_ref().ttl, &[])
            .await?;
        reply(pb::MintX509svidResponse { svid: Some(x509_message(self.issue_x509(permit, &key).await?)) })
    }

    async fn mint_jwtsvid(&self, request: Request<pb::MintJwtsvidRequest>) -> Reply<pb::MintJwtsvidResponse> {
        let pb::MintJwtsvidRequest { id, audience, ttl } = request.get_ref();
        let id = spire::id("SPIFFE ID", id.as_ref())?;
        let permit =
            self.permit_to_mint(Caller::of(&request)?, "svid.mint_jwt", id, Vec::new(), *ttl, audience).await?;
        reply(pb::MintJwtsvidResponse { svid: Some(jwt_message(self.issue_jwt(permit, audience).await?)) })
    }

    async fn batch_new_x509svid(
        &self,
        request: Request<pb::BatchNewX509svidRequest>,
    ) -> Reply<pb::BatchNewX509svidResponse> {
        let params = request.get_ref().params.iter();
        let orders =
            params.map(|one| X509Order { entry_id: &one.entry_id, workload: Vec::new(), csr: &one.csr }).collect();
        let result = |issued: Result<IssuedX509, Status>| pb::batch_new_x509svid_response::Result {
            status: Some((&issued).into()),
            svid: issued.ok().map(x509_message),
        };
        let issued = self.issue_x509_batch(Caller::of(&request)?.node()?, orders).await?;
        reply_batch(pb::BatchNewX509svidResponse { results: issued.into_iter().map(result).collect() })
    }

    async fn new_jwtsvid(&self, request: Request<pb::NewJwtsvidRequest>) -> Reply<pb::NewJwtsvidResponse> {
        let permit = self.permit_for_node(Caller::of(&request)?.node()?, &request.get_ref().entry_id, &[])?;
        reply(pb::NewJwtsvidResponse {
            svid: Some(jwt_message(self.issue_jwt(permit, &request.get_ref().audience).await?)),
        })
    }
}
