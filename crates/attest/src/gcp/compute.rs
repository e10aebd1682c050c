//! What the Compute Engine API says of an instance: its tags, service accounts, labels and metadata.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use anyhow::{Context, anyhow};
use aws_lc_rs::{
    rand::SystemRandom,
    signature::{RSA_PKCS1_SHA256, RsaKeyPair},
};
use bonafide_core::{Selector, jws, pem};
use bonafide_runtime::files;
use bonafide_tls::clock;
use reqwest::{Client, Method, RequestBuilder};
use serde::Deserialize;
use serde_json::json;
use tonic::Status;

use super::{NAME, server::Machine};
use crate::{
    Allowance, Metadata,
    access_token::AccessToken,
    quota::Quota,
    web::{self, Endpoint},
};

const SCOPE: &str = "https://www.googleapis.com/auth/compute.readonly";
const TOKEN_PATH: &str = "/computeMetadata/v1/instance/service-accounts/default/token";

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ComputeOptions {
    /// The instance's labels that become selectors
    #[serde(default)]
    label_keys: Vec<String>,
    /// The instance's metadata that becomes selectors
    #[serde(default)]
    metadata_keys: Vec<String>,
    /// The JSON key with which to call [default: call as the server's own instance]
    service_account_file: Option<PathBuf>,
    /// The server's own metadata service [default: `http://169.254.169.254`]
    metadata_url: Option<String>,
    /// The Compute Engine API [default: `https://compute.googleapis.com`]
    url: Option<Endpoint>,
}

pub struct Compute {
    options: ComputeOptions,
    client: Client,
    metadata: Metadata,
    token: AccessToken,
    allowance: Allowance,
    quota: Quota,
}

#[derive(Deserialize)]
struct KeyFile {
    client_email: String,
    private_key: String,
    token_uri: Endpoint,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instance {
    id: String,
    tags: Option<Items<String>>,
    metadata: Option<Items<Pair>>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    service_accounts: Vec<Account>,
}

#[derive(Deserialize)]
struct Items<T> {
    #[serde(default = "Vec::new")]
    items: Vec<T>,
}

#[derive(Deserialize)]
struct Pair {
    key: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
struct Account {
    email: String,
}

impl Compute {
    pub fn new(options: &ComputeOptions, client: Client) -> anyhow::Result<Self> {
        let (options, metadata) = (options.clone(), Metadata::at(options.metadata_url.as_deref())?);
        let compute = Self {
            options,
            client,
            metadata,
            token: AccessToken::default(),
            allowance: Allowance::default(),
            quota: Quota::default(),
        };
        compute.token_request().map(drop)?;
        Ok(compute)
    }

    /// The key file is read each time, so that it can be replaced.
    fn token_request(&self) -> anyhow::Result<RequestBuilder> {
        let Some(path) = &self.options.service_account_file else {
            return Ok(self.metadata.request(Method::GET, TOKEN_PATH).header("Metadata-Flavor", "Google"));
        };
        let unusable = || format!("{} is not a service account's JSON key", path.display());
        let file: KeyFile = serde_json::from_str(&files::read_text(path)?).ok().with_context(unusable)?;
        let der = pem::private_key(file.private_key.as_bytes()).with_context(unusable)?;
        let key = RsaKeyPair::from_pkcs8(der.secret_der()).ok().with_context(unusable)?;
        let (now, url) = (clock::now().unix(), file.token_uri.0);
        let claims = json!({ "iss": file.client_email, "scope": SCOPE, "aud": url, "iat": now, "exp": now + 600 });
        let signed = format!("{}.{}", jws::encode(r#"{"alg":"RS256","typ":"JWT"}"#), jws::encode(claims.to_string()));
        let mut signature = vec![0; key.public_modulus_len()];
        key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
            .map_err(|_| anyhow!("the service account's key failed to sign"))?;
        let assertion = format!("{signed}.{}", jws::encode(signature));
        let form = [("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer"), ("assertion", &assertion)];
        Ok(self.client.post(url).form(&form))
    }

    async fn instance(&self, Machine { project_id, zone, instance_name, .. }: &Machine) -> anyhow::Result<Instance> {
        let token = self.token.get(|| self.token_request()).await.context("no access token")?;
        let base = web::url_or(&self.options.url, "https://compute.googleapis.com");
        let url = format!("{base}/compute/v1/projects/{project_id}/zones/{zone}/instances/{instance_name}");
        self.quota.json(self.client.get(url).bearer_auth(token)).await
    }

    pub async fn facts(&self, machine: &Machine, from: IpAddr) -> Result<Vec<String>, Status> {
        self.allowance.take(from)?;
        let instance = self.instance(machine).await.map_err(web::unavailable("Compute Engine"))?;
        if instance.id != machine.instance_id {
            return Err(Status::permission_denied("the token's instance is gone, and another has its name"));
        }
        let tags = instance.tags.into_iter().flat_map(|tags| tags.items).map(|tag| format!("tag:{tag}"));
        let accounts = instance.service_accounts.into_iter().map(|account| format!("sa:{}", account.email));
        let labels = instance.labels.into_iter().filter(|(key, _)| self.options.label_keys.contains(key));
        let metadata = instance.metadata.into_iter().flat_map(|metadata| metadata.items);
        let metadata = metadata.filter(|pair| self.options.metadata_keys.contains(&pair.key));
        let metadata = metadata.map(|Pair { key, value }| format!("metadata:{key}:{value}"));
        // A value may have 256 KiB. No entry can name one that is too long, so it must not keep the node out.
        let metadata = metadata.filter(|value| Selector::new(NAME, value).is_ok());
        Ok(tags
            .chain(accounts)
            .chain(labels.map(|(key, value)| format!("label:{key}:{value}")))
            .chain(metadata)
            .collect())
    }
}
