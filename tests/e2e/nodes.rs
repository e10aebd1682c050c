//! Nodes as the server sees them: attestation, renewal, aliases, the push stream, eviction and bans.

use std::fs;

use bonafide_core::{SpiffeId, pem};
use bonafide_proto::{
    denial::Reason,
    spire::{
        agent::{self, agent_client::AgentClient},
        entry::{SyncAuthorizedEntriesRequest, entry_client::EntryClient},
        types,
    },
    v1,
    x509pop::{self, Base64},
};
use bonafide_testkit::*;
use bonafide_tls::{Identity, PrivateKey};
use futures_util::future::join_all;
use rcgen::{CertifiedIssuer, KeyPair, KeyUsagePurpose};
use tonic::{Code, Status, Streaming};

use crate::simulated::*;

fn key() -> PrivateKey {
    PrivateKey::generate().unwrap()
}

/// The next update that says something about entries: their IDs, with `-` before the deleted ones.
async fn next_change(stream: &mut Streaming<v1::Update>) -> Result<(bool, Vec<String>), Status> {
    loop {
        let update = next_message(stream).await?;
        let deleted = update.deleted_entries.iter().map(|id| format!("-{id}"));
        let ids: Vec<_> = update.entries.into_iter().map(|entry| entry.id).chain(deleted).collect();
        if update.replace || !ids.is_empty() {
            return Ok((update.replace, ids));
        }
    }
}

/// A server that admits the certificates of one root.
struct Site {
    server: Server,
    root: CertifiedIssuer<'static, KeyPair>,
    _files: tempfile::TempDir,
}

struct Host {
    chain: Vec<Vec<u8>>,
    key: KeyPair,
}

impl Site {
    async fn start() -> Self {
        let (root, files) = (new_root("root"), temp_dir());
        let path = files.path().join("root.pem");
        fs::write(&path, pem::encode("CERTIFICATE", [root.der()])).unwrap();
        Self { server: Server::start("a.test", ["--x509pop-ca", path.to_str().unwrap()]).await, root, _files: files }
    }

    fn host(&self, name: &str) -> Host {
        Host::issued(named(name, KeyUsagePurpose::DigitalSignature), &self.root)
    }

    async fn attest_with(
        &self,
        make: Make,
        host: &Host,
        answer: impl FnMut(&[u8]) -> Vec<u8>,
    ) -> Result<Identity, Status> {
        let payload = x509pop::Payload { certificates: host.chain.iter().cloned().map(Base64).collect() };
        let payload = serde_json::to_vec(&payload).unwrap();
        Remote::connect(&self.server, None).await.attest(make, &key(), (x509pop::TYPE, &payload), answer).await
    }

    async fn attest(&self, make: Make, host: &Host) -> Result<Identity, Status> {
        self.attest_with(make, host, |challenge| host.prove(challenge, [1; 32])).await
    }

    async fn connect(&self, svid: &Identity) -> Remote {
        Remote::connect(&self.server, Some(svid)).await
    }
}

impl Host {
    fn issued(params: rcgen::CertificateParams, issuer: &CertifiedIssuer<'_, KeyPair>) -> Self {
        let key = new_key();
        Self { chain: vec![params.signed_by(&key, issuer).unwrap().der().to_vec()], key }
    }

    /// Signs with the nonce `[1; 32]`, and says that it used `claimed`.
    fn prove(&self, challenge: &[u8], claimed: [u8; 32]) -> Vec<u8> {
        let theirs = serde_json::from_slice::<x509pop::Challenge>(challenge).unwrap().ecdsa_signature.unwrap().nonce.0;
        let signature = sign(self.key.serialized_der(), &x509pop::signed_message(&theirs, &[1; 32]).unwrap());
        let (nonce, r, s) = (Base64(claimed.into()), Base64(signature[..32].into()), Base64(signature[32..].into()));
        let ecdsa_signature = Some(x509pop::EcdsaResponse { nonce, r, s });
        serde_json::to_vec(&x509pop::Response { ecdsa_signature, rsa_signature: None }).unwrap()
    }
}

#[tokio::test]
async fn a_token_admits_one_node_once_and_its_alias_goes_with_the_node() {
    let server = Server::start("a.test", "").await;
    let (token, remote) = (token_for(&server, "/node").await, Remote::connect(&server, None).await);
    let redeem = async |token: &str| remote.redeem(Make::Spire, &key(), token).await.map(|svid| leaf(&svid).id);
    assert_eq!(code(redeem(&format!("{token} ")).await), Code::InvalidArgument);
    let outcomes = join_all((0..16).map(|_| redeem(&token))).await;
    let admitted: Vec<_> = outcomes.into_iter().flatten().collect();
    assert_eq!(admitted.len(), 1);
    assert!(admitted[0].path().starts_with("/spire/agent/join_token/") && !admitted[0].as_str().contains(&token));
    assert_eq!(server.admin("node list").json().await[0]["aliases"][0], "spiffe://a.test/node");

    server.admin("node evict spiffe://a.test/node").ok().await;
    assert_eq!(server.admin("entry list").ok().await.lines().count(), 1, "only the heading");
    assert_eq!(code(redeem(&token).await), Code::InvalidArgument);
    assert_eq!(server.metric("bonafide_server_failed_attestations_total").await, 17.0);
    for kind in ["x509pop", "aws_iid"] {
        let outcome = remote.attest(Make::Spire, &key(), (kind, b"{}"), <[u8]>::to_vec).await;
        assert_eq!(code(outcome.map(drop)), Code::FailedPrecondition);
    }
}

#[tokio::test]
async fn a_token_of_spires_api_names_its_node_and_nothing_else_and_tokens_expire() {
    let server = Server::start("a.test", "").await;
    for token in ["../../server", "a//b", "a b", "a%2f", ".."] {
        assert_eq!(code(spire_token(&server, token, 600).await), Code::InvalidArgument, "{token}");
    }
    assert_eq!(code(spire_token(&server, "fine", 0).await), Code::InvalidArgument);
    let (token, remote) = (spire_token(&server, "", 600).await.unwrap().value, Remote::connect(&server, None).await);
    let id = leaf(&remote.redeem(Make::Spire, &key(), &token).await.unwrap()).id;
    assert_eq!(id.path(), format!("/spire/agent/join_token/{token}"));
    server.admin(["node", "evict", id.as_str()]).ok().await;
    assert_eq!(code(spire_token(&server, &token, 600).await), Code::AlreadyExists, "its node's ID gave it away");

    let invite = server.admin("node invite --id spiffe://a.test/late --ttl 1s").ok().await;
    eventually("the alias goes", async || server.admin("status").json().await["entries"] == 0).await;
    let late = remote.redeem(Make::Bonafide, &key(), invite.rsplit('/').next().unwrap()).await;
    assert_eq!(code(late.map(drop)), Code::InvalidArgument);
}

#[tokio::test]
async fn x509pop_needs_a_trusted_chain_and_a_fresh_proof_over_both_nonces() {
    let site = Site::start().await;
    let (host, mut recorded) = (site.host("web"), Vec::new());
    let record = |challenge: &[u8]| {
        recorded = host.prove(challenge, [1; 32]);
        recorded.clone()
    };
    let id = leaf(&site.attest_with(Make::Spire, &host, record).await.unwrap()).id;
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA1_FOR_LEGACY_USE_ONLY, &host.chain[0]);
    assert_eq!(id.path(), format!("/spire/agent/x509pop/{}", hex::encode(hash)));

    let other = site.host("other");
    let replayed = site.attest_with(Make::Spire, &host, |_| recorded.clone()).await;
    let wrong_nonce = site.attest_with(Make::Spire, &host, |challenge| host.prove(challenge, [2; 32])).await;
    let wrong_key = site.attest_with(Make::Spire, &host, |challenge| other.prove(challenge, [1; 32])).await;
    for outcome in [replayed, wrong_nonce, wrong_key] {
        assert_eq!(code(outcome.map(drop)), Code::PermissionDenied);
    }

    let mut expired = named("web", KeyUsagePurpose::DigitalSignature);
    expired.not_after = rcgen::date_time_ymd(2020, 1, 1);
    let impostor = new_root("root");
    let mut untrusted = Host::issued(named("web", KeyUsagePurpose::DigitalSignature), &impostor);
    untrusted.chain.extend([impostor.der().to_vec(), site.root.der().to_vec()]);
    for (host, expected) in [
        (untrusted, Code::PermissionDenied),
        (Host::issued(expired, &site.root), Code::PermissionDenied),
        (Host::issued(named("web", KeyUsagePurpose::KeyAgreement), &site.root), Code::PermissionDenied),
        (Host { chain: vec![host.chain[0].clone(); 6], key: new_key() }, Code::InvalidArgument),
        (Host { chain: vec![b"not a certificate".to_vec()], key: new_key() }, Code::InvalidArgument),
        (Host { chain: vec![vec![0; 200_000]], key: new_key() }, Code::OutOfRange),
    ] {
        let status = site.attest_with(Make::Spire, &host, |_| panic!("it was challenged")).await.err().unwrap();
        assert_eq!(status.code(), expected, "{status:?}");
    }

    // A certificate that is sent along, and signed nothing, gives no selector.
    let mut padded = site.host("padded");
    padded.chain.push(impostor.der().to_vec());
    let id = leaf(&site.attest(Make::Spire, &padded).await.unwrap()).id;
    let shown = site.server.admin(["node", "show", id.as_str()]).ok().await;
    assert!(
        shown.matches("x509pop:ca:fingerprint:").count() == 1 && shown.contains("x509pop:subject:cn:padded"),
        "{shown}"
    );
}

#[tokio::test]
async fn a_ban_outlasts_attestation_and_a_restart_until_the_node_is_evicted() {
    let mut site = Site::start().await;
    let host = site.host("web");
    let first = site.attest(Make::Bonafide, &host).await.unwrap();
    let (id, old) = (leaf(&first).id, site.connect(&first).await);
    let new = site.connect(&site.attest(Make::Bonafide, &host).await.unwrap()).await;
    assert_eq!(reason(old.authorized().await), Reason::AgentNotActive, "a new node key replaces the old one");
    assert_eq!(reason(new.renew_as_spire().await.map(drop)), Reason::AgentMustReattest);

    site.server.admin(["node", "ban", id.as_str()]).ok().await;
    assert_eq!(reason(new.authorized().await), Reason::AgentBanned);
    site.server.restart().await;
    for make in [Make::Bonafide, Make::Spire] {
        assert_eq!(reason(site.attest(make, &host).await.map(drop)), Reason::AgentBanned);
    }
    site.server.admin(["node", "evict", id.as_str()]).ok().await;
    site.connect(&site.attest(Make::Spire, &host).await.unwrap()).await.authorized().await.unwrap();
}

#[tokio::test]
async fn aliases_and_parent_chains_give_a_node_its_entries_and_cycles_end() {
    let site = Site::start().await;
    let server = &site.server;
    let web = site.connect(&site.attest(Make::Bonafide, &site.host("web")).await.unwrap()).await;
    let db = site.connect(&site.attest(Make::Bonafide, &site.host("db")).await.unwrap()).await;
    let cycle = types::Entry { id: "back".into(), ..wire_entry("a", "/b") };
    let apart = [wire_entry("y", "/z"), wire_entry("z", "/y")];
    create_all(server, [[wire_entry("a", "/webs"), wire_entry("b", "/a"), cycle].as_slice(), &apart].concat()).await;
    let mut stream = web.follow(0).await.unwrap();
    assert_eq!(next_change(&mut stream).await.unwrap(), (true, vec![]));

    let alias = "--entry-id webs --id spiffe://a.test/webs --parent spiffe://a.test/spire/server";
    server.admin(format!("entry create {alias} --selector x509pop:subject:cn:web")).ok().await;
    assert_eq!(next_change(&mut stream).await.unwrap(), (true, "a b back".words()));
    assert_eq!(web.authorized().await.unwrap(), ["/a", "/a", "/b"]);
    web.sign_jwt(Make::Bonafide, "b", &["api"]).await.unwrap();
    for (node, entry) in [(&web, "webs"), (&web, "y"), (&db, "b")] {
        assert_eq!(code(node.sign_jwt(Make::Bonafide, entry, &["api"]).await), Code::NotFound, "{entry}");
    }

    server.admin("entry update webs --selector x509pop:subject:cn:db").ok().await;
    assert_eq!(next_change(&mut stream).await.unwrap(), (true, vec![]));
    assert_eq!(db.authorized().await.unwrap().len(), 3);
    server.admin("node evict spiffe://a.test/webs").ok().await;
    server.admin("node show spiffe://a.test/webs").run().await.fails(1, "no node has the ID or alias");
}

#[tokio::test]
async fn the_stream_carries_a_nodes_own_changes_alone() {
    let server = Server::start("a.test", "").await;
    let node = Node::join(&server, Make::Bonafide, "/node").await;
    let ahead = async { next_message(&mut node.remote.follow(1 << 40).await?).await };
    assert_eq!(code(ahead.await), Code::Unavailable, "an agent never steps back");
    let mut stream = node.remote.follow(0).await.unwrap();
    assert!(next_change(&mut stream).await.unwrap().0);
    let mut expect = async |ids: &str| assert_eq!(next_change(&mut stream).await.unwrap(), (false, ids.words()));

    create_all(&server, vec![wire_entry("theirs", "/other")]).await;
    for _ in 0..2 {
        create_all(&server, vec![wire_entry("web", "/node")]).await;
        expect("web").await;
        server.delete_entry("web").await;
        expect("-web").await;
    }
    server.admin("entry update theirs --parent spiffe://a.test/node").ok().await;
    expect("theirs").await;
    server.admin("entry update theirs --parent spiffe://a.test/other").ok().await;
    expect("-theirs").await;
    server.create_entry("/brief", "/node", "--entry-id brief").await;
    expect("brief").await;
    server.admin("entry update brief --expires-in 1s").ok().await;
    while next_change(&mut stream).await.unwrap().1 != ["-brief"] {}
}

#[tokio::test]
async fn eviction_and_bans_reach_open_streams_and_connections() {
    let server = Server::start("a.test", "").await;
    create_all(&server, vec![wire_entry("web", "/node")]).await;
    for (verb, expected) in [("evict", Reason::AgentNotAttested), ("ban", Reason::AgentBanned)] {
        let ours = Node::join(&server, Make::Bonafide, "/node").await;
        let spires = Node::join(&server, Make::Spire, "/node").await;
        let mut stream = ours.remote.follow(0).await.unwrap();
        next_change(&mut stream).await.unwrap();
        server.admin(["node", verb, "spiffe://a.test/node"]).run().await.fails(1, "2 nodes have the alias");
        for node in [&ours, &spires] {
            server.admin(["node", verb, node.id.as_str()]).ok().await;
            assert_eq!(reason(node.remote.sign_jwt(Make::Spire, "web", &["api"]).await), expected);
        }
        assert_eq!(reason(next_change(&mut stream).await), expected);
        assert_eq!(reason(spires.remote.renew_as_spire().await.map(drop)), expected);
        let anew = Remote::connect(&server, None).await;
        assert_eq!(reason(anew.renew_by_key(&ours.key, &anew.binding).await.map(drop)), expected);
    }
}

#[tokio::test]
async fn a_renewal_supersedes_the_old_svid_only_once_it_is_used() {
    let server = Server::start("a.test", "").await;
    let node = Node::join(&server, Make::Spire, "/node").await;
    let lost = node.remote.renew_as_spire().await.unwrap();
    let renewed = node.remote.renew_as_spire().await.unwrap();
    node.remote.authorized().await.unwrap();
    assert_eq!(reason(Remote::connect(&server, Some(&lost)).await.authorized().await), Reason::AgentNotActive);
    Remote::connect(&server, Some(&renewed)).await.authorized().await.unwrap();
    eventually("the old SVID is refused", async || node.remote.authorized().await.is_err()).await;
    assert_eq!(reason(node.remote.authorized().await), Reason::AgentNotActive);
}

#[tokio::test]
async fn expiry_ends_a_stream_and_only_a_proof_for_this_connection_renews() {
    let server = Server::start("a.test", "--x509-ttl 5s --revocation-bound 5s").await;
    let node = Node::join(&server, Make::Bonafide, "/node").await;
    let mut stream = node.remote.follow(0).await.unwrap();
    next_change(&mut stream).await.unwrap();
    assert_eq!(reason(in_time("expiry", next_change(&mut stream)).await), Reason::AgentExpired);

    let anew = Remote::connect(&server, None).await;
    assert_eq!(code(anew.renew_by_key(&node.key, &node.remote.binding).await.map(drop)), Code::Unauthenticated);
    assert_eq!(reason(anew.renew_by_key(&key(), &anew.binding).await.map(drop)), Reason::AgentNotAttested);
    assert_eq!(reason(anew.authorized().await), Reason::AgentNotAttested);
    assert_eq!(leaf(&anew.renew_by_key(&node.key, &anew.binding).await.unwrap()).id, node.id);
    assert_eq!(anew.authorized().await.unwrap(), ["/node"]);
}

#[tokio::test]
async fn a_spire_agent_with_many_entries_gets_revisions_and_then_what_it_asks_for() {
    let server = Server::start("a.test", "").await;
    let mut entries: Vec<_> = (0..600).map(|index| wire_entry(&format!("e{index}"), "/node")).collect();
    entries.push(wire_entry("theirs", "/other"));
    create_all(&server, entries).await;
    let node = Node::join(&server, Make::Spire, "/node").await;
    let requests = ["", "e7 theirs"].map(|ids| SyncAuthorizedEntriesRequest { ids: ids.words(), output_mask: None });
    let mut client = EntryClient::new(node.remote.channel);
    let mut answers = client.sync_authorized_entries(tokio_stream::iter(requests)).await.unwrap().into_inner();
    let (mut revisions, mut whole) = (0, Vec::new());
    while let Some(answer) = in_time("the next answer", answers.message()).await.unwrap() {
        revisions += answer.entry_revisions.len();
        whole.extend(answer.entries.into_iter().map(|entry| entry.id));
    }
    assert_eq!((revisions, whole), (601, "e7".words()));
}

#[tokio::test]
async fn agents_are_filtered_masked_and_paged() {
    let site = Site::start().await;
    let pop = leaf(&site.attest(Make::Spire, &site.host("web")).await.unwrap()).id;
    let ours = Node::join(&site.server, Make::Bonafide, "/one").await.id;
    let banned = Node::join(&site.server, Make::Spire, "/two").await.id;
    site.server.admin(["node", "ban", banned.as_str()]).ok().await;
    let mut client = AgentClient::new(site.server.admin_channel().await);
    let selectors = vec![types::Selector { r#type: "x509pop".into(), value: "subject:cn:web".into() }];
    let none = agent::Filter::default;
    for (filter, mut expected) in [
        (none(), vec![&pop, &ours, &banned]),
        (agent::Filter { by_attestation_type: "join_token".into(), ..none() }, vec![&ours, &banned]),
        (agent::Filter { by_banned: Some(false), ..none() }, vec![&pop, &ours]),
        (agent::Filter { by_can_reattest: Some(true), ..none() }, vec![&pop]),
        (
            agent::Filter { by_selector_match: Some(types::SelectorMatch { selectors, r#match: 2 }), ..none() },
            vec![&pop],
        ),
        (agent::Filter { by_expires_before: "2020-01-02 15:04:05 -0700 -07".into(), ..none() }, vec![]),
    ] {
        let output_mask = Some(types::AgentMask { banned: true, ..Default::default() });
        let mut request =
            agent::ListAgentsRequest { filter: Some(filter), output_mask, page_size: 1, ..Default::default() };
        let mut found = Vec::new();
        while found.is_empty() || !request.page_token.is_empty() {
            let page = client.list_agents(request.clone()).await.unwrap().into_inner();
            found.push(page.agents);
            request.page_token = page.next_page_token;
        }
        expected.sort();
        let masked =
            |id: &&SpiffeId| types::Agent { id: Some((*id).into()), banned: **id == banned, ..Default::default() };
        assert_eq!(found.concat(), expected.iter().map(masked).collect::<Vec<_>>(), "{request:?}");
        let counted = client.count_agents(agent::CountAgentsRequest { filter: request.filter }).await.unwrap();
        assert_eq!(counted.into_inner().count as usize, expected.len());
    }
}

#[tokio::test]
async fn x509pop_judges_the_size_of_every_key_before_any_signature() {
    /// Only its size matters, so it needs no private half.
    struct RsaKey(Vec<u8>);
    impl rcgen::PublicKeyData for RsaKey {
        fn der_bytes(&self) -> &[u8] {
            &self.0
        }
        fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
            &rcgen::PKCS_RSA_SHA256
        }
    }
    // A modulus of 16,384 bits, and the exponent 65,537.
    let huge = RsaKey([&[0x30, 0x82, 8, 10, 2, 0x82, 8, 1, 0][..], &[0xff; 2048], &[2, 3, 1, 0, 1]].concat());
    let site = Site::start().await;
    let huge = named("huge", KeyUsagePurpose::DigitalSignature).signed_by(&huge, &site.root).unwrap().der().to_vec();
    for chain in [vec![huge.clone()], [site.host("web").chain, vec![huge]].concat()] {
        let host = Host { chain, key: new_key() };
        let status = site.attest_with(Make::Spire, &host, |_| panic!("it was challenged")).await.err().unwrap();
        assert!(status.code() == Code::InvalidArgument && status.message().contains("2048 to 8192"), "{status:?}");
    }
}

#[tokio::test]
async fn an_evicted_node_takes_its_selectors_with_it() {
    let site = Site::start().await;
    let alias = "--id spiffe://a.test/webs --parent spiffe://a.test/spire/server --selector x509pop:subject:cn:web";
    site.server.admin(format!("entry create {alias}")).ok().await;
    let id = leaf(&site.attest(Make::Bonafide, &site.host("web")).await.unwrap()).id;
    site.server.admin(["node", "evict", id.as_str()]).ok().await;

    // Were the first node still found by its selectors, the alias would name two.
    let successor = leaf(&site.attest(Make::Bonafide, &site.host("web")).await.unwrap()).id;
    assert_eq!(site.server.admin("node show spiffe://a.test/webs").json().await["id"], successor.as_str());
}
