//! Route tables as users write them.

use bonafide_policy::{Route, Routes, overrides_method};
use serde_json::{Value, json};

fn table(changes: Value) -> Result<Routes, String> {
    let mut route = json!({ "path": "/**", "audience": "api", "action": "Read" });
    route.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value(json!([route])).map_err(|error| error.to_string())
}

#[test]
fn a_mistaken_route_is_refused_with_its_cause() {
    for (changes, why) in [
        (json!({ "audience": "" }), "route 1 needs an audience and an action"),
        (json!({ "action": "" }), "route 1 needs an audience and an action"),
        (json!({ "tenant": "acme", "path": "/{tenant}" }), "route 1 has both"),
        (json!({ "methods": ["GET", ""] }), "route 1 has a method"),
        (json!({ "methods": ["GET,POST"] }), "route 1 has a method"),
        (json!({ "path": "/a*" }), "inside a segment"),
    ] {
        assert!(table(changes).unwrap_err().contains(why), "{why}");
    }
}

#[test]
fn a_route_may_fix_its_tenant_and_name_any_method() {
    let routes = table(json!({ "tenant": "acme", "methods": ["M-SEARCH"], "path": "/{report}" })).unwrap();
    assert_eq!(routes.call("M-SEARCH", "/7").unwrap().resource.tenant.as_deref(), Some("acme"));
    assert!(routes.iter().map(|route| &route.action).eq(["Read"]));
}

#[test]
fn a_route_matches_its_methods_and_exactly_its_segments() {
    for (pattern, method, target, expected) in [
        ("/a/*/*", "GET", "/a/b/c", true),
        ("/a/*", "GET", "/a", false),
        ("/a/*", "GET", "/a/b/c", false),
        ("/a/a", "GET", "/a/a", true),
        ("/a/**", "GET", "/a", true),
        ("/a/b/**", "GET", "/a", false),
        ("GET /a", "HEAD", "/a", true),
        ("GET /a", "POST", "/a", false),
        ("POST /a", "HEAD", "/a", false),
        ("/**", "GET", "/100%25a", true),
        ("/**", "GET", "/a%4", false),
    ] {
        let routes = Routes::try_from(vec![Route::new(pattern, "api", "Read").unwrap()]).unwrap();
        assert_eq!(routes.call(method, target).is_ok(), expected, "{pattern} for {method} {target}");
    }
}

#[test]
fn a_path_has_at_most_8_kib() {
    let routes = table(json!({})).unwrap();
    assert_eq!(
        [8191, 8192].map(|letters| routes.call("GET", &format!("/{}", "a".repeat(letters))).is_ok()),
        [true, false]
    );
}

#[test]
fn only_the_parameter_that_frameworks_read_overrides_the_method() {
    for (query, expected) in
        [("a=b;.METHOD=PUT", true), ("+_method", true), ("method=PUT", false), ("a=_method", false)]
    {
        assert_eq!(overrides_method(query), expected, "{query}");
    }
}
