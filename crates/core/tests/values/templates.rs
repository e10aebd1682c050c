//! Entries with placeholders, and their instances.

use bonafide_core::{
    Entry,
    template::{IdPattern, split_instance_id},
};

use crate::{
    entries::{Edit, entry, refusal},
    letters, parse,
};

fn template(path: &str) -> Entry {
    Entry { id: "rule".into(), spiffe_id: parse::<IdPattern>(&format!("spiffe://a.test{path}")).into(), ..entry() }
}

#[test]
fn a_template_gives_no_powers_that_a_plain_entry_may() {
    let powers: [Edit; 4] = [
        |entry| entry.parent = parse("spiffe://a.test/spire/server"),
        |entry| entry.admin = true,
        |entry| entry.downstream = true,
        |entry| entry.store_svid = true,
    ];
    for power in powers {
        assert_eq!(refusal(entry(), power), "");
        assert!(refusal(template("/{k8s.ns}"), power).contains("a template can't"));
    }
}

#[test]
fn a_fact_of_a_pod_in_the_id_or_an_attribute_makes_an_instance_for_each_pod() {
    let by_attribute = Entry { attributes: [("tenant".into(), "{k8s.ns}".into())].into(), ..entry() };
    let kinds = [entry(), template("/{k8s.cluster}"), template("/{k8s.cluster}/{k8s.ns}"), by_attribute];
    let expected = [(false, false), (true, false), (true, true), (true, true)];
    assert_eq!(kinds.map(|entry| (entry.is_template(), entry.is_pod_template())), expected);
}

#[test]
fn an_instances_entry_id_names_its_template_and_its_subject() {
    let instance = template("/{k8s.ns}").instance("node/pod", &parse("a.test"), |_| Some("shop")).unwrap();
    assert_eq!(instance.spiffe_id.path(), "/shop");
    assert_eq!(split_instance_id(&instance.id), Some(("rule", "node/pod")));
    assert_eq!(split_instance_id("rule"), None);
}

#[test]
fn a_missing_value_gives_no_instance_even_where_the_rest_is_an_id() {
    for value in [None, Some(""), Some("a/b")] {
        assert_eq!(template("/ns-{k8s.ns}").instance("pod", &parse("a.test"), |_| value), None, "{value:?}");
    }
}

#[test]
fn a_pattern_needs_a_plain_label_key_and_at_most_2048_bytes() {
    let of_size = |bytes: usize| format!("/{{k8s.ns}}/{}", letters(bytes - "spiffe://a.test/{k8s.ns}/".len()));
    for (path, is_good) in [
        (of_size(2048), true),
        (of_size(2049), false),
        ("/{k8s.ns-label:team}".into(), true),
        ("/{k8s.ns-label:}".into(), false),
        ("/{k8s.ns-label:a team}".into(), false),
    ] {
        let text = format!("spiffe://a.test{path}");
        assert_eq!(text.parse::<IdPattern>().ok().map(|pattern| pattern.to_string()), is_good.then_some(text));
    }
}
