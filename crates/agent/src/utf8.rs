//! Turns a process's output into text as it arrives.

/// Takes the text out of `bytes`, and leaves only the start of a character that is not complete.
pub fn take_text(bytes: &mut Vec<u8>) -> String {
    let invalid_end = match bytes.utf8_chunks().last() {
        Some(chunk) => chunk.invalid(),
        None => &[],
    };
    let is_incomplete = str::from_utf8(invalid_end).is_err_and(|error| error.error_len().is_none());
    let kept = if is_incomplete { invalid_end.len() } else { 0 };
    let complete = bytes.len() - kept;
    String::from_utf8_lossy(bytes.drain(..complete).as_slice()).into_owned()
}
