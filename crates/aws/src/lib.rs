//! Signed calls to AWS. Credentials, region, endpoints and retries are configured as for AWS's own tools.

mod endpoint;
mod error;
mod web_identity;

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Context;
use aws_config::{Region, SdkConfig, sts::AssumeRoleProvider};
use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, SharedCredentialsProvider},
};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_types::service_config::ServiceConfigKey;
pub use endpoint::{Service, partition_of};
pub use error::Error;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::Mutex, time::Instant};
pub use web_identity::{Session, WebIdentity};

const MAX_ANSWER_BYTES: usize = 4 << 20;
const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(20);
/// Credentials are fetched again at this age, or this long before they expire.
const CREDENTIALS_MARGIN: Duration = Duration::from_mins(2);
const DEFAULT_ATTEMPTS: u32 = 3;
const MAX_BACKOFF: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Aws {
    config: Arc<SdkConfig>,
    http: reqwest::Client,
    provider: SharedCredentialsProvider,
    cached: Arc<Mutex<Option<(Credentials, Instant)>>>,
}

impl Aws {
    /// Reads the environment and the shared files. Credentials are first fetched by the first call.
    pub async fn load() -> anyhow::Result<Self> {
        let config = aws_config::load_from_env().await;
        let ca_file = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from);
        let http = bonafide_web::client(ca_file.as_deref())?.build()?;
        let provider = config.credentials_provider().context("AWS has no source of credentials")?;
        Ok(Self { config: Arc::new(config), http, provider, cached: Arc::default() })
    }

    /// The same, calling as a role that these credentials may assume.
    pub async fn assuming(&self, role_arn: &str, region: Option<&str>) -> Self {
        let mut role = AssumeRoleProvider::builder(role_arn).session_name("bonafide").configure(&self.config);
        if let Some(region) = region.filter(|region| endpoint::standard(Service::STS, region, false).is_ok()) {
            role = role.region(Region::new(region.to_owned()));
        }
        Self { provider: SharedCredentialsProvider::new(role.build().await), cached: Arc::default(), ..self.clone() }
    }

    /// A call in the query protocol, which answers in XML. Without `region`, the configured one is used.
    pub async fn query(
        &self,
        service: Service,
        region: Option<&str>,
        action: &str,
        parameters: &[(&str, &str)],
    ) -> Result<String, Error> {
        let body = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("Action", action), ("Version", service.api)])
            .extend_pairs(parameters)
            .finish();
        let headers = [("content-type", "application/x-www-form-urlencoded; charset=utf-8")];
        let answer = self.call(service, region, &headers, body.as_bytes()).await?;
        Ok(String::from_utf8(answer).context("AWS's answer is not UTF-8")?)
    }

    /// A call in the JSON protocol.
    pub async fn json<T: DeserializeOwned>(
        &self,
        service: Service,
        region: Option<&str>,
        action: &str,
        input: &(impl Serialize + Sync),
    ) -> Result<T, Error> {
        let target = format!("{}.{action}", service.api);
        let headers = [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
        let answer = self.call(service, region, &headers, &serde_json::to_vec(input).context("bad input")?).await?;
        // serde's message could quote a secret.
        Ok(serde_json::from_slice(&answer).ok().with_context(|| format!("AWS's answer to {action} is malformed"))?)
    }

    async fn call(
        &self,
        service: Service,
        region: Option<&str>,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Vec<u8>, Error> {
        let region = region.or(self.config.region().map(AsRef::as_ref));
        let region = region.context("no AWS region is configured; set AWS_REGION")?;
        let (standard, region) = endpoint::standard(service, region, self.config.use_fips() == Some(true))?;
        let url = self.configured_endpoint(service).unwrap_or(standard);
        let url = reqwest::Url::parse(&url).context("the configured AWS endpoint is not a URL")?;
        let attempts = self.config.retry_config().map_or(DEFAULT_ATTEMPTS, |retries| retries.max_attempts());
        let mut failures = 0;
        loop {
            let mut request = self.http.post(url.clone()).body(body.to_vec());
            let signature = self.sign(service, region, url.as_str(), headers, body).await?;
            for (name, value) in headers.iter().copied().chain(signature.headers()) {
                request = request.header(name, value);
            }
            let outcome = send(request).await;
            let has_expired = outcome.as_ref().is_err_and(Error::needs_new_credentials);
            if has_expired {
                *self.cached.lock().await = None;
            }
            match outcome {
                Err(error) if (has_expired || error.may_pass()) && failures + 1 < attempts => {
                    let longest = Duration::from_secs(2u64.saturating_pow(failures)).min(MAX_BACKOFF);
                    tokio::time::sleep(longest.mul_f64(fastrand::f64())).await;
                    failures += 1;
                }
                outcome => return outcome,
            }
        }
    }

    /// Where calls to a service go.
    pub fn url(&self, service: Service, region: &str) -> anyhow::Result<String> {
        let (standard, _) = endpoint::standard(service, region, self.config.use_fips() == Some(true))?;
        Ok(self.configured_endpoint(service).unwrap_or(standard))
    }

    fn configured_endpoint(&self, service: Service) -> Option<String> {
        let id = service.name.to_ascii_uppercase();
        let key = ServiceConfigKey::builder().service_id(&id).env("AWS_ENDPOINT_URL").profile("endpoint_url").build();
        let own = key.ok().and_then(|key| self.config.service_config()?.load_config(key));
        own.or_else(|| self.config.endpoint_url().map(String::from))
    }

    async fn sign(
        &self,
        service: Service,
        region: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> anyhow::Result<aws_sigv4::http_request::SigningInstructions> {
        let identity = self.credentials().await?.into();
        let parameters = aws_sigv4::sign::v4::SigningParams::builder().identity(&identity).region(region);
        let parameters = parameters.name(service.name).time(SystemTime::now()).settings(SigningSettings::default());
        let request = SignableRequest::new("POST", url, headers.iter().copied(), SignableBody::Bytes(body))?;
        Ok(sign(request, &parameters.build()?.into())?.into_parts().0)
    }

    async fn credentials(&self) -> anyhow::Result<Credentials> {
        let fetch = async {
            let mut cached = self.cached.lock().await;
            let is_good = |(credentials, fetched): &&(Credentials, Instant)| match credentials.expiry() {
                Some(expiry) => SystemTime::now() + CREDENTIALS_MARGIN < expiry,
                None => fetched.elapsed() < CREDENTIALS_MARGIN,
            };
            if let Some((credentials, _)) = cached.as_ref().filter(is_good) {
                return Ok(credentials.clone());
            }
            let credentials = self.provider.provide_credentials().await.context("can't get AWS credentials")?;
            Ok(cached.insert((credentials, Instant::now())).0.clone())
        };
        tokio::time::timeout(CREDENTIALS_TIMEOUT, fetch).await.context("can't get AWS credentials in time")?
    }
}

async fn send(request: reqwest::RequestBuilder) -> Result<Vec<u8>, Error> {
    let response = request.send().await.context("can't reach AWS")?;
    let status = response.status();
    let body = bonafide_web::body(response, MAX_ANSWER_BYTES).await?;
    if status.is_success() { Ok(body) } else { Err(Error::answered(status.as_u16(), &body)) }
}
