//! Each kind of text file, as people save it. Keys need OpenSSL, and are in `interop/tests/test_key_files.py`.

use std::fs;

use bonafide_core::{key::Fingerprint, pem};
use bonafide_testkit::*;
use serde_json::json;

use crate::{federation::kit::*, simulated::new_root};

const POLICY: &str = "// Reports\n@id(\"read\")\npermit (principal, action == Action::\"Read\", resource);\n";

/// The forms that must read as `clean` does.
fn forms(clean: &str) -> [String; 2] {
    let from_windows = format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n"));
    [from_windows, format!("\n\n{}\n\n", clean.replace('\n', " \t\n"))]
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// `run` reads the bytes that it is given. For `clean` it prints `expected`, which shows that it has understood them.
async fn reads_alike(clean: &str, expected: &str, run: impl AsyncFn(Vec<u8>) -> Ran) {
    let outcome = |ran: Ran| {
        // A daemon's log has times and ports.
        let said: String = ran.stderr.lines().filter(|line| !line.contains(" INFO ")).collect();
        format!("{}{said}exit {}", ran.stdout, ran.code)
    };
    let reference = outcome(run(clean.into()).await);
    assert!(reference.contains(expected), "expected {expected:?}: {reference}");
    for form in forms(clean) {
        assert_eq!(outcome(run(form.clone().into_bytes()).await), reference, "{form:?}");
    }
    run(utf16(clean)).await.fails(1, "UTF-16");
}

#[tokio::test]
async fn configuration_reads_the_same_however_it_was_saved() {
    let directory = temp_dir();
    let (file, data) = (directory.path().join("file"), directory.path().join("data"));
    let proxy = "socket = 'unix:///a'\n[[outbound]]\nlisten = '127.0.0.1:0'\nupstream = 'unix:///b'\n\
                 server_id = 'spiffe://a.test/b'\n";
    let (nobody, data) = (Port::reserve(), data.display());
    let invite = format!("bonafide://{}/a.test/{}/token", nobody.address(), Fingerprint::of(b"key"));
    let signer =
        format!("ksa signer --cluster c --name s --join {invite} --socket {data}/s --data-dir {data} --kubeconfig");
    let kubeconfig = "current-context: c\ncontexts:\n- name: c\n  context: {cluster: c}\n\
                      clusters:\n- name: c\n  cluster: {server: 'http://127.0.0.1:0'}\n";
    for (command, clean, expected) in [
        ("server --config", "trust_domain = 'a.test'\n", "--data-dir is required"),
        ("agent --config", "data_dir = 'unused'\n", "--socket is required"),
        ("ksa signer --config", "data_dir = 'unused'\n", "a new signer needs --join"),
        ("proxy --check --config", proxy, "exit 0"),
        (signer.as_str(), kubeconfig, "the API server must be authenticated"),
    ] {
        let run = async |bytes: Vec<u8>| {
            fs::write(&file, bytes).unwrap();
            bonafide(command).arg(&file).run().await
        };
        reads_alike(clean, expected, run).await;
    }
}

#[tokio::test]
async fn what_an_operator_hands_in_reads_the_same_however_it_was_saved() {
    let (server, partner) = tokio::join!(Server::start("a.test", ""), federating("b.test", ""));
    let apply = |name: &str, text: &str| format!("apply --dry-run -f {}", write_file(&server, name, text).display());
    let edge =
        apply("edge.toml", "[[edge]]\ntrust_domain = 'b.test'\nallow = ['spiffe://b.test']\nbundle_file = 'file'");
    let entry = "[[entry]]\nentry_id = 'e'\nid = 'spiffe://a.test/web'\nparent = 'spiffe://a.test/node'\nselectors = ['unix:uid:1']\n";
    let policy = write_file(&server, "policy.cedar", POLICY);
    let cases = "audience = 'api'\n[[case]]\ncaller = 'spiffe://a.test/web'\naction = 'Read'\nexpect = 'allow'\n";
    let selectors = json!([{ "type": "unix", "value": "uid:1" }]);
    let spire = json!({ "spiffe_id": server.id("/web"), "parent_id": server.id("/node"), "selectors": selectors });
    let [first, second] = ["first", "second"].map(|name| pem::encode("CERTIFICATE", [new_root(name).der()]));
    let file = server.dir().join("file");
    let with_file = |command: &str| format!("{command} {}", file.display());
    let test = "policy test --audience api --caller spiffe://a.test/web --action Read --expect allow --policy";
    let migration = "migration create m --audience api --form bearer --secret-file";
    let roots = format!("{first}{second}");
    for (command, clean, expected) in [
        (with_file("apply --dry-run -f"), entry.to_owned(), "spiffe://a.test/web"),
        (with_file(test), POLICY.into(), "exit 0"),
        (with_file(&format!("policy test --policy {} --cases", policy.display())), cases.into(), "exit 0"),
        (edge.clone(), bundle_of(&partner).await, "exit 0"),
        (edge.clone(), roots.clone(), "exit 0"),
        (with_file("import spire --dry-run --file"), format!("{:#}", json!({ "entries": [spire] })), "exit 0"),
        (with_file(migration), "Bearer hunter2\n".into(), "without Bearer"),
        (
            with_file("federation add --allow spiffe://c.test --offer"),
            partner.admin("federation offer").ok().await,
            "b.test",
        ),
    ] {
        let run = async |bytes: Vec<u8>| {
            fs::write(&file, bytes).unwrap();
            server.admin(&command).run().await
        };
        reads_alike(&clean, expected, run).await;
    }

    let difference = async |roots: &str| {
        fs::write(&file, roots).unwrap();
        server.admin(&edge).ok().await
    };
    let both = difference(&roots).await;
    assert_ne!(difference(&first).await, both);
    for joined in [
        format!("{}{second}", first.trim_end()),
        format!("\u{feff}{first}\u{feff}{second}"),
        format!("{first}{}", format!("\n{second}").replace('\n', "\n    ")),
        format!("subject=CN = first\n{first}Bag Attributes\n    friendlyName: second\n{second}the end"),
    ] {
        assert_eq!(difference(&joined).await, both, "{joined}");
    }
}

#[tokio::test]
async fn an_invite_a_token_and_an_svid_may_be_pasted() {
    let server = Server::start("a.test", "").await;
    server.create_entry("/app", "/node", "").await;
    let wrapped = |line: &str| format!(" {}\r\n\u{a0} {}\n", &line[..40], &line[40..]);
    let agent = Agent::join(&wrapped(&server.invite("/node").await), "").await;
    let chain = pem::encode("CERTIFICATE", [agent.wait_for_svid(&server.id("/app")).await.x509_svid]);
    let token = wrapped(&agent.fetch_jwt(API).await.unwrap());

    let piped = async |bytes: Vec<u8>| agent.workload("svid validate --audience api").stdin(bytes).run().await;
    reads_alike(&token, "exit 0", piped).await;
    for (command, clean) in [("svid validate --audience api --token-file", &token), ("svid validate --x509", &chain)] {
        let run = async |bytes: Vec<u8>| agent.workload(command).arg(write_file(&server, "file", bytes)).run().await;
        reads_alike(clean, "exit 0", run).await;
    }

    let [saved, _] = forms(&token);
    server.admin("revoke svid").arg(write_file(&server, "file", saved)).ok().await;
    wait_until_refused(&agent, &token.split_whitespace().collect::<String>(), "revoked").await;
}
