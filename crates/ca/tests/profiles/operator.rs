//! What an operator's commands do to a rotation that is under way.

use bonafide_ca::rotation::{Kind, Moment, Refused, Ring, Step, Wait};

fn at(unix: i64) -> Moment {
    Moment { revision: unix as u64, unix }
}

/// Started at 10 with a notice of 100 seconds, and hurried to `step` at 20.
fn rotating(kind: Kind, step: Step) -> Ring {
    let mut ring = Ring::new(at(1));
    assert_eq!(ring.start(kind, 100, at(10)), Ok(2));
    ring.hurry_to(step, at(20));
    ring
}

#[test]
fn hurrying_goes_to_the_step_and_never_back() {
    for (step, signing, since) in [(Step::Publish, 1, 1), (Step::Sign, 2, 20), (Step::Retire, 2, 20)] {
        let mut ring = rotating(Kind::Planned, step);
        ring.hurry_to(Step::Publish, at(30));
        assert_eq!((ring.rotation().unwrap().step, ring.signing(), ring.signing_since()), (step, signing, at(since)));
    }
}

#[test]
fn a_planned_rotation_takes_over_a_scheduled_one_that_still_publishes() {
    let mut ring = rotating(Kind::Scheduled, Step::Publish);
    assert!(ring.would_take_over(Kind::Planned));
    assert_eq!(ring.start(Kind::Planned, 50, at(30)), Ok(2));
    let rotation = ring.rotation().unwrap();
    assert_eq!((rotation.kind, rotation.notice_until), (Kind::Planned, 60));
}

#[test]
fn only_an_emergency_breaks_into_any_other_rotation() {
    for (running, step, refused, names) in [
        (Kind::Planned, Step::Publish, Kind::Planned, ("planned", "publish")),
        (Kind::Scheduled, Step::Publish, Kind::Scheduled, ("scheduled", "publish")),
        (Kind::Scheduled, Step::Sign, Kind::Planned, ("scheduled", "sign")),
        (Kind::Scheduled, Step::Reissue, Kind::Planned, ("scheduled", "reissue")),
        (Kind::Emergency, Step::Retire, Kind::Planned, ("emergency", "retire")),
    ] {
        let (mut ring, (kind, step_name)) = (rotating(running, step), names);
        let refusal: Refused = ring.start(refused, 100, at(30)).unwrap_err();
        let expected = format!("the {kind} rotation to version 2 is still running, at its {step_name} step");
        assert_eq!((refusal.to_string(), &ring), (expected, &rotating(running, step)));
        assert_eq!(ring.start(Kind::Emergency, 100, at(30)), Ok(3));
    }
}

#[test]
fn the_old_key_can_be_withdrawn_once_it_no_longer_signs() {
    for (step, expected) in [(Step::Publish, (false, vec![1, 2])), (Step::Sign, (true, vec![2]))] {
        let mut ring = rotating(Kind::Planned, step);
        assert_eq!((ring.withdraw_old(at(30)), ring.published()), expected);
    }
    assert!(!Ring::new(at(1)).withdraw_old(at(30)));
}

#[test]
fn an_absent_node_is_skipped_after_the_patience_but_not_during_the_notice() {
    for (step, overdue) in [(Step::Publish, 110), (Step::Sign, 25)] {
        let ring = rotating(Kind::Planned, step);
        let rotation = ring.rotation().unwrap();
        let evidence = rotation.evidence(vec![Wait::Node("node 7".into())], 5);
        assert_eq!(rotation.waits_for(&evidence, overdue - 1)[0].to_string(), "node 7");
        assert_eq!(rotation.waits_for(&evidence, overdue), []);
    }
}
