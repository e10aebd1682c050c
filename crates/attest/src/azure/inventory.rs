//! What Azure Resource Manager says of a virtual machine: its tenant, names, tags and networks.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Context, bail};
use bonafide_runtime::files;
use reqwest::{Client, Method, RequestBuilder};
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

use super::server::Guid;
use crate::{
    Allowance, Metadata,
    access_token::AccessToken,
    quota::Quota,
    web::{self, Endpoint},
};

/// Resource Graph keeps the members of uniform scale sets apart from all other machines.
const PLACES: [(&str, &str); 2] = [
    ("Resources", "microsoft.compute/virtualmachines"),
    ("ComputeResources", "microsoft.compute/virtualmachinescalesets/virtualmachines"),
];
/// The one version that serves the interfaces of both.
const INTERFACE_API: &str = "2018-10-01";

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InventoryOptions {
    /// The machine's tags that become selectors
    #[serde(default)]
    tag_keys: Vec<String>,
    /// The managed identity or application as which to call [default: the server's managed identity]
    client_id: Option<String>,
    /// Sign in as `client_id` with this secret
    client_secret_file: Option<PathBuf>,
    /// Sign in as `client_id` with this token
    federated_token_file: Option<PathBuf>,
    /// The server's own metadata service [default: `http://169.254.169.254`]
    metadata_url: Option<String>,
    /// Where to sign in [default: `https://login.microsoftonline.com`]
    login_url: Option<Endpoint>,
    /// Azure Resource Manager [default: `https://management.azure.com`]
    url: Option<Endpoint>,
}

pub struct Inventory {
    options: InventoryOptions,
    tenant: Guid,
    url: String,
    client: Client,
    metadata: Metadata,
    token: AccessToken,
    allowance: Allowance,
    graph_quota: Quota,
    network_quota: Quota,
    /// Which of `PLACES` had the last machine. Most fleets are of one kind, and queries are scarce.
    likely_place: AtomicUsize,
}

#[derive(Deserialize)]
struct Rows {
    data: Vec<Row>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    id: String,
    name: String,
    location: String,
    resource_group: String,
    tenant_id: Guid,
    tags: Option<BTreeMap<String, String>>,
    properties: Value,
}

/// What follows `/KIND/` in a resource's ID.
fn named<'a>(id: &'a str, kind: &str) -> Option<&'a str> {
    let parts: Vec<_> = id.split('/').skip(1).collect();
    parts.chunks_exact(2).find(|pair| pair[0].eq_ignore_ascii_case(kind)).map(|pair| pair[1])
}

fn id_at<'a>(value: &'a Value, pointer: &str) -> &'a str {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

fn list_at<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

pub fn network_facts(interface: &Value) -> Vec<String> {
    let group = id_at(interface, "/properties/networkSecurityGroup/id");
    let group = named(group, "resourceGroups").zip(named(group, "networkSecurityGroups"));
    let mut facts = Vec::from_iter(group.map(|(owner, name)| format!("network-security-group:{owner}:{name}")));
    for configuration in list_at(interface, "/properties/ipConfigurations") {
        let subnet = id_at(configuration, "/properties/subnet/id");
        if let Some((network, subnet)) = named(subnet, "virtualNetworks").zip(named(subnet, "subnets")) {
            facts.extend([format!("virtual-network:{network}"), format!("virtual-network-subnet:{network}:{subnet}")]);
        }
    }
    facts
}

impl Inventory {
    pub fn new(options: &InventoryOptions, tenant: &Guid, client: Client) -> anyhow::Result<Self> {
        let inventory = Self {
            options: options.clone(),
            tenant: tenant.clone(),
            url: web::url_or(&options.url, "https://management.azure.com"),
            client,
            metadata: Metadata::at(options.metadata_url.as_deref())?,
            token: AccessToken::default(),
            allowance: Allowance::default(),
            graph_quota: Quota::default(),
            network_quota: Quota::default(),
            likely_place: AtomicUsize::new(0),
        };
        inventory.token_request().map(drop)?;
        Ok(inventory)
    }

    /// The files are read each time, since something else renews them.
    fn token_request(&self) -> anyhow::Result<RequestBuilder> {
        let InventoryOptions { client_id, client_secret_file, federated_token_file, login_url, .. } = &self.options;
        let read = |path| files::read_text(path).map(|text| text.trim().to_owned());
        let mut form = match (client_id, client_secret_file, federated_token_file) {
            (_, None, None) => {
                let request = self.metadata.request(Method::GET, "/metadata/identity/oauth2/token");
                let query = [("api-version", "2018-02-01"), ("resource", &format!("{}/", self.url))];
                return Ok(request.header("Metadata", "true").query(&query).query(&[("client_id", client_id)]));
            }
            (Some(_), Some(path), None) => vec![("client_secret", read(path)?)],
            (Some(_), None, Some(path)) => vec![
                ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer".into()),
                ("client_assertion", read(path)?),
            ],
            _ => bail!("client_secret_file and federated_token_file each need client_id, and don't go together"),
        };
        form.extend([("grant_type", "client_credentials".into()), ("scope", format!("{}/.default", self.url))]);
        form.extend(client_id.clone().map(|id| ("client_id", id)));
        let login = web::url_or(login_url, "https://login.microsoftonline.com");
        Ok(self.client.post(format!("{login}/{}/oauth2/v2.0/token", self.tenant.0)).form(&form))
    }

    async fn look_up(&self, subscription: &Guid, Guid(machine): &Guid) -> anyhow::Result<(Row, Vec<Value>)> {
        let token = self.token.get(|| self.token_request()).await.context("no access token")?;
        let graph = format!("{}/providers/Microsoft.ResourceGraph/resources?api-version=2022-10-01", self.url);
        let likely = self.likely_place.load(Relaxed);
        for place in [likely, 1 - likely] {
            let (table, kind) = PLACES[place];
            let query = format!(
                "{table} | where type =~ '{kind}' and properties.vmId =~ '{machine}' \
                 | project id, name, location, resourceGroup, tenantId, tags, properties"
            );
            let body = json!({ "subscriptions": [subscription.0], "query": query });
            let Rows { mut data } =
                self.graph_quota.json(self.client.post(&graph).bearer_auth(&token).json(&body)).await?;
            let Some(row) = data.pop() else { continue };
            self.likely_place.store(place, Relaxed);
            let mut interfaces = Vec::new();
            for interface in list_at(&row.properties, "/networkProfile/networkInterfaces") {
                let id = id_at(interface, "/id").trim_start_matches('/');
                let url = format!("{}/{id}?api-version={INTERFACE_API}", self.url);
                interfaces.push(self.network_quota.json(self.client.get(url).bearer_auth(&token)).await?);
            }
            return Ok((row, interfaces));
        }
        bail!("Resource Graph does not list the machine {machine} yet, or the server may not read it")
    }

    pub async fn facts(&self, subscription: &Guid, machine: &Guid, from: IpAddr) -> Result<Vec<String>, Status> {
        self.allowance.take(from)?;
        let found = self.look_up(subscription, machine).await;
        let (row, interfaces) = found.map_err(web::unavailable("Azure Resource Manager"))?;
        if row.tenant_id != self.tenant {
            return Err(Status::permission_denied("the subscription belongs to another tenant"));
        }
        let mut facts = vec![
            format!("vm-name:{}", row.name),
            format!("vm-location:{}", row.location),
            format!("resource-group:{}", row.resource_group),
        ];
        let ids = [row.id.as_str(), id_at(&row.properties, "/virtualMachineScaleSet/id")];
        let scale_set = ids.into_iter().find_map(|id| named(id, "virtualMachineScaleSets"));
        facts.extend(scale_set.map(|name| format!("vmss-name:{name}")));
        facts.extend(interfaces.iter().flat_map(network_facts));
        for key in &self.options.tag_keys {
            // Azure takes a tag's name in any case, and keeps the one that it saw first.
            let tag = row.tags.iter().flatten().find(|(name, _)| name.to_lowercase() == key.to_lowercase());
            facts.extend(tag.map(|(_, value)| format!("vm-tag:{key}:{value}")));
        }
        // Entries that were written for SPIRE have Azure's own spelling.
        Ok(facts.into_iter().flat_map(|fact| [super::spelled(&fact), fact]).collect())
    }
}
