//! The TOML file that `apply` reads and `export` writes.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use bonafide_core::{
    Attributes, Bundle, IdPrefix, Selector, SpiffeId, TrustDomain, key::Fingerprint, pem, template::IdPattern, time,
};
use bonafide_policy::Policy;
use bonafide_proto::{
    convert::{parse_all, strings},
    v1::{
        self,
        declaration::Item,
        edge_limits::{Attribute, Grant},
        edge_source,
    },
};
use bonafide_runtime::{
    config::{Document, Span},
    files,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use toml::Spanned;

use crate::{
    commands::{
        entry::Profile,
        federation::source::{self, parse_bundle, read_bundle},
    },
    output::moment,
};

const MAX_FILE_MIB: u64 = 128;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    /// Gives an identity to the workloads that match
    #[serde(skip_serializing_if = "Vec::is_empty")]
    entry: Vec<Spanned<Entry>>,
    /// Trusts a foreign domain, one way
    #[serde(skip_serializing_if = "Vec::is_empty")]
    edge: Vec<Spanned<Edge>>,
    /// Says who may do what at one audience
    #[serde(skip_serializing_if = "Vec::is_empty")]
    policy: Vec<Spanned<PolicySource>>,
}

pub fn read(path: &Path) -> anyhow::Result<Vec<v1::Declaration>> {
    fn declare<T>(
        tables: Vec<Spanned<T>>,
        document: &Document<'_>,
        item: impl Fn(T) -> anyhow::Result<Item>,
    ) -> impl Iterator<Item = anyhow::Result<v1::Declaration>> {
        tables.into_iter().map(move |table| {
            let line = document.line_at(table.span().start);
            let item = item(table.into_inner()).with_context(|| document.place(line))?;
            Ok(v1::Declaration { item: Some(item), line: line as u64 })
        })
    }
    let document = Document::new(path, files::read_long_text(path, MAX_FILE_MIB)?);
    let (File { entry, edge, policy }, directory) = (document.parse()?, path.parent().unwrap_or(path));
    declare(entry, &document, |entry| entry.into_wire().map(Item::Entry))
        .chain(declare(edge, &document, |edge| edge.into_wire(directory).map(Item::Edge)))
        .chain(declare(policy, &document, |policy| policy.into_wire(directory).map(Item::Policy)))
        .collect()
}

impl File {
    pub fn of(declarations: impl IntoIterator<Item = v1::Declaration>) -> anyhow::Result<Self> {
        let mut file = Self::default();
        for declaration in declarations {
            match declaration.item.context("the server holds a kind of item that this release doesn't know")? {
                Item::Entry(entry) => file.entry.push(Spanned::new(0..0, Entry::of(entry)?)),
                Item::Edge(edge) => file.edge.push(Spanned::new(0..0, Edge::of(edge)?)),
                Item::Policy(v1::SetPolicyRequest { audience, text, shadow }) => {
                    file.policy
                        .push(Spanned::new(0..0, PolicySource { audience, shadow, file: None, text: Some(text) }));
                }
            }
        }
        Ok(file)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Like [`Span`], but as long as anything that SPIRE's API can store.
struct Length(Duration);

impl Serialize for Length {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&Span(self.0))
    }
}

impl<'de> Deserialize<'de> for Length {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let duration = humantime::parse_duration(&String::deserialize(deserializer)?);
        duration.map(Self).map_err(|error| D::Error::custom(format!("{error}; a duration reads like 90s, 15m or 1h")))
    }
}

/// RFC 3339 in UTC, or seconds since 1970 for what that can't say.
struct Moment(i64);

fn parse_moment(text: &str) -> Option<i64> {
    Some(time::seconds(humantime::parse_rfc3339(text).ok()?.duration_since(std::time::UNIX_EPOCH).ok()?))
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = moment(self.0);
        if parse_moment(&text) == Some(self.0) { text.serialize(serializer) } else { self.0.serialize(serializer) }
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let unix = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => parse_moment(&text),
            toml::Value::Datetime(moment) => parse_moment(&moment.to_string()),
            other => other.as_integer(),
        };
        unix.map(Self).ok_or_else(|| D::Error::custom("a time reads like 2030-01-31T12:00:00Z"))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    /// The SPIFFE ID, or a template
    id: IdPattern,
    /// The node or alias on which the workload runs
    parent: SpiffeId,
    /// What a process must have, all of it, such as `unix:uid:1000`
    selectors: Vec<Selector>,
    /// A name for the entry itself [default: a new one, or that of the entry with this ID, parent and selectors]
    #[serde(default, skip_serializing_if = "is_default")]
    entry_id: String,
    /// The foreign domains whose bundles the workload gets
    #[serde(default, skip_serializing_if = "is_default")]
    federates_with: Vec<TrustDomain>,
    /// The JWT audiences that it may ask for [default: any]
    #[serde(default, skip_serializing_if = "is_default")]
    audiences: Vec<String>,
    /// The audiences whose calls it receives, and whose policies its node gets
    #[serde(default, skip_serializing_if = "is_default")]
    serves: Vec<String>,
    /// DNS names for its X.509-SVID
    #[serde(default, skip_serializing_if = "is_default")]
    dns_names: Vec<String>,
    /// Tells a workload with several identities what this one is for
    #[serde(default, skip_serializing_if = "is_default")]
    hint: String,
    /// The highest comes first among a workload's identities [default: 0]
    #[serde(default, skip_serializing_if = "is_default")]
    priority: i32,
    /// The kinds of SVID that it may get [default: both]
    profiles: Option<Vec<Profile>>,
    /// Lifetime of its X.509-SVIDs [default: the server's]
    x509_ttl: Option<Length>,
    /// Lifetime of its JWT-SVIDs [default: the server's]
    jwt_ttl: Option<Length>,
    /// When it ends, such as `"2030-01-31T12:00:00Z"`. An entry that has expired is not created [default: never]
    expires_at: Option<Moment>,
    /// Its holder may administer the server
    #[serde(default, skip_serializing_if = "is_default")]
    admin: bool,
    /// Each JWT-SVID has its own `jti`, and is never cached
    #[serde(default, skip_serializing_if = "is_default")]
    unique_jwt: bool,
    /// Sign its X.509-SVID only when a workload asks
    #[serde(default, skip_serializing_if = "is_default")]
    no_prefetch: bool,
    /// Kept for SPIRE's API
    #[serde(default, skip_serializing_if = "is_default")]
    downstream: bool,
    /// Kept for SPIRE's API
    #[serde(default, skip_serializing_if = "is_default")]
    store_svid: bool,
    /// Facts that its SVIDs carry, such as `{ tenant = "acme" }`
    #[serde(default, skip_serializing_if = "is_default")]
    attributes: Attributes,
}

impl Entry {
    fn into_wire(self) -> anyhow::Result<v1::Entry> {
        let seconds = |length: Option<Length>| {
            let checked = |Length(length)| u32::try_from(length.as_secs()).ok().filter(|seconds| *seconds > 0);
            length.map_or(Some(0), checked).context("a lifetime is 1 to 2147483647 seconds")
        };
        let lacks = |profile| self.profiles.as_ref().is_some_and(|allowed| !allowed.contains(&profile));
        Ok(v1::Entry {
            disable_x509: lacks(Profile::X509),
            disable_jwt: lacks(Profile::Jwt),
            id: self.entry_id,
            spiffe_id: self.id.to_string(),
            parent: self.parent.to_string(),
            selectors: strings(&self.selectors),
            x509_ttl: seconds(self.x509_ttl)?,
            jwt_ttl: seconds(self.jwt_ttl)?,
            federates_with: strings(&self.federates_with),
            dns_names: self.dns_names,
            hint: self.hint,
            expires_at: self.expires_at.map_or(0, |at| at.0),
            admin: self.admin,
            downstream: self.downstream,
            store_svid: self.store_svid,
            disable_prefetch: self.no_prefetch,
            unique_jwt: self.unique_jwt,
            audiences: self.audiences,
            serves: self.serves,
            priority: self.priority,
            attributes: self.attributes,
            ..v1::Entry::default()
        })
    }

    fn of(entry: v1::Entry) -> anyhow::Result<Self> {
        let length = |seconds: u32| (seconds != 0).then(|| Length(Duration::from_secs(seconds.into())));
        let only = if entry.disable_x509 { Profile::Jwt } else { Profile::X509 };
        Ok(Self {
            id: entry.spiffe_id.parse()?,
            parent: entry.parent.parse()?,
            selectors: parse_all("selector", &entry.selectors)?,
            entry_id: entry.id,
            federates_with: parse_all("trust domain", &entry.federates_with)?,
            audiences: entry.audiences,
            serves: entry.serves,
            dns_names: entry.dns_names,
            hint: entry.hint,
            priority: entry.priority,
            profiles: (entry.disable_x509 || entry.disable_jwt).then(|| vec![only]),
            x509_ttl: length(entry.x509_ttl),
            jwt_ttl: length(entry.jwt_ttl),
            expires_at: (entry.expires_at != 0).then_some(Moment(entry.expires_at)),
            admin: entry.admin,
            unique_jwt: entry.unique_jwt,
            no_prefetch: entry.disable_prefetch,
            downstream: entry.downstream,
            store_svid: entry.store_svid,
            attributes: entry.attributes,
        })
    }
}

/// A SPIFFE bundle over several lines, so that a diff shows which key changed.
fn in_lines(bundle: v1::Bundle) -> anyhow::Result<String> {
    Ok(format!("{:#}\n", serde_json::from_str::<serde_json::Value>(&Bundle::try_from(bundle)?.to_json())?))
}

/// Each name with its values.
type Lists = BTreeMap<String, Vec<String>>;

fn pairs(lists: Lists) -> impl Iterator<Item = (String, String)> {
    lists.into_iter().flat_map(|(name, values)| values.into_iter().map(move |value| (name.clone(), value)))
}

fn lists(pairs: impl Iterator<Item = (String, String)>) -> Lists {
    let mut lists = Lists::new();
    pairs.for_each(|(name, value)| lists.entry(name).or_default().push(value));
    lists
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Assignment {
    /// The IDs that get the attribute
    prefix: IdPrefix,
    /// The attribute's name
    name: String,
    /// Its value
    value: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Edge {
    /// The foreign domain
    trust_domain: TrustDomain,
    /// Its bundle endpoint [default: none; the bundle is set by hand]
    url: Option<String>,
    /// Required with a `url`: how that endpoint is authenticated
    profile: Option<source::Profile>,
    /// For `https_spiffe`, the endpoint's SPIFFE ID [default: spiffe://TD/spire/server]
    endpoint_id: Option<SpiffeId>,
    /// The partner's continuity key [default: the pin that the edge has learned]
    pin: Option<Fingerprint>,
    /// For `https_web`, PEM roots [default: the system's]
    web_ca: Option<String>,
    /// A SPIFFE bundle or PEM roots. With a `url`, it is only used to start from [default: the stored one]
    bundle: Option<String>,
    /// The same from a file, relative to this one
    #[serde(skip_serializing)]
    bundle_file: Option<String>,
    /// The ID prefixes that it admits
    allow: Vec<IdPrefix>,
    /// Its tokens validate for any audience, as under SPIRE
    #[serde(default, skip_serializing_if = "is_default")]
    any_audience: bool,
    /// The age past which trust in it is stale [default: the server's]
    revocation_bound: Option<Length>,
    /// The age past which trust in it has expired [default: the server's]
    max_stale: Option<Length>,
    /// The longest lifetime that is accepted from it [default: the server's]
    max_svid_ttl: Option<Length>,
    /// When a bundle that is set by hand stops being trusted [default: when its keys run out]
    expires_at: Option<Moment>,
    /// Each audience with its actions, such as `{ reports-api = ["ReportRead"] }`
    #[serde(default, skip_serializing_if = "is_default")]
    grants: Lists,
    /// Each attribute with the values that the partner may assert
    #[serde(default, skip_serializing_if = "is_default")]
    allow_attributes: Lists,
    /// An attribute that we give to the partner's IDs
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    assign_attributes: Vec<Assignment>,
}

impl Edge {
    fn source(&self) -> anyhow::Result<Option<v1::EdgeSource>> {
        let profile = match (&self.url, self.profile, &self.endpoint_id, &self.web_ca) {
            (None, None, None, None) if self.pin.is_none() => return Ok(None),
            (None, ..) => bail!("profile, endpoint_id, web_ca and pin need a url"),
            (_, None, ..) => bail!(r#"url needs profile = "https_spiffe" or "https_web""#),
            (_, Some(source::Profile::HttpsSpiffe), id, None) => {
                edge_source::Profile::HttpsSpiffe(id.clone().unwrap_or(self.trust_domain.server_id()).to_string())
            }
            (_, Some(source::Profile::HttpsWeb), None, roots) => {
                let roots =
                    roots.as_ref().map(|text| pem::certificates(text.as_bytes())).transpose().context("web_ca")?;
                let roots = roots.into_iter().flatten().map(|der| der.to_vec()).collect();
                edge_source::Profile::HttpsWeb(edge_source::Web { roots })
            }
            _ => bail!("endpoint_id is for https_spiffe, and web_ca for https_web"),
        };
        let (url, pin) =
            (self.url.clone().unwrap_or_default(), self.pin.map(|pin| pin.to_string()).unwrap_or_default());
        Ok(Some(v1::EdgeSource { url, profile: Some(profile), pin }))
    }

    fn into_wire(self, directory: &Path) -> anyhow::Result<v1::SetEdgeRequest> {
        let source = self.source()?;
        let bundle = match (self.bundle, self.bundle_file) {
            (Some(_), Some(_)) => bail!("an edge has a bundle or a bundle_file, not both"),
            (Some(text), None) => Some(parse_bundle(text.as_bytes()).context("can't use its bundle")?),
            (None, file) => file.map(|file| read_bundle(&directory.join(file))).transpose()?,
        };
        let allowed = |(name, value)| Attribute { name, value, prefix: String::new() };
        let assigned = |Assignment { prefix, name, value }| Attribute { name, value, prefix: prefix.to_string() };
        let limits = v1::EdgeLimits {
            allow: strings(&self.allow),
            grants: pairs(self.grants).map(|(audience, action)| Grant { audience, action }).collect(),
            any_audience: self.any_audience,
            allowed_attributes: pairs(self.allow_attributes).map(allowed).collect(),
            assigned_attributes: self.assign_attributes.into_iter().map(assigned).collect(),
        };
        let millis = |length: Option<Length>| length.map(|length| time::millis(length.0));
        let edge = v1::Edge {
            trust_domain: self.trust_domain.to_string(),
            source,
            limits: Some(limits),
            revocation_bound_ms: millis(self.revocation_bound),
            max_stale_ms: millis(self.max_stale),
            max_svid_ttl_ms: millis(self.max_svid_ttl),
            expires_at: self.expires_at.map(|at| at.0),
            ..v1::Edge::default()
        };
        Ok(v1::SetEdgeRequest { edge: Some(edge), bundle })
    }

    fn of(v1::SetEdgeRequest { edge, bundle }: v1::SetEdgeRequest) -> anyhow::Result<Self> {
        let edge = edge.unwrap_or_default();
        let (limits, source) = (edge.limits.unwrap_or_default(), edge.source.unwrap_or_default());
        let (profile, endpoint_id, web_ca) = match source.profile {
            Some(edge_source::Profile::HttpsSpiffe(id)) => {
                (Some(source::Profile::HttpsSpiffe), Some(id.parse()?), None)
            }
            Some(edge_source::Profile::HttpsWeb(web)) => {
                let roots = web.roots.into_iter().map(|der| v1::bundle::Root { der, ..Default::default() }).collect();
                let roots = Bundle::try_from(v1::Bundle { roots, ..v1::Bundle::default() })?.x509_pem();
                (Some(source::Profile::HttpsWeb), None, Some(roots).filter(|roots| !roots.is_empty()))
            }
            None => (None, None, None),
        };
        let length = |millis: Option<u64>| millis.map(|millis| Length(Duration::from_millis(millis)));
        let assigned =
            |Attribute { name, value, prefix }| anyhow::Ok(Assignment { prefix: prefix.parse()?, name, value });
        Ok(Self {
            trust_domain: edge.trust_domain.parse()?,
            url: profile.map(|_| source.url),
            profile,
            endpoint_id,
            pin: (!source.pin.is_empty()).then(|| source.pin.parse()).transpose()?,
            web_ca,
            bundle: bundle.map(in_lines).transpose()?,
            bundle_file: None,
            allow: parse_all("ID prefix", &limits.allow)?,
            any_audience: limits.any_audience,
            revocation_bound: length(edge.revocation_bound_ms),
            max_stale: length(edge.max_stale_ms),
            max_svid_ttl: length(edge.max_svid_ttl_ms),
            expires_at: edge.expires_at.map(Moment),
            grants: lists(limits.grants.into_iter().map(|grant| (grant.audience, grant.action))),
            allow_attributes: lists(limits.allowed_attributes.into_iter().map(|one| (one.name, one.value))),
            assign_attributes: limits.assigned_attributes.into_iter().map(assigned).collect::<Result<_, _>>()?,
        })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicySource {
    /// The audience whose calls it decides
    audience: String,
    /// This is the shadow version, which is a table of its own
    #[serde(default, skip_serializing_if = "is_default")]
    shadow: bool,
    /// The Cedar policy's file, relative to this one
    #[serde(skip_serializing)]
    file: Option<String>,
    /// The policy itself, in place of `file`. A changed text becomes a new version
    text: Option<String>,
}

impl PolicySource {
    fn into_wire(self, directory: &Path) -> anyhow::Result<v1::SetPolicyRequest> {
        ensure!(self.text.is_some() != self.file.is_some(), "a policy has either a text or a file");
        let from_file = self.file.map(|file| files::read_text(&directory.join(file))).transpose()?;
        let text = Policy::normalize(&from_file.or(self.text).unwrap_or_default())?;
        Ok(v1::SetPolicyRequest { audience: self.audience, text, shadow: self.shadow })
    }
}
