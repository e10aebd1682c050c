//! The decision over HTTP/1, for nginx's `auth_request` and its like.
//!
//! Settings come only from this request's own query, which the proxy's configuration fixes.

use std::convert::Infallible;

use bonafide_core::Refusal;
use bonafide_policy::{Denial, Shown, headers};
use bonafide_runtime::grpc::{GRACE, Request};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Response, StatusCode, header::HeaderValue, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tonic::{Code, Status};

use super::{Question, Session, decide, escaped_chain, mapping, refusal_headers};
use crate::{
    api::{Api, CALL_TIMEOUT, too_late},
    attest::CallerStream,
};

const PATH: &str = "/v1/forward-auth";
const CERTIFICATE: &str = "bonafide-certificate";
/// Says that the proxy itself sets [`CERTIFICATE`]. One that merely forwards headers would let a client choose it.
const CERTIFICATE_IS_SET: (&str, &str) = ("certificate", "header");
const MAX_HEAD_BYTES: usize = 32 << 10;

type Answer = Response<Full<Bytes>>;

pub async fn serve(api: &Api, session: &Session, stream: CallerStream, close: impl Future<Output = ()>) {
    session.caller.accept_image();
    let service = service_fn(|request| async move {
        let answer = async {
            let _place = api.calls.take(session.caller.owner())?;
            answer(session, request).await
        };
        let answer = tokio::time::timeout(CALL_TIMEOUT, answer).await.unwrap_or_else(|_| Err(too_late()));
        session.agent.metrics.count_call("ForwardAuth", answer.as_ref().map_or_else(Status::code, |_| Code::Ok));
        Ok::<_, Infallible>(answer.unwrap_or_else(|status| undecided(&status)))
    });
    let mut builder = http1::Builder::new();
    builder.max_header_size(MAX_HEAD_BYTES).max_buf_size(MAX_HEAD_BYTES).half_close(true).auto_date_header(false);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    // A proxy whose connection fails learns that by itself.
    tokio::select! {
        _ = connection.as_mut() => {}
        () = close => {
            connection.as_mut().graceful_shutdown();
            drop(tokio::time::timeout(GRACE, connection).await);
        }
    }
}

async fn answer(session: &Session, request: Request) -> Result<Answer, Status> {
    let (request, _) = request.into_parts();
    if request.uri.path() != PATH {
        return Err(Status::not_found(format!("over HTTP/1 the agent serves only {PATH}")));
    }
    let values = |name| request.headers.get_all(name).iter().map(HeaderValue::as_bytes);
    let only = |name| match values(name).collect::<Vec<_>>()[..] {
        [value] => str::from_utf8(value).ok().filter(|text| !text.is_empty()),
        _ => None,
    };
    let query: Vec<_> = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).collect();
    let (declared, settings): (Vec<_>, Vec<_>) =
        query.iter().map(|(name, value)| (&**name, &**value)).partition(|pair| *pair == CERTIFICATE_IS_SET);
    let chain = values(CERTIFICATE).any(|value| !value.is_empty()).then(|| match only(CERTIFICATE) {
        Some(_) if declared.is_empty() => Err(Refusal::Malformed("a certificate counts only with certificate=header")),
        Some(text) => escaped_chain(text.as_bytes()),
        None => Err(Refusal::Malformed("the certificate's header is repeated, or is not text")),
    });
    let call = match only("x-forwarded-method").zip(only("x-forwarded-uri")) {
        Some(original) => mapping::call(settings, Some(original), &session.agent.routes),
        None => Err(Denial::Unmapped("X-Forwarded-Method and X-Forwarded-Uri must each come once")),
    };
    let shown = || Shown {
        headers: request.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect(),
        address: only("x-forwarded-for").and_then(|hops| hops.rsplit(',').next()?.trim().parse().ok()),
    };
    let question = Question { chain, token: headers::bearer(values("authorization")), shown: &shown, call };
    Ok(match decide(session, question).await? {
        Ok(allowed) => {
            let identity = headers::identity(allowed.peer()).into_iter();
            respond(200, identity.filter_map(|(name, value)| Some((name, value?))), String::new())
        }
        Err(denial) => respond(denial.http_status(), refusal_headers(&denial), String::new()),
    })
}

/// The fault is the proxy's or the agent's, so the status never blames the proxy's client.
fn undecided(status: &Status) -> Answer {
    let (code, reason) = match status.code() {
        Code::NotFound => (404, "not_found"),
        Code::PermissionDenied => (500, "unknown_receiver"),
        _ => (503, "unavailable"),
    };
    respond(code, [(headers::REASON, reason)], format!("{}\n", status.message()))
}

fn respond(status: u16, headers: impl IntoIterator<Item = (&'static str, impl AsRef<str>)>, body: String) -> Answer {
    let start = Response::builder().status(status);
    let built = headers.into_iter().fold(start, |answer, (name, value)| answer.header(name, value.as_ref()));
    built.body(body.into()).unwrap_or_else(|_| {
        let mut failed = Answer::default();
        *failed.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        failed
    })
}
