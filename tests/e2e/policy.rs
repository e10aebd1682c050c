//! `bonafide policy`, and what nodes are sent.

use bonafide_proto::{policy_stream::PolicyReceiver, v1};
use bonafide_testkit::*;
use serde_json::{Value, json};
use tonic::Streaming;

use crate::{
    durability::store,
    federation::kit::{federate, federating, write_file},
    simulated::{Make, Node},
};

const OWN_TENANT: &str = r#"@id("own-tenant") @low_risk("List")
permit (principal, action in [Action::"Read", Action::"List", Action::"Delete"], resource)
when { principal.tenant == resource.tenant };
"#;

pub fn permitting(action: &str) -> String {
    format!("permit (principal, action == Action::\"{action}\", resource);\n")
}

pub fn set(server: &Server, audience: &str, text: &str) -> Command {
    server.admin(["policy", "set", "--audience", audience]).arg(write_file(server, "policy.cedar", text))
}

fn policy(server: &Server, words: &str) -> Command {
    server.admin(format!("policy {words} --audience api"))
}

async fn history(server: &Server, field: &str) -> Value {
    policy(server, "history").json().await.as_array().unwrap().iter().map(|version| version[field].clone()).collect()
}

/// The actions in the audit trail that begin with `prefix`, but for checkpoints and refused calls.
pub fn audited(server: &Server, prefix: &str) -> Vec<String> {
    let store = store(server);
    let sql =
        "SELECT action FROM audit WHERE action LIKE ?1 || '%' AND action NOT IN ('audit.checkpoint', 'call.refuse')
               ORDER BY sequence";
    let mut query = store.prepare(sql).unwrap();
    query.query_map([prefix], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

#[tokio::test]
async fn set_lists_actions_and_refuses_a_bad_text_with_its_line() {
    let server = Server::start("a.test", "").await;
    policy(&server, "show").run().await.fails(1, "api has no policy");
    let printed = set(&server, "api", &format!("\u{feff}{}", OWN_TENANT.replace('\n', "\r\n"))).ok().await;
    let words = printed.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(words, "api: version 1 is active ACTION RISK Delete high List low Read high (any other) high");
    let again = set(&server, "api", OWN_TENANT).json().await;
    assert_eq!(json!([again["version"], again["changed"]]), json!([1, false]));

    set(&server, "api", &OWN_TENANT.replace("resource.tenant", "resource.owner"))
        .run()
        .await
        .fails(1, "cedar: line 3: ");
    set(&server, "api", "\npermit (").run().await.fails(1, "cedar: line 2: ");
    set(&server, "", OWN_TENANT).run().await.fails(1, "an audience is 1 to");
    assert_eq!(policy(&server, "show").ok().await, OWN_TENANT.trim_end());
}

#[tokio::test]
async fn set_notes_an_audience_that_no_entry_serves() {
    let server = Server::start("a.test", "").await;
    let entry =
        "entry create --id spiffe://a.test/api --parent spiffe://a.test/node --selector unix:uid:1 --serves api";
    server.admin(entry).ok().await;
    assert_eq!(set(&server, "api", OWN_TENANT).run().await.stderr, "");
    let mistyped = set(&server, "apj", OWN_TENANT).run().await;
    assert!(mistyped.ok().contains("version 1 is active"));
    assert!(mistyped.stderr.contains("no entry has --serves apj"), "{}", mistyped.stderr);
}

#[tokio::test]
async fn a_text_that_turns_the_writing_around_is_shown_escaped() {
    let server = Server::start("a.test", "").await;
    set(&server, "api", &["// \u{202e}dibrof\n", OWN_TENANT].concat()).ok().await;
    assert!(policy(&server, "show").ok().await.starts_with(r"// \u{202e}dibrof"));
}

#[tokio::test]
async fn versions_only_count_up_through_rollback_shadow_removal_and_restart() {
    let mut server = Server::start("a.test", "").await;
    set(&server, "api", &permitting("One")).ok().await;
    policy(&server, "rollback").run().await.fails(1, "no earlier version");
    set(&server, "api", &permitting("Two")).ok().await;
    set(&server, "api", &permitting("Three")).args("--shadow").ok().await;
    assert_eq!(policy(&server, "rollback").json().await["active"], 4);
    assert_eq!(policy(&server, "show").json().await["text"], permitting("One"));
    assert_eq!(policy(&server, "show --shadow").json().await["text"], permitting("Three"));
    assert_eq!(history(&server, "state").await, json!([null, null, "shadow", "active"]));
    assert_eq!(history(&server, "copy_of").await, json!([null, null, null, 1]));
    policy(&server, "rollback --to 9").run().await.fails(1, "no version 9");

    policy(&server, "promote").ok().await;
    policy(&server, "promote").run().await.fails(1, "no shadow policy");
    set(&server, "api", &permitting("Five")).args("--shadow").ok().await;
    policy(&server, "remove --shadow").ok().await;
    assert_eq!(server.admin("policy list").json().await, json!([{ "audience": "api", "active": 3, "shadow": null }]));
    assert!(policy(&server, "remove").ok().await.contains("every call is denied"));
    assert_eq!(server.admin("policy list").json().await, json!([]));

    server.restart().await;
    policy(&server, "show").run().await.fails(1, "no active policy");
    assert_eq!(policy(&server, "rollback").json().await["active"], 6);
    assert_eq!(policy(&server, "show").json().await["text"], permitting("Three"));
    let actions = "set set shadow rollback promote shadow drop_shadow remove rollback";
    assert_eq!(audited(&server, "policy.").join(" ").replace("policy.", ""), actions);
}

#[tokio::test]
async fn the_history_is_bounded_and_keeps_what_is_in_use() {
    let server = Server::start("a.test", "").await;
    set(&server, "api", &permitting("Before")).ok().await;
    set(&server, "api", &permitting("Active")).ok().await;
    for number in 3..=23 {
        set(&server, "api", &permitting(&number.to_string())).args("--shadow").ok().await;
    }
    assert_eq!(history(&server, "version").await, [1, 2].into_iter().chain(6..=23).collect::<Value>());
    policy(&server, "show --version 5").run().await.fails(1, "no version 5");
    assert_eq!(policy(&server, "show --version 6").json().await["text"], permitting("6"));
}

/// Each served audience with its active version, from the next update that says anything of policies.
async fn next_policies(updates: &mut Streaming<v1::Update>, receiver: &mut PolicyReceiver) -> Value {
    loop {
        if let Some(update) = in_time("an update", updates.message()).await.unwrap().unwrap().policies {
            let texts = receiver.apply(Some(update)).unwrap();
            return texts
                .iter()
                .map(|(name, one)| (name.clone(), one.active.as_ref().map(|one| one.version)))
                .collect();
        }
    }
}

#[tokio::test]
async fn a_node_is_sent_only_the_policies_that_its_entries_serve() {
    let server = Server::start("a.test", "").await;
    set(&server, "api", &permitting("One")).ok().await;
    set(&server, "other", &permitting("One")).ok().await;
    let first = server.create_entry("/first", "/node", "--serves api --serves bare").await;
    server.create_entry("/elsewhere", "/node2", "--serves other").await;
    let node = Node::join(&server, Make::Bonafide, "/node").await;
    let (mut updates, mut receiver) = (node.remote.follow(0).await.unwrap(), PolicyReceiver::default());
    let mut next = async || next_policies(&mut updates, &mut receiver).await;
    assert_eq!(next().await, json!({ "api": 1, "bare": null }));

    set(&server, "other", &permitting("Two")).ok().await;
    let second = server.create_entry("/second", "/node", "--serves api").await;
    set(&server, "api", &permitting("Two")).ok().await;
    assert_eq!(next().await, json!({ "api": 2, "bare": null }));
    server.delete_entry(&first).await;
    assert_eq!(next().await, json!({ "api": 2 }));
    server.admin(format!("entry update {second} --serves other")).ok().await;
    assert_eq!(next().await, json!({ "other": 2 }));
    server.admin("policy remove --audience other").ok().await;
    assert_eq!(next().await, json!({ "other": null }));
}

#[tokio::test]
async fn a_test_against_the_stored_policy_goes_through_the_edge() {
    let (server, partner) = tokio::join!(Server::start("a.test", ""), federating("b.test", ""));
    federate(&server, &partner, "--allow-attribute tenant=acme").await;
    set(&server, "api", OWN_TENANT).ok().await;
    let test = |domain: &str, action: &str, tenant: &str, flags: &str| {
        let caller = format!("--caller spiffe://{domain}/web --attribute tenant={tenant}");
        policy(&server, &format!("test {caller} --action {action} --tenant {tenant}")).args(flags)
    };
    for (domain, action, tenant, flags, reason) in [
        ("a.test", "Delete", "globex", "", "permitted"),
        ("a.test", "List", "acme", "--stale", "permitted"),
        ("a.test", "Read", "acme", "--stale", "stale"),
        ("b.test", "Read", "acme", "", "permitted"),
        ("b.test", "Delete", "acme", "", "not_granted"),
        ("b.test", "Read", "globex", "", "policy_failed"),
        ("c.test", "Read", "acme", "", "unknown_domain"),
    ] {
        assert_eq!(test(domain, action, tenant, flags).json().await["reason"], reason, "{domain} {action} {tenant}");
    }
    test("b.test", "Delete", "acme", "--expect allow").run().await.fails(1, "expected allow");

    set(&server, "api", &permitting("List")).args("--shadow").ok().await;
    let printed = test("b.test", "Read", "acme", "").ok().await;
    assert!(printed.contains("rule own-tenant permits") && printed.contains("version 2 would deny"), "{printed}");
    assert_eq!(test("b.test", "Read", "acme", "--shadow").json().await["reason"], "not_permitted");
    let file = write_file(&server, "wide.cedar", permitting("Delete"));
    assert_eq!(test("b.test", "Delete", "acme", "--policy").arg(&file).json().await["reason"], "permitted");
    assert_eq!(
        test("b.test", "Delete", "acme", "--with-edges --policy").arg(file).json().await["reason"],
        "not_granted"
    );
}

#[tokio::test]
async fn a_file_of_cases_needs_no_server_and_fails_on_a_mismatch() {
    const CASES: &str = r#"audience = "api"
[[case]]
caller = "spiffe://a.test/web"
attributes = { tenant = "acme" }
action = "Read"
tenant = "acme"
expect = "allow"

[[case]]
name = "another tenant"
caller = "spiffe://a.test/web"
attributes = { tenant = "acme" }
action = "Read"
tenant = "globex"
expect = "deny"
reason = "not_permitted"
"#;
    let directory = temp_dir();
    let [policy, cases] = ["policy.cedar", "cases.toml"].map(|name| directory.path().join(name));
    std::fs::write(&policy, OWN_TENANT).unwrap();
    let run = async |text: &str| {
        std::fs::write(&cases, text).unwrap();
        bonafide("policy test --policy").arg(&policy).args("--cases").arg(&cases).run().await
    };
    assert_eq!(run(CASES).await.ok(), "2 of 2 cases passed");
    for wrong in [CASES.replace("globex", "acme"), CASES.replace("not_permitted", "forbidden")] {
        let ran = run(&wrong).await;
        ran.fails(1, "1 of 2 cases");
        assert!(ran.stdout.starts_with("line 9, another tenant: expected deny"), "{ran:?}");
    }
    run(&CASES.replace("reason", "raeson")).await.fails(1, "line 16: unknown field `raeson`");
    run(&CASES.replace("expect = \"allow\"", "")).await.fails(1, "line 2: the case needs expect");
    run("").await.fails(1, "has no [[case]]");
}
