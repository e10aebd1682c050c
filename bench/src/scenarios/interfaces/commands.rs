//! Each command, from starting its process to its end. `commands.txt` lists them.

use std::fs;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use super::{
    COMMANDS, JOBS, ROUNDS,
    world::{AWS_ROLE, AZURE_ROLE, GCP_ROLE, World},
};
use crate::deployment::{ADMIN_SOCKET, AGENT_SOCKET, DOMAIN};

const TABLE: &str = include_str!("commands.txt");

/// The lines under a heading, split into their cells.
fn part(heading: &str) -> impl Iterator<Item = Vec<&'static str>> {
    let lines = TABLE.lines().skip_while(move |line| *line != heading).skip(1);
    lines.take_while(|line| !line.is_empty()).map(|line| line.split('|').map(str::trim).collect())
}

impl World<'_> {
    /// Gives what it printed. It runs in the server's directory.
    pub async fn command(&self, line: &str) -> Result<String> {
        let mut command = Command::new(std::path::absolute(&self.programs.bonafide)?);
        command.args(line.split_whitespace()).current_dir(self.file("")).kill_on_drop(true).env_clear();
        command.env("BONAFIDE_SERVER", self.file(ADMIN_SOCKET));
        command.env("SPIFFE_ENDPOINT_SOCKET", format!("unix://{}", self.agent.file(AGENT_SOCKET).display()));
        let output = command.output().await?;
        let (printed, errors) = (String::from_utf8(output.stdout)?, String::from_utf8_lossy(&output.stderr));
        ensure!(output.status.success(), "`{line}` failed: {errors}{printed:.2000}");
        Ok(printed)
    }

    fn fill_in(&self, text: &str, round: usize) -> String {
        let (nodes, proposals) = (&self.held.nodes, &self.held.proposals);
        let values = [
            ("{n}", round.to_string()),
            ("{td}", format!("spiffe://{DOMAIN}")),
            ("{caller}", self.caller.to_string()),
            ("{address}", self.deployment.address.to_string()),
            ("{pid}", std::process::id().to_string()),
            ("{agent}", self.agent.file("").display().to_string()),
            ("{signer}", self.signer.file("").display().to_string()),
            ("{broker}", format!("--broker {}/broker --ca-file web.pem --id {}", self.web, self.caller)),
            ("{aws}", AWS_ROLE.into()),
            ("{gcp}", GCP_ROLE.into()),
            ("{azure}", AZURE_ROLE.into()),
            ("{node}", self.held.stock.id.to_string()),
            ("{serial}", nodes[round].serial.clone()),
            ("{to-revoke}", nodes[round].id.to_string()),
            ("{to-ban}", nodes[ROUNDS + round].id.to_string()),
            ("{to-evict}", nodes[2 * ROUNDS + round].id.to_string()),
            ("{to-approve}", proposals[round].clone()),
            ("{to-reject}", proposals[ROUNDS + round].clone()),
        ];
        values.iter().fold(text.into(), |text: String, (name, value)| text.replace(name, value))
    }

    /// The whole part in each round, since a line may undo the one before it.
    pub async fn time_commands(&self, heading: &str, rounds: usize) -> Result<()> {
        for round in 0..rounds {
            for cells in part(heading) {
                let [start, rest, wanted] = <[&str; 3]>::try_from(cells).ok().context("a line has three cells")?;
                let (row, start) = start.strip_prefix("* ").map_or((&COMMANDS, start), |start| (&JOBS, start));
                let (line, wanted) = (self.fill_in(&format!("{start} {rest}"), round), self.fill_in(wanted, round));
                let printed = self.sample(row, &format!("`{start}`"), self.command(&line)).await?;
                ensure!(printed.contains(&wanted), "`{line}` did not print {wanted:?}: {printed:.2000}");
                if start == "export" {
                    fs::write(self.file("export.out"), printed)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_a_row_or_a_reason() {
        let name = |line: &'static str| -> Vec<&'static str> {
            line.split(' ').take_while(|word| word.starts_with(|first: char| first.is_ascii_lowercase())).collect()
        };
        let listed: Vec<_> = TABLE.lines().map(|line| name(line.trim_start_matches(['*', '-', ' ']))).collect();
        let usages = include_str!("../../../../docs/reference/commands.md").split("```text\nbonafide ").skip(1);
        let usages = usages.filter_map(|rest| rest.lines().next()).filter(|usage| !usage.ends_with(" <COMMAND>"));
        let (found, missing): (Vec<_>, Vec<_>) = usages.map(name).partition(|command| listed.contains(command));
        assert!(missing.is_empty() && found.len() > 100, "commands.txt has {}, and lacks {missing:?}", found.len());
    }
}
