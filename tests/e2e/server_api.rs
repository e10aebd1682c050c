//! SPIRE's server API and ours: entries, bundles, signing, and who may call what.

use bonafide_core::{Side, Trust, verify_jwt, verify_x509, x509};
use bonafide_proto::{
    channel::Channel,
    spire::{
        bundle::{AppendBundleRequest, GetBundleRequest, bundle_client::BundleClient},
        debug::GetInfoResponse,
        entry::{self, Filter, entry_client::EntryClient},
        svid::{MintJwtsvidRequest, svid_client::SvidClient},
        types::{self, EntryMask, selector_match::MatchBehavior},
    },
    v1::{self, node_client::NodeClient},
};
use bonafide_testkit::*;
use bonafide_tls::{PrivateKey, clock};
use futures_util::future::join_all;
use serde_json::json;
use tonic::{Code, Status};

use crate::simulated::*;

const COUNT_ENTRIES: &str = "/spire.api.server.entry.v1.Entry/CountEntries";

async fn list(channel: &Channel, request: entry::ListEntriesRequest) -> Result<(Vec<String>, String), Status> {
    let page = EntryClient::new(channel.clone()).list_entries(request).await?.into_inner();
    Ok((page.entries.into_iter().map(|entry| entry.id).collect(), page.next_page_token))
}

async fn update(channel: &Channel, entry: types::Entry, input_mask: Option<EntryMask>) -> types::Entry {
    let request = entry::BatchUpdateEntryRequest { entries: vec![entry], input_mask, output_mask: None };
    let mut results = EntryClient::new(channel.clone()).batch_update_entry(request).await.unwrap().into_inner().results;
    assert_eq!(codes(&results), [Code::Ok], "{results:?}");
    results.remove(0).entry.unwrap()
}

#[tokio::test]
async fn an_id_is_taken_as_it_is_or_refused_and_a_batch_keeps_its_order() {
    let server = Server::start("a.test", "").await;
    let admin = server.admin_channel().await;
    let with_id = |domain: &str, path: &str| types::Entry {
        spiffe_id: Some(types::Spiffeid { trust_domain: domain.into(), path: path.into() }),
        ..wire_entry("", "/node")
    };
    let longest = format!("/{}", "x".repeat(2048 - "spiffe://a.test/".len()));
    let malformed = ["/a/../b", "/a/./b", "/a//b", "/a/", "/a%2Fb", "/a?b", "/a#b", "a", "", &format!("{longest}x")];
    let reserved = ["/spire", "/spire/server", "/spire/agent/join_token/x"];
    let mut cases: Vec<_> =
        malformed.iter().chain(&reserved).map(|path| (with_id("a.test", path), Code::InvalidArgument)).collect();
    cases.extend(
        ["b.test", "a.test:443", "me@a.test", "a.test/x", ""]
            .map(|domain| (with_id(domain, "/web"), Code::InvalidArgument)),
    );
    cases.extend(["/web", "/Web", "/spire2", &longest].map(|path| (with_id("a.test", path), Code::Ok)));
    cases.push((types::Entry { selectors: Vec::new(), ..wire_entry("bare", "/node") }, Code::InvalidArgument));
    cases.push((with_id("a.test", "/web"), Code::AlreadyExists));
    let (entries, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let results = create(&admin, entries).await.unwrap();
    assert_eq!(codes(&results), expected);
    let first = &results[expected.iter().position(|code| *code == Code::Ok).unwrap()];
    assert_eq!(results.last().unwrap().entry, first.entry, "a similar entry is answered with the one that exists");

    let ids = ["missing".into(), first.entry.as_ref().unwrap().id.clone(), String::new()].to_vec();
    let deleted = EntryClient::new(admin.clone()).batch_delete_entry(entry::BatchDeleteEntryRequest { ids }).await;
    let deleted = deleted.unwrap().into_inner().results.into_iter().map(|one| Code::from(one.status.unwrap().code));
    assert_eq!(deleted.collect::<Vec<_>>(), [Code::NotFound, Code::Ok, Code::InvalidArgument]);
    assert_eq!(code(create(&admin, vec![types::Entry::default(); 10_001]).await), Code::InvalidArgument);
    let huge = types::Entry { hint: "x".repeat(4 << 20), ..wire_entry("huge", "/node") };
    assert_eq!(code(create(&admin, vec![huge]).await), Code::OutOfRange);
    assert_eq!(call::<i32>(&admin, COUNT_ENTRIES).await.unwrap(), 3);
}

#[tokio::test]
async fn entries_are_filtered_and_counted() {
    let server = Server::start("a.test", "").await;
    let entry = |name, parent, selectors: &[&str]| types::Entry {
        selectors: wire_selectors(selectors),
        ..wire_entry(name, parent)
    };
    let entries = vec![
        types::Entry { hint: "inner".into(), ..entry("web", "/one", &["a"]) },
        types::Entry { federates_with: vec!["b.test".into()], ..entry("web2", "/one", &["a", "b"]) },
        types::Entry { downstream: true, ..entry("Web", "/one2", &["a", "b", "c"]) },
        entry("db", "/one2", &["d"]),
    ];
    create_all(&server, entries).await;
    let selectors = |how: MatchBehavior, values: &[&str]| Filter {
        by_selectors: Some(types::SelectorMatch { selectors: wire_selectors(values), r#match: how.into() }),
        ..Filter::default()
    };
    let federates = types::FederatesWithMatch { trust_domains: vec!["b.test".into(), "c.test".into()], r#match: 1 };
    let admin = server.admin_channel().await;
    for (filter, expected) in [
        (Filter::default(), "web web2 Web db"),
        (Filter { by_spiffe_id: wire_id("/web"), ..Filter::default() }, "web"),
        (Filter { by_parent_id: wire_id("/one"), ..Filter::default() }, "web web2"),
        (Filter { by_spiffe_id: wire_id("/web"), by_parent_id: wire_id("/one2"), ..Filter::default() }, ""),
        (selectors(MatchBehavior::MatchExact, &["b", "a"]), "web2"),
        (selectors(MatchBehavior::MatchSubset, &["a", "b"]), "web web2"),
        (selectors(MatchBehavior::MatchSuperset, &["a", "b"]), "web2 Web"),
        (selectors(MatchBehavior::MatchAny, &["c", "d"]), "Web db"),
        (Filter { by_federates_with: Some(federates), ..Filter::default() }, "web2"),
        (Filter { by_hint: Some("inner".into()), ..Filter::default() }, "web"),
        (Filter { by_downstream: Some(true), ..Filter::default() }, "Web"),
    ] {
        let filter = Some(filter);
        let (found, _) =
            list(&admin, entry::ListEntriesRequest { filter: filter.clone(), ..Default::default() }).await.unwrap();
        assert_eq!(found, expected.words(), "{filter:?}");
        let counted = EntryClient::new(admin.clone()).count_entries(entry::CountEntriesRequest { filter }).await;
        assert_eq!(counted.unwrap().into_inner().count as usize, found.len());
    }
    let empty =
        entry::ListEntriesRequest { filter: Some(selectors(MatchBehavior::MatchAny, &[])), ..Default::default() };
    assert_eq!(code(list(&admin, empty).await), Code::InvalidArgument);
}

#[tokio::test]
async fn paging_neither_skips_nor_repeats_under_change_and_a_huge_page_is_cut() {
    let server = Server::start("a.test", "").await;
    let admin = server.admin_channel().await;
    let page = async |page_size, page_token: &str| {
        list(&admin, entry::ListEntriesRequest { page_size, page_token: page_token.into(), ..Default::default() }).await
    };
    create_all(&server, ["e", "d", "c", "b"].map(|name| wire_entry(name, "/node")).into()).await;
    let (first, token) = page(2, "").await.unwrap();
    assert_eq!(first, ["e", "d"]);
    server.delete_entry("d").await;
    update(&admin, wire_entry("e", "/elsewhere"), None).await;
    create_all(&server, vec![wire_entry("a", "/node")]).await;
    assert_eq!(page(3, &token).await.unwrap(), ("c b a".words(), String::new()));
    assert_eq!(code(page(2, "nonsense").await), Code::InvalidArgument);

    // Together they are more than the 4 MiB that this client accepts in one message.
    let bulk: Vec<_> = (0..15).map(|index| format!("{index}{}", "x".repeat(2000))).collect();
    let selectors = wire_selectors(&bulk.iter().map(String::as_str).collect::<Vec<_>>());
    for batch in 0..2 {
        let large =
            |index| types::Entry { selectors: selectors.clone(), ..wire_entry(&format!("{batch}-{index}"), "/node") };
        create_all(&server, (0..75).map(large).collect()).await;
    }
    let (first, token) = page(i32::MAX, "").await.unwrap();
    let (second, token) = page(i32::MAX, &token).await.unwrap();
    assert_eq!((first.len() + second.len(), token.as_str()), (154, ""));
    assert_eq!(server.admin("entry list").json().await.as_array().unwrap().len(), 154);
}

#[tokio::test]
async fn a_mask_names_all_that_changes_and_a_spire_client_keeps_our_fields() {
    let server = Server::start("a.test", "").await;
    let ours = "--audience api --serves own --attribute tenant=acme --priority 3 --profile jwt --unique-jwt";
    let id = server.create_entry("/web", "/node", format!("{ours} --hint old")).await;
    let admin = server.admin_channel().await;
    let get = async |output_mask| {
        let request = entry::GetEntryRequest { id: id.clone(), output_mask };
        EntryClient::new(admin.clone()).get_entry(request).await.unwrap().into_inner()
    };
    let only_hint = EntryMask { hint: true, ..EntryMask::default() };
    assert_eq!(get(Some(only_hint)).await, types::Entry { id: id.clone(), hint: "old".into(), ..Default::default() });

    let before = get(None).await;
    let other = types::Entry {
        id: id.clone(),
        admin: true,
        downstream: true,
        hint: "new".into(),
        ..wire_entry("other", "/two")
    };
    let after = update(&admin, other.clone(), Some(EntryMask { downstream: true, ..EntryMask::default() })).await;
    assert_eq!(after, types::Entry { downstream: true, revision_number: 1, ..before.clone() });
    let cleared = types::Entry { downstream: false, ..other.clone() };
    let after = update(&admin, cleared, Some(EntryMask { admin: true, ..EntryMask::default() })).await;
    assert_eq!(after, types::Entry { downstream: true, admin: true, revision_number: 2, ..before });

    update(&admin, other, None).await;
    let shown = server.admin(["entry", "show", &id]).json().await;
    let fields = ["id", "hint", "audiences", "serves", "attributes", "priority", "profiles", "unique_jwt"];
    let expected = json!(["spiffe://a.test/other", "new", ["api"], ["own"], {"tenant": "acme"}, 3, ["jwt"], true]);
    assert_eq!(json!(fields.map(|field| &shown[field])), expected);
    server.admin(["entry", "update", &id, "--priority", "4"]).ok().await;
    assert!(get(None).await.downstream, "our update keeps SPIRE's fields");
}

#[tokio::test]
async fn a_node_gets_only_its_own_entries_within_their_profiles_and_audiences() {
    let server = Server::start("a.test", "").await;
    server.create_entry("/web", "/one", "--entry-id web --audience api --audience db").await;
    server.create_entry("/x509", "/one", "--entry-id x509 --profile x509").await;
    server.create_entry("/jwt", "/one", "--entry-id jwt --profile jwt").await;
    server.create_entry("/theirs", "/two", "--entry-id theirs").await;
    let (two, csr) =
        (Node::join(&server, Make::Bonafide, "/two").await, PrivateKey::generate().unwrap().csr().unwrap());
    two.remote.sign_jwt(Make::Bonafide, "theirs", &["api"]).await.unwrap();

    for make in [Make::Bonafide, Make::Spire] {
        let one = Node::join(&server, make, "/one").await.remote;
        assert!(!one.authorized().await.unwrap().contains(&"/theirs".into()));
        let signed = one.sign_x509(make, &["theirs", "web", "missing", "jwt", "x509", ""], &csr).await.unwrap();
        let codes: Vec<_> = signed.into_iter().map(|result| result.err().unwrap_or(Code::Ok)).collect();
        assert_eq!(
            codes,
            [Code::NotFound, Code::Ok, Code::NotFound, Code::PermissionDenied, Code::Ok, Code::InvalidArgument]
        );
        assert_eq!(code(one.sign_x509(make, &["web"; 501], &csr).await), Code::InvalidArgument);

        one.sign_jwt(make, "web", &["db", "api"]).await.unwrap();
        one.sign_jwt(make, "jwt", &["anything"]).await.unwrap();
        assert_eq!(code(one.sign_jwt(make, "theirs", &["api"]).await), Code::NotFound);
        assert_eq!(code(one.sign_jwt(make, "x509", &["api"]).await), Code::PermissionDenied);
        assert_eq!(code(one.sign_jwt(make, "web", &["api", "other"]).await), Code::PermissionDenied);
        assert_eq!(code(one.sign_jwt(make, "web", &[]).await), Code::InvalidArgument);
    }

    let for_workload = async |workload: &[&str]| {
        let request = v1::SignJwtRequest { subject: subject("theirs", workload), audiences: "api".words() };
        NodeClient::new(two.remote.channel.clone()).sign_jwt(request).await
    };
    for_workload(&["test:more", &own_uid_selector()]).await.unwrap();
    assert_eq!(code(for_workload(&["test:more"]).await), Code::PermissionDenied);
}

#[tokio::test]
async fn a_request_gives_only_its_key_and_each_credential_is_stamped() {
    let server = Server::start("a.test", "").await;
    server.create_entry("/web", "/node", "--entry-id web --dns web.test --attribute tenant=acme --x509-ttl 2m").await;
    let node = Node::join(&server, Make::Spire, "/node").await;
    let key = new_key();
    let mut csr = csr_for("spiffe://a.test/asked", &key);
    let signed = node.remote.sign_x509(Make::Spire, &["web", "web"], &csr).await.unwrap();
    let [der, again] = [0, 1].map(|index| signed[index].clone().unwrap());
    let holds = |text: &str| der.windows(text.len()).any(|window| window == text.as_bytes());
    assert!(holds("web.test") && holds("tenant=acme") && !holds("asked"));
    let issued = x509::Leaf::parse(&der).unwrap();
    assert_eq!(issued.spki, rcgen::PublicKeyData::subject_public_key_info(&key));
    assert_eq!(issued.not_after - issued.not_before, 120 + 300);
    assert_ne!(issued.serial, x509::Leaf::parse(&again).unwrap().serial);
    assert!(x509::parse(&der).unwrap().raw_serial()[0] < 0x80, "a serial is positive");

    let trust = Trust::of_bundle("a.test".parse().unwrap(), bundle_of(&server).await.into());
    let peer = verify_x509(&[der.into()], Side::Client, &trust, clock::now()).unwrap();
    assert_eq!(peer.id().as_str(), "spiffe://a.test/web");
    let stamp = issued.serial.stamp();
    assert_eq!(server.admin("status").json().await["revision"], stamp.revision);
    assert_eq!(server.admin("node show spiffe://a.test/node").json().await["number"], stamp.node);
    let request = v1::SignJwtRequest { subject: subject("web", &[]), audiences: "api".words() };
    let jwt = NodeClient::new(node.remote.channel.clone()).sign_jwt(request).await.unwrap().into_inner();
    assert_eq!((jwt.stamp_revision, jwt.stamp_node, jwt.expires_at - jwt.issued_at), (stamp.revision, stamp.node, 300));
    assert_eq!(verify_jwt(&jwt.token, "api", &trust, clock::now()).unwrap().id(), peer.id());

    *csr.last_mut().unwrap() ^= 1;
    for make in [Make::Bonafide, Make::Spire] {
        assert_eq!(node.remote.sign_x509(make, &["web"], &csr).await.unwrap(), [Err(Code::InvalidArgument)]);
    }
}

#[tokio::test]
async fn minting_keeps_to_workload_ids_the_longest_lifetime_and_the_root() {
    let mut server = Server::start("a.test", "").await;
    // The root was made for shorter lifetimes than these.
    server.respawn("--max-svid-ttl 1year --rotate-every 2years");
    server.started().await;
    let root_ends = bundle_of(&server).await.x509_authorities[0].not_after();
    assert_eq!(leaf(&mint(&server, "spiffe://a.test/web", i32::MAX).await.unwrap()).not_after, root_ends);
    for id in
        ["spiffe://a.test/spire/server", "spiffe://a.test/spire/agent/x/y", "spiffe://b.test/web", "spiffe://a.test"]
    {
        assert_eq!(mint(&server, id, 0).await.err().unwrap().code(), Code::InvalidArgument, "{id}");
    }

    let server = Server::start("a.test", "--max-svid-ttl 1h").await;
    let mut client = SvidClient::new(server.admin_channel().await);
    let request = |path| MintJwtsvidRequest { id: wire_id(path), audience: "api".words(), ttl: i32::MAX };
    let jwt = client.mint_jwtsvid(request("/web")).await.unwrap().into_inner().svid.unwrap();
    assert_eq!(jwt.expires_at - jwt.issued_at, 3600);
    assert_eq!(code(client.mint_jwtsvid(request("/spire/server")).await), Code::InvalidArgument);
}

#[tokio::test]
async fn concurrent_appends_lose_no_key_and_each_change_raises_the_sequence() {
    let mut server = Server::start("a.test", "").await;
    let (admin, before) = (server.admin_channel().await, bundle_of(&server).await);
    let additions: Vec<_> = (0..8)
        .map(|index| AppendBundleRequest {
            x509_authorities: vec![types::X509Certificate {
                asn1: new_root(&format!("{index}")).der().to_vec(),
                tainted: false,
            }],
            jwt_authorities: vec![types::JwtKey {
                public_key: PrivateKey::generate().unwrap().spki(),
                key_id: format!("key-{index}"),
                ..Default::default()
            }],
            output_mask: None,
        })
        .collect();
    let append = async |request: AppendBundleRequest| {
        BundleClient::new(admin.clone()).append_bundle(request).await.map(|bundle| bundle.into_inner().sequence_number)
    };
    let appended = join_all(additions.iter().cloned().map(&append)).await;
    let mut sequences: Vec<_> = appended.into_iter().map(Result::unwrap).collect();
    sequences.sort_unstable();
    assert_eq!(sequences, (1..=8).map(|step| before.sequence + step).collect::<Vec<_>>());
    assert_eq!(append(additions[0].clone()).await.unwrap(), before.sequence + 8, "nothing new, so no new sequence");
    let mut usurper = additions[0].clone();
    usurper.jwt_authorities[0].key_id = before.jwt_authorities[0].key_id.clone();
    assert_eq!(code(append(usurper).await), Code::InvalidArgument);

    let output_mask = Some(types::BundleMask { jwt_authorities: true, ..Default::default() });
    let masked =
        BundleClient::new(admin.clone()).get_bundle(GetBundleRequest { output_mask }).await.unwrap().into_inner();
    assert_eq!((masked.x509_authorities.len(), masked.jwt_authorities.len(), masked.sequence_number), (0, 9, 0));
    server.set_flag("--refresh-hint", "7s");
    server.restart().await;
    let after = bundle_of(&server).await;
    assert_eq!(
        (after.x509_authorities.len(), after.jwt_authorities.len(), after.sequence),
        (9, 9, before.sequence + 9)
    );
}

#[tokio::test]
async fn each_kind_of_caller_reaches_only_its_own_calls() {
    let server = Server::start("a.test", "--admin-id spiffe://a.test/operator").await;
    let presenting = async |id| Remote::connect(&server, Some(&mint(&server, id, 0).await.unwrap())).await.channel;
    let callers = [
        ("local", server.admin_channel().await),
        ("admin", presenting("spiffe://a.test/operator").await),
        ("agent", Node::join(&server, Make::Spire, "/node").await.remote.channel),
        ("workload", presenting("spiffe://a.test/operator2").await),
        ("stranger", Remote::connect(&server, None).await.channel),
    ];
    let everyone = "local admin agent workload stranger";
    for (prefix, calls, allowed) in [
        ("spire.api.server.bundle.v1.Bundle", "GetBundle", everyone),
        ("spire.api.server.bundle.v1.Bundle", "GetFederatedBundle", "local admin agent"),
        ("spire.api.server.bundle.v1.Bundle", "AppendBundle CountBundles BatchSetFederatedBundle", "local admin"),
        ("spire.api.server.entry.v1.Entry", "CountEntries ListEntries GetEntry", "local admin"),
        ("spire.api.server.entry.v1.Entry", "BatchCreateEntry BatchUpdateEntry BatchDeleteEntry", "local admin"),
        ("spire.api.server.entry.v1.Entry", "GetAuthorizedEntries SyncAuthorizedEntries", "agent"),
        ("spire.api.server.agent.v1.Agent", "AttestAgent", everyone),
        ("spire.api.server.agent.v1.Agent", "RenewAgent PostStatus", "agent"),
        ("spire.api.server.agent.v1.Agent", "CountAgents ListAgents GetAgent", "local admin"),
        ("spire.api.server.agent.v1.Agent", "DeleteAgent BanAgent CreateJoinToken", "local admin"),
        ("spire.api.server.svid.v1.SVID", "MintX509SVID MintJWTSVID", "local admin"),
        ("spire.api.server.svid.v1.SVID", "BatchNewX509SVID NewJWTSVID", "agent"),
        ("spire.api.server.debug.v1.Debug", "GetInfo", "local"),
        ("grpc.health.v1.Health", "Check", "local"),
        ("bonafide.v1.Node", "SignX509 SignJwt", "agent"),
        ("bonafide.v1.Admin", "GetStatus CreateInvite ListNodes CreateEntry UpdateEntry ListEntries", "local admin"),
        ("bonafide.v1.Admin", "Unlisted getstatus", ""),
        ("unlisted.v1.Service", "GetBundle", ""),
    ] {
        for (method, (name, channel)) in
            calls.split(' ').flat_map(|method| callers.iter().map(move |caller| (method, caller)))
        {
            let outcome = call::<()>(channel, &format!("/{prefix}/{method}")).await;
            let denied = outcome.as_ref().is_err_and(|status| status.code() == Code::PermissionDenied);
            assert_eq!(denied, !allowed.contains(name), "{name} calls {method}: {outcome:?}");
        }
    }

    let local = &callers[0].1;
    assert_eq!(
        code(call::<()>(local, "/spire.api.server.svid.v1.SVID/NewDownstreamX509CA").await),
        Code::Unimplemented
    );
    assert_eq!(call::<i32>(local, "/grpc.health.v1.Health/Check").await.unwrap(), 1, "SERVING");
    let info: GetInfoResponse = call(local, "/spire.api.server.debug.v1.Debug/GetInfo").await.unwrap();
    assert_eq!((info.agents_count, info.entries_count, &info.svid_chain[0].id), (1, 1, &wire_id("/spire/server")));
}

#[tokio::test]
async fn withdrawn_rights_and_expiry_reach_an_open_connection() {
    let server = Server::start("a.test", "").await;
    let entry = server.create_entry("/operator", "/node", "--admin").await;
    let connect = async |ttl| {
        Remote::connect(&server, Some(&mint(&server, "spiffe://a.test/operator", ttl).await.unwrap())).await
    };
    let (lasting, brief) = (connect(0).await.channel, connect(5).await.channel);
    call::<i32>(&brief, COUNT_ENTRIES).await.unwrap();
    call::<i32>(&lasting, COUNT_ENTRIES).await.unwrap();
    server.admin(["entry", "update", &entry, "--clear", "admin"]).ok().await;
    assert_eq!(code(call::<i32>(&lasting, COUNT_ENTRIES).await), Code::PermissionDenied);
    server.admin(["entry", "update", &entry, "--admin"]).ok().await;

    let refusal = eventually("the SVID expires", async || call::<i32>(&brief, COUNT_ENTRIES).await.err()).await;
    assert!(refusal.code() == Code::PermissionDenied && refusal.message().contains("expired"), "{refusal:?}");
    call::<i32>(&lasting, COUNT_ENTRIES).await.unwrap();
    server.delete_entry(&entry).await;
    assert_eq!(code(call::<i32>(&lasting, COUNT_ENTRIES).await), Code::PermissionDenied);
}

#[tokio::test]
async fn a_foreign_id_with_the_same_path_gains_nothing() {
    let flags = "--admin-id spiffe://a.test/operator --admin-id spiffe://b.test/named";
    let (server, foreign) = tokio::join!(Server::start("a.test", flags), Server::start("b.test", ""));
    server.create_entry("/entitled", "/node", "--admin").await;
    let mut theirs = BundleClient::new(foreign.admin_channel().await);
    let bundle = vec![theirs.get_bundle(GetBundleRequest::default()).await.unwrap().into_inner()];
    let request = bonafide_proto::spire::bundle::BatchPutFederatedBundleRequest { bundle, output_mask: None };
    BundleClient::new(server.admin_channel().await).batch_set_federated_bundle(request).await.unwrap();
    let count_as = async |path| {
        let svid = mint(&foreign, &foreign.id(path), 0).await.unwrap();
        call::<i32>(&Remote::connect(&server, Some(&svid)).await.channel, COUNT_ENTRIES).await
    };
    assert_eq!(count_as("/named").await.unwrap(), 1);
    assert_eq!(code(count_as("/operator").await), Code::PermissionDenied);
    assert_eq!(code(count_as("/entitled").await), Code::PermissionDenied);

    // The same token gives the same path in both domains.
    let (key, mut svids) = (PrivateKey::generate().unwrap(), Vec::new());
    for one in [&server, &foreign] {
        spire_token(one, "same", 600).await.unwrap();
        svids.push(Remote::connect(one, None).await.redeem(Make::Bonafide, &key, "same").await.unwrap());
    }
    Remote::connect(&server, Some(&svids[0])).await.authorized().await.unwrap();
    assert_eq!(code(Remote::connect(&server, Some(&svids[1])).await.authorized().await), Code::PermissionDenied);
}

#[tokio::test]
async fn a_client_that_resets_its_calls_faster_than_they_are_taken_is_dropped_and_others_are_served() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    // POST, http and / from HPACK's static table, and then the code for CANCEL.
    let call_and_reset = |number: u32| [frame(1, 4, number, &[0x83, 0x86, 0x84]), frame(3, 0, number, &[0, 0, 0, 8])];
    let mut bytes = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(4, 0, 0, &[])].concat();
    bytes.extend((1..2000).step_by(2).flat_map(call_and_reset).flatten());

    let server = Server::start("a.test", "").await;
    let mut stream = tokio::net::UnixStream::connect(server.admin_socket()).await.unwrap();
    stream.write_all(&bytes).await.unwrap();
    let mut answer = Vec::new();
    // The server closes with bytes unread, which may show as a reset.
    let _closed = in_time("the server closes the connection", stream.read_to_end(&mut answer)).await;
    assert!(answer.ends_with(b"too_many_resets"), "{answer:?}");
    server.admin("status").ok().await;
}

#[tokio::test]
async fn appends_lose_no_key_while_rotations_withdraw_others() {
    let server = Server::start("a.test", "").await;
    let (mut client, before) = (BundleClient::new(server.admin_channel().await), bundle_of(&server).await);
    let (is_rotating, mut appended) = (std::cell::Cell::new(true), Vec::new());
    let rotate = async {
        for _ in 0..3 {
            server.admin("rotate jwt --emergency --wait --skip-prompt").ok().await;
        }
        is_rotating.set(false);
    };
    let append = async {
        while is_rotating.get() && appended.len() < 200 {
            let (key_id, public_key) = (format!("key-{}", appended.len()), PrivateKey::generate().unwrap().spki());
            let jwt_authorities = vec![types::JwtKey { key_id: key_id.clone(), public_key, ..Default::default() }];
            client.append_bundle(AppendBundleRequest { jwt_authorities, ..Default::default() }).await.unwrap();
            appended.push(key_id);
        }
    };
    tokio::join!(rotate, append);
    let after = bundle_of(&server).await;
    assert!(appended.iter().all(|key_id| after.jwt_authority(key_id).is_some()));
    assert!(after.jwt_authority(&before.jwt_authorities[0].key_id).is_none());
    assert_eq!(after.jwt_authorities.len(), appended.len() + 1);
    assert!(after.sequence >= before.sequence + appended.len() as u64 + 3);
}

#[tokio::test]
async fn a_zero_negative_or_overflowing_lifetime_is_refused_or_bounded() {
    let server = Server::start("a.test", "--x509-ttl 10m --max-svid-ttl 1h").await;
    let lasting = |name, ttl| types::Entry { x509_svid_ttl: ttl, jwt_svid_ttl: ttl, ..wire_entry(name, "/node") };
    let entries = vec![lasting("least", i32::MIN), lasting("zero", 0), lasting("most", i32::MAX)];
    let results = create(&server.admin_channel().await, entries).await.unwrap();
    assert_eq!(codes(&results), [Code::InvalidArgument, Code::Ok, Code::Ok]);

    let (node, csr) = (Node::join(&server, Make::Spire, "/node").await, PrivateKey::generate().unwrap().csr().unwrap());
    let lifetime = |leaf: x509::Leaf| leaf.not_after - leaf.not_before - 300;
    let signed = node.remote.sign_x509(Make::Spire, &["zero", "most"], &csr).await.unwrap();
    let signed = signed.into_iter().map(|der| lifetime(x509::Leaf::parse(&der.unwrap()).unwrap()));
    assert_eq!(signed.collect::<Vec<_>>(), [600, 3600]);
    for (ttl, expected) in [(i32::MIN, 600), (0, 600), (1, 5), (i32::MAX, 3600)] {
        assert_eq!(lifetime(leaf(&mint(&server, "spiffe://a.test/web", ttl).await.unwrap())), expected, "{ttl}");
    }
}

#[tokio::test]
async fn an_apply_that_began_before_its_callers_rights_were_withdrawn_changes_nothing() {
    let server = Server::start("a.test", "").await;
    let entry = server.create_entry("/operator", "/node", "--admin").await;
    let operator = Remote::connect(&server, Some(&mint(&server, "spiffe://a.test/operator", 0).await.unwrap())).await;
    let (parts, outgoing) = tokio::sync::mpsc::unbounded_channel();
    let mut client = v1::declarations_client::DeclarationsClient::new(operator.channel.clone());
    let withdraw = async {
        // This call follows the other on their connection, so that one has been admitted.
        call::<i32>(&operator.channel, COUNT_ENTRIES).await.unwrap();
        server.admin(["entry", "update", &entry, "--clear", "admin"]).ok().await;
        let finish = Some(v1::apply_request::Finish { prune: true, ..Default::default() });
        parts.send(v1::ApplyRequest { finish, ..Default::default() }).unwrap();
    };
    let apply = client.apply(tokio_stream::wrappers::UnboundedReceiverStream::new(outgoing));
    assert_eq!(
        code(in_time("Apply", async { tokio::join!(apply, withdraw).0 }).await.map(drop)),
        Code::PermissionDenied
    );
    server.admin(["entry", "show", &entry]).ok().await;
}

#[tokio::test]
async fn a_backup_breaks_off_when_its_callers_rights_are_withdrawn() {
    let server = Server::start("a.test", "").await;
    // 6 MB in all, which is more than the connection carries before anything is read.
    let bulk: Vec<_> = (0..15).map(|index| format!("{index}{}", "x".repeat(2000))).collect();
    let selectors = wire_selectors(&bulk.iter().map(String::as_str).collect::<Vec<_>>());
    let large = |index: u32| types::Entry { selectors: selectors.clone(), ..wire_entry(&index.to_string(), "/node") };
    for batch in [0..100, 100..200] {
        create_all(&server, batch.map(&large).collect()).await;
    }
    let entry = server.create_entry("/operator", "/node", "--admin").await;
    let operator = Remote::connect(&server, Some(&mint(&server, "spiffe://a.test/operator", 0).await.unwrap())).await;
    let mut client = v1::recovery_client::RecoveryClient::new(operator.channel);
    let mut pieces = client.backup(v1::BackupRequest::default()).await.unwrap().into_inner();

    server.admin(["entry", "update", &entry, "--clear", "admin"]).ok().await;
    let end = loop {
        if let Err(status) = next_message(&mut pieces).await {
            break status;
        }
    };
    assert_eq!(end.code(), Code::PermissionDenied, "{end:?}");
}
