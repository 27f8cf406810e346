//! The route of the inventory.

use std::time::Duration;

use actix_web::{
    Error, HttpResponse,
    http::{StatusCode, header::ContentType},
    web::{self, Query},
};
use serde::Deserialize;
use tokio::time::timeout;

use crate::{
    actors::leader_state::LeaderTerm,
    api::inventory::Inventory,
    domain::types::selector::Selector,
    http::{
        auth::Viewer,
        error::{ErrorBody, json_error},
    },
    inventory::EarlierInventory,
};

/// A request makes the leader read the clusters only if its last reading is older than this.
const MAX_AGE: Duration = Duration::from_mins(5);
/// How long a request waits for the first reading.
const MAX_WAIT: Duration = Duration::from_secs(10);

/// The options of an inventory request.
#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct InventoryQuery {
    /// A label selector for the clusters.
    #[serde(default)]
    selector: String,
    /// `json` or `csv`.
    #[serde(default)]
    #[param(value_type = String)]
    format: InventoryFormat,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum InventoryFormat {
    #[default]
    Json,
    Csv,
}

/// Returns what runs where: Kubernetes, kubelets, workloads, Helm releases and operators' objects.
///
/// If the leader's last reading is over 5 minutes old, it reads the clusters again. While `refreshing` is true, some
/// clusters have their earlier inventory.
#[utoipa::path(
    get, path = "/inventory",
    params(InventoryQuery),
    responses((status = OK, body = Inventory), (status = "default", body = ErrorBody))
)]
pub async fn inventory(Query(query): Query<InventoryQuery>, viewer: Viewer) -> Result<HttpResponse, Error> {
    let selector = if query.selector.trim().is_empty() { Ok(Selector::default()) } else { query.selector.parse() };
    let selector = selector.map_err(|error| json_error(StatusCode::BAD_REQUEST, format!("selector: {error}")))?;
    // The inventory has every team's workloads.
    if let Some(caller) =
        viewer.caller.as_ref().filter(|caller| caller.grants.iter().all(|grant| grant.rollouts.is_some()))
    {
        let message = format!("{} has no grant without `rollouts`, which the inventory needs", caller.title());
        return Err(json_error(StatusCode::FORBIDDEN, message));
    }
    let (refreshing, warnings) = match viewer.term() {
        Some(term) => refresh_if_old(term).await,
        None => (false, vec!["this replica is a standby, so it shows what the leader has last read".to_owned()]),
    };
    let fleet = viewer.fleet().await?;
    let scope = viewer.scope_in(&fleet);
    let records = viewer.with_store(async |store| store.inventory().await).await?;
    let render = move || {
        let mut stored = EarlierInventory::default();
        stored.add(records);
        let selected = fleet
            .clusters
            .iter()
            .filter(|cluster| selector.matches(&cluster.labels) && scope.sees_all_of(&cluster.name));
        let clusters = selected.map(|cluster| stored.take(cluster)).collect();
        let inventory = Inventory { refreshing, warnings, ..Inventory::new(clusters) };
        Ok::<_, std::io::Error>(match query.format {
            InventoryFormat::Json => (ContentType::json().to_string(), serde_json::to_vec(&inventory)?),
            InventoryFormat::Csv => ("text/csv; charset=utf-8".to_owned(), inventory.write_csv(Vec::new())?),
        })
    };
    let (content_type, body) = web::block(render).await??;
    Ok(HttpResponse::Ok().content_type(content_type).body(body))
}

/// Returns whether the clusters are still being read, and the warnings of the last reading.
async fn refresh_if_old(LeaderTerm { inventory_request, mut inventory, .. }: LeaderTerm) -> (bool, Vec<String>) {
    let finished_at = inventory.borrow().finished_at;
    let is_old = finished_at.is_none_or(|at| at.elapsed() >= MAX_AGE);
    if is_old && !inventory.borrow().is_running {
        inventory_request.notify_one();
    }
    let is_refreshing =
        is_old && timeout(MAX_WAIT, inventory.wait_for(|progress| progress.finished_at != finished_at)).await.is_err();
    (is_refreshing, inventory.borrow().warnings.clone())
}
