//! Reading and validating policy text.

use bonafide_policy::{MAX_POLICY_BYTES, Policy, Principal, Risk, Verdict};

use crate::kit::*;

const SAMPLE: &str = r#"// Who may do what; "quoted".
@id("read-own") @low_risk("List, Peek")
permit (principal == Workload::"spiffe://home.test/web", action in [Action::"Read", Action::"List"], resource)
when { principal.tenant == resource.tenant && (if resource.hasTag("n") then resource.getTag("n") like "a*" else true) };
forbid (principal is Workload, action == Action::"Peek", resource) unless { ["a;", "b\""].contains(context.audience) };
"#;

fn error_of(text: &str) -> String {
    Policy::validate(text).unwrap_err().to_string()
}

fn verdict(policy: &Policy) -> Verdict {
    let caller = Principal { id: &LOCAL.parse().unwrap(), attributes: &attributes(&[("tenant", "acme")]) };
    policy.evaluate(caller, &call("Read"))
}

fn when(condition: &str) -> String {
    format!("permit (principal, action, resource) when {{ {condition} }};")
}

#[test]
fn a_policy_lists_its_actions_with_their_risk_whatever_its_line_ends() {
    let from_windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    assert_eq!(Policy::normalize(&from_windows).unwrap(), SAMPLE);
    for policy in [Policy::validate(SAMPLE), Policy::validate(&from_windows), Policy::parse(&from_windows)] {
        let policy = policy.unwrap();
        assert!(policy.actions().eq([("List", Risk::Low), ("Peek", Risk::Low), ("Read", Risk::High)]));
        assert_eq!((policy.rules(), policy.risk("Unnamed")), (2, Risk::High));
        assert_eq!(verdict(&policy), Verdict::Permitted { rule: "read-own".into() });
    }
}

#[test]
fn an_error_names_its_line_and_cause() {
    for (rule, cause) in [
        ("permit (principal, action resource);", "resource"),
        (&when("principal.tennant == \"a\""), "tennant"),
        (&when("principal.getTag(\"team\") == \"a\""), "team"),
        (&when("principal.tenant > 1"), "String"),
        (r#"permit (principal == User::"a", action, resource);"#, "User"),
        (r#"forbid (principal == Workload::"spife://a/b", action, resource);"#, "spife://a/b"),
        (r#"forbid (principal in Workload::"a/b", action, resource);"#, "a/b"),
        (&when(r#"principal != Workload::"spiffe://A/b""#), "spiffe://A/b"),
        (r#"@low_risk("Raed") permit (principal, action, resource);"#, "Raed"),
        ("permit (principal == ?principal, action, resource);", "templates"),
    ] {
        let text = format!("{SAMPLE}\n// Here; it comes.\n{rule}\n{SAMPLE}");
        let error = error_of(&text);
        assert!(error.starts_with("line 8: ") && error.contains(cause), "{rule}: {error}");
        assert_eq!(error_of(&text.replace('\n', "\r\n")), error);
    }
}

#[test]
fn each_depth_limit_takes_what_is_just_under_it_and_refuses_what_is_over() {
    // The rule's own brackets count as two operators, and its braces as one level.
    let nested = |open: &str, close: &str, count| when(&format!("{}true{}", open.repeat(count), close.repeat(count)));
    let shapes: [(usize, &dyn Fn(usize) -> String); 7] = [
        (31, &|count| nested("(", ")", count)),
        (31, &|count| nested("{a: ", "}.a", count)),
        (499, &|count| nested("", " && true", count)),
        (998, &|count| nested("if false then false else ", "", count)),
        (997, &|count| when(&format!("0 < 1{}", " + 1".repeat(count)))),
        (997, &|count| when(&format!("0 < 1{}", " * 1".repeat(count)))),
        (4, &|count| nested("(if ", " then principal else principal) is Workload in principal", count)),
    ];
    for (limit, shape) in shapes {
        let policy = Policy::validate(&shape(limit)).unwrap_or_else(|error| panic!("{}: {error}", shape(2)));
        // On this thread's ordinary stack. Cedar gives up rather than overflow it, and that denies.
        match verdict(&policy) {
            Verdict::Permitted { .. } => {}
            Verdict::Failed { error } if error.contains("recursion") => {}
            other => panic!("{}: {other:?}", shape(2)),
        }
        for over in [limit + 1, 20_000] {
            assert!(error_of(&shape(over)).starts_with("line 1: a rule nests at most"), "{}", shape(2));
        }
    }
}

#[test]
fn signs_in_strings_and_comments_neither_count_nor_hide() {
    let signs = "(.".repeat(2000);
    Policy::validate(&format!("// {signs}\n{}", when(&format!(r#"principal.path == "\"{signs}""#)))).unwrap();
    for disguise in ["1 / ", "// \"\n", "// \"\r", r#""\\" == "" || "#, r#""//" == "" || "#] {
        let error = error_of(&when(&format!("{disguise}{}true{}", "(".repeat(40), ")".repeat(40))));
        assert!(error.contains("nests at most"), "{disguise:?}: {error}");
    }
}

#[test]
fn size_and_actions_are_limited() {
    Policy::validate(&format!("//{}", " ".repeat(MAX_POLICY_BYTES - 2))).unwrap();
    assert!(error_of(&" ".repeat(MAX_POLICY_BYTES + 1)).contains("3 MiB"));
    let naming = |count| {
        let actions: Vec<_> = (0..count).map(|number| format!(r#"Action::"a{number}""#)).collect();
        format!("permit (principal, action in [{}], resource);", actions.join(", "))
    };
    assert_eq!(Policy::validate(&naming(500)).unwrap().actions().count(), 500);
    assert!(error_of(&naming(501)).contains("at most 500 actions"));
}

#[test]
fn an_action_may_have_any_name() {
    let policy = Policy::validate(r#"permit (principal, action == Action::"a\"; é'\n\u{200b}", resource);"#).unwrap();
    assert!(policy.actions().eq([("a\"; é'\n\u{200b}", Risk::High)]));
}

#[test]
fn no_mutation_of_a_policy_crashes_its_reader() {
    let pieces =
        ["(", ")", "{", "]", "\"", "\\", ";", "//", "\n", "\r", "é", "\u{feff}", "\0", "@", " ", "::", "is ", "-"];
    let (mut rng, mut valid) = (fastrand::Rng::with_seed(6), 0);
    for _ in 0..600 {
        let mut text: Vec<_> = SAMPLE.chars().collect();
        for _ in 0..rng.usize(1..3) {
            let at = rng.usize(..text.len());
            let end = text.len().min(at + rng.usize(..4));
            text.splice(at..end, rng.choice(pieces).filter(|_| rng.bool()).unwrap_or_default().chars());
        }
        let text: String = text.into_iter().collect();
        match Policy::validate(&text) {
            Ok(policy) => {
                // Receivers read with `parse` what the server took with `validate`.
                assert_eq!(verdict(&Policy::parse(&text).unwrap()), verdict(&policy), "{text}");
                valid += 1;
            }
            Err(error) => assert!(error.to_string().starts_with("line "), "{error}: {text}"),
        }
    }
    assert!((30..500).contains(&valid), "{valid} were valid");
}
