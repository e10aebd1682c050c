//! HTTP: paths and routes, headers, and forms.

use std::{collections::BTreeMap, sync::LazyLock};

use bonafide_core::migration::Form;
use bonafide_policy::{PathPattern, Route, Routes, headers};
use bonafide_server::fuzzing::Asked;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Version,
    header::{AUTHORIZATION, CONNECTION, CONTENT_LENGTH, HOST, ORIGIN, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
    uri::{Authority, Scheme},
};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::json;
use url::{Host, Url};

use crate::{
    Parser,
    kit::{text, texts},
    private::{console_gate, console_query::Query, mapping, rewrite},
};

pub const PARSERS: &[Parser] = &[
    Parser {
        name: "path",
        check: path,
        seeds: || texts(&["/tenants/%61cm%C3%A9/a/?b=c&method=1", "/admin/x", "/other"]),
    },
    Parser { name: "route", check: route, seeds: || texts(&["/a%20b/{tenant}/*/{id}/**\n/a%20b/acme/c/7/d"]) },
    Parser { name: "proxy-head", check: proxy_head, seeds: heads },
    Parser { name: "headers", check: credential_headers, seeds: heads },
    Parser { name: "console-head", check: console_head, seeds: console_heads },
    Parser {
        name: "console-query",
        check: console_query,
        seeds: || texts(&["search=A+1%20&size=2&page=1&name=a&confirmed=3&lagging"]),
    },
    Parser { name: "token-exchange", check: exchange, seeds: || texts(&[EXCHANGE]) },
];

fn path(data: &[u8]) -> Option<()> {
    static ROUTES: LazyLock<Routes> = LazyLock::new(|| {
        let routes = [("/admin/**", "Admin"), ("GET /tenants/{tenant}/**", "Read"), ("/**", "Other")];
        routes.map(|(path, action)| Route::new(path, "reports", action).unwrap()).to_vec().try_into().unwrap()
    });
    let target = text(data)?;
    let call = ROUTES.call("GET", target).ok()?;

    // However a server decodes and tidies the path, it finds the same action and tenant.
    let raw = target.split(['?', '#']).next().unwrap();
    let decode = |path: &str| percent_decode_str(path).decode_utf8_lossy().into_owned();
    for seen in [decode(raw), decode(&decode(raw))] {
        let mut segments = Vec::new();
        for segment in seen.split(['/', '\\']).map(|segment| segment.split(';').next().unwrap()) {
            match segment.trim() {
                "" | "." => {}
                ".." => drop(segments.pop()),
                _ => segments.push(segment),
            }
        }
        let first = segments.first().map(|first| first.trim_start().trim_end_matches([' ', '.']).to_lowercase());
        let expected = match (first.as_deref(), segments.get(1)) {
            (Some("admin"), _) => ("Admin", None),
            (Some("tenants"), Some(tenant)) => ("Read", Some(*tenant)),
            _ => ("Other", None),
        };
        assert_eq!((&*call.action, call.resource.tenant.as_deref()), expected);
    }
    let encode = |segment| utf8_percent_encode(&decode(segment), NON_ALPHANUMERIC).to_string();
    let normal = raw.split('/').map(encode).collect::<Vec<_>>().join("/");
    assert!(normal.len() > 8 << 10 || ROUTES.call("GET", &normal).ok() == Some(call));
    Some(())
}

/// A pattern and a target, as Envoy's settings bring them.
fn route(data: &[u8]) -> Option<()> {
    let (pattern, target) = text(data)?.split_once('\n')?;
    pattern.parse::<PathPattern>().ok()?;
    let settings = [("audience", "reports"), ("action", "Read"), ("path", pattern)];
    let resource = mapping::call(settings, Some(("GET", target)), &BTreeMap::new()).ok()?.resource;
    for value in resource.tenant.iter().chain(resource.attributes.values()) {
        assert!(!["", ".", ".."].contains(&value.as_str()) && !value.contains(['/', '\\', '\n']));
    }
    Some(())
}

fn heads() -> Vec<Vec<u8>> {
    let token = crate::credentials::token();
    texts(&[
        "1/a?b\nhost:localhost:1\nconnection:upgrade, x-a\nx-a:1\nupgrade:websocket\nsec-websocket-key:k\nauthorization:Basic YTpi",
        "1/\ntransfer-encoding:chunked\ncontent-length:3\nte:trailers\nexpect:100-continue\norigin:http://a\nBonafide_Id:x",
        &format!("2https://[::1]:2/a\ncookie:a=1\ncookie:b=2\nhost:c\nauthorization:Bearer {token}"),
    ])
}

/// The HTTP version's digit and the target, then a line for each header.
fn head(data: &[u8]) -> Option<Parts> {
    let mut lines = data.split(|byte| *byte == b'\n');
    let (version, target) = lines.next()?.split_first()?;
    let version = if *version == b'2' { Version::HTTP_2 } else { Version::HTTP_11 };
    let (mut head, ()) = Request::get(target).version(version).body(()).ok()?.into_parts();
    for line in lines {
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
        head.headers.append(HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?);
    }
    Some(head)
}

fn proxy_head(data: &[u8]) -> Option<()> {
    let sent = head(data)?;
    let (mut cleaned, origin) = (sent.clone(), (Scheme::HTTP, Authority::from_static("upstream:1")));
    rewrite::asks_for_websocket(&sent);
    rewrite::clean_request(&mut cleaned.headers).ok()?;
    let has = |headers: &HeaderMap, names: &[HeaderName]| names.iter().any(|name| headers.contains_key(name));
    assert!(!has(&cleaned.headers, &[CONNECTION, TRANSFER_ENCODING, UPGRADE]));
    assert!(!has(&sent.headers, &[TRANSFER_ENCODING]) || !has(&cleaned.headers, &[CONTENT_LENGTH]));

    // The upstream gets the path that was authorized, and one host.
    let (mut http1, mut http2) = (cleaned.clone(), cleaned);
    let is_routed = sent.uri.path().starts_with('/');
    if rewrite::for_http2(&mut http2, &origin).is_ok() && is_routed {
        assert_eq!((http2.uri.path(), http2.uri.query()), (sent.uri.path(), sent.uri.query()));
        assert!(!has(&http2.headers, &[HOST]));
    }
    rewrite::for_http1(&mut http1, &origin, false).ok()?;
    assert!(!is_routed || (http1.uri.path(), http1.uri.query()) == (sent.uri.path(), sent.uri.query()));
    assert_eq!(http1.headers.get_all(HOST).iter().count(), 1);
    Some(())
}

fn credential_headers(data: &[u8]) -> Option<()> {
    let all = head(data)?.headers;
    for (name, value) in &all {
        let as_cgi = name.as_str().replace(|one: char| !one.is_ascii_alphanumeric(), "_");
        assert!(!as_cgi.starts_with("bonafide_") || headers::is_reserved(name.as_str()));
        let offered = [Form::Bearer, Form::Basic].map(|form| form.read(value.as_bytes()));
        assert!(offered.iter().flatten().all(|secret| !secret.is_empty()));
    }
    let values = || all.get_all("authorization").into_iter().map(HeaderValue::as_bytes);
    assert!(headers::bearer(values()).is_err() || values().count() == 1);
    headers::has_svid(values());
    Some(())
}

fn console_heads() -> Vec<Vec<u8>> {
    let head =
        |host| format!("1/\nhost:{host}\norigin:http://{host}\nsec-fetch-site:same-origin\nauthorization:Bearer TOKEN");
    ["localhost:1", "127.0.0.1", "[::1]:2"].map(|host| head(host).into()).into()
}

/// `TOKEN` stands for the link's token.
fn console_head(data: &[u8]) -> Option<()> {
    let (gate, token) = console_gate::Gate::new().unwrap();
    let all = head(text(data)?.replace("TOKEN", &token).as_bytes())?.headers;
    console_gate::names_loopback(&all).then_some(())?;
    // A browser would take that host for this machine too.
    let page = format!("http://{}", all[HOST].to_str().unwrap());
    assert!(Url::parse(&page).ok().is_none_or(|url| match url.host().unwrap() {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    }));
    console_gate::is_same_origin(&all).then_some(())?;
    assert!(all.get(ORIGIN).is_none_or(|origin| *origin == page) && !gate.admits(&all));
    gate.open(&all)?;
    assert!(all[AUTHORIZATION] == format!("Bearer {token}") && gate.open(&all).is_none() && !gate.admits(&all));
    Some(())
}

/// From any page on, following `next` gives each further item once.
fn console_query(data: &[u8]) -> Option<()> {
    let (query, items) = (text(data)?, || (0..12).map(|number| json!({ "id": format!("a{number}") })));
    let page = |query: &str| Query::parse(query).ok()?.cut(items(), &["id"]).ok();
    let all = page(&format!("{query}&page=&size=200"))?["items"].as_array().unwrap().clone();
    let (mut shown, mut seen) = (page(query)?, Vec::new());
    loop {
        seen.extend_from_slice(shown["items"].as_array().unwrap());
        assert!(seen.len() <= all.len() && shown["total"] == all.len());
        match shown["next"].as_str().unwrap() {
            "" => break,
            next => shown = page(&format!("{query}&page={next}")).unwrap(),
        }
    }
    assert!(all.ends_with(&seen));
    Some(())
}

const EXCHANGE: &str = "grant_type=urn:ietf:params:oauth:grant-type:token-exchange&subject_token=a&audience=b&scope=c+d\
&subject_token_type=urn%3Aietf:params:oauth:token-type:jwt&actor_token=&requested_token_type=&resource=";

fn exchange(data: &[u8]) -> Option<()> {
    let is_allowed = |one: char| (' '..='~').contains(&one) && !"\"\\".contains(one);
    Asked::parse(data).map(drop).map_err(|refused| assert!(refused.error_description.chars().all(is_allowed))).ok()
}
