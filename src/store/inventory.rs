//! What was last seen in each cluster. The inventory is large, so it is not part of the state that is kept in memory.

use super::{
    FIRST_FORMAT_WITH_SOURCES, Store, StoreError,
    statement::{SqlRow, Statement},
};
use crate::{api::inventory::InventoryRecord, domain::types::names::ClusterName};

impl Store {
    pub async fn inventory(&mut self) -> Result<Vec<InventoryRecord>, StoreError> {
        if self.format().await? < FIRST_FORMAT_WITH_SOURCES {
            return Ok(Vec::new());
        }
        let rows: Vec<(String,)> = self.database.fetch_all(Statement::new("SELECT body FROM inventory")).await?;
        rows.into_iter().map(|(body,)| Ok(serde_json::from_str(&body)?)).collect()
    }

    pub async fn write_inventory(&mut self, records: Vec<InventoryRecord>) -> Result<(), StoreError> {
        let mut rows: Vec<SqlRow> = Vec::new();
        for record in records {
            rows.push(vec![record.inventory.name.as_str().into(), serde_json::to_string(&record)?.into()]);
        }
        let upsert = "INSERT INTO inventory {rows} ON CONFLICT (cluster) DO UPDATE SET body = excluded.body";
        self.write(Statement::for_rows(upsert, rows)).await?;
        Ok(())
    }

    pub async fn forget_inventory(&mut self, clusters: Vec<ClusterName>) -> Result<(), StoreError> {
        let rows = clusters.iter().map(|name| [name.as_str().into()]);
        self.write(Statement::for_rows("DELETE FROM inventory WHERE cluster IN ({rows})", rows)).await?;
        Ok(())
    }
}
