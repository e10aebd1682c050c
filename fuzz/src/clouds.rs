//! What AWS, Azure and Google answer. Nothing here calls out.

use std::{sync::LazyLock, time::Duration};

use bonafide_attest::{
    chain::Roots,
    fuzzing::{Endpoint, Signers, cause_in, instance_in, network_facts, pause_after, unix_time},
};
use http::{HeaderMap, HeaderValue, StatusCode};
use rcgen::{CustomExtension, SanType};
use url::{Host, Url};

use crate::{
    Parser,
    kit::{OWN, STRANGER, Signer, parsed, text, texts, with_root_file},
};

pub const PARSERS: &[Parser] = &[
    Parser { name: "ec2-instance", check: ec2_instance, seeds: || texts(&[INSTANCES]) },
    Parser { name: "azure-interface", check: interface, seeds: || texts(&[INTERFACE]) },
    Parser { name: "azure-time", check: azure_time, seeds: || texts(&["11/28/18 06:16:17 -0000"]) },
    Parser { name: "azure-signer", check: azure_signer, seeds: || vec![signer_certificate()] },
    Parser { name: "cloud-error", check: error, seeds: || texts(&ERRORS) },
    Parser { name: "cloud-pause", check: pause, seeds: || texts(&["7\n0\n00:01:05"]) },
    Parser {
        name: "cloud-url",
        check: endpoint,
        seeds: || texts(&["https://a.test/b/", "http://127.0.0.1:1", "http://[::1]"]),
    },
];

const INSTANCES: &str = "<a><reservationSet><item><ownerId>123</ownerId><instancesSet><item><instanceId>i-1</instanceId>\
<instanceState><name>running</name></instanceState><rootDeviceType>ebs</rootDeviceType><rootDeviceName>a</rootDeviceName>\
<blockDeviceMapping><item><deviceName>a</deviceName><ebs><attachTime>2027-01-04T12:00:09.000Z</attachTime></ebs></item>\
</blockDeviceMapping><networkInterfaceSet><item><attachment><deviceIndex>0</deviceIndex>\
<attachTime>2027-01-04T13:00:00+01:00</attachTime></attachment></item></networkInterfaceSet>\
<tagSet><item><key>a</key><value/></item></tagSet></item></instancesSet></item></reservationSet></a>";

fn ec2_instance(data: &[u8]) -> Option<()> {
    let xml = text(data)?;
    let has_first_volume = instance_in(xml, "123", "i-1").ok()?.has_first_root_volume();
    // Entities, comments and instructions can spell or split a word.
    if !xml.contains(['&', '!', '?']) {
        assert!(xml.contains("123") && xml.contains("i-1"));
        assert!(!has_first_volume || xml.contains("instance-store") || xml.matches("attachTime").count() >= 4);
    }
    has_first_volume.then_some(())
}

const INTERFACE: &str = r#"{"properties":{"networkSecurityGroup":{"id":"/resourceGroups/a/networkSecurityGroups/b"},
"ipConfigurations":[{"properties":{"subnet":{"id":"/providers/c/virtualNetworks/d/subnets/e"}}}]}}"#;

/// A name is one segment of a resource's ID.
fn interface(data: &[u8]) -> Option<()> {
    let facts = network_facts(&serde_json::from_slice(data).ok()?);
    let kinds = ["network-security-group", "virtual-network", "virtual-network-subnet"];
    assert!(facts.iter().all(|fact| kinds.contains(&fact.split_once(':').unwrap().0) && !fact.contains('/')));
    (!facts.is_empty()).then_some(())
}

/// Two digits of a year mean this century, give or take the offset.
fn azure_time(data: &[u8]) -> Option<()> {
    let (unix, days) = (unix_time(text(data)?)?, 2 * 86_400);
    assert!((946_684_800 - days..4_102_444_800 + days).contains(&unix));
    Some(())
}

fn signer_certificate() -> Vec<u8> {
    let access = yasna::construct_der(|writer| {
        writer.write_sequence(|list| {
            list.next().write_sequence(|one| {
                one.next().write_oid(&vec![1, 3, 6, 1, 5, 5, 7, 48, 2].into());
                one.next()
                    .write_tagged_implicit(yasna::Tag::context(6), |uri| uri.write_ia5_string("http://ca.test/a.crt"));
            });
        });
    });
    let mut params = Signer::params("spiffe://a.test");
    params.subject_alt_names = vec![SanType::DnsName(parsed("west.metadata.test"))];
    params.custom_extensions = vec![CustomExtension::from_oid_content(&[1, 3, 6, 1, 5, 5, 7, 1, 1], access)];
    OWN.issue(&params, &STRANGER)
}

/// A stranger's certificate can send the server to no host but those that it was given.
fn azure_signer(der: &[u8]) -> Option<()> {
    static SIGNERS: LazyLock<Signers> = LazyLock::new(|| {
        with_root_file(|root| Signers {
            roots: Roots::load(&[root.into()], "roots").unwrap(),
            name: "metadata.test".into(),
            issuer_hosts: vec!["ca.test".into()],
            client: bonafide_web::client(Some(root)).unwrap().build().unwrap(),
            allowance: Default::default(),
            kept: Default::default(),
        })
    });
    assert!(!SIGNERS.has_name(der) || String::from_utf8_lossy(der).contains("metadata.test"));
    let url = SIGNERS.issuer_url(der)?;
    assert!(url.host_str() == Some("ca.test") && url.port().is_none() && url.query().is_none());
    assert!(url.username().is_empty() && url.password().is_none());
    Some(())
}

const ERRORS: [&str; 3] = [
    r#"{"__type":"a#Throttling:http://b","message":"c\nd"}"#,
    "<Error><Code>ExpiredToken</Code><Message>a b</Message></Error>",
    r#"{"error":{"message":"a\u001b"},"error_description":"b"}"#,
];

/// A provider's words reach our log short, and on one line.
fn error(data: &[u8]) -> Option<()> {
    let (aws, cause) = (bonafide_aws::Error::answered(400, data), cause_in(data));
    for shown in [aws.to_string()].iter().chain(&cause) {
        assert!(!shown.contains(char::is_control) && shown.chars().count() < 900);
    }
    (cause.is_some() || aws.code() != Some("")).then_some(())
}

/// A line for each header.
fn pause(data: &[u8]) -> Option<()> {
    let (names, mut headers) =
        (["retry-after", "x-ms-user-quota-remaining", "x-ms-user-quota-resets-after"], HeaderMap::new());
    for (name, value) in names.into_iter().zip(data.split(|byte| *byte == b'\n')) {
        headers.insert(name, HeaderValue::from_bytes(value).ok()?);
    }
    let pause = pause_after(StatusCode::TOO_MANY_REQUESTS, &headers).unwrap();
    assert!(pause <= Duration::from_mins(5) && pause_after(StatusCode::OK, &headers) <= Some(pause));
    Some(())
}

/// Tokens go in the clear only to this machine, whatever path is added.
fn endpoint(data: &[u8]) -> Option<()> {
    let text = text(data)?;
    Endpoint::try_from(text.to_owned()).ok()?;
    let Ok(url) = Url::parse(&format!("{}/a", text.trim_end_matches('/'))) else { return None };
    let is_local = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        _ => false,
    };
    assert!(url.scheme() == "https" || is_local);
    Some(())
}
