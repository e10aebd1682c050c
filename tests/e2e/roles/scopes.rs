//! What each role may call and see, and its withdrawal.

use bonafide_proto::{
    spire::entry::{ListEntriesRequest, entry_client::EntryClient},
    v1::{self, audit_client::AuditClient, declarations_client::DeclarationsClient},
};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Code;

use super::*;
use crate::{
    policy::permitting,
    simulated::{Make, Node, call, spire_token},
};

const COUNT_ENTRIES: &str = "/spire.api.server.entry.v1.Entry/CountEntries";

#[tokio::test]
async fn each_role_reaches_only_its_own_calls() {
    let world = World::start(&[("/none", "")]).await;
    let mut callers = vec![("none".to_owned(), world.channel("/none").await)];
    for (role, name) in
        [("viewer", "v"), ("registrar", "r"), ("federation-admin", "f"), ("security-officer", "s"), ("admin", "a")]
    {
        for (name, limits) in [(name.to_uppercase(), "--unlimited"), (name.to_owned(), "--prefix ~/pay")] {
            world.local(&format!("role grant {role} --id ~/{name} {limits}")).ok().await;
            let channel = world.channel(&format!("/{name}")).await;
            callers.push((name, channel));
        }
    }
    // A capital is the role without limits.
    for (service, calls, allowed) in [
        ("bonafide.v1.Admin", "GetStatus ListNodes ListEntries", "V v R r F f S s A a"),
        ("bonafide.v1.Admin", "CreateInvite CreateEntry UpdateEntry", "R r A a"),
        ("spire.api.server.entry.v1.Entry", "BatchCreateEntry BatchUpdateEntry BatchDeleteEntry", "R r A a"),
        ("spire.api.server.svid.v1.SVID", "MintX509SVID MintJWTSVID", "R r A a"),
        ("spire.api.server.agent.v1.Agent", "CreateJoinToken", "R r A a"),
        ("bonafide.v1.Federation", "AddEdge UpdateEdge RepinEdge RemoveEdge", "F f A a"),
        ("spire.api.server.bundle.v1.Bundle", "BatchSetFederatedBundle", "F f A a"),
        ("bonafide.v1.Revoker", "Revoke Lift", "S s A a"),
        ("bonafide.v1.Policies", "SetPolicy", "S s A a"),
        ("bonafide.v1.Rotator", "Rotate HoldMaintenance", "S A"),
        ("bonafide.v1.Roles", "GrantRole WithdrawRole", "A a"),
        ("bonafide.v1.Approvals", "ApproveProposal RejectProposal", "R r F f S s A a"),
        ("bonafide.v1.Declarations", "Export", "V R F S A"),
        ("bonafide.v1.Audit", "ListAudit ListHolders", "V R F S A"),
        ("bonafide.v1.Migrations", "ListMigrations", "V R F S A"),
        ("bonafide.v1.Approvals", "SetApprovals", "A"),
        ("bonafide.v1.Recovery", "Backup RescueKek", "A"),
        ("bonafide.v1.Importer", "Import EndMove AdmitSerial InviteReplacement", "A"),
        ("bonafide.v1.Ksa", "InviteSigner AddTarget", "A"),
        ("bonafide.v1.Broker", "SetBrokerRule", "A"),
        ("bonafide.v1.Migrations", "CreateMigration ChangeMigration", "A"),
        ("bonafide.v1.Admin", "ReopenNode", "A"),
        ("spire.api.server.bundle.v1.Bundle", "AppendBundle", "A"),
    ] {
        for (method, (name, channel)) in calls.split(' ').flat_map(|one| callers.iter().map(move |by| (one, by))) {
            let outcome = call::<()>(channel, &format!("/{service}/{method}")).await;
            let denied = outcome.as_ref().is_err_and(|status| status.code() == Code::PermissionDenied);
            assert_eq!(denied, !allowed.split(' ').any(|one| one == name), "{name} calls {method}: {outcome:?}");
        }
    }
}

#[tokio::test]
async fn a_limited_viewer_sees_counts_and_pages_only_its_own() {
    let world = World::start(&[("/viewer", &format!("viewer {PAYMENTS}")), ("/auditor", "viewer --unlimited")]).await;
    let paths = ["/pay/a", "/pay2/a", "/pay/b", "/shop/a", "/pay/c", "/shop/b"];
    let entry = |path: &&str| types::Entry { spiffe_id: wire_id(path), ..wire_entry("", "/cluster") };
    create_all(&world.server, paths.iter().map(entry).collect()).await;
    let hidden = world.entry("/shop/c", "/cluster", "").await;
    let own_node = Node::join(&world.server, Make::Bonafide, "/pay/nodes/1").await;
    let policy = world.file("policy", &permitting("Read"));
    for (audience, domain, id) in [("pay-api", "b.test", "/pay/a"), ("shop-api", "c.test", "/shop/a")] {
        world.local(&format!("policy set --audience {audience} {policy}")).ok().await;
        world.local(&world.add_edge(domain, &format!("--allow spiffe://{domain}"))).ok().await;
        world.local(&format!("revoke id ~{id}")).ok().await;
    }

    let list = async |words: &str, field: &str| column(&world.by("/viewer", words).json().await, field);
    assert_eq!(list("entry list", "id").await, ["/pay/a", "/pay/b", "/pay/c", "/pay/nodes/1"]);
    assert_eq!(list("node list", "id").await, [own_node.id.path()]);
    assert_eq!(list("federation list", "trust_domain").await, ["b.test"]);
    assert_eq!(list("policy list", "audience").await, ["pay-api"]);
    assert_eq!(list("revoke list", "subject").await, ["/pay/a"]);
    assert_eq!(list("role list", "id").await, ["/pay/flagged"]);
    assert_eq!(column(&world.by("/viewer", "role mine").json().await["roles"], "role"), ["viewer"]);
    let status = world.by("/viewer", "status").json().await;
    assert_eq!(json!([status["entries"], status["nodes"]]), json!([4, 1]));
    world.refuses("/viewer", &format!("entry show {hidden}"), "no entry has the ID").await;
    world.refuses("/viewer", "policy show --audience shop-api", "has no policy").await;
    world.refuses("/viewer", "revoke status ~/shop/a", "not revoked").await;

    let viewer = world.channel("/viewer").await;
    assert_eq!(call::<i32>(&viewer, COUNT_ENTRIES).await.unwrap(), 4);
    assert_eq!(call::<i32>(&viewer, "/spire.api.server.agent.v1.Agent/CountAgents").await.unwrap(), 1);
    let (mut page_token, mut sizes) = (String::new(), Vec::new());
    while sizes.is_empty() || !page_token.is_empty() {
        let request = ListEntriesRequest { page_size: 2, page_token, ..Default::default() };
        let page = EntryClient::new(viewer.clone()).list_entries(request).await.unwrap().into_inner();
        sizes.push(page.entries.len());
        page_token = page.next_page_token;
    }
    assert_eq!(sizes, [2, 2]);

    let slow = world.server.agent("/slow").await;
    slow.pause().await;
    world.local("rotate jwt --skip-prompt").ok().await;
    assert!(world.by("/auditor", "rotate status").ok().await.contains("/spire/agent/"));
    let waits = world.by("/viewer", "rotate status").ok().await;
    assert!(waits.contains("nodes, whose names") && !waits.contains("/spire/agent/"), "{waits}");
    slow.resume();

    // SPIRE's API puts a join token in its node's ID, where reading it would be as good as being invited.
    spire_token(&world.server, "open-secret", 600).await.unwrap();
    world.entry("/pay/d", "/spire/agent/join_token/open-secret", "").await;
    assert!(world.local("entry list").ok().await.contains("open-secret"));
    for words in ["entry list", "export", "audit --output json"] {
        let shown = world.by("/auditor", words).ok().await;
        assert!(shown.contains("/shop/c") && !shown.contains("open-secret"), "{words}: {shown}");
    }
}

#[tokio::test]
async fn a_withdrawn_role_ends_open_connections_and_streams_and_a_granted_one_outlasts_a_restart() {
    let mut world = World::start(&[("/ci", "registrar --unlimited")]).await;
    world.server.restart().await;
    let ci = world.channel("/ci").await;
    call::<i32>(&ci, COUNT_ENTRIES).await.unwrap();
    let follow = v1::ReadAuditRequest { follow: true, ..Default::default() };
    let mut trail = AuditClient::new(ci.clone()).read_audit(follow).await.unwrap().into_inner();
    next_message(&mut trail).await.unwrap();

    let (parts, outgoing) = mpsc::unbounded_channel();
    let mut declarations = DeclarationsClient::new(ci.clone());
    let apply = tokio::spawn(async move { declarations.apply(UnboundedReceiverStream::new(outgoing)).await.map(drop) });
    let (spiffe_id, parent) = (expand("~/late"), expand("~/cluster"));
    let entry = v1::Entry { spiffe_id, parent, selectors: vec!["test:x".into()], ..Default::default() };
    let declarations = vec![v1::Declaration { item: Some(v1::declaration::Item::Entry(entry)), line: 1 }];
    parts.send(v1::ApplyRequest { declarations, finish: None }).unwrap();
    call::<i32>(&ci, COUNT_ENTRIES).await.unwrap();

    world.local("role withdraw registrar --id ~/ci").ok().await;
    world.local("role withdraw registrar --id ~/ci").run().await.fails(1, "has no grant of the role registrar");
    assert_denied(call::<i32>(&ci, COUNT_ENTRIES).await, "~/ci holds no role");
    let end = loop {
        if let refused @ Err(_) = next_message(&mut trail).await {
            break refused;
        }
    };
    assert_denied(end, "holds no role");
    parts.send(v1::ApplyRequest { declarations: Vec::new(), finish: Some(Default::default()) }).unwrap();
    assert_denied(apply.await.unwrap(), "holds no role");

    world.local("role grant admin --id ~/ci").run().await.fails(2, "--prefix");
    world.local("role grant admin --id ~/spire/agent/x --unlimited").run().await.fails(1, "not one under /spire");
}
