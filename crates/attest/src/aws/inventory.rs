//! What EC2 and IAM say of an instance: that it runs, on its own disk, and its tags, groups and roles.

use std::collections::HashMap;

use anyhow::{Context, anyhow};
use bonafide_aws::{Aws, Service};
use serde::Deserialize;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};
use tokio::sync::Mutex;
use tonic::Status;

use super::server::{Document, Options};
use crate::web;

/// As in SPIRE. The first network interface can't be detached, so its time is that of the launch.
const MAX_SECONDS_BETWEEN_ATTACHMENTS: i64 = 60;

#[derive(Deserialize)]
struct Set<T> {
    #[serde(default = "Vec::new", alias = "member")]
    item: Vec<T>,
}

fn members<T>(set: &Option<Set<T>>) -> &[T] {
    set.as_ref().map_or(&[], |set| &set.item)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    reservation_set: Option<Set<Reservation>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    owner_id: String,
    instances_set: Set<Instance>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    instance_id: String,
    instance_state: State,
    root_device_type: Option<String>,
    root_device_name: Option<String>,
    block_device_mapping: Option<Set<Disk>>,
    network_interface_set: Option<Set<Interface>>,
    tag_set: Option<Set<Tag>>,
    group_set: Option<Set<Group>>,
    iam_instance_profile: Option<Named>,
}

#[derive(Deserialize)]
struct State {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Disk {
    device_name: String,
    ebs: Option<Attachment>,
}

#[derive(Deserialize)]
struct Interface {
    attachment: Option<Attachment>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attachment {
    attach_time: Option<String>,
    device_index: Option<u32>,
    network_card_index: Option<u32>,
}

#[derive(Deserialize)]
struct Tag {
    key: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    group_id: String,
    group_name: String,
}

#[derive(Deserialize)]
struct Named {
    #[serde(alias = "Arn")]
    arn: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProfileAnswer {
    get_instance_profile_result: ProfileResult,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProfileResult {
    instance_profile: Profile,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Profile {
    roles: Option<Set<Named>>,
}

impl Attachment {
    fn time(&self) -> Option<OffsetDateTime> {
        OffsetDateTime::parse(self.attach_time.as_ref()?, &Rfc3339).ok()
    }
}

impl Instance {
    /// A root volume that was attached later may have been written elsewhere.
    pub fn has_first_root_volume(&self) -> bool {
        let mut interfaces = members(&self.network_interface_set).iter().filter_map(|one| one.attachment.as_ref());
        let first = interfaces.find(|one| one.device_index == Some(0) && one.network_card_index.unwrap_or(0) == 0);
        let mut disks = members(&self.block_device_mapping).iter();
        let root = disks.find(|disk| Some(&disk.device_name) == self.root_device_name.as_ref());
        let times = first.and_then(Attachment::time).zip(root.and_then(|root| root.ebs.as_ref()?.time()));
        self.root_device_type.as_deref() == Some("instance-store")
            || times.is_some_and(|(one, other)| (one - other).whole_seconds().abs() <= MAX_SECONDS_BETWEEN_ATTACHMENTS)
    }
}

pub struct Inventory {
    aws: Aws,
    options: Options,
    /// By account and region, so that credentials are kept, and no region depends on another's STS.
    assumed: Mutex<HashMap<(String, String), Aws>>,
}

impl Inventory {
    pub fn new(aws: Aws, options: Options) -> Self {
        Self { aws, options, assumed: Mutex::default() }
    }

    async fn caller_for(&self, Document { account_id, region, .. }: &Document) -> Aws {
        let Some(role) = &self.options.assume_role else { return self.aws.clone() };
        let (mut assumed, place) = (self.assumed.lock().await, (account_id.clone(), region.clone()));
        if let Some(aws) = assumed.get(&place) {
            return aws.clone();
        }
        let arn = format!("arn:{}:iam::{account_id}:role/{role}", bonafide_aws::partition_of(region));
        let aws = self.aws.assuming(&arn, Some(region)).await;
        assumed.insert(place, aws.clone());
        aws
    }

    pub async fn facts(&self, document: &Document) -> Result<Vec<String>, Status> {
        let aws = self.caller_for(document).await;
        let instance = describe(&aws, document).await.map_err(web::unavailable("EC2"))?;
        if !["pending", "running"].contains(&instance.instance_state.name.as_str()) {
            return Err(Status::permission_denied("the document's instance is not running"));
        }
        if self.options.check_root_volume && !instance.has_first_root_volume() {
            return Err(Status::permission_denied("the instance's root volume was not attached at its launch"));
        }
        let mut facts: Vec<_> =
            members(&instance.tag_set).iter().map(|Tag { key, value }| format!("tag:{key}:{value}")).collect();
        for Group { group_id, group_name } in members(&instance.group_set) {
            facts.extend([format!("sg:id:{group_id}"), format!("sg:name:{group_name}")]);
        }
        if let Some(profile) = instance.iam_instance_profile.filter(|_| self.options.role_selectors) {
            let roles = roles(&aws, &document.region, &profile.arn).await.map_err(web::unavailable("IAM"))?;
            facts.extend(members(&roles).iter().map(|role| format!("iamrole:{}", role.arn)));
        }
        Ok(facts)
    }
}

/// EC2 takes a moment to list a new instance, so one that it doesn't know is no verdict.
async fn describe(aws: &Aws, Document { account_id, region, instance_id, .. }: &Document) -> anyhow::Result<Instance> {
    let xml = aws.query(Service::EC2, Some(region), "DescribeInstances", &[("InstanceId.1", instance_id)]).await?;
    instance_in(&xml, account_id, instance_id)
}

pub fn instance_in(xml: &str, account_id: &str, instance_id: &str) -> anyhow::Result<Instance> {
    let described: Described = quick_xml::de::from_str(xml).context("its answer is malformed")?;
    let reservations = described.reservation_set.into_iter().flat_map(|set| set.item);
    let mut instances = reservations.filter(|one| one.owner_id == account_id).flat_map(|one| one.instances_set.item);
    instances.find(|one| one.instance_id == instance_id).ok_or_else(|| anyhow!("it does not list {instance_id}"))
}

async fn roles(aws: &Aws, region: &str, profile_arn: &str) -> anyhow::Result<Option<Set<Named>>> {
    // What comes between `instance-profile/` and the name is a path.
    let name = profile_arn.rsplit('/').next().unwrap_or_default();
    let xml = aws.query(Service::IAM, Some(region), "GetInstanceProfile", &[("InstanceProfileName", name)]).await?;
    let answer: ProfileAnswer = quick_xml::de::from_str(&xml).context("its answer is malformed")?;
    Ok(answer.get_instance_profile_result.instance_profile.roles)
}
