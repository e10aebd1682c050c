//! A partner that is not Bonafide: its keys, and a loopback HTTPS endpoint that answers as a test tells it to.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use bonafide_core::{Bundle, JwtAuthority, PublicKey, X509Authority, jws, pem};
use bonafide_testkit::in_time;
use bonafide_tls::{Identity, IdentitySource, PrivateKey, UnknownServer, client_config, clock, server_config};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, KeyUsagePurpose, SanType};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, rustls::server::NoClientAuth, server::TlsStream};

use super::kit::API;

/// A root, which serves as a web CA too, and a JWT key.
pub struct Keys {
    root: CertifiedIssuer<'static, KeyPair>,
    jwt: PrivateKey,
}

impl Keys {
    pub fn new() -> Self {
        Self::ending_in(4000)
    }

    pub fn ending_in(year: i32) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let root = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        Self { root, jwt: PrivateKey::generate().unwrap() }
    }

    pub fn root_pem(&self) -> String {
        pem::encode("CERTIFICATE", [self.root.der()])
    }

    pub fn bundle(&self, sequence: u64) -> Bundle {
        let key = PublicKey::from_spki(&self.jwt.spki()).unwrap();
        Bundle {
            x509_authorities: vec![X509Authority::new(self.root.der().to_vec(), false).unwrap()],
            jwt_authorities: vec![JwtAuthority { key_id: "key".into(), key, expires_at: None, stamping: false }],
            sequence,
            refresh_hint: Some(Duration::from_secs(1)),
        }
    }

    /// The PEM certificate and key of a server: for `id` if there is one, and otherwise for 127.0.0.1.
    pub fn server_files(&self, id: Option<&str>) -> (String, String) {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name = rcgen::DistinguishedName::new();
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.subject_alt_names =
            vec![id.map_or(SanType::IpAddress([127, 0, 0, 1].into()), |id| SanType::URI(id.try_into().unwrap()))];
        let certificate = params.signed_by(&key, &self.root).unwrap();
        (pem::encode("CERTIFICATE", [certificate.der()]), pem::encode("PRIVATE KEY", [key.serialize_der()]))
    }

    /// A token for [`API`] that asserts the tenant `acme`.
    pub fn token(&self, id: &str, key_id: &str) -> String {
        let header = json!({ "alg": "ES256", "kid": key_id });
        let now = clock::now().unix();
        let claims = json!({ "sub": id, "aud": API, "iat": now, "exp": now + 900, "attributes": { "tenant": "acme" } });
        let signed = [header, claims].map(|part| jws::encode(part.to_string())).join(".");
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, self.jwt.pkcs8()).unwrap();
        format!("{signed}.{}", jws::encode(key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap()))
    }
}

/// An HTTP/1.1 response.
#[derive(Debug, Clone)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Its end is the connection's.
    fn encode(&self) -> Vec<u8> {
        let headers: String = self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        [format!("HTTP/1.1 {} -\r\nconnection: close\r\n{headers}\r\n", self.status).as_bytes(), &self.body].concat()
    }
}

/// Sends `METHOD TARGET` with `headers`, whoever answers. Gives the server's certificate too.
pub async fn request(address: SocketAddr, line: &str, headers: &str) -> io::Result<(Response, Vec<u8>)> {
    let config = client_config(Arc::new(UnknownServer), IdentitySource::fixed(None), true).unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    let mut stream = connector.connect(address.ip().into(), TcpStream::connect(address).await?).await?;
    let certificate = stream.get_ref().1.peer_certificates().unwrap()[0].to_vec();
    stream
        .write_all(format!("{line} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n{headers}\r\n").as_bytes())
        .await?;
    let mut bytes = Vec::new();
    in_time(line, stream.read_to_end(&mut bytes)).await?;
    let end = bytes.windows(4).position(|four| four == b"\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    let head = std::str::from_utf8(&bytes[..end]).unwrap();
    let headers =
        head.lines().filter_map(|line| line.split_once(": ")).map(|(name, value)| (name.into(), value.into()));
    let status = head.split(' ').nth(1).unwrap().parse().unwrap();
    Ok((Response { status, headers: headers.collect(), body: bytes[end + 4..].into() }, certificate))
}

pub async fn get(address: SocketAddr, target: &str) -> Response {
    request(address, &format!("GET {target}"), "").await.unwrap().0
}

#[derive(Clone)]
pub enum Answer {
    Send(Response),
    /// Sends it, and then neither more nor the end.
    Hang(Response),
    /// Sends it with its length, and takes the next request.
    Keep(Response),
    /// Closes the connection without a word.
    Drop,
    /// Passes the request on.
    Forward(SocketAddr),
}

type Script = Box<dyn Fn(&str) -> Answer + Send>;

struct Shared {
    identity: Identity,
    script: Script,
    requests: Vec<String>,
    hanging: usize,
    connections: usize,
}

pub struct StandIn {
    address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
    accepting: JoinHandle<()>,
}

fn identity((certificate, key): (String, String)) -> Identity {
    Identity::new(pem::certificates(certificate.as_bytes()).unwrap(), pem::private_key(key.as_bytes()).unwrap())
        .unwrap()
}

impl StandIn {
    /// Serves the first bundle of `keys`, as `id` or else as a web server.
    pub async fn start(keys: &Keys, id: Option<&str>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, first) = (listener.local_addr().unwrap(), Response::new(200, keys.bundle(1).to_json()));
        let script = Box::new(move |_: &str| Answer::Send(first.clone()));
        let shared = Shared {
            identity: identity(keys.server_files(id)),
            script,
            requests: Vec::new(),
            hanging: 0,
            connections: 0,
        };
        let shared = Arc::new(Mutex::new(shared));
        let (for_tls, for_answers) = (shared.clone(), shared.clone());
        let current = IdentitySource::new(move || Some(for_tls.lock().unwrap().identity.clone()));
        let acceptor = TlsAcceptor::from(Arc::new(server_config(Arc::new(NoClientAuth), current, true).unwrap()));
        let accepting = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                connections.spawn(serve(listener.accept().await.unwrap().0, acceptor.clone(), for_answers.clone()));
            }
        });
        Self { address, shared, accepting }
    }

    pub fn url(&self) -> String {
        format!("https://{}/", self.address)
    }

    pub fn present(&self, keys: &Keys, id: Option<&str>) {
        self.shared.lock().unwrap().identity = identity(keys.server_files(id));
    }

    /// `script` gets each request's head.
    pub fn answer_by(&self, script: impl Fn(&str) -> Answer + Send + 'static) {
        self.shared.lock().unwrap().script = Box::new(script);
    }

    pub fn answer(&self, answer: Answer) {
        self.answer_by(move |_| answer.clone());
    }

    pub fn send(&self, response: Response) {
        self.answer(Answer::Send(response));
    }

    pub fn send_bundle(&self, bundle: &Bundle) {
        self.send(Response::new(200, bundle.to_json()));
    }

    /// The requests so far.
    pub fn requests(&self) -> Vec<String> {
        self.shared.lock().unwrap().requests.clone()
    }

    pub fn connections(&self) -> usize {
        self.shared.lock().unwrap().connections
    }

    /// How many clients still wait for the end of an [`Answer::Hang`].
    pub fn hanging(&self) -> usize {
        self.shared.lock().unwrap().hanging
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

async fn serve(stream: TcpStream, acceptor: TlsAcceptor, shared: Arc<Mutex<Shared>>) -> io::Result<()> {
    shared.lock().unwrap().connections += 1;
    let mut stream = BufReader::new(acceptor.accept(stream).await?);
    while answer_one(&mut stream, &shared).await? {}
    Ok(())
}

/// True if the connection stays open.
async fn answer_one(stream: &mut BufReader<TlsStream<TcpStream>>, shared: &Mutex<Shared>) -> io::Result<bool> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head).await? == 0 {
            return Ok(false);
        }
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = String::new();
    (&mut *stream).take(length.unwrap_or(0)).read_to_string(&mut body).await?;
    let answer = {
        let mut shared = shared.lock().unwrap();
        shared.requests.push(head.clone() + &body);
        (shared.script)(&head)
    };
    let response = match answer {
        Answer::Send(response) => response,
        Answer::Keep(Response { status, body, .. }) => {
            let head = format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n", body.len());
            stream.write_all(&[head.as_bytes(), &body].concat()).await?;
            return stream.flush().await.map(|()| true);
        }
        Answer::Drop => return Ok(false),
        Answer::Forward(address) => request(address, head.split_once(" HTTP/").unwrap().0, "").await?.0,
        Answer::Hang(response) => {
            stream.write_all(&response.encode()).await?;
            shared.lock().unwrap().hanging += 1;
            let gone = stream.read_u8().await;
            shared.lock().unwrap().hanging -= 1;
            return gone.map(|_| false);
        }
    };
    stream.write_all(&response.encode()).await?;
    stream.shutdown().await.map(|()| false)
}
