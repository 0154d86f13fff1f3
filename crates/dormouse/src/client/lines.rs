//! Reads a streamed answer line by line.

use reqwest::Response;

pub struct Lines {
    response: Response,
    buffer: Vec<u8>,
}

impl Lines {
    pub fn new(response: Response) -> Self {
        Self {
            response,
            buffer: Vec::new(),
        }
    }

    /// The next line with its line feed, or `None` at the end. Cancelling the call loses nothing.
    pub async fn next(&mut self) -> reqwest::Result<Option<Vec<u8>>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.buffer.drain(..=end).collect()));
            }
            let Some(chunk) = self.response.chunk().await? else {
                return Ok(None);
            };
            self.buffer.extend_from_slice(&chunk);
        }
    }
}

/// The data in one line of a stream of server-sent events, or `None` for any other kind of line.
pub fn event_data(line: &[u8]) -> Option<&[u8]> {
    line.strip_prefix(b"data: ")
}
