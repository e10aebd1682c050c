//! Asking Cedar about one call.

use std::{
    collections::{HashMap, HashSet},
    sync::LazyLock,
};

use bonafide_core::{Attributes, Peer, SpiffeId};
use cedar_policy::{
    Authorizer, Context, Decision, Entities, Entity, EntityId, EntityTypeName, EntityUid, PolicyId, PolicySet, Request,
    RestrictedExpression,
};

use crate::{Call, Policy, compile::annotation};

/// The attribute that names a caller's tenant.
pub const TENANT: &str = "tenant";

/// A caller as a policy sees it. A decision takes a [`Peer`] instead; this alone serves to test a policy.
#[derive(Debug, Clone, Copy)]
pub struct Principal<'a> {
    pub id: &'a SpiffeId,
    pub attributes: &'a Attributes,
}

impl<'a> From<&'a Peer> for Principal<'a> {
    fn from(peer: &'a Peer) -> Self {
        Self { id: peer.id(), attributes: peer.attributes() }
    }
}

/// A policy's answer. A rule is named by its `@id`, or else as `policyN`, counting from 0.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Permitted {
        rule: String,
    },
    Forbidden {
        rule: String,
    },
    NotPermitted,
    /// Cedar skips a rule that fails, so a failing `forbid` would allow. Here any failure denies.
    Failed {
        error: String,
    },
}

type Failure = Box<dyn std::error::Error>;

static TYPES: LazyLock<Option<[EntityTypeName; 3]>> =
    LazyLock::new(|| Some(["Workload".parse().ok()?, "Action".parse().ok()?, "Resource".parse().ok()?]));
static AUTHORIZER: LazyLock<Authorizer> = LazyLock::new(Authorizer::new);

fn string(text: &str) -> RestrictedExpression {
    RestrictedExpression::new_string(text.into())
}

fn entity<'a>(
    uid: EntityUid,
    fields: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    tags: &Attributes,
) -> Result<Entity, Failure> {
    let fields: HashMap<_, _> =
        fields.into_iter().filter_map(|(name, value)| Some((name.into(), string(value?)))).collect();
    Ok(Entity::new_with_tags(
        uid,
        fields,
        HashSet::new(),
        tags.iter().map(|(name, value)| (name.clone(), string(value))),
    )?)
}

fn inputs(principal: Principal<'_>, call: &Call) -> Result<(Request, Entities), Failure> {
    let [workload, action, resource] = TYPES.as_ref().ok_or("the entity types are not valid")?;
    let uid = |kind: &EntityTypeName, id: &str| EntityUid::from_type_name_and_id(kind.clone(), EntityId::new(id));
    let (caller, target) = (uid(workload, principal.id.as_str()), uid(resource, ""));
    let (domain, path) = principal.id.parts();
    let tenant = principal.attributes.get(TENANT).map(String::as_str);
    let fields =
        [("id", Some(principal.id.as_str())), ("trust_domain", Some(domain)), ("path", Some(path)), (TENANT, tenant)];
    let entities = [
        entity(caller.clone(), fields, principal.attributes)?,
        entity(target.clone(), [(TENANT, call.resource.tenant.as_deref())], &call.resource.attributes)?,
    ];
    let context = Context::from_pairs([("audience".into(), string(&call.audience))])?;
    Ok((
        Request::new(caller, uid(action, &call.action), target, context, None)?,
        Entities::from_entities(entities, None)?,
    ))
}

fn name_of(set: &PolicySet, id: &PolicyId) -> String {
    set.policy(id).and_then(|rule| annotation(rule, "id")).map_or_else(|| id.to_string(), String::from)
}

impl Policy {
    pub fn evaluate(&self, principal: Principal<'_>, call: &Call) -> Verdict {
        let (request, entities) = match inputs(principal, call) {
            Ok(inputs) => inputs,
            Err(error) => return Verdict::Failed { error: error.to_string() },
        };
        let mut verdict = Verdict::NotPermitted;
        let sets = self.by_caller.get(principal.id.as_str()).into_iter().chain([&self.for_anyone]);
        for set in sets.filter(|set| !set.is_empty()) {
            let response = AUTHORIZER.is_authorized(&request, set, &entities);
            if let Some(cedar_policy::AuthorizationError::PolicyEvaluationError(failure)) =
                response.diagnostics().errors().next()
            {
                return Verdict::Failed {
                    error: format!("rule {}: {:.300}", name_of(set, failure.policy_id()), failure.inner().to_string()),
                };
            }
            // Cedar's order among several is not fixed, and a reason should not flicker.
            let Some(rule) = response.diagnostics().reason().map(|id| name_of(set, id)).min() else { continue };
            match response.decision() {
                Decision::Deny => return Verdict::Forbidden { rule },
                Decision::Allow if verdict == Verdict::NotPermitted => verdict = Verdict::Permitted { rule },
                Decision::Allow => {}
            }
        }
        verdict
    }
}
