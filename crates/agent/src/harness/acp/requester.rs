//! The party that makes requests of a harness: a turn, or the code that prepares a spare sandbox.

use crate::error::Error;
use crate::turn::{ProcessCursor, Turn};

pub trait Requester {
    /// The cursor of the harness's process.
    fn process(&mut self) -> &mut ProcessCursor;

    /// Returns when the requester may have been cancelled. Cancel-safe.
    async fn signalled(&mut self);

    async fn is_cancelled(&self) -> Result<bool, Error>;

    /// Tells the user of something that the harness has done wrong.
    async fn warn_user(&mut self, warning: String) -> Result<(), Error>;
}

impl Requester for Turn<'_> {
    fn process(&mut self) -> &mut ProcessCursor {
        self.cursor.process.get_or_insert_default()
    }

    async fn signalled(&mut self) {
        Turn::signalled(self).await
    }

    async fn is_cancelled(&self) -> Result<bool, Error> {
        Turn::is_cancelled(self).await
    }

    async fn warn_user(&mut self, warning: String) -> Result<(), Error> {
        self.notice(warning);
        self.commit().await
    }
}
