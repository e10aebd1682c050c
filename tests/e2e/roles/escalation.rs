//! Each way by which somebody might get or give more than they hold.

use bonafide_proto::spire::{
    agent::{CreateJoinTokenRequest, agent_client::AgentClient},
    bundle::{
        BatchDeleteFederatedBundleRequest, BatchPutFederatedBundleRequest, batch_delete_federated_bundle_request::Mode,
        bundle_client::BundleClient,
    },
    entry::{BatchDeleteEntryRequest, BatchUpdateEntryRequest, entry_client::EntryClient},
};
use tonic::Code;

use super::*;
use crate::{
    policy::permitting,
    simulated::{self, Make, Node, codes},
};

const OUTRANKED: &str = "which holds more than you do";

/// `/team` is the payments team's registrar, `/all` a registrar without limits, and `/pay/boss` an admin.
async fn registrars() -> World {
    let team = format!("registrar {PAYMENTS}");
    World::start(&[("/team", &team), ("/all", "registrar --unlimited"), ("/pay/boss", "admin --unlimited")]).await
}

#[tokio::test]
async fn an_entry_stays_within_its_registrars_limits() {
    let world = registrars().await;
    let allowed = "--serves pay-api --attribute tenant=pay --dns www.pay.test --federates-with b.test";
    let own = world.by("/team", &create("/pay/web", "/cluster", allowed)).json().await["entry_id"].take();
    let (own, other) = (own.as_str().unwrap(), world.entry("/shop/web", "/cluster", "").await);
    let special = world.entry("/pay/special", "/cluster", "--attribute tenant=all").await;
    for (words, why) in [
        (create("/shop/a", "/cluster", ""), "the ID ~/shop/a"),
        (create("/pay2", "/cluster", ""), "the ID ~/pay2"),
        (create("/pay/a", "/office", ""), "the parent ~/office"),
        (create("/pay/nodes/any", "/spire/server", ""), "the parent ~/spire/server"),
        (create("/pay/a", "/cluster", "--admin"), "an admin or downstream entry"),
        (create("/pay/a", "/cluster", "--attribute tenant=shop"), "the attribute tenant=shop"),
        (create("/pay/a", "/cluster", "--serves shop-api"), "the audience shop-api"),
        (create("/pay/a", "/cluster", "--dns xpay.test"), "the DNS name xpay.test"),
        (create("/pay/a", "/cluster", "--federates-with c.test"), "federating with c.test"),
        (format!("entry update {own} --admin"), "an admin or downstream entry"),
        (format!("entry update {own} --id ~/shop/moved"), "the ID ~/shop/moved"),
        (format!("entry update {special} --selector test:mine"), "the attribute tenant=all"),
        (format!("entry delete {special}"), "the attribute tenant=all"),
    ] {
        world.refuses("/team", &words, why).await;
    }
    world.refuses("/all", &create("/a", "/cluster", "--admin"), "an admin or downstream entry").await;

    // In SPIRE's batches each item fails alone, and a mask hides nothing.
    let team = world.channel("/team").await;
    let entry = |path: &str| types::Entry { spiffe_id: wire_id(path), ..wire_entry("", "/cluster") };
    let downstream = types::Entry { downstream: true, ..entry("/pay/ca") };
    let results = simulated::create(&team, vec![entry("/shop/web"), entry("/pay/b"), downstream]).await.unwrap();
    assert_eq!(codes(&results), [Code::PermissionDenied, Code::Ok, Code::PermissionDenied]);
    assert_eq!(results[0].entry, None);
    let request = BatchDeleteEntryRequest { ids: vec![other.clone()] };
    let deleted = EntryClient::new(team.clone()).batch_delete_entry(request).await.unwrap().into_inner().results;
    assert_eq!(deleted[0].status.as_ref().unwrap().message, format!("your roles don't cover entry {other}"));
    let mask = types::EntryMask::default();
    for (id, input_mask) in [
        (own, types::EntryMask { admin: true, ..mask }),
        (own, types::EntryMask { downstream: true, ..mask }),
        (other.as_str(), types::EntryMask { spiffe_id: true, ..mask }),
    ] {
        let entries = vec![types::Entry { id: id.into(), admin: true, downstream: true, ..entry("/pay/taken") }];
        let request = BatchUpdateEntryRequest { entries, input_mask: Some(input_mask), output_mask: None };
        let results = EntryClient::new(team.clone()).batch_update_entry(request).await.unwrap().into_inner().results;
        assert_eq!(codes(&results), [Code::PermissionDenied]);
    }

    world.local("role grant registrar --id ~/team --prefix ~/pay --parent ~/cluster --selector test:ns").ok().await;
    world.refuses("/team", &create("/pay/c", "/cluster", ""), "without the selector test:ns").await;
    world.by("/team", &create("/pay/c", "/cluster", "--selector test:ns")).ok().await;
}

#[tokio::test]
async fn no_entry_template_or_minted_svid_gives_an_id_that_holds_more() {
    let world = registrars().await;
    let admin_entry = world.entry("/pay/entitled", "/cluster", "--admin").await;
    world.entry("/pay/jump", "/cluster", "").await;
    world.entry("/ops/root", "/pay/jump", "--admin").await;
    let (team, all) = (world.channel("/team").await, world.channel("/all").await);
    for (registrar, channel) in [("/team", &team), ("/all", &all)] {
        for holder in ["/pay/boss", "/pay/flagged", "/pay/entitled"] {
            world.refuses(registrar, &create(holder, "/cluster", "--selector test:y"), OUTRANKED).await;
            assert_denied(mint_jwt(channel, holder).await, holder);
        }
        world.refuses(registrar, &create("/pay/{node.x509pop:san:role}", "/cluster", ""), OUTRANKED).await;
        world.refuses(registrar, &create("/pay/jump", "/pay/nodes/1", ""), "all the entries under ~/pay/jump").await;
        world.refuses(registrar, &format!("entry delete {admin_entry}"), "an admin or downstream entry").await;
    }
    world.by("/team", &create("/pay/apps/{node.x509pop:san:role}", "/cluster", "")).ok().await;
    world.refuses("/team", &create("/{node.x509pop:san:role}/web", "/cluster", ""), "the ID ~/{node").await;
    // It holds less, so giving it out gains nothing.
    world.by("/all", &create("/team", "/cluster", "")).ok().await;

    assert_denied(mint_x509(&all, "/pay/boss").await, OUTRANKED);
    mint_x509(&all, "/shop/web").await.unwrap();
    assert_denied(mint_jwt(&team, "/shop/web").await, "the ID ~/shop/web");
    assert_denied(mint_jwt(&team, "/pay/web").await, "~/pay/web as a parent");
    assert_denied(mint_x509(&team, "/pay/nodes/1").await, "the DNS name asked.test");
    mint_jwt(&team, "/pay/nodes/1").await.unwrap();
}

#[tokio::test]
async fn an_invite_gives_no_node_more_than_its_registrar_holds() {
    let world = registrars().await;
    world.entry("/shop/db", "/pay/nodes/shared", "").await;
    world.entry("/pay/hop", "/pay/nodes/deep", "").await;
    world.entry("/shop/deep", "/pay/hop", "").await;
    world.entry("/shop/waiting", "/spire/agent/join_token/chosen", "").await;
    for (registrar, alias, why) in [
        ("/team", "/cluster", "the ID ~/cluster"),
        ("/team", "/pay/web", "~/pay/web as a parent"),
        ("/team", "/pay/nodes/shared", "all the entries under ~/pay/nodes/shared"),
        ("/team", "/pay/nodes/deep", "all the entries under ~/pay/hop"),
        ("/all", "/office", "all the entries under ~/office"),
        ("/all", "/pay/boss", OUTRANKED),
    ] {
        world.refuses(registrar, &format!("node invite --id ~{alias}"), why).await;
    }
    let mut agents = AgentClient::new(world.channel("/team").await);
    for (token, alias, why) in [("chosen", wire_id("/pay/nodes/2"), "~/shop/waiting"), ("", None, "without a name")] {
        let request = CreateJoinTokenRequest { ttl: 60, token: token.into(), agent_id: alias };
        assert_denied(agents.create_join_token(request).await, why);
    }
    // An entry that only looks like an invite's is held to the parents.
    let forged = "entry create --id ~/pay/nodes/3 --parent ~/office --selector spiffe_id:~/office";
    world.refuses("/team", forged, "the parent ~/office").await;

    let invite = world.by("/team", "node invite --id ~/pay/nodes/1").ok().await;
    let _joined = Agent::join(&invite, "").await;
    let _shared = Node::join(&world.server, Make::Bonafide, "/pay/nodes/shared").await;
    world.refuses("/team", "node evict ~/pay/nodes/shared", "all the entries of the node").await;
    world.refuses("/all", "node evict ~/office", "all the entries of the node").await;
    world.by("/team", "node evict ~/pay/nodes/1").ok().await;
    let _banned = Node::join(&world.server, Make::Bonafide, "/pay/nodes/bad").await;
    world.local("node ban ~/pay/nodes/bad").ok().await;
    world.refuses("/all", "node evict ~/pay/nodes/bad", "the role security-officer").await;
}

#[tokio::test]
async fn apply_changes_and_prunes_only_what_its_caller_may() {
    let world = registrars().await;
    world.entry("/pay/old", "/cluster", "").await;
    let other = world.entry("/shop/web", "/cluster", "").await;
    world.local(&world.add_edge("b.test", "--allow spiffe://b.test")).ok().await;
    let policy = world.file("policy", &permitting("Read"));
    world.local(&format!("policy set --audience pay-api {policy}")).ok().await;
    let entry = "[[entry]]\nid = '~/pay/new'\nparent = '~/cluster'\nselectors = ['test:x']\n";
    let apply = |text: &str, flags: &str| format!("apply -f {} {flags}", world.file("file.toml", text));

    let before = world.local("export").ok().await;
    for (more, flags, why) in [
        (entry.replace("/pay/", "/shop/"), "", "line 5: your roles don't cover the ID ~/shop/new"),
        (format!("entry_id = '{other}'"), "--dry-run", "your roles don't cover entry "),
        (format!("[[policy]]\naudience = 'other'\nfile = '{policy}'"), "--dry-run", "the role security-officer"),
        (format!("[[policy]]\naudience = 'other'\nfile = '{policy}'"), "", "the role security-officer"),
    ] {
        world.refuses("/team", &apply(&format!("{entry}{more}"), flags), why).await;
    }
    assert_eq!(world.local("export").ok().await, before);
    let pruned = world.by("/team", &apply(entry, "--prune")).json().await;
    assert_eq!(column(&pruned["changes"], "name"), ["/pay/old", "/pay/new"]);
}

#[tokio::test]
async fn an_admin_with_limits_grants_no_wider_role_and_does_nothing_domain_wide() {
    let world = World::start(&[("/lead", &format!("admin {PAYMENTS}")), ("/pay/ci", "")]).await;
    world.local("role grant registrar --id ~/pay/wide --unlimited").ok().await;
    world.local("role grant viewer --id ~/lead --unlimited").ok().await;
    let narrow = "--prefix ~/pay/ci --parent ~/cluster";
    for wider in [
        "--unlimited",
        "--prefix ~",
        "--prefix ~/pay2 --parent ~/cluster",
        "--prefix ~/pay",
        "--prefix ~/pay --parent ~/office",
        &format!("{narrow} --audience shop-api"),
        &format!("{narrow} --attribute tenant=shop"),
        &format!("{narrow} --dns-name test"),
        &format!("{narrow} --federates-with c.test"),
    ] {
        world.refuses("/lead", &format!("role grant viewer --id ~/pay/ci {wider}"), "wider than your own").await;
    }
    world.refuses("/lead", &format!("role grant viewer --id ~/shop/web {narrow}"), "the ID ~/shop/web").await;
    world.refuses("/lead", &format!("role grant registrar --id ~/pay/wide {narrow}"), "wider than your own").await;
    world.refuses("/lead", "role withdraw registrar --id ~/pay/wide", "wider than your own").await;
    let granted = world.by("/lead", &format!("role grant registrar --id ~/pay/ci {narrow}")).json().await;
    assert!(granted["given_by"][0].as_str().unwrap().starts_with("entry "), "{granted}");
    world.by("/pay/ci", &create("/pay/ci/job", "/cluster", "")).ok().await;
    world.refuses("/pay/ci", &format!("role grant viewer --id ~/pay/ci/job {narrow}"), "needs the role admin").await;

    let backup = format!("backup {}", world.server.dir().join("backup").display());
    for words in [BROKER_RULE, &backup, "kek rescue", "ksa invite --cluster k", "approvals require", "import finish"] {
        world.refuses("/lead", words, "the role admin, without limits").await;
    }
}

#[tokio::test]
async fn a_federation_admin_takes_over_no_id_that_holds_a_role() {
    let limited = "federation-admin --prefix spiffe://b.test --prefix spiffe://c.test/part --audience pay-api";
    let world = World::start(&[("/team", limited), ("/all", "federation-admin --unlimited")]).await;
    world.local("role grant admin --id spiffe://b.test/ops/root --unlimited").ok().await;
    for (admin, domain, flags, why) in [
        ("/team", "c.test", "--allow spiffe://c.test/part", "the whole domain c.test"),
        ("/team", "b.test", "--allow spiffe://b.test/a --grant shop-api:Read", "the audience shop-api"),
        ("/team", "b.test", "--allow spiffe://b.test/a --allow-attribute tenant=x", "the attribute tenant=x"),
        ("/team", "b.test", "--allow spiffe://b.test/a --assign-attribute spiffe://b.test/a,tenant=x", "tenant=x"),
        ("/all", "b.test", "--allow spiffe://b.test/ops", OUTRANKED),
    ] {
        world.refuses(admin, &world.add_edge(domain, flags), why).await;
    }
    let bundle = vec![types::Bundle { trust_domain: "b.test".into(), ..Default::default() }];
    let set_bundle = BatchPutFederatedBundleRequest { bundle, output_mask: None };
    let mut bundles = BundleClient::new(world.channel("/all").await);
    assert_denied(bundles.batch_set_federated_bundle(set_bundle.clone()).await, OUTRANKED);

    world.by("/team", &world.add_edge("b.test", "--allow spiffe://b.test/a --grant pay-api:Read")).ok().await;
    world.refuses("/team", "federation update b.test --allow spiffe://b.test", OUTRANKED).await;
    world.local("federation update b.test --allow spiffe://b.test").ok().await;
    assert_denied(bundles.batch_set_federated_bundle(set_bundle).await, OUTRANKED);
    let repin = format!("federation repin b.test --bundle {}", world.foreign_root().display());
    world.refuses("/all", &repin, OUTRANKED).await;
    world.refuses("/all", "federation remove b.test", OUTRANKED).await;

    // Deleting a bundle can delete the entries that federate with it.
    world.local(&world.add_edge("d.test", "--allow spiffe://d.test")).ok().await;
    let entry = world.entry("/web", "/cluster", "--federates-with d.test").await;
    let request = BatchDeleteFederatedBundleRequest { trust_domains: vec!["d.test".into()], mode: Mode::Delete.into() };
    let results = bundles.batch_delete_federated_bundle(request).await.unwrap().into_inner().results;
    assert!(results[0].status.as_ref().unwrap().message.contains("the role registrar"), "{results:?}");
    world.local(&format!("entry show {entry}")).ok().await;
}

#[tokio::test]
async fn a_security_officer_revokes_anybody_but_hands_back_no_more_than_it_holds() {
    let limited = format!("security-officer {PAYMENTS}");
    let world = World::start(&[("/team", &limited), ("/all", "security-officer --unlimited")]).await;
    let policy = world.file("policy", &permitting("Read"));
    world.entry("/pay/root", "/pay/nodes/vault", "--admin").await;
    world.entry("/shop/web", "/pay/nodes/shared", "").await;
    let secret = format!("--form bearer --rounds 1 --secret-file {}", world.file("secret", &"s".repeat(32)));
    world.local(&format!("migration create key --audience pay-api --principal ~/pay/web {secret}")).ok().await;
    for alias in ["/pay/nodes/vault", "/pay/nodes/shared"] {
        Node::join(&world.server, Make::Bonafide, alias).await;
    }
    for words in
        ["revoke id ~/pay/web", "revoke lift ~/pay/web", "revoke id ~/pay/root", "revoke node ~/pay/nodes/vault"]
    {
        world.by("/team", words).ok().await;
    }
    world.by("/team", &format!("policy set --audience pay-api {policy}")).ok().await;
    for words in ["revoke id ~/shop/web", "node ban ~/pay/nodes/vault", "rotate jwt --skip-prompt"] {
        world.by("/all", words).ok().await;
    }
    let token =
        world.file("token", &world.office.workload(expand("svid fetch jwt --audience a --id ~/all")).ok().await);
    for (officer, words, why) in [
        ("/team", "revoke id ~/shop/db", "the ID ~/shop/db"),
        ("/team", "revoke lift ~/shop/web", "the ID ~/shop/web"),
        ("/team", "node ban ~/pay/nodes/shared", "all the entries of the node"),
        ("/team", &format!("revoke svid {token}"), "revoking one credential"),
        ("/team", &format!("policy set --audience shop-api {policy}"), "the audience shop-api"),
        ("/all", "revoke lift ~/pay/root", OUTRANKED),
        ("/all", "revoke lift ~/pay/nodes/vault", OUTRANKED),
        ("/all", "node evict ~/pay/nodes/vault", OUTRANKED),
    ] {
        world.refuses(officer, words, why).await;
    }
}
