//! The Workload API, and the attestation behind it, as a workload sees them on the wire.

use std::{
    collections::HashSet,
    env,
    io::{Read, Write},
    os::{fd::OwnedFd, unix::net::UnixStream},
    process::{Command, Stdio},
};

use bonafide_core::{Bundle, sha256};
use bonafide_proto::{
    channel::Channel,
    v1::{self, ExplainRequest, admin_client::AdminClient, local_client::LocalClient},
    workload::{spiffe_workload_api_client::SpiffeWorkloadApiClient, *},
};
use bonafide_testkit::*;
use bonafide_tls::clock;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::task::JoinSet;
use tonic::{Code, Status, Streaming};

/// An HTTP/2 client's first bytes, with empty settings.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const NO_HASH: &str = "unix:sha256:0000000000000000000000000000000000000000000000000000000000000000";

struct Node {
    server: Server,
    agent: Agent,
}

impl Node {
    async fn start(server_flags: &str, agent_flags: &str) -> Self {
        let server = Server::start("a.test", server_flags).await;
        let agent = Agent::join(&server.invite("/node").await, agent_flags).await;
        Self { server, agent }
    }

    /// One on which this test is `/web`.
    async fn with_web(server_flags: &str) -> Self {
        let node = Self::start(server_flags, "").await;
        node.entry("/web", "").await;
        node
    }

    /// Creates an entry for this test, and waits until the agent has it.
    async fn entry(&self, path: &str, flags: impl Words) -> String {
        let id = self.server.create_entry(path, "/node", flags).await;
        self.in_step().await;
        id
    }

    async fn in_step(&self) {
        let entries = self.server.admin("status").json().await["entries"].as_f64().unwrap();
        eventually("the agent has every entry", async || self.agent.metric("bonafide_agent_entries").await == entries)
            .await;
    }

    async fn tokens(&self, audiences: &[&str], id: &str) -> Result<Vec<Jwtsvid>, Status> {
        let request = JwtsvidRequest { audience: audiences.words(), spiffe_id: id.into() };
        Ok(self.agent.client().await.fetch_jwtsvid(request).await?.into_inner().svids)
    }

    async fn signed(&self, profile: &str) -> f64 {
        self.agent.metric(&format!(r#"bonafide_agent_signings_total{{profile="{profile}",outcome="ok"}}"#)).await
    }
}

fn paths(message: &X509svidResponse) -> Vec<&str> {
    message.svids.iter().map(|svid| svid.spiffe_id.trim_start_matches("spiffe://a.test")).collect()
}

async fn next_svid(stream: &mut Streaming<X509svidResponse>) -> X509svid {
    next_message(stream).await.unwrap().svids.remove(0)
}

fn code<T>(answer: Result<T, Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test]
async fn every_call_needs_the_header_and_an_identity() {
    let node = Node::start("", "").await;
    node.entry("/nearly", "--selector unix:gid:4000000000").await;
    let mut bare = SpiffeWorkloadApiClient::new(node.agent.channel().await);
    assert_eq!(code(bare.fetch_x509svid(X509svidRequest {}).await), Code::InvalidArgument);

    let mut client = node.agent.client().await;
    let codes = [
        code(client.fetch_x509svid(X509svidRequest {}).await),
        code(client.fetch_x509_bundles(X509BundlesRequest {}).await),
        code(client.fetch_jwt_bundles(JwtBundlesRequest {}).await),
        code(node.agent.fetch_jwt("api").await),
        code(node.agent.validate_jwt("a.b.c", "api").await),
        code(LocalClient::new(node.agent.channel_with_header().await).watch_trust(v1::WatchTrustRequest {}).await),
    ];
    assert_eq!(codes, [Code::PermissionDenied; 6]);
    assert_eq!(
        code(AdminClient::new(node.agent.channel().await).get_status(v1::GetStatusRequest {}).await),
        Code::Unimplemented
    );
    for labels in [r#"method="FetchJWTSVID",code="PermissionDenied""#, r#"method="unknown",code="Unimplemented""#] {
        assert_eq!(node.agent.metric(&format!("bonafide_agent_calls_total{{{labels}}}")).await, 1.0);
    }
}

#[tokio::test]
async fn both_bundle_calls_carry_the_domains_keys() {
    let node = Node::with_web("").await;
    let expected = Bundle::from_json(node.server.admin("bundle show --format spiffe").ok().await.as_bytes()).unwrap();
    let mut client = node.agent.client().await;
    let mut roots = client.fetch_x509_bundles(X509BundlesRequest {}).await.unwrap().into_inner();
    let mut keys = client.fetch_jwt_bundles(JwtBundlesRequest {}).await.unwrap().into_inner();
    let only = |bytes: Vec<u8>| [("spiffe://a.test".to_owned(), bytes.into())].into();
    assert_eq!(next_message(&mut roots).await.unwrap().bundles, only(expected.x509_der()));
    assert_eq!(next_message(&mut keys).await.unwrap().bundles, only(expected.to_jwks().into()));
    assert_eq!(node.agent.fetch_x509().await.unwrap().svids[0].bundle, expected.x509_der());
}

#[tokio::test]
async fn a_stream_gets_one_whole_message_for_each_change_that_concerns_it() {
    let node = Node::start("", "").await;
    let web = node.entry("/web", "--hint inside").await;
    let mut stream = node.agent.x509_stream().await.unwrap();
    let first = next_svid(&mut stream).await;

    // None of these three changes what the caller has.
    node.entry("/other", "--selector unix:gid:4000000000").await;
    node.entry("/tokens-only", "--profile jwt").await;
    let shadowed = node.entry("/shadowed", "--hint inside").await;
    let urgent = node.entry("/urgent", "--priority 5 --no-prefetch").await;
    let message = next_message(&mut stream).await.unwrap();
    assert_eq!(paths(&message), ["/urgent", "/web"]);
    assert_eq!(message.svids[1], first);

    node.server.admin(["entry", "update", &web, "--dns", "web.example"]).ok().await;
    let edited = next_message(&mut stream).await.unwrap().svids.remove(1);
    assert!(edited.x509_svid.windows(11).any(|bytes| bytes == b"web.example"));
    assert_ne!(edited.x509_svid_key, first.x509_svid_key);

    for (entry, left) in [(web, &["/urgent", "/shadowed"][..]), (urgent, &["/shadowed"])] {
        node.server.delete_entry(&entry).await;
        assert_eq!(paths(&next_message(&mut stream).await.unwrap()), left);
    }
    node.server.delete_entry(&shadowed).await;
    assert_eq!(code(next_message(&mut stream).await), Code::PermissionDenied);
}

#[tokio::test]
async fn the_order_of_svids_outlasts_a_restart() {
    let mut node = Node::start("", "").await;
    let oldest_first = ["/m", "/z", "/a", "/k"];
    for path in oldest_first {
        node.entry(path, "").await;
    }
    node.agent.restart().await;
    assert_eq!(paths(&node.agent.fetch_x509().await.unwrap()), oldest_first);
}

#[tokio::test]
async fn short_lifetimes_renew_with_new_keys_and_without_a_loop_or_a_reconnect() {
    let started = clock::uptime();
    let node = Node::with_web("--x509-ttl 5s --jwt-ttl 5s").await;
    node.agent.fetch_jwt("api").await.unwrap();
    let (mut stream, mut keys) = (node.agent.x509_stream().await.unwrap(), HashSet::new());
    for _ in 0..6 {
        assert!(keys.insert(next_svid(&mut stream).await.x509_svid_key));
    }
    assert!(node.signed("x509").await <= 1.0 + clock::uptime().since(started).as_secs_f64());
    assert_eq!(node.agent.logs().matches("following the server").count(), 1);

    // The token was refreshed without being asked for, and then given up.
    eventually("the idle token is dropped", async || node.agent.metric("bonafide_agent_jwt_svids").await == 0.0).await;
    assert_eq!(node.signed("jwt").await, 3.0);
}

#[tokio::test]
async fn an_entry_that_expires_ends_its_streams() {
    let node = Node::start("", "").await;
    node.entry("/brief", "--expires-in 6s").await;
    let mut stream = node.agent.x509_stream().await.unwrap();
    let ended = eventually("the stream ends", async || next_message(&mut stream).await.err()).await;
    assert_eq!(ended.code(), Code::PermissionDenied);
    assert_eq!(code(node.agent.fetch_jwt("api").await), Code::PermissionDenied);
}

#[tokio::test]
async fn tokens_are_cached_by_their_whole_audience_set_and_follow_their_entry() {
    let node = Node::start("", "").await;
    let web = node.entry("/web", "").await;
    let token = async |audiences: &[&str]| node.tokens(audiences, "").await.unwrap().remove(0).svid;
    let both = token(&["a", "b"]).await;
    assert_eq!(token(&["b", "a", "b"]).await, both);
    assert_eq!(
        HashSet::from([both.clone(), token(&["a,b"]).await, token(&["a b"]).await, token(&["a"]).await]).len(),
        4
    );

    let (client, mut calls) = (node.agent.client().await, JoinSet::new());
    for mut client in vec![client; 50] {
        let request = JwtsvidRequest { audience: vec!["crowd".into()], spiffe_id: String::new() };
        calls.spawn(async move { client.fetch_jwtsvid(request).await.unwrap().into_inner().svids.remove(0).svid });
    }
    assert_eq!(calls.join_all().await.into_iter().collect::<HashSet<_>>().len(), 1);
    assert_eq!(node.signed("jwt").await, 5.0);

    node.server.admin(["entry", "update", &web, "--id", "spiffe://a.test/renamed"]).ok().await;
    let renamed =
        eventually("the token changes", async || Some(token(&["a", "b"]).await).filter(|new| *new != both)).await;
    assert_eq!(node.agent.validate_jwt(&renamed, "a").await.unwrap(), "spiffe://a.test/renamed");
}

#[tokio::test]
async fn profiles_audiences_and_unique_tokens_hold() {
    let node = Node::start("", "").await;
    node.entry("/certificates", "--profile x509").await;
    node.entry("/narrow", "--profile jwt --audience a --audience b --unique-jwt --hint h").await;
    assert_eq!(paths(&node.agent.fetch_x509().await.unwrap()), ["/certificates"]);
    let tokens = node.tokens(&["a", "b"], "").await.unwrap();
    assert_eq!((tokens.len(), &*tokens[0].spiffe_id, &*tokens[0].hint), (1, "spiffe://a.test/narrow", "h"));
    assert_ne!(node.tokens(&["a", "b"], "spiffe://a.test/narrow").await.unwrap()[0].svid, tokens[0].svid);
    for (audiences, id, expected) in [
        (&["a", "c"][..], "", Code::PermissionDenied),
        (&["a"], "spiffe://a.test/certificates", Code::PermissionDenied),
        (&["a"], "spiffe://a.test/nobody", Code::PermissionDenied),
        (&["a"], "narrow", Code::InvalidArgument),
        (&[""], "", Code::InvalidArgument),
        (&[], "", Code::InvalidArgument),
    ] {
        assert_eq!(code(node.tokens(audiences, id).await), expected, "{audiences:?} {id}");
    }
    assert_eq!(node.signed("jwt").await, 2.0);
}

#[tokio::test]
async fn validation_returns_the_claims_and_a_cached_verdict_vouches_for_nothing_else() {
    let node = Node::start("", "--log-level debug").await;
    node.entry("/web", "--attribute tenant=acme").await;
    let token = node.agent.fetch_jwt("api").await.unwrap();
    for _ in 0..2 {
        let request = ValidateJwtsvidRequest { audience: "api".into(), svid: token.clone() };
        let answer = node.agent.client().await.validate_jwtsvid(request).await.unwrap().into_inner();
        let claims = answer.claims.unwrap().fields;
        assert_eq!(claims["sub"], answer.spiffe_id.into());
        assert_eq!(
            claims["attributes"],
            std::collections::BTreeMap::from([("tenant".to_owned(), "acme".into())]).into()
        );
    }
    let (signed_part, _) = token.rsplit_once('.').unwrap();
    let (forged, huge) = (format!("{signed_part}.{}", "A".repeat(86)), "x".repeat(130 << 10));
    for (token, audience) in [(&*token, "other"), (&token, ""), (&forged, "api"), ("", "api"), (&huge, "api")] {
        assert_eq!(code(node.agent.validate_jwt(token, audience).await), Code::InvalidArgument);
    }
    assert!(!node.agent.logs().contains(signed_part));
}

#[tokio::test]
async fn the_program_is_attested_by_path_and_hash_and_explain_says_what_is_missing() {
    let node = Node::start("", "").await;
    let program = env::current_exe().unwrap();
    let path = format!("unix:path:{}", program.display());
    let hash = format!("unix:sha256:{}", hex::encode(sha256(&std::fs::read(&program).unwrap())));
    node.entry("/by-gid", format!("--selector unix:gid:{}", rustix::process::getegid().as_raw())).await;
    let mut stream = node.agent.x509_stream().await.unwrap();
    next_svid(&mut stream).await;
    node.entry("/wrong", ["--selector", &path, "--selector", NO_HASH]).await;
    node.entry("/exact", ["--selector", &path, "--selector", &hash]).await;
    assert_eq!(paths(&next_message(&mut stream).await.unwrap()), ["/by-gid", "/exact"]);
    let for_another_program = node.agent.workload("svid fetch x509").ok().await;
    assert!(for_another_program.contains("/by-gid") && !for_another_program.contains("/exact"));

    let mut local = LocalClient::new(node.agent.channel_with_header().await);
    let answer = local.explain(ExplainRequest { pid: std::process::id().cast_signed() }).await.unwrap().into_inner();
    assert!([path, hash, own_uid_selector()].iter().all(|one| answer.selectors.contains(one)), "{answer:?}");
    assert_eq!((answer.matches.len(), answer.nearest.len(), answer.problems.len()), (2, 1, 0), "{answer:?}");
    assert_eq!(answer.nearest[0].missing, [NO_HASH]);
    for pid in [0, -1, i32::MAX] {
        assert_eq!(code(local.explain(ExplainRequest { pid }).await), Code::NotFound);
    }
}

#[tokio::test]
async fn a_selector_that_cannot_be_had_matters_only_to_entries_that_need_it() {
    let node = Node::start("", "--max-hashed-mib 0").await;
    node.entry("/web", "").await;
    node.entry("/elsewhere", format!("--selector unix:path:/bin/elsewhere --selector {NO_HASH}")).await;
    assert_eq!(paths(&node.agent.fetch_x509().await.unwrap()), ["/web"]);
    node.entry("/hashed", ["--selector", NO_HASH]).await;
    let status = node.agent.fetch_x509().await.unwrap_err();
    assert!(status.code() == Code::Unavailable && status.message().contains("--max-hashed-mib"), "{status}");
}

/// Reads until the agent closes the connection, and fails if it doesn't.
fn assert_is_closed(mut socket: UnixStream) {
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    if let Err(error) = socket.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[tokio::test]
async fn a_connection_ends_when_another_process_writes_to_it() {
    let node = Node::with_web("").await;
    let mut socket = UnixStream::connect(node.agent.socket()).unwrap();
    socket.write_all(PREFACE).unwrap();
    // A well-formed acknowledgement of the agent's settings, so that only its writer is wrong.
    let lent = OwnedFd::from(socket.try_clone().unwrap());
    assert!(Command::new("printf").arg(r"\0\0\0\4\1\0\0\0\0").stdout(lent).status().unwrap().success());
    assert_is_closed(socket);
    node.agent.fetch_x509().await.unwrap();
}

#[tokio::test]
async fn a_connection_ends_when_its_process_exits() {
    const SOCKET: &str = "CONNECT_STDIN_TO";
    // The test runs itself as the process that connects, on a socket that its parent also holds.
    if let Some(path) = env::var_os(SOCKET) {
        rustix::net::connect(std::io::stdin(), &SocketAddrUnix::new(path).unwrap()).unwrap();
        rustix::io::write(std::io::stdin(), PREFACE).unwrap();
        return std::io::stdin().read_exact(&mut [0; 9]).unwrap();
    }
    let node = Node::with_web("").await;
    let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    let mut child = Command::new(env::current_exe().unwrap());
    child.arg("a_connection_ends_when_its_process_exits").env(SOCKET, node.agent.socket());
    assert!(child.stdin(socket.try_clone().unwrap()).stdout(Stdio::null()).status().unwrap().success());
    assert_is_closed(socket.into());
    eventually("nothing is left of it", async || node.agent.metric("bonafide_agent_connections").await == 0.0).await;
}

#[tokio::test]
async fn two_thousand_streams_that_nobody_reads_hold_up_nobody() {
    let node = Node::with_web("").await;
    let (client, mut calls) = (node.agent.client().await, JoinSet::new());
    for mut client in vec![client; 2000] {
        calls.spawn(async move { client.fetch_x509svid(X509svidRequest {}).await.unwrap() });
    }
    let unread = in_time("2,000 streams", calls.join_all()).await;
    assert_eq!(node.agent.metric("bonafide_agent_streams").await, 2000.0);

    let mut stream = node.agent.x509_stream().await.unwrap();
    next_svid(&mut stream).await;
    for (count, path) in [(2, "/second"), (3, "/third")] {
        node.entry(path, "").await;
        assert_eq!(next_message(&mut stream).await.unwrap().svids.len(), count);
    }
    drop((unread, stream));
    eventually("the streams are gone", async || node.agent.metric("bonafide_agent_streams").await == 0.0).await;
}

#[tokio::test]
async fn both_versions_of_reflection_list_the_workload_api() {
    let node = Node::start("", "").await;
    macro_rules! listing {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::{
                ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
                server_reflection_request::MessageRequest,
            };
            let message_request = Some(MessageRequest::ListServices(String::new()));
            let request = tokio_stream::once(ServerReflectionRequest { host: String::new(), message_request });
            let mut client = ServerReflectionClient::<Channel>::new(node.agent.channel().await);
            let mut answers = client.server_reflection_info(request).await.unwrap().into_inner();
            format!("{:?}", next_message(&mut answers).await.unwrap())
        }};
    }
    for listing in [listing!(v1), listing!(v1alpha)] {
        assert!(listing.contains("SpiffeWorkloadAPI") && listing.contains("bonafide.v1.Local"), "{listing}");
        assert!(!listing.contains("bonafide.v1.Admin"), "{listing}");
    }
}

#[tokio::test]
async fn an_edited_lifetime_reaches_an_open_stream_as_a_new_svid() {
    let node = Node::start("", "").await;
    let web = node.entry("/web", "").await;
    let mut stream = node.agent.x509_stream().await.unwrap();
    let before = leaf_of(&next_svid(&mut stream).await);
    node.server.admin(["entry", "update", &web, "--x509-ttl", "2h"]).ok().await;
    let after = leaf_of(&next_svid(&mut stream).await);
    assert_eq!([before, after].map(|leaf| leaf.not_after - leaf.not_before - 300), [900, 7200]);
}
