//! The handle on one end of the link, and the pump that moves its frames through a pipe.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::LinkError;
use crate::frame::{Decoder, Garbage};
use crate::session::{Role, Session};
use crate::stream::Stream;

const GREETING_INTERVAL: Duration = Duration::from_millis(500);
const READ_BUFFER: usize = 64 * 1024;

/// One end of the link. It outlives the pipes that carry it: between them, streams simply wait.
#[derive(Clone)]
pub struct Link(Arc<Mutex<Session>>);

impl Link {
    /// The host's end. `session` must differ from every earlier one that the guest has seen: pick
    /// it at random.
    pub fn host(session: u64) -> Self {
        Self(Arc::new(Mutex::new(Session::new(Role::Host, session))))
    }

    /// The guest's end, which takes its session from the host's first greeting.
    pub fn guest() -> Self {
        Self(Arc::new(Mutex::new(Session::new(Role::Guest, 0))))
    }

    fn session(&self) -> MutexGuard<'_, Session> {
        self.0.lock()
    }

    /// Opens a stream to the other end.
    pub fn open(&self) -> Stream {
        let mut session = self.session();
        let id = session.open();
        Stream::new(self.0.clone(), session.epoch, id)
    }

    /// The next stream that the other end opens, or `None` after [`Link::end`]. Only one task may
    /// wait here at a time.
    pub async fn accept(&self) -> Option<Stream> {
        poll_fn(|cx| {
            let mut session = self.session();
            if let Some(id) = session.unaccepted.pop_front() {
                return Poll::Ready(Some(Stream::new(self.0.clone(), session.epoch, id)));
            }
            if session.ended {
                return Poll::Ready(None);
            }
            session.acceptor = Some(cx.waker().clone());
            Poll::Pending
        })
        .await
    }

    /// The bytes that the link's streams have carried so far, in both directions.
    pub fn carried(&self) -> u64 {
        self.session().carried
    }

    /// Fails every stream, now and from now on.
    pub fn end(&self) {
        self.session().end();
    }

    /// Carries the link over `pipe` until that fails. Dropping the future is a cut like any other.
    pub async fn run(&self, pipe: impl AsyncRead + AsyncWrite) -> LinkError {
        let (reader, writer) = tokio::io::split(pipe);
        self.session().connect();
        tokio::select! {
            Err(error) = self.read_frames(reader) => error,
            Err(error) = self.write_frames(writer) => LinkError::Cut(error),
            never = self.repeat_greeting() => match never {},
        }
    }

    async fn read_frames(&self, mut pipe: impl AsyncRead + Unpin) -> Result<Infallible, LinkError> {
        let mut decoder = Decoder::default();
        let mut buffer = vec![0; READ_BUFFER];
        loop {
            let length = pipe.read(&mut buffer).await.map_err(LinkError::Cut)?;
            if length == 0 {
                return Err(LinkError::Cut(io::ErrorKind::UnexpectedEof.into()));
            }
            let mut input = &buffer[..length];
            let mut session = self.session();
            while let Some(found) = decoder.next(&mut input) {
                match found {
                    Ok(frame) => session.receive(frame)?,
                    Err(Garbage) => session.receive_garbage()?,
                }
            }
        }
    }

    async fn write_frames(&self, mut pipe: impl AsyncWrite + Unpin) -> io::Result<Infallible> {
        let mut batch = Vec::new();
        loop {
            batch.clear();
            poll_fn(|cx| {
                let mut session = self.session();
                session.take_output(&mut batch);
                if batch.is_empty() {
                    session.pump = Some(cx.waker().clone());
                    return Poll::Pending;
                }
                Poll::Ready(())
            })
            .await;
            pipe.write_all(&batch).await?;
        }
    }

    /// A virtio-serial port drops what arrives before the guest has opened it, so the greeting is
    /// repeated.
    async fn repeat_greeting(&self) -> Infallible {
        loop {
            tokio::time::sleep(GREETING_INTERVAL).await;
            let mut session = self.session();
            if session.synced {
                break;
            }
            session.greet();
        }
        std::future::pending().await
    }
}
