//! The broker's three paths on the federation listener: discovery, keys and the token endpoint.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use bonafide_runtime::http1::{self, Response};
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::Serialize;
use serde_json::json;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    exchange::{Asked, Granted, INVALID_REQUEST, Refused, UNAVAILABLE, refused},
    published_keys,
};
use crate::Context;

/// Above the longest JWT-SVID that an entry can get.
const MAX_FORM_BYTES: usize = 64 << 10;
const FORM_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_IN_FLIGHT: usize = 1024;
const FORM: &str = "application/x-www-form-urlencoded";

pub struct Endpoint {
    context: Arc<Context>,
    issuer: String,
    /// Of the issuer.
    path: String,
    in_flight: Semaphore,
}

fn respond(status: StatusCode, json: impl Into<Bytes>) -> Response {
    let mut response = http1::response(status, "application/json", json);
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn to_json(value: &impl Serialize) -> Vec<u8> {
    // Strings and numbers always serialise.
    serde_json::to_vec(value).unwrap_or_default()
}

fn refuse(refused: &Refused) -> Response {
    let status = if refused.error == UNAVAILABLE { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_REQUEST };
    respond(status, to_json(refused))
}

fn only(allowed: &'static str) -> Response {
    let why = refused(INVALID_REQUEST, format!("this path takes {allowed}"));
    let mut response = respond(StatusCode::METHOD_NOT_ALLOWED, to_json(&why));
    response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
    response
}

impl Endpoint {
    /// `None` on a server without `--broker-issuer`.
    pub fn new(context: &Arc<Context>) -> Option<Self> {
        let issuer = context.settings.broker_issuer.clone()?;
        let path = reqwest::Url::parse(&issuer).ok()?.path().into();
        Some(Self { context: context.clone(), issuer, path, in_flight: Semaphore::new(MAX_IN_FLIGHT) })
    }

    pub fn serves(&self, path: &str) -> bool {
        matches!(path.strip_prefix(&self.path), Some("/token" | "/keys" | "/.well-known/openid-configuration"))
    }

    pub async fn answer(&self, request: http::Request<Incoming>, from: SocketAddr) -> Response {
        let (method, path) = (request.method(), request.uri().path());
        if path.ends_with("/token") {
            if method != Method::POST {
                return only("POST");
            }
            let outcome = self.exchange(request, from).await;
            let label = outcome.as_ref().map_or_else(|refused| refused.error, |_| "granted");
            self.context.metrics.exchanges.get_or_create(&[("outcome", label)]).inc();
            if outcome.is_err() {
                self.context.trail.refusals.count("broker", label);
            }
            return outcome
                .map_or_else(|refused| refuse(&refused), |granted| respond(StatusCode::OK, to_json(&granted)));
        }
        if ![Method::GET, Method::HEAD].contains(method) {
            return only("GET, HEAD");
        }
        let keys = published_keys(&self.context.log.state());
        let mut response = match keys {
            Err(status) => return refuse(&status.into()),
            Ok(keys) if path.ends_with("/keys") => respond(StatusCode::OK, keys.to_oidc_jwks()),
            Ok(keys) => {
                respond(StatusCode::OK, self.discovery(keys.jwt_authorities.iter().map(|one| one.key.algorithm())))
            }
        };
        response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        response
    }

    async fn exchange(&self, request: http::Request<Incoming>, from: SocketAddr) -> Result<Granted, Refused> {
        let media_type =
            request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
        if !media_type.is_some_and(|given| given.trim().eq_ignore_ascii_case(FORM)) {
            return Err(refused(INVALID_REQUEST, format!("the request's Content-Type is {FORM}")));
        }
        let form = timeout(FORM_TIMEOUT, Limited::new(request.into_body(), MAX_FORM_BYTES).collect()).await;
        let form = form.ok().and_then(Result::ok).map(|form| form.to_bytes());
        let form =
            form.ok_or_else(|| refused(INVALID_REQUEST, "a request is at most 64 KiB, sent within 10 seconds"))?;
        // Taken only now, so that a slow sender holds no place.
        let _place =
            self.in_flight.try_acquire().map_err(|_| refused(UNAVAILABLE, "too many exchanges are in progress"))?;
        self.context.exchange(&self.issuer, Asked::parse(&form)?, &from.to_string()).await
    }

    fn discovery(&self, algorithms: impl Iterator<Item = &'static str>) -> Vec<u8> {
        let issuer = &self.issuer;
        to_json(&json!({
            "issuer": issuer,
            "jwks_uri": format!("{issuer}/keys"),
            "token_endpoint": format!("{issuer}/token"),
            "token_endpoint_auth_methods_supported": ["none"],
            "grant_types_supported": ["urn:ietf:params:oauth:grant-type:token-exchange"],
            // Required by the standard, though nobody logs in here.
            "authorization_endpoint": "",
            "response_types_supported": ["id_token"],
            "subject_types_supported": ["public"],
            // The standard wants RS256 in any case.
            "id_token_signing_alg_values_supported": algorithms.chain(["RS256"]).collect::<BTreeSet<_>>(),
            "claims_supported": ["iss", "sub", "aud", "iat", "exp", "jti", "spiffe_id", "role", "scope", "purpose"],
        }))
    }
}
