//! Checks an identity document.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use bonafide_aws::{Aws, Service};
use bonafide_core::{PublicKey, pem, x509};
use bonafide_runtime::files;
use serde::Deserialize;
use tonic::Status;

use super::{Challenge, NAME, Payload, inventory::Inventory, sts::Signed};
use crate::{
    Allowance, Attempt, Attested, Proof, Verifier,
    pkcs7::SignedData,
    verifier::{challenge, from_json, unusable, yes},
    web,
};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// The IDs of the accounts whose instances may join
    accounts: Vec<String>,
    /// Each region with the file of its RSA-2048 certificate.
    regions: BTreeMap<String, PathBuf>,
    /// Let a node that answers a new challenge join again without `node reopen` [default: true]
    #[serde(default = "yes")]
    rejoin: bool,
    /// Admit SPIRE's agent, whose evidence could be replayed, once for each node [default: true]
    #[serde(default = "yes")]
    spire_agents: bool,
    /// Refuse an instance that is not running, and add selectors. Needs `ec2:DescribeInstances` [default: true]
    #[serde(default = "yes")]
    describe_instances: bool,
    /// With that, refuse an instance whose root volume was attached over 60s from its launch [default: true]
    #[serde(default = "yes")]
    pub(super) check_root_volume: bool,
    /// With that, add the selector `iamrole`. Needs `iam:GetInstanceProfile` [default: true]
    #[serde(default = "yes")]
    pub(super) role_selectors: bool,
    /// A role's name, which is assumed in each node's account.
    pub(super) assume_role: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Document {
    pub account_id: String,
    pub region: String,
    pub instance_id: String,
    image_id: String,
    availability_zone: String,
}

pub struct Attestor {
    options: Options,
    keys: BTreeMap<String, Vec<PublicKey>>,
    aws: Aws,
    inventory: Inventory,
    client: reqwest::Client,
    allowance: Allowance,
}

fn keys_in(path: &Path) -> anyhow::Result<Vec<PublicKey>> {
    let key = |der: &[u8]| {
        let key = PublicKey::from_spki(x509::parse(der)?.public_key().raw).ok();
        key.filter(|key| key.algorithm() == "RS256").context("it is not the region's RSA-2048 certificate")
    };
    pem::certificates(&files::read(path)?)?.iter().map(|der| key(der)).collect()
}

/// Only EC2 itself can be this role: a colon is not allowed in the names of others.
fn is_instance(arn: &str, Document { account_id, instance_id, .. }: &Document) -> bool {
    let expected = format!("{account_id}:assumed-role/aws:ec2-instance/{instance_id}");
    arn.splitn(5, ':').nth(4) == Some(&expected)
}

impl Attestor {
    pub async fn new(options: &Options) -> anyhow::Result<Self> {
        let is_account = |id: &String| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_digit());
        ensure!(!options.accounts.is_empty(), "accounts must name at least one account");
        ensure!(options.accounts.iter().all(is_account), "each of accounts is 12 digits");
        ensure!(!options.regions.is_empty(), "regions must name at least one region");
        let is_role_name = |name: &String| {
            !name.split('/').any(str::is_empty) && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':')
        };
        ensure!(options.assume_role.iter().all(is_role_name), "assume_role is a role's NAME or PATH/NAME, not its ARN");
        let is_one_account = options.accounts.iter().all(|account| *account == options.accounts[0]);
        ensure!(
            is_one_account || options.assume_role.is_some() || !options.describe_instances,
            "EC2 describes only the caller's own instances, so several accounts need assume_role, \
             or describe_instances = false"
        );
        let mut keys = BTreeMap::new();
        for (region, path) in &options.regions {
            keys.insert(region.clone(), keys_in(path).with_context(|| format!("can't use {}", path.display()))?);
        }
        let aws = Aws::load().await?;
        let (inventory, allowance) = (Inventory::new(aws.clone(), options.clone()), Allowance::default());
        Ok(Self { options: options.clone(), keys, aws, inventory, client: web::client()?, allowance })
    }

    fn document(&self, payload: &Payload) -> Result<Document, Status> {
        let claimed: Document = from_json(NAME, payload.document.as_bytes())?;
        let signed = SignedData::from_base64(&payload.rsa2048);
        let signed = signed.ok_or_else(|| unusable(NAME, "it has no RSA-2048 signature in PKCS #7"))?;
        let keys = self.keys.get(&claimed.region).ok_or_else(|| {
            let region = format!("{:.64}", claimed.region);
            Status::permission_denied(format!("the region {region:?} is not in the allow-list"))
        })?;
        let content = keys.iter().find_map(|key| signed.content_signed_by(key));
        let content = content.ok_or_else(|| Status::permission_denied("the document's signature is not AWS's"))?;
        let document: Document = from_json(NAME, content)?;
        if document != claimed {
            return Err(Status::permission_denied("the signature is that of another document"));
        }
        if !self.options.accounts.contains(&document.account_id) {
            let account = &document.account_id;
            return Err(Status::permission_denied(format!("the account {account} is not in the allow-list")));
        }
        Ok(document)
    }
}

#[tonic::async_trait]
impl Verifier for Attestor {
    async fn verify(&self, attempt: Attempt<'_>) -> Result<Attested, Status> {
        let payload: Payload = from_json(NAME, attempt.payload)?;
        let proof = Proof::of_cloud(payload.asks_for_challenge, self.options.rejoin, self.options.spire_agents)?;
        let document = self.document(&payload)?;
        let Document { account_id, region, instance_id, image_id, availability_zone } = &document;
        if payload.asks_for_challenge {
            let sts_url = self.aws.url(Service::STS, region).map_err(web::unavailable("STS"))?;
            let challenge = Challenge { nonce: challenge()?, sts_url, region: region.clone() };
            let asked = serde_json::to_vec(&challenge).map_err(|error| Status::internal(error.to_string()))?;
            let signed: Signed = from_json(NAME, &attempt.node.ask(asked).await?)?;
            self.allowance.take(attempt.from)?;
            if !is_instance(&signed.signer(&self.client, &challenge, &attempt.joining).await?, &document) {
                return Err(Status::permission_denied("the call to STS was not signed by the document's instance"));
            }
        } else if self.options.describe_instances {
            self.allowance.take(attempt.from)?;
        }
        let mut values = vec![
            format!("account_id:{account_id}"),
            format!("region:{region}"),
            format!("az:{availability_zone}"),
            format!("instance:id:{instance_id}"),
            format!("image:id:{image_id}"),
        ];
        if self.options.describe_instances {
            values.extend(self.inventory.facts(&document).await?);
        }
        Attested::new(NAME, &attempt.joining.domain, &[account_id, region, instance_id], values, proof)
    }
}
