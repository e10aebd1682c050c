//! What a migration tells callers and receivers to do.

use std::time::Duration;

use bonafide_core::migration::{Form, Group, Migration, Stage};

use crate::{letters, parse};

fn group(name: &str, member: &str) -> Group {
    Group { name: name.into(), members: vec![parse(member)], percent: 30, is_rolled_back: false }
}

fn migration(stage: Stage, is_revoked: bool) -> Migration {
    Migration {
        name: "reports".into(),
        version: 1,
        stage,
        form: Form::Bearer,
        groups: vec![group("narrow", "spiffe://a.test/shop/cart"), group("wide", "spiffe://a.test/shop")],
        is_revoked,
        report_every: Duration::from_secs(10),
        secret: None,
        probe: None,
    }
}

#[test]
fn callers_send_the_secret_only_while_receivers_accept_it() {
    for (stage, is_revoked, is_rolled_back, expected) in [
        (Stage::Observe, false, false, (true, 0)),
        (Stage::Dual, false, false, (true, 30)),
        (Stage::Dual, false, true, (true, 0)),
        (Stage::Observe, true, false, (false, 100)),
        (Stage::Dual, true, true, (false, 100)),
        (Stage::SvidOnly, false, true, (false, 100)),
        (Stage::Retired, false, false, (false, 100)),
    ] {
        let migration = migration(stage, is_revoked);
        let group = Group { is_rolled_back, ..migration.groups[0].clone() };
        assert_eq!((migration.accepts_secret(), migration.svid_percent(&group)), expected, "{migration:?} {group:?}");
    }
}

#[test]
fn a_caller_is_in_the_group_with_its_longest_prefix() {
    let migration = migration(Stage::Dual, false);
    for (path, expected) in [("/shop/cart/1", Some("narrow")), ("/shop/cart2", Some("wide")), ("/shop2", None)] {
        let group = migration.group_of(&parse(&format!("spiffe://a.test{path}")));
        assert_eq!(group.map(|group| group.name.as_str()), expected);
    }
}

#[test]
fn a_stage_is_read_as_it_is_shown() {
    let stages = [Stage::Observe, Stage::Dual, Stage::SvidOnly, Stage::Retired];
    for (stage, name) in stages.into_iter().zip(["observe", "dual", "svid-only", "retired"]) {
        assert_eq!((stage.to_string().as_str(), name.parse()), (name, Ok(stage)));
    }
    assert!("done".parse::<Stage>().is_err());
}

#[test]
fn a_form_names_the_header_that_carries_the_secret() {
    for (form, header) in [("bearer", "authorization"), ("basic", "authorization"), ("header:X-Api_Key", "x-api_key")] {
        assert_eq!(parse::<Form>(form).header(), header);
    }
    for (name, is_good) in [(letters(64), true), (letters(65), false), (letters(0), false), ("a b".into(), false)] {
        assert_eq!(format!("header:{name}").parse::<Form>().is_ok(), is_good, "{name}");
    }
}
