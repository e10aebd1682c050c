//! Asking each of the agent's doors, as Envoy, nginx and a program would.

use std::collections::BTreeMap;

use bonafide_core::{pem, x509};
use bonafide_proto::{
    envoy::auth::{
        AttributeContext, CheckRequest, CheckResponse, HttpRequest, attribute_context,
        authorization_client::AuthorizationClient, check_response::HttpResponse,
    },
    v1::{AuthorizeRequest, AuthorizeResponse, authorizer_client::AuthorizerClient},
    workload::X509svid,
};
use bonafide_testkit::*;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};
use tonic::{IntoRequest, Status};

use super::world::ROUTES;

pub const PERMITTED: &str = "permitted";

#[derive(Clone, Copy)]
pub enum Shown<'a> {
    Svid(&'a X509svid),
    Token(&'a str),
    Nothing,
}

/// An HTTP status, and the reason.
pub type Verdict = (u16, String);

pub fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.map(|(name, value)| (name.into(), value.into())).into()
}

pub fn escaped(svid: &X509svid) -> String {
    let pem = pem::encode("CERTIFICATE", x509::split(&svid.x509_svid).unwrap());
    utf8_percent_encode(&pem, NON_ALPHANUMERIC).to_string()
}

/// The call that `path` stands for under [`ROUTES`].
pub fn authorize_request(shown: Shown<'_>, path: &str) -> AuthorizeRequest {
    let (tenant, name) = path.strip_prefix("/t/").unwrap().split_once('/').unwrap();
    let (_, audience, action) = ROUTES.into_iter().find(|route| route.0 == name).unwrap();
    let (audience, action, tenant) = (audience.into(), action.into(), tenant.into());
    let mut request = AuthorizeRequest { audience, action, tenant, ..AuthorizeRequest::default() };
    match shown {
        Shown::Svid(svid) => request.certificate_chain = svid.x509_svid.to_vec(),
        Shown::Token(token) => request.token = token.into(),
        Shown::Nothing => {}
    }
    request
}

pub async fn authorize(agent: &Agent, request: AuthorizeRequest) -> Result<AuthorizeResponse, Status> {
    Ok(in_time("Authorize", AuthorizerClient::new(agent.channel_with_header().await).authorize(request))
        .await?
        .into_inner())
}

pub async fn plain_grpc(agent: &Agent, shown: Shown<'_>, path: &str) -> Verdict {
    let answer = authorize(agent, authorize_request(shown, path)).await.unwrap();
    assert_eq!(answer.allowed, answer.reason == PERMITTED);
    (answer.http_status.try_into().unwrap(), answer.reason)
}

/// What Envoy's HTTP filter sends.
#[derive(Clone)]
pub struct Check {
    pub source: attribute_context::Peer,
    pub http: Option<HttpRequest>,
    pub settings: BTreeMap<String, String>,
}

impl Check {
    pub fn new(shown: Shown<'_>, path: &str) -> Self {
        let mut http = HttpRequest { method: "GET".into(), path: path.into(), ..HttpRequest::default() };
        let mut source = attribute_context::Peer::default();
        match shown {
            Shown::Svid(svid) => (source.principal, source.certificate) = (svid.spiffe_id.clone(), escaped(svid)),
            Shown::Token(token) => http.headers = pairs([("authorization", &format!("Bearer {token}"))]),
            Shown::Nothing => {}
        }
        Self { source, http: Some(http), settings: pairs([("routes", "reports")]) }
    }

    pub async fn send(self, agent: &Agent, metadata: &[(&'static str, &str)]) -> Result<CheckResponse, Status> {
        let request = Some(attribute_context::Request { http: self.http });
        let attributes = AttributeContext { source: Some(self.source), request, context_extensions: self.settings };
        let mut request = CheckRequest { attributes: Some(attributes) }.into_request();
        for (name, value) in metadata {
            request.metadata_mut().insert(*name, value.parse().unwrap());
        }
        Ok(in_time("Check", AuthorizationClient::new(agent.channel().await).check(request)).await?.into_inner())
    }

    pub async fn verdict(self, agent: &Agent) -> Verdict {
        verdict_of(self.send(agent, &[]).await.unwrap())
    }
}

pub fn verdict_of(response: CheckResponse) -> Verdict {
    match (response.status.unwrap().code, response.http_response.unwrap()) {
        (0, HttpResponse::Allowed(_)) => (200, PERMITTED.into()),
        (1.., HttpResponse::Denied(denied)) => {
            let mut headers = denied.headers.into_iter().filter_map(|change| change.header);
            let reason = headers.find(|header| header.key == "bonafide-reason").unwrap();
            (denied.status.unwrap().code.try_into().unwrap(), reason.value)
        }
        other => panic!("the status and the response disagree: {other:?}"),
    }
}

/// The head of an HTTP/1 response.
pub struct Head(pub String);

impl Head {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn verdict(&self) -> Verdict {
        (self.0.split(' ').nth(1).unwrap().parse().unwrap(), self.header("bonafide-reason").unwrap_or(PERMITTED).into())
    }
}

/// `lines` are further headers, each with its CRLF.
pub async fn forward_auth_with(agent: &Agent, query: &str, shown: Shown<'_>, path: &str, lines: &str) -> Head {
    let credential = match shown {
        Shown::Svid(svid) => format!("Bonafide-Certificate: {}\r\n", escaped(svid)),
        Shown::Token(token) => format!("Authorization: Bearer {token}\r\n"),
        Shown::Nothing => String::new(),
    };
    let request = format!(
        "GET /v1/forward-auth?{query} HTTP/1.1\r\nHost: bonafide\r\nConnection: close\r\n\
         X-Forwarded-Method: GET\r\nX-Forwarded-Uri: {path}\r\n{credential}{lines}\r\n"
    );
    let (mut stream, mut response) = (UnixStream::connect(agent.socket()).await.unwrap(), String::new());
    stream.write_all(request.as_bytes()).await.unwrap();
    in_time("forward-auth", stream.read_to_string(&mut response)).await.unwrap();
    Head(response)
}

pub const QUERY: &str = "routes=reports&certificate=header";

pub async fn forward_auth(agent: &Agent, shown: Shown<'_>, path: &str) -> Verdict {
    forward_auth_with(agent, QUERY, shown, path, "").await.verdict()
}

/// What all three doors say, which must be the same.
pub async fn agents_verdict(agent: &Agent, shown: Shown<'_>, path: &str) -> Verdict {
    let verdict = plain_grpc(agent, shown, path).await;
    assert_eq!(Check::new(shown, path).verdict(agent).await, verdict, "ext_authz: {path}");
    assert_eq!(forward_auth(agent, shown, path).await, verdict, "forward-auth: {path}");
    verdict
}
