//! Authorizing calls where they arrive. It needs the default feature `receiver`, which brings in Cedar.
//!
//! ```no_run
//! use axum::{Extension, Router, routing::get};
//! use bonafide_workload::{Authorizer, Choice, Client, X509Source, receiver::*};
//!
//! # async fn example(listener: tokio::net::TcpListener) -> Result<(), bonafide_workload::BoxError> {
//! let client = Client::from_env()?;
//! let identity = X509Source::connect(&client, Choice::Only).await?;
//! let gate = Gate::connect(&client, DecisionLog::new(std::io::stdout())?).await?;
//! let acceptor = Acceptor::new(&gate, &identity, Authorizer::any(), ClientCertificate::Required);
//! let routes = vec![Route::new("GET /hello", "reports-api", "Greet")?];
//! let app = Router::new().route("/hello", get(async |pass: Extension<Pass>| pass.peer().id().to_string()));
//! Server::new(acceptor, routes.try_into()?).serve(listener, app, std::future::pending()).await;
//! # Ok(())
//! # }
//! ```
//!
//! [`Server`] and [`AuthorizeLayer`] are made of these:
//!
//! | Piece | One for each | Job |
//! | --- | --- | --- |
//! | [`Gate`] | process | live trust and policies, the decision log, verified tokens; watches every session |
//! | [`Acceptor`] | listener | TLS handshakes, which give a [`Connection`] |
//! | [`Session`] | connection | admits requests or a TCP call, and says when to drain and when to cut |
//! | [`Pass`] | running call | who called; cuts the call's future and bodies when its permission goes |
//! | [`Http`] | listener | serves HTTP/1.1 and HTTP/2 on a connection, with that drain and cut |
//!
//! A proxy, or a server with an accept loop of its own, puts them together like this:
//!
//! ```no_run
//! # use std::{convert::Infallible, sync::Arc};
//! # use bonafide_workload::receiver::*;
//! # use http::{Request, Response};
//! # use hyper::body::Incoming;
//! # async fn forward(_: Request<Guarded<Incoming>>) -> Result<Response<String>, Infallible> { Ok(Response::default()) }
//! # async fn example(acceptor: Acceptor, routes: Arc<Routes>, tcp: tokio::net::TcpStream) -> Result<(), bonafide_workload::BoxError> {
//! let connection = acceptor.accept(tcp).await?;
//! let session = connection.session().clone();
//! let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
//!     let admitted = session.admit(&routes, &mut request);
//!     async move {
//!         match admitted {
//!             Ok(pass) => {
//!                 pass.write_identity(request.headers_mut());
//!                 let request = request.map(|body| pass.guard_request(body));
//!                 pass.respond(forward(request)).await
//!             }
//!             Err(denial) => Ok(refusal(&denial, request.headers())),
//!         }
//!     }
//! });
//! Http::default().serve(connection, service, std::future::pending()).await?;
//! # Ok(())
//! # }
//! ```

mod acceptor;
mod answer;
mod gate;
mod http;
mod layer;
mod pass;
mod session;
mod tokens;

pub use acceptor::{Acceptor, ClientCertificate, Connection};
pub use answer::{Guarded, cut_response, is_grpc, refusal};
pub use bonafide_policy::{Call, Checking, DecisionLog, Denial, Resource, Route, RouteError, Routes, Rules, headers};
pub use bonafide_sink::Sink;
pub use gate::Gate;
pub use layer::{Authorize, AuthorizeLayer, Server};
pub use pass::Pass;
pub use session::{Accepted, Session};

pub use self::http::Http;
