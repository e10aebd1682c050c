//! `AssumeRoleWithWebIdentity`, which is not signed.
//!
//! It runs as a profile's `credential_process`, so it must not read that profile or look for other credentials.

use std::{path::PathBuf, time::Duration};

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::{DEFAULT_ATTEMPTS, Error, Service, endpoint, send};

/// STS gives either when it could not fetch the issuer's keys, and AWS's SDKs try again after both.
const KEYS_NOT_FETCHED: [&str; 2] = ["IDPCommunicationError", "InvalidIdentityToken"];

pub struct WebIdentity<'a> {
    pub role_arn: &'a str,
    pub session_name: &'a str,
    pub token: &'a str,
    pub duration_seconds: u32,
    /// Without it, the environment's, or one in the role's partition.
    pub region: Option<&'a str>,
}

/// With the names that both STS and `credential_process` use.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Session {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "AssumeRoleWithWebIdentityResult")]
    result: Assumed,
}

#[derive(Deserialize)]
struct Assumed {
    #[serde(rename = "Credentials")]
    session: Session,
}

fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
}

impl WebIdentity<'_> {
    fn url(&self) -> anyhow::Result<String> {
        if let Some(url) = variable(&["AWS_ENDPOINT_URL_STS", "AWS_ENDPOINT_URL"]) {
            return Ok(url);
        }
        let in_partition = self.role_arn.split(':').nth(1).and_then(endpoint::region_in);
        let configured = variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]);
        let region =
            self.region.or(configured.as_deref()).or(in_partition).context("no AWS region is given; set AWS_REGION")?;
        let fips = variable(&["AWS_USE_FIPS_ENDPOINT"]).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        Ok(endpoint::standard(Service::STS, region, fips)?.0)
    }

    pub async fn assume_role(&self) -> Result<Session, Error> {
        let ca_file = variable(&["AWS_CA_BUNDLE"]).map(PathBuf::from);
        let http = bonafide_web::client(ca_file.as_deref())?.build().context("can't make an HTTPS client")?;
        let (url, duration) = (self.url()?, self.duration_seconds.to_string());
        let form = [
            ("Action", "AssumeRoleWithWebIdentity"),
            ("Version", Service::STS.api),
            ("RoleArn", self.role_arn),
            ("RoleSessionName", self.session_name),
            ("WebIdentityToken", self.token),
            ("DurationSeconds", &duration),
        ];
        let mut attempts = 1;
        let answer = loop {
            match send(http.post(&url).form(&form)).await {
                Err(error)
                    if (error.may_pass() || error.code().is_some_and(|code| KEYS_NOT_FETCHED.contains(&code)))
                        && attempts < DEFAULT_ATTEMPTS =>
                {
                    tokio::time::sleep(Duration::from_secs(attempts.into()).mul_f64(fastrand::f64())).await;
                    attempts += 1;
                }
                outcome => break outcome?,
            }
        };
        // serde's message could quote a secret.
        let answer: Option<Answer> = quick_xml::de::from_reader(answer.as_slice()).ok();
        Ok(answer.context("AWS's answer to AssumeRoleWithWebIdentity is malformed")?.result.session)
    }
}
