//! Questions put to a person, and their outcomes.

use dormouse_base::{ApprovalId, UserId, now};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Result, Store, Transaction, json, to_json};

#[derive(Debug, Clone)]
pub struct ApprovalRow<Question, Outcome> {
    pub id: ApprovalId,
    pub question: Question,
    /// The outcome, or `None` while the question is open.
    pub outcome: Option<Outcome>,
}

fn from_row<Q: DeserializeOwned, O: DeserializeOwned>(
    row: &SqliteRow,
) -> Result<ApprovalRow<Q, O>> {
    let outcome: Option<&str> = row.try_get("outcome")?;
    Ok(ApprovalRow {
        id: row.try_get("id")?,
        question: json(row, "spec")?,
        outcome: outcome.map(serde_json::from_str).transpose()?,
    })
}

impl Store {
    /// Finds an approval of `subject`, which is a chat's id, alone or followed by `/` and a topic.
    pub async fn approval<Q: DeserializeOwned, O: DeserializeOwned>(
        &self,
        subject: &str,
        id: &ApprovalId,
    ) -> Result<Option<ApprovalRow<Q, O>>> {
        let sql = "SELECT * FROM approvals WHERE subject = $1 AND id = $2";
        let row = sqlx::query(sql)
            .bind(subject)
            .bind(id)
            .fetch_optional(&self.readers)
            .await?;
        row.as_ref().map(from_row).transpose()
    }

    /// Returns the subject's approvals that have no outcome yet, oldest first.
    pub async fn open_approvals<Q: DeserializeOwned, O: DeserializeOwned>(
        &self,
        subject: &str,
    ) -> Result<Vec<ApprovalRow<Q, O>>> {
        let sql = "SELECT * FROM approvals
            WHERE subject = $1 AND outcome IS NULL
            ORDER BY created_at";
        let rows = sqlx::query(sql)
            .bind(subject)
            .fetch_all(&self.readers)
            .await?;
        rows.iter().map(from_row).collect()
    }
}

impl Transaction {
    pub async fn add_approval(
        &mut self,
        id: &ApprovalId,
        owner: &UserId,
        subject: &str,
        question: &impl Serialize,
    ) -> Result<()> {
        sqlx::query("INSERT INTO approvals VALUES ($1, $2, $3, $4, NULL, $5, NULL)")
            .bind(id)
            .bind(owner)
            .bind(subject)
            .bind(to_json(question)?)
            .bind(now())
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Resolves the subject's open approvals, or only the one with `id`. Returns the ids of those
    /// that were open.
    pub async fn resolve_approvals(
        &mut self,
        subject: &str,
        id: Option<&ApprovalId>,
        outcome: &impl Serialize,
    ) -> Result<Vec<ApprovalId>> {
        let sql = "UPDATE approvals SET outcome = $3, resolved_at = $4
            WHERE subject = $1 AND id = COALESCE($2, id) AND outcome IS NULL
            RETURNING id";
        let resolved = sqlx::query_scalar(sql)
            .bind(subject)
            .bind(id)
            .bind(to_json(outcome)?)
            .bind(now())
            .fetch_all(&mut *self.inner)
            .await?;
        Ok(resolved)
    }
}
