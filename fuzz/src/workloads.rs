//! What tells who a workload is: Docker, the kubelet, the kernel, a proxy's headers, and an agent's answers.

use std::net::SocketAddr;

use bonafide_core::{PublicKey, jws, pem, x509};
use bonafide_proto::{envoy::auth::attribute_context::Peer, workload as wire};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;
use prost_types::{ListValue, Struct, value::Kind};
use serde_json::Value;

use crate::{
    Parser,
    credentials::{leaf, token},
    kit::{OWN, PARTNER, parsed, texts},
    private::{
        docker::Inspected,
        forwarded,
        kubelet::Pod,
        proxy_linux,
        workload_jwt::{JwtSvid, ValidatedJwt},
        workload_x509::X509Context,
    },
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "docker", check: container, seeds: || texts(&[CONTAINER]) },
    Parser { name: "kubelet", check: pod, seeds: || texts(&[POD]) },
    Parser { name: "socket-owner", check: socket_owner, seeds: || vec![socket_reply()] },
    Parser {
        name: "forwarded-chain",
        check: forwarded_chain,
        seeds: || texts(&[&format!("By=a;Chain=\"{}\";URI=b", escaped(&["leaf", "middle"]))]),
    },
    Parser { name: "agent-x509", check: x509_answer, seeds: || vec![x509_response().encode_to_vec()] },
    Parser { name: "agent-jwt", check: jwt_answer, seeds: jwt_answers },
];

const CONTAINER: &str = r#"{"Id":"1a","Image":"sha256:2b","State":{"Pid":1},
"Config":{"Image":"web:1","Labels":{"a:b":"c"},"Env":["A=1",""]}}"#;

/// No label or variable passes for an image, which its author can't just type.
fn container(data: &[u8]) -> Option<()> {
    let selectors = serde_json::from_slice::<Inspected>(data).ok()?.selectors();
    assert!(selectors.iter().all(|selector| selector.parts().0 == "docker"));
    for name in ["image_id:", "image_config_digest:sha256:"] {
        assert!(selectors.iter().filter(|selector| selector.parts().1.starts_with(name)).count() <= 1);
    }
    assert!(selectors.iter().filter(|selector| !selector.is_typed_by_author()).count() <= 2);
    Some(())
}

const POD: &str = r#"{"metadata":{"name":"a","namespace":"b","uid":"c","labels":{"d":"e"},
"ownerReferences":[{"kind":"Job","name":"f","uid":"g"}]},"spec":{"serviceAccountName":"h","nodeName":"i"},
"status":{"containerStatuses":[{"name":"j","image":"k","imageID":"l","containerID":"cri://1a"}],
"initContainerStatuses":[{"containerID":"cri://2a"}],"ephemeralContainerStatuses":[{"containerID":"cri://3a"}]}}"#;

/// A listed container gets one namespace and one account. One that debugs the pod gets nothing.
fn pod(data: &[u8]) -> Option<()> {
    let selectors = serde_json::from_slice::<Pod>(data).ok()?.selectors("1a")?;
    for name in ["k8s:ns:", "k8s:sa:", "k8s:pod-uid:", "k8s:container-name:"] {
        assert!(selectors.iter().filter(|selector| selector.as_str().starts_with(name)).count() <= 1);
    }
    let json: Value = serde_json::from_slice(data).ok()?;
    let debuggers = json["status"]["ephemeralContainerStatuses"].as_array();
    assert!(selectors.is_empty() || debuggers.into_iter().flatten().all(|one| one["containerID"] != "cri://1a"));
    Some(())
}

/// A netlink header and an `inet_diag_msg`, of 127.0.0.1 from port 1 to port 2.
fn socket_reply() -> Vec<u8> {
    let (address, number) = ([&[127, 0, 0, 1][..], &[0; 12]].concat(), 7u32.to_ne_bytes());
    let header = [&[0; 4][..], &20u16.to_ne_bytes(), &[0; 10]].concat();
    [&*header, &[2, 1, 0, 0, 0, 1, 0, 2], &address, &address, &[0; 24], &number, &number].concat()
}

/// A reply names the owner of one connection at most, and only if it is whole.
fn socket_owner(reply: &[u8]) -> Option<()> {
    let [from, to] = ["127.0.0.1:1", "127.0.0.1:2"].map(parsed::<SocketAddr>);
    proxy_linux::owner(reply, from, to)?;
    assert!(proxy_linux::owner(reply, to, from).is_none() && proxy_linux::owner(&reply[..87], from, to).is_none());
    Some(())
}

fn escaped(chain: &[&str]) -> String {
    utf8_percent_encode(&pem::encode("CERTIFICATE", chain), NON_ALPHANUMERIC).to_string()
}

/// A client may write the header. It adds intermediates, and never replaces the leaf of the handshake.
fn forwarded_chain(header: &[u8]) -> Option<()> {
    assert!(forwarded::chain_of(&Peer::default(), Some(header)).is_none());
    let source = Peer { certificate: escaped(&["leaf"]), ..Peer::default() };
    let chain = forwarded::chain_of(&source, Some(header)).unwrap().unwrap();
    assert_eq!(&*chain[0], b"leaf");
    (chain.len() > 1).then_some(())
}

fn x509_response() -> wire::X509svidResponse {
    let svid = wire::X509svid {
        spiffe_id: "spiffe://a.test/web".into(),
        x509_svid: leaf(&OWN, &OWN).into(),
        x509_svid_key: PARTNER.pkcs8().into(),
        bundle: OWN.root().into(),
        hint: "a".into(),
    };
    let federated_bundles = [("spiffe://b.test".into(), PARTNER.root().into())].into();
    wire::X509svidResponse { svids: vec![svid], crl: vec![vec![0x30, 0].into()], federated_bundles }
}

/// The library takes an SVID only with its own key, and with roots for its domain.
fn x509_answer(data: &[u8]) -> Option<()> {
    let context = X509Context::read(wire::X509svidResponse::decode(data).ok()?).ok()?;
    assert!(!context.svids.is_empty());
    for svid in &context.svids {
        let certified = PublicKey::from_spki(x509::parse(&svid.chain()[0]).unwrap().public_key().raw).unwrap();
        let key = bonafide_ca::MemoryKey::from_der(svid.private_key()).unwrap();
        assert_eq!(bonafide_ca::SigningKey::public_key(&*key).jwk(), certified.jwk());
        assert!(!context.roots.bundles[&svid.id().trust_domain()].x509_authorities.is_empty());
    }
    Some(())
}

fn jwt_answers() -> Vec<Vec<u8>> {
    let values = [Kind::NumberValue(1.0), Kind::StringValue("a".into()), Kind::StructValue(Struct::default())];
    let list = Kind::ListValue(ListValue { values: values.map(Into::into).into() });
    let claims = Some(Struct { fields: [("a".into(), list.into())].into() });
    let validated = wire::ValidateJwtsvidResponse { spiffe_id: "spiffe://a.test/web".into(), claims };
    vec![jws::Unverified::parse(&token()).unwrap().payload, validated.encode_to_vec()]
}

/// A token's claims, or the answer to a validation. The library takes only a token for what it asked.
fn jwt_answer(data: &[u8]) -> Option<()> {
    let (id, svid) = ("spiffe://a.test/web", OWN.sign_as("JWT", data));
    let sent = wire::Jwtsvid { spiffe_id: id.into(), svid, ..Default::default() };
    if JwtSvid::read(sent, &["reports".into()]).is_ok() {
        let claims: Value = serde_json::from_slice(data).unwrap();
        assert!(claims["sub"] == id && claims["exp"].is_number() && claims["aud"].to_string().contains("\"reports\""));
        return Some(());
    }
    ValidatedJwt::read(wire::ValidateJwtsvidResponse::decode(data).ok()?).ok().map(drop)
}
