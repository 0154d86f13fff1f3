//! The handle on one end of the link, and the pump that moves its frames through a pipe.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::frame::Decoder;
use crate::session::{Role, Session};
use crate::{LinkError, Stream};

const GREET_EVERY: Duration = Duration::from_millis(500);

/// One end of the link. It outlives the pipes that carry it: between them, streams simply wait.
#[derive(Clone)]
pub struct Link(Arc<Mutex<Session>>);

impl Link {
    /// `session` must differ from every earlier one that the guest has seen: pick it at random.
    pub fn host(session: u64) -> Self {
        Self(Arc::new(Mutex::new(Session::new(Role::Host, session))))
    }

    pub fn guest() -> Self {
        Self(Arc::new(Mutex::new(Session::new(Role::Guest, 0))))
    }

    pub(crate) fn session(&self) -> MutexGuard<'_, Session> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self) -> Stream {
        let mut session = self.session();
        Stream::new(self.clone(), session.epoch, session.open())
    }

    /// The next stream that the other end opens, or `None` after [`Link::end`]. For one caller at a time.
    pub async fn accept(&self) -> Option<Stream> {
        poll_fn(|cx| {
            let mut session = self.session();
            match session.arrivals.pop_front() {
                Some(id) => Poll::Ready(Some(Stream::new(self.clone(), session.epoch, id))),
                None if session.ended => Poll::Ready(None),
                None => {
                    session.acceptor = Some(cx.waker().clone());
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// The bytes that its streams have carried so far, in both directions.
    pub fn carried(&self) -> u64 {
        self.session().carried
    }

    /// Fails every stream, now and from now on.
    pub fn end(&self) {
        let mut session = self.session();
        session.ended = true;
        session.reset();
        session.acceptor.take().into_iter().for_each(Waker::wake);
    }

    /// Carries the link over `pipe` until that fails. Dropping the future is a cut like any other.
    pub async fn run(&self, pipe: impl AsyncRead + AsyncWrite) -> LinkError {
        let (reader, writer) = tokio::io::split(pipe);
        self.session().connect();
        tokio::select! {
            Err(error) = self.read(reader) => error,
            Err(error) = self.write(writer) => LinkError::Cut(error),
            never = self.greet() => match never {},
        }
    }

    async fn read(&self, mut pipe: impl AsyncRead + Unpin) -> Result<Infallible, LinkError> {
        let mut decoder = Decoder::default();
        let mut buffer = vec![0; 64 * 1024];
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
                    Err(_) => session.garbage()?,
                }
            }
        }
    }

    async fn write(&self, mut pipe: impl AsyncWrite + Unpin) -> io::Result<Infallible> {
        let mut batch = Vec::new();
        loop {
            batch.clear();
            poll_fn(|cx| {
                let mut session = self.session();
                session.drain(&mut batch);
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

    /// A virtio-serial port drops what arrives before the guest has opened it, so the greeting is repeated.
    async fn greet(&self) -> Infallible {
        loop {
            tokio::time::sleep(GREET_EVERY).await;
            let mut session = self.session();
            if session.synced {
                break;
            }
            session.greet();
        }
        std::future::pending().await
    }
}
