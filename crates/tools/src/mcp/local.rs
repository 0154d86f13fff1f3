//! A server's stdin and stdout, in its own sandbox. The sandbox sleeps between calls, with the server in it.

use std::sync::{Arc, Mutex};

use dormouse_link::message::{ByteBuf, Exit, Mode, Output, Selector, Spawn, Stderr};
use dormouse_sandbox::{Error, Guest, Lease, SIGKILL, Sandbox};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::watch;

use crate::{clip, lock};

const TAG: &str = "mcp-server";
const CHUNK: usize = 64 * 1024;

pub struct Local {
    sandbox: Arc<Sandbox>,
    process: Selector,
    /// As of the latest wake.
    guest: watch::Sender<Guest>,
    ending: Arc<Mutex<Option<String>>>,
    pump: tokio::task::AbortHandle,
}

/// Returns how the server ended.
async fn read(
    mut guests: watch::Receiver<Guest>,
    process: &Selector,
    mut pipe: impl AsyncWriteExt + Unpin,
) -> String {
    let mut offset = 0;
    loop {
        let guest = guests.borrow_and_update().clone();
        let follow = async {
            let mut output = guest.attach(process.clone(), Some(offset)).await?;
            loop {
                match output.next().await? {
                    Output::End(exit) => return Ok(exit),
                    Output::Data { bytes, .. } => drop(pipe.write_all(&bytes).await), // The session has gone, and so will we.
                    Output::Gap(_) => {}
                }
                offset = output.offset;
                output.acknowledge(offset).await;
            }
        };
        let followed: Result<Exit, Error> = follow.await;
        match followed {
            Ok(Exit {
                status,
                stderr_tail,
            }) => {
                let said = stderr_tail
                    [stderr_tail.ceil_char_boundary(stderr_tail.len().saturating_sub(1500))..]
                    .trim();
                return format!("its server ended with {status}: {}", clip(said, 1500))
                    .trim_end_matches([':', ' '])
                    .into();
            }
            Err(_) if guest.is_suspended() && guests.changed().await.is_ok() => {}
            Err(error) => return format!("its server is gone: {error}"),
        }
    }
}

async fn write(
    guests: watch::Receiver<Guest>,
    process: &Selector,
    mut pipe: impl AsyncReadExt + Unpin,
) {
    let mut buffer = Vec::with_capacity(CHUNK);
    while pipe
        .read_buf(&mut buffer)
        .await
        .is_ok_and(|count| count > 0)
    {
        let guest = guests.borrow().clone();
        let _ = guest.input(process.clone(), None, &buffer, false).await; // Its end shows in its output.
        buffer.clear();
    }
    std::future::pending().await
}

impl Local {
    /// Ends any server that an earlier session has left there.
    pub async fn start(
        sandbox: Arc<Sandbox>,
        command: &[String],
    ) -> Result<(Self, Lease, DuplexStream), Error> {
        let (lease, id) = (sandbox.wake().await?, dormouse_base::new_id('p'));
        let _ = lease.guest.signal(Selector::Tag(TAG.into()), SIGKILL).await; // There is seldom one.
        let (process, argv) = (
            Selector::Id(id.clone()),
            command
                .iter()
                .map(|word| ByteBuf::from(word.as_str()))
                .collect(),
        );
        lease
            .spawn(Spawn {
                id,
                tag: Some(TAG.into()),
                argv,
                stdin: true,
                stderr: Stderr::Tail,
                mode: Mode::Resident,
                ..Spawn::default()
            })
            .await?;
        let ((near, far), (guest, guests), ending) = (
            tokio::io::duplex(CHUNK),
            watch::channel(lease.guest.clone()),
            Arc::<Mutex<_>>::default(),
        );
        let (which, told) = (process.clone(), ending.clone());
        let pump = tokio::spawn(async move {
            let (mut from, mut to) = tokio::io::split(far);
            tokio::select! {
                how = read(guests.clone(), &which, &mut to) => *lock(&told) = Some(how),
                () = write(guests, &which, &mut from) => {}
            }
        });
        Ok((
            Self {
                sandbox,
                process,
                guest,
                ending,
                pump: pump.abort_handle(),
            },
            lease,
            near,
        ))
    }

    pub async fn wake(&self) -> Result<Lease, Error> {
        let lease = self.sandbox.wake().await?;
        self.guest.send_replace(lease.guest.clone());
        Ok(lease)
    }

    /// Whether the server is still running.
    pub async fn resume(&self) -> bool {
        let Ok(lease) = self.wake().await else {
            return false;
        };
        let is_it = |process: &dormouse_link::message::Process| {
            process.running && self.process == Selector::Id(process.id.clone())
        };
        self.ending().is_none()
            && lease
                .guest
                .processes()
                .await
                .is_ok_and(|all| all.iter().any(is_it))
    }

    pub fn ending(&self) -> Option<String> {
        lock(&self.ending).clone()
    }

    /// The next session's start ends it.
    pub fn retire(&self) {
        lock(&self.ending)
            .get_or_insert_with(|| "its server was restarted, since another call had hung".into());
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.pump.abort();
    }
}
