//! Who may call what. A call that the table does not list is denied.

use std::{net::SocketAddr, sync::Arc};

use bonafide_core::{CredentialName, Now, Peer, Refusal, Target, key::Fingerprint};
use bonafide_proto::denial::{Reason, denied};
use bonafide_tls::clock;
use parking_lot::RwLock;
use tonic::Status;

use crate::{
    Context, import,
    log::{Actor, Administrator},
    roles::{
        Review, Rights,
        Role::{self, FederationAdmin, Registrar, SecurityOfficer, Viewer},
    },
    rotation::stragglers,
    state::{Node, Standing, State},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// No client certificate is needed.
    Anyone,
    /// The admin socket.
    Local,
    /// An admin without limits: the admin socket, an ID among `--admin-id`, or one with an admin entry or such a grant.
    Admin,
    /// The role without limits.
    Whole(Role),
    /// The role with any limits. The log holds a write against them; a read must filter by [`Caller::rights`].
    Scoped(Role),
    /// The same for any role but viewer.
    Writer,
    Agent,
    ViewerOrAgent,
    /// Part of SPIRE's API that we don't serve.
    Unserved,
}

pub const ENTRY: &str = "spire.api.server.entry.v1.Entry";
pub const AGENT: &str = "spire.api.server.agent.v1.Agent";
pub const BUNDLE: &str = "spire.api.server.bundle.v1.Bundle";
pub const SVID: &str = "spire.api.server.svid.v1.SVID";
pub const TRUST_DOMAIN: &str = "spire.api.server.trustdomain.v1.TrustDomain";
pub const DEBUG: &str = "spire.api.server.debug.v1.Debug";
pub const HEALTH: &str = "grpc.health.v1.Health";
pub const NODE: &str = "bonafide.v1.Node";
pub const ADMIN: &str = "bonafide.v1.Admin";
pub const KSA: &str = "bonafide.v1.Ksa";
pub const KSA_SIGNERS: &str = "bonafide.v1.KsaSigners";
pub const FEDERATION: &str = "bonafide.v1.Federation";
pub const RECOVERY: &str = "bonafide.v1.Recovery";
pub const REVOKER: &str = "bonafide.v1.Revoker";
pub const ROTATOR: &str = "bonafide.v1.Rotator";
pub const LOCAL_AUTHORITY: &str = "spire.api.server.localauthority.v1.LocalAuthority";
pub const MIGRATIONS: &str = "bonafide.v1.Migrations";
pub const POLICIES: &str = "bonafide.v1.Policies";
pub const AUDIT: &str = "bonafide.v1.Audit";
pub const BROKER: &str = "bonafide.v1.Broker";
pub const IMPORTER: &str = "bonafide.v1.Importer";
pub const ROLES: &str = "bonafide.v1.Roles";
pub const APPROVALS: &str = "bonafide.v1.Approvals";
pub const DECLARATIONS: &str = "bonafide.v1.Declarations";

#[rustfmt::skip]
pub const TABLE: &[(&str, Rule, &[&str])] = &[
    (NODE, Rule::Agent, &["SignJwt", "SignX509", "Follow"]),
    (NODE, Rule::Anyone, &["GetStatement", "Renew"]),
    (SVID, Rule::Agent, &["NewJWTSVID", "BatchNewX509SVID"]),
    (SVID, Rule::Scoped(Registrar), &["MintX509SVID", "MintJWTSVID"]),
    (SVID, Rule::Unserved, &["MintWITSVID", "BatchNewWITSVID", "NewDownstreamX509CA"]),
    (ENTRY, Rule::Agent, &["GetAuthorizedEntries", "SyncAuthorizedEntries"]),
    (ENTRY, Rule::Scoped(Viewer), &["CountEntries", "ListEntries", "GetEntry"]),
    (ENTRY, Rule::Scoped(Registrar), &["BatchCreateEntry", "BatchUpdateEntry", "BatchDeleteEntry"]),
    (AGENT, Rule::Anyone, &["AttestAgent"]),
    (AGENT, Rule::Agent, &["RenewAgent", "PostStatus"]),
    (AGENT, Rule::Scoped(Viewer), &["CountAgents", "ListAgents", "GetAgent"]),
    (AGENT, Rule::Scoped(Registrar), &["CreateJoinToken"]),
    (AGENT, Rule::Scoped(SecurityOfficer), &["BanAgent"]),
    (AGENT, Rule::Writer, &["DeleteAgent"]),
    (BUNDLE, Rule::Anyone, &["GetBundle"]),
    (BUNDLE, Rule::ViewerOrAgent, &["GetFederatedBundle"]),
    (BUNDLE, Rule::Scoped(Viewer), &["CountBundles", "ListFederatedBundles"]),
    (BUNDLE, Rule::Scoped(FederationAdmin), &[
        "BatchCreateFederatedBundle", "BatchUpdateFederatedBundle", "BatchSetFederatedBundle",
        "BatchDeleteFederatedBundle",
    ]),
    (BUNDLE, Rule::Admin, &["AppendBundle"]),
    (BUNDLE, Rule::Unserved, &["PublishJWTAuthority", "PublishWITAuthority"]),
    (TRUST_DOMAIN, Rule::Scoped(Viewer), &["ListFederationRelationships", "GetFederationRelationship"]),
    (TRUST_DOMAIN, Rule::Scoped(FederationAdmin), &[
        "BatchCreateFederationRelationship", "BatchUpdateFederationRelationship", "BatchDeleteFederationRelationship",
        "RefreshBundle",
    ]),
    (DEBUG, Rule::Local, &["GetInfo"]),
    (HEALTH, Rule::Local, &["Check", "List", "Watch"]),
    (ADMIN, Rule::Scoped(Viewer), &["GetStatus", "ListNodes", "ListEntries"]),
    (ADMIN, Rule::Scoped(Registrar), &["CreateInvite", "CreateEntry", "UpdateEntry"]),
    (ADMIN, Rule::Admin, &["ReopenNode"]),
    (KSA, Rule::Whole(Viewer), &["GetCluster", "ListClusters"]),
    (KSA, Rule::Whole(SecurityOfficer), &["PlanRotation", "StartRotation"]),
    (KSA, Rule::Admin, &["InviteSigner", "RemoveSigner", "AddTarget", "RemoveTarget", "RemoveCluster"]),
    (KSA_SIGNERS, Rule::Agent, &["FollowCluster", "Report"]),
    (FEDERATION, Rule::Scoped(Viewer), &["GetOffer", "ListEdges"]),
    (FEDERATION, Rule::Scoped(FederationAdmin), &["AddEdge", "UpdateEdge", "RepinEdge", "RemoveEdge"]),
    (RECOVERY, Rule::Admin, &["Backup", "RescueKek"]),
    (REVOKER, Rule::Scoped(Viewer), &["ListRevocations", "GetProgress"]),
    (REVOKER, Rule::Scoped(SecurityOfficer), &["Revoke", "Lift"]),
    (REVOKER, Rule::Whole(SecurityOfficer), &["Drill"]),
    (MIGRATIONS, Rule::Whole(Viewer), &["GetMigration", "ListMigrations"]),
    (MIGRATIONS, Rule::Admin, &["CreateMigration", "ChangeMigration"]),
    (NODE, Rule::Agent, &["ReportCounts"]),
    (AUDIT, Rule::Whole(Viewer), &["ListAudit", "ReadAudit", "GetCheckpoint", "ListHolders"]),
    (BROKER, Rule::Whole(Viewer), &["ListBrokerRules"]),
    (BROKER, Rule::Whole(SecurityOfficer), &["DeleteBrokerRule"]),
    (BROKER, Rule::Admin, &["SetBrokerRule"]),
    (IMPORTER, Rule::Scoped(Viewer), &["GetMove"]),
    (IMPORTER, Rule::Admin, &["Import", "EndMove", "AdmitSerial", "InviteReplacement"]),
    (POLICIES, Rule::Scoped(Viewer), &["GetPolicy", "ListPolicies"]),
    (POLICIES, Rule::Whole(Viewer), &["GetRules"]),
    (POLICIES, Rule::Scoped(SecurityOfficer), &["SetPolicy", "ChangePolicy"]),
    (DECLARATIONS, Rule::Whole(Viewer), &["Export"]),
    (DECLARATIONS, Rule::Writer, &["Apply"]),
    (ROLES, Rule::Scoped(Viewer), &["ListRoles", "GetRights"]),
    (ROLES, Rule::Scoped(Role::Admin), &["GrantRole", "WithdrawRole"]),
    (APPROVALS, Rule::Scoped(Viewer), &["ListProposals", "GetProposal"]),
    (APPROVALS, Rule::Writer, &["ApproveProposal", "RejectProposal"]),
    (APPROVALS, Rule::Admin, &["SetApprovals"]),
    ("spire.api.server.logger.v1.Logger", Rule::Unserved, &["GetLogger", "SetLogLevel", "ResetLogLevel"]),
    (ROTATOR, Rule::Scoped(Viewer), &["GetRotations"]),
    (ROTATOR, Rule::Whole(SecurityOfficer), &["Rotate", "HoldMaintenance", "EndMaintenance"]),
    (LOCAL_AUTHORITY, Rule::Scoped(Viewer), &["GetX509AuthorityState", "GetJWTAuthorityState"]),
    (LOCAL_AUTHORITY, Rule::Whole(SecurityOfficer), &[
        "PrepareX509Authority", "ActivateX509Authority", "TaintX509Authority", "RevokeX509Authority",
        "PrepareJWTAuthority", "ActivateJWTAuthority", "TaintJWTAuthority", "RevokeJWTAuthority",
    ]),
    (LOCAL_AUTHORITY, Rule::Unserved, &[
        "TaintX509UpstreamAuthority", "RevokeX509UpstreamAuthority",
        "GetWITAuthorityState", "PrepareWITAuthority", "ActivateWITAuthority", "TaintWITAuthority", "RevokeWITAuthority",
    ]),
];

/// A call's row of the table.
#[derive(Debug, Clone, Copy)]
pub struct Listed {
    pub service: &'static str,
    pub method: &'static str,
    pub rule: Rule,
}

pub fn look_up(service: &str, method: &str) -> Option<Listed> {
    TABLE.iter().filter(|row| row.0 == service).find_map(|&(service, rule, methods)| {
        methods.iter().find(|listed| **listed == method).map(|method| Listed { service, method, rule })
    })
}

pub enum Connection {
    Local {
        uid: u32,
    },
    Remote {
        address: SocketAddr,
        channel_binding: [u8; 32],
        /// Places for calls that need no credential.
        anonymous_calls: Arc<tokio::sync::Semaphore>,
        /// From the client certificate, or from a join or renewal on this connection.
        peer: RwLock<Option<Peer>>,
    },
}

impl Connection {
    pub fn peer(&self) -> Option<Peer> {
        if let Self::Remote { peer, .. } = self { peer.read().clone() } else { None }
    }
}

impl std::fmt::Display for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Local { uid } => write!(f, "uid:{uid}"),
            Self::Remote { address, .. } => address.fmt(f),
        }
    }
}

/// What a call was admitted as. Handlers get it from the request, and can't run without one.
#[derive(Clone)]
pub struct Caller {
    pub connection: Arc<Connection>,
    rule: Rule,
    admitted: Admitted,
    rights: Rights,
}

#[derive(Clone)]
enum Admitted {
    Anyone,
    Administrator(Arc<Actor>),
    Node(Arc<Node>),
}

impl Caller {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<&Self, Status> {
        request.extensions().get().ok_or_else(|| Status::permission_denied("the call was not authorized"))
    }

    /// The holder of any role, as the log takes it.
    pub fn admin(&self) -> Result<Actor, Status> {
        if let Admitted::Administrator(actor) = &self.admitted { Ok((**actor).clone()) } else { Err(not_admin()) }
    }

    /// As they were when the call began, for filtering what it reads. A node has none.
    pub fn rights(&self) -> &Rights {
        &self.rights
    }

    pub fn node(&self) -> Result<&Arc<Node>, Status> {
        if let Admitted::Node(node) = &self.admitted { Ok(node) } else { Err(not_agent()) }
    }
}

fn not_admin() -> Status {
    Status::permission_denied("this call needs the admin socket, or an admin SVID")
}

fn not_agent() -> Status {
    denied(Reason::AgentNotAttested, "this call needs the SVID of an attested agent")
}

impl Rule {
    fn check(self, rights: &Rights) -> Result<(), Status> {
        let needed = match self {
            Self::Scoped(role) if !rights.has(role) => format!("the role {role}"),
            Self::Whole(role) if !rights.has_whole(role) => format!("the role {role}, without limits"),
            Self::Writer if !rights.may_write() => "a role other than viewer".into(),
            Self::Admin if !rights.is_everything() => "the role admin, without limits".into(),
            _ => return Ok(()),
        };
        Err(Status::permission_denied(format!("this call needs {needed}; `bonafide role mine` shows yours")))
    }
}

impl Context {
    /// Decides each call anew, so that bans, expiry and withdrawn rights reach open connections.
    pub fn authorize(&self, rule: Rule, connection: Arc<Connection>) -> Result<Caller, Status> {
        let is_agent =
            || connection.peer().is_some_and(|peer| peer.id().is_agent() && peer.id().is_in(&self.settings.domain));
        let as_node = || self.calling_node(&connection).map(|node| (Admitted::Node(node), Rights::default()));
        let (admitted, rights) = match (rule, &*connection) {
            (Rule::Unserved, _) => return Err(Status::unimplemented("Bonafide does not serve this call")),
            (Rule::Anyone, _) => (Admitted::Anyone, Rights::default()),
            (Rule::Local, Connection::Remote { .. }) => {
                return Err(Status::permission_denied("this call needs the admin socket"));
            }
            (Rule::Agent, _) => as_node()?,
            (Rule::ViewerOrAgent, _) if is_agent() => as_node()?,
            _ => self.calling_administrator(rule, &connection)?,
        };
        Ok(Caller { connection, rule, admitted, rights })
    }

    /// For a stream, before each message.
    pub fn authorize_again(&self, caller: &Caller) -> Result<(), Status> {
        self.authorize(caller.rule, caller.connection.clone()).map(drop)
    }

    fn calling_administrator(&self, rule: Rule, connection: &Connection) -> Result<(Admitted, Rights), Status> {
        let (name, peer) = match connection {
            Connection::Local { .. } => (connection.to_string(), None),
            Connection::Remote { .. } => {
                connection.peer().map(|peer| (peer.id().to_string(), Some(peer))).ok_or_else(not_admin)?
            }
        };
        let caller = Administrator { peer, admin_ids: self.settings.admin_ids.as_slice().into() };
        let rights = Review::of(&self.log.state(), &caller, clock::now())?.rights;
        rule.check(&rights)?;
        Ok((Admitted::Administrator(Arc::new(Actor::administrator(name.into(), caller))), rights))
    }

    fn calling_node(&self, connection: &Connection) -> Result<Arc<Node>, Status> {
        let node = node_of(&self.log.state(), connection, clock::now())?;
        if let Some(next) = node.next_svid
            && connection.peer().is_some_and(|peer| peer.name() == CredentialName::Serial(next.serial))
        {
            self.activate_svid(node.id.clone(), next);
        }
        Ok(node)
    }
}

/// The node that a connection speaks for, at this moment. Streams ask again before each message.
pub fn node_of(state: &State, connection: &Connection, now: Now) -> Result<Arc<Node>, Status> {
    let peer = connection.peer().ok_or_else(not_agent)?;
    // An agent that is denied gives up its identity, so only memory that is current may deny one.
    let is_current = || state.has_store(now) && peer.stamp().revision <= state.revision;
    let not_sure =
        || Status::unavailable("this replica is behind its store, and can't tell whether the node is active");
    node_for(state, &peer, now).map_err(|denial| if is_current() { denial } else { not_sure() })
}

fn node_for(state: &State, peer: &Peer, now: Now) -> Result<Arc<Node>, Status> {
    let node = state.nodes.get(peer.id().as_str());
    let node = node.ok_or_else(|| import::awaits_import(state, peer).unwrap_or_else(not_agent))?;
    check_standing(node, state.revocations.blocks(&Target::Node(node.number)))?;
    stragglers::recheck_node(state, peer, now).map_err(|refusal| match refusal {
        Refusal::Expired => denied(Reason::AgentExpired, "the agent's SVID has expired"),
        other => denied(Reason::AgentNotActive, other.to_string()),
    })?;
    // Under a root that an operator appended, anybody could copy a serial; only our own roots give a node number.
    let is_current = (peer.stamp().node == node.number || import::vouches_for(state, peer))
        && match node.key {
            Some(key) => peer.public_key().map(Fingerprint::of) == Some(key),
            None => [Some(node.svid), node.next_svid]
                .iter()
                .flatten()
                .any(|svid| peer.name() == CredentialName::Serial(svid.serial)),
        };
    let superseded = || denied(Reason::AgentNotActive, "the agent's SVID was superseded");
    if is_current { Ok(node.clone()) } else { Err(import::awaits_import(state, peer).unwrap_or_else(superseded)) }
}

pub fn check_standing(node: &Node, revoked: bool) -> Result<(), Status> {
    match node.standing {
        Standing::Banned => Err(denied(Reason::AgentBanned, "the node is banned")),
        Standing::Evicted { .. } => Err(denied(Reason::AgentNotAttested, "the node was evicted")),
        Standing::Active if revoked => Err(denied(Reason::Unknown, "the node is revoked")),
        Standing::Active => Ok(()),
    }
}
