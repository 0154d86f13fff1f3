//! Keys and paired devices as one tree: a device descends from the key or device that made its
//! pairing code.
//!
//! Invariant: the transaction that deletes a credential also deletes every row that was obtained
//! with it, and pauses the schedules that came from it.

use dormouse_base::{ChatId, CredentialId, TriggerId, UserId};

use crate::{Result, Store, Transaction};

/// The kind of the sealed records that are open links to the vault. A stored format.
pub const VAULT_LINK: &str = "vault link";

#[derive(Debug, Clone)]
pub struct CredentialRow {
    pub id: CredentialId,
    pub owner: UserId,
    /// The credential that paired this device. A key has none.
    pub issuer: Option<CredentialId>,
}

/// Defines `valid`, which holds every key and every device that descends from one.
macro_rules! with_valid_credentials {
    ($statement:literal) => {
        concat!(
            "WITH RECURSIVE valid (id, owner, issuer, depth) AS (
                SELECT id, owner, CAST(NULL AS TEXT), 0 FROM keys
                UNION ALL
                SELECT devices.id, devices.owner, devices.issuer, valid.depth + 1
                FROM devices JOIN valid ON devices.issuer = valid.id
            ) ",
            $statement
        )
    };
}

impl Store {
    /// Returns every user's credentials, each one after its issuer.
    pub async fn all_credentials(&self) -> Result<Vec<CredentialRow>> {
        let sql = with_valid_credentials!("SELECT id, owner, issuer FROM valid ORDER BY depth");
        let rows: Vec<(CredentialId, UserId, Option<CredentialId>)> =
            sqlx::query_as(sql).fetch_all(&self.readers).await?;
        let credentials =
            rows.into_iter()
                .map(|(id, owner, issuer)| CredentialRow { id, owner, issuer });
        Ok(credentials.collect())
    }

    /// Records which credential is directing a chat. That credential is the issuer of the
    /// schedules that are added next, even of those that the chat's agent adds.
    pub async fn set_chat_sender(&self, chat: &ChatId, sender: &CredentialId) -> Result<()> {
        let sql = "INSERT INTO chat_senders
            SELECT id, owner, $2 FROM chats
            WHERE id = $1
            ON CONFLICT (chat) DO UPDATE SET sender = excluded.sender
            WHERE chat_senders.sender != excluded.sender";
        sqlx::query(sql)
            .bind(chat)
            .bind(sender)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// Records which credential is shown a webhook's secret, so that the two are deleted together.
    pub async fn set_webhook_issuer(
        &self,
        owner: &UserId,
        webhook: &TriggerId,
        issuer: &CredentialId,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        sqlx::query("INSERT INTO webhook_issuers VALUES ($1, $2, $3)")
            .bind(webhook)
            .bind(owner)
            .bind(issuer)
            .execute(&mut *tx.inner)
            .await?;
        // The issuer may have been revoked while its request was under way.
        tx.remove_revoked().await?;
        tx.commit().await
    }
}

impl Transaction {
    /// Deletes all of the owner's open vault links. They are sent to chats, where any key or
    /// device may have read them.
    pub(crate) async fn remove_vault_links(&mut self, owner: &UserId) -> Result<()> {
        sqlx::query("DELETE FROM private_records WHERE owner = $1 AND kind = $2")
            .bind(owner)
            .bind(VAULT_LINK)
            .execute(&mut *self.inner)
            .await?;
        Ok(())
    }

    /// Deletes the devices, preview links and webhooks whose issuer no longer exists, and pauses
    /// such schedules.
    pub(crate) async fn remove_revoked(&mut self) -> Result<()> {
        let devices =
            with_valid_credentials!("DELETE FROM devices WHERE id NOT IN (SELECT id FROM valid)");
        let preview_links = with_valid_credentials!(
            "DELETE FROM preview_links WHERE issuer NOT IN (SELECT id FROM valid)"
        );
        let webhooks = with_valid_credentials!(
            "DELETE FROM triggers WHERE id IN
            (SELECT webhook FROM webhook_issuers WHERE issuer NOT IN (SELECT id FROM valid))"
        );
        for sql in [devices, preview_links, webhooks] {
            sqlx::query(sql).execute(&mut *self.inner).await?;
        }
        self.pause_revoked_schedules().await
    }

    /// Pauses the schedules whose issuer or visitor no longer exists. Other kinds of trigger have
    /// neither.
    pub(crate) async fn pause_revoked_schedules(&mut self) -> Result<()> {
        let sql = with_valid_credentials!(
            "UPDATE triggers SET paused = 1, notice_due = 1
            WHERE paused = 0 AND issuer IS NOT NULL
            AND (issuer NOT IN (SELECT id FROM valid) OR visitor NOT IN (SELECT id FROM valid))"
        );
        sqlx::query(sql).execute(&mut *self.inner).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use dormouse_base::DeviceId;

    use super::*;
    use crate::key_id;
    use crate::migrate::STEPS;
    use crate::users::hash;

    async fn pair(
        store: &Store,
        owner: &UserId,
        issuer: &CredentialId,
        name: &str,
    ) -> CredentialId {
        let added = store.add_device(owner, issuer, name).await.unwrap();
        let (device, _cookie) = added.unwrap();
        CredentialId::from(&device.id)
    }

    async fn device_names(store: &Store, owner: &UserId) -> Vec<String> {
        let devices = store.devices(owner).await.unwrap();
        devices.into_iter().map(|device| device.name).collect()
    }

    #[tokio::test]
    async fn signing_a_device_out_removes_only_its_descendants() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).await.unwrap();
        let (ada, key) = store.add_user("ada").await.unwrap();
        pair(&store, &ada.id, &key_id(&key), "laptop").await;
        let phone = pair(&store, &ada.id, &key_id(&key), "phone").await;
        let child = pair(&store, &ada.id, &phone, "child").await;
        pair(&store, &ada.id, &child, "grandchild").await;

        let phone = DeviceId::from(phone.as_str());
        assert!(store.remove_device(&ada.id, &phone).await.unwrap());

        assert_eq!(device_names(&store, &ada.id).await, ["laptop"]);
        let late = store.add_device(&ada.id, &child, "late").await.unwrap();
        assert!(late.is_none());
    }

    #[tokio::test]
    async fn a_device_from_before_issuers_were_recorded_lasts_as_long_as_its_key() {
        let folder = tempfile::tempdir().unwrap();
        let old = Store::open_with(folder.path(), &STEPS[..9]).await.unwrap();
        let rows = "INSERT INTO users (id, name, operator, created_at) VALUES ('u1', 'ada', 0, 1);
            INSERT INTO devices VALUES ('d1', 'u1', 'h1', 'of a revoked key', NULL, 10, 10);
            INSERT INTO devices VALUES ('d2', 'u1', 'h2', 'phone', NULL, 30, 30)";
        sqlx::raw_sql(rows).execute(&old.writer).await.unwrap();
        sqlx::query("INSERT INTO keys VALUES ($1, 'u1', 20)")
            .bind(hash("e2b_00"))
            .execute(&old.writer)
            .await
            .unwrap();
        old.close().await;

        let store = Store::open(folder.path()).await.unwrap();
        let ada = UserId::from("u1");
        assert_eq!(device_names(&store, &ada).await, ["phone"]);
        let credentials = store.all_credentials().await.unwrap();
        assert_eq!(credentials[1].issuer, Some(key_id("e2b_00")));

        store.replace_key(&ada).await.unwrap();
        assert!(device_names(&store, &ada).await.is_empty());
    }
}
