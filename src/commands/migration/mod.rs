//! `bonafide migration`.

pub mod report;
mod secret;

use std::path::PathBuf;

use bonafide_core::{IdPrefix, SpiffeId, attributes, migration::Form, time::millis};
use bonafide_proto::{
    convert::strings,
    v1::{
        self,
        change_migration_request::{Advance, Change, SetCanary, SetGroup, Step, WriteOff},
        migrations_client::MigrationsClient,
    },
};
use bonafide_runtime::config::{Span, Usage};

use super::admin::{ServerArgs, all_pages, client, name_and_value};
use crate::output::Output;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// How long each step waits for the receivers' reports, up to 2m
    #[arg(long, global = true, value_name = "T", default_value = "10s")]
    timeout: Span,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
struct Create {
    /// The migration's name
    name: String,
    /// The audience whose receivers accept the secret
    #[arg(long, value_name = "A")]
    audience: String,
    /// Where requests carry the secret: bearer, basic or header:NAME
    #[arg(long)]
    form: Form,
    /// A file with the secret on one line, or - for standard input. For basic, USER:PASSWORD
    #[arg(long, value_name = "FILE")]
    secret_file: PathBuf,
    /// Whom the secret stands for, in policies and logs [default: spiffe://TD/legacy/NAME]
    #[arg(long, value_name = "SPIFFE-ID")]
    principal: Option<SpiffeId>,
    /// An attribute of that principal, such as its tenant
    #[arg(long, value_name = "K=V", value_parser = name_and_value)]
    attribute: Vec<(String, String)>,
    /// How long the secret must go unused in svid-only before it can be retired
    #[arg(long, value_name = "T", default_value = "24h")]
    quiet_period: Span,
    /// Rounds of PBKDF2. Fewer are only for a random secret of 32 bytes or more
    #[arg(long, value_name = "N", default_value_t = secret::ROUNDS)]
    rounds: std::num::NonZeroU32,
}

#[derive(clap::Args)]
struct Groups {
    /// The migration's name
    name: String,
    /// Only this group [default: every group]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Option<String>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Have an audience's receivers accept a static secret beside SVIDs. Only its hash leaves this command
    Create(Box<Create>),
    /// List the migrations and their stages
    List,
    /// Show the counts of each group and path, who still uses the secret, and what holds up the retirement
    Status {
        /// The migration's name
        name: String,
    },
    /// Name a set of callers that move together
    Group {
        /// The migration's name
        name: String,
        /// The group's name
        group: String,
        /// A caller's ID, or a prefix of IDs. These replace the group's members
        #[arg(long, value_name = "ID-PREFIX", required_unless_present = "remove")]
        member: Vec<IdPrefix>,
        /// Remove the group. Its callers then send only SVIDs
        #[arg(long, conflicts_with = "member")]
        remove: bool,
    },
    /// Go on to the next stage
    Advance {
        /// The migration's name
        name: String,
        /// The stage to go on to
        #[arg(value_parser = ["dual", "svid-only"])]
        stage: String,
        /// Refuse the secret even if it was just used, or if a receiver is not accounted for
        #[arg(long)]
        force: bool,
    },
    /// Set the share of a group's calls that goes with an SVID
    Canary {
        #[command(flatten)]
        groups: Groups,
        /// The share, from 0 to 100
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=100))]
        percent: u32,
    },
    /// Return a group to the secret
    Rollback(Groups),
    /// Return a group that was rolled back to its percentage
    Resume(Groups),
    /// Revoke a throw-away SVID and secret, and check that every receiver refuses both
    Drill {
        /// The migration's name
        name: String,
    },
    /// Give up on the counts that a lost receiver has not reported
    WriteOff {
        /// The migration's name
        name: String,
        /// As `migration status` names it
        receiver: String,
        /// Why, for the evidence and the audit trail
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
    /// Erase the secret for good, once it has gone unused and a drill has passed
    Retire {
        /// The migration's name
        name: String,
    },
}

impl Create {
    async fn into_request(
        self,
        list: impl Future<Output = anyhow::Result<Vec<v1::MigrationStatus>>>,
    ) -> anyhow::Result<v1::CreateMigrationRequest> {
        let attributes = attributes::from_pairs(self.attribute).map_err(|error| Usage(error.to_string()))?;
        let (text, hash) = secret::read(&self.secret_file, &self.form, self.rounds)?;
        let mut others = list.await?;
        others.retain(|other| other.audience == self.audience);
        Ok(v1::CreateMigrationRequest {
            hash: Some((&hash).into()),
            remnants: secret::remnants(&text, others)?,
            name: self.name,
            audience: self.audience,
            form: self.form.to_string(),
            principal: self.principal.map(|id| id.to_string()).unwrap_or_default(),
            attributes,
            quiet_period_ms: millis(self.quiet_period.0),
        })
    }
}

pub async fn run(Args { command, timeout, output, server }: Args) -> anyhow::Result<()> {
    let connect = async || anyhow::Ok(client!(MigrationsClient, server.connect().await?));
    let list = async {
        let mut migrations = connect().await?;
        let all = all_pages(async |page_token| {
            let page =
                migrations.list_migrations(v1::ListMigrationsRequest { page_token, browse: None }).await?.into_inner();
            Ok((page.migrations, page.next_page_token))
        });
        all.await
    };
    let (name, change) = match command {
        Command::Create(create) => {
            let request = create.into_request(list).await?;
            return report::print(output, connect().await?.create_migration(request).await?.into_inner());
        }
        Command::Status { name } => {
            let status = connect().await?.get_migration(v1::GetMigrationRequest { name }).await?;
            return report::print(output, status.into_inner());
        }
        Command::List => return report::print_list(output, list.await?),
        Command::Group { name, group, member, .. } => {
            (name, Change::Group(SetGroup { name: group, members: strings(&member) }))
        }
        Command::Advance { name, stage, force } => (name, Change::Advance(Advance { stage, force })),
        Command::Canary { groups: Groups { name, group }, percent } => {
            (name, Change::Canary(SetCanary { group: group.unwrap_or_default(), percent }))
        }
        Command::Rollback(Groups { name, group }) => (name, Change::Rollback(group.unwrap_or_default())),
        Command::Resume(Groups { name, group }) => (name, Change::Resume(group.unwrap_or_default())),
        Command::Drill { name } => (name, Change::Drill(Step {})),
        Command::WriteOff { name, receiver, reason } => (name, Change::WriteOff(WriteOff { receiver, reason })),
        Command::Retire { name } => (name, Change::Retire(Step {})),
    };
    let request = v1::ChangeMigrationRequest { name, timeout_ms: millis(timeout.0), change: Some(change) };
    report::print(output, connect().await?.change_migration(request).await?.into_inner())
}
