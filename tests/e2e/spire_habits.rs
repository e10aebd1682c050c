//! A newcomer's slips, SPIRE's commands and files among them, get an answer that names the cause.

use bonafide_testkit::*;

#[tokio::test]
async fn a_refused_command_of_spires_names_ours() {
    for (line, tip) in [
        ("token generate -spiffeID spiffe://a.test/node", "here it is `bonafide node invite`"),
        ("agent list", "here it is `bonafide node list`"),
        ("agent api fetch x509", "here it is `bonafide svid`"),
        ("entry show", "`bonafide entry list` shows all"),
        ("entry create -spiffeID spiffe://a.test/web", "SPIRE's -spiffeID is --id"),
        ("entry list --parentID=spiffe://a.test/node", "SPIRE's -parentID is --parent"),
        ("entry list -selector unix:uid:0", "write --selector, with two dashes"),
    ] {
        bonafide(line).run().await.fails(2, tip);
    }
    for line in ["entry make", "exec --wait soon -- spire-server -spiffeID"] {
        let ran = bonafide(line).run().await;
        ran.fails(2, "error");
        assert!(!ran.stderr.contains("SPIRE"), "{}", ran.stderr);
    }
}

#[tokio::test]
async fn spires_configuration_is_named_as_such() {
    let directory = temp_dir();
    let file = directory.path().join("server.conf");
    std::fs::write(&file, "# Ours\nserver {\n  trust_domain = \"a.test\"\n}\n").unwrap();
    bonafide("server --config").arg(&file).run().await.fails(1, "line 2: this is SPIRE's format");
}

#[tokio::test]
async fn a_selector_that_cannot_match_is_pointed_out() {
    let server = Server::start("a.test", "").await;
    for (parent, selector, note) in [
        ("spire/server", "unix:uid:0", "an entry under the server names nodes"),
        ("spire/agent/x", "k8s_psat:cluster:prod", "only nodes have k8s_psat:cluster:prod"),
        ("spire/agent/x", "k8s:namespace:web", "gives no process k8s:namespace; after k8s: it knows cluster ns sa"),
        ("spire/server", "azure_imds:resource-group:Shop", "Azure may change the case of a name"),
        ("spire/server", "azure_imds:vm-tag:Team:Shop", ""),
        ("spire/agent/x", "k8s:pod-image:web:1", ""),
        ("spire/agent/x", "plugin:any:thing", ""),
        ("spire/server", "k8s_psat:cluster:prod", ""),
    ] {
        let create = server.admin("entry create --id spiffe://a.test/web --parent");
        let ran = create.arg(format!("spiffe://a.test/{parent}")).args(["--selector", selector]).run().await;
        assert!(ran.code == 0 && ran.stderr.contains(note) && ran.stderr.is_empty() == note.is_empty(), "{ran:?}");
    }
}

#[tokio::test]
async fn each_socket_says_what_it_is_when_taken_for_the_other() {
    let directory = temp_dir();
    let dev = bonafide("dev --data-dir").arg(directory.path()).spawn();
    dev.wait_for_log("following the server").await;
    let [admin, agent] = ["admin.sock", "agent.sock"].map(|name| directory.path().join(name));
    bonafide("status --server").arg(agent).run().await.fails(1, "this is an agent's socket");
    bonafide("svid fetch x509 --socket").arg(admin).run().await.fails(1, "this is a server");
}
