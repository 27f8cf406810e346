//! The people who are signed in. Any replica may write these rows, and an export leaves them out.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Store, StoreError, statement::Statement};
use crate::domain::run::Person;

/// One sign-in of one person. It holds no token of the provider.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SignIn {
    pub name: String,
    pub subject: String,
    pub person: Person,
    /// The claims that the grants asked for when the person signed in.
    pub claims: BTreeMap<String, Value>,
    pub expires_at: Timestamp,
}

impl Store {
    /// Also deletes the sign-ins that have expired.
    pub async fn add_sign_in(&mut self, id: &str, sign_in: &SignIn, now: Timestamp) -> Result<(), StoreError> {
        let delete = Statement::new("DELETE FROM sign_ins WHERE expires < $1").bind(now.as_millisecond());
        self.database.execute(delete).await?;
        let insert = Statement::new("INSERT INTO sign_ins VALUES ($1, $2, $3)").bind(id);
        let insert = insert.bind(sign_in.expires_at.as_millisecond()).bind(serde_json::to_string(sign_in)?);
        self.database.execute(insert).await?;
        Ok(())
    }

    /// `None` if the sign-in has expired or been revoked.
    pub async fn sign_in(&mut self, id: &str, now: Timestamp) -> Result<Option<SignIn>, StoreError> {
        let select = Statement::new("SELECT body FROM sign_ins WHERE id = $1 AND expires > $2");
        let body: Option<String> = self.database.fetch_scalar(select.bind(id).bind(now.as_millisecond())).await?;
        Ok(body.map(|body| serde_json::from_str(&body)).transpose()?)
    }

    pub async fn delete_sign_in(&mut self, id: &str) -> Result<(), StoreError> {
        self.database.execute(Statement::new("DELETE FROM sign_ins WHERE id = $1").bind(id)).await?;
        Ok(())
    }

    /// Deletes every sign-in of the person with this name or subject, and returns how many there were.
    pub async fn delete_sign_ins_of(&mut self, name_or_subject: &str) -> Result<usize, StoreError> {
        let rows: Vec<(String, String)> =
            self.database.fetch_all(Statement::new("SELECT id, body FROM sign_ins")).await?;
        let sign_ins = rows.iter().map(|(id, body)| Ok((id, serde_json::from_str::<SignIn>(body)?)));
        let sign_ins = sign_ins.collect::<Result<Vec<_>, StoreError>>()?;
        // A person may have signed in under an earlier name too.
        let named = sign_ins.iter().filter(|(_, own)| own.name == name_or_subject || own.subject == name_or_subject);
        let subjects: Vec<_> = named.map(|(_, own)| &own.subject).collect();
        let mut count = 0;
        for (id, _) in sign_ins.iter().filter(|(_, own)| subjects.contains(&&own.subject)) {
            self.delete_sign_in(id).await?;
            count += 1;
        }
        Ok(count)
    }
}
