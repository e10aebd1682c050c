//! SPIRE's commands and files, given to `bonafide`, get an error that names ours.

use bonafide_testkit::*;

#[tokio::test]
async fn a_refused_command_of_spires_names_ours() {
    for (line, tip) in [
        ("token generate -spiffeID spiffe://a.test/node", "here it is `bonafide node invite`"),
        ("agent list", "here it is `bonafide node list`"),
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
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("server.conf");
    std::fs::write(&file, "# Ours\nserver {\n  trust_domain = \"a.test\"\n}\n").unwrap();
    bonafide("server --config").arg(&file).run().await.fails(1, "line 2: this is SPIRE's format");
}
