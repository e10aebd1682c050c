//! The broker and `credentials`. The clouds' own clients are in interop/.

use std::{fs, path::PathBuf};

use bonafide_core::{Bundle, jws::Unverified};
use bonafide_testkit::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    durability::store,
    federation::{
        kit::{app_on, federate, federating, wait_for_state},
        stand_in::Keys,
    },
    policy::audited,
};

const ROLE: &str = "arn:aws:iam::123456789012:role/reports";
const JWT_TYPE: &str = "urn:ietf:params:oauth:token-type:jwt";

struct Broker {
    server: Server,
    issuer: String,
    files: TempDir,
    _port: Port,
}

fn claims(token: &str) -> Value {
    serde_json::from_slice(&Unverified::parse(token).unwrap().payload).unwrap()
}

impl Broker {
    async fn start(flags: &str) -> Self {
        let (files, ca, port) = (temp_dir(), Keys::new(), Port::reserve());
        let ((certificate, key), address, directory) = (ca.server_files(None), port.address(), files.path().display());
        for (name, text) in [("ca", ca.root_pem()), ("cert", certificate), ("key", key)] {
            fs::write(files.path().join(name), text).unwrap();
        }
        let issuer = format!("https://{address}/broker");
        let endpoint = format!(
            "--federation-listen {address} --federation-cert {directory}/cert --federation-key {directory}/key"
        );
        let server = Server::start("a.test", format!("{endpoint} --broker-issuer {issuer}/ {flags}")).await;
        Self { server, issuer, files, _port: port }
    }

    fn ca(&self) -> PathBuf {
        self.files.path().join("ca")
    }

    async fn rule(&self, name: &str, flags: &str) -> Value {
        self.server.admin(format!("credentials rule set {name} --cloud aws --purpose export {flags}")).json().await
    }

    fn credentials(&self, agent: &Agent, args: &str) -> Command {
        let command = bonafide(format!("credentials {args} --broker {} --ca-file", self.issuer));
        command.arg(self.ca()).arg("--socket").arg(agent.socket())
    }

    /// A POST if there is a form.
    async fn call(&self, path: &str, form: &[(&str, &str)]) -> (u16, Value) {
        let (http, url) = (
            bonafide_web::client(Some(&self.ca())).unwrap().no_proxy().build().unwrap(),
            format!("{}{path}", self.issuer),
        );
        let request = if form.is_empty() { http.get(url) } else { http.post(url).form(form) };
        let response = request.timeout(DEADLINE).send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    async fn exchange(&self, svid: &str, target: &[(&str, &str)]) -> Result<Value, String> {
        let grant = ("grant_type", "urn:ietf:params:oauth:grant-type:token-exchange");
        match self
            .call("/token", &[&[grant, ("subject_token_type", JWT_TYPE), ("subject_token", svid)], target].concat())
            .await
        {
            (200, granted) => Ok(granted),
            (status, refused) => Err(format!("{status} {} {}", refused["error"], refused["error_description"])),
        }
    }

    async fn token(&self, svid: &str) -> Result<String, String> {
        Ok(self.exchange(svid, &[("resource", ROLE)]).await?["access_token"].as_str().unwrap().into())
    }

    async fn verifies(&self, token: &str) -> bool {
        let keys = Bundle::from_jwks(self.call("/keys", &[]).await.1.to_string().as_bytes()).unwrap();
        let token = Unverified::parse(token).unwrap();
        keys.jwt_authority(token.header.kid.as_ref().unwrap()).is_some_and(|one| token.is_signed_by(&one.key))
    }
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, String>, why: &str) {
    let refusal = outcome.unwrap_err();
    assert!(refusal.contains(why), "expected {why:?}: {refusal}");
}

#[tokio::test]
async fn a_token_is_bound_to_one_rule_audited_and_no_svid() {
    let mut broker = Broker::start("").await;
    let agent = app_on(&broker.server, "").await;
    let svid = agent.fetch_jwt(&broker.issuer).await.unwrap();
    refused(broker.token(&svid).await, "no rule gives spiffe://a.test/app");
    broker.server.admin("rotate broker --skip-prompt").run().await.fails(1, "until its first rule");
    let bundle = broker.server.admin("bundle show --format spiffe").ok().await;
    broker.rule("others", &format!("--role {ROLE} --id-prefix spiffe://a.test/ap")).await;
    refused(broker.token(&svid).await, "invalid_target");

    let rule = broker.rule("reports", &format!("--role {ROLE} --id spiffe://a.test/app")).await;
    let token = broker.credentials(&agent, &format!("token --role {ROLE}")).ok().await;
    let (said, expected) = (
        claims(&token),
        json!([broker.issuer, rule["subject"], "sts.amazonaws.com", "reports", "export", "spiffe://a.test/app"]),
    );
    assert_eq!(
        Value::from(["iss", "sub", "aud", "scope", "purpose", "spiffe_id"].map(|name| said[name].clone())),
        expected
    );
    assert_eq!(claims(&broker.token(&svid).await.unwrap())["exp"], claims(&svid)["exp"]);
    assert_eq!(Unverified::parse(&token).unwrap().header.alg, "RS256");
    assert_eq!(
        broker.call("/.well-known/openid-configuration", &[]).await.1["jwks_uri"],
        format!("{}/keys", broker.issuer)
    );
    assert_eq!(broker.server.admin("bundle show --format spiffe").ok().await, bundle);
    agent.validate_jwt(&token, "sts.amazonaws.com").await.unwrap_err();

    // What was released is on disk, and so is the key.
    broker.server.kill();
    let actions = ["broker.refuse", "broker.exchange", "broker.exchange"];
    assert_eq!(audited(&broker.server, "broker."), actions);
    broker.server.restart().await;
    assert!(broker.verifies(&token).await);

    refused(broker.token(&token).await, "invalid_request");
    refused(broker.token(&agent.fetch_jwt("elsewhere").await.unwrap()).await, "not for this audience");
    refused(broker.token(&"x".repeat(70_000)).await, "at most 64 KiB");
    refused(broker.exchange(&svid, &[("audience", "sts.amazonaws.com")]).await, "no default role");
    for name in ["audience", "scope", "purpose"] {
        refused(broker.exchange(&svid, &[("resource", ROLE), (name, "another")]).await, "no rule gives");
    }
    let standard = broker.exchange(&svid, &[("audience", "sts.amazonaws.com"), ("scope", "reports")]).await.unwrap();
    assert_eq!([&standard["issued_token_type"], &standard["token_type"]], [JWT_TYPE, "N_A"]);
    assert_eq!(broker.call("/token", &[("grant_type", "password")]).await.1["error"], "unsupported_grant_type");
    assert_eq!(broker.call("/token", &[]).await.0, 405);

    broker.rule("brief", &format!("--role {ROLE} --id-prefix spiffe://a.test --ttl 10s")).await;
    refused(broker.token(&svid).await, "brief and reports both fit");
    broker.server.admin("credentials rule delete reports").ok().await;
    let brief = claims(&broker.token(&svid).await.unwrap());
    assert_eq!(brief["exp"].as_i64().unwrap() - brief["iat"].as_i64().unwrap(), 10);
    let moved = broker.rule("brief", &format!("--role {ROLE}2 --id-prefix spiffe://a.test")).await;
    assert_ne!(moved["subject"], brief["sub"]);

    broker.server.admin("revoke id spiffe://a.test/app").ok().await;
    refused(broker.exchange(&svid, &[("resource", &format!("{ROLE}2"))]).await, "is revoked");
    assert_eq!(audited(&broker.server, "broker.").last().unwrap(), "broker.refuse");
    assert!(!broker.server.all_logs().contains(&token) && !broker.server.all_logs().contains(&svid));
}

#[tokio::test]
async fn what_is_printed_for_one_rule_suits_a_role_that_has_two() {
    let broker = Broker::start("").await;
    let flags = format!("--role {ROLE} --id spiffe://a.test/app");
    broker.rule("elsewhere", &format!("--role {ROLE}2 --id spiffe://a.test/app")).await;
    broker.rule("first", &flags).await;
    let with_purpose =
        |command: String| broker.server.admin(format!("credentials {command} --purpose")).arg("by night");
    let second = with_purpose(format!("rule set second --cloud aws {flags}")).json().await;
    assert_eq!(second["trust_policy"]["Statement"].as_array().unwrap().len(), 2);
    let profile = with_purpose(format!("aws --role {ROLE} --client-config")).ok().await;
    assert!(profile.contains("--scope=second"), "{profile}");

    broker.rule("third", &format!("{flags} --scope second")).await;
    let both = format!("credentials aws --role {ROLE} --client-config --scope second --purpose export");
    assert!(broker.server.admin(both).ok().await.contains("--purpose=export"));
}

#[tokio::test]
async fn one_caller_can_add_only_so_much_to_the_audit_trail() {
    let broker = Broker::start("--broker-rate 2").await;
    let svid = app_on(&broker.server, "").await.fetch_jwt(&broker.issuer).await.unwrap();
    broker.rule("reports", &format!("--role {ROLE} --id spiffe://a.test/app")).await;
    for _ in 0..2 {
        broker.token(&svid).await.unwrap();
    }
    for _ in 0..5 {
        refused(broker.token(&svid).await, "has had its 2 tokens");
    }
    assert_eq!(audited(&broker.server, "broker.e"), ["broker.exchange"; 2]);
    assert_eq!(audited(&broker.server, "broker.r"), ["broker.refuse"]);
}

#[tokio::test]
async fn no_token_leaves_without_its_audit_record() {
    let broker = Broker::start("").await;
    let svid = app_on(&broker.server, "").await.fetch_jwt(&broker.issuer).await.unwrap();
    broker.rule("reports", &format!("--role {ROLE} --id spiffe://a.test/app")).await;
    let store = store(&broker.server);
    store
        .execute_batch("CREATE TRIGGER no_room BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'full'); END")
        .unwrap();
    refused(broker.token(&svid).await, "503");
    store.execute_batch("DROP TRIGGER no_room").unwrap();
    eventually("it exchanges again", async || broker.token(&svid).await).await;
}

#[tokio::test]
async fn a_foreign_caller_needs_its_edges_grant_and_fresh_trust() {
    let (broker, partner) = tokio::join!(Broker::start(""), federating("b.test", ""));
    let svid = app_on(&partner, "").await.fetch_jwt(&broker.issuer).await.unwrap();
    broker.rule("reports", &format!("--role {ROLE} --id spiffe://b.test/app")).await;
    refused(broker.token(&svid).await, "b.test is not trusted");
    federate(&broker.server, &partner, &format!("--grant {}:another", broker.issuer)).await;
    refused(broker.token(&svid).await, "does not grant");

    broker.server.admin("federation remove b.test").ok().await;
    federate(&broker.server, &partner, &format!("--grant {}:reports --revocation-bound 2s", broker.issuer)).await;
    let token = eventually("it gets a token", async || broker.token(&svid).await).await;
    assert_eq!(claims(&token)["spiffe_id"], "spiffe://b.test/app");
    partner.kill();
    wait_for_state(&broker.server, "b.test", "stale").await;
    refused(broker.token(&svid).await, "503 \"temporarily_unavailable\" \"trust in b.test is stale");
}

#[tokio::test]
async fn the_key_is_published_before_it_signs_and_the_token_file_follows() {
    const CLIENT: &str = "00000000-0000-4000-8000-000000000001";
    let broker = Broker::start("--refresh-hint 1s --oidc-publish-ahead 3s").await;
    let (server, agent) = (&broker.server, app_on(&broker.server, "").await);
    let set = format!(
        "credentials rule set blob --cloud azure --role {CLIENT} --id spiffe://a.test/app --purpose copy --ttl 5s"
    );
    server.admin(set).ok().await;
    let path = server.dir().join("token");
    let keeper =
        broker.credentials(&agent, &format!("azure --role {CLIENT}")).env("AZURE_FEDERATED_TOKEN_FILE", &path).spawn();
    let current = || fs::read_to_string(&path).ok();
    let key_of = |token: &str| Unverified::parse(token).unwrap().header.kid;
    let first = eventually("the file is there", async || current()).await;
    keeper.wait_for_log("give the entry a --jwt-ttl").await;

    let started = server.admin("rotate broker --skip-prompt").json().await;
    assert_eq!([&started["privateKeyVersion"], &started["publicKeyVersions"]], [&json!(1), &json!([1, 2])]);
    let signed_anew = async |old: &str| current().filter(|token| key_of(token) != key_of(old));
    let second = eventually("the new key signs", async || signed_anew(&first).await).await;
    assert!(broker.verifies(&first).await && broker.verifies(&second).await);

    server.admin("rotate broker --emergency --skip-prompt --wait").ok().await;
    assert!(!broker.verifies(&first).await && !broker.verifies(&second).await);
    assert_eq!(keeper.terminate().await, 0);
    assert!(!path.exists());
}

#[tokio::test]
async fn settings_and_rules_that_cannot_work_are_refused() {
    let (broker, plain) = tokio::join!(Broker::start(""), Server::start("b.test", ""));
    let set = |server: &Server, flags: &str| server.admin(format!("credentials rule set r --purpose p {flags}")).run();
    let good = format!("--cloud aws --role {ROLE} --id spiffe://a.test/app");
    let by_name = "//iam.googleapis.com/projects/my-project/locations/global/workloadIdentityPools/p/providers/b";
    set(&plain, &good).await.fails(1, "--broker-issuer");
    for (flags, why) in [
        (good.replace("role/", "user/"), "arn:aws:iam::ACCOUNT:role/NAME"),
        (good.replace("/app", ""), "a whole domain is a prefix"),
        (good.replace("--cloud aws", "--cloud azure"), "client ID"),
        (format!("--cloud gcp --role a@b.gserviceaccount.com --id spiffe://a.test/app --audience {by_name}"), "NUMBER"),
        (format!("{good} --scope a;b"), "invalid scope"),
        (format!("{good} --ttl 2h"), "5s to 1h"),
    ] {
        set(&broker.server, &flags).await.fails(1, why);
    }
    set(&broker.server, &good).await.ok();
    let too_short = format!("credentials aws --role {ROLE} --duration 5m --client-config");
    broker.server.admin(too_short).run().await.fails(2, "15m to 12h");
    let started = broker.server.admin("rotate broker --skip-prompt").json().await["rotation"].clone();
    let moment = |value: &Value| humantime::parse_rfc3339(value.as_str().unwrap()).unwrap();
    let notice = moment(
        &started["waits_for"]
            .as_array()
            .unwrap()
            .iter()
            .map(|wait| &wait["until"])
            .max_by_key(|at| at.as_str())
            .unwrap()
            .clone(),
    );
    assert!(notice >= moment(&started["started_at"]) + std::time::Duration::from_hours(24));

    for (flags, why) in [
        ("--broker-issuer https://a.test", "a path of its own"),
        ("--broker-issuer https://a.test/b", "--federation-listen"),
    ] {
        bonafide(format!("server --trust-domain a.test --listen 127.0.0.1:0 {flags} --data-dir"))
            .arg(plain.dir().join("unused"))
            .run()
            .await
            .fails(2, why);
    }
}
