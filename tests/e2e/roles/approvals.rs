//! Changes that wait for a second identity.

use bonafide_proto::{
    spire::{
        bundle::{AppendBundleRequest, bundle_client::BundleClient},
        entry::{BatchDeleteEntryRequest, entry_client::EntryClient},
    },
    v1::{self, approvals_client::ApprovalsClient, importer_client::ImporterClient},
};
use prost::Message;
use serde_json::json;
use tonic::Code;

use super::*;
use crate::{
    policy::{audited, permitting},
    simulated::{self, Make, Node, bundle_of, new_root},
};

/// `/alice` and `/bob` are admins, and `/team` is the payments team's registrar.
async fn two_admins() -> World {
    let team = format!("registrar {PAYMENTS}");
    let world = World::start(&[("/alice", "admin --unlimited"), ("/bob", "admin --unlimited"), ("/team", &team)]).await;
    world.by("/alice", "approvals require").ok().await;
    world
}

fn proposal_in<T: std::fmt::Debug>(outcome: Result<T, Status>) -> String {
    let status = outcome.unwrap_err();
    assert_eq!(status.code(), Code::FailedPrecondition, "{status:?}");
    let id = status.metadata().get("bonafide-proposal").unwrap().to_str().unwrap();
    assert!(status.message().contains(id));
    id.into()
}

impl World {
    async fn propose(&self, path: &str, words: &str) -> String {
        let ran = self.by(path, words).run().await;
        ran.fails(1, "not applied yet");
        ran.stderr.split("proposal ").nth(1).unwrap().split(' ').next().unwrap().into()
    }

    /// Gives what the approver is shown.
    async fn approve(&self, id: &str) -> String {
        self.by("/bob", &format!("proposal approve {id}")).ok().await
    }

    async fn cannot_approve(&self, path: &str, id: &str, why: &str) {
        self.refuses(path, &format!("proposal approve {id}"), why).await;
    }

    async fn has_entry(&self, path: &str) -> bool {
        self.local(&format!("entry list --id ~{path}")).json().await != json!([])
    }
}

#[tokio::test]
async fn a_change_waits_shows_its_diff_and_is_applied_by_another_who_could_make_it() {
    let mut world = two_admins().await;
    let selector = own_uid_selector();
    let words = format!("entry create --id ~/web --parent ~/office --selector {selector} --hint shown");
    let id = world.propose("/alice", &words).await;
    assert_eq!(world.propose("/alice", &words).await, id);
    world.refuses("/team", &words, "your roles don't cover").await;
    world.server.restart().await;
    assert!(!world.has_entry("/web").await);
    assert_eq!(column(&world.by("/bob", "proposal list").json().await, "summary"), ["create entry /web"]);
    let shown = world.by("/bob", &format!("proposal show {id}")).ok().await;
    assert!(shown.contains(r#"+ hint = "shown""#) && shown.contains("waiting"), "{shown}");
    assert!(!shown.contains("entry_id"), "{shown}");
    assert_eq!(world.by("/team", "proposal list").json().await, json!([]));
    world.refuses("/team", &format!("proposal show {id}"), "no open proposal").await;
    world.refuses("/team", &format!("proposal reject {id}"), "your roles don't cover").await;
    world.cannot_approve("/team", &id, "your roles don't cover").await;
    world.cannot_approve("/alice", &id, "another identity than its proposer").await;

    assert!(world.approve(&id).await.contains("applied"));
    world.cannot_approve("/bob", &id, "no open proposal").await;
    let has_svid = async || world.office.workload("svid fetch x509").ok().await.contains("spiffe://a.test/web");
    eventually("the workload gets the new ID", has_svid).await;

    let unwanted = world.propose("/team", &create("/pay/unwanted", "/cluster", "")).await;
    world.by("/bob", &format!("proposal reject {unwanted}")).ok().await;
    world.entry("/direct", "/cluster", "").await;
    let trail = ["create", "approve", "apply", "create", "reject"].map(|verb| format!("proposal.{verb}"));
    assert_eq!(audited(&world.server, "proposal."), trail);
    assert_eq!(audited(&world.server, "approval."), ["approval.bypass"]);
    assert!(!world.server.admin("audit --action call.refuse").ok().await.contains("not applied yet"));

    let waive = world.propose("/alice", "approvals waive").await;
    assert_eq!(world.by("/team", "approvals status").json().await["required"], true);
    world.approve(&waive).await;
    world.by("/team", &create("/pay/free", "/cluster", "")).ok().await;
}

#[tokio::test]
async fn edges_policies_roles_and_files_wait_but_revoking_never_does() {
    let world = two_admins().await;
    let [read, write] = ["Read", "Write"].map(|action| world.file(action, &permitting(action)));
    let entry = "[[entry]]\nid = '~/a'\nparent = '~/cluster'\nselectors = ['test:x']\n";
    let [first, second] = [("first", ""), ("second", "hint = 'new'")].map(|(name, more)| {
        let policy = format!("[[policy]]\naudience = 'db'\nfile = '{read}'");
        format!("apply -f {}", world.file(name, &format!("{entry}{more}\n{policy}")))
    });
    Node::join(&world.server, Make::Bonafide, "/bad").await;
    Node::join(&world.server, Make::Bonafide, "/old").await;
    for words in ["revoke id ~/web", "revoke node ~/bad", "node ban ~/bad", "node evict ~/old"] {
        world.by("/alice", words).ok().await;
    }
    let repin = format!("federation repin b.test --bundle {}", world.foreign_root().display());
    for (words, shown, query) in [
        (&*world.add_edge("b.test", "--allow spiffe://b.test/a"), "x509-svid", "export"),
        ("federation update b.test --grant api:Read", "+ api = [\"Read\"]", "export"),
        (&repin, "source of the edge", "audit --action edge.repin"),
        ("federation remove b.test", "delete edge b.test", "export"),
        (&format!("policy set --audience api {read}"), "+ permit", "export"),
        (&format!("policy set --audience api {write}"), "- permit", "export"),
        (&first, "create policy db", "export"),
        (&second, "+ hint = \"new\"", "export"),
        ("role grant viewer --id ~/team --prefix ~/shop", "/shop", "role list"),
        ("role withdraw viewer --id ~/team", "delete role", "role list"),
        (BROKER_RULE, "/pay/web", "credentials rule list"),
        ("revoke lift ~/web", "delete block on", "revoke list"),
    ] {
        let before = world.local(query).ok().await;
        let id = world.propose("/alice", words).await;
        assert_eq!(world.local(query).ok().await, before, "{words}");
        let approved = world.approve(&id).await;
        assert!(approved.contains(shown), "{words}: {approved}");
        assert_ne!(world.local(query).ok().await, before, "{words}");
    }
    assert_eq!(world.by("/alice", &second).ok().await, "no changes");
    world.by("/alice", &format!("{first} --dry-run")).ok().await;
    world.by("/alice", "credentials rule delete r").ok().await;
    world.by("/alice", "rotate jwt --emergency --skip-prompt").ok().await;
    assert_eq!(world.local("proposal list").json().await, json!([]));
}

#[tokio::test]
async fn a_proposer_has_no_way_to_a_second_identity_without_approval() {
    let world = World::start(&[("/alice", "admin --unlimited"), ("/bob", "admin --unlimited")]).await;
    let minted_early = world.channel("/bob").await;
    world.local("approvals require").ok().await;
    let alice = world.channel("/alice").await;
    Node::join(&world.server, Make::Bonafide, "/bad").await;
    world.local("node ban ~/bad").ok().await;
    let secret = world.file("secret", &"s".repeat(32));

    let root = types::X509Certificate { asn1: new_root("own").der().to_vec(), ..Default::default() };
    let append = AppendBundleRequest { x509_authorities: vec![root.clone()], ..Default::default() };
    let appended = proposal_in(BundleClient::new(alice.clone()).append_bundle(append).await);
    let minted = proposal_in(mint_x509(&alice, "/bob").await);
    let invited = world.propose("/alice", "node invite --id ~/office").await;
    let registered = world.propose("/alice", &create("/bob", "/cluster", "")).await;
    let templated = world.propose("/alice", &create("/{node.x509pop:san:role}", "/cluster", "")).await;
    for id in [&appended, &minted, &invited, &registered, &templated] {
        let gives = world.local(&format!("proposal show {id}")).json().await["gives"].take();
        assert!(gives.as_array().unwrap().contains(&json!("spiffe://a.test/bob")), "{gives}");
    }
    let name = v1::ProposalName { id: registered };
    assert_denied(ApprovalsClient::new(minted_early.clone()).approve_proposal(name).await, "was minted before");
    assert_denied(mint_jwt(&minted_early, "/web").await, "was minted before");
    world.propose("/alice", "role grant admin --id ~/puppet --unlimited").await;
    let imported =
        r#"{"entries": [{"spiffe_id": "~/bob", "parent_id": "~/n", "selectors": [{"type": "a", "value": "b"}]}]}"#;
    let import = format!("import spire --file {}", world.file("entries.json", imported));
    world.propose("/alice", &import).await;
    let theirs = types::Bundle { trust_domain: "a.test".into(), x509_authorities: vec![root], ..Default::default() };
    let finish = v1::import_request::Finish { bundle: Some(theirs.encode_to_vec()), ..Default::default() };
    let whole = futures_util::stream::iter([v1::ImportRequest { finish: Some(finish), ..Default::default() }]);
    assert_denied(ImporterClient::new(alice.clone()).import(whole).await, "only the admin socket");

    world.approve(&appended).await;
    assert_eq!(bundle_of(&world.server).await.x509_authorities.len(), 2);
    // What answers with a secret is repeated by its proposer: once, and only as it was approved.
    world.approve(&minted).await;
    assert_ne!(proposal_in(mint_x509(&alice, "/other").await), minted);
    mint_x509(&alice, "/bob").await.unwrap();
    assert_ne!(proposal_in(mint_x509(&alice, "/bob").await), minted);
    for words in [
        "node invite --id ~/new",
        "ksa invite --cluster k",
        "node evict ~/bad",
        &format!("migration create key --audience api --form bearer --rounds 1 --secret-file {secret}"),
    ] {
        let id = world.propose("/alice", words).await;
        assert!(world.approve(&id).await.contains("repeats the command"));
        world.by("/alice", words).ok().await;
    }
    assert!(world.has_entry("/new").await);

    world.approve(&world.propose("/alice", "node invite --id ~/late").await).await;
    world.local("role withdraw admin --id ~/bob").ok().await;
    world.refuses("/alice", "node invite --id ~/late", "its approver ~/bob may no longer").await;
}

#[tokio::test]
async fn no_dry_run_update_proposal_or_refusal_shows_an_open_join_token() {
    let world = two_admins().await;
    let node = "/spire/agent/join_token/open-secret";
    simulated::spire_token(&world.server, "open-secret", 600).await.unwrap();
    let entry = world.entry("/pay/web", node, "").await;
    let declared = "[[entry]]\nid = '~/a'\nparent = '~/cluster'\nselectors = ['test:x']\n";
    let prune = format!("apply --dry-run --prune -f {}", world.file("pruning", declared));
    assert!(world.local(&prune).ok().await.contains("open-secret"));
    let pruned = world.by("/alice", &prune).ok().await;
    assert!(!pruned.contains("open-secret"), "{pruned}");
    let moving = world.file("moving", &format!("{declared}entry_id = '{entry}'"));
    world.refuses("/alice", &format!("apply --dry-run -f {moving}"), "the join token of its parent is open").await;
    let request = BatchDeleteEntryRequest { ids: vec![entry] };
    let deleted = EntryClient::new(world.channel("/alice").await).batch_delete_entry(request).await.unwrap();
    assert_eq!(deleted.get_ref().results[0].status.as_ref().unwrap().code, Code::PermissionDenied as i32);

    for (path, verb) in [("/approved", "approve"), ("/rejected", "reject")] {
        let id = world.propose("/alice", &create(path, node, "")).await;
        assert!(world.local(&format!("proposal show {id}")).ok().await.contains("open-secret"));
        for verb in ["show", verb] {
            let shown = world.by("/bob", &format!("proposal {verb} {id}")).ok().await;
            assert!(shown.contains("join_token/not-shown") && !shown.contains("open-secret"), "{shown}");
        }
    }
    assert_eq!(column(&world.local("entry list --id ~/approved").json().await, "parent"), [node]);

    world.refuses("/team", &create("/pay/db", node, ""), "the parent").await;
    let trail = async || world.local("audit --output json").ok().await;
    eventually("the refusal is recorded", async || trail().await.contains("cover the parent")).await;
    assert!(!trail().await.contains("open-secret"));
}

#[tokio::test]
async fn a_restore_brings_back_no_role_and_no_approval_and_keeps_the_requirement() {
    let admin = "admin --unlimited";
    let mut world = World::start(&[("/alice", admin), ("/bob", admin), ("/gone", admin)]).await;
    let deleted = world.entry("/deleted", "/cluster", "--admin").await;
    world.entry("/kept", "/cluster", "--admin").await;
    let backup = world.server.dir().join("backup");
    world.local("backup").arg(&backup).ok().await;

    world.local("role withdraw admin --id ~/gone").ok().await;
    world.local(&format!("entry delete {deleted}")).ok().await;
    world.local("approvals require").ok().await;
    let invite = "node invite --id ~/new";
    world.approve(&world.propose("/alice", invite).await).await;
    world.by("/alice", invite).ok().await;
    let waiting = world.propose("/alice", &create("/web", "/cluster", "")).await;
    world.server.kill();
    std::fs::remove_dir_all(world.server.data_dir().join("store")).unwrap();
    bonafide("restore --data-dir").arg(world.server.data_dir()).arg(&backup).ok().await;
    world.server.restart().await;

    let mut holders = column(&world.local("role list").json().await, "id");
    holders.sort();
    assert_eq!(holders, ["/alice", "/bob", "/kept", "/pay/flagged"]);
    world.refuses("/gone", "entry list", "holds no role").await;
    world.propose("/alice", invite).await;
    world.approve(&waiting).await;
    assert!(world.has_entry("/web").await);
}

#[tokio::test]
async fn a_proposal_is_judged_again_when_it_is_applied_and_expires() {
    let world = two_admins().await;
    let entry = world.entry("/pay/web", "/cluster", "").await;
    let edited = world.propose("/team", &format!("entry update {entry} --hint theirs")).await;
    world.local(&format!("entry update {entry} --priority 3")).ok().await;
    world.cannot_approve("/bob", &edited, "has been changed since").await;

    let doubled = world.propose("/team", &create("/pay/twin", "/cluster", "")).await;
    world.entry("/pay/twin", "/cluster", "").await;
    world.cannot_approve("/bob", &doubled, "the same ID, parent and selectors").await;

    // It looked harmless, but the ID has a role by now.
    let by_admin = world.propose("/alice", &create("/pay/heir", "/cluster", "")).await;
    let by_team = world.propose("/team", &create("/pay/heir", "/cluster", "")).await;
    world.local("role grant admin --id ~/pay/heir --unlimited").ok().await;
    world.cannot_approve("/bob", &by_admin, "something else than it shows").await;
    world.cannot_approve("/bob", &by_team, "its proposer ~/team may no longer").await;

    let withdrawn = world.propose("/team", &create("/pay/late", "/cluster", "")).await;
    world.local("role withdraw registrar --id ~/team").ok().await;
    world.cannot_approve("/bob", &withdrawn, "its proposer ~/team may no longer").await;

    let stolen = world.propose("/alice", &create("/late", "/cluster", "")).await;
    world.local("revoke id ~/alice --reissue").ok().await;
    world.cannot_approve("/bob", &stolen, "~/alice has been revoked").await;

    world.local("approvals require --proposal-ttl 169h").run().await.fails(1, "from 1s to 7 days");
    world.local("approvals require --proposal-ttl 1s").ok().await;
    let brief = world.propose("/bob", &create("/brief", "/cluster", "")).await;
    eventually("it expires", async || !world.local("proposal list").ok().await.contains(&brief)).await;
    world.local(&format!("proposal approve {brief}")).run().await.fails(1, "has expired");
    world.propose("/bob", &create("/next", "/cluster", "")).await;
    assert_eq!(audited(&world.server, "proposal.expire").len(), 1);
}

#[tokio::test]
async fn a_spire_client_is_told_its_proposal_and_proposals_are_bounded() {
    let world = two_admins().await;
    let (alice, bob) = (world.channel("/alice").await, world.channel("/bob").await);
    let batch = || vec![wire_entry("a", "/cluster"), wire_entry("b", "/cluster")];
    let id = proposal_in(simulated::create(&alice, batch()).await);
    assert_eq!(proposal_in(simulated::create(&alice, batch()).await), id);
    world.local(&format!("proposal approve {id}")).ok().await;
    assert_eq!(simulated::codes(&simulated::create(&alice, batch()).await.unwrap()), [Code::AlreadyExists; 2]);

    let large = |index| types::Entry { hint: "x".repeat(1024), ..wire_entry(&format!("large{index}"), "/cluster") };
    let refusal = simulated::create(&alice, (0..2000).map(large).collect()).await.unwrap_err();
    assert!(refusal.code() == Code::ResourceExhausted && refusal.message().contains("4 MiB"), "{refusal:?}");
    let one = |index| vec![wire_entry(&format!("e{index}"), "/cluster")];
    for index in 0..100 {
        proposal_in(simulated::create(&alice, one(index)).await);
    }
    assert_eq!(simulated::code(simulated::create(&alice, one(100)).await), Code::ResourceExhausted);
    proposal_in(simulated::create(&bob, one(100)).await);
    for words in ["revoke id ~/bob", "rotate x509 --emergency --skip-prompt"] {
        world.by("/alice", words).ok().await;
    }
}
