//! `bonafide svid` and `bonafide explain`.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use bonafide_core::pem;
use bonafide_testkit::*;
use serde_json::json;

pub fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

/// Asserts that the directory holds an SVID, its key and the bundle that it leads to, and gives the leaf.
pub fn read_svid(directory: &Path) -> bonafide_core::x509::Leaf {
    let read = |name: &str| fs::read(directory.join(name)).unwrap();
    let (chain, key) = (pem::certificates(&read("svid.pem")).unwrap(), pem::private_key(&read("key.pem")).unwrap());
    bonafide_tls::Identity::new(chain.clone(), key).unwrap();
    assert_eq!(read("svid-and-key.pem"), [read("svid.pem"), read("key.pem")].concat());
    let leaf = bonafide_core::x509::Leaf::parse(&chain[0]).unwrap();

    let roots = pem::certificates(&read("bundle.pem")).unwrap();
    let roots = roots.iter().map(|root| bonafide_core::X509Authority::new(root.to_vec(), false).unwrap());
    let bundle = bonafide_core::Bundle { x509_authorities: roots.collect(), ..Default::default() };
    let trust = bonafide_core::Trust::of_bundle(leaf.id.trust_domain(), bundle.into());
    bonafide_core::verify_x509(&chain, bonafide_core::Side::Client, &trust, bonafide_tls::clock::now()).unwrap();
    leaf
}

#[tokio::test]
async fn fetch_x509_prints_no_key_and_writes_owner_only_files() {
    let dev = Dev::start("").await;
    let shown = dev.workload("svid fetch x509").ok().await;
    let json = dev.workload("svid fetch x509").json().await;
    assert!(shown.contains(Dev::ID), "{shown}");
    assert_eq!(json["svids"][0]["id"], Dev::ID);

    let directory = dev.dir().join("a directory");
    let written = dev.workload("svid fetch x509 --write").arg(&directory).ok().await;
    assert_eq!(json!(read_svid(&directory).serial), json["svids"][0]["serial"]);
    assert_eq!(mode(&directory), 0o700);
    assert!(fs::read_dir(&directory).unwrap().all(|file| mode(file.unwrap().path()) == 0o600));
    let key = fs::read_to_string(directory.join("key.pem")).unwrap();
    assert!(!format!("{shown}{json}{written}").contains(key.lines().nth(2).unwrap()));

    // A former partner's bundle goes; a file that isn't ours stays.
    fs::create_dir(directory.join("federated")).unwrap();
    ["federated/gone.test.pem", "notes"].iter().for_each(|name| fs::write(directory.join(name), "").unwrap());
    dev.workload("svid fetch x509 --write").arg(&directory).ok().await;
    assert!(!directory.join("federated/gone.test.pem").exists() && directory.join("notes").exists());

    fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
    dev.workload("svid fetch x509 --write").arg(&directory).run().await.fails(1, "other users can write");
}

#[tokio::test]
async fn a_fetched_token_validates_however_it_was_pasted() {
    let dev = Dev::start("").await;
    let token = dev.workload("svid fetch jwt --audience api --audience other").ok().await;
    let validate = |audience: &str| dev.workload(["svid", "validate", "--audience", audience]);
    let pasted = format!("\u{feff}  {}\r\n{} \r\n", &token[..70], &token[70..]);
    let valid = validate("api").stdin(pasted.clone()).json().await;
    assert_eq!((&valid["id"], &valid["claims"]["aud"]), (&json!(Dev::ID), &json!(["api", "other"])));

    let file = dev.dir().join("token");
    fs::write(&file, pasted).unwrap();
    assert!(validate("other").arg("--token-file").arg(&file).ok().await.contains(Dev::ID));

    let refused = validate("third").stdin(token.clone()).run().await;
    refused.fails(1, "not for this audience");
    assert!(refused.stdout.is_empty() && !refused.stderr.contains(&token[70..110]));
    validate("api").stdin(&token[..token.len() - 10]).run().await.fails(1, "the token is refused");
    validate("api").stdin(" \n").run().await.fails(2, "there is no token");
    validate("api").stdin([0xff, 0xfe, b'e', 0]).run().await.fails(1, "standard input is in UTF-16");
    validate("api").stdin("x".repeat(200_000)).run().await.fails(1, "limit of 128 KiB");
}

#[tokio::test]
async fn validate_x509_takes_our_chain_and_refuses_a_namesakes() {
    let (dev, namesake) = tokio::join!(Dev::start(""), Dev::start(""));
    dev.create_entry("/web", "/node", "--hint web --attribute tenant=acme").await;
    dev.wait_for_svid(&dev.id("/web")).await;
    let chain = dev.workload("svid fetch x509 --hint web").json().await["svids"][0]["chain"].clone();
    let file = dev.dir().join("chain.pem");
    fs::write(&file, format!("\u{feff}{}", chain.as_str().unwrap().replace('\n', "\r\n"))).unwrap();

    let valid = dev.workload("svid validate --x509").arg(&file).json().await;
    assert_eq!((&valid["id"], &valid["attributes"]), (&json!(dev.id("/web")), &json!({ "tenant": "acme" })));
    namesake.workload("svid validate --x509").arg(&file).run().await.fails(1, "not signed by a current key");
    fs::write(&file, "hello").unwrap();
    dev.workload("svid validate --x509").arg(&file).run().await.fails(1, "BEGIN CERTIFICATE");
}

#[tokio::test]
async fn among_several_identities_the_user_chooses() {
    let dev = Dev::start("").await;
    let db = dev.id("/db");
    dev.create_entry("/db", "/node", "--hint storage").await;
    dev.wait_for_svid(&db).await;
    assert_eq!(dev.workload("svid fetch x509").json().await["svids"].as_array().unwrap().len(), 2);

    let directory = dev.dir().join("out");
    for command in
        [dev.workload("svid fetch jwt --audience a"), dev.workload("svid fetch x509 --write").arg(&directory)]
    {
        let refused = command.run().await;
        [Dev::ID, &db, "storage", "--hint or --id"].iter().for_each(|said| refused.fails(1, said));
    }
    assert!(!directory.exists());
    assert_eq!(dev.workload("svid fetch jwt --audience a --hint storage").json().await["id"], db);
    assert_eq!(dev.workload("svid fetch jwt --audience a --id").arg(Dev::ID).json().await["id"], Dev::ID);
    dev.workload("svid fetch x509 --hint cache").run().await.fails(1, r#"no identity with the hint "cache""#);
    dev.workload("svid fetch x509 --hint storage --id").arg(&db).run().await.fails(2, "cannot be used with");
}

#[tokio::test]
async fn the_socket_comes_from_the_flag_or_the_variable_and_mistakes_are_named() {
    let dev = Dev::start("").await;
    let fetch = || bonafide("svid fetch x509");
    let (path, missing) = (dev.socket().display().to_string(), dev.dir().join("missing.sock"));
    for socket in [path.clone(), format!("unix://{path}")] {
        fetch().env("SPIFFE_ENDPOINT_SOCKET", "nonsense").args(["--socket", &socket]).ok().await;
    }
    fetch().run().await.fails(2, "SPIFFE_ENDPOINT_SOCKET is not set");
    fetch().env("SPIFFE_ENDPOINT_SOCKET", &path).run().await.fails(2, "unix:///ABSOLUTE/PATH");
    fetch().args("--socket unix://relative/agent.sock").run().await.fails(2, "has a host");
    fetch().arg("--socket").arg(&missing).run().await.fails(1, "missing.sock: No such file");
}

#[tokio::test]
async fn a_denial_points_to_explain_which_names_the_selector_that_failed() {
    let server = Server::start("a.test", "").await;
    let agent = server.agent("/node").await;
    let explain = || agent.workload(format!("explain --pid {}", std::process::id()));
    let near = server.create_entry("/web", "/node", ["--selector", "unix:path:/opt/web server"]).await;
    let explained = eventually("the entry is near", async || {
        Some(explain().json().await).filter(|explained| explained["nearest"][0]["entry_id"] == near)
    })
    .await;
    assert_eq!(explained["nearest"][0]["missing"], json!(["unix:path:/opt/web server"]));
    assert!(explained["selectors"].as_array().unwrap().contains(&json!(own_uid_selector())));
    let text = explain().ok().await;
    assert!(text.contains("gets no identity") && text.contains("lacks unix:path:/opt/web server"), "{text}");
    for command in ["svid fetch x509", "svid fetch jwt --audience a"] {
        agent.workload(command).run().await.fails(1, "bonafide explain --pid");
    }

    server.create_entry("/db", "/node", "").await;
    agent.wait_for_svid("spiffe://a.test/db").await;
    assert_eq!(explain().json().await["matches"][0]["id"], "spiffe://a.test/db");
    agent.workload(format!("explain --pid {}", i32::MAX)).run().await.fails(1, "can't inspect process");
    agent.workload("explain --pid 0").run().await.fails(2, "--pid");
}
