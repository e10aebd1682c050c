//! The library as a receiver and as its client, with real servers and agents.

pub mod kit;

use std::{io::ErrorKind, sync::Arc, time::Duration};

use bonafide_core::Confirmed;
use bonafide_testkit::*;
use bonafide_tls::clock;
use bonafide_workload::{
    Authorizer, Connector, JwtSource,
    receiver::{self, Acceptor, AuthorizeLayer, Call, ClientCertificate, Http},
};
use kit::*;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio_rustls::{
    TlsConnector,
    rustls::{HandshakeKind, client::Resumption},
};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use tower_layer::Layer;
use tower_service::Service;

use crate::federation::kit::{API, bundle_of, write_file};

const WEB: &str = "spiffe://a.test/web";
const UPGRADE: &str = "connection: upgrade\r\nupgrade: echo\r\n";

#[tokio::test]
async fn a_handler_gets_only_authorized_calls_and_only_the_verified_identity() {
    let site = Site::start("", "").await;
    let (web, api) = (site.caller("/web", "--attribute tenant=acme").await, site.listen().await);
    let (mutual, plain, token) = (api.channel(web.connector()), api.channel(web.anonymous()), web.token(API).await);
    for (channel, token) in [(&mutual, None), (&plain, Some(&*token))] {
        for _reused in 0..2 {
            let mut forged = request("/t/acme", token);
            for name in ["bonafide-id", "bonafide_tenant", "x-forwarded-client-cert"] {
                forged.headers_mut().insert(name, "forged".parse().unwrap());
            }
            let (_, seen) = answer(channel.send(forged).await.unwrap()).await;
            assert!(
                seen.starts_with(WEB) && seen.contains(&format!("bonafide-id={WEB:?} bonafide-tenant=\"acme\"")),
                "{seen}"
            );
            assert!(!seen.contains("forged") && !seen.contains("authorization"), "{seen}");
        }
        assert_eq!(ask(channel, "/t/acme?a=1&_method=DELETE", token).await, (403, "unmapped".into()));
        assert_eq!(ask(channel, "/t/globex", token).await, (403, "not_permitted".into()));
        assert_eq!(ask(channel, "/read/../t/globex", token).await, (403, "unmapped".into()));
        assert_eq!(ask(channel, "/read/rows/web", token).await.1, "deleted");
        assert_eq!(ask(channel, "/read/rows/other", token).await.1, "not_permitted");
    }
    // The decision for the good token is still at hand on this connection.
    assert_eq!(ask(&plain, "/t/acme", None).await, (401, "no_credential".into()));
    assert_eq!(ask(&plain, "/t/acme", Some(&web.token("other").await)).await, (401, "wrong_audience".into()));
    assert_eq!(ask(&plain, "/t/acme", Some(&token[..token.len() - 2])).await.0, 401);
    let (_, seen) = ask(&mutual, "/read/who", Some(&site.party.token(API).await)).await;
    assert!(seen.starts_with(WEB) && !seen.contains("authorization"), "{seen}");

    let check = async |channel| HealthClient::new(channel).check(HealthCheckRequest::default()).await;
    check(mutual).await.unwrap();
    assert_eq!(check(plain.clone()).await.unwrap_err().code(), Code::Unauthenticated);
    let by_token = JwtSource::new(&web.client, web.identity.choice().clone(), API).layer(plain);
    HealthClient::new(by_token).check(HealthCheckRequest::default()).await.unwrap();

    let mut alone = AuthorizeLayer::new(&site.gate, routes(), Authorizer::any()).layer(app());
    assert_eq!(answer(alone.call(request("/t/acme", Some(&token))).await.unwrap()).await.0, 200);
    assert_eq!(answer(alone.call(request("/t/acme", None)).await.unwrap()).await.0, 401);
    let allowed = || site.records().iter().filter(|one| one["tenant"] == "acme" && one["outcome"] == "allow").count();
    eventually("each call is recorded, reused decisions too", async || allowed() == 5).await;
}

#[tokio::test]
async fn both_ends_check_their_authorizer_and_nothing_stands_in_for_a_bad_certificate() {
    let site = Site::start("", "").await;
    let (web, other) = (site.caller("/web", "").await, site.caller("/other", "").await);
    let only_web = |mode| Acceptor::new(&site.gate, &site.party.identity, Authorizer::id(WEB.parse().unwrap()), mode);
    let optional = Listening::with(only_web(ClientCertificate::Optional), Http::default()).await;
    let required = Listening::with(only_web(ClientCertificate::Required), Http::default()).await;
    let (good, others) = (web.token(API).await, other.token(API).await);
    let plain = optional.channel(web.anonymous());
    assert_eq!(ask(&plain, "/read/who", Some(&good)).await.0, 200);
    assert_eq!(ask(&plain, "/read/who", Some(&others)).await, (403, "unexpected_peer".into()));
    optional.channel(other.connector()).send(request("/read/who", Some(&good))).await.unwrap_err();
    site.recorded(json!({"peer": "spiffe://a.test/other", "reason": "unexpected_peer", "action": ""})).await;
    required.channel(web.anonymous()).send(request("/read/who", Some(&good))).await.unwrap_err();

    let expecting_web = Connector::new(&web.identity, &web.trust, Authorizer::id(WEB.parse().unwrap()));
    let error = expecting_web.connect(required.tcp().await).await.err().unwrap();
    assert!(error.kind() == ErrorKind::PermissionDenied && error.to_string().contains("a.test/api"), "{error}");
}

#[tokio::test]
async fn a_revocation_cuts_every_kind_of_call_and_resumption_is_no_way_back() {
    let site = Site::start("", "").await;
    let (web, other, api) = (site.caller("/web", "").await, site.caller("/other", "").await, site.listen().await);
    let (token, others) = (web.token(API).await, other.token(API).await);
    let (mutual, shared) = (api.channel(web.connector()), api.channel(other.anonymous()));
    let by_certificate = Ticks::open(&mutual, "/list", None).await;
    let by_token = Ticks::open(&shared, "/list", Some(&token)).await;
    let mut neighbour = Ticks::open(&shared, "/list", Some(&others)).await;
    let (idle, mut upgraded) = (api.http1(web.connector()).await, api.http1(web.anonymous()).await);
    let head = exchange(&mut upgraded, "/read/upgrade", &format!("{UPGRADE}authorization: Bearer {token}\r\n")).await;
    assert!(head.starts_with("HTTP/1.1 101"), "{head}");
    assert_echoes(&mut upgraded).await;

    // This client keeps its certificate, and would resume if it were let.
    let identity = bonafide_tls::IdentitySource::fixed(Some(web.identity.svid().unwrap().identity()));
    let mut config = other.connector().protocols(&["http/1.1"]).rustls_config().unwrap();
    (config.resumption, config.client_auth_cert_resolver) = (Resumption::default(), Arc::new(identity));
    let resuming = TlsConnector::from(Arc::new(config));
    let connect = async || resuming.connect("api".try_into().unwrap(), api.tcp().await).await.unwrap();
    for _ in 0..2 {
        let mut stream = connect().await;
        assert!(exchange(&mut stream, "/read/who", "").await.starts_with("HTTP/1.1 200"));
        let tls = stream.get_ref().1;
        assert_eq!((tls.handshake_kind(), tls.tls13_tickets_received()), (Some(HandshakeKind::Full), 0));
    }

    site.server.admin(["revoke", "id", WEB]).ok().await;
    tokio::join!(by_certificate.until_cut(), by_token.until_cut());
    assert!(!closes(idle).await && !closes(upgraded).await && !closes(connect().await).await);
    assert_eq!(ask(&shared, "/read/who", Some(&token)).await, (401, "revoked".into()));
    neighbour.assert_flowing().await;
    for (action, cut) in [("List", json!(true)), ("Read", json!(true)), ("", json!(true)), ("", json!(null))] {
        site.recorded(json!({"peer": WEB, "reason": "revoked", "action": action, "cut": cut})).await;
    }

    let watched = api.http1(other.connector()).await;
    site.server.admin("revoke id spiffe://a.test/api").ok().await;
    assert_eq!(in_time("the client's own cut", watched.link().cut()).await.reason(), "revoked");
    assert!(!watched.link().is_usable());
    neighbour.until_cut().await;
}

#[tokio::test]
async fn a_withdrawn_permission_cuts_its_own_calls_and_no_others() {
    let site = Site::start("", "").await;
    let (web, api) = (site.caller("/web", "--attribute tenant=acme").await, site.listen().await);
    let channel = api.channel(web.connector());
    let (read, mut list) = (Ticks::open(&channel, "/read", None).await, Ticks::open(&channel, "/list", None).await);
    let mut watch = HealthClient::new(channel.clone()).watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    next_message(&mut watch).await.unwrap();
    let mut over_http1 = api.http1(web.connector()).await;
    exchange(&mut over_http1, "/read", "").await;

    let (near, far) = tokio::io::duplex(1 << 16);
    let (connector, acceptor) = (web.connector(), site.acceptor());
    let (mut tcp, accepted) = tokio::try_join!(connector.connect(near), acceptor.accept(far)).unwrap();
    accepted.session().admit_tcp(Call { audience: API.into(), action: "Read".into(), ..Call::default() }).unwrap();
    tokio::spawn(echo(accepted));
    assert_echoes(&mut tcp).await;

    let withdraw = async {
        // The four calls above, and the one that waits for its answer.
        eventually("all are running", async || site.gate.log().counts().allowed == 6).await;
        set_policy(&site.server, LIST).await;
    };
    assert_eq!(tokio::join!(ask(&channel, "/read/never", None), withdraw).0, (403, "not_permitted".into()));
    read.until_cut().await;
    assert_eq!(next_message(&mut watch).await.unwrap_err().code(), Code::PermissionDenied);
    assert!(!closes(tcp).await);
    closes(over_http1).await;
    assert_eq!(ask(&channel, "/read", None).await, (403, "not_permitted".into()));
    list.assert_flowing().await;
    site.recorded(json!({"peer": WEB, "action": "Read", "reason": "not_permitted", "cut": true})).await;
}

#[tokio::test]
async fn a_partners_stream_is_cut_when_its_grant_its_root_or_its_edge_goes() {
    let (site, partner) = tokio::join!(Site::start("", "--federates-with b.test"), Server::start("b.test", ""));
    let (ours, theirs) = (bundle_of(&site.server).await, bundle_of(&partner).await);
    let theirs = write_file(&partner, "b.json", theirs);
    let trust_us = partner.admin("federation add --trust-domain a.test --allow spiffe://a.test --bundle");
    trust_us.arg(write_file(&partner, "a.json", ours)).ok().await;
    let (agent, api) = (partner.agent("/node").await, site.listen().await);
    let channel =
        api.channel(Party::new(&partner, (&agent, "/node"), "/web", "--federates-with a.test").await.connector());

    let no_roots = write_file(&partner, "none.json", r#"{"keys":[]}"#);
    for (change, reason) in [
        ("update b.test --grant api:Read".into(), "not_granted"),
        (format!("update b.test --bundle {}", no_roots.display()), "unknown_key"),
        ("remove b.test".into(), "unknown_domain"),
    ] {
        let add = "federation add --trust-domain b.test --allow spiffe://b.test --grant api:List --bundle";
        site.server.admin(add).arg(&theirs).ok().await;
        let ticks = Ticks::open(&channel, "/list", None).await;
        site.server.admin(format!("federation {change}")).ok().await;
        ticks.until_cut().await;
        site.recorded(json!({"peer": "spiffe://b.test/web", "action": "List", "reason": reason, "cut": true})).await;
        site.server.admin("federation remove b.test").run().await;
        eventually("the edge is gone", async || site.gate.rules().trust.foreign.is_empty()).await;
    }
}

#[tokio::test]
async fn calls_outlive_each_certificate_and_token_but_no_stream_does() {
    let site = Site::start("", "").await;
    let (web, api) = (site.caller("/web", "--x509-ttl 6s --jwt-ttl 6s").await, site.listen().await);
    let (mutual, plain) = (api.channel(web.connector()), api.channel(web.anonymous()));
    let mut by_token = JwtSource::new(&web.client, web.identity.choice().clone(), API).layer(plain.clone());
    let expiry = |(status, seen): (u16, String)| {
        seen.split(' ').nth(1).unwrap_or_else(|| panic!("{status} {seen}")).parse::<i64>().unwrap()
    };

    let (mut kept_alive, token) = (api.http1(web.connector()).await, web.token(API).await);
    exchange(&mut kept_alive, "/read/who", "").await;
    let streams = (Ticks::open(&mutual, "/list", None).await, Ticks::open(&plain, "/list", Some(&token)).await);
    let certificate_ends = expiry(ask(&mutual, "/read/who", None).await);
    let token_ends = expiry(ask(&plain, "/read/who", Some(&token)).await);
    let mut neighbour = Ticks::open(&plain, "/list", Some(&site.party.token(API).await)).await;

    let keep_calling = async {
        while clock::now().unix() <= certificate_ends.max(token_ends) {
            let before = clock::now().unix();
            assert!(expiry(ask(&mutual, "/read/who", None).await) > before + 1);
            assert!(expiry(answer(by_token.call(request("/read/who", None)).await.unwrap()).await) > before);
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let (certified, tokened, drained, ()) =
        tokio::join!(streams.0.until_cut(), streams.1.until_cut(), closes(kept_alive), keep_calling);
    assert!(drained, "an idle connection is closed in good order before the expiry");
    assert_ended_by(&certified, certificate_ends * 1000);
    assert_ended_by(&tokened, token_ends * 1000);
    assert_eq!(ask(&plain, "/read/who", Some(&token)).await, (401, "expired".into()));
    neighbour.assert_flowing().await;
    let cuts = || site.records().into_iter().filter(|one| one["cut"] == true && one["action"] == "List");
    eventually("both cuts are recorded", async || cuts().count() == 2).await;
    assert!(cuts().all(|one| one["reason"] == "expired"));
}

#[tokio::test]
async fn a_client_leaves_a_server_whose_certificate_runs_out() {
    let site = Site::start("", "--x509-ttl 6s").await;
    let (web, api) = (site.caller("/web", "").await, site.listen().await);
    let mut stream = api.http1(web.connector()).await;
    exchange(&mut stream, "/read/upgrade", UPGRADE).await;
    let (link, ends) = (stream.link().clone(), stream.link().server().expires_at());
    in_time("the drain", link.draining()).await;
    assert!(!link.is_usable());
    assert_eq!(in_time("the cut", link.cut()).await.reason(), "expired");
    assert!(clock::now().unix() >= ends);
    assert_eq!(stream.write_u8(7).await.unwrap_err().kind(), ErrorKind::ConnectionAborted);
    assert!(api.http1(web.connector()).await.link().server().expires_at() > ends);
}

#[tokio::test]
async fn with_its_agent_stalled_a_receiver_cuts_high_risk_calls_then_all_and_recovers() {
    let site = Site::start("--revocation-bound 2s --max-stale 5s", "").await;
    let elsewhere = site.server.agent("/elsewhere").await;
    let (web, api) = (Party::new(&site.server, (&elsewhere, "/elsewhere"), "/web", "").await, site.listen().await);
    let channel = api.channel(web.connector());
    let (low, high) = (Ticks::open(&channel, "/list", None).await, Ticks::open(&channel, "/read", None).await);
    let tokens = JwtSource::new(&site.party.client, site.party.identity.choice().clone(), API);
    let token = tokens.authorization().await.unwrap();
    site.agent.pause().await;
    tokens.refused();
    assert_eq!(tokio::time::timeout(Duration::ZERO, tokens.authorization()).await.unwrap().unwrap(), token);

    let (low, high) = tokio::join!(low.until_cut(), high.until_cut());
    let (now, Confirmed::At(confirmed)) = (clock::now(), site.gate.rules().trust.local.confirmed) else {
        panic!("never confirmed")
    };
    let confirmed = now.unix_millis - i64::try_from(now.uptime.since(confirmed).as_millis()).unwrap();
    assert_ended_by(&high, confirmed + 2000);
    assert_ended_by(&low, confirmed + 5000);
    site.recorded(json!({"action": "Read", "reason": "stale", "cut": true})).await;
    site.recorded(json!({"action": "List", "reason": "trust_expired", "cut": true})).await;
    channel.send(request("/list", None)).await.unwrap_err();

    site.agent.resume();
    Ticks::open(&channel, "/read", None).await.assert_flowing().await;
}

#[tokio::test]
async fn slow_clients_are_timed_out_while_running_calls_outlast_idleness_and_shutdown() {
    let site = Site::start("", "").await;
    let (web, second) = (site.caller("/web", "").await, Duration::from_secs(1));
    let hasty = Listening::with(site.acceptor().handshake_timeout(second), Http::default()).await;
    let mut http = Http::default();
    (http.first_request_timeout, http.idle_timeout) = (2 * second, second);
    let api = Listening::with(site.acceptor(), http).await;
    let mut quiet = api.http1(web.connector()).await;
    exchange(&mut quiet, "/read/upgrade", UPGRADE).await;
    let mut ticks = Ticks::open(&api.channel(web.connector()), "/list", None).await;

    let silent_http2 = web.connector().connect(api.tcp().await).await.unwrap();
    let mut slow_second_head = api.http1(web.connector()).await;
    exchange(&mut slow_second_head, "/read/who", "").await;
    slow_second_head.write_all(b"GET /read/who HTTP/1.1\r\nhost:").await.unwrap();
    let mut slow_first_head = api.http1(web.connector()).await;
    slow_first_head.write_all(b"GET /read/who HTTP/1.1\r\nhost:").await.unwrap();
    tokio::join!(closes(hasty.tcp().await), closes(silent_http2), closes(slow_first_head), closes(slow_second_head));
    assert_echoes(&mut quiet).await;

    drop(api.stop);
    eventually("the listener closes", async || tokio::net::TcpStream::connect(api.address).await.is_err()).await;
    ticks.assert_flowing().await;
    assert!(!api.task.is_finished());
    drop(ticks);
    in_time("the shutdown", api.task).await.unwrap();
}

#[tokio::test]
async fn a_server_holds_its_connections_heads_and_kept_decisions_at_their_limits() {
    let site = Site::start("", "").await;
    let (web, token) = (&site.party, format!("authorization: Bearer {}\r\n", site.party.token(API).await));
    let listen = async || Listening::on(receiver::Server::new(site.acceptor(), routes()).max_connections(4)).await;
    let from = async |host: u8, api: &Listening| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 1, host], 0).into()).unwrap();
        web.anonymous().protocols(&["http/1.1"]).connect(socket.connect(api.address).await.unwrap()).await
    };

    // Strangers get three of the four, and one that has been admitted is none any more.
    let api = listen().await;
    let (mut admitted, oldest, _second) =
        (from(1, &api).await.unwrap(), from(1, &api).await.unwrap(), from(1, &api).await.unwrap());
    assert!(from(1, &api).await.is_err());
    assert!(exchange(&mut admitted, "/read/upgrade", &format!("{UPGRADE}{token}")).await.starts_with("HTTP/1.1 101"));
    let _third = from(1, &api).await.unwrap();
    let _newcomer = from(2, &api).await.unwrap();
    closes(oldest).await;
    assert_echoes(&mut admitted).await;

    // Upgraded connections count too. With none left, a stranger makes way though the strangers' share is not full.
    let (api, mut upgraded) = (listen().await, Vec::new());
    for _ in 0..2 {
        let mut stream = api.http1(web.connector()).await;
        exchange(&mut stream, "/read/upgrade", UPGRADE).await;
        assert_echoes(&mut stream).await;
        upgraded.push(stream);
    }
    let (oldest, _second) = (from(1, &api).await.unwrap(), from(1, &api).await.unwrap());
    assert!(from(1, &api).await.is_err());
    let _newcomer = from(2, &api).await.unwrap();
    closes(oldest).await;
    assert!(from(3, &api).await.is_err());
    upgraded.pop();
    eventually("its place is free", async || from(3, &api).await.is_ok()).await;

    let api = site.listen().await;
    for (size, status) in [(64 << 10, "HTTP/1.1 404"), ((64 << 10) + 1, "HTTP/1.1 431")] {
        let filler = "x".repeat(size - "GET /read/none HTTP/1.1\r\nhost: api\r\nx: \r\n\r\n".len());
        let head = exchange(&mut api.http1(web.connector()).await, "/read/none", &format!("x: {filler}\r\n")).await;
        assert!(head.starts_with(status), "{head}");
    }

    let (session, routes) = (site.gate.token_session(Authorizer::any()), Arc::new(routes()));
    let tenant = site.caller("/web", "--attribute tenant=acme").await;
    let (first_token, mut others) = (tenant.token(API).await, Vec::new());
    for number in 0..16 {
        let audiences = [API.to_owned(), number.to_string()];
        others.push(tenant.client.fetch_jwt_svid(&audiences, tenant.identity.choice()).await.unwrap());
    }
    let admit = |token: &str| session.admit(&routes, &mut request("/t/acme", Some(token))).unwrap();
    let first = admit(&first_token);
    for (count, is_reused) in [(15, true), (16, false)] {
        others[..count].iter().for_each(|other| drop(admit(other.token())));
        assert_eq!(std::ptr::eq(first.call(), admit(&first_token).call()), is_reused, "{count}");
    }
}
