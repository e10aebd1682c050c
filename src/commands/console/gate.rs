//! Who may ask: the browser that brought the link's token first, from the console's own page.
//!
//! There is no cookie, since a browser would send one to every port of the host, and any user can listen on one.

use std::{cell::Cell, net::IpAddr};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::{
    HeaderMap,
    header::{AUTHORIZATION, HOST, ORIGIN},
    uri::Authority,
};

pub struct Gate {
    token: String,
    session: String,
    is_open: Cell<bool>,
}

fn secret() -> anyhow::Result<String> {
    bonafide_runtime::random::<32>().map(hex::encode)
}

fn bears(headers: &HeaderMap, secret: &str) -> bool {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
    given.is_some_and(|given| verify_slices_are_equal(given, secret.as_bytes()).is_ok())
}

impl Gate {
    /// With the token that opens it.
    pub fn new() -> anyhow::Result<(Self, String)> {
        let token = secret()?;
        Ok((Self { token: token.clone(), session: secret()?, is_open: Cell::new(false) }, token))
    }

    pub fn is_open(&self) -> bool {
        self.is_open.get()
    }

    /// The session's key, for the first request that bears the token.
    pub fn open(&self, headers: &HeaderMap) -> Option<&str> {
        (bears(headers, &self.token) && !self.is_open.replace(true)).then_some(self.session.as_str())
    }

    pub fn admits(&self, headers: &HeaderMap) -> bool {
        bears(headers, &self.session)
    }
}

/// Any other name may be a stranger's, pointed at loopback. The port is free, since a tunnel may change it.
pub fn names_loopback(headers: &HeaderMap) -> bool {
    headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok()).is_some_and(|authority| {
        let host = authority.host();
        host.eq_ignore_ascii_case("localhost")
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

/// False if a browser says that another site, or another port, sent the request.
pub fn is_same_origin(headers: &HeaderMap) -> bool {
    let host = headers.get(HOST).map(|host| host.as_bytes());
    headers.get(ORIGIN).is_none_or(|origin| origin.as_bytes().strip_prefix(b"http://") == host)
        && headers.get("sec-fetch-site").is_none_or(|site| site == "same-origin")
}
