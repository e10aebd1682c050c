//! Where an edge's trust comes from: an offer, plain flags, or a bundle alone.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use bonafide_core::{Bundle, SpiffeId, TrustDomain, X509Authority, key::Fingerprint, pem, x509::Leaf};
use bonafide_proto::v1::{self, edge_source};
use bonafide_runtime::{config::Usage, files};
use serde::{Deserialize, Serialize};

const OFFER_VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Profile {
    HttpsSpiffe,
    HttpsWeb,
}

/// What `federation offer` prints and `--offer` reads.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    bonafide_offer: u32,
    trust_domain: TrustDomain,
    url: String,
    profile: Profile,
    endpoint_id: Option<SpiffeId>,
    pub continuity_key: Fingerprint,
    /// For review. Only the continuity key is pinned: it vouches for these, and for those that follow them.
    roots: Vec<Fingerprint>,
}

impl TryFrom<v1::Offer> for Offer {
    type Error = anyhow::Error;

    fn try_from(offer: v1::Offer) -> anyhow::Result<Self> {
        let source = offer.source.unwrap_or_default();
        let (profile, endpoint_id) = match source.profile {
            Some(edge_source::Profile::HttpsSpiffe(id)) => (Profile::HttpsSpiffe, Some(id.parse()?)),
            _ => (Profile::HttpsWeb, None),
        };
        Ok(Self {
            bonafide_offer: OFFER_VERSION,
            trust_domain: offer.trust_domain.parse()?,
            url: source.url,
            profile,
            endpoint_id,
            continuity_key: source.pin.parse()?,
            roots: offer.bundle.unwrap_or_default().roots.iter().map(|root| Fingerprint::of(&root.der)).collect(),
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Where its trust comes from")]
pub struct SourceArgs {
    /// What the partner's `federation offer` printed
    #[arg(long, value_name = "FILE", conflicts_with_all = ["profile", "endpoint_id", "bundle", "web_ca"])]
    offer: Option<PathBuf>,
    /// The continuity key that the partner told you. An offer with another is refused
    #[arg(long, value_name = "FINGERPRINT")]
    pin: Option<Fingerprint>,
    /// The bundle endpoint. With --offer, in place of the offer's
    #[arg(long, value_name = "URL")]
    url: Option<String>,
    /// How the endpoint is authenticated. Required with --url
    #[arg(long, requires = "url")]
    profile: Option<Profile>,
    /// For https_spiffe: the endpoint's own ID [default: spiffe://TD/spire/server]
    #[arg(long, value_name = "SPIFFE-ID", requires = "url")]
    endpoint_id: Option<SpiffeId>,
    /// For https_web: PEM roots to use in place of the system's
    #[arg(long, value_name = "FILE", requires = "url")]
    web_ca: Option<PathBuf>,
    /// A SPIFFE bundle or PEM roots: to start from, or without --url the whole of its trust
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

pub fn parse_bundle(contents: &[u8]) -> anyhow::Result<v1::Bundle> {
    if contents.trim_ascii_start().starts_with(b"{") {
        let bundle = Bundle::from_json(contents)?;
        let listed: serde_json::Value = serde_json::from_slice(contents)?;
        let all_skipped = bundle.fingerprints().next().is_none() && listed["keys"].get(0).is_some();
        ensure!(
            !all_skipped,
            "none of its keys has the use x509-svid or jwt-svid; a plain JWK set is no SPIFFE bundle"
        );
        return Ok((&bundle).into());
    }
    let certificates = pem::certificates(contents)?;
    ensure!(
        certificates.iter().all(|der| Leaf::parse(der).is_err()),
        "it holds a workload's SVID, which is not a root"
    );
    let roots = certificates.into_iter().map(|der| X509Authority::new(der.to_vec(), false));
    Ok((&Bundle { x509_authorities: roots.collect::<Result<_, _>>()?, ..Bundle::default() }).into())
}

pub fn read_bundle(path: &Path) -> anyhow::Result<v1::Bundle> {
    parse_bundle(&files::read(path)?).with_context(|| format!("can't use {} as a bundle", path.display()))
}

fn read_offer(path: &Path) -> anyhow::Result<Offer> {
    let not_an_offer = || format!("{} is not what `bonafide federation offer` prints", path.display());
    let json: serde_json::Value = serde_json::from_slice(&files::read(path)?).with_context(not_an_offer)?;
    if let Some(version) = json["bonafide_offer"].as_u64().filter(|version| *version != u64::from(OFFER_VERSION)) {
        bail!("the offer has version {version}, and this release reads version {OFFER_VERSION}");
    }
    serde_json::from_value(json).with_context(not_an_offer)
}

/// An edge with no limits yet.
pub struct NewEdge {
    pub edge: v1::Edge,
    /// To start from.
    pub bundle: Option<v1::Bundle>,
    pub offered_roots: Vec<Fingerprint>,
}

impl SourceArgs {
    pub fn read(mut self, domain: Option<TrustDomain>) -> anyhow::Result<NewEdge> {
        let (domain, bundle, offered_roots) = if let Some(path) = &self.offer {
            let offer = read_offer(path)?;
            ensure!(
                domain.is_none_or(|domain| domain == offer.trust_domain),
                "the offer is from {}",
                offer.trust_domain
            );
            let key = offer.continuity_key;
            ensure!(
                self.pin.is_none_or(|pin| pin == key),
                "the offer's continuity key is {key}, not the one given to --pin"
            );
            (self.pin, self.profile, self.endpoint_id) = (Some(key), Some(offer.profile), offer.endpoint_id);
            self.url.get_or_insert(offer.url);
            (offer.trust_domain, None, offer.roots)
        } else {
            (
                domain.context(Usage("name the trust domain".into()))?,
                self.bundle.as_deref().map(read_bundle).transpose()?,
                Vec::new(),
            )
        };
        let source = self.source(&domain)?;
        if source.is_none() && bundle.is_none() {
            bail!(Usage("pass --offer, or --url and --profile, or --bundle".into()));
        }
        let edge = v1::Edge { trust_domain: domain.to_string(), source, ..v1::Edge::default() };
        Ok(NewEdge { edge, bundle, offered_roots })
    }

    fn source(self, domain: &TrustDomain) -> anyhow::Result<Option<v1::EdgeSource>> {
        let usage = |message: &str| Err(Usage(message.into()).into());
        let Some(url) = self.url else {
            return if self.pin.is_some() { usage("--pin needs --offer or --url") } else { Ok(None) };
        };
        let profile = match (self.profile, self.endpoint_id, self.web_ca) {
            (Some(Profile::HttpsSpiffe), id, None) => {
                edge_source::Profile::HttpsSpiffe(id.unwrap_or_else(|| domain.server_id()).to_string())
            }
            (Some(Profile::HttpsWeb), None, path) => {
                let roots = path.as_deref().map(read_bundle).transpose()?.unwrap_or_default().roots;
                edge_source::Profile::HttpsWeb(edge_source::Web {
                    roots: roots.into_iter().map(|root| root.der).collect(),
                })
            }
            (None, ..) => return usage("--url needs --profile https_spiffe or --profile https_web"),
            _ => return usage("--endpoint-id is for https_spiffe, and --web-ca for https_web"),
        };
        Ok(Some(v1::EdgeSource {
            url,
            profile: Some(profile),
            pin: self.pin.map(|pin| pin.to_string()).unwrap_or_default(),
        }))
    }
}
