//! Questions put to a person, and their outcomes.

use dormouse_base::{ApprovalId, now};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, Transaction, json, to_json};

#[derive(Debug, Clone)]
pub struct ApprovalRow<Question, Outcome> {
    pub id: ApprovalId,
    pub question: Question,
    pub outcome: Option<Outcome>,
}

fn read<Q: DeserializeOwned, O: DeserializeOwned>(row: &SqliteRow) -> Result<ApprovalRow<Q, O>> {
    let outcome = row
        .try_get::<Option<&str>, _>("outcome")?
        .map(serde_json::from_str)
        .transpose()?;
    Ok(ApprovalRow {
        id: row.try_get("id")?,
        question: json(row, "spec")?,
        outcome,
    })
}

impl Store {
    pub async fn approval<Q: DeserializeOwned, O: DeserializeOwned>(
        &self,
        subject: &str,
        id: &str,
    ) -> Result<Option<ApprovalRow<Q, O>>> {
        let query = sqlx::query("SELECT * FROM approvals WHERE subject = $1 AND id = $2");
        query
            .bind(subject)
            .bind(id)
            .fetch_optional(&self.readers)
            .await?
            .as_ref()
            .map(read)
            .transpose()
    }

    /// Oldest first.
    pub async fn open_approvals<Q: DeserializeOwned, O: DeserializeOwned>(
        &self,
        subject: &str,
    ) -> Result<Vec<ApprovalRow<Q, O>>> {
        let query = sqlx::query(
            "SELECT * FROM approvals WHERE subject = $1 AND outcome IS NULL ORDER BY created_at",
        );
        query
            .bind(subject)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(read)
            .collect()
    }
}

impl Transaction {
    pub async fn add_approval(
        &mut self,
        id: &str,
        owner: &str,
        subject: &str,
        question: &impl Serialize,
    ) -> Result<()> {
        let query = sqlx::query("INSERT INTO approvals VALUES ($1, $2, $3, $4, NULL, $5, NULL)");
        query
            .bind(id)
            .bind(owner)
            .bind(subject)
            .bind(to_json(question)?)
            .bind(now())
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }

    /// Resolves the subject's open approvals, or just the one named. Returns the ids of those that were open.
    pub async fn resolve_approvals(
        &mut self,
        subject: &str,
        id: Option<&ApprovalId>,
        outcome: &impl Serialize,
    ) -> Result<Vec<ApprovalId>> {
        let query = sqlx::query_scalar(
            "UPDATE approvals SET outcome = $3, resolved_at = $4
             WHERE subject = $1 AND id = COALESCE($2, id) AND outcome IS NULL RETURNING id",
        );
        Ok(query
            .bind(subject)
            .bind(id)
            .bind(to_json(outcome)?)
            .bind(now())
            .fetch_all(&mut *self.0)
            .await?)
    }
}
