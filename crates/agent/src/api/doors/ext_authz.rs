//! The decision as Envoy's external authorization, for its HTTP filter and its network filter.

use std::collections::BTreeSet;

use bonafide_policy::{Allowed, Denial, Shown, headers};
use bonafide_proto::envoy::auth::{
    AttributeContext, CheckRequest, CheckResponse, Code, Header, HeaderChange, HttpRequest,
    authorization_server::Authorization,
    check_response::{self, HttpResponse},
    header_change::Action,
};
use tonic::{Request, Response, Status, metadata::MetadataMap};

use super::{Question, Session, chain_of, decide, mapping, refusal_headers};

#[tonic::async_trait]
impl Authorization for Session {
    async fn check(&self, request: Request<CheckRequest>) -> Result<Response<CheckResponse>, Status> {
        let (metadata, _, check) = request.into_parts();
        let AttributeContext { source, request, context_extensions } = check.attributes.unwrap_or_default();
        let http = request.and_then(|request| request.http);
        let sent = http.as_ref().map(headers_of).unwrap_or_default();
        let values = |name| sent.iter().filter(move |(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| *value);
        let settings: Vec<_> = if context_extensions.is_empty() {
            settings_in(&metadata).collect()
        } else {
            context_extensions.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect()
        };
        let source = source.unwrap_or_default();
        let socket = source.address.as_ref().and_then(|address| address.socket_address.as_ref());
        let shown = || Shown { headers: sent.clone(), address: socket.and_then(|socket| socket.address.parse().ok()) };
        let question = Question {
            shown: &shown,
            chain: chain_of(&source, values("x-forwarded-client-cert").next_back()),
            token: headers::bearer(values("authorization")),
            call: mapping::call(settings, http.as_ref().map(|http| (&*http.method, &*http.path)), &self.agent.routes),
        };
        let (code, response) = match decide(self, question).await? {
            Ok(allowed) => (tonic::Code::Ok, allow(&allowed, &sent)),
            Err(denial) => (tonic::Code::PermissionDenied, deny(&denial)),
        };
        Ok(Response::new(CheckResponse { status: Some(Code { code: code.into() }), http_response: Some(response) }))
    }
}

/// The network filter has no context extensions, so settings may also come as the call's `bonafide-` metadata.
fn settings_in(metadata: &MetadataMap) -> impl Iterator<Item = (&str, &str)> {
    let settings = metadata.as_ref().iter();
    settings.filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix("bonafide-")?, str::from_utf8(value.as_bytes()).unwrap_or_default()))
    })
}

fn headers_of(http: &HttpRequest) -> Vec<(&str, &[u8])> {
    let joined = http.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    let raw = http.header_map.iter().flat_map(|list| &list.headers).map(|Header { key, value, raw_value }| {
        (key.as_str(), if raw_value.is_empty() { value.as_bytes() } else { raw_value })
    });
    joined.chain(raw).collect()
}

fn set(name: &str, value: String) -> HeaderChange {
    let header = Some(Header { key: name.into(), value, raw_value: Vec::new() });
    HeaderChange { header, action: Action::OverwriteOrAdd.into() }
}

fn allow(allowed: &Allowed, sent: &[(&str, &[u8])]) -> HttpResponse {
    let mut removed: BTreeSet<_> =
        sent.iter().map(|(name, _)| name.to_ascii_lowercase()).filter(|name| headers::is_reserved(name)).collect();
    let tokens = sent.iter().filter(|(name, _)| name.eq_ignore_ascii_case("authorization")).map(|(_, value)| *value);
    if let Some(header) = allowed.decision().secret_header() {
        removed.extend((!header.is_passed_on).then(|| header.name.clone()));
    } else if allowed.peer().audience().is_some() || headers::has_svid(tokens) {
        // The service could replay the token to its other audiences.
        removed.insert("authorization".into());
    }
    let mut changes = Vec::new();
    for (name, value) in headers::identity(allowed.peer()) {
        if let Some(value) = value {
            removed.remove(name);
            changes.push(set(name, value));
        } else {
            // Envoy may be set to show us only some of the request's headers.
            removed.insert(name.into());
        }
    }
    HttpResponse::Allowed(check_response::Allowed { headers: changes, headers_to_remove: Vec::from_iter(removed) })
}

fn deny(denial: &Denial) -> HttpResponse {
    HttpResponse::Denied(check_response::Denied {
        status: Some(Code { code: denial.http_status().into() }),
        headers: refusal_headers(denial).map(|(name, value)| set(name, value.into())).collect(),
        body: format!("{}\n", denial.label()),
    })
}
