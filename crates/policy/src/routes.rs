//! Mapping an HTTP method and path to a call.
//!
//! The path is passed on as it came, so one that servers read in different ways is refused, never normalised.

use std::{borrow::Cow, str::FromStr};

use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::{Call, Denial, Resource, evaluate::TENANT};

const MAX_PATH_BYTES: usize = 8 << 10;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RouteError(String);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Segment {
    Literal(String),
    /// `{tenant}` is the resource's tenant, and any other `{name}` one of its attributes.
    Named(String),
    /// `*`: any one segment.
    Any,
    /// `**`: whatever is left, or nothing.
    Rest,
}

/// Such as `/tenants/{tenant}/reports/**`. A trailing slash makes no difference.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct PathPattern(Vec<Segment>);

impl FromStr for PathPattern {
    type Err = RouteError;

    fn from_str(text: &str) -> Result<Self, RouteError> {
        let refuse = |why: &str| RouteError(format!("the path {text:?} {why}"));
        if text.contains('?') {
            return Err(refuse("has a query, which routes don't match"));
        }
        let mut pattern = Vec::new();
        for part in segments(text).map_err(|why| refuse(&format!("is not valid: {why}")))? {
            let segment = match (&*part, part.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'))) {
                ("*", _) => Segment::Any,
                ("**", _) => Segment::Rest,
                (_, Some(name)) if bonafide_core::attributes::check_pair(name, "-").is_ok() => {
                    Segment::Named(name.into())
                }
                (literal, _) if literal.contains(['{', '}', '*']) => {
                    return Err(refuse("has *, ** or {name} inside a segment"));
                }
                (literal, _) => Segment::Literal(literal.into()),
            };
            if pattern.last() == Some(&Segment::Rest) {
                return Err(refuse("goes on after **"));
            }
            if matches!(segment, Segment::Named(_)) && pattern.contains(&segment) {
                return Err(refuse("uses a {name} twice"));
            }
            pattern.push(segment);
        }
        Ok(Self(pattern))
    }
}

impl TryFrom<String> for PathPattern {
    type Error = RouteError;

    fn try_from(text: String) -> Result<Self, RouteError> {
        text.parse()
    }
}

impl PathPattern {
    fn matches(&self, path: &[Cow<'_, str>], same: impl Fn(&str, &str) -> bool) -> bool {
        let (fixed, open) = match self.0.split_last() {
            Some((Segment::Rest, fixed)) => (fixed, true),
            _ => (&self.0[..], false),
        };
        (path.len() == fixed.len() || (open && path.len() > fixed.len()))
            && fixed
                .iter()
                .zip(path)
                .all(|(wanted, part)| !matches!(wanted, Segment::Literal(literal) if !same(literal, part)))
    }
}

/// Whether some server would take two segments for the same: by any letter case, or after trimming.
fn look_alike(one: &str, other: &str) -> bool {
    fn folded(text: &str) -> impl Iterator<Item = char> {
        let trimmed = text.trim_start().trim_end_matches(|c: char| c == '.' || c.is_whitespace());
        // The last step drops the dot that a Turkish capital I keeps.
        trimmed.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase).filter(|c| *c != '\u{307}')
    }
    one == other || folded(one).eq(folded(other))
}

/// Whether a query has the parameter by which some frameworks serve another method than the one that was sent.
pub fn overrides_method(query: &str) -> bool {
    query.split(['&', ';']).any(|pair| {
        let name = percent_decode_str(pair.split('=').next().unwrap_or_default()).decode_utf8_lossy();
        // PHP reads a dot in a name as an underscore.
        let rest = name.trim_start_matches([' ', '+']).strip_prefix(['_', '.']);
        rest.is_some_and(|rest| rest.eq_ignore_ascii_case("method"))
    })
}

/// A path's decoded segments.
fn segments(path: &str) -> Result<Vec<Cow<'_, str>>, &'static str> {
    if path.len() > MAX_PATH_BYTES {
        return Err("the path is longer than 8 KiB");
    }
    let decode = |raw| {
        let is_escape = |rest: &str| rest.len() >= 2 && rest.bytes().take(2).all(|byte| byte.is_ascii_hexdigit());
        if str::contains(raw, '#') || !str::split(raw, '%').skip(1).all(is_escape) {
            return Err("the path has a # or a broken percent-escape");
        }
        let part = percent_decode_str(raw).decode_utf8().or(Err("the path is not UTF-8"))?;
        let is_encoded_twice = part.split('%').skip(1).any(is_escape);
        match part.trim() {
            "" => Err("the path has an empty segment"),
            "." | ".." => Err("the path has a dot segment"),
            _ if is_encoded_twice || part.contains(['/', '\\', ';']) || part.contains(char::is_control) => {
                Err("the path has an encoded slash, a backslash, a semicolon, a control character or a double encoding")
            }
            _ => Ok(part),
        }
    };
    path.strip_prefix('/').ok_or("the path does not begin with a slash")?.split_terminator('/').map(decode).collect()
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    /// Such as `["GET", "POST"]`. `GET` also covers `HEAD` [default: any]
    #[serde(default)]
    pub methods: Vec<String>,
    /// `*` is one segment and `**` the rest. `{tenant}` is the resource's tenant, another `{name}` an attribute
    pub path: PathPattern,
    /// The audience whose policy decides
    pub audience: String,
    /// The action that the policy is asked about
    pub action: String,
    /// The resource's tenant, where the path has no `{tenant}`.
    pub tenant: Option<String>,
}

impl Route {
    /// From `GET /tenants/{tenant}/reports/**`, or from a path alone for any method.
    pub fn new(method_and_path: &str, audience: &str, action: &str) -> Result<Self, RouteError> {
        let (methods, path) =
            method_and_path.split_once(' ').map_or((None, method_and_path), |(method, path)| (Some(method), path));
        let methods = methods.into_iter().map(String::from).collect();
        Ok(Self { methods, path: path.trim().parse()?, audience: audience.into(), action: action.into(), tenant: None })
    }

    fn takes(&self, method: &str) -> bool {
        let covers = |listed: &String| {
            listed.eq_ignore_ascii_case(method)
                || (listed.eq_ignore_ascii_case("GET") && method.eq_ignore_ascii_case("HEAD"))
        };
        self.methods.is_empty() || self.methods.iter().any(covers)
    }

    fn call(&self, path: &[Cow<'_, str>]) -> Call {
        let mut resource = Resource { tenant: self.tenant.clone(), ..Resource::default() };
        for (wanted, part) in self.path.0.iter().zip(path) {
            match wanted {
                Segment::Named(name) if name == TENANT => resource.tenant = Some(part.to_string()),
                Segment::Named(name) => _ = resource.attributes.insert(name.clone(), part.to_string()),
                _ => {}
            }
        }
        Call { audience: self.audience.clone(), action: self.action.clone(), resource }
    }
}

/// The first route that matches wins, and a request that none matches is denied.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Vec<Route>")]
pub struct Routes(Vec<Route>);

impl TryFrom<Vec<Route>> for Routes {
    type Error = RouteError;

    fn try_from(routes: Vec<Route>) -> Result<Self, RouteError> {
        for (route, number) in routes.iter().zip(1..) {
            let refuse = |why: &str| Err(RouteError(format!("route {number} {why}")));
            if route.audience.is_empty() || route.action.is_empty() {
                return refuse("needs an audience and an action");
            }
            if route.tenant.is_some() && route.path.0.contains(&Segment::Named(TENANT.into())) {
                return refuse("has both a tenant and {tenant} in its path");
            }
            if route.methods.iter().any(|method| {
                method.is_empty() || !method.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-')
            }) {
                return refuse("has a method that is not a word such as GET; name none to match any");
            }
        }
        Ok(Self(routes))
    }
}

impl Routes {
    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.0.iter()
    }

    /// `target` is the path and query as they were sent.
    pub fn call(&self, method: &str, target: &str) -> Result<Call, Denial> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        if overrides_method(query) {
            return Err(Denial::Unmapped("the query has _method, which some servers take for the method"));
        }
        let path = segments(path).map_err(Denial::Unmapped)?;
        // `/ADMIN` must not slip past a route for `/admin` to a later one.
        let route = self.0.iter().find(|route| route.takes(method) && route.path.matches(&path, look_alike));
        let route = route.ok_or(Denial::Unmapped("no route has this method and path"))?;
        if !route.path.matches(&path, str::eq) {
            return Err(Denial::Unmapped("the path differs from a route's only in letter case, spaces or dots"));
        }
        Ok(route.call(&path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routes() -> Routes {
        let table = [("/admin/**", "Admin"), ("GET /t/{tenant}/reports/{report}", "Read"), ("/**", "Public")];
        table.map(|(pattern, action)| Route::new(pattern, "api", action).unwrap()).to_vec().try_into().unwrap()
    }

    #[test]
    fn the_first_matching_route_gives_the_action_and_the_resource() {
        let action = |method, target| routes().call(method, target).unwrap().action;
        assert_eq!(
            [action("PUT", "/admin"), action("GET", "/%61dmin/"), action("GET", "/")],
            ["Admin", "Admin", "Public"]
        );
        assert_eq!([action("HEAD", "/t/a/reports/1/"), action("POST", "/t/a/reports/1")], ["Read", "Public"]);
        let Resource { tenant, attributes } =
            routes().call("GET", "/t/caf%C3%A9/reports/50%25?t=/other").unwrap().resource;
        assert_eq!((tenant.as_deref(), &*attributes["report"]), (Some("café"), "50%"));
    }

    #[test]
    fn a_path_that_servers_read_differently_reaches_no_action() {
        for target in [
            "/x/../admin",
            "/x/%2e%2E/admin",
            "/x/..;/admin",
            "/./admin",
            "//admin",
            "/admin;x",
            "/x%2f..%2fadmin",
            "/x\\..\\admin",
            "/%2561dmin",
            "/ADMIN",
            "/adm%C4%B1n",
            "/adm%C4%B0n",
            "/%20admin",
            "/admin%20/x",
            "/admin.",
            "/x?a=b&%5Fmethod=DELETE",
            "/admin%00",
            "/admin#x",
            "/%zz",
            "/%c0%ae",
            "admin",
            "*",
            "",
            "/x/..%20/admin",
        ] {
            assert!(matches!(routes().call("GET", target), Err(Denial::Unmapped(_))), "{target}");
        }
    }

    #[test]
    fn no_spelling_of_a_guarded_path_falls_through_to_the_catch_all() {
        let (mut rng, routes, mut public) = (fastrand::Rng::with_seed(10), routes(), 0);
        let pieces = ["/", "/", "admin", "Admin", "x", ".", "..", "%2e", "%2F", "%61dmin", "%25", ";", "%", "\\"];
        for _ in 0..20_000 {
            let target: String =
                ["/"].into_iter().chain((0..rng.usize(..6)).map(|_| pieces[rng.usize(..pieces.len())])).collect();
            if routes.call("GET", &target).is_ok_and(|call| call.action == "Public") {
                // As the most forgiving server would read it.
                let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().to_lowercase();
                let mut resolved = Vec::new();
                for part in decode(&decode(&target)).split(['/', '\\']).filter_map(|part| part.split(';').next()) {
                    match part {
                        "" | "." => {}
                        ".." => _ = resolved.pop(),
                        part => resolved.push(part.to_owned()),
                    }
                }
                assert_ne!(resolved.first().map(String::as_str), Some("admin"), "{target}");
                public += 1;
            }
        }
        assert!(public > 1000);
    }

    #[test]
    fn a_mistaken_pattern_is_refused() {
        for pattern in ["reports", "/a/**/b", "/a*", "/{}", "/{a}/{a}", "/a//b", "/a?b"] {
            assert!(pattern.parse::<PathPattern>().is_err(), "{pattern}");
        }
    }
}
