//! Fetching a standard bundle from a partner that serves no statement.

use bonafide_testkit::*;
use serde_json::Value;

use super::{
    kit::*,
    stand_in::{Answer, Keys, Response, StandIn},
};

const ENDPOINT_ID: &str = "spiffe://b.test/spire/server";

fn add(server: &Server, domain: &str, partner: &StandIn) -> Command {
    let url = partner.url();
    server
        .admin(format!("federation add --trust-domain {domain} --allow spiffe://{domain} --grant api:Read --url {url}"))
}

/// A stand-in in the `https_web` profile, to which `server` has a fresh edge.
async fn web_partner(server: &Server, domain: &str, keys: &Keys) -> StandIn {
    let partner = StandIn::start(keys, None).await;
    let ca = write_file(server, domain, keys.root_pem());
    add(server, domain, &partner).args("--profile https_web --web-ca").arg(ca).ok().await;
    wait_for_state(server, domain, "fresh").await;
    partner
}

async fn held(server: &Server) -> [Value; 3] {
    let edge = edge(server, "b.test").await;
    ["sequence", "roots", "jwt_keys"].map(|name| edge[name].clone())
}

#[tokio::test]
async fn a_partner_is_polled_at_its_hint_with_its_etag() {
    let (server, old, new) = (Server::start("a.test", "").await, Keys::new(), Keys::new());
    let partner = web_partner(&server, "b.test", &old).await;
    let agent = app_on(&server, "--federates-with b.test").await;
    let [old_token, new_token] = [&old, &new].map(|keys| keys.token("spiffe://b.test/app", "key"));
    wait_until_accepted(&agent, &old_token).await;

    let document = new.bundle(2).to_json();
    partner.answer_by(move |head| {
        let response = if head.contains("if-none-match: \"v2\"") {
            Response::new(304, "")
        } else {
            Response::new(200, &*document)
        };
        Answer::Send(response.with("etag", "\"v2\"").with("date", "Sat, 01 Jan 2000 00:00:00 GMT"))
    });
    wait_until_accepted(&agent, &new_token).await;
    assert_refused(agent.validate_jwt(&old_token, API).await, "not signed by a current key");

    let before = edge(&server, "b.test").await;
    refresh(&server, "b.test").await.unwrap();
    assert!(partner.requests().last().unwrap().contains("if-none-match: \"v2\""));
    let after = edge(&server, "b.test").await;
    assert_eq!((&after["version"], after["etag"].as_str()), (&before["version"], Some("\"v2\"")));
    assert!(after["skew_ms"].as_i64().unwrap() < -20 * 365 * 86_400_000 && after["state"] == "fresh", "{after}");
}

#[tokio::test]
async fn bad_answers_leave_the_stored_bundle_intact_across_restarts() {
    let (mut server, keys, other) = (Server::start("a.test", "").await, Keys::new(), Keys::new());
    let partner = web_partner(&server, "b.test", &keys).await;
    partner.send_bundle(&keys.bundle(5));
    refresh(&server, "b.test").await.unwrap();
    let good = held(&server).await;
    server.restart().await;

    let newer = other.bundle(6).to_json();
    for (response, error, kind) in [
        (Response::new(200, other.bundle(4).to_json()), "sequence 4, older than the 5", "refused"),
        (Response::new(200, newer.clone() + &" ".repeat(1 << 20)), "larger than 1 MiB", "too_large"),
        (Response::new(200, &newer[..newer.len() / 2]), "EOF", "malformed"),
        (Response::new(200, "<html>"), "not an object", "malformed"),
        (Response::new(200, "{}"), "keys", "malformed"),
        (Response::new(500, &*newer), "answered 500", "status"),
        (Response::new(304, ""), "answered 304", "status"),
        (Response::new(200, &*newer).with("bonafide-statement", "1"), "plain bundle", "downgrade"),
    ] {
        partner.send(response);
        assert_refused(refresh(&server, "b.test").await, error);
        assert_eq!(held(&server).await, good);
        assert!(edge(&server, "b.test").await["last_error"].as_str().unwrap().contains(error));
        let sample = format!(r#"bonafide_server_edge_last_poll{{trust_domain="b.test",etag="",error="{kind}"}}"#);
        assert_eq!(server.metric(&sample).await, 1.0, "{error}");
    }

    // A bundle may state no sequence, but that doesn't make an old one acceptable again.
    partner.send_bundle(&keys.bundle(0));
    refresh(&server, "b.test").await.unwrap();
    partner.send_bundle(&other.bundle(4));
    assert_refused(refresh(&server, "b.test").await, "older than the 5");
    partner.send_bundle(&other.bundle(u64::MAX));
    eventually("it recovers unasked", async || held(&server).await[0] == u64::MAX).await;
}

#[tokio::test]
async fn a_hanging_partner_delays_nothing_else_and_is_given_up() {
    let (server, keys) = (Server::start("a.test", "").await, Keys::new());
    let (slow, removed, _healthy) = tokio::join!(
        web_partner(&server, "b.test", &keys),
        web_partner(&server, "c.test", &keys),
        web_partner(&server, "d.test", &keys)
    );
    let good = held(&server).await;
    for partner in [&slow, &removed] {
        partner.answer(Answer::Hang(Response::new(200, Keys::new().bundle(2).to_json())));
    }
    eventually("both polls hang", async || slow.hanging() > 0 && removed.hanging() > 0).await;

    server.admin("federation remove c.test").ok().await;
    eventually("the removed edge's poll ends", async || removed.hanging() == 0).await;
    let polls = removed.requests().len();
    assert_eq!(refresh(&server, "c.test").await.unwrap_err().code(), tonic::Code::NotFound);
    refresh(&server, "d.test").await.unwrap();
    assert!(slow.hanging() > 0 && !server.logs().contains("did not answer in time"));
    let _served = app_on(&server, "--federates-with b.test --federates-with missing.test").await;

    server.wait_for_log("did not answer in time").await;
    assert_eq!((held(&server).await, removed.requests().len()), (good, polls));
}

#[tokio::test]
async fn redirects_stay_on_authenticated_https_and_are_not_remembered() {
    let (server, keys) = (Server::start("a.test", "").await, Keys::new());
    let (partner, target) = (web_partner(&server, "b.test", &keys).await, StandIn::start(&keys, None).await);
    let redirect = |url: &str| partner.send(Response::new(301, "").with("location", url));
    target.send_bundle(&keys.bundle(2));
    redirect(&target.url());
    refresh(&server, "b.test").await.unwrap();
    assert_eq!(held(&server).await[0], 2);
    partner.send_bundle(&keys.bundle(3));
    refresh(&server, "b.test").await.unwrap();

    target.present(&Keys::new(), None);
    target.send_bundle(&keys.bundle(4));
    let plain = target.url().replace("https", "http");
    let with_user = partner.url().replace("://", "://user@");
    for (url, error) in [
        (target.url(), "certificate"),
        (plain, "scheme"),
        (with_user, "no user or password"),
        (partner.url(), "too many redirects"),
    ] {
        redirect(&url);
        assert_refused(refresh(&server, "b.test").await, error);
    }
    assert_eq!(held(&server).await[0], 3);
}

#[tokio::test]
async fn the_spiffe_profile_checks_the_exact_id_against_the_latest_bundle_and_never_falls_back() {
    let (mut server, old, new) = (Server::start("a.test", "").await, Keys::new(), Keys::new());
    let partner = StandIn::start(&old, Some(ENDPOINT_ID)).await;
    let start = write_file(&server, "start.pem", old.root_pem());
    add(&server, "b.test", &partner).args("--profile https_spiffe").run().await.fails(1, "needs a bundle of b.test");
    add(&server, "b.test", &partner).args("--profile https_spiffe --bundle").arg(&start).ok().await;
    wait_for_state(&server, "b.test", "fresh").await;
    for id in [Some("spiffe://b.test/spire/server/other"), Some("spiffe://c.test/spire/server"), None] {
        partner.present(&old, id);
        assert_refused(refresh(&server, "b.test").await, "certificate");
    }

    partner.present(&old, Some(ENDPOINT_ID));
    partner.send_bundle(&new.bundle(2));
    eventually("the new root is fetched", async || held(&server).await[0] == 2).await;
    server.restart().await;
    assert_refused(refresh(&server, "b.test").await, "certificate");
    partner.present(&new, Some(ENDPOINT_ID));
    refresh(&server, "b.test").await.unwrap();

    // Nor does the web profile take an SVID, even under its own roots, or a private CA in place of the system's.
    let repin = format!("federation repin b.test --url {} --profile https_web", partner.url());
    partner.present(&old, Some(ENDPOINT_ID));
    server.admin(&repin).arg("--web-ca").arg(&start).ok().await;
    assert_refused(refresh(&server, "b.test").await, "certificate");
    partner.present(&old, None);
    server.admin(&repin).ok().await;
    assert_refused(refresh(&server, "b.test").await, "certificate");
    assert_eq!(edge(&server, "b.test").await["state"], "expired");
}

#[tokio::test]
async fn an_endpoint_in_another_domain_is_checked_with_that_domains_bundle_after_a_redirect_too() {
    const HOST_ID: &str = "spiffe://host.test/bundles";
    let (server, host, served) = (Server::start("a.test", "").await, Keys::new(), Keys::new());
    let (partner, target) = (StandIn::start(&host, Some(HOST_ID)).await, StandIn::start(&host, Some(HOST_ID)).await);
    partner.send_bundle(&served.bundle(1));
    add(&server, "b.test", &partner).args(["--profile", "https_spiffe", "--endpoint-id", HOST_ID]).ok().await;
    assert_refused(refresh(&server, "b.test").await, "no bundle of host.test");

    let add_host = server.admin("federation add --trust-domain host.test --allow spiffe://host.test --bundle");
    add_host.arg(write_file(&server, "host.pem", host.root_pem())).ok().await;
    refresh(&server, "b.test").await.unwrap();
    let roots = server.admin("bundle show --trust-domain b.test").ok().await;
    assert_eq!(roots, served.root_pem().trim());

    target.send_bundle(&served.bundle(2));
    partner.send(Response::new(307, "").with("location", &target.url()));
    refresh(&server, "b.test").await.unwrap();
    for (keys, id) in [(&host, Some("spiffe://host.test/other")), (&host, None), (&served, Some(HOST_ID))] {
        target.present(keys, id);
        assert_refused(refresh(&server, "b.test").await, "certificate");
    }
    assert_eq!(held(&server).await[0], 2);
}

#[tokio::test]
async fn an_edge_needs_a_domain_a_profile_and_an_https_url_without_a_user() {
    let server = Server::start("a.test", "").await;
    let add = |flags: &str| server.admin(format!("federation add --allow spiffe://b.test {flags}")).run();
    for (url, cause) in [("http://127.0.0.1:1/", "https://"), ("https://me:s3cret@127.0.0.1:1/", "no user")] {
        add(&format!("--trust-domain b.test --profile https_web --url {url}")).await.fails(1, cause);
    }
    add("--trust-domain b.test --url https://127.0.0.1:1/").await.fails(2, "--profile");
    add("--profile https_web --url https://127.0.0.1:1/").await.fails(2, "--trust-domain");
}

#[tokio::test]
async fn polls_share_a_connection_only_while_a_new_one_would_pass_too() {
    let (server, old, new) = (Server::start("a.test", "").await, Keys::new(), Keys::new());
    let partner = StandIn::start(&old, Some(ENDPOINT_ID)).await;
    // No poll comes by itself, and each change of the edge brings one.
    let document = |keys: &Keys, sequence| {
        let bundle = bonafide_core::Bundle { refresh_hint: None, ..keys.bundle(sequence) };
        Answer::Keep(Response::new(200, bundle.to_json()))
    };
    let change = async |action: &str| server.admin(format!("federation update b.test --grant api:{action}")).ok().await;
    let reaches = async |sequence: u64| {
        eventually("the bundle arrives", async || edge(&server, "b.test").await["sequence"] == sequence).await;
    };
    partner.answer(document(&old, 2));
    let flags = format!("--profile https_spiffe --endpoint-id {ENDPOINT_ID} --bundle");
    add(&server, "b.test", &partner).args(flags).arg(write_file(&server, "b", old.bundle(1).to_json())).ok().await;
    reaches(2).await;
    let connections = partner.connections();
    refresh(&server, "b.test").await.unwrap();
    assert_eq!(partner.connections(), connections + 1);

    // The kept connection is closed as it is used, which is no failure.
    let (same, is_first) = (document(&old, 2), std::sync::atomic::AtomicBool::new(true));
    partner.answer_by(move |_| {
        if is_first.swap(false, std::sync::atomic::Ordering::Relaxed) { Answer::Drop } else { same.clone() }
    });
    let asked = partner.requests().len();
    change("One").await;
    eventually("it asks again", async || partner.requests().len() == asked + 2).await;
    refresh(&server, "b.test").await.unwrap();
    assert!(!server.logs().contains("can't refresh"));

    let connections = partner.connections();
    partner.answer(document(&new, 3));
    change("Two").await;
    reaches(3).await;
    assert_eq!(partner.connections(), connections);
    // That bundle has no root for the endpoint.
    let asked = partner.requests().len();
    change("Three").await;
    eventually("it is refused", async || server.logs().contains("certificate was refused")).await;
    assert_eq!(partner.requests().len(), asked);
}
