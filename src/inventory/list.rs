//! Lists a kind across all namespaces, a page at a time, so that a large cluster takes little memory.

use kube::{api::ListParams, core::Request};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    api::inventory::InventoryComponent,
    domain::types::{names::Labels, wait::one_line},
    k8s::{client::Client, error::ApiError, resources::custom::nested_objects},
    schema::scalars::or_empty,
};

const PAGE_SIZE: u32 = 250;
/// A list that goes on for longer than this is taken to be endless.
const MAX_PAGES: usize = 1000;

nested_objects! {
    /// The few fields of an object's metadata that the inventory reads.
    ListedMetadata { name: String, namespace: String, labels: Labels, owner_references: Vec<ListedOwner> }
    /// An item of `ownerReferences`.
    ListedOwner { kind: String, controller: bool }
    /// The metadata of a list.
    PageMetadata { r#continue: String }
}

#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
struct Page<T> {
    #[serde(default)]
    metadata: PageMetadata,
    #[serde(deserialize_with = "or_empty")]
    items: Vec<T>,
}

impl ListedMetadata {
    pub fn component(&self, kind: &str, version: &str) -> InventoryComponent {
        InventoryComponent {
            kind: kind.to_owned(),
            namespace: one_line(&self.namespace),
            name: one_line(&self.name),
            version: one_line(version),
            ..InventoryComponent::default()
        }
    }
}

pub fn all_objects() -> ListParams {
    ListParams::default().limit(PAGE_SIZE)
}

/// Calls `visit` with each object of the list at `path`, such as `/apis/apps/v1/deployments`.
pub async fn for_each<T: DeserializeOwned>(
    client: &Client,
    path: &str,
    mut parameters: ListParams,
    mut visit: impl FnMut(T),
) -> Result<(), ApiError> {
    let plural = path.rsplit('/').next().unwrap_or_default();
    for _ in 0..MAX_PAGES {
        let request = async {
            let request = Request::new(path).list(&parameters).map_err(kube::Error::BuildRequest)?;
            client.kube().request::<Page<T>>(request).await
        };
        let Page { metadata, items } = client.call("list", plural, request).await?;
        items.into_iter().for_each(&mut visit);
        if metadata.r#continue.is_empty() {
            return Ok(());
        }
        parameters = parameters.continue_token(&metadata.r#continue);
    }
    Err(ApiError::refused(&format!("list {plural}"), format!("the list has over {MAX_PAGES} pages")))
}
