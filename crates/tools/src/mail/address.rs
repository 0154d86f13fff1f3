//! Parses a mail address strictly, so that none can smuggle in a header or a command. Pure.

use dormouse_base::clip;

#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not one mail address; write it as name@example.com")]
pub struct InvalidAddress(String);

pub struct Address {
    /// The name that is shown beside the address.
    pub name: Option<String>,
    pub email: String,
}

impl Address {
    /// Parses `Name <a@b>` or `a@b`.
    pub fn parse(text: &str) -> Result<Self, InvalidAddress> {
        let (name, email) = split_name(text.trim());
        let is_valid_email = email
            .split_once('@')
            .is_some_and(|(user, domain)| is_plain(user) && is_plain(domain));
        // A name with an address in it would show its reader another recipient than the real one.
        let is_valid_name = !name.contains(['@', '<', '\r', '\n']);
        if !is_valid_email || !is_valid_name {
            return Err(InvalidAddress(clip(text, 100).escape_debug().to_string()));
        }
        Ok(Self {
            name: (!name.is_empty()).then(|| name.to_owned()),
            email: email.to_owned(),
        })
    }
}

/// The name, which is empty if there is none, and the address.
fn split_name(text: &str) -> (&str, &str) {
    if let Some(unclosed) = text.strip_suffix('>')
        && let Some((name, email)) = unclosed.rsplit_once('<')
    {
        return (name.trim().trim_matches('"'), email);
    }
    ("", text)
}

fn is_plain(part: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_graphic() && !b"<>(),;:\"\\@[]".contains(&byte);
    !part.is_empty() && part.bytes().all(is_allowed)
}
