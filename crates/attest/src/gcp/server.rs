//! Checks an identity token.

use anyhow::{bail, ensure};
use bonafide_core::{jws, time::CLOCK_SKEW_SECONDS};
use bonafide_tls::clock;
use serde::Deserialize;
use tonic::Status;

use super::{
    ASKS_FOR_CHALLENGE, NAME, audience,
    compute::{Compute, ComputeOptions},
    keys::Keys,
};
use crate::{
    Attempt, Attested, Proof, Verifier,
    verifier::{challenge, unusable, yes},
    web::{self, Endpoint},
};

const SPIRE_AUDIENCE: &str = "spire-gcp-node-attestor";
const ISSUER: &str = "https://accounts.google.com";
const KEYS_URL: &str = "https://www.googleapis.com/oauth2/v3/certs";

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The IDs of the projects whose instances may join
    projects: Vec<String>,
    /// Let a node that answers a new challenge join again without `node reopen` [default: true]
    #[serde(default = "yes")]
    rejoin: bool,
    /// Admit SPIRE's agent, whose evidence could be replayed, once for each node [default: true]
    #[serde(default = "yes")]
    spire_agents: bool,
    /// Google's public keys [default: `https://www.googleapis.com/oauth2/v3/certs`]
    keys_url: Option<Endpoint>,
    /// Adds selectors for tags, labels and metadata. It needs `compute.instances.get`
    compute: Option<ComputeOptions>,
}

pub struct Attestor {
    options: Options,
    keys: Keys,
    compute: Option<Compute>,
}

#[derive(Deserialize)]
struct Claims {
    iss: String,
    aud: String,
    iat: i64,
    exp: i64,
    email: Option<String>,
    google: Option<Google>,
}

#[derive(Deserialize)]
struct Google {
    compute_engine: Option<Machine>,
}

#[derive(Deserialize)]
pub(super) struct Machine {
    pub project_id: String,
    pub zone: String,
    pub instance_id: String,
    pub instance_name: String,
}

impl Attestor {
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        ensure!(!options.projects.is_empty(), "projects must name at least one project");
        if let Some(project) = options.projects.iter().find(|project| project.contains(':')) {
            bail!("the project {project:?} is scoped to a domain, and a node's SPIFFE ID can't hold its colon");
        }
        let client = web::client()?;
        let compute = options.compute.as_ref().map(|compute| Compute::new(compute, client.clone())).transpose()?;
        Ok(Self {
            keys: Keys::new(client, web::url_or(&options.keys_url, KEYS_URL)),
            compute,
            options: options.clone(),
        })
    }

    async fn claims(&self, token: &[u8], audience: &str) -> Result<Claims, Status> {
        let token = str::from_utf8(token).map_err(|_| unusable(NAME, "it is not text"))?;
        let token = jws::Unverified::parse(token.trim()).map_err(|why| unusable(NAME, why))?;
        let key_id = token.header.kid.as_deref().filter(|_| token.header.alg == "RS256");
        let key_id = key_id.ok_or_else(|| unusable(NAME, "a token is signed with RS256, and names its key"))?;
        if !token.is_signed_by(&self.keys.named(key_id).await?) {
            return Err(Status::permission_denied("the token's signature is not Google's"));
        }
        let claims: Claims =
            serde_json::from_slice(&token.payload).map_err(|_| unusable(NAME, "a claim is missing"))?;
        let now = clock::now().unix();
        let fault = if claims.iss != ISSUER {
            "has another issuer"
        } else if claims.aud != audience {
            "is for another audience"
        } else if claims.exp <= now {
            "has expired"
        } else if claims.iat > now + CLOCK_SKEW_SECONDS {
            "is not valid yet"
        } else {
            return Ok(claims);
        };
        Err(Status::permission_denied(format!("the token {fault}")))
    }
}

#[tonic::async_trait]
impl Verifier for Attestor {
    async fn verify(&self, attempt: Attempt<'_>) -> Result<Attested, Status> {
        let is_fresh = attempt.payload == ASKS_FOR_CHALLENGE;
        let proof = Proof::of_cloud(is_fresh, self.options.rejoin, self.options.spire_agents)?;
        let claims = if is_fresh {
            let challenge = challenge()?;
            let token = attempt.node.ask(challenge.clone().into()).await?;
            self.claims(&token, &audience(&attempt.joining, challenge.as_bytes())).await?
        } else {
            self.claims(attempt.payload, SPIRE_AUDIENCE).await?
        };
        // Whoever may act as any service account can have Google sign a token, but not one with these claims.
        let machine = claims.google.and_then(|google| google.compute_engine);
        let machine = machine.ok_or_else(|| Status::permission_denied("the token names no instance"))?;
        let Machine { project_id, zone, instance_id, instance_name } = &machine;
        if !self.options.projects.contains(project_id) {
            return Err(Status::permission_denied(format!("the project {project_id:?} is not in the allow-list")));
        }
        let mut values =
            vec![format!("project-id:{project_id}"), format!("zone:{zone}"), format!("instance-name:{instance_name}")];
        values.extend(claims.email.map(|email| format!("sa:{email}")));
        if let Some(compute) = &self.compute {
            values.extend(compute.facts(&machine, attempt.from).await?);
        }
        Attested::new(NAME, &attempt.joining.domain, &[project_id, instance_id], values, proof)
    }
}
