//! The state of one end of the link. No I/O: frames go in, bytes to send come out.
//!
//! Every numbered frame is kept until the other end acknowledges it. After a cut the host says `Hello` with a fresh
//! nonce and ignores everything until that nonce comes back; both ends then resend from the other's count. A `Hello`
//! for another session (a new server, say) resets every stream instead.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;

use bytes::BytesMut;

use crate::LinkError;
use crate::frame::{Frame, Op};

/// Changes when an end of one version could misread the other.
pub const VERSION: u64 = 1;
/// Streams that the other end may have open at once. Further ones are closed as they arrive.
pub const MAX_PEER_STREAMS: usize = 512;
/// Bytes that one stream may have unread at the far end.
const WINDOW: usize = 128 * 1024;
/// The same for a stream that the host has opened, if both ends allow it. A guest cannot make more of those.
const WIDE_WINDOW: usize = 1024 * 1024;

/// Unacknowledged bytes past which writers wait.
const MAX_UNACKED_BYTES: usize = 2 * 1024 * 1024;
/// Unacknowledged frames past which the other end is taken to be flooding us. Writers wait at a quarter of it.
const MAX_UNACKED_FRAMES: usize = 64 * 1024;
/// An acknowledgement rides along with other frames, or goes alone after this many.
const ACK_EVERY: u64 = 16;
const MAX_BATCH: usize = 256 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Host,
    Guest,
}

#[derive(Default)]
pub struct StreamState {
    pub inbox: BytesMut,
    /// Bytes read from `inbox` for which the writer has had no credit yet.
    pub consumed: usize,
    /// Bytes sent for which we have had no credit yet.
    pub in_flight: usize,
    pub finished: bool,
    pub closed: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

impl StreamState {
    fn wake(&mut self) {
        self.reader
            .take()
            .into_iter()
            .chain(self.writer.take())
            .for_each(Waker::wake);
    }
}

pub struct Session {
    role: Role,
    id: u64,
    nonce: u64,
    /// Whether the two ends agree where they are, on the current pipe.
    pub synced: bool,
    ever_synced: bool,
    /// The window of streams that the host opens.
    wide: usize,
    /// Counts resets, so that a stream of an earlier session is never taken for a later one with the same number.
    pub epoch: u64,
    pub ended: bool,
    /// The bytes of data that its streams have sent and received.
    pub carried: u64,

    control: Vec<u8>,
    unacked: VecDeque<Vec<u8>>,
    unacked_bytes: usize,
    /// The number of the first frame in `unacked`, and of the next one to write.
    acked: u64,
    written: u64,
    received: u64,
    reported: u64,

    next_stream: u64,
    peer_streams: usize,
    pub streams: HashMap<u64, StreamState>,
    pub arrivals: VecDeque<u64>,
    pub acceptor: Option<Waker>,
    pub pump: Option<Waker>,
}

impl Session {
    pub fn new(role: Role, id: u64) -> Self {
        Self {
            role,
            id,
            nonce: id,
            synced: false,
            ever_synced: false,
            wide: WINDOW,
            epoch: 0,
            ended: false,
            carried: 0,
            control: Vec::new(),
            unacked: VecDeque::new(),
            unacked_bytes: 0,
            acked: 0,
            written: 0,
            received: 0,
            reported: 0,
            next_stream: u64::from(role == Role::Host),
            peer_streams: 0,
            streams: HashMap::new(),
            arrivals: VecDeque::new(),
            acceptor: None,
            pump: None,
        }
    }

    /// Begins the handshake on a new pipe.
    pub fn connect(&mut self) {
        self.synced = false;
        if self.role == Role::Host {
            self.nonce = self.nonce.wrapping_add(1);
        }
        self.greet();
    }

    pub fn greet(&mut self) {
        self.say(&match self.role {
            Role::Host => Frame::Hello {
                nonce: self.nonce,
                session: self.id,
                received: self.received,
                window: WIDE_WINDOW as u64,
            },
            Role::Guest => Frame::Ready,
        });
    }

    /// Only the newest handshake frame matters, so a peer that provokes many cannot make them pile up.
    fn say(&mut self, frame: &Frame) {
        self.control.clear();
        frame.encode(&mut self.control);
        self.wake_pump();
    }

    pub fn garbage(&self) -> Result<(), LinkError> {
        // A guest cannot see a cut, so for it garbage is just what comes before the next `Hello`.
        if self.synced && self.role == Role::Host {
            Err(LinkError::Corrupt("bytes that are no frame"))
        } else {
            Ok(())
        }
    }

    pub fn receive(&mut self, frame: Frame) -> Result<(), LinkError> {
        match (self.role, self.synced, frame) {
            (
                Role::Guest,
                _,
                Frame::Hello {
                    nonce,
                    session,
                    received,
                    window,
                },
            ) => {
                self.widen(window);
                self.hello(nonce, session, received);
            }
            (Role::Host, false, Frame::Ready) => self.greet(),
            (
                Role::Host,
                false,
                Frame::Welcome {
                    nonce,
                    version,
                    resumed,
                    received,
                    window,
                },
            ) if nonce == self.nonce => {
                self.widen(window);
                if version != VERSION {
                    return Err(LinkError::Version(version));
                }
                if !resumed && self.ever_synced {
                    self.reset();
                }
                self.resume_from(received)?;
            }
            (_, false, _) => {}
            (_, true, Frame::Ack { received }) => self.acknowledge(received, self.written)?,
            (_, true, Frame::Numbered { seq, stream, op }) => {
                if seq != self.received {
                    return Err(LinkError::Corrupt("a frame out of order"));
                }
                self.received += 1;
                if self.received - self.reported >= ACK_EVERY {
                    self.wake_pump();
                }
                self.apply(stream, op)?;
            }
            (_, true, _) => return Err(LinkError::Corrupt("a handshake in mid-session")),
        }
        if self.unacked.len() > MAX_UNACKED_FRAMES {
            return Err(LinkError::Corrupt(
                "a flood of frames with no acknowledgement",
            ));
        }
        Ok(())
    }

    fn widen(&mut self, allowed: u64) {
        self.wide = usize::try_from(allowed)
            .unwrap_or(usize::MAX)
            .clamp(WINDOW, WIDE_WINDOW);
    }

    pub fn window(&self, stream: u64) -> usize {
        if self.is_ours(stream) == (self.role == Role::Host) {
            self.wide
        } else {
            WINDOW
        }
    }

    fn hello(&mut self, nonce: u64, session: u64, received: u64) {
        let same = self.ever_synced && session == self.id;
        if same && nonce == self.nonce {
            return; // The host repeats itself until it hears our answer, which is on its way.
        }
        let resumed = same && self.resume_from(received).is_ok();
        if !resumed {
            self.reset();
            (self.synced, self.ever_synced) = (true, true);
        }
        (self.id, self.nonce) = (session, nonce);
        self.say(&Frame::Welcome {
            nonce,
            version: VERSION,
            resumed,
            received: self.received,
            window: WIDE_WINDOW as u64,
        });
    }

    fn resume_from(&mut self, received: u64) -> Result<(), LinkError> {
        self.acknowledge(received, self.acked + self.unacked.len() as u64)?;
        self.written = received;
        (self.synced, self.ever_synced) = (true, true);
        self.wake_pump();
        Ok(())
    }

    fn acknowledge(&mut self, received: u64, at_most: u64) -> Result<(), LinkError> {
        if !(self.acked..=at_most).contains(&received) {
            return Err(LinkError::Corrupt(
                "an acknowledgement of frames that were not sent",
            ));
        }
        let was_congested = self.congested();
        for _ in self.acked..received {
            self.unacked_bytes -= self.unacked.pop_front().map_or(0, |frame| frame.len());
        }
        self.acked = received;
        if was_congested {
            self.streams
                .values_mut()
                .filter_map(|stream| stream.writer.take())
                .for_each(Waker::wake);
        }
        Ok(())
    }

    fn apply(&mut self, id: u64, op: Op) -> Result<(), LinkError> {
        if op == Op::Open {
            if self.is_ours(id) || self.streams.contains_key(&id) {
                return Err(LinkError::Corrupt("a stream number that is taken"));
            }
            if self.peer_streams == MAX_PEER_STREAMS {
                self.send(id, Op::Close);
                return Ok(());
            }
            self.peer_streams += 1;
            self.streams.insert(id, StreamState::default());
            self.arrivals.push_back(id);
            self.acceptor.take().into_iter().for_each(Waker::wake);
            return Ok(());
        }
        let window = self.window(id);
        // Frames for a stream that we have closed were already on their way.
        let Some(stream) = self.streams.get_mut(&id) else {
            return Ok(());
        };
        match op {
            Op::Data(data) => {
                if stream.finished || stream.inbox.len() + stream.consumed + data.len() > window {
                    return Err(LinkError::Corrupt("more data than a stream had room for"));
                }
                stream.inbox.extend_from_slice(&data);
                self.carried += data.len() as u64;
            }
            Op::Credit(bytes) => {
                let left = usize::try_from(bytes)
                    .ok()
                    .and_then(|bytes| stream.in_flight.checked_sub(bytes));
                stream.in_flight =
                    left.ok_or(LinkError::Corrupt("credit for data that was not sent"))?;
            }
            Op::Finish => stream.finished = true,
            Op::Close | Op::Open => stream.closed = true,
        }
        stream.wake();
        Ok(())
    }

    fn is_ours(&self, id: u64) -> bool {
        id % 2 == self.next_stream % 2
    }

    pub fn open(&mut self) -> u64 {
        let id = self.next_stream;
        self.next_stream += 2;
        if !self.ended {
            self.streams.insert(id, StreamState::default());
            self.send(id, Op::Open);
        }
        id
    }

    pub fn close(&mut self, id: u64) {
        let Some(stream) = self.streams.remove(&id) else {
            return;
        };
        self.peer_streams -= usize::from(!self.is_ours(id));
        if !stream.closed {
            self.send(id, Op::Close);
        }
    }

    pub fn congested(&self) -> bool {
        self.unacked_bytes >= MAX_UNACKED_BYTES || self.unacked.len() >= MAX_UNACKED_FRAMES / 4
    }

    pub fn send(&mut self, stream: u64, op: Op) {
        self.queue(|seq, bytes| Frame::Numbered { seq, stream, op }.encode(bytes));
    }

    pub fn send_data(&mut self, stream: u64, data: &[u8]) {
        self.carried += data.len() as u64;
        self.queue(|seq, bytes| Frame::encode_data(seq, stream, data, bytes));
    }

    fn queue(&mut self, encode: impl FnOnce(u64, &mut Vec<u8>)) {
        let mut bytes = Vec::new();
        encode(self.acked + self.unacked.len() as u64, &mut bytes);
        self.unacked_bytes += bytes.len();
        self.unacked.push_back(bytes);
        self.wake_pump();
    }

    /// Appends what should be written to the pipe next, if anything.
    pub fn drain(&mut self, out: &mut Vec<u8>) {
        out.append(&mut self.control);
        if !self.synced {
            return;
        }
        let skip = usize::try_from(self.written - self.acked).unwrap_or(usize::MAX);
        for frame in self.unacked.iter().skip(skip) {
            if out.len() >= MAX_BATCH {
                break;
            }
            out.extend_from_slice(frame);
            self.written += 1;
        }
        let owed = self.received - self.reported;
        if owed >= ACK_EVERY || (owed > 0 && !out.is_empty()) {
            Frame::Ack {
                received: self.received,
            }
            .encode(out);
            self.reported = self.received;
        }
    }

    /// Fails every stream and starts counting from nothing.
    pub fn reset(&mut self) {
        self.epoch += 1;
        self.streams
            .drain()
            .for_each(|(_, mut stream)| stream.wake());
        self.arrivals.clear();
        self.unacked.clear();
        (self.unacked_bytes, self.peer_streams) = (0, 0);
        (self.acked, self.written, self.received, self.reported) = (0, 0, 0, 0);
    }

    fn wake_pump(&mut self) {
        self.pump.take().into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn synced_host() -> Session {
        let mut host = Session::new(Role::Host, 7);
        host.connect();
        host.receive(Frame::Welcome {
            nonce: 8,
            version: VERSION,
            resumed: false,
            received: 0,
            window: u64::MAX,
        })
        .unwrap();
        host
    }

    /// Feeds numbered frames to a host until it objects.
    fn objection(ops: impl IntoIterator<Item = (u64, Op)>) -> (String, Session) {
        let mut host = synced_host();
        let mut frames =
            (0..)
                .zip(ops)
                .map(|(seq, (stream, op))| Frame::Numbered { seq, stream, op });
        (
            frames
                .find_map(|frame| host.receive(frame).err())
                .expect("the host objects")
                .to_string(),
            host,
        )
    }

    #[test]
    fn a_guest_cannot_overfill_a_stream() {
        let data = std::iter::repeat_n((0, Op::Data(vec![0; 1024].into())), 1024);
        let (error, host) = objection(std::iter::once((0, Op::Open)).chain(data));
        assert!(error.contains("more data"), "{error}");
        assert_eq!(host.streams[&0].inbox.len(), WINDOW);
    }

    #[test]
    fn a_guest_cannot_open_streams_without_end() {
        let (error, host) = objection((0..1_000_000).map(|n| (2 * n, Op::Open)));
        assert!(error.contains("flood"), "{error}");
        assert_eq!(host.streams.len(), MAX_PEER_STREAMS);
    }

    #[test]
    fn a_guest_cannot_invent_credit_or_acknowledgements() {
        assert!(
            objection([(0, Op::Open), (0, Op::Credit(u64::MAX))])
                .0
                .contains("credit")
        );
        assert!(objection([(1, Op::Open)]).0.contains("taken"));
        assert!(synced_host().receive(Frame::Ack { received: 1 }).is_err());
    }

    #[test]
    fn a_guest_that_names_no_window_gets_the_narrow_one() {
        let mut host = Session::new(Role::Host, 7);
        host.connect();
        // A welcome of four fields.
        let wire = [
            &[0xC0, 0, 33, 3][..],
            &[8, VERSION, 0, 0].map(u64::to_be_bytes).concat(),
        ]
        .concat();
        host.receive(
            crate::frame::Decoder::default()
                .next(&mut &wire[..])
                .unwrap()
                .unwrap(),
        )
        .unwrap();
        assert_eq!(
            (host.synced, host.window(1), synced_host().window(1)),
            (true, WINDOW, WIDE_WINDOW)
        );
    }

    #[test]
    fn another_version_is_refused_by_number() {
        let mut host = Session::new(Role::Host, 7);
        host.connect();
        let error = host
            .receive(Frame::Welcome {
                nonce: 8,
                version: 99,
                resumed: false,
                received: 0,
                window: 0,
            })
            .unwrap_err();
        assert!(matches!(error, LinkError::Version(99)));
    }
}
