//! `bonafide entry`.

use anyhow::{Context, bail};
use bonafide_core::{
    Selector, SpiffeId, TrustDomain, attributes, key::Fingerprint, selector::SelectorError, template::IdPattern,
};
use bonafide_proto::{
    channel::Channel,
    convert::strings,
    spire::entry::{BatchDeleteEntryRequest, entry_client::EntryClient},
    v1::{self, Entry, admin_client::AdminClient},
};
use bonafide_runtime::config::Usage;
use bonafide_tls::clock;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::{
    admin::{ServerArgs, all_pages, client, name_and_value, span, whole_seconds},
    selector_notes,
};
use crate::output::{Output, fields, headed, moment, printable};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Give an identity to the processes that have all the selectors, on the parent's nodes
    #[command(mut_arg("id", |arg| arg.required(true)), mut_arg("parent", |arg| arg.required(true)))]
    #[command(mut_arg("selector", |arg| arg.required(true)))]
    Create {
        #[command(flatten)]
        fields: Fields,
        /// A name for the entry itself [default: a new UUID]
        #[arg(long, value_name = "ENTRY-ID")]
        entry_id: Option<String>,
    },
    /// List the entries, oldest first
    List {
        /// Only those for this ID
        #[arg(long, value_name = "SPIFFE-ID")]
        id: Option<IdPattern>,
        /// Only those under this parent
        #[arg(long, value_name = "SPIFFE-ID")]
        parent: Option<SpiffeId>,
        /// Only those with all these selectors
        #[arg(long, value_name = "TYPE:VALUE", num_args = 1..)]
        selector: Vec<Selector>,
    },
    /// Show one entry
    Show {
        /// Its entry ID, or its SPIFFE ID if no other entry has that
        entry: String,
    },
    /// Change the fields that you name. A list replaces the old one
    Update {
        /// Its entry ID, or its SPIFFE ID if no other entry has that
        entry: String,
        #[command(flatten)]
        fields: Fields,
        /// Put a field back to its default. Repeatable
        #[arg(long, value_name = "FIELD")]
        clear: Vec<Clear>,
    },
    /// Delete entries. Their SVIDs stay valid until they expire, unless you also revoke the ID
    Delete {
        /// Entry IDs, or SPIFFE IDs that only one entry has
        #[arg(required = true)]
        entries: Vec<String>,
    },
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    X509,
    Jwt,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Clear {
    FederatesWith,
    Audience,
    Serves,
    Attribute,
    Dns,
    Hint,
    Priority,
    Profile,
    X509Ttl,
    JwtTtl,
    Expiry,
    Admin,
    UniqueJwt,
    NoPrefetch,
}

#[derive(clap::Args)]
struct Fields {
    /// The identity to give, or a template such as spiffe://TD/ns/{k8s.ns}/sa/{k8s.sa}
    #[arg(long, value_name = "SPIFFE-ID")]
    id: Option<IdPattern>,
    /// A node's ID or alias. spiffe://TD/spire/server makes this entry an alias of the nodes with the selectors
    #[arg(long, value_name = "SPIFFE-ID")]
    parent: Option<SpiffeId>,
    /// What the process must be, such as unix:uid:1000. Repeatable
    #[arg(long, value_name = "TYPE:VALUE", num_args = 1.., value_parser = selector)]
    selector: Option<Vec<Selector>>,
    /// A foreign domain whose bundle it gets. Repeatable
    #[arg(long, value_name = "TD")]
    federates_with: Option<Vec<TrustDomain>>,
    /// A JWT audience that it may ask for. Repeatable [default: any]
    #[arg(long, value_name = "AUDIENCE")]
    audience: Option<Vec<String>>,
    /// An audience that it serves. Repeatable
    #[arg(long, value_name = "AUDIENCE")]
    serves: Option<Vec<String>>,
    /// A verified fact that its SVIDs carry, such as tenant=acme. Repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    attribute: Option<Vec<(String, String)>>,
    /// A DNS name for its X.509-SVID. Repeatable
    #[arg(long, value_name = "NAME")]
    dns: Option<Vec<String>>,
    /// Tells a workload's several identities apart
    #[arg(long)]
    hint: Option<String>,
    /// A workload's SVIDs come highest priority first, then oldest entry first [default: 0]
    #[arg(long, value_name = "NUMBER", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// A kind of SVID that it may get. Repeatable [default: both]
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    profile: Option<Vec<Profile>>,
    /// Lifetime of its X.509-SVIDs [default: the server's]
    #[arg(long, value_name = "T", value_parser = whole_seconds)]
    x509_ttl: Option<u32>,
    /// Lifetime of its JWT-SVIDs [default: the server's]
    #[arg(long, value_name = "T", value_parser = whole_seconds)]
    jwt_ttl: Option<u32>,
    /// Delete the entry after this long
    #[arg(long, value_name = "T", value_parser = whole_seconds)]
    expires_in: Option<u32>,
    /// Its ID may administer the server
    #[arg(long)]
    admin: bool,
    /// Give each JWT-SVID a jti of its own, and cache none
    #[arg(long)]
    unique_jwt: bool,
    /// Sign its X.509-SVID only when a workload asks
    #[arg(long)]
    no_prefetch: bool,
}

/// Types are open-ended, but a `unix` selector that no process can have is a typing mistake.
fn selector(text: &str) -> Result<Selector, String> {
    let selector: Selector = text.parse().map_err(|error: SelectorError| error.to_string())?;
    let (kind, rest) = selector.parts();
    let is_possible = match (kind, rest.split_once(':').unwrap_or_default()) {
        ("unix", ("uid" | "gid" | "supplementary_gid", id)) => {
            id.parse::<u32>().is_ok_and(|number| number.to_string() == id)
        }
        ("unix", ("user" | "group" | "supplementary_group", name)) => !name.is_empty() && !name.contains(':'),
        ("unix", ("path", path)) => path.starts_with('/'),
        ("unix", ("sha256", hash)) => hash.parse::<Fingerprint>().is_ok_and(|parsed| parsed.to_string() == hash),
        _ => !["unix", "uid", "gid", "user"].contains(&&*kind.to_ascii_lowercase()),
    };
    is_possible.then_some(selector).ok_or_else(|| {
        "no process can have it. The forms are unix:uid:NUMBER, unix:user:NAME, the same with gid, group, \
         supplementary_gid and supplementary_group, unix:path:/ABSOLUTE and unix:sha256:LOWER-CASE-HEX; \
         repeat --selector for several"
            .into()
    })
}

/// An entry may come before its node does, so one that nothing matches is only pointed out.
async fn note_slips(admin: &mut AdminClient<Channel>, entry: &Entry) -> anyhow::Result<()> {
    let parent: SpiffeId = entry.parent.parse()?;
    for note in entry.selectors.iter().filter_map(|selector| selector_notes::note(selector, parent.is_server())) {
        eprintln!("note: {}", printable(&note));
    }
    if !parent.is_reserved() {
        let request = v1::ListEntriesRequest { spiffe_id: entry.parent.clone(), ..Default::default() };
        if admin.list_entries(request).await?.get_ref().entries.is_empty() {
            eprintln!("note: no node, invite or alias is named {} yet, so no agent has this entry", entry.parent);
        }
    }
    Ok(())
}

impl Fields {
    fn apply(self, entry: &mut Entry) -> anyhow::Result<()> {
        fn set<T>(field: &mut T, given: Option<T>) {
            given.into_iter().for_each(|value| *field = value);
        }
        let attributes =
            self.attribute.map(attributes::from_pairs).transpose().map_err(|error| Usage(error.to_string()))?;
        set(&mut entry.spiffe_id, self.id.map(|id| id.to_string()));
        set(&mut entry.parent, self.parent.map(|id| id.to_string()));
        set(&mut entry.selectors, self.selector.as_deref().map(strings));
        set(&mut entry.federates_with, self.federates_with.as_deref().map(strings));
        set(&mut entry.audiences, self.audience);
        set(&mut entry.serves, self.serves);
        set(&mut entry.attributes, attributes);
        set(&mut entry.dns_names, self.dns);
        set(&mut entry.hint, self.hint);
        set(&mut entry.priority, self.priority);
        set(&mut entry.disable_x509, self.profile.as_ref().map(|allowed| !allowed.contains(&Profile::X509)));
        set(&mut entry.disable_jwt, self.profile.as_ref().map(|allowed| !allowed.contains(&Profile::Jwt)));
        set(&mut entry.x509_ttl, self.x509_ttl);
        set(&mut entry.jwt_ttl, self.jwt_ttl);
        set(&mut entry.expires_at, self.expires_in.map(|seconds| clock::now().unix() + 1 + i64::from(seconds)));
        entry.admin |= self.admin;
        entry.unique_jwt |= self.unique_jwt;
        entry.disable_prefetch |= self.no_prefetch;
        Ok(())
    }
}

impl Clear {
    fn apply(self, entry: &mut Entry) {
        match self {
            Self::FederatesWith => entry.federates_with.clear(),
            Self::Audience => entry.audiences.clear(),
            Self::Serves => entry.serves.clear(),
            Self::Attribute => entry.attributes.clear(),
            Self::Dns => entry.dns_names.clear(),
            Self::Hint => entry.hint.clear(),
            Self::Priority => entry.priority = 0,
            Self::Profile => (entry.disable_x509, entry.disable_jwt) = (false, false),
            Self::X509Ttl => entry.x509_ttl = 0,
            Self::JwtTtl => entry.jwt_ttl = 0,
            Self::Expiry => entry.expires_at = 0,
            Self::Admin => entry.admin = false,
            Self::UniqueJwt => entry.unique_jwt = false,
            Self::NoPrefetch => entry.disable_prefetch = false,
        }
    }
}

pub async fn run(Args { command, output, server }: Args) -> anyhow::Result<()> {
    let channel = server.connect().await?;
    let mut admin = client!(AdminClient, channel.clone());
    let entry = match command {
        Command::Create { fields, entry_id } => {
            let mut entry = Entry { id: entry_id.unwrap_or_default(), ..Entry::default() };
            fields.apply(&mut entry)?;
            let created = admin.create_entry(entry).await?.into_inner();
            // The entry is made, whatever becomes of the note.
            let _ = note_slips(&mut admin, &created).await;
            created
        }
        Command::Show { entry } => find(&mut admin, &entry).await?,
        Command::Update { entry, fields, clear } => {
            let mut entry = find(&mut admin, &entry).await?;
            clear.into_iter().for_each(|field| field.apply(&mut entry));
            fields.apply(&mut entry)?;
            admin.update_entry(entry).await?.into_inner()
        }
        Command::List { id, parent, selector } => {
            let [spiffe_id, parent] =
                [id.map(SpiffeId::from), parent].map(|id| id.map(|id| id.to_string()).unwrap_or_default());
            let request =
                v1::ListEntriesRequest { spiffe_id, parent, selectors: strings(&selector), ..Default::default() };
            let entries = list(&mut admin, request).await?;
            return output.print_list(&entries, to_json, || to_table(&entries));
        }
        Command::Delete { entries } => return delete(channel, &entries, output).await,
    };
    output.print(&to_json(&entry), || show(&entry))
}

async fn list(admin: &mut AdminClient<Channel>, request: v1::ListEntriesRequest) -> anyhow::Result<Vec<Entry>> {
    all_pages(async |page_token| {
        let page = admin.list_entries(v1::ListEntriesRequest { page_token, ..request.clone() }).await?.into_inner();
        Ok((page.entries, page.next_page_token))
    })
    .await
}

async fn find(admin: &mut AdminClient<Channel>, name: &str) -> anyhow::Result<Entry> {
    let request = match name {
        "" => bail!(Usage("the entry ID is empty".into())),
        id if id.starts_with("spiffe://") => v1::ListEntriesRequest { spiffe_id: id.into(), ..Default::default() },
        id => v1::ListEntriesRequest { entry_id: id.into(), ..Default::default() },
    };
    let mut found = match list(admin, request).await {
        Err(error) if error.downcast_ref().map(Status::code) == Some(Code::NotFound) => Vec::new(),
        other => other?,
    };
    if found.len() > 1 {
        bail!("{} entries have the ID {name}; name one by the entry ID that `entry list` shows", found.len());
    }
    found.pop().with_context(|| format!("no entry has the ID {name}"))
}

/// Deletes nothing unless every name is an entry's.
async fn delete(channel: Channel, names: &[String], output: Output) -> anyhow::Result<()> {
    let (mut admin, mut ids) = (client!(AdminClient, channel.clone()), std::collections::BTreeSet::new());
    for name in names {
        ids.insert(find(&mut admin, name).await?.id);
    }
    let request = BatchDeleteEntryRequest { ids: ids.iter().cloned().collect() };
    for result in EntryClient::new(channel).batch_delete_entry(request).await?.into_inner().results {
        if let Some(status) = result.status.filter(|status| status.code != 0) {
            bail!("entry {} was not deleted: {}", result.id, status.message);
        }
    }
    output.print(&json!({ "deleted": ids }), || ids.iter().map(|id| format!("deleted {id}\n")).collect())
}

fn profiles(entry: &Entry) -> Vec<&'static str> {
    [("x509", entry.disable_x509), ("jwt", entry.disable_jwt)]
        .into_iter()
        .filter(|(_, off)| !off)
        .map(|(name, _)| name)
        .collect()
}

fn lifetime(seconds: u32) -> Option<String> {
    (seconds != 0).then(|| span(seconds.into()))
}

fn expiry(entry: &Entry) -> Option<String> {
    (entry.expires_at != 0).then(|| moment(entry.expires_at))
}

pub fn to_json(entry: &Entry) -> Value {
    json!({
        "entry_id": entry.id,
        "id": entry.spiffe_id,
        "parent": entry.parent,
        "selectors": entry.selectors,
        "federates_with": entry.federates_with,
        "audiences": entry.audiences,
        "serves": entry.serves,
        "attributes": entry.attributes,
        "dns_names": entry.dns_names,
        "hint": entry.hint,
        "priority": entry.priority,
        "profiles": profiles(entry),
        "x509_ttl": lifetime(entry.x509_ttl),
        "jwt_ttl": lifetime(entry.jwt_ttl),
        "expires_at": expiry(entry),
        "admin": entry.admin,
        "unique_jwt": entry.unique_jwt,
        "no_prefetch": entry.disable_prefetch,
        "created_at": moment(entry.created_at),
        "revision": entry.revision,
    })
}

fn to_table(entries: &[Entry]) -> String {
    let row =
        |entry: &Entry| [entry.id.clone(), entry.spiffe_id.clone(), entry.parent.clone(), entry.selectors.join(" ")];
    headed(["ENTRY", "ID", "PARENT", "SELECTORS"], entries.iter().map(row))
}

fn show(entry: &Entry) -> String {
    let mut lines =
        vec![("Entry", entry.id.clone()), ("ID", entry.spiffe_id.clone()), ("Parent", entry.parent.clone())];
    let attributes = entry.attributes.iter().map(|(name, value)| format!("{name}={value}")).collect();
    for (name, list) in [
        ("Selector", &entry.selectors),
        ("Federates with", &entry.federates_with),
        ("Audience", &entry.audiences),
        ("Serves", &entry.serves),
        ("Attribute", &attributes),
        ("DNS name", &entry.dns_names),
    ] {
        lines.extend(list.iter().map(|item| (name, item.clone())));
    }
    let flags = [("admin", entry.admin), ("unique-jwt", entry.unique_jwt), ("no-prefetch", entry.disable_prefetch)];
    lines.extend([
        ("Hint", entry.hint.clone()),
        ("Priority", if entry.priority == 0 { String::new() } else { entry.priority.to_string() }),
        ("Profiles", profiles(entry).join(" ")),
        ("X.509 lifetime", lifetime(entry.x509_ttl).unwrap_or_default()),
        ("JWT lifetime", lifetime(entry.jwt_ttl).unwrap_or_default()),
        ("Expires", expiry(entry).unwrap_or_default()),
        ("Flags", flags.into_iter().filter(|(_, set)| *set).map(|(name, _)| name).collect::<Vec<_>>().join(" ")),
    ]);
    fields(lines)
}
