//! What a list of chats shows of each: its title, what was said last, and whether that has been read.

use dormouse_base::{ChatId, now};
use serde::Serialize;

use crate::{Result, Store, Transaction, to_json};

impl Store {
    pub async fn set_chat_title(&self, id: &str, title: &str) -> Result<()> {
        sqlx::query("UPDATE chats SET title = $2 WHERE id = $1")
            .bind(id)
            .bind(title)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    /// The mark never moves back, nor past the newest event.
    pub async fn mark_chat_read(&self, id: &str, seq: i64) -> Result<()> {
        let sql = "UPDATE chats SET read_seq = CASE WHEN $2 < last_seq THEN $2 ELSE last_seq END WHERE id = $1 AND read_seq < $2";
        sqlx::query(sql)
            .bind(id)
            .bind(seq)
            .execute(&self.writer)
            .await?;
        Ok(())
    }

    pub async fn mark_chat_told(&self, id: &str, seq: i64) -> Result<()> {
        let query = sqlx::query("UPDATE chats SET told_seq = $2 WHERE id = $1 AND told_seq < $2");
        query.bind(id).bind(seq).execute(&self.writer).await?;
        Ok(())
    }

    /// The ids of every user's chats with news that has been neither read nor pushed.
    pub async fn chats_with_untold_news(&self) -> Result<Vec<ChatId>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM chats WHERE news_seq > read_seq AND news_seq > told_seq",
        );
        Ok(query.fetch_all(&self.readers).await?)
    }
}

impl Transaction {
    /// It belongs to the newest event. If it is no news, the owner has just acted in the chat, and so has read it.
    pub async fn set_chat_latest(
        &mut self,
        id: &str,
        latest: &impl Serialize,
        is_news: bool,
    ) -> Result<()> {
        let query = sqlx::query(match is_news {
            true => {
                "UPDATE chats SET latest = $2, updated_at = $3, news_seq = last_seq WHERE id = $1"
            }
            false => {
                "UPDATE chats SET latest = $2, updated_at = $3, read_seq = last_seq WHERE id = $1"
            }
        });
        query
            .bind(id)
            .bind(to_json(latest)?)
            .bind(now())
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }

    /// It is no news, and leaves unread what is.
    pub async fn set_chat_latest_quietly(
        &mut self,
        id: &str,
        latest: &impl Serialize,
    ) -> Result<()> {
        let query = sqlx::query("UPDATE chats SET latest = $2, updated_at = $3 WHERE id = $1");
        query
            .bind(id)
            .bind(to_json(latest)?)
            .bind(now())
            .execute(&mut *self.0)
            .await?;
        Ok(())
    }

    pub async fn title_chat_if_untitled(&mut self, id: &str, title: &str) -> Result<()> {
        let query = sqlx::query("UPDATE chats SET title = $2 WHERE id = $1 AND title IS NULL");
        query.bind(id).bind(title).execute(&mut *self.0).await?;
        Ok(())
    }
}
