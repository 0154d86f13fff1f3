//! Reading and rewriting stored records in place, so that a text can be forgotten in all of them.

use serde_json::Value;

use crate::{Result, Store, Transaction, json, to_json};

/// A larger database is not rebuilt after a purge, since that takes as much RAM and holds up every writer.
const MAX_REBUILT_BYTES: i64 = 256 << 20;

/// A table whose rows have an id and a spec.
#[derive(Debug, Clone, Copy)]
pub enum Specs {
    Approvals,
    Triggers,
    EndedCalls,
}

impl Store {
    /// `scope` is a chat's id. For calls it is an end user's id, or empty for the owner's own.
    pub async fn spec_ids(&self, table: Specs, owner: &str, scope: &str) -> Result<Vec<String>> {
        let sql = match table {
            Specs::Approvals => {
                "SELECT id FROM approvals WHERE owner = $1 AND (subject = $2 OR subject LIKE $2 || '/%')"
            }
            Specs::Triggers => "SELECT id FROM triggers WHERE owner = $1 AND chat = $2",
            Specs::EndedCalls => {
                "SELECT id FROM calls WHERE owner = $1 AND COALESCE(end_user, '') = $2 AND ended_at IS NOT NULL"
            }
        };
        Ok(sqlx::query_scalar(sql)
            .bind(owner)
            .bind(scope)
            .fetch_all(&self.readers)
            .await?)
    }

    pub async fn spec(&self, table: Specs, id: &str) -> Result<Option<Value>> {
        let sql = match table {
            Specs::Approvals => "SELECT spec FROM approvals WHERE id = $1",
            Specs::Triggers => "SELECT spec FROM triggers WHERE id = $1",
            Specs::EndedCalls => "SELECT spec FROM calls WHERE id = $1",
        };
        let row = sqlx::query(sql)
            .bind(id)
            .fetch_optional(&self.readers)
            .await?;
        row.map(|row| json(&row, "spec")).transpose()
    }

    pub async fn set_spec(&self, table: Specs, id: &str, spec: &Value) -> Result<()> {
        let sql = match table {
            Specs::Approvals => "UPDATE approvals SET spec = $2 WHERE id = $1",
            Specs::Triggers => "UPDATE triggers SET spec = $2 WHERE id = $1",
            Specs::EndedCalls => "UPDATE calls SET spec = $2 WHERE id = $1",
        };
        sqlx::query(sql)
            .bind(id)
            .bind(to_json(spec)?)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Removes the traces of overwritten and deleted rows from the database's files. SQLite zeroes what it frees, so
    /// they are only in the write-ahead log, and in the gaps of pages that it has rearranged.
    ///
    /// Returns false if a long read, such as a backup's, has kept the log from being emptied.
    pub async fn purge(&self) -> Result<bool> {
        let size = sqlx::query_scalar(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
        );
        let bytes: i64 = size.fetch_one(&self.readers).await?;
        let mut rebuilt = Ok(());
        if bytes <= MAX_REBUILT_BYTES {
            rebuilt = sqlx::query("VACUUM").execute(&self.writer).await.map(drop);
        }
        let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
        let busy: i64 = checkpoint.fetch_one(&self.writer).await?;
        rebuilt?;
        Ok(busy == 0)
    }
}

impl Transaction {
    pub async fn replace_event(&mut self, chat: &str, seq: i64, body: &Value) -> Result<()> {
        let query = sqlx::query("UPDATE events SET body = $3 WHERE chat = $1 AND seq = $2");
        query
            .bind(chat)
            .bind(seq)
            .bind(to_json(body)?)
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }

    /// Unlike [`Transaction::set_chat_latest`], it leaves the chat's place in lists and its unread marks.
    pub async fn replace_chat_latest(&mut self, chat: &str, latest: &Value) -> Result<()> {
        let query = sqlx::query("UPDATE chats SET latest = $2 WHERE id = $1");
        query
            .bind(chat)
            .bind(to_json(latest)?)
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }
}
