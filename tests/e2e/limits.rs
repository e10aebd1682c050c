//! The small limits of `docs/limits.md`, each at its value and one past it. `interop/tests/test_limits.py` has the rest.

use bonafide_proto::{channel::Channel, spire::types};
use bonafide_runtime::{config::Span, listen};
use bonafide_testkit::*;
use futures_util::{StreamExt, stream::FuturesUnordered};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status};

use crate::{federation::kit::write_file, simulated::*};

/// Past it an allocation fails, which ends the daemon.
fn cap_memory(daemon: &Daemon) {
    let most = Some(512 << 20);
    let pid = Pid::from_raw(daemon.pid().try_into().unwrap());
    prlimit(pid, Resource::Data, Rlimit { current: most, maximum: most }).unwrap();
}

fn text(length: usize) -> String {
    "x".repeat(length)
}

fn each(count: usize, item: impl Fn(usize) -> String) -> String {
    (0..count).map(item).collect()
}

/// A limit, what a refusal says of it, and what to try for a given size.
type Case<'a, T> = (usize, &'a str, &'a dyn Fn(usize) -> T);

async fn assert_hold<T>(cases: &[Case<'_, T>], command: impl Fn(T) -> Command) {
    let mut broken = Vec::new();
    for (limit, refusal, sized) in cases {
        let at = command(sized(*limit)).run().await;
        let past = command(sized(limit + 1)).run().await;
        if at.code != 0 || past.code == 0 || !past.stderr.contains(refusal) {
            broken.push(format!("{limit}, {refusal}: at it {:.300?}, and past it {:.300?}", at.stderr, past.stderr));
        }
    }
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}

#[tokio::test]
async fn entries_and_edges_hold_at_their_limits() {
    let (server, nobody) = (Server::start("a.test", "").await, Port::reserve());
    cap_memory(&server);
    let selecting = |selectors: String| {
        format!("[[entry]]\nid = 'spiffe://a.test/w'\nparent = 'spiffe://a.test/n'\nselectors = [{selectors}]\n")
    };
    let entry = |more: String| selecting("'t:x'".into()) + &more;
    let names = |count| each(count, |number| format!("'n{number}',"));
    let all_text = |bytes: usize| {
        let fixed = "espiffe://a.test/wspiffe://a.test/nt:x".len() + 16 * 2000;
        let audiences = each(16, |number| format!("'{number:02000}',"));
        entry(format!("entry_id = 'e'\nhint = '{}'\naudiences = [{audiences}]", text(bytes - fixed)))
    };
    let url = format!("https://{}/", nobody.address());
    let edge = |domain: &str, path: &str| {
        let source = format!("profile = 'https_web'\nurl = '{url}{path}'");
        format!("[[edge]]\ntrust_domain = '{domain}'\nallow = ['spiffe://{domain}']\n{source}\n")
    };
    let cases: &[Case<'_, String>] = &[
        (2048, "selector is at most 2048", &|n| selecting(format!("'t:{}'", text(n - 2)))),
        (256, "at most 256 selectors", &|n| selecting(each(n, |number| format!("'t:{number}',")))),
        (255, "entry ID is at most 255", &|n| entry(format!("entry_id = '{}'", text(n)))),
        (1024, "max length is 1024", &|n| entry(format!("hint = '{}'", text(n)))),
        (2048, "audience is 1 to 2048", &|n| entry(format!("audiences = ['{}']", text(n)))),
        (256, "at most 256", &|n| entry(format!("audiences = [{}]", names(n)))),
        (256, "at most 256", &|n| entry(format!("serves = [{}]", names(n)))),
        (256, "at most 256", &|n| entry(format!("dns_names = [{}]", names(n)))),
        (256, "at most 256", &|n| entry(format!("federates_with = [{}]", names(n)))),
        (64, "1 to 64 letters", &|n| entry(format!("attributes.{} = 'v'", text(n)))),
        (1024, "at most 1024 bytes", &|n| entry(format!("attributes.k = '{}'", text(n - 2)))),
        (32 << 10, "at most 32768 bytes", &all_text),
        (255, "at most 255 bytes", &|n| edge(&text(n), "")),
        (2048, "at most 2048 bytes", &|n| edge("b.test", &text(n - url.len()))),
        (255, "action is 1 to 255", &|n| edge("b.test", "") + &format!("grants.api = ['{}']", text(n))),
        (1000, "at most 1000 edges", &|n| each(n, |number| edge(&format!("d{number}.test"), ""))),
    ];
    assert_hold(cases, |file| server.admin("apply --dry-run -f").arg(write_file(&server, "file.toml", file))).await;
}

#[tokio::test]
async fn admin_commands_hold_at_their_limits() {
    let server = Server::start("a.test", "--federation-listen 127.0.0.1:0 --broker-issuer https://a.test/broker").await;
    cap_memory(&server);
    server.admin("policy set --audience api").arg(write_file(&server, "policy", "")).ok().await;
    let rule = |name: &str, role: &str, purpose: &str| {
        let fixed = "--cloud other --audience a --id spiffe://a.test/w";
        format!("credentials rule set {name} --role {role} --purpose {purpose} {fixed} ")
    };
    let migration = |bytes: usize| {
        let file = write_file(&server, "secret", text(bytes));
        format!("migration create m{bytes} --audience api --form bearer --rounds 1 --secret-file {}", file.display())
    };
    let members = |bytes: usize| {
        let thousands = each(65, |number| format!("--member spiffe://a.test/{number:0984} "));
        format!("migration group m4096 g {thousands} --member spiffe://a.test/{}", text(bytes - 65_016))
    };
    let proxy = |threads: usize| {
        let outbound = "listen = '127.0.0.1:0'\nupstream = 'unix:///b'\nserver_id = 'spiffe://a.test/b'";
        let config = format!("socket = 'unix:///a'\nthreads = {threads}\n[[outbound]]\n{outbound}");
        format!("proxy --check --config {}", write_file(&server, "proxy.toml", config).display())
    };
    let addresses = |count: usize| (1..=count).map(|port| format!("a.test:{port}")).collect::<Vec<_>>().join(",");
    let cases: &[Case<'_, String>] = &[
        (1024, "at most 1024 bytes", &|n| format!("revoke id spiffe://a.test/x{n} --reason {}", text(n))),
        (63, "63", &|n| rule(&text(n), "r", "p")),
        (600, "600", &|n| rule("r", &text(n), "p")),
        (600, "1 to 600 bytes", &|n| rule("r", "r", &text(n))),
        (1000, "000", &|n| rule("r", "r", "p") + &each(n - 1, |number| format!("--id spiffe://a.test/{number} "))),
        (3600, "from 5s to 1h", &|n| rule("r", "r", "p") + &format!("--ttl {n}s")),
        (4096, "1 to 4096 bytes", &migration),
        (64 << 10, "64 KiB of members", &members),
        (253, "up to 253", &|n| format!("ksa invite --cluster {}", text(n))),
        (32, "HOST:PORT", &|n| format!("node invite --no-token --address {}", addresses(n))),
        (3600, "lease", &|n| format!("maintenance --lease {n}s -- true")),
        (256, "from 1 to 256", &proxy),
        (100_000, "100000", &|n| format!("audit --last {n}")),
        (7 * 86_400, "7 days", &|n| format!("approvals require --proposal-ttl {n}s")),
    ];
    assert_hold(cases, |words| server.admin(words)).await;
}

#[tokio::test]
async fn workload_commands_hold_at_their_limits() {
    let dev = Dev::start("").await;
    cap_memory(&dev);
    dev.wait_for_svid(Dev::ID).await;
    let token = dev.fetch_jwt("api").await.unwrap();
    let padded = |bytes: usize| token.clone() + &" ".repeat(bytes - token.len());
    let (validate, file) = ("svid validate --audience api", dev.dir().join("token"));
    let from_file = |bytes: usize| {
        std::fs::write(&file, padded(bytes)).unwrap();
        dev.workload(validate).arg("--token-file").arg(&file)
    };
    let fetch = |audiences: String| dev.workload(format!("svid fetch jwt {audiences}"));
    let together = |bytes: usize| each(4, |n| format!("--audience {n:02000} ")) + "--audience " + &text(bytes - 8000);
    let cases: &[Case<'_, Command>] = &[
        (4 << 20, "limit of 4 MiB", &from_file),
        (4 << 20, "limit of 4 MiB", &|n| dev.workload(validate).stdin(padded(n))),
        (256, "at most 256 audiences", &|n| fetch(each(n, |number| format!("--audience a{number} ")))),
        (8 << 10, "8192 bytes together", &|n| fetch(together(n))),
    ];
    assert_hold(cases, |command| command).await;
}

#[tokio::test]
async fn batches_and_streams_hold_at_their_limits() {
    let server = Server::start("a.test", "").await;
    cap_memory(&server);
    let admin = server.admin_channel().await;
    assert_eq!(create(&admin, vec![types::Entry::default(); 10_000]).await.unwrap().len(), 10_000);
    assert_eq!(code(create(&admin, vec![types::Entry::default(); 10_001]).await), Code::InvalidArgument);

    let node = Node::join(&server, Make::Bonafide, "/node").await.remote;
    assert_eq!(node.sign_x509(Make::Bonafide, &["none"; 500], &[]).await.unwrap().len(), 500);
    assert_eq!(code(node.sign_x509(Make::Bonafide, &["none"; 501], &[]).await), Code::InvalidArgument);

    let follow = async || {
        let mut stream = node.follow(0).await?;
        next_message(&mut stream).await.map(|_| stream)
    };
    let mut streams = Vec::new();
    for _ in 0..16 {
        streams.push(follow().await.unwrap());
    }
    assert_eq!(follow().await.err().map(|status| status.code()), Some(Code::ResourceExhausted));
    streams.pop();
    eventually("a closed stream's place is free", async || follow().await.is_ok()).await;

    spire_token(&server, &text(255), 60).await.unwrap();
    assert_eq!(code(spire_token(&server, &text(256), 60).await), Code::InvalidArgument);
}

#[tokio::test]
async fn a_socket_path_and_a_duration_hold_at_their_limits() {
    let directory = temp_dir();
    let path = |bytes: usize| directory.path().join(text(bytes - directory.path().as_os_str().len() - 1));
    listen::unix(&path(107), 0o600, None).unwrap();
    assert!(listen::unix(&path(108), 0o600, None).unwrap_err().to_string().contains("107 bytes"));
    assert!("18250d".parse::<Span>().is_ok() && "18250d 1s".parse::<Span>().is_err());
}

/// `GetBundle` with `padding` bytes in a field that nobody knows. The request is whole once the sender is dropped.
fn get_bundle(
    channel: Channel,
    padding: usize,
) -> (mpsc::UnboundedSender<Vec<u8>>, impl Future<Output = Result<(), Status>>) {
    let (mut mask, (sender, messages)) = (Vec::new(), mpsc::unbounded_channel());
    prost::encoding::bytes::encode(15, &vec![0_u8; padding], &mut mask);
    sender.send(mask).unwrap();
    let call = async move {
        let mut client = tonic::client::Grpc::new(channel);
        client.ready().await?;
        let path = "/spire.api.server.bundle.v1.Bundle/GetBundle".parse().unwrap();
        let request = tonic::Request::new(UnboundedReceiverStream::new(messages));
        client.client_streaming(request, path, tonic_prost::ProstCodec::<Vec<u8>, ()>::default()).await.map(drop)
    };
    (sender, call)
}

#[tokio::test]
async fn calls_without_a_credential_hold_at_their_limits() {
    const FRAMING: usize = 13;
    let server = Server::start("a.test", "").await;
    cap_memory(&server);
    let mut channels = Vec::new();
    for _ in 0..33 {
        channels.push(Remote::connect(&server, None).await.channel);
    }
    let whole = |bytes: usize| {
        let (sender, call) = get_bundle(channels[32].clone(), bytes - FRAMING);
        drop(sender);
        call
    };
    whole(128 << 10).await.unwrap();
    assert_eq!(code(whole((128 << 10) + 1).await), Code::OutOfRange);

    // Small ones on one connection, and large ones on many.
    for (limit, connections, padding) in [(16, 1, 0), (512, 33, 2 << 10)] {
        let begin = |number: usize| get_bundle(channels[number % connections].clone(), padding);
        let (senders, mut calls): (Vec<_>, FuturesUnordered<_>) = (0..=limit).map(begin).unzip();
        assert_eq!(code(in_time("a refusal", calls.next()).await.unwrap()), Code::ResourceExhausted);
        drop(senders);
        let others = in_time("the other answers", calls.collect::<Vec<_>>()).await;
        assert!(others.iter().all(Result::is_ok), "{others:?}");
    }
}
