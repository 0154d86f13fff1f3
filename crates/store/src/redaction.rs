//! Reading and rewriting stored records in place, so that a text can be forgotten in all of them.

use dormouse_base::{ChatId, UserId};
use serde_json::Value;

use crate::{Result, Store, Transaction, json, to_json};

/// A larger database is not rebuilt by a purge, since that takes as much RAM as the database's
/// size and holds up every writer.
const MAX_REBUILT_BYTES: i64 = 256 << 20;

/// A table whose rows have an id and a spec.
#[derive(Debug, Clone, Copy)]
pub enum SpecTable {
    Approvals,
    Triggers,
    EndedCalls,
}

impl Store {
    /// Lists the ids of the owner's rows within `scope`.
    ///
    /// For approvals and triggers, `scope` is a chat's id. For calls it is an end user's id, or
    /// empty for the owner's own.
    pub async fn spec_ids(
        &self,
        table: SpecTable,
        owner: &UserId,
        scope: &str,
    ) -> Result<Vec<String>> {
        let sql = match table {
            SpecTable::Approvals => {
                "SELECT id FROM approvals
                WHERE owner = $1 AND (subject = $2 OR subject LIKE $2 || '/%')"
            }
            SpecTable::Triggers => "SELECT id FROM triggers WHERE owner = $1 AND chat = $2",
            SpecTable::EndedCalls => {
                "SELECT id FROM calls
                WHERE owner = $1 AND COALESCE(end_user, '') = $2 AND ended_at IS NOT NULL"
            }
        };
        let ids = sqlx::query_scalar(sql)
            .bind(owner)
            .bind(scope)
            .fetch_all(&self.readers)
            .await?;
        Ok(ids)
    }

    /// Returns the spec of a row that [`Store::spec_ids`] has listed, unless the row is gone.
    pub async fn spec(&self, table: SpecTable, id: &str) -> Result<Option<Value>> {
        let sql = match table {
            SpecTable::Approvals => "SELECT spec FROM approvals WHERE id = $1",
            SpecTable::Triggers => "SELECT spec FROM triggers WHERE id = $1",
            SpecTable::EndedCalls => "SELECT spec FROM calls WHERE id = $1",
        };
        let row = sqlx::query(sql)
            .bind(id)
            .fetch_optional(&self.readers)
            .await?;
        row.map(|row| json(&row, "spec")).transpose()
    }

    pub async fn set_spec(&self, table: SpecTable, id: &str, spec: &Value) -> Result<()> {
        let sql = match table {
            SpecTable::Approvals => "UPDATE approvals SET spec = $2 WHERE id = $1",
            SpecTable::Triggers => "UPDATE triggers SET spec = $2 WHERE id = $1",
            SpecTable::EndedCalls => "UPDATE calls SET spec = $2 WHERE id = $1",
        };
        sqlx::query(sql)
            .bind(id)
            .bind(to_json(spec)?)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Removes the traces of overwritten and deleted rows from the database's files.
    ///
    /// SQLite zeroes what it frees, so traces are only in the write-ahead log, and in the gaps of
    /// pages that it has rearranged.
    ///
    /// Returns false if a long read, such as a backup's, has kept the log from being emptied.
    pub async fn purge(&self) -> Result<bool> {
        let bytes = self.database_bytes().await?;
        let rebuilt = if bytes <= MAX_REBUILT_BYTES {
            self.rebuild().await
        } else {
            Ok(())
        };

        // The log is emptied even if the rebuild has failed.
        let busy: i64 = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)")
            .fetch_one(&self.writer)
            .await?;
        rebuilt?;
        Ok(busy == 0)
    }

    async fn database_bytes(&self) -> Result<i64> {
        let sql = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        let bytes = sqlx::query_scalar(sql).fetch_one(&self.readers).await?;
        Ok(bytes)
    }

    async fn rebuild(&self) -> Result<()> {
        sqlx::query("VACUUM").execute(&self.writer).await?;
        Ok(())
    }
}

impl Transaction {
    pub async fn replace_event(&mut self, chat: &ChatId, seq: i64, body: &Value) -> Result<()> {
        sqlx::query("UPDATE events SET body = $3 WHERE chat = $1 AND seq = $2")
            .bind(chat)
            .bind(seq)
            .bind(to_json(body)?)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Rewrites what was said last. Unlike [`Transaction::set_chat_latest`], this changes neither
    /// the chat's place in lists nor its unread marks.
    pub async fn replace_chat_latest(&mut self, chat: &ChatId, latest: &Value) -> Result<()> {
        sqlx::query("UPDATE chats SET latest = $2 WHERE id = $1")
            .bind(chat)
            .bind(to_json(latest)?)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}
