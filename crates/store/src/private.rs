//! Sealed records of a user's or of one of their end users', each with a kind and a name.

use dormouse_base::now;
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Error, Named, Result, Store, to_json};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Whose {
    pub owner: String,
    pub end_user: Option<String>,
}

impl Whose {
    fn end_user(&self) -> &str {
        self.end_user.as_deref().unwrap_or_default()
    }

    fn place(&self, kind: &str, name: &str) -> String {
        format!("{}\0{kind}\0{name}", self.end_user())
    }
}

pub struct Change {
    kind: &'static str,
    name: String,
    value: Option<SecretString>,
}

impl Change {
    pub fn put(kind: &'static str, name: &str, value: &impl Serialize) -> Result<Self> {
        Ok(Self {
            kind,
            name: name.into(),
            value: Some(to_json(value)?.into()),
        })
    }

    pub fn remove(kind: &'static str, name: &str) -> Self {
        Self {
            kind,
            name: name.into(),
            value: None,
        }
    }
}

impl Store {
    fn open_private<T: DeserializeOwned>(
        &self,
        whose: &Whose,
        kind: &str,
        row: &SqliteRow,
    ) -> Result<Named<T>> {
        let name: String = row.try_get("name")?;
        let json = self.sealer.unseal(
            &whose.owner,
            &whose.place(kind, &name),
            row.try_get("sealed")?,
        );
        // A parser's complaint could quote the value.
        let spec = json
            .ok()
            .and_then(|json| serde_json::from_str(json.expose_secret()).ok());
        let spec = spec.ok_or_else(|| Error::Unseal(format!("{kind} {name}")))?;
        Ok(Named {
            name,
            spec,
            created_at: row.try_get("saved_at")?,
        })
    }

    pub async fn private<T: DeserializeOwned>(
        &self,
        whose: &Whose,
        kind: &str,
        name: &str,
    ) -> Result<Option<T>> {
        let query = sqlx::query(
            "SELECT * FROM private_records WHERE owner = $1 AND end_user = $2 AND kind = $3 AND name = $4",
        );
        let row = query
            .bind(&whose.owner)
            .bind(whose.end_user())
            .bind(kind)
            .bind(name)
            .fetch_optional(&self.readers);
        row.await?
            .map(|row| Ok(self.open_private(whose, kind, &row)?.spec))
            .transpose()
    }

    pub async fn privates<T: DeserializeOwned>(
        &self,
        whose: &Whose,
        kind: &str,
    ) -> Result<Vec<Named<T>>> {
        let query = sqlx::query(
            "SELECT * FROM private_records WHERE owner = $1 AND end_user = $2 AND kind = $3 ORDER BY name",
        );
        let rows = query
            .bind(&whose.owner)
            .bind(whose.end_user())
            .bind(kind)
            .fetch_all(&self.readers)
            .await?;
        rows.iter()
            .map(|row| self.open_private(whose, kind, row))
            .collect()
    }

    /// For a kind whose names are random.
    pub async fn holder_of_private(&self, kind: &str, name: &str) -> Result<Option<Whose>> {
        let query = sqlx::query_as(
            "SELECT owner, end_user FROM private_records WHERE kind = $1 AND name = $2",
        );
        let row: Option<(String, String)> = query
            .bind(kind)
            .bind(name)
            .fetch_optional(&self.readers)
            .await?;
        Ok(row.map(|(owner, end_user)| Whose {
            owner,
            end_user: Some(end_user).filter(|id| !id.is_empty()),
        }))
    }

    pub async fn end_users_with_privates(&self, owner: &str) -> Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "SELECT DISTINCT end_user FROM private_records WHERE owner = $1 AND end_user <> ''",
        );
        Ok(query.bind(owner).fetch_all(&self.readers).await?)
    }

    /// All of them or none.
    pub async fn change_privates(
        &self,
        whose: &Whose,
        changes: impl IntoIterator<Item = Change>,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        for Change { kind, name, value } in changes {
            let query = sqlx::query(match value {
                Some(_) => {
                    "INSERT INTO private_records VALUES ($1, $2, $3, $4, $5, $6)
                     ON CONFLICT (owner, end_user, kind, name) DO UPDATE SET saved_at = $5, sealed = $6"
                }
                None => "DELETE FROM private_records WHERE owner = $1 AND end_user = $2 AND kind = $3 AND name = $4",
            });
            let mut query = query
                .bind(&whose.owner)
                .bind(whose.end_user())
                .bind(kind)
                .bind(&name);
            if let Some(value) = value {
                query = query.bind(now()).bind(self.sealer.seal(
                    &whose.owner,
                    &whose.place(kind, &name),
                    &value,
                ));
            }
            query.execute(&mut *tx.0).await?;
        }
        tx.commit().await
    }

    pub async fn erase_privates(&self, whose: &Whose) -> Result<()> {
        let query = sqlx::query("DELETE FROM private_records WHERE owner = $1 AND end_user = $2");
        Ok(query
            .bind(&whose.owner)
            .bind(whose.end_user())
            .execute(&self.writer)
            .await
            .map(drop)?)
    }
}
