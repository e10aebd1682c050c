//! A company's CA, from files, above the domain's intermediate.

use std::{fs, path::Path, sync::Arc};

use bonafide_core::{Serial, Side, Stamp, pem, x509};
use bonafide_testkit::*;
use bonafide_tls::{IdentitySource, PrivateKey, UnknownServer, clock};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, SanType, SerialNumber,
};

use crate::{
    federation::kit::*,
    simulated::{Remote, identity, leaf, named, new_key, new_root},
};

type Ca = CertifiedIssuer<'static, KeyPair>;

fn ca_params(name: &str) -> CertificateParams {
    named(name, KeyUsagePurpose::KeyCertSign)
}

fn under(parent: &Ca, params: CertificateParams) -> Ca {
    CertifiedIssuer::signed_by(params, new_key(), parent).unwrap()
}

/// The flags for the first of `chain`, in files as Windows saves them.
fn upstream(directory: &Path, chain: &[&Ca]) -> String {
    let save = |name: &str, text: String| {
        fs::write(directory.join(name), format!("\u{feff}Bag Attributes\n{text}").replace('\n', "\r\n")).unwrap();
        directory.join(name).display().to_string()
    };
    let certificates = save("ca.pem", pem::encode("CERTIFICATE", chain.iter().rev().map(|ca| ca.der())));
    let key = save("ca.key", pem::encode("PRIVATE KEY", [chain[0].key().serialized_der()]));
    format!("--upstream-cert {certificates} --upstream-key {key}")
}

async fn chain_of(agent: &Agent, id: &str) -> Vec<Vec<u8>> {
    x509::split(&agent.wait_for_svid(id).await.x509_svid).unwrap().iter().map(|der| der.to_vec()).collect()
}

async fn validate(agent: &Agent, chain: &[Vec<u8>]) -> Ran {
    let text = pem::encode("CERTIFICATE", chain);
    agent.workload("svid validate --x509 /dev/stdin --output json").stdin(text).run().await
}

async fn wait_until_refused_x509(agent: &Agent, chain: &[Vec<u8>], reason: &str) {
    eventually(reason, async || validate(agent, chain).await.stderr.contains(reason)).await;
}

/// What another team can make with its own CA under the same root: any ID, with the highest stamp and a tenant.
fn lookalike(sibling: &Ca, id: &str, key: &PrivateKey, serial: Option<Serial>) -> Vec<Vec<u8>> {
    let mut params = named("other", KeyUsagePurpose::DigitalSignature);
    let serial = serial.unwrap_or(Serial::new(Stamp { revision: u64::MAX, node: 1 }, [1; 8]));
    params.serial_number = Some(SerialNumber::from_slice(serial.as_bytes()));
    params.subject_alt_names = vec![SanType::URI(id.try_into().unwrap())];
    params.distinguished_name.push(DnType::from_oid(&x509::DESCRIPTION_OID), "tenant=acme");
    params.not_before = (std::time::SystemTime::now() - std::time::Duration::from_mins(1)).into();
    params.not_after = params.not_before + std::time::Duration::from_mins(10);
    let leaf = params.signed_by(&KeyPair::try_from(key.pkcs8()).unwrap(), sibling).unwrap();
    vec![leaf.der().to_vec(), sibling.der().to_vec()]
}

#[tokio::test]
async fn no_svid_outlives_a_ca_further_up() {
    for is_root_short in [true, false] {
        let (directory, [mut root, mut middle]) = (temp_dir(), ["Root", "Middle"].map(ca_params));
        let short = if is_root_short { &mut root } else { &mut middle };
        short.not_after = (std::time::SystemTime::now() + std::time::Duration::from_hours(5)).into();
        let ends = short.not_after.unix_timestamp();
        let root = CertifiedIssuer::self_signed(root, new_key()).unwrap();
        let middle = under(&root, middle);
        let flags = upstream(directory.path(), &[&under(&middle, ca_params("Issuing")), &middle, &root]);
        let server = Server::start("a.test", flags).await;
        let agent = app_on(&server, "--x509-ttl 20h").await;
        assert_eq!(x509::Leaf::parse(&chain_of(&agent, &server.id("/app")).await[0]).unwrap().not_after, ends);
    }
}

#[tokio::test]
async fn the_companys_root_stays_the_root_and_its_other_holders_issue_nothing_here() {
    let (directory, root) = (temp_dir(), new_root("Company root"));
    // It has no URI name, may sign more than certificates, and ends before an SVID would.
    let mut params = ca_params("Company issuing CA");
    params.key_usages.push(KeyUsagePurpose::DigitalSignature);
    params.not_after = (std::time::SystemTime::now() + std::time::Duration::from_hours(5)).into();
    let (ends, issuing) = (params.not_after.unix_timestamp(), under(&root, params));
    let flags = upstream(directory.path(), &[&issuing, &root]);
    let (server, partner) = tokio::join!(federating("a.test", &flags), federating("b.test", ""));
    federate(&partner, &server, "--allow-attribute tenant=acme").await;
    let (agent, far) = tokio::join!(
        app_on(&server, "--attribute tenant=acme --x509-ttl 20h"),
        app_on(&partner, "--federates-with a.test")
    );

    let id = server.id("/app");
    let chain = chain_of(&agent, &id).await;
    assert_eq!((chain.len(), &chain[2][..]), (3, &issuing.der()[..]));
    assert_eq!(x509::Leaf::parse(&chain[0]).unwrap().not_after, ends);
    assert_eq!(agent.wait_for_svid(&id).await.bundle, root.der().to_vec());
    assert_eq!(far.fetch_x509().await.unwrap().federated_bundles["spiffe://a.test"], root.der().to_vec());
    assert_eq!(crate::simulated::bundle_of(&server).await.x509_der(), root.der().to_vec());

    let (sibling, key) = (under(&root, ca_params("Another team")), PrivateKey::generate().unwrap());
    for receiver in [&agent, &far] {
        assert_eq!(validate(receiver, &chain).await.json()["attributes"]["tenant"], "acme");
        for signer in [&root, &issuing, &sibling] {
            validate(receiver, &lookalike(signer, &id, &key, None)).await.fails(1, "not signed by a current key");
        }
    }
    // It is a good SVID to whoever goes by the root alone.
    let by_root =
        bonafide_core::Trust::of_bundle("a.test".parse().unwrap(), crate::simulated::bundle_of(&server).await.into());
    let foreign: Vec<_> = lookalike(&sibling, &id, &key, None).into_iter().map(Into::into).collect();
    bonafide_core::verify_x509(&foreign, Side::Client, &by_root, clock::now()).unwrap();

    server.admin(format!("revoke id {id} --reissue")).ok().await;
    let replaced = async |old: &[Vec<u8>]| Some(chain_of(&agent, &id).await).filter(|new| new != old);
    let reissued = eventually("the SVID is replaced", async || replaced(&chain).await).await;
    for receiver in [&agent, &far] {
        wait_until_refused_x509(receiver, &chain, "is revoked").await;
        validate(receiver, &reissued).await.ok();
    }
    server.admin(format!("revoke id {id}")).ok().await;
    wait_until_refused_x509(&far, &reissued, "is revoked").await;
    server.admin(format!("revoke lift {id}")).ok().await;
    let lifted = eventually("an SVID is issued again", async || replaced(&reissued).await).await;
    validate(&far, &lifted).await.ok();
    validate(&far, &reissued).await.fails(1, "is revoked");
}

#[tokio::test]
async fn an_emergency_shuts_the_old_intermediate_out_and_can_move_to_another_root() {
    let (directory, root, next_root) = (temp_dir(), new_root("Company root"), new_root("Next root"));
    let flags = upstream(directory.path(), &[&root]);
    let (server, partner) = tokio::join!(federating("a.test", &flags), federating("b.test", ""));
    federate(&partner, &server, "").await;
    let (agent, far) = tokio::join!(app_on(&server, "--admin"), app_on(&partner, "--federates-with a.test"));
    let id = server.id("/app");
    for root in [&root, &next_root] {
        let old = chain_of(&agent, &id).await;
        validate(&far, &old).await.ok();
        upstream(directory.path(), &[root]);
        server.admin("rotate x509 --emergency --wait --skip-prompt").ok().await;
        let renewed = async || Some(chain_of(&agent, &id).await).filter(|new| new[1] != old[1]);
        let new = eventually("the SVID has a new intermediate", renewed).await;
        for receiver in [&agent, &far] {
            wait_until_refused_x509(receiver, &old, "not signed by a current key").await;
            validate(receiver, &new).await.ok();
        }
        assert_eq!(far.fetch_x509().await.unwrap().federated_bundles["spiffe://a.test"], root.der().to_vec());
    }
    agent.workload(format!("status --server https://{}", server.address())).ok().await;
}

#[tokio::test]
async fn another_holder_of_the_root_cannot_pose_as_a_node() {
    let (directory, root) = (temp_dir(), new_root("Company root"));
    let server = Server::start("a.test", upstream(directory.path(), &[&root])).await;
    let node = crate::simulated::Node::join(&server, crate::simulated::Make::Spire, "/node").await;
    assert_eq!(node.svid.chain().len(), 2);
    node.remote.authorized().await.unwrap();

    let (sibling, key) = (under(&root, ca_params("Another team")), PrivateKey::generate().unwrap());
    let twin = identity(&key, lookalike(&sibling, node.id.as_str(), &key, Some(leaf(&node.svid).serial)));
    let config =
        bonafide_tls::client_config(Arc::new(UnknownServer), IdentitySource::fixed(Some(twin)), false).unwrap();
    // The refusal may end the connection before its first call.
    if let Ok(channel) = bonafide_client::dial(&server.address().to_string(), config).await {
        assert!(Remote { channel, binding: [0; 32] }.authorized().await.is_err());
    }
}

#[tokio::test]
async fn an_upstream_that_others_would_refuse_is_named_and_makes_no_domain() {
    let (directory, root) = (temp_dir(), new_root("Company root"));
    let start = async |flags: String, message: &str| {
        let server = bonafide("server --trust-domain a.test --listen 127.0.0.1:0 --data-dir");
        server.arg(directory.path().join("data")).args(flags).run().await.fails(1, message);
    };
    type Flaw = fn(&mut CertificateParams);
    let flaws: [(Flaw, &str); 5] = [
        (|params| params.is_ca = IsCa::ExplicitNoCa, "is not a CA's"),
        (|params| params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0)), "path length"),
        (|params| params.key_usages = vec![KeyUsagePurpose::CrlSign], "keyCertSign"),
        (|params| params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth], "clientAuth"),
        (|params| params.not_after = rcgen::date_time_ymd(2020, 1, 1), "has expired"),
    ];
    for (flaw, message) in flaws {
        let mut params = ca_params("Issuing CA");
        flaw(&mut params);
        start(upstream(directory.path(), &[&under(&root, params), &root]), message).await;
    }
    let flags = upstream(directory.path(), &[&under(&root, ca_params("Issuing CA"))]);
    start(flags.clone(), "no root is known").await;
    let roots = directory.path().join("roots.pem");
    fs::write(&roots, pem::encode("CERTIFICATE", [new_root("Company root").der()])).unwrap();
    start(format!("{flags} --upstream-roots {}", roots.display()), "no root is known").await;
    fs::write(directory.path().join("ca.key"), pem::encode("PRIVATE KEY", [new_key().serialized_der()])).unwrap();
    start(flags, "holds no certificate for the key").await;
}
