//! Serving HTTP/1 with answers that are whole in memory: metrics, the federation endpoint and the console.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, StatusCode, header::CONTENT_TYPE};
use http_body_util::Full;
use hyper::server::conn::http1::Builder;
use hyper_util::rt::TokioTimer;

pub type Response = http::Response<Full<Bytes>>;

/// For a caller that may send too much, or too slowly.
pub fn bounded(max_head_bytes: usize, head_timeout: Duration) -> Builder {
    let mut builder = Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(head_timeout);
    builder.max_header_size(max_head_bytes).max_buf_size(max_head_bytes);
    builder
}

pub fn response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
