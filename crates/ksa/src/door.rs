//! The socket that kube-apiserver calls.

use std::{
    os::{linux::net::SocketAddrExt, unix::net},
    sync::Arc,
};

use anyhow::Context;
use bonafide_proto::kubernetes::{
    FetchKeysRequest, FetchKeysResponse, MetadataRequest, MetadataResponse, SignJwtRequest, SignJwtResponse,
    external_jwt_signer_server::{ExternalJwtSigner, ExternalJwtSignerServer},
};
use bonafide_runtime::{
    AnyAuthority, Shutdown, grpc,
    listen::{self, UnixSocket},
};
use tokio::{net::UnixListener, sync::Semaphore};
use tonic::{Request, Response, Status, body::Body};

use crate::{options::Settings, signer::Signer};

const LIMITS: grpc::Limits = grpc::Limits { concurrent_calls: 1024, keep_alive: None };
/// A token travels in a header, and the API server takes no larger ones.
const MAX_REQUEST_BYTES: usize = 1 << 20;
/// How many requests of more than [`USUAL_REQUEST_BYTES`] may be arriving.
const LARGE_REQUESTS: usize = 64;
/// With the five bytes that precede a message.
const USUAL_REQUEST_BYTES: usize = (16 << 10) + 5;

pub enum Door {
    File(UnixSocket),
    Abstract(UnixListener),
}

pub fn abstract_name(settings: &Settings) -> Option<&str> {
    settings.socket.to_str()?.strip_prefix('@')
}

/// Whether something listens on an abstract socket.
pub fn is_taken(name: &str) -> bool {
    net::SocketAddr::from_abstract_name(name).and_then(|address| net::UnixStream::connect_addr(&address)).is_ok()
}

/// Of a socket that is a file.
pub fn mode(settings: &Settings) -> u32 {
    if settings.api_server_uid == rustix::process::geteuid().as_raw() { 0o600 } else { 0o666 }
}

impl Door {
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        let Some(name) = abstract_name(settings) else {
            return listen::unix(&settings.socket, mode(settings), None).map(Self::File);
        };
        let bind = || {
            let listener = net::UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(name)?)?;
            listener.set_nonblocking(true)?;
            UnixListener::from_std(listener)
        };
        bind().map(Self::Abstract).with_context(|| format!("can't listen on @{name}"))
    }

    pub async fn serve(self, signer: Arc<Signer>, shutdown: Shutdown) {
        let listener = match &self {
            Self::File(socket) => &socket.listener,
            Self::Abstract(listener) => listener,
        };
        tracing::info!(socket = %signer.settings.socket.display(), "serving the API server");
        let service = ExternalJwtSignerServer::new(Api(signer.clone())).max_decoding_message_size(MAX_REQUEST_BYTES);
        let large = Arc::new(Semaphore::new(LARGE_REQUESTS));
        loop {
            let (stream, _) = listen::accept(|| listener.accept()).await;
            // An abstract socket has no permissions, and root passes those of a file.
            let uid = stream.peer_cred().ok().map(|peer| peer.uid());
            if uid != Some(signer.settings.api_server_uid) {
                if (signer.refused_callers.inc() + 1).is_power_of_two() {
                    tracing::warn!(uid, "refused a caller that is not the API server's user; see --api-server-uid");
                }
                continue;
            }
            let (service, shutdown, large) = (service.clone(), shutdown.clone(), large.clone());
            tokio::spawn(async move {
                let route = |request| grpc::call(&service, metered(as_v1(request), large.clone()));
                grpc::serve(AnyAuthority::new(stream), LIMITS, route, shutdown.begun()).await;
            });
        }
    }
}

fn metered(request: grpc::Request, large: Arc<Semaphore>) -> http::Request<Body> {
    let busy = |_| Status::resource_exhausted("too many large requests are in progress");
    let take_place = move || large.clone().try_acquire_owned().map_err(busy);
    request.map(|body| grpc::metered(Body::new(body), USUAL_REQUEST_BYTES, None, take_place))
}

/// Kubernetes 1.32 and 1.33 send the same messages under another package name.
fn as_v1(mut request: grpc::Request) -> grpc::Request {
    let renamed = request.uri().path().strip_prefix("/v1alpha1.").and_then(|rest| format!("/v1.{rest}").parse().ok());
    if let Some(uri) = renamed {
        *request.uri_mut() = uri;
    }
    request
}

struct Api(Arc<Signer>);

#[tonic::async_trait]
impl ExternalJwtSigner for Api {
    async fn sign(&self, request: Request<SignJwtRequest>) -> Result<Response<SignJwtResponse>, Status> {
        self.0.sign(&request.get_ref().claims).await.map(Response::new)
    }

    async fn fetch_keys(&self, _: Request<FetchKeysRequest>) -> Result<Response<FetchKeysResponse>, Status> {
        // An error would stop an API server that is starting, whereas it waits a minute for an answer.
        drop(self.0.served.subscribe().wait_for(|served| !served.keys.keys.is_empty()).await);
        let _logged_and_tried_again = self.0.note_first_use().await;
        Ok(Response::new(self.0.served().keys.clone()))
    }

    async fn metadata(&self, _: Request<MetadataRequest>) -> Result<Response<MetadataResponse>, Status> {
        Ok(Response::new(MetadataResponse { max_token_expiration_seconds: self.0.settings.max_token_seconds }))
    }
}
