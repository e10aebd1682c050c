//! What is peculiar to the agent's doors.

use std::fs;

use bonafide_proto::{
    envoy::auth::{Header, check_response::HttpResponse, http_request::HeaderList},
    v1::{AuthorizeRequest, WatchTrustRequest, local_client::LocalClient},
};
use bonafide_testkit::*;
use tonic::Code;

use super::{clients::*, world::*};

const READ: &str = "/t/acme/read";

#[tokio::test]
async fn ext_authz_sets_the_identity_and_takes_the_call_only_from_envoys_settings() {
    let world = World::start().await;
    let (agent, worker) = (&world.agent, world.partner("/payments/worker").await);
    let with_svid = Check::new(Shown::Svid(&worker.svid), READ);

    let mut forged = with_svid.clone();
    let names = ["bonafide-id", "bonafide_tenant", "x-forwarded-client-cert", "bonafide-action", "accept"];
    forged.http.as_mut().unwrap().headers = pairs(names.map(|name| (name, "forged")));
    let Some(HttpResponse::Allowed(allowed)) = forged.send(agent, &[]).await.unwrap().http_response else { panic!() };
    assert_eq!(allowed.headers_to_remove, ["bonafide-action", "bonafide_tenant", "x-forwarded-client-cert"]);
    let set = allowed.headers.iter().flat_map(|change| &change.header).map(|one| format!("{}={}", one.key, one.value));
    let identity = "bonafide-trust-domain=prod.test bonafide-tenant=acme bonafide-attributes=tenant=acme";
    assert_eq!(set.collect::<Vec<_>>().join(" "), format!("bonafide-id={WORKER} {identity}"));

    let call = [("audience", API), ("action", "ReportRead")];
    for (setting, reason) in [
        (("path", "/t/{tenant}/*"), PERMITTED),
        (("path", "/{tenant}/**"), "not_permitted"),
        (("path", "/elsewhere"), "unmapped"),
        (("tenant", "acme"), PERMITTED),
        (("tenant", "globex"), "not_permitted"),
    ] {
        let check = Check { settings: pairs([call[0], call[1], setting]), ..with_svid.clone() };
        assert_eq!(check.verdict(agent).await.1, reason, "{setting:?}");
    }

    let connection = Check { http: None, settings: pairs([]), ..with_svid };
    let metadata = [("bonafide-audience", API), ("bonafide-action", "ReportRead"), ("bonafide-tenant", "acme")];
    assert_eq!(verdict_of(connection.clone().send(agent, &metadata).await.unwrap()).1, PERMITTED);
    assert_eq!(connection.verdict(agent).await.1, "unmapped");

    let mut raw = Check::new(Shown::Nothing, READ);
    let raw_value = format!("bearer {}", worker.token).into();
    let header = Header { key: "authorization".into(), raw_value, ..Header::default() };
    for (count, reason) in [(1, PERMITTED), (2, "malformed")] {
        raw.http.as_mut().unwrap().header_map = Some(HeaderList { headers: vec![header.clone(); count] });
        assert_eq!(raw.clone().verdict(agent).await.1, reason);
    }
}

#[tokio::test]
async fn a_certificate_that_is_bad_or_unseen_never_falls_back_to_a_token() {
    let world = World::start().await;
    let agent = &world.agent;
    let (worker, outsider) = (world.partner("/payments/worker").await, world.partner("/ops/tool").await);
    let token = Shown::Token(&worker.token);
    assert_eq!(agents_verdict(agent, token, READ).await.1, PERMITTED);

    for (der, text, reason) in [
        (b"junk".to_vec(), "junk".to_owned(), "malformed"),
        (outsider.svid.x509_svid.to_vec(), escaped(&outsider.svid), "not_admitted"),
    ] {
        let request = AuthorizeRequest { certificate_chain: der, ..authorize_request(token, READ) };
        assert_eq!(authorize(agent, request).await.unwrap().reason, reason);
        let line = format!("Bonafide-Certificate: {text}\r\n");
        assert_eq!(forward_auth_with(agent, QUERY, token, READ, &line).await.verdict().1, reason);
        let mut check = Check::new(token, READ);
        check.source.certificate = text;
        assert_eq!(check.verdict(agent).await.1, reason);
    }
    let mut named_only = Check::new(token, READ);
    named_only.source.principal = WORKER.into();
    assert_eq!(named_only.verdict(agent).await.1, "malformed");
}

#[tokio::test]
async fn forward_auth_refuses_what_a_client_could_have_added() {
    let world = World::start().await;
    let (agent, worker) = (&world.agent, world.partner("/payments/worker").await);
    let svid = Shown::Svid(&worker.svid);
    let allowed = forward_auth_with(agent, QUERY, svid, READ, "").await;
    assert_eq!((allowed.header("bonafide-id"), allowed.header("bonafide-tenant")), (Some(WORKER), Some("acme")));
    let anonymous = forward_auth_with(agent, QUERY, Shown::Nothing, READ, "").await;
    assert_eq!((anonymous.header("www-authenticate"), anonymous.header("bonafide-id")), (Some("Bearer"), None));

    let second_certificate = format!("Bonafide-Certificate: {}\r\n", escaped(&worker.svid));
    for (query, lines, reason) in [
        ("audience=reports-api&action=ReportRead&path=/t/%7Btenant%7D/read&certificate=header", "", PERMITTED),
        ("routes=reports", "", "malformed"),
        (QUERY, &second_certificate, "malformed"),
        (QUERY, "X-Forwarded-Uri: /t/acme/read\r\n", "unmapped"),
        (&format!("{QUERY}&routes=reports"), "", "unmapped"),
        (&format!("{QUERY}&tenant=acme"), "", "unmapped"),
        ("certificate=header", "Bonafide-Routes: reports\r\n", "unmapped"),
    ] {
        assert_eq!(forward_auth_with(agent, query, svid, READ, lines).await.verdict().1, reason, "{query} {lines}");
    }
}

#[tokio::test]
async fn a_receiver_decides_only_under_its_own_entries() {
    let world = World::start().await;
    let (agent, worker) = (&world.agent, world.partner("/payments/worker").await);
    let (svid, token) = (Shown::Svid(&worker.svid), Shown::Token(&worker.token));
    assert_eq!(agents_verdict(agent, svid, "/t/acme/billing").await, (403, "not_served".into()));
    let mut rules =
        LocalClient::new(agent.channel_with_header().await).watch_rules(WatchTrustRequest {}).await.unwrap();
    let audiences = next_message(rules.get_mut()).await.unwrap().policies.unwrap().audiences;
    assert_eq!(audiences.iter().map(|one| &one.name).collect::<Vec<_>>(), ["empty-api", "ledger-api", API]);
    for shown in [svid, token] {
        assert_eq!(agents_verdict(agent, shown, READ).await.1, PERMITTED);
    }

    // The node still has the partner's bundle, and has verified both credentials before.
    let entries = world.server.admin("entry list").json().await;
    let own = entries.as_array().unwrap().iter().find(|entry| entry["id"] == RECEIVER).unwrap();
    let billing = entries.as_array().unwrap().iter().find(|entry| entry["id"] == world.server.id("/billing")).unwrap();
    let [own, billing] = [own, billing].map(|entry| entry["entry_id"].as_str().unwrap());
    world.server.admin(["entry", "update", billing, "--federates-with", "prod.test"]).ok().await;
    world.server.admin(["entry", "update", own, "--clear", "federates-with"]).ok().await;
    eventually("the partner is unknown", async || plain_grpc(agent, svid, READ).await.1 == "unknown_domain").await;
    assert_eq!(agents_verdict(agent, token, READ).await.1, "unknown_domain");

    world.server.delete_entry(own).await;
    let refused = eventually("no identity", async || authorize(agent, authorize_request(svid, READ)).await.err()).await;
    assert_eq!(refused.code(), Code::PermissionDenied);
    assert_eq!(Check::new(svid, READ).send(agent, &[]).await.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(forward_auth(agent, svid, READ).await, (500, "unknown_receiver".into()));
}

fn has_log_thread(agent: &Agent) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap();
    threads.any(|task| fs::read_to_string(task.unwrap().path().join("comm")).is_ok_and(|name| name == "decision-log\n"))
}

#[tokio::test]
async fn each_decision_is_logged_under_the_policy_that_the_agent_has_by_then() {
    let world = World::start().await;
    let (agent, worker) = (&world.agent, world.partner("/payments/worker").await);
    let token = Shown::Token(&worker.token);
    assert!(!has_log_thread(agent));
    assert_eq!(plain_grpc(agent, token, READ).await.1, PERMITTED);
    eventually("the log has started", async || has_log_thread(agent)).await;

    // Long enough to compile that a decision could overtake it.
    let rule = |n| format!("permit (principal == Workload::\"spiffe://a.test/{n}\", action, resource);\n");
    set_policy(&world.server, API, &(0..100).map(rule).collect::<String>()).await;
    let revision = world.server.admin("status").json().await["revision"].as_f64().unwrap();
    eventually("the agent has the policy", async || agent.metric("bonafide_agent_revision").await >= revision).await;
    let (first, second) = tokio::join!(plain_grpc(agent, token, READ), forward_auth(agent, token, READ));
    assert_eq!([first.1, second.1], ["not_permitted"; 2]);

    let unnamed = AuthorizeRequest { action: String::new(), ..authorize_request(token, READ) };
    assert_eq!(authorize(agent, unnamed).await.unwrap_err().code(), Code::InvalidArgument);
    for (metric, count) in [
        (r#"decisions_total{outcome="allow",reason="permitted"}"#, 1.0),
        (r#"decisions_total{outcome="deny",reason="not_permitted"}"#, 2.0),
        ("dropped_records_total", 0.0),
    ] {
        assert_eq!(agent.metric(&format!("bonafide_agent_{metric}")).await, count, "{metric}");
    }

    plain_grpc(agent, Shown::Nothing, READ).await;
    assert_eq!(agent.terminate().await, 0);
    let lines = decisions_in(&world.log_path());
    let reasons: Vec<_> = lines.iter().map(|line| line["reason"].as_str().unwrap()).collect();
    assert_eq!(reasons, [PERMITTED, "not_permitted", "not_permitted", "no_credential"]);
    assert!(lines[0]["peer"] == WORKER && lines[0]["policy_version"] != lines[1]["policy_version"]);
    assert!(!fs::read_to_string(world.log_path()).unwrap().contains(&worker.token));
}

#[tokio::test]
async fn a_mistake_in_the_doors_settings_stops_the_agent_before_it_joins() {
    let server = Server::start("a.test", "").await;
    let (invite, config) = (server.invite("/node").await, server.dir().join("agent.toml"));
    for (text, message) in [
        ("decision_log = '/no/such/directory/log'", "can't open the decision log"),
        ("[[routes.a]]\npath = '/**/a'\naudience = 'a'\naction = 'A'", "line 2"),
        ("[sds]\ndefault_svid_name = 'ALL'", "must differ"),
    ] {
        fs::write(&config, text).unwrap();
        let agent = Agent::spawn(&invite, ["--config", config.to_str().unwrap()]);
        assert_ne!(agent.exited().await, 0);
        assert!(agent.logs().contains(message), "{text}");
    }
    Agent::join(&invite, "").await;
}

#[tokio::test]
async fn an_svid_beside_a_certificate_is_removed_and_sighup_rotates_the_log() {
    let world = World::start().await;
    let (agent, worker) = (&world.agent, world.partner("/payments/worker").await);
    let is_removed = async |token: &str| {
        let mut check = Check::new(Shown::Svid(&worker.svid), READ);
        check.http.as_mut().unwrap().headers = pairs([("authorization", format!("Bearer {token}").as_str())]);
        let Some(HttpResponse::Allowed(allowed)) = check.send(agent, &[]).await.unwrap().http_response else {
            panic!()
        };
        allowed.headers_to_remove.contains(&"authorization".into())
    };
    let (log, rotated) = (world.log_path(), world.log_path().with_extension("1"));
    assert!(is_removed(&worker.token).await);
    eventually("the first record", async || decisions_in(&log).len() == 1).await;
    fs::rename(&log, &rotated).unwrap();
    agent.signal(Signal::HUP);
    agent.wait_for_log("reopened the decision log").await;
    assert!(!is_removed("the.users.own").await);
    eventually("the second record", async || decisions_in(&log).len() == 1).await;
    assert_eq!(decisions_in(&rotated).len(), 1);
}
