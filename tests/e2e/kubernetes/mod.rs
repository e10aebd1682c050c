//! The server's side of Kubernetes, against a stand-in API server. Real clusters and kubelets are in `interop/`.

mod api_server;
mod nodes;
mod secrets;
mod templates;
