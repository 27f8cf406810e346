//! SQL statements that run on both SQLite and PostgreSQL.
//!
//! sqlx's `QueryBuilder` is typed for one kind of database, and the kind is known only at run time. So a [`Statement`]
//! holds SQL and values until a connection runs it. `QueryBuilder` then writes the placeholders and binds the values.

use serde::{Deserialize, Serialize};
use sqlx::{Arguments, Database, Encode, IntoArguments, QueryBuilder, Type, encode::IsNull, error::BoxDynError};

/// The most rows in one `VALUES` list.
const MAX_ROWS: usize = 64;

/// The value of one column. The store's tables have only integers and text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum SqlValue {
    Integer(i64),
    Text(Option<String>),
}

/// The values of one row, in the order of its columns.
pub type SqlRow = Vec<SqlValue>;

impl From<i64> for SqlValue {
    fn from(number: i64) -> Self {
        Self::Integer(number)
    }
}

impl From<u32> for SqlValue {
    fn from(number: u32) -> Self {
        Self::Integer(number.into())
    }
}

impl From<String> for SqlValue {
    fn from(text: String) -> Self {
        // PostgreSQL does not allow NUL in text.
        Self::Text(Some(if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text }))
    }
}

impl From<&str> for SqlValue {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Option<&str>> for SqlValue {
    fn from(text: Option<&str>) -> Self {
        text.map_or(Self::Text(None), Into::into)
    }
}

impl<DB: Database> Type<DB> for SqlValue
where
    String: Type<DB>,
{
    fn type_info() -> DB::TypeInfo {
        String::type_info()
    }
}

impl<'q, DB: Database> Encode<'q, DB> for SqlValue
where
    i64: Encode<'q, DB> + Type<DB>,
    Option<String>: Encode<'q, DB>,
{
    fn encode_by_ref(&self, buffer: &mut DB::ArgumentBuffer) -> Result<IsNull, BoxDynError> {
        match self {
            Self::Integer(number) => number.encode_by_ref(buffer),
            Self::Text(text) => text.encode_by_ref(buffer),
        }
    }

    /// Overrides `type_info` for an integer, because PostgreSQL is sent the type of each parameter.
    fn produces(&self) -> Option<DB::TypeInfo> {
        match self {
            Self::Integer(_) => Some(i64::type_info()),
            Self::Text(_) => None,
        }
    }
}

/// One SQL statement. Its text comes only from this program; every outside value is bound.
pub struct Statement {
    sql: String,
    /// The values of `$1`, `$2` and so on in `sql`.
    parameters: Vec<SqlValue>,
    /// The rest of a statement whose shape is decided at run time.
    appended: Vec<Fragment>,
}

/// One pending call to `QueryBuilder`.
enum Fragment {
    Sql(String),
    Bind(SqlValue),
    Values(Vec<SqlRow>),
}

impl Statement {
    pub fn new(sql: impl Into<String>) -> Self {
        Self { sql: sql.into(), parameters: Vec::new(), appended: Vec::new() }
    }

    /// Sets the next of `$1`, `$2` and so on. A statement uses either this method or [`Self::push_bind`].
    pub fn bind(mut self, value: impl Into<SqlValue>) -> Self {
        self.parameters.push(value.into());
        self
    }

    /// Appends `sql`, followed by a placeholder for `value`.
    pub fn push_bind(mut self, sql: &str, value: impl Into<SqlValue>) -> Self {
        self.appended.extend([Fragment::Sql(sql.to_owned()), Fragment::Bind(value.into())]);
        self
    }

    /// Statements that cover all `rows`. Each has a `VALUES` list in place of `{rows}` in `template`.
    ///
    /// The length of each list is a power of two, so that there are few distinct statements to prepare.
    pub fn for_rows<R: IntoIterator<Item = SqlValue>>(template: &str, rows: impl IntoIterator<Item = R>) -> Vec<Self> {
        let (prefix, suffix) = template.split_once("{rows}").unwrap_or((template, ""));
        let rows: Vec<SqlRow> = rows.into_iter().map(SqlRow::from_iter).collect();
        let mut remaining = rows.into_iter();
        let mut statements = Vec::new();
        while let Some(exponent) = remaining.len().min(MAX_ROWS).checked_ilog2() {
            let chunk = remaining.by_ref().take(1 << exponent).collect();
            let appended = vec![Fragment::Values(chunk), Fragment::Sql(suffix.to_owned())];
            statements.push(Self { appended, ..Self::new(prefix) });
        }
        statements
    }

    pub fn into_builder<DB: Database>(self) -> sqlx::Result<QueryBuilder<DB>>
    where
        SqlValue: for<'q> Encode<'q, DB> + Type<DB>,
        DB::Arguments: IntoArguments<DB>,
    {
        let mut arguments = DB::Arguments::default();
        for value in self.parameters {
            arguments.add(value).map_err(sqlx::Error::Encode)?;
        }
        let mut builder = QueryBuilder::with_arguments(self.sql, arguments);
        for fragment in self.appended {
            match fragment {
                Fragment::Sql(sql) => builder.push(sql),
                Fragment::Bind(value) => builder.push_bind(value),
                Fragment::Values(rows) => builder.push_values(rows, |mut tuple, row| {
                    for value in row {
                        tuple.push_bind(value);
                    }
                }),
            };
        }
        Ok(builder)
    }
}

#[cfg(test)]
mod tests {
    use sqlx::Postgres;

    use super::*;

    #[test]
    fn rows_are_split_into_statements_by_powers_of_two() {
        let rows = (0..3_i64).map(|number| [number.into(), "text".into()]);
        let statements = Statement::for_rows("INSERT INTO t {rows} ON CONFLICT DO NOTHING", rows);
        let sql = |statement: Statement| statement.into_builder::<Postgres>().unwrap().into_string();
        assert_eq!(
            statements.into_iter().map(sql).collect::<Vec<_>>(),
            [
                "INSERT INTO t VALUES ($1, $2), ($3, $4) ON CONFLICT DO NOTHING",
                "INSERT INTO t VALUES ($1, $2) ON CONFLICT DO NOTHING",
            ]
        );
    }
}
