//! Printing migrations.

use anyhow::Context;
use bonafide_core::{attributes, migration::Migration};
use bonafide_proto::v1::{
    DecisionCounts, MigrationStatus,
    migration_status::{Receiver, User},
};
use serde_json::{Value, json};

use crate::{
    commands::admin::span_ms,
    output::{Output, fields, headed, moment, printable},
};

pub struct Report {
    migration: Migration,
    status: MigrationStatus,
}

fn path(counts: &DecisionCounts) -> &'static str {
    if counts.by_secret { "secret" } else { "svid" }
}

fn reported(receiver: &Receiver) -> Option<String> {
    (receiver.reported_at != 0).then(|| moment(receiver.reported_at))
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// A table under its heading, or nothing if it has no rows.
fn section<const N: usize>(head: [&str; N], rows: impl ExactSizeIterator<Item = [String; N]>) -> String {
    if rows.len() == 0 { String::new() } else { format!("\n{}", headed(head, rows)) }
}

impl Report {
    pub fn of(mut status: MigrationStatus) -> anyhow::Result<Self> {
        Ok(Self { migration: status.migration.take().context("the server sent no migration")?.try_into()?, status })
    }

    pub fn summary(&self) -> Value {
        let Self { migration, status } = self;
        let groups = migration.groups.iter().map(|group| {
            json!({
                "name": group.name,
                "members": group.members,
                "percent": group.percent,
                "rolled_back": group.is_rolled_back,
                "svid_percent": migration.svid_percent(group),
            })
        });
        json!({
            "name": migration.name,
            "audience": status.audience,
            "stage": migration.stage,
            "stage_since": moment(status.stage_since),
            "form": migration.form,
            "principal": status.principal,
            "attributes": status.attributes,
            "revoked": migration.is_revoked,
            "quiet_period": span_ms(status.quiet_period_ms),
            "groups": groups.collect::<Value>(),
            "drill": status.drill.as_ref().map(|drill| {
                json!({ "at": moment(drill.at), "receivers": drill.receivers, "ms": drill.millis })
            }),
            "retirement": status.retirement.as_ref().map(|end| json!({
                "at": moment(end.at),
                "by": end.actor,
                "quiet_since": moment(end.quiet_since),
                "accounted_for": end.accounted_for,
                "written_off": end.written_off,
            })),
        })
    }

    pub fn to_json(&self) -> Value {
        let counts = |one: &DecisionCounts| {
            let DecisionCounts { allowed, denied, revoked, .. } = one;
            json!({ "group": given(&one.group), "path": path(one), "allowed": allowed, "denied": denied, "revoked": revoked })
        };
        let user = |user: &User| json!({ "name": user.name, "calls": user.calls, "last_at": moment(user.last_at) });
        let receiver = |one: &Receiver| {
            json!({
                "name": one.name,
                "node": one.node,
                "workload": given(&one.workload),
                "state": one.state,
                "reported_at": reported(one),
                "note": given(&one.note),
            })
        };
        let mut all = self.summary();
        all["counts"] = self.status.counts.iter().map(counts).collect();
        all["secret_users"] = self.status.users.iter().map(user).collect();
        all["receivers"] = self.status.receivers.iter().map(receiver).collect();
        all["obstacles"] = json!(self.status.obstacles);
        all
    }

    fn to_text(&self) -> String {
        let Self { migration, status } = self;
        let drill = status.drill.as_ref().map(|drill| {
            format!("passed {} by {} receivers, in {} ms", moment(drill.at), drill.receivers, drill.millis)
        });
        let retired = status.retirement.as_ref().map(|end| {
            let receivers = format!("{} receivers accounted for, {} written off", end.accounted_for, end.written_off);
            format!("by {}; unused since {}; {receivers}", end.actor, moment(end.quiet_since))
        });
        let head = fields([
            ("Migration", migration.name.clone()),
            ("Audience", status.audience.clone()),
            ("Stage", format!("{}, since {}", migration.stage, moment(status.stage_since))),
            ("Secret", format!("{}{}", migration.form, if migration.is_revoked { ", revoked" } else { "" })),
            ("Principal", status.principal.clone()),
            ("Attributes", attributes::encode(&status.attributes)),
            ("Quiet period", span_ms(status.quiet_period_ms)),
            ("Drill", drill.unwrap_or_default()),
            ("Retired", retired.unwrap_or_default()),
        ]);
        let groups = migration.groups.iter().map(|group| {
            let rolled_back = group.is_rolled_back.then(|| format!(", rolled back from {}%", group.percent));
            let share = format!("{}%{}", migration.svid_percent(group), rolled_back.unwrap_or_default());
            [group.name.clone(), share, bonafide_proto::convert::strings(&group.members).join(" ")]
        });
        let counts = status.counts.iter().map(|one| {
            let [allowed, denied, revoked] = [one.allowed, one.denied, one.revoked].map(|count| count.to_string());
            [given(&one.group).unwrap_or("(none)").into(), path(one).into(), allowed, denied, revoked]
        });
        let users = status.users.iter().map(|user| [user.name.clone(), user.calls.to_string(), moment(user.last_at)]);
        let receivers = status.receivers.iter().map(|one| {
            let (who, at) = (given(&one.workload).unwrap_or("(agent)").into(), reported(one).unwrap_or("never".into()));
            [one.name.clone(), one.state.clone(), at, who, one.node.clone(), one.note.clone()]
        });
        let obstacles: String = status.obstacles.iter().map(|one| format!("- {}\n", printable(one))).collect();
        let verdict = match (&status.retirement, obstacles.is_empty()) {
            (Some(_), _) => String::new(),
            (None, true) => "\nIt can be retired.\n".into(),
            (None, false) => format!("\nBefore it can be retired:\n{obstacles}"),
        };
        [
            head,
            section(["GROUP", "WITH AN SVID", "MEMBERS"], groups),
            section(["GROUP", "PATH", "ALLOWED", "DENIED", "REVOKED"], counts),
            section(["USED THE SECRET", "CALLS", "LAST"], users),
            section(["RECEIVER", "STATE", "REPORTED", "WORKLOAD", "NODE", ""], receivers),
            verdict,
        ]
        .concat()
    }
}

pub fn print(output: Output, status: MigrationStatus) -> anyhow::Result<()> {
    status.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
    let report = Report::of(status)?;
    output.print(&report.to_json(), || report.to_text())
}

pub fn print_list(output: Output, all: Vec<MigrationStatus>) -> anyhow::Result<()> {
    let all = all.into_iter().map(Report::of).collect::<anyhow::Result<Vec<_>>>()?;
    let row = |Report { migration, status }: &Report| {
        [migration.name.clone(), status.audience.clone(), migration.stage.to_string(), moment(status.stage_since)]
    };
    let head = ["NAME", "AUDIENCE", "STAGE", "SINCE"];
    output.print_list(&all, Report::summary, || headed(head, all.iter().map(row)))
}
