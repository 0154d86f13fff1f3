//! Connects a new account: tries its token, and finds out which kind of forge it is for.

use std::sync::Arc;

use dormouse_gateway::Gateway;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;

use crate::Error;
use crate::account::{Account, Identity, Kind, authority, parse_address};
use crate::client::Client;
use crate::text::printable_prefix;

const MAX_TOKEN: usize = 1024;

#[derive(Deserialize)]
struct User {
    id: u64,
    login: String,
    #[serde(alias = "full_name")]
    name: Option<String>,
    email: Option<String>,
}

/// Asks who the token's owner is, in the way of each kind of forge, until one way is understood.
pub async fn sign_in(
    gateway: Arc<Gateway>,
    url: &str,
    token: SecretString,
    identity: Identity,
) -> Result<Client, Error> {
    let web = parse_address(url)?;
    let token = check_token(&token)?;
    let account = Account {
        kind: Kind::GitHub,
        web,
        login: String::new(),
        name: String::new(),
        email: String::new(),
    };
    let kinds: &[Kind] = if account.is_github_com() {
        &[Kind::GitHub]
    } else {
        &[Kind::Gitea, Kind::GitHub]
    };
    let mut client = Client {
        gateway,
        name: authority(&account.web),
        account,
        token,
    };

    for &kind in kinds {
        client.account.kind = kind;
        let user = match client.get::<User>("/user").await {
            Ok(user) => user,
            // A web page, a redirect or a missing route: this is not the API of that kind.
            Err(Error::Refused {
                status: 200..400 | 404..=406,
                ..
            }) => continue,
            Err(error) => return Err(error),
        };
        set_identity(&mut client.account, identity, user);
        return Ok(client);
    }
    Err(Error::Invalid(format!(
        "{} does not answer as GitHub, Gitea or Forgejo does; give the address of its front page",
        client.account.url()
    )))
}

/// Returns `token` without the white space that was pasted around it.
fn check_token(token: &SecretString) -> Result<SecretString, Error> {
    let token = token.expose_secret().trim();
    let is_one_word = token.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_one_word || !(1..=MAX_TOKEN).contains(&token.len()) {
        let reason = format!("a token is one word of up to {MAX_TOKEN} ASCII characters");
        return Err(Error::Invalid(reason));
    }
    Ok(token.into())
}

/// What the owner has `chosen` comes first, then what the forge knows, and then a stand-in.
fn set_identity(account: &mut Account, chosen: Identity, user: User) {
    let no_reply = format!(
        "{}+{}@users.noreply.{}",
        user.id, user.login, account.web.host
    );
    account.login = printable_prefix(&user.login, 100);
    account.email = first_given([chosen.email, user.email]).unwrap_or(no_reply);
    account.name = first_given([chosen.name, user.name]).unwrap_or(user.login);
}

fn first_given(choices: [Option<String>; 2]) -> Option<String> {
    let mut texts = choices
        .into_iter()
        .flatten()
        .map(|text| printable_prefix(text.trim(), 200));
    texts.find(|text| !text.is_empty())
}
