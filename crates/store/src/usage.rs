//! How much of the database each user takes.

use dormouse_base::{ChatId, UserId};

use crate::{Result, Store};

/// What a row takes beyond its variable part, with its entries in indexes.
const ROW_OVERHEAD: u32 = 128;

/// The tables with an `owner`, each with the length of its rows' variable part.
const BY_OWNER: &[(&str, &str)] = &[
    ("abandoned_processes", "0"),
    ("agents", "octet_length(spec)"),
    ("aliases", "octet_length(spec)"),
    ("approvals", "octet_length(spec)"),
    ("build_logs", "octet_length(spec)"),
    ("builds", "octet_length(spec)"),
    ("calls", "octet_length(spec)"),
    ("chat_senders", "0"),
    ("chats", "octet_length(spec) + octet_length(cursor)"),
    ("connections", "octet_length(spec)"),
    (
        "devices",
        "octet_length(name) + COALESCE(octet_length(push), 0)",
    ),
    ("forges", "octet_length(spec)"),
    ("harnesses", "octet_length(spec)"),
    ("holds", "0"),
    ("idempotency_records", "octet_length(sealed)"),
    ("journals", "octet_length(spec)"),
    ("keys", "0"),
    ("memories", "octet_length(spec)"),
    ("preview_links", "0"),
    ("previews", "0"),
    (
        "private_records",
        "octet_length(name) + octet_length(sealed)",
    ),
    ("repositories", "octet_length(spec)"),
    ("revocations", "0"),
    ("sandboxes", "octet_length(spec)"),
    ("sealed_values", "octet_length(sealed)"),
    ("secrets", "octet_length(spec) + octet_length(sealed)"),
    ("skills", "octet_length(spec)"),
    ("snapshots", "octet_length(spec)"),
    ("templates", "octet_length(spec)"),
    ("triggers", "octet_length(spec)"),
    ("webhook_issuers", "0"),
];

/// The tables that are indexed by their chat, each with the length of its rows' variable part.
const BY_CHAT: &[(&str, &str)] = &[
    ("branches", "octet_length(name)"),
    ("events", "octet_length(body)"),
    ("messages", "COALESCE(octet_length(idempotency_key), 0)"),
    ("steps", "octet_length(body)"),
];

/// A subquery for the bytes that a table's rows take, of those that meet `condition`.
fn sum_of_rows(table: &str, length: &str, condition: &str) -> String {
    format!("(SELECT COALESCE(SUM({length} + {ROW_OVERHEAD}), 0) FROM {table} WHERE {condition})")
}

impl Store {
    /// Estimates the bytes that the owner's rows take. The time that this needs grows with the
    /// number of rows, and not with their size.
    pub async fn bytes_of(&self, owner: &UserId) -> Result<u64> {
        let mut sums = Vec::new();
        for (table, length) in BY_OWNER {
            sums.push(sum_of_rows(table, length, "owner = $1"));
        }
        let in_owners_chats = "chat IN (SELECT id FROM chats WHERE owner = $1)";
        for (table, length) in BY_CHAT {
            sums.push(sum_of_rows(table, length, in_owners_chats));
        }

        // The statement is made of this module's constants and nothing else.
        let sql = sqlx::AssertSqlSafe(format!("SELECT {}", sums.join(" + ")));
        let bytes: i64 = sqlx::query_scalar(sql)
            .bind(owner)
            .fetch_one(&self.readers)
            .await?;
        Ok(bytes.unsigned_abs())
    }

    pub async fn chat_ids(&self, owner: &UserId) -> Result<Vec<ChatId>> {
        let chats = sqlx::query_scalar("SELECT id FROM chats WHERE owner = $1")
            .bind(owner)
            .fetch_all(&self.readers)
            .await?;
        Ok(chats)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Table;

    #[tokio::test]
    async fn every_table_of_users_rows_is_counted() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let query = sqlx::query_scalar("SELECT name FROM sqlite_schema WHERE type = 'table'");
        let mut tables: Vec<String> = query.fetch_all(&store.readers).await.unwrap();
        tables.retain(|table| {
            !BY_OWNER
                .iter()
                .chain(BY_CHAT)
                .any(|(counted, _)| counted == table)
        });
        tables.sort();
        assert_eq!(tables, ["migrations", "users"]);
    }

    #[tokio::test]
    async fn a_row_counts_only_for_its_owner() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let (ada, _) = store.add_user("ada").await.unwrap();
        let (bob, _) = store.add_user("bob").await.unwrap();
        store
            .insert(Table::Agents, &ada.id, "large", &"x".repeat(100_000))
            .await
            .unwrap();
        assert!((100_000..101_000).contains(&store.bytes_of(&ada.id).await.unwrap()));
        assert!(store.bytes_of(&bob.id).await.unwrap() < 1000);
    }
}
