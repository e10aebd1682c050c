//! Checks an attested document.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use anyhow::{Context, ensure};
use bonafide_core::{PublicKey, x509};
use bonafide_tls::clock;
use serde::Deserialize;
use tonic::Status;

use super::{
    Answer, NAME, bound_nonce,
    inventory::{Inventory, InventoryOptions},
    signer::Signers,
};
use crate::{
    Allowance, Attempt, Attested, Proof, Verifier,
    chain::{self, Roots},
    pkcs7::SignedData,
    verifier::{challenge, from_json, unusable, yes},
    web,
};

/// Where Microsoft publishes its intermediates and its cross-signed roots.
const ISSUER_HOSTS: [&str; 2] = ["www.microsoft.com", "caissuers.microsoft.com"];

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    /// By the name that SPIRE's agent has as its `tenant_domain`.
    tenants: BTreeMap<String, TenantOptions>,
    /// Let a node that answers a new challenge join again without `node reopen` [default: true]
    #[serde(default = "yes")]
    rejoin: bool,
    /// PEM or DER files that the document's signer must chain to [default: the system's roots]
    signing_roots: Option<Vec<PathBuf>>,
    /// The signer's DNS name is this, or below it [default: `metadata.azure.com`]
    signer_name: Option<String>,
    /// The only hosts from which a missing intermediate is fetched [default: `["www.microsoft.com", "caissuers.microsoft.com"]`]
    issuer_hosts: Option<Vec<String>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct TenantOptions {
    /// The tenant's ID
    id: Guid,
    /// The IDs of the subscriptions whose machines may join
    subscriptions: Vec<Guid>,
    /// Has Azure confirm the tenant, and adds selectors for names, tags and networks. It needs the Reader role
    inventory: Option<InventoryOptions>,
}

/// In lower case, and safe within a path or a query.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Guid(pub String);

impl TryFrom<String> for Guid {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_guid = text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit());
        is_guid.then(|| Self(text.to_ascii_lowercase())).ok_or("an ID reads 00000000-0000-0000-0000-000000000000")
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    nonce: String,
    subscription_id: Guid,
    vm_id: Guid,
    time_stamp: Stamps,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stamps {
    expires_on: String,
}

/// Reads `11/28/18 06:16:17 -0000`.
pub fn unix_time(text: &str) -> Option<i64> {
    let format = time::macros::format_description!(
        "[month]/[day]/[year] [hour]:[minute]:[second] [offset_hour sign:mandatory][offset_minute]"
    );
    let (month_and_day, rest) = text.rsplit_once('/')?;
    Some(time::OffsetDateTime::parse(&format!("{month_and_day}/20{rest}"), format).ok()?.unix_timestamp())
}

struct Tenant {
    name: String,
    options: TenantOptions,
    inventory: Option<Inventory>,
}

pub struct Attestor {
    tenants: Vec<Tenant>,
    rejoin: bool,
    signers: Signers,
}

impl Attestor {
    pub fn new(options: &Options) -> anyhow::Result<Self> {
        ensure!(!options.tenants.is_empty(), "tenants must hold at least one tenant");
        let (client, mut tenants) = (web::client()?, Vec::<Tenant>::new());
        for (name, tenant) in &options.tenants {
            // A document names no tenant, and every customer of Azure can get one.
            ensure!(!tenant.subscriptions.is_empty(), "the tenant {name} must name at least one subscription");
            let mut earlier = tenants.iter().flat_map(|earlier| &earlier.options.subscriptions);
            ensure!(!earlier.any(|one| tenant.subscriptions.contains(one)), "a subscription of {name} has two tenants");
            let inventory = tenant.inventory.as_ref().map(|one| Inventory::new(one, &tenant.id, client.clone()));
            let inventory = inventory.transpose().with_context(|| format!("the tenant {name}"))?;
            tenants.push(Tenant { name: name.clone(), options: tenant.clone(), inventory });
        }
        let roots = match &options.signing_roots {
            Some(paths) => Roots::load(paths, "signing_roots")?,
            None => Roots::of_system().context("set signing_roots")?,
        };
        let signers = Signers {
            roots,
            name: options.signer_name.clone().unwrap_or_else(|| "metadata.azure.com".into()),
            issuer_hosts: options.issuer_hosts.clone().unwrap_or_else(|| ISSUER_HOSTS.map(String::from).into()),
            client,
            allowance: Allowance::default(),
            kept: Default::default(),
        };
        Ok(Self { tenants, rejoin: options.rejoin, signers })
    }

    async fn document(&self, signature: &str, from: IpAddr) -> Result<Document, Status> {
        let signed = SignedData::from_base64(signature).filter(|signed| signed.certificates.len() <= chain::MAX_LENGTH);
        let signed = signed.ok_or_else(|| unusable(NAME, "it is not PKCS #7 signed data with up to 5 certificates"))?;
        // The signer is whoever's key made the signature, whichever certificate comes first or is named.
        let signer = signed.certificates.iter().enumerate().find_map(|(index, der)| {
            let key = PublicKey::from_spki(x509::parse(der).ok()?.public_key().raw).ok()?;
            Some((index, signed.content_signed_by(&key)?))
        });
        let (index, content) = signer.ok_or_else(|| Status::permission_denied("the document's signature is wrong"))?;
        let mut chain = signed.certificates.clone();
        chain.swap(0, index);
        self.signers.check(chain, from).await?;
        from_json(NAME, content)
    }
}

#[tonic::async_trait]
impl Verifier for Attestor {
    async fn verify(&self, attempt: Attempt<'_>) -> Result<Attested, Status> {
        let challenge = challenge()?;
        let answer: Answer = from_json(NAME, &attempt.node.ask(challenge.clone().into()).await?)?;
        // A document may last only seconds, and fetching its intermediates can take longer.
        let received = clock::now().unix();
        let Document { nonce, subscription_id, vm_id, time_stamp } =
            self.document(&answer.document.signature, attempt.from).await?;
        if nonce != challenge && nonce != bound_nonce(&attempt.joining, challenge.as_bytes()) {
            // No verdict on the node: the metadata service may answer from its cache.
            return Err(Status::aborted("the document's nonce is not this challenge's; Azure may have cached it"));
        }
        if unix_time(&time_stamp.expires_on).ok_or_else(|| unusable(NAME, "it has no expiry"))? <= received {
            return Err(Status::permission_denied("the document has expired"));
        }
        let subscription = &subscription_id.0;
        let tenant = self.tenants.iter().find(|tenant| tenant.options.subscriptions.contains(&subscription_id));
        let tenant = tenant.ok_or_else(|| {
            Status::permission_denied(format!("the subscription {subscription} is not in the allow-list"))
        })?;
        let claimed = &answer.metadata.agent_domain;
        if !claimed.is_empty() && !claimed.eq_ignore_ascii_case(&tenant.name) {
            return Err(Status::permission_denied("the subscription is not of the tenant that the node names"));
        }
        let mut values = vec![format!("subscription-id:{subscription}")];
        if let Some(inventory) = &tenant.inventory {
            values.extend(inventory.facts(&subscription_id, &vm_id, attempt.from).await?);
        }
        let proof = Proof::of_cloud(true, self.rejoin, true)?;
        Attested::new(NAME, &attempt.joining.domain, &[&tenant.options.id.0, subscription, &vm_id.0], values, proof)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_ids_read_as_azure_writes_them() {
        assert_eq!(unix_time("11/28/18 06:16:17 -0000"), Some(1_543_385_777));
        assert_eq!(unix_time("2018-11-28"), None);
        let guid = |text: &str| Guid::try_from(text.to_owned()).map(|guid| guid.0).ok();
        assert_eq!(guid("0000000A-0000-0000-0000-000000000000").unwrap(), "0000000a-0000-0000-0000-000000000000");
        assert_eq!(guid("0000000'-0000-0000-0000-000000000000"), None);
    }
}
