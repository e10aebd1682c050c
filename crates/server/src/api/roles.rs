//! `bonafide.v1.Roles`.

use std::{collections::BTreeSet, ops::Bound};

use bonafide_core::SpiffeId;
use bonafide_proto::v1::{self, roles_server::Roles};
use bonafide_tls::clock;
use prost::Message;
use tonic::Request;

use super::{Api, MAX_PAGE_ITEMS, Reply, page, reply};
use crate::{
    access::Caller,
    roles::{self, Grant, Role},
    state::{State, Stored},
};

fn whole_admin(holder: &str, source: &str) -> v1::RoleGrant {
    v1::RoleGrant { holder: holder.into(), role: Role::Admin.to_string(), scope: None, source: source.into() }
}

impl Api {
    /// The admins that no grant made.
    fn other_admins(&self, state: &State, wanted: impl Fn(&SpiffeId) -> bool) -> Vec<v1::RoleGrant> {
        let unix = clock::now().unix();
        let entries = state.entries.admins().filter(|entry| !entry.is_expired(unix));
        let by_entry = entries.map(|entry| (&entry.spiffe_id, "admin entry"));
        let all: BTreeSet<_> = self.settings.admin_ids.iter().map(|id| (id, "--admin-id")).chain(by_entry).collect();
        all.into_iter().filter(|(id, _)| wanted(id)).map(|(id, source)| whole_admin(id.as_str(), source)).collect()
    }
}

#[tonic::async_trait]
impl Roles for Api {
    async fn grant_role(&self, request: Request<v1::RoleGrant>) -> Reply<v1::GrantRoleResponse> {
        let (actor, grant) = (Caller::of(&request)?.admin()?, Grant::try_from(request.into_inner())?);
        let grant = self.log.write_alone(actor, |write, state| roles::grant(write, state, grant)).await?;
        let given_by = roles::given_by(&self.log.state(), &grant.holder);
        reply(v1::GrantRoleResponse { grant: Some((&*grant).into()), given_by })
    }

    async fn withdraw_role(&self, request: Request<v1::RoleGrant>) -> Reply<v1::WithdrawRoleResponse> {
        let (actor, grant) = (Caller::of(&request)?.admin()?, Grant::try_from(request.into_inner())?);
        self.log.urgent().write_alone(actor, move |write, _| roles::withdraw(write, &grant.holder, grant.role)).await?;
        reply(v1::WithdrawRoleResponse {})
    }

    async fn list_roles(&self, request: Request<v1::ListRolesRequest>) -> Reply<v1::RoleList> {
        let (rights, token, state) = (Caller::of(&request)?.rights(), &request.get_ref().page_token, self.log.state());
        let rest = state.grants.range::<str, _>((Bound::Excluded(token.as_str()), Bound::Unbounded));
        let visible = rest.map(|(_, grant)| grant).filter(|grant| rights.sees_id(&grant.holder));
        let messages = visible.map(|grant| (grant.key(), v1::RoleGrant::from(&**grant)));
        let (found, next_page_token) =
            page(messages, MAX_PAGE_ITEMS, |one| one.1.encoded_len(), |one| one.0.to_string());
        let mut grants = self.other_admins(&state, |id| token.is_empty() && rights.sees_id(id));
        grants.extend(found.into_iter().map(|one| one.1));
        reply(v1::RoleList { grants, next_page_token })
    }

    async fn get_rights(&self, request: Request<v1::GetRightsRequest>) -> Reply<v1::CallerRights> {
        let (caller, state) = (Caller::of(&request)?, self.log.state());
        let name = caller.admin()?.to_string();
        let grants = match caller.connection.peer() {
            None => vec![whole_admin(&name, "admin socket")],
            Some(peer) => {
                let mut grants = self.other_admins(&state, |id| id == peer.id());
                grants.extend(Grant::held_by(&state, peer.id()).map(|grant| v1::RoleGrant::from(&**grant)));
                grants
            }
        };
        reply(v1::CallerRights { caller: name, grants, approvals: Some(state.approvals.rule_message()) })
    }
}
