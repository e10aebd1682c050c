//! What changes in a message's head on its way through.

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Uri, Version,
    header::{
        CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, TE,
        TRANSFER_ENCODING, UPGRADE,
    },
    request,
    uri::{Authority, PathAndQuery, Scheme},
};

use crate::failure::Failure;

/// Where requests go: the scheme, and the host of a request that names none.
pub type Origin = (Scheme, Authority);

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "http2-settings"
            | "keep-alive"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    )
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

fn lists(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|listed| listed.eq_ignore_ascii_case(token.as_bytes()))
}

fn is_only(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    lists(headers, name, token) && tokens(headers, name).count() == 1
}

/// Removes what concerns one hop only, and what `also` names. A head with none of these is only read once.
fn strip(headers: &mut HeaderMap, also: impl Fn(&HeaderName) -> bool) -> Result<(), &'static str> {
    let mut doomed: Vec<_> = headers.keys().filter(|name| is_hop_by_hop(name) || also(name)).cloned().collect();
    if doomed.contains(&TRANSFER_ENCODING) {
        if !is_only(headers, &TRANSFER_ENCODING, "chunked") {
            return Err("the only transfer coding is chunked");
        }
        // A length beside it was not what framed the body here, so it must not frame it at the next hop.
        doomed.push(CONTENT_LENGTH);
    }
    if doomed.contains(&CONNECTION) {
        let named = tokens(headers, &CONNECTION).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
        doomed.extend(named.filter_map(|token| HeaderName::from_bytes(token).ok()));
    }
    for name in doomed {
        headers.remove(name);
    }
    Ok(())
}

/// No other upgrade is passed on: after one such as h2c, requests would reach the upstream unseen.
pub fn asks_for_websocket(head: &request::Parts) -> bool {
    head.version == Version::HTTP_11
        && is_only(&head.headers, &UPGRADE, "websocket")
        && head.method == Method::GET
        && lists(&head.headers, &CONNECTION, "upgrade")
        && head.headers.contains_key(SEC_WEBSOCKET_KEY)
}

pub fn grants_websocket(headers: &HeaderMap) -> bool {
    is_only(headers, &UPGRADE, "websocket") && headers.contains_key(SEC_WEBSOCKET_ACCEPT)
}

pub fn mark_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Our own headers are added afterwards, out of `Connection`'s reach.
pub fn clean_request(headers: &mut HeaderMap) -> Result<(), Failure> {
    let takes_trailers = lists(headers, &TE, "trailers");
    // hyper answers `Expect` itself, when the body is first read.
    strip(headers, |name| name == EXPECT).map_err(Failure::BadRequest)?;
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    Ok(())
}

pub fn clean_response(headers: &mut HeaderMap) -> Result<(), Failure> {
    strip(headers, |_| false).map_err(|why| Failure::Broken(why.into()))
}

const BAD_HOST: Failure = Failure::BadRequest("the request has more than one host, or an invalid one");

/// The host goes in its header, and the target is a path.
pub fn for_http1(head: &mut request::Parts, origin: &Origin, has_unsized_body: bool) -> Result<(), Failure> {
    let as_header = |host: &Authority| HeaderValue::from_str(host.as_str()).or(Err(BAD_HOST));
    if let Some(host) = head.uri.authority() {
        head.headers.insert(HOST, as_header(host)?);
        head.uri = path_of(&head.uri).into();
    } else if only_host(&head.headers)?.is_none() {
        head.headers.insert(HOST, as_header(&origin.1)?);
    }
    if head.version == Version::HTTP_2 && head.headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        let joined = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]));
        head.headers.insert(COOKIE, joined.or(Err(Failure::BadRequest("a cookie is invalid")))?);
    }
    // hyper would otherwise leave out the body of a GET.
    if has_unsized_body {
        head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    head.version = Version::HTTP_11;
    Ok(())
}

/// The scheme and host go in the target.
pub fn for_http2(head: &mut request::Parts, origin: &Origin) -> Result<(), Failure> {
    let host = match (head.uri.authority(), only_host(&head.headers)?) {
        (Some(host), _) => host.clone(),
        (None, Some(host)) => host.as_bytes().try_into().or(Err(BAD_HOST))?,
        (None, None) => origin.1.clone(),
    };
    let target = Uri::builder().scheme(origin.0.clone()).authority(host).path_and_query(path_of(&head.uri));
    head.uri = target.build().or(Err(BAD_HOST))?;
    head.headers.remove(HOST);
    head.version = Version::HTTP_2;
    Ok(())
}

fn only_host(headers: &HeaderMap) -> Result<Option<&HeaderValue>, Failure> {
    let mut hosts = headers.get_all(HOST).into_iter();
    let first = hosts.next();
    if hosts.next().is_none() { Ok(first) } else { Err(BAD_HOST) }
}

fn path_of(uri: &Uri) -> PathAndQuery {
    // That of `http://host#part` reads as "/", but is empty, and would leave a request line without a target.
    uri.path_and_query().filter(|path| path.as_str() != "/").cloned().unwrap_or_else(|| PathAndQuery::from_static("/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(target: &str, headers: &[(&str, &str)]) -> request::Parts {
        let request = headers.iter().fold(http::Request::get(target), |all, (name, value)| all.header(*name, *value));
        request.body(()).unwrap().into_parts().0
    }

    fn origin() -> Origin {
        (Scheme::HTTP, Authority::from_static("upstream:80"))
    }

    #[test]
    fn no_mix_of_headers_lets_a_hop_by_hop_one_through() {
        let mut rng = fastrand::Rng::with_seed(8);
        let names = ["connection", "te", "upgrade", "Expect", "keep-alive", "x-a", "x-b", "transfer-encoding"];
        let values = ["x-a", "close, X-A ,", "chunked", "trailers", "gzip, chunked", "", "bonafide-id"];
        for _ in 0..5_000 {
            let pick = |_| (names[rng.usize(..names.len())], values[rng.usize(..values.len())]);
            let sent = head("/", &(0..4).map(pick).collect::<Vec<_>>()).headers;
            let mut headers = sent.clone();
            if clean_request(&mut headers).is_ok() {
                assert!(headers.iter().all(|(name, value)| name.as_str().starts_with("x-") || value == "trailers"));
                assert_eq!(headers.contains_key("x-a"), sent.contains_key("x-a") && !lists(&sent, &CONNECTION, "x-a"));
                assert_eq!(headers.get_all("x-b"), sent.get_all("x-b"));
            }
        }
    }

    #[test]
    fn a_body_has_one_framing() {
        let mut both = head("/", &[("content-length", "3"), ("transfer-encoding", "chunked")]).headers;
        clean_request(&mut both).unwrap();
        assert!(both.is_empty());
        assert!(clean_request(&mut head("/", &[("transfer-encoding", "gzip, chunked")]).headers).is_err());
    }

    #[test]
    fn a_target_without_a_path_asks_for_the_root() {
        for (target, sent) in [("http://api", "/"), ("http://api#part", "/"), ("http://api?a#part", "/?a")] {
            let mut request = head(target, &[]);
            for_http1(&mut request, &origin(), false).unwrap();
            assert_eq!(request.uri.to_string(), sent);
        }
    }

    #[test]
    fn a_request_keeps_its_host_and_cookies_in_either_version() {
        let mut request = head("https://api/a?b", &[("host", "other"), ("cookie", "a=1"), ("cookie", "b=2")]);
        request.version = Version::HTTP_2;
        for_http1(&mut request, &origin(), false).unwrap();
        assert_eq!(request.uri, "/a?b");
        assert_eq!(request.headers, head("/", &[("host", "api"), ("cookie", "a=1; b=2")]).headers);
        for_http2(&mut request, &origin()).unwrap();
        assert!(request.uri == "http://api/a?b" && !request.headers.contains_key(HOST));

        let two_hosts = || head("/", &[("host", "a"), ("host", "b")]);
        assert!(for_http1(&mut two_hosts(), &origin(), false).is_err());
        assert!(for_http2(&mut two_hosts(), &origin()).is_err());
    }
}
