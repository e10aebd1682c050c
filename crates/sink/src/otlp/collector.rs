//! One HTTP/1.1 connection to a collector, for a caller that blocks.

use std::{io, sync::Arc, time::Duration};

use http::{HeaderMap, HeaderValue, Request, Response, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{body::Bytes, client::conn::http1};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    runtime::Runtime,
};
use tokio_rustls::TlsConnector;

/// For one request, its connection included. It is OpenTelemetry's default.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;

type Sender = http1::SendRequest<Full<Bytes>>;

pub struct Collector {
    host: String,
    port: u16,
    path: String,
    headers: HeaderMap,
    tls: Option<(TlsConnector, ServerName<'static>)>,
    /// Made by the first request: a runtime must not be dropped on the thread of another.
    link: Option<(Runtime, Option<Sender>)>,
}

pub fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}

fn connector(roots_file: Option<String>) -> io::Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    let (added, _) = roots.add_parsable_certificates(match &roots_file {
        Some(file) => CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>)
            .map_err(|error| invalid(format!("can't read {file}: {error}")))?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if added == 0 {
        return Err(invalid(format!("{} holds no root certificate", roots_file.as_deref().unwrap_or("the system"))));
    }
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}

async fn speak_http(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Sender> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    // Its failure reaches the next request.
    tokio::spawn(connection);
    Ok(sender)
}

impl Collector {
    pub fn new(url: &str, mut headers: HeaderMap, roots_file: Option<String>) -> io::Result<Self> {
        let bad_form = || invalid("it reads http://HOST:PORT or https://HOST:PORT, with or without a path");
        let url: Uri = url.parse().map_err(|_| bad_form())?;
        let (authority, is_secure) = match (url.authority(), url.scheme_str()) {
            (Some(authority), Some(scheme @ ("http" | "https"))) => (authority, scheme == "https"),
            _ => return Err(bad_form()),
        };
        if authority.as_str().contains('@') {
            return Err(invalid("it holds no password; set OTEL_EXPORTER_OTLP_HEADERS"));
        }
        let has_bad_port = authority.port_u16().is_none() && authority.as_str() != authority.host();
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let name = ServerName::try_from(host.clone()).ok().filter(|_| !has_bad_port).ok_or_else(bad_form)?;
        let tls = is_secure.then(|| connector(roots_file)).transpose()?.map(|connector| (connector, name));
        headers.insert(header::HOST, HeaderValue::from_str(authority.as_str()).map_err(|_| bad_form())?);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        headers.insert(header::USER_AGENT, HeaderValue::from_static(concat!("bonafide/", env!("CARGO_PKG_VERSION"))));
        let path = if url.path() == "/" { "/v1/logs" } else { url.path() };
        let path = url.query().map_or_else(|| path.into(), |query| format!("{path}?{query}"));
        let port = authority.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        Ok(Self { host, port, path, headers, tls, link: None })
    }

    async fn connect(&self) -> io::Result<Sender> {
        let stream = TcpStream::connect((self.host.as_str(), self.port)).await?;
        stream.set_nodelay(true)?;
        match &self.tls {
            Some((connector, name)) => speak_http(connector.connect(name.clone(), stream).await?).await,
            None => speak_http(stream).await,
        }
    }

    async fn send(&self, mut sender: Sender, body: Bytes) -> io::Result<(Sender, Response<Bytes>)> {
        let mut request = Request::post(self.path.as_str()).body(Full::new(body)).map_err(io::Error::other)?;
        *request.headers_mut() = self.headers.clone();
        sender.ready().await.map_err(io::Error::other)?;
        let (head, answer) = sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
        // The status has decided already, and sending again could record a call twice.
        let answer = Limited::new(answer, MAX_ANSWER_BYTES).collect().await.map(|whole| whole.to_bytes());
        Ok((sender, Response::from_parts(head, answer.unwrap_or_default())))
    }

    pub fn post(&mut self, body: Bytes) -> io::Result<Response<Bytes>> {
        let (runtime, idle) = match self.link.take() {
            Some(link) => link,
            None => (tokio::runtime::Builder::new_current_thread().enable_all().build()?, None),
        };
        let attempt = async {
            // The collector may have closed an idle connection, which is no failure.
            if let Some(sender) = idle
                && let Ok(answered) = self.send(sender, body.clone()).await
            {
                return Ok(answered);
            }
            self.send(self.connect().await?, body).await
        };
        let outcome = runtime.block_on(async { tokio::time::timeout(TIMEOUT, attempt).await });
        let (idle, answer) = match outcome {
            Ok(Ok((sender, answer))) => (Some(sender), Ok(answer)),
            Ok(Err(error)) => (None, Err(error)),
            Err(_) => (None, Err(io::Error::new(io::ErrorKind::TimedOut, "no answer within 10 seconds"))),
        };
        self.link = Some((runtime, idle));
        answer
    }
}
