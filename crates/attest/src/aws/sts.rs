//! A `GetCallerIdentity` call that the node signs and the server makes.
//!
//! The node sends only its signature's parts. The URL, the body and the headers are the server's own, so STS accepts
//! the call only if the node has signed this challenge.

use std::time::SystemTime;

use anyhow::{Context, anyhow};
use aws_credential_types::Credentials;
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use reqwest::{Client, StatusCode};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{Challenge, NAME};
use crate::{Joining, verifier::unusable, web};

const BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";
const FORM: &str = "application/x-www-form-urlencoded";
const CHALLENGE_HEADER: &str = "x-bonafide-challenge";
const SIGNED_HEADERS: &str = "content-type;host;x-amz-date;x-amz-security-token;x-bonafide-challenge";
/// Any other 403 says nothing of the node: it may come from a proxy, or be for a session that has just ended.
const VERDICTS: [&str; 3] = ["SignatureDoesNotMatch", "IncompleteSignature", "InvalidClientTokenId"];

#[derive(Serialize, Deserialize)]
pub struct Signed {
    access_key_id: String,
    session_token: String,
    /// As in `20270104T120000Z`.
    date: String,
    signature: String,
}

#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "GetCallerIdentityResult")]
    result: Caller,
}

#[derive(Deserialize)]
struct Caller {
    #[serde(rename = "Arn")]
    arn: String,
}

impl Signed {
    pub fn new(credentials: Credentials, challenge: &Challenge, joining: &Joining) -> anyhow::Result<Self> {
        let (identity, bound) = (credentials.clone().into(), joining.bind(challenge.nonce.as_bytes()));
        let parameters = SigningParams::builder().identity(&identity).region(&challenge.region).name("sts");
        let parameters = parameters.time(SystemTime::now()).settings(SigningSettings::default()).build()?.into();
        let headers = [("content-type", FORM), (CHALLENGE_HEADER, &bound)].into_iter();
        let request = SignableRequest::new("POST", &challenge.sts_url, headers, SignableBody::Bytes(BODY.as_bytes()))?;
        let (added, signature) = sign(request, &parameters)?.into_parts();
        let (_, date) = added.headers().find(|(name, _)| *name == "x-amz-date").context("the signature has no date")?;
        Ok(Self {
            access_key_id: credentials.access_key_id().into(),
            session_token: credentials.session_token().unwrap_or_default().into(),
            date: date.into(),
            signature,
        })
    }

    /// The ARN of whoever signed.
    pub async fn signer(&self, client: &Client, challenge: &Challenge, joining: &Joining) -> Result<String, Status> {
        let Self { access_key_id, session_token, date, signature } = self;
        // Anything more could end its field, and add a list of signed headers of the node's choosing.
        let is_plain =
            [access_key_id, date, signature].iter().all(|part| part.bytes().all(|b| b.is_ascii_alphanumeric()));
        let day = date.get(..8).filter(|_| is_plain && session_token.bytes().all(|byte| byte.is_ascii_graphic()));
        let day = day.ok_or_else(|| unusable(NAME, "its signature for STS is malformed"))?;
        let authorization = format!(
            "AWS4-HMAC-SHA256 Credential={access_key_id}/{day}/{}/sts/aws4_request, \
             SignedHeaders={SIGNED_HEADERS}, Signature={signature}",
            challenge.region
        );
        let request = client
            .post(&challenge.sts_url)
            .header("authorization", authorization)
            .header("content-type", FORM)
            .header("x-amz-date", date)
            .header("x-amz-security-token", session_token)
            .header(CHALLENGE_HEADER, joining.bind(challenge.nonce.as_bytes()));
        let unavailable = web::unavailable("STS");
        match web::answer(request.body(BODY)).await.map_err(&unavailable)? {
            (StatusCode::OK, body) => {
                let answer = quick_xml::de::from_str::<Answer>(&String::from_utf8_lossy(&body));
                Ok(answer.map_err(|error| unavailable(error.into()))?.result.arn)
            }
            (status, body) => match bonafide_aws::Error::answered(status.as_u16(), &body) {
                error if error.code().is_some_and(|code| VERDICTS.contains(&code)) => Err(Status::permission_denied(
                    "STS refused the node's signature: it is wrong, or the node's clock is",
                )),
                // Its message may quote the request, and so the node's session token.
                error => Err(unavailable(anyhow!("it answered {status} {}", error.code().unwrap_or_default()))),
            },
        }
    }
}
