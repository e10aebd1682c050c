//! Where each service is.

use anyhow::ensure;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Service {
    /// In host names and signatures, and in capitals in `AWS_ENDPOINT_URL_*`.
    pub(crate) name: &'static str,
    /// The `Version` of a query, or the prefix of a JSON call's `X-Amz-Target`.
    pub(crate) api: &'static str,
}

impl Service {
    pub const EC2: Self = Self { name: "ec2", api: "2016-11-15" };
    pub const IAM: Self = Self { name: "iam", api: "2010-05-08" };
    pub const KMS: Self = Self { name: "kms", api: "TrentService" };
    pub const STS: Self = Self { name: "sts", api: "2011-06-15" };
}

/// Its name in ARNs, its regions' prefix, its domain, and IAM's one region.
type Partition = (&'static str, &'static str, &'static str, &'static str);

const COMMERCIAL: Partition = ("aws", "", "amazonaws.com", "us-east-1");
const OTHERS: [Partition; 7] = [
    ("aws-cn", "cn-", "amazonaws.com.cn", "cn-north-1"),
    ("aws-us-gov", "us-gov-", "amazonaws.com", "us-gov-west-1"),
    ("aws-eusc", "eusc-", "amazonaws.eu", "eusc-de-east-1"),
    ("aws-iso", "us-iso-", "c2s.ic.gov", "us-iso-east-1"),
    ("aws-iso-b", "us-isob-", "sc2s.sgov.gov", "us-isob-east-1"),
    ("aws-iso-f", "us-isof-", "csp.hci.ic.gov", "us-isof-south-1"),
    ("aws-iso-e", "eu-isoe-", "cloud.adc-e.uk", "eu-isoe-west-1"),
];

fn partition(region: &str) -> Partition {
    OTHERS.into_iter().find(|(_, prefix, ..)| region.starts_with(prefix)).unwrap_or(COMMERCIAL)
}

/// As ARNs name it.
pub fn partition_of(region: &str) -> &'static str {
    partition(region).0
}

pub fn region_in(partition: &str) -> Option<&'static str> {
    OTHERS.into_iter().chain([COMMERCIAL]).find(|(name, ..)| *name == partition).map(|(.., region)| region)
}

/// The service's URL, and the region that its requests are signed for.
pub fn standard(service: Service, region: &str, fips: bool) -> anyhow::Result<(String, &str)> {
    let is_label = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    ensure!(
        (1..=63).contains(&region.len()) && region.bytes().all(is_label),
        "{:?} is not an AWS region",
        format!("{region:.64}")
    );
    let (_, prefix, domain, iam_region) = partition(region);
    // GovCloud's plain endpoints are its FIPS ones, except for KMS.
    let variant = if fips && (prefix != "us-gov-" || service == Service::KMS) { "-fips" } else { "" };
    let (place, signed_for) = match (service == Service::IAM, prefix) {
        (true, "") => (String::new(), iam_region),
        (true, "us-gov-") => (".us-gov".into(), iam_region),
        (true, _) => (format!(".{iam_region}"), iam_region),
        (false, _) => (format!(".{region}"), region),
    };
    Ok((format!("https://{}{variant}{place}.{domain}/", service.name), signed_for))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_its_hosts() {
        for (service, region, fips, host, signed_for) in [
            (Service::KMS, "eu-west-1", false, "kms.eu-west-1.amazonaws.com", "eu-west-1"),
            (Service::KMS, "us-gov-east-1", true, "kms-fips.us-gov-east-1.amazonaws.com", "us-gov-east-1"),
            (Service::EC2, "cn-northwest-1", false, "ec2.cn-northwest-1.amazonaws.com.cn", "cn-northwest-1"),
            (Service::IAM, "eu-west-1", false, "iam.amazonaws.com", "us-east-1"),
            (Service::IAM, "us-gov-east-1", true, "iam.us-gov.amazonaws.com", "us-gov-west-1"),
            (Service::IAM, "cn-northwest-1", false, "iam.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ] {
            assert_eq!(standard(service, region, fips).unwrap(), (format!("https://{host}/"), signed_for));
        }
    }

    #[test]
    fn regions_and_arns_agree_on_the_partition() {
        for name in ["aws", "aws-cn", "aws-us-gov", "aws-eusc", "aws-iso", "aws-iso-b", "aws-iso-e", "aws-iso-f"] {
            assert_eq!(region_in(name).map(partition_of), Some(name));
        }
        assert_eq!((partition_of("us-iso-west-1"), region_in("other")), ("aws-iso", None));
    }

    #[test]
    fn a_region_names_no_other_host() {
        for region in ["", "a.test/", "a@b", "US-EAST-1"] {
            assert!(standard(Service::EC2, region, false).is_err(), "{region}");
        }
    }
}
