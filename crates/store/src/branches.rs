//! Which chats may push to which branch at a forge. A chat's rows are deleted with it.

use dormouse_base::{ChatId, SandboxId};

use crate::{Result, Store, Transaction};

#[derive(Debug, Clone)]
pub struct BranchRow {
    pub name: String,
    /// The sandbox of the chat that has the branch. The id is empty until the chat's first message.
    pub sandbox: SandboxId,
}

impl Store {
    /// Returns the branches of every user's chats, since two users can work on one repository.
    pub async fn branches(&self, repository: &str) -> Result<Vec<BranchRow>> {
        let sql = "SELECT DISTINCT branches.name, chats.sandbox
            FROM branches JOIN chats ON chats.id = branches.chat
            WHERE branches.repository = $1";
        let rows: Vec<(String, SandboxId)> = sqlx::query_as(sql)
            .bind(repository)
            .fetch_all(&self.readers)
            .await?;
        let branches = rows
            .into_iter()
            .map(|(name, sandbox)| BranchRow { name, sandbox });
        Ok(branches.collect())
    }
}

impl Transaction {
    /// Lets a chat push to a branch. `repository` is `host/owner/name`, in lower case.
    pub async fn add_branch(&mut self, repository: &str, name: &str, chat: &ChatId) -> Result<()> {
        sqlx::query("INSERT INTO branches VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
            .bind(repository)
            .bind(name)
            .bind(chat)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Gives a chat the branches of all the chats in a sandbox.
    pub async fn share_branches(&mut self, sandbox: &SandboxId, chat: &ChatId) -> Result<()> {
        let sql = "INSERT INTO branches
            SELECT DISTINCT branches.repository, branches.name, $2 FROM branches
            JOIN chats ON chats.id = branches.chat
            WHERE chats.sandbox = $1
            ON CONFLICT DO NOTHING";
        sqlx::query(sql)
            .bind(sandbox)
            .bind(chat)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use dormouse_base::UserId;

    use serde_json::json;

    use super::*;
    use crate::migrate::STEPS;

    /// Adds a chat in a sandbox of the same name, whose agent has moved to the branch `moved_to`.
    async fn add_old_chat(tx: &mut Transaction, owner: &UserId, chat: &str, moved_to: &str) {
        let fence = json!({"repository": "Ada/App", "git": {"host": "git.test"}});
        let spec = json!({"checkout": {"branch": format!("dormouse/{chat}"), "fence": fence}});
        let sql = "INSERT INTO chats
            (id, owner, agent, sandbox, spec, cursor, last_seq, created_at, updated_at)
            VALUES ($1, $2, 'shell', $1, $3, '{}', 0, 0, 0)";
        sqlx::query(sql)
            .bind(chat)
            .bind(owner)
            .bind(spec.to_string())
            .execute(&mut *tx.inner)
            .await
            .unwrap();

        let watch = json!({"branch": moved_to});
        let sql = "INSERT INTO triggers (id, owner, chat, kind, spec, created_at)
            VALUES ($1, $2, $1, 'pull', $3, 0)";
        sqlx::query(sql)
            .bind(chat)
            .bind(owner)
            .bind(watch.to_string())
            .execute(&mut *tx.inner)
            .await
            .unwrap();
    }

    #[tokio::test]
    async fn chats_from_before_branches_had_owners_keep_theirs() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let owner = store.operator().await.unwrap().id;
        let mut tx = store.begin().await.unwrap();
        sqlx::query("DROP TABLE branches")
            .execute(&mut *tx.inner)
            .await
            .unwrap();
        add_old_chat(&mut tx, &owner, "a", "dormouse/fix").await;
        add_old_chat(&mut tx, &owner, "b", "dormouse/fix").await;
        add_old_chat(&mut tx, &owner, "c", "dormouse/a").await;

        let step = STEPS
            .iter()
            .find(|step| step.contains("CREATE TABLE branches"))
            .unwrap();
        sqlx::raw_sql(*step).execute(&mut *tx.inner).await.unwrap();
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
