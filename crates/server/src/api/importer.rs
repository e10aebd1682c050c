//! `bonafide.v1.Importer`.

use bonafide_core::{Serial, SpiffeId};
use bonafide_proto::{
    convert::parse,
    v1::{self, import_request::Finish, importer_server::Importer},
};
use bonafide_tls::clock;
use prost::Message;
use tonic::{Request, Status, Streaming};

use super::{Api, Reply, reply};
use crate::{
    access::Caller,
    import::{self, Cargo},
};

/// For all the messages of one call together.
const MAX_IMPORT_BYTES: usize = 512 << 20;
const MAX_ITEMS: usize = 1_000_000;

async fn receive(mut parts: Streaming<v1::ImportRequest>) -> Result<(Cargo, Finish), Status> {
    let (mut cargo, mut bytes, mut items) = (Cargo::default(), 0, 0);
    while let Some(part) = parts.message().await? {
        bytes += part.encoded_len();
        items += part.entries.len() + part.agents.len() + part.federated_bundles.len() + part.relationships.len();
        if bytes > MAX_IMPORT_BYTES || items > MAX_ITEMS {
            return Err(Status::resource_exhausted(format!(
                "one import takes at most {MAX_ITEMS} items, of 512 MiB together"
            )));
        }
        cargo.add(&part)?;
        if let Some(finish) = part.finish {
            return Ok((cargo, finish));
        }
    }
    Err(Status::invalid_argument("the import was cut short"))
}

#[tonic::async_trait]
impl Importer for Api {
    async fn import(&self, request: Request<Streaming<v1::ImportRequest>>) -> Reply<v1::ImportReport> {
        let (actor, context) = (Caller::of(&request)?.admin()?, self.0.clone());
        let (cargo, finish) = receive(request.into_inner()).await?;
        reply(self.log.write_alone(actor, move |write, state| context.import(write, state, cargo, &finish)).await?)
    }

    async fn get_move(&self, request: Request<v1::GetMoveRequest>) -> Reply<v1::MoveStatus> {
        let (rights, state) = (Caller::of(&request)?.rights(), self.log.state());
        let mut status = import::status(&state, clock::now().unix());
        for nodes in [&mut status.nodes_under_spire, &mut status.spire_agents] {
            nodes.retain(|id| state.nodes.get(id).is_some_and(|node| rights.sees_node(&state, node)));
        }
        reply(status)
    }

    async fn end_move(&self, request: Request<v1::EndMoveRequest>) -> Reply<v1::MoveStatus> {
        let (actor, force) = (Caller::of(&request)?.admin()?, request.get_ref().force);
        self.log.write_alone(actor, move |write, state| import::end(write, state, force)).await?;
        reply(import::status(&self.log.state(), clock::now().unix()))
    }

    async fn admit_serial(&self, request: Request<v1::AdmitSerialRequest>) -> Reply<v1::AdmitSerialResponse> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let (id, serial): (SpiffeId, Serial) = (parse("node ID", &request.node_id)?, parse("serial", &request.serial)?);
        self.log.write_alone(actor, move |write, state| import::admit_serial(write, state, &id, serial)).await?;
        reply(v1::AdmitSerialResponse {})
    }

    async fn invite_replacement(&self, request: Request<v1::CreateInviteRequest>) -> Reply<v1::Invite> {
        let (actor, request) = (Caller::of(&request)?.admin()?, request.into_inner());
        let id = parse("node ID", &request.id)?;
        let (invite, token) = self.invite_replacement_for(actor, id, request.ttl, &request.address).await?;
        reply(v1::Invite { line: invite.reveal(), node_id: token.node_id.to_string(), expires_at: token.expires_at })
    }
}
