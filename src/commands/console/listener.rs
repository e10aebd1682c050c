//! HTTP: the page's files, and `/api/VIEW` behind the gate.

use std::{convert::Infallible, rc::Rc, time::Duration};

use bonafide_runtime::{
    http1::{self, Response},
    listen,
};
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header, request::Parts};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tonic::{Code, Status};

use super::{Console, gate, query::Query, views};

const MAX_CONNECTIONS: usize = 256;
/// Other programs' cookies for the same host count too.
const MAX_HEAD_BYTES: usize = 64 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
const SERVER_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(45);

const HEADERS: [(&str, &str); 6] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-store"),
];

macro_rules! files {
    ($($name:literal),*) => { &[$((concat!("/", $name), include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "dom.js",
    "format.js",
    "main.js",
    "panel.js",
    "views/audit.js",
    "views/edges.js",
    "views/entries.js",
    "views/migrations.js",
    "views/nodes.js",
    "views/overview.js",
    "views/proposals.js",
    "views/revocations.js",
    "views/rotations.js"
];

pub async fn serve(listener: TcpListener, console: Rc<Console>) {
    let mut open = listen::Newest::new(MAX_CONNECTIONS);
    loop {
        let ((stream, _), console) = (listen::accept(|| listener.accept()).await, console.clone());
        let serving = tokio::task::spawn_local(async move {
            let service = service_fn(|request: http::Request<Incoming>| {
                let (head, console) = (request.into_parts().0, console.clone());
                async move { Ok::<_, Infallible>(answer(&console, &head).await) }
            });
            let connection = http1::bounded(MAX_HEAD_BYTES, HEAD_TIMEOUT)
                .keep_alive(false)
                .serve_connection(TokioIo::new(stream), service);
            // A browser that fails or stalls has only itself to tell.
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
        });
        open.keep(serving).await;
    }
}

async fn answer(console: &Console, head: &Parts) -> Response {
    if !gate::names_loopback(&head.headers) {
        return refusal(
            StatusCode::MISDIRECTED_REQUEST,
            "the console answers only to localhost and loopback addresses",
        );
    }
    if head.method != Method::GET {
        let mut refused = refusal(StatusCode::METHOD_NOT_ALLOWED, "the console only reads");
        refused.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET"));
        return refused;
    }
    match head.uri.path().strip_prefix("/api/") {
        None => file(head.uri.path()),
        Some(_) if !gate::is_same_origin(&head.headers) => {
            refusal(StatusCode::FORBIDDEN, "only the console's own page may ask")
        }
        Some("session") => match console.gate.open(&head.headers) {
            Some(session) => {
                eprintln!("A browser has opened the link. If it was not yours, press Ctrl-C.");
                data(StatusCode::OK, &json!({ "session": session, "trust_domain": console.upstream.domain }))
            }
            None => refusal(StatusCode::UNAUTHORIZED, "this link has been used, or is another console's"),
        },
        Some(_) if !console.gate.admits(&head.headers) => {
            refusal(StatusCode::UNAUTHORIZED, "this browser has not opened the console's link")
        }
        Some(view) => match ask(console, view, head.uri.query().unwrap_or_default()).await {
            Ok(value) => data(StatusCode::OK, &value),
            Err(status) => refusal(http_status(status.code()), status.message()),
        },
    }
}

async fn ask(console: &Console, view: &str, query: &str) -> Result<Value, Status> {
    let query = Query::parse(query)?;
    let asked = console.upstream.ask(async |channel| views::read(channel, view, &query).await);
    let silent = || Status::unavailable(format!("the server has not answered for {}s", SERVER_TIMEOUT.as_secs()));
    tokio::time::timeout(SERVER_TIMEOUT, asked).await.map_err(|_| silent())?
}

fn http_status(code: Code) -> StatusCode {
    match code {
        Code::PermissionDenied | Code::Unauthenticated => StatusCode::FORBIDDEN,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::BAD_GATEWAY,
    }
}

fn file(path: &str) -> Response {
    let path = if path == "/" { "/index.html" } else { path };
    let Some((_, text)) = FILES.iter().find(|(name, _)| *name == path) else {
        return refusal(StatusCode::NOT_FOUND, "there is no such page");
    };
    let content_type = match path.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    respond(StatusCode::OK, content_type, Bytes::from(*text))
}

fn refusal(status: StatusCode, why: &str) -> Response {
    data(status, &json!({ "error": why }))
}

fn data(status: StatusCode, value: &Value) -> Response {
    respond(status, "application/json", value.to_string().into())
}

fn respond(status: StatusCode, content_type: &'static str, body: Bytes) -> Response {
    let mut response = http1::response(status, content_type, body);
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
