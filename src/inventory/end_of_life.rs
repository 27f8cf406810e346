//! When a cluster's Kubernetes stops being supported by its vendor.

use std::collections::HashMap;

use futures::future::join_all;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::Deserialize;

use super::built_in_dates::{DATES, KNOWN_ON};
use crate::{
    api::inventory::ClusterInventory,
    domain::types::{version::Version, wait::one_line},
    sources::{Download, SourceCredentials, SourceError},
};

/// For each product and minor version: its end of life, and the day on which that date was known.
#[derive(Clone)]
pub struct EndOfLifeDates(HashMap<(&'static str, String), (Date, Date)>);

#[derive(Deserialize)]
struct ProductAnswer {
    result: Product,
}

#[derive(Deserialize)]
struct Product {
    releases: Vec<ProductRelease>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ProductRelease {
    name: String,
    eol_from: Option<Date>,
}

/// The product whose dates apply to a distribution. Some distributions get patches for as long as Kubernetes does.
fn product_of(distribution: &str) -> Option<&'static str> {
    match distribution {
        "kubernetes" | "k3s" | "rke2" | "k0s" | "talos" => Some("kubernetes"),
        "eks" => Some("amazon-eks"),
        "gke" => Some("google-kubernetes-engine"),
        "aks" => Some("azure-kubernetes-service"),
        "openshift" => Some("red-hat-openshift"),
        _ => None,
    }
}

impl EndOfLifeDates {
    pub fn built_in() -> Self {
        let mut dates = HashMap::new();
        for (product, releases) in DATES {
            dates.extend(releases.iter().map(|(minor, end)| ((product, (*minor).to_owned()), (*end, KNOWN_ON))));
        }
        Self(dates)
    }

    /// Reads newer dates from the products API at `url`. Returns a warning if any product keeps its earlier dates.
    pub async fn refresh(&mut self, url: &str) -> Option<String> {
        let today = Timestamp::now().to_zoned(TimeZone::UTC).date();
        let answers = join_all(DATES.map(|(product, _)| read_product(url, product))).await;
        let mut warning = None;
        for ((product, _), answer) in DATES.into_iter().zip(answers) {
            match answer {
                Ok(releases) => {
                    let dated = releases.into_iter().filter_map(|release| Some((release.name, release.eol_from?)));
                    self.0.extend(dated.map(|(minor, end)| ((product, minor), (end, today))));
                }
                Err(error) => {
                    warning =
                        Some(one_line(&format!("the end-of-life dates of {product} were not refreshed: {error}")));
                }
            }
        }
        warning
    }

    /// Sets the cluster's end of life, or leaves it unknown.
    pub fn apply(&self, cluster: &mut ClusterInventory) {
        let version =
            if cluster.distribution == "openshift" { &cluster.distribution_version } else { &cluster.kubernetes };
        let minor = version.as_deref().and_then(|version| Version::from(version).major_minor());
        let key = product_of(&cluster.distribution).zip(minor.map(|(major, minor)| format!("{major}.{minor}")));
        (cluster.end_of_life, cluster.end_of_life_known_on) = key.and_then(|key| self.0.get(&key).copied()).unzip();
    }
}

async fn read_product(url: &str, product: &str) -> Result<Vec<ProductRelease>, SourceError> {
    let credentials = SourceCredentials::default();
    let mut download = Download { accept: "application/json", max_mebibytes: 4, ..Download::new(url, &credentials)? };
    download.url.set_path(&format!("{}/{product}", download.url.path().trim_end_matches('/')));
    let body = download.get(&download.url, None).await?.body;
    let answer: ProductAnswer =
        serde_json::from_slice(&body).map_err(|_| SourceError::Malformed("a product's releases"))?;
    Ok(answer.result.releases)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_vendor_has_its_own_date_and_unknown_stays_unknown() {
        for (distribution, kubernetes, own_version, expected) in [
            ("kubernetes", "v1.34.3", None, Some("2026-10-27")),
            ("gke", "v1.34.1-gke.100", None, Some("2026-10-01")),
            ("aks", "v1.34.1", None, Some("2026-11-30")),
            ("eks", "v1.34.1-eks-abc", None, Some("2026-12-02")),
            ("openshift", "v1.33.5", Some("4.20.1"), Some("2027-04-21")),
            ("openshift", "v1.33.5", None, None),
            ("unknown", "v1.34.1+IKS", None, None),
            ("kubernetes", "v1.99.0", None, None),
        ] {
            let mut cluster = ClusterInventory {
                distribution: distribution.into(),
                kubernetes: Some(kubernetes.into()),
                distribution_version: own_version.map(String::from),
                ..ClusterInventory::never_seen("a".into())
            };
            EndOfLifeDates::built_in().apply(&mut cluster);
            assert_eq!(cluster.end_of_life.map(|date| date.to_string()).as_deref(), expected, "{distribution}");
        }
    }
}
