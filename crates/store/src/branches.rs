//! Which chats may push to which branch at a forge. A chat's rows are deleted with it.

use crate::{Result, Store, Transaction};
use dormouse_base::SandboxId;

#[derive(Debug, Clone)]
pub struct BranchRow {
    pub name: String,
    /// The sandbox of the chat that has the branch. It is empty until that chat's first message.
    pub sandbox: SandboxId,
}

impl Store {
    /// The branches of every user's chats, since two users can work on one repository.
    pub async fn branches(&self, repository: &str) -> Result<Vec<BranchRow>> {
        let query = sqlx::query_as(
            "SELECT DISTINCT branches.name, chats.sandbox FROM branches JOIN chats ON chats.id = branches.chat
             WHERE branches.repository = $1",
        );
        let rows: Vec<(String, SandboxId)> =
            query.bind(repository).fetch_all(&self.readers).await?;
        Ok(rows
            .into_iter()
            .map(|(name, sandbox)| BranchRow { name, sandbox })
            .collect())
    }
}

impl Transaction {
    pub async fn add_branch(&mut self, repository: &str, name: &str, chat: &str) -> Result<()> {
        let query = sqlx::query("INSERT INTO branches VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        query
            .bind(repository)
            .bind(name)
            .bind(chat)
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }

    /// Gives a chat the branches of all the chats in a sandbox.
    pub async fn share_branches(&mut self, sandbox: &str, chat: &str) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO branches
             SELECT DISTINCT branches.repository, branches.name, $2 FROM branches JOIN chats ON chats.id = branches.chat
             WHERE chats.sandbox = $1
             ON CONFLICT DO NOTHING",
        );
        query.bind(sandbox).bind(chat).execute(&mut *self.0).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::migrate::STEPS;

    #[tokio::test]
    async fn chats_from_before_branches_had_owners_keep_theirs() {
        let folder = tempfile::tempdir().unwrap();
        let step = STEPS
            .iter()
            .position(|step| step.contains("CREATE TABLE branches"))
            .unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let owner = store.operator().await.unwrap().id;
        let mut tx = store.begin().await.unwrap();
        sqlx::query("DROP TABLE branches")
            .execute(&mut *tx.0)
            .await
            .unwrap();
        // Each chat has a sandbox of its own name, and its agent has moved to the branch beside it.
        for (chat, moved_to) in [
            ("a", "dormouse/fix"),
            ("b", "dormouse/fix"),
            ("c", "dormouse/a"),
        ] {
            let fence = json!({"repository": "Ada/App", "git": {"host": "git.test"}});
            let spec = json!({"checkout": {"branch": format!("dormouse/{chat}"), "fence": fence}});
            let insert = sqlx::query(
                "INSERT INTO chats (id, owner, agent, sandbox, spec, cursor, last_seq, created_at, updated_at)
                 VALUES ($1, $2, 'shell', $1, $3, '{}', 0, 0, 0)",
            );
            insert
                .bind(chat)
                .bind(&owner)
                .bind(spec.to_string())
                .execute(&mut *tx.0)
                .await
                .unwrap();
            let insert = sqlx::query(
                "INSERT INTO triggers (id, owner, chat, kind, spec, created_at) VALUES ($1, $2, $1, 'pull', $3, 0)",
            );
            let watch = json!({"branch": moved_to}).to_string();
            insert
                .bind(chat)
                .bind(&owner)
                .bind(watch)
                .execute(&mut *tx.0)
                .await
                .unwrap();
        }
        sqlx::raw_sql(STEPS[step])
            .execute(&mut *tx.0)
            .await
            .unwrap();
        tx.commit().await.unwrap();

        let rows = store.branches("git.test/ada/app").await.unwrap();
        let mut owned: Vec<_> = rows
            .iter()
            .map(|row| format!("{} {}", row.sandbox, row.name))
            .collect();
        owned.sort();
        assert_eq!(
            owned,
            [
                "a dormouse/a",
                "a dormouse/fix",
                "b dormouse/b",
                "c dormouse/c"
            ]
        );
    }
}
