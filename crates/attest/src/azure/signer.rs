//! Whether a certificate is that of Azure's metadata service.

use std::{collections::HashMap, net::IpAddr};

use anyhow::Context;
use bonafide_core::x509;
use bonafide_tls::clock;
use parking_lot::Mutex;
use reqwest::{Client, Url};
use rustls::pki_types::CertificateDer;
use tonic::Status;
use x509_parser::{
    extensions::{GeneralName, ParsedExtension},
    oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS,
};

use crate::{
    Allowance,
    chain::{Roots, der_or_pem, unverified},
    web,
};

/// Azure's documents come without their intermediates, of which there are up to two.
const MAX_FETCHED: usize = 2;
const MAX_KEPT: usize = 64;

pub struct Signers {
    pub roots: Roots,
    /// The certificate is for this name, or for one below it.
    pub name: String,
    /// HOST or HOST:PORT. No other is asked for an intermediate.
    pub issuer_hosts: Vec<String>,
    pub client: Client,
    pub allowance: Allowance,
    /// Only those that have led to a root, so that strangers can't crowd them out.
    pub kept: Mutex<HashMap<Url, CertificateDer<'static>>>,
}

impl Signers {
    /// `chain` has the certificate whose key made the signature first.
    pub async fn check(&self, mut chain: Vec<CertificateDer<'static>>, from: IpAddr) -> Result<(), Status> {
        let Some(mut last) = chain.first().filter(|signer| self.has_name(signer)).cloned() else {
            return Err(unverified(format!("the signer is not {}", self.name)));
        };
        let mut fetched = Vec::new();
        while let Err(refusal) = self.roots.verify(&chain, webpki::KeyUsage::server_auth(), clock::now()) {
            let url = self.issuer_url(&last).filter(|_| fetched.len() < MAX_FETCHED).ok_or(refusal)?;
            let kept = self.kept.lock().get(&url).cloned();
            last = match kept {
                Some(kept) => kept,
                None => {
                    self.allowance.take(from)?;
                    self.fetch(url.clone()).await.map_err(web::unavailable("Microsoft's certificate host"))?
                }
            };
            chain.push(last.clone());
            fetched.push((url, last.clone()));
        }
        let mut kept = self.kept.lock();
        if kept.len() >= MAX_KEPT {
            kept.clear();
        }
        kept.extend(fetched);
        Ok(())
    }

    pub fn has_name(&self, der: &[u8]) -> bool {
        let Ok(certificate) = x509::parse(der) else { return false };
        let Ok(Some(names)) = certificate.subject_alternative_name() else { return false };
        names.value.general_names.iter().any(|name| {
            let GeneralName::DNSName(name) = name else { return false };
            name.strip_suffix(self.name.as_str()).is_some_and(|front| front.is_empty() || front.ends_with('.'))
        })
    }

    pub fn issuer_url(&self, der: &[u8]) -> Option<Url> {
        let certificate = x509::parse(der).ok()?;
        let access = certificate.extensions().iter().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::AuthorityInfoAccess(access) => Some(access),
            _ => None,
        })?;
        let issuers =
            access.accessdescs.iter().filter(|one| one.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS);
        issuers
            .filter_map(
                |one| if let GeneralName::URI(text) = one.access_location { Url::parse(text).ok() } else { None },
            )
            .find(|url| url.query().is_none() && self.issuer_hosts.iter().any(|host| host == url.authority()))
    }

    async fn fetch(&self, url: Url) -> anyhow::Result<CertificateDer<'static>> {
        let body = web::bytes(self.client.get(url)).await?;
        der_or_pem(&body)?.into_iter().next().context("the answer is no certificate")
    }
}
