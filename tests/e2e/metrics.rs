//! What the daemons export, and that nobody can make it grow. Prometheus itself reads it in interop/.

use std::collections::BTreeSet;

use bonafide_testkit::*;
use bonafide_tls::clock;

use crate::{
    federation::{
        kit::{app_on, mint, refresh, write_file},
        stand_in::{Keys, Response, StandIn},
    },
    proxy_rig::{POLICY, Rig, inbound, set_policy},
};

/// Names with their labels.
fn series(text: &str) -> BTreeSet<String> {
    text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap().0.into()).collect()
}

fn sample(text: &str, series: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix("bonafide_")?.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
}

#[tokio::test]
async fn each_daemon_shows_the_versions_that_it_holds() {
    let rig = Rig::start("").await;
    let proxy = rig.proxy(&inbound("", "")).await;
    let all = async || rig.node.get("/metrics").await.1 + &proxy.get("/metrics").await.1;
    let trust_version = |role: &str| format!(r#"{role}_trust_version{{trust_domain="dev.test"}}"#);
    let before = sample(&all().await, &trust_version("server")).unwrap();

    set_policy(&rig.node, &format!("{POLICY}\n// changed")).await;
    rig.node.admin("revoke id spiffe://dev.test/gone").ok().await;
    let agreed = async || {
        let text = all().await;
        let newest = sample(&text, &trust_version("server")).filter(|newest| *newest > before);
        let agrees = |role: &str| {
            sample(&text, &format!(r#"{role}_policy_version{{audience="api"}}"#)) == Some(2.0)
                && sample(&text, &trust_version(role)) == newest
        };
        let is_settled = sample(&text, "server_lagging_nodes") == Some(0.0);
        if is_settled && ["server", "agent", "proxy"].into_iter().all(agrees) { Ok(text) } else { Err(text) }
    };
    let text = eventually("all hold the same", agreed).await;
    let value = |series: &str| sample(&text, series).unwrap_or_else(|| panic!("no {series} in {text}"));
    for role in ["agent", "proxy"] {
        let of_domain = |name: &str| value(&format!(r#"{role}_trust_{name}{{trust_domain="dev.test"}}"#));
        assert_eq!(of_domain("bundle_sequence"), value("server_bundle_sequence"));
        assert_eq!((of_domain("revocations"), of_domain("bound_seconds")), (1.0, 300.0));
        assert!(of_domain("age_seconds") < 300.0);
        assert_eq!(
            of_domain("root_expiry_timestamp_seconds"),
            value(r#"server_key_expiry_timestamp_seconds{purpose="x509"}"#)
        );
    }
    for expiry in ["agent_x509_svid_expiry_timestamp_seconds", "proxy_svid_expiry_timestamp_seconds"] {
        assert!((600.0..=902.0).contains(&(value(expiry) - clock::now().unix() as f64)), "{expiry}");
    }
    assert!(value(r#"server_issuance_seconds_count{profile="x509"}"#) >= 1.0);
    assert!(value(r#"agent_signing_seconds_sum{profile="x509"}"#) > 0.0);
    assert_eq!((value("ready"), value("proxy_connected"), value("agent_x509_svids_due")), (1.0, 1.0, 0.0));

    let key_versions = |text: &str, role: &str| {
        let prefix = format!("bonafide_{role}_trust_key{{");
        let held = text.lines().filter_map(|line| line.strip_prefix(prefix.as_str())?.split_once(' '));
        held.map(|(labels, _)| sample(text, &format!("server_trust_key_version{{{labels}"))).collect::<Vec<_>>()
    };
    assert_eq!(["agent", "proxy"].map(|role| key_versions(&text, role)), [[Some(1.0), Some(1.0)]; 2]);
    rig.node.admin("rotate jwt --emergency --skip-prompt").ok().await;
    let hold_the_new_key = async || {
        let text = all().await;
        ["agent", "proxy"].iter().all(|role| key_versions(&text, role).contains(&Some(2.0)))
    };
    eventually("both hold the new key", hold_the_new_key).await;

    rig.node.kill();
    eventually("the proxy shows it", async || sample(&proxy.get("/metrics").await.1, "proxy_connected") == Some(0.0))
        .await;
}

#[tokio::test]
async fn a_node_that_lags_is_refused_or_cannot_renew_shows() {
    let server = Server::start("a.test", "--x509-ttl 9s").await;
    let agent = app_on(&server, "").await;
    let _held = agent.x509_stream().await.unwrap();
    agent.pause().await;
    let revoking = server.admin("revoke id spiffe://a.test/gone").spawn();
    eventually("it lags", async || server.metric("bonafide_server_lagging_nodes").await == 1.0).await;
    agent.resume();
    eventually("it has caught up", async || server.metric("bonafide_server_lagging_nodes").await == 0.0).await;
    drop(revoking);

    server.pause().await;
    eventually("a renewal is due", async || agent.metric("bonafide_agent_x509_svids_due").await == 1.0).await;
    server.resume();
    server.admin("revoke node spiffe://a.test/node").ok().await;
    let denials = r#"bonafide_server_denials_total{reason="node_revoked"}"#;
    eventually("it is refused", async || server.metric(denials).await >= 1.0).await;
    eventually("it is not ready", async || agent.metric("bonafide_ready").await == 0.0).await;
}

#[tokio::test]
async fn neither_workloads_nor_strangers_add_series() {
    let server = Server::start("a.test", "").await;
    let agent = app_on(&server, "").await;
    let visit = async |number: usize| {
        let (path, audience) = (format!("/app{number}"), format!("audience{number}"));
        server.create_entry(&path, "/node", format!("--serves {audience}")).await;
        agent.wait_for_svid(&server.id(&path)).await;
        agent.fetch_jwt(&audience).await.unwrap();
        agent.validate_jwt(&mint(&server, &path).await, &audience).await.unwrap_err();
        agent.validate_jwt(&format!("garbage{number}"), &audience).await.unwrap_err();
        for channel in [agent.channel().await, server.admin_channel().await] {
            let mut client = tonic::client::Grpc::new(channel);
            client.ready().await.unwrap();
            let (method, codec) =
                (format!("/stranger{number}.Service/Method{number}"), tonic_prost::ProstCodec::default());
            client.unary::<(), (), _>(tonic::Request::new(()), method.parse().unwrap(), codec).await.unwrap_err();
        }
        assert!(http_get(server.address(), &path).await.is_err());
        assert_eq!(agent.get(&path).await.0, 404);
    };
    let all = async || series(&(server.get("/metrics").await.1 + &agent.get("/metrics").await.1));
    visit(0).await;
    let before = all().await;
    for number in 1..8 {
        visit(number).await;
    }
    assert_eq!(all().await.difference(&before).collect::<Vec<_>>(), Vec::<&String>::new());
}

#[tokio::test]
async fn audiences_and_a_partners_etags_are_capped_and_stay_text() {
    let (server, keys) = (Server::start("a.test", "").await, Keys::new());
    let policy = "permit (principal, action, resource);";
    let names = (0..210).map(|number| format!("audience{number}")).chain([r#"a"} 1\"#.to_owned()]);
    let file: String = names.map(|name| format!("[[policy]]\naudience = '{name}'\ntext = '{policy}'\n")).collect();
    server.admin("apply -f").arg(write_file(&server, "policies.toml", file)).ok().await;
    let text = server.get("/metrics").await.1;
    assert_eq!(text.matches("bonafide_server_policy_version{").count(), 200);
    assert_eq!(sample(&text, "server_policies"), Some(211.0));
    assert_eq!(sample(&text, r#"server_policy_version{audience="a\"} 1\\"}"#), Some(1.0));

    let partner = StandIn::start(&keys, None).await;
    let add = format!("federation add --trust-domain b.test --allow spiffe://b.test --url {}", partner.url());
    let ca = write_file(&server, "ca.pem", keys.root_pem());
    server.admin(add).args("--profile https_web --web-ca").arg(ca).ok().await;
    let (document, mut seen) = (keys.bundle(1).to_json(), BTreeSet::new());
    for number in 0..40 {
        partner.send(Response::new(200, &*document).with("etag", &format!("\"v{number}\"")));
        refresh(&server, "b.test").await.unwrap();
        seen.extend(series(&server.get("/metrics").await.1).into_iter().filter(|one| one.contains("etag=")));
    }
    assert!(seen.len() == 33 && seen.iter().any(|one| one.contains(r#"etag="other""#)), "{seen:#?}");
}
