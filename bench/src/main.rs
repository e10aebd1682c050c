//! Drives Bonafide and its peers with the same clients. `docs/performance.md` states the method.

mod client;
mod daemon;
mod deployment;
mod load;
mod machine;
mod report;
mod row;
mod run;
mod scenarios;
mod section;
mod spire;
mod system;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    report::Figures,
    row::Line,
    run::Run,
    section::Section,
    system::{Programs, System},
};

const DOCUMENT: &str = "docs/performance.md";
/// Far above what any scenario needs, so that a daemon that hangs fails the run.
const SCENARIO_LIMIT: Duration = Duration::from_mins(3);
const FLEET_LIMIT: Duration = Duration::from_mins(30);

/// Measures Bonafide beside SPIRE and other proxies. Without options, rewrites the table in docs/performance.md.
#[derive(Parser)]
#[command(bin_name = "bench/run")]
struct Options {
    /// Measure and rewrite only these parts of the table
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["only", "systems"])]
    section: Vec<Section>,
    /// Only the rows whose name contains one of these
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    only: Vec<String>,
    /// Only these systems
    #[arg(long, value_delimiter = ',')]
    systems: Vec<System>,
    /// Print the daemons' pids and keep each chosen row going for this long, for a profiler
    #[arg(long = "loop", value_name = "SECONDS", requires = "only", value_parser = clap::value_parser!(u64).range(1..=120))]
    loop_seconds: Option<u64>,
    /// Print the rows' names, and measure nothing
    #[arg(long)]
    list: bool,
    /// The binary to measure, instead of the one just built
    #[arg(long, value_name = "FILE")]
    bonafide: Option<PathBuf>,
    /// The directory of spire-server and spire-agent, instead of the one from `interop/install spire`
    #[arg(long, value_name = "DIRECTORY")]
    spire: Option<PathBuf>,
    /// What the Kubernetes rows run inside a pod
    #[arg(long, value_name = "SOCKET", hide = true)]
    first_svid: Option<PathBuf>,
    #[command(flatten)]
    fleet: scenarios::fleet::Options,
}

// One thread, so that the clients never take more than one core from the daemons.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Dropping the benchmark stops its daemons and removes their files.
    tokio::select! {
        outcome = benchmark(Options::parse()) => outcome,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
}

async fn benchmark(options: Options) -> Result<()> {
    if let Some(socket) = &options.first_svid {
        return scenarios::kubernetes::call(socket).await;
    }
    let mut lines = row::choose(Section::all_scenarios().flat_map(|(_, scenario)| scenario.rows), &options.only)?;
    lines.retain(|line| options.section.is_empty() || options.section.iter().any(|section| section.holds(line)));
    if options.list {
        lines.iter().for_each(|line| println!("{:32}{}", line.name(), line.row.label));
        return Ok(());
    }
    let rewrites = options.only.is_empty() && options.systems.is_empty();
    let mut systems = System::value_variants().to_vec();
    systems.retain(|system| options.systems.is_empty() || options.systems.contains(system));
    let is_chosen = |section: &&Section| lines.iter().any(|line| section.holds(line));
    let sections: Vec<_> = Section::value_variants().iter().filter(is_chosen).collect();
    systems.retain(|system| sections.iter().any(|section| section.systems().contains(system)));
    let programs = Programs::find(options.bonafide, options.spire, &systems)?;
    let conditions = rewrites.then(|| machine::conditions(&programs)).transpose()?;
    machine::allow_many_connections()?;

    let looping = options.loop_seconds.map(Duration::from_secs);
    for &section in sections {
        let lines: Vec<_> = lines.iter().copied().filter(|line| section.holds(line)).collect();
        let figures = measure(&lines, &systems, &programs, &options.fleet, looping).await?;
        ensure!(!figures.is_empty(), "the chosen rows of {section:?} are not measured on the chosen systems");
        let findings: Vec<_> = lines.iter().flat_map(|&line| section.findings(line, &figures)).collect();
        let measured = conditions.as_ref().map(|conditions| conditions.text(section.systems()));
        let part = report::part(section.title(), &measured.unwrap_or_default(), &findings);
        println!("{}\n{part}", report::HEADER);
        if let Some(conditions) = &conditions {
            let document = std::fs::read_to_string(DOCUMENT).context(DOCUMENT)?;
            let document = report::replace_part(&document, section.title(), &part).context(DOCUMENT)?;
            let document = report::replace_machine(&document, &conditions.hardware).context(DOCUMENT)?;
            std::fs::write(DOCUMENT, document).context(DOCUMENT)?;
            eprintln!("wrote that part to {DOCUMENT}");
        }
    }
    Ok(())
}

/// Scenario by scenario, so that the figures of one row are taken close together in time.
async fn measure(
    lines: &[Line],
    systems: &[System],
    programs: &Programs,
    fleet: &scenarios::fleet::Options,
    looping: Option<Duration>,
) -> Result<Figures> {
    let mut figures = Figures::new();
    for (section, scenario) in Section::all_scenarios() {
        let lines: Vec<_> = lines.iter().copied().filter(|line| scenario.rows.contains(line.row)).collect();
        let Some(first) = lines.first() else { continue };
        let limit = match section {
            Section::Fleet | Section::Backup | Section::Interfaces => FLEET_LIMIT,
            Section::Soak => SCENARIO_LIMIT + fleet.soak,
            _ => SCENARIO_LIMIT,
        };
        let limit = limit + looping.unwrap_or_default() * u32::try_from(lines.len())?;
        let systems: Vec<_> = systems.iter().copied().filter(|system| section.systems().contains(system)).collect();
        // The proxies share one run, on a Bonafide deployment, and so do the systems on one cluster.
        let turns = if matches!(section, Section::Proxy | Section::Kubernetes) && !systems.is_empty() {
            &[System::Bonafide]
        } else {
            &systems[..]
        };
        for &system in turns {
            let run = Run::new(system, &systems, programs, fleet, &lines, looping);
            let outcome = tokio::time::timeout(limit, (scenario.measure)(&run)).await;
            let outcome = outcome.unwrap_or_else(|_| bail!("it did not finish within {limit:?}"));
            outcome.with_context(|| match section {
                Section::Proxy => "the proxies' scenario failed".into(),
                _ => format!("the scenario of {} failed on {system}", first.row.name),
            })?;
            figures.extend(run.into_figures());
        }
    }
    Ok(figures)
}
