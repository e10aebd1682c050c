//! Every command, endpoint, console view, library call and remaining RPC, on a small state and on a large one.

mod authorities;
mod commands;
mod fill;
mod library;
mod rpcs;
mod web;
mod world;

use std::fs;

use anyhow::Result;

use self::{fill::Size, world::World};
use super::Scenario;
use crate::{
    report::{Figure, Figures, Finding},
    row::{Kind, Line, Row},
    run::{Run, percentile},
    system::System,
};

// Each stands for many lines of the table, whose labels begin with its own.
const COMMANDS: Row = Row::new("interfaces-commands", "Command", Kind::Wall).under(15.0);
const JOBS: Row = Row::new("interfaces-jobs", "Job", Kind::Wall);
const HTTP: Row = Row::new("interfaces-http", "HTTP", Kind::Wall);
const CONSOLE: Row = Row::new("interfaces-console", "Console", Kind::Wall);
const RPCS: Row = Row::new("interfaces-rpcs", "RPC", Kind::Wall);
const LIBRARY: Row = Row::new("interfaces-library", "Library", Kind::Wall);
pub const SCENARIO: Scenario =
    Scenario { rows: &[COMMANDS, JOBS, HTTP, CONSOLE, RPCS, LIBRARY], measure: |run| Box::pin(measure(run)) };

const ROUNDS: usize = 5;
const SMALL: &str = "small";
const LARGE: &str = "large";

pub fn findings(line: Line, figures: &Figures) -> Vec<Finding> {
    let finding = |((name, _), small): (&(String, System), &Figure)| {
        let label = name.strip_prefix(&format!("{}/{SMALL}/", line.row.name))?;
        let large = figures.get(&(format!("{}/{LARGE}/{label}", line.row.name), System::Bonafide));
        let (label, ours) = (format!("{}: {label}", line.row.label), Some(*small));
        Some(Finding { label, ours, ..Finding::of(line, figures) }.beside(LARGE, large))
    };
    figures.iter().filter_map(finding).collect()
}

async fn measure(run: &Run<'_>) -> Result<()> {
    let is_wanted = |row: &Row| run.lines(row).next().is_some();
    for (name, size) in [(SMALL, Size::percent(0)), (LARGE, Size::percent(run.fleet.large_percent))] {
        let world = World::start(run, size).await?;
        if is_wanted(&HTTP) || is_wanted(&CONSOLE) {
            world.time_endpoints().await?;
            world.time_console().await?;
        }
        if is_wanted(&LIBRARY) {
            world.time_library().await?;
        }
        if is_wanted(&RPCS) {
            world.time_rpcs().await?;
        }
        let wants_commands = is_wanted(&COMMANDS) || is_wanted(&JOBS);
        if wants_commands {
            fs::write(world.file("token"), world.token().await?)?;
            world.time_commands("[repeated]", ROUNDS).await?;
            fs::remove_file(world.file("kek"))?;
            for (heading, rounds) in [("[once]", 1), ("[last]", ROUNDS)] {
                world.time_commands(heading, rounds).await?;
            }
        }
        if is_wanted(&RPCS) {
            world.time_authorities().await?;
        }
        // A cluster's rotation would be in the way of the authorities'.
        if wants_commands {
            world.time_commands("[last, once]", 1).await?;
        }
        for ((row, label), samples) in world.samples.take() {
            let (wall, cpu): (Vec<_>, Vec<_>) = samples.into_iter().unzip();
            // On a busy machine this shows growth better than the wall time does.
            eprint!("{:8.2} ms of the server's CPU: ", percentile(&cpu, 50)?);
            let figure = Figure { value: percentile(&wall, 50)?, samples: wall.len() };
            run.record_as((format!("{row}/{name}/{label}"), System::Bonafide), Kind::Wall, figure);
        }
    }
    Ok(())
}
