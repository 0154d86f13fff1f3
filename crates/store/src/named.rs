//! Records that consist of an owner, a name and a spec: templates, agents, forges and their like.

use dormouse_base::{UserId, now};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, Row};

use crate::{Result, Store, Transaction, json, to_json};

/// A table of named records. All of these have the same columns.
#[derive(Debug, Clone, Copy)]
pub enum Table {
    Templates,
    Aliases,
    Builds,
    BuildLogs,
    Harnesses,
    Agents,
    Forges,
    Repositories,
    Memories,
    Journals,
    Connections,
    Skills,
}

/// A record whose name is unique for its owner.
#[derive(Debug, Clone)]
pub struct NamedRecord<T> {
    pub name: String,
    pub spec: T,
    pub created_at: i64,
}

impl Table {
    /// Puts the table's name in place of `{table}` in a statement.
    fn sql(self, text: &'static str) -> AssertSqlSafe<String> {
        let name = match self {
            Self::Templates => "templates",
            Self::Aliases => "aliases",
            Self::Builds => "builds",
            Self::BuildLogs => "build_logs",
            Self::Harnesses => "harnesses",
            Self::Agents => "agents",
            Self::Forges => "forges",
            Self::Repositories => "repositories",
            Self::Memories => "memories",
            Self::Journals => "journals",
            Self::Connections => "connections",
            Self::Skills => "skills",
        };
        AssertSqlSafe(text.replace("{table}", name))
    }
}

fn from_row<T: DeserializeOwned>(row: &SqliteRow) -> Result<NamedRecord<T>> {
    Ok(NamedRecord {
        name: row.try_get("name")?,
        spec: json(row, "spec")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Store {
    /// Adds a record. Fails with [`crate::Error::Taken`] if the name is in use.
    pub async fn insert(
        &self,
        table: Table,
        owner: &UserId,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        tx.insert(table, owner, name, spec).await?;
        tx.commit().await
    }

    /// Adds a record, or replaces the one with this name.
    pub async fn upsert(
        &self,
        table: Table,
        owner: &UserId,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        tx.upsert(table, owner, name, spec).await?;
        tx.commit().await
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        table: Table,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<NamedRecord<T>>> {
        let sql = table.sql("SELECT * FROM {table} WHERE owner = $1 AND name = $2");
        let row = sqlx::query(sql)
            .bind(owner)
            .bind(name)
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(from_row).transpose()
    }

    /// Returns the owner's records, sorted by name.
    pub async fn list<T: DeserializeOwned>(
        &self,
        table: Table,
        owner: &UserId,
    ) -> Result<Vec<NamedRecord<T>>> {
        let sql = table.sql("SELECT * FROM {table} WHERE owner = $1 ORDER BY name");
        let rows = sqlx::query(sql)
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }

    /// Deletes a record. Returns whether it existed.
    pub async fn remove(&self, table: Table, owner: &UserId, name: &str) -> Result<bool> {
        let sql = table.sql("DELETE FROM {table} WHERE owner = $1 AND name = $2");
        let result = sqlx::query(sql)
            .bind(owner)
            .bind(name)
            .execute(&self.writer)
            .await?;
        Ok(result.rows_affected() > 0)
    }
}

impl Transaction {
    /// Adds a record. Fails with [`crate::Error::Taken`] if the name is in use.
    pub async fn insert(
        &mut self,
        table: Table,
        owner: &UserId,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<()> {
        let sql = table.sql("INSERT INTO {table} VALUES ($1, $2, $3, $4)");
        self.write_named(sql, owner, name, spec).await
    }

    /// Adds a record, or replaces the one with this name.
    pub async fn upsert(
        &mut self,
        table: Table,
        owner: &UserId,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<()> {
        let sql = table.sql(
            "INSERT INTO {table} VALUES ($1, $2, $3, $4)
             ON CONFLICT (owner, name) DO UPDATE SET spec = $3, created_at = $4",
        );
        self.write_named(sql, owner, name, spec).await
    }

    async fn write_named(
        &mut self,
        sql: AssertSqlSafe<String>,
        owner: &UserId,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<()> {
        sqlx::query(sql)
            .bind(owner)
            .bind(name)
            .bind(to_json(spec)?)
            .bind(now())
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Replaces a record's spec. Does nothing if no record has this name.
    pub async fn update(
        &mut self,
        table: Table,
        owner: &UserId,
        name: &str,
        spec: &impl Serialize,
    ) -> Result<()> {
        let sql = table.sql("UPDATE {table} SET spec = $3 WHERE owner = $1 AND name = $2");
        sqlx::query(sql)
            .bind(owner)
            .bind(name)
            .bind(to_json(spec)?)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}
