//! The state of one end of the link. It does no I/O: frames go in, and bytes to send come out.
//!
//! Every numbered frame is kept until the other end acknowledges it. After a cut the host says
//! `Hello` with a fresh nonce and ignores everything until that nonce comes back; both ends then
//! resend from the other's count. A `Hello` for another session (a new server, say) resets every
//! stream instead.

use std::collections::{HashMap, VecDeque};
use std::task::Waker;

use bytes::BytesMut;

use crate::LinkError;
use crate::frame::{Frame, Hello, Op, Welcome};

/// The protocol's version. It changes when an end of one version could misread the other.
pub const VERSION: u64 = 1;
/// How many streams the other end may have open at once. Further ones are closed as they arrive.
pub const MAX_PEER_STREAMS: usize = 512;
/// How many bytes one stream may have unread at the far end.
const WINDOW: usize = 128 * 1024;
/// The window of a stream that the host has opened, if both ends allow it. It can be larger because
/// a guest cannot make more such streams.
const WIDE_WINDOW: usize = 1024 * 1024;

/// Writers wait while this many bytes are unacknowledged.
const MAX_UNACKED_BYTES: usize = 2 * 1024 * 1024;
/// Past this many unacknowledged frames, the other end is taken to be flooding us. Writers wait at
/// a quarter of it.
const MAX_UNACKED_FRAMES: usize = 64 * 1024;
/// An acknowledgement rides along with other frames, or goes alone after this many.
const ACK_EVERY: u64 = 16;
/// Frames are gathered into one write until it has this many bytes.
const MAX_BATCH: usize = 256 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Host,
    Guest,
}

#[derive(Default)]
pub struct StreamState {
    /// Bytes that have arrived and have not been read.
    pub inbox: BytesMut,
    /// Bytes read from `inbox` for which the writer has had no credit yet.
    pub uncredited: usize,
    /// Bytes sent for which we have had no credit yet.
    pub in_flight: usize,
    /// Whether the other end has sent [`Op::Finish`].
    pub peer_finished: bool,
    /// Whether the other end has sent [`Op::Close`].
    pub peer_closed: bool,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

impl StreamState {
    fn wake_both(&mut self) {
        wake(&mut self.reader);
        wake(&mut self.writer);
    }
}

fn wake(waiter: &mut Option<Waker>) {
    if let Some(waker) = waiter.take() {
        waker.wake();
    }
}

pub struct Session {
    role: Role,
    id: u64,
    /// The nonce of the latest `Hello`.
    nonce: u64,
    /// Whether the two ends agree where they are, on the current pipe.
    pub synced: bool,
    ever_synced: bool,
    /// The window of streams that the host opens.
    host_window: usize,
    /// The number of resets, so that a stream of an earlier session is never taken for a later one
    /// with the same number.
    pub epoch: u64,
    /// Whether this end has been ended for good.
    pub ended: bool,
    /// The bytes of data that the streams have sent and received.
    pub carried: u64,

    /// The encoded handshake frame that is waiting to be written, if any.
    handshake: Vec<u8>,
    /// The encoded numbered frames that the other end has not acknowledged, oldest first.
    unacked: VecDeque<Vec<u8>>,
    unacked_bytes: usize,
    /// The number of the first frame in `unacked`.
    acked: u64,
    /// The number of the next frame to write to the pipe.
    written: u64,
    /// How many numbered frames have arrived.
    received: u64,
    /// The value of `received` in our last acknowledgement.
    reported: u64,

    /// The id of the next stream that we open. The host's ids are odd, and the guest's even.
    next_stream: u64,
    /// How many of `streams` the other end has opened.
    peer_streams: usize,
    pub streams: HashMap<u64, StreamState>,
    /// Streams that the other end has opened, and that nobody has accepted yet.
    pub unaccepted: VecDeque<u64>,
    /// The task that waits to accept a stream.
    pub acceptor: Option<Waker>,
    /// The task that waits for something to write to the pipe.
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
            host_window: WINDOW,
            epoch: 0,
            ended: false,
            carried: 0,
            handshake: Vec::new(),
            unacked: VecDeque::new(),
            unacked_bytes: 0,
            acked: 0,
            written: 0,
            received: 0,
            reported: 0,
            next_stream: match role {
                Role::Host => 1,
                Role::Guest => 0,
            },
            peer_streams: 0,
            streams: HashMap::new(),
            unaccepted: VecDeque::new(),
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

    /// Sends this end's first frame of the handshake.
    pub fn greet(&mut self) {
        let greeting = match self.role {
            Role::Host => Frame::Hello(Hello {
                nonce: self.nonce,
                session: self.id,
                received: self.received,
                window: WIDE_WINDOW as u64,
            }),
            Role::Guest => Frame::Ready,
        };
        self.send_handshake(&greeting);
    }

    /// Only the newest handshake frame matters, so a peer that provokes many cannot make them pile
    /// up.
    fn send_handshake(&mut self, frame: &Frame) {
        self.handshake.clear();
        frame.encode(&mut self.handshake);
        wake(&mut self.pump);
    }

    pub fn receive_garbage(&self) -> Result<(), LinkError> {
        // A guest cannot see a cut, so for it garbage is just what comes before the next `Hello`.
        if self.synced && self.role == Role::Host {
            return Err(LinkError::Corrupt("bytes that are no frame"));
        }
        Ok(())
    }

    pub fn receive(&mut self, frame: Frame) -> Result<(), LinkError> {
        let awaits_welcome = self.role == Role::Host && !self.synced;
        match frame {
            Frame::Hello(hello) if self.role == Role::Guest => self.receive_hello(hello),
            Frame::Ready if awaits_welcome => self.greet(),
            Frame::Welcome(welcome) if awaits_welcome && welcome.nonce == self.nonce => {
                self.receive_welcome(welcome)?;
            }
            // Anything else that comes before the handshake is left over from an earlier pipe.
            _ if !self.synced => {}
            Frame::Ack { received } => self.acknowledge(received, self.written)?,
            Frame::Numbered { seq, stream, op } => self.receive_numbered(seq, stream, op)?,
            Frame::Ready | Frame::Hello(_) | Frame::Welcome(_) => {
                return Err(LinkError::Corrupt("a handshake in mid-session"));
            }
        }

        if self.unacked.len() > MAX_UNACKED_FRAMES {
            return Err(LinkError::Corrupt(
                "a flood of frames with no acknowledgement",
            ));
        }
        Ok(())
    }

    fn receive_hello(&mut self, hello: Hello) {
        self.set_host_window(hello.window);
        let is_same_session = self.ever_synced && hello.session == self.id;
        if is_same_session && hello.nonce == self.nonce {
            // The host repeats itself until it hears our answer, which is on its way.
            return;
        }

        let resumed = is_same_session && self.resume_from(hello.received).is_ok();
        if !resumed {
            self.reset();
            self.mark_synced();
        }
        self.id = hello.session;
        self.nonce = hello.nonce;
        let welcome = Welcome {
            nonce: hello.nonce,
            version: VERSION,
            resumed,
            received: self.received,
            window: WIDE_WINDOW as u64,
        };
        self.send_handshake(&Frame::Welcome(welcome));
    }

    fn receive_welcome(&mut self, welcome: Welcome) -> Result<(), LinkError> {
        self.set_host_window(welcome.window);
        if welcome.version != VERSION {
            return Err(LinkError::Version(welcome.version));
        }
        if !welcome.resumed && self.ever_synced {
            self.reset();
        }
        self.resume_from(welcome.received)
    }

    fn set_host_window(&mut self, allowed_by_peer: u64) {
        let allowed = usize::try_from(allowed_by_peer).unwrap_or(usize::MAX);
        self.host_window = allowed.clamp(WINDOW, WIDE_WINDOW);
    }

    fn mark_synced(&mut self) {
        self.synced = true;
        self.ever_synced = true;
    }

    /// Resends everything after the first `received` frames.
    fn resume_from(&mut self, received: u64) -> Result<(), LinkError> {
        self.acknowledge(received, self.next_seq())?;
        self.written = received;
        self.mark_synced();
        wake(&mut self.pump);
        Ok(())
    }

    /// Drops the frames that the other end has received. It can have received `at_most` of them.
    fn acknowledge(&mut self, received: u64, at_most: u64) -> Result<(), LinkError> {
        if !(self.acked..=at_most).contains(&received) {
            return Err(LinkError::Corrupt(
                "an acknowledgement of frames that were not sent",
            ));
        }

        let was_congested = self.is_congested();
        for _ in self.acked..received {
            if let Some(frame) = self.unacked.pop_front() {
                self.unacked_bytes -= frame.len();
            }
        }
        self.acked = received;

        if was_congested {
            for stream in self.streams.values_mut() {
                wake(&mut stream.writer);
            }
        }
        Ok(())
    }

    fn receive_numbered(&mut self, seq: u64, id: u64, op: Op) -> Result<(), LinkError> {
        if seq != self.received {
            return Err(LinkError::Corrupt("a frame out of order"));
        }
        self.received += 1;
        if self.received - self.reported >= ACK_EVERY {
            wake(&mut self.pump);
        }

        let window = self.window(id);
        let stream = match self.streams.get_mut(&id) {
            Some(stream) => stream,
            None if op == Op::Open => return self.receive_open(id),
            // Frames for a stream that we have closed were already on their way.
            None => return Ok(()),
        };
        match op {
            Op::Open => return Err(LinkError::Corrupt("a stream number that is taken")),
            Op::Data(data) => {
                let unread = stream.inbox.len() + stream.uncredited + data.len();
                if stream.peer_finished || unread > window {
                    return Err(LinkError::Corrupt("more data than a stream had room for"));
                }
                stream.inbox.extend_from_slice(&data);
                self.carried += data.len() as u64;
            }
            Op::Credit(bytes) => {
                let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
                if bytes > stream.in_flight {
                    return Err(LinkError::Corrupt("credit for data that was not sent"));
                }
                stream.in_flight -= bytes;
            }
            Op::Finish => stream.peer_finished = true,
            Op::Close => stream.peer_closed = true,
        }
        stream.wake_both();
        Ok(())
    }

    /// Handles the opening of a stream whose id is not in use.
    fn receive_open(&mut self, id: u64) -> Result<(), LinkError> {
        if self.is_ours(id) {
            return Err(LinkError::Corrupt("a stream number that is taken"));
        }
        if self.peer_streams == MAX_PEER_STREAMS {
            self.send(id, Op::Close);
            return Ok(());
        }
        self.peer_streams += 1;
        self.streams.insert(id, StreamState::default());
        self.unaccepted.push_back(id);
        wake(&mut self.acceptor);
        Ok(())
    }

    /// Whether `id` is one that this end gives to the streams that it opens.
    fn is_ours(&self, id: u64) -> bool {
        id % 2 == self.next_stream % 2
    }

    /// How many bytes the stream may have unread, in each direction.
    pub fn window(&self, id: u64) -> usize {
        let opened_by_host = match self.role {
            Role::Host => self.is_ours(id),
            Role::Guest => !self.is_ours(id),
        };
        if opened_by_host {
            self.host_window
        } else {
            WINDOW
        }
    }

    /// Opens a stream, and returns its id.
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
        if !self.is_ours(id) {
            self.peer_streams -= 1;
        }
        if !stream.peer_closed {
            self.send(id, Op::Close);
        }
    }

    /// Whether writers must wait for an acknowledgement.
    pub fn is_congested(&self) -> bool {
        self.unacked_bytes >= MAX_UNACKED_BYTES || self.unacked.len() >= MAX_UNACKED_FRAMES / 4
    }

    pub fn send(&mut self, stream: u64, op: Op) {
        let seq = self.next_seq();
        let mut encoded = Vec::new();
        Frame::Numbered { seq, stream, op }.encode(&mut encoded);
        self.enqueue(encoded);
    }

    pub fn send_data(&mut self, stream: u64, data: &[u8]) {
        self.carried += data.len() as u64;
        let mut encoded = Vec::new();
        Frame::encode_data(self.next_seq(), stream, data, &mut encoded);
        self.enqueue(encoded);
    }

    /// The number that the next frame to be queued gets.
    fn next_seq(&self) -> u64 {
        self.acked + self.unacked.len() as u64
    }

    fn enqueue(&mut self, frame: Vec<u8>) {
        self.unacked_bytes += frame.len();
        self.unacked.push_back(frame);
        wake(&mut self.pump);
    }

    /// Appends what should be written to the pipe next, if anything.
    pub fn take_output(&mut self, out: &mut Vec<u8>) {
        out.append(&mut self.handshake);
        if !self.synced {
            return;
        }

        let already_written = usize::try_from(self.written - self.acked).unwrap_or(usize::MAX);
        for frame in self.unacked.iter().skip(already_written) {
            if out.len() >= MAX_BATCH {
                break;
            }
            out.extend_from_slice(frame);
            self.written += 1;
        }

        let received = self.received;
        let unreported = received - self.reported;
        let can_ride_along = unreported > 0 && !out.is_empty();
        if unreported >= ACK_EVERY || can_ride_along {
            Frame::Ack { received }.encode(out);
            self.reported = received;
        }
    }

    /// Fails every stream, now and from now on.
    pub fn end(&mut self) {
        self.ended = true;
        self.reset();
        wake(&mut self.acceptor);
    }

    /// Fails every stream and starts counting from zero.
    fn reset(&mut self) {
        self.epoch += 1;
        for (_, mut stream) in self.streams.drain() {
            stream.wake_both();
        }
        self.peer_streams = 0;
        self.unaccepted.clear();

        self.unacked.clear();
        self.unacked_bytes = 0;
        self.acked = 0;
        self.written = 0;
        self.received = 0;
        self.reported = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::frame::Decoder;

    const SESSION: u64 = 7;
    const FIRST_NONCE: u64 = SESSION + 1;
    const WELCOME: Welcome = Welcome {
        nonce: FIRST_NONCE,
        version: VERSION,
        resumed: false,
        received: 0,
        window: u64::MAX,
    };

    fn connecting_host() -> Session {
        let mut host = Session::new(Role::Host, SESSION);
        host.connect();
        host
    }

    fn synced_host() -> Session {
        let mut host = connecting_host();
        host.receive(Frame::Welcome(WELCOME)).unwrap();
        host
    }

    /// Feeds operations on streams to `host` until it refuses one, and returns its reason.
    fn first_error(host: &mut Session, ops: impl IntoIterator<Item = (u64, Op)>) -> String {
        for (seq, (stream, op)) in (0..).zip(ops) {
            if let Err(error) = host.receive(Frame::Numbered { seq, stream, op }) {
                return error.to_string();
            }
        }
        panic!("the host accepted every frame");
    }

    #[test]
    fn a_guest_cannot_overfill_a_stream() {
        let mut host = synced_host();
        let data = std::iter::repeat_n((0, Op::Data(vec![0; 1024].into())), 1024);
        let error = first_error(&mut host, std::iter::once((0, Op::Open)).chain(data));
        assert!(error.contains("more data"), "{error}");
        assert_eq!(host.streams[&0].inbox.len(), WINDOW);
    }

    #[test]
    fn a_guest_cannot_open_streams_without_end() {
        let mut host = synced_host();
        let error = first_error(&mut host, (0..1_000_000).map(|n| (2 * n, Op::Open)));
        assert!(error.contains("flood"), "{error}");
        assert_eq!(host.streams.len(), MAX_PEER_STREAMS);
    }

    #[test]
    fn a_guest_cannot_invent_credit() {
        let ops = [(0, Op::Open), (0, Op::Credit(u64::MAX))];
        let error = first_error(&mut synced_host(), ops);
        assert!(error.contains("credit"), "{error}");
    }

    #[test]
    fn a_guest_cannot_open_a_stream_with_an_id_of_the_hosts() {
        let error = first_error(&mut synced_host(), [(1, Op::Open)]);
        assert!(error.contains("taken"), "{error}");
    }

    #[test]
    fn a_guest_cannot_invent_acknowledgements() {
        assert!(synced_host().receive(Frame::Ack { received: 1 }).is_err());
    }

    #[test]
    fn a_guest_that_allows_any_window_gets_the_wide_one() {
        assert_eq!(synced_host().window(1), WIDE_WINDOW);
    }

    #[test]
    fn a_guest_that_names_no_window_gets_the_narrow_one() {
        // A welcome of four fields: the start byte, the length, the kind, and then the fields.
        let mut wire: Vec<u8> = vec![0xC0, 0, 33, 3];
        for field in [FIRST_NONCE, VERSION, 0, 0] {
            wire.extend(field.to_be_bytes());
        }
        let welcome = Decoder::default().next(&mut &wire[..]).unwrap().unwrap();

        let mut host = connecting_host();
        host.receive(welcome).unwrap();
        assert!(host.synced);
        assert_eq!(host.window(1), WINDOW);
    }

    #[test]
    fn another_version_is_refused_by_number() {
        let welcome = Welcome {
            version: 99,
            ..WELCOME
        };
        let error = connecting_host()
            .receive(Frame::Welcome(welcome))
            .unwrap_err();
        assert!(matches!(error, LinkError::Version(99)));
    }
}
