//! The `vault` namespace. No argument and no result is a secret.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_api::vault::ItemKind;
use dormouse_tools::{Caller, Effect, Failure, Input, Namespace, Output, Tool};
use serde_json::json;

use super::Toolbox;
use super::browser::on_page;
use super::visitor::{Visitor, offered};

const MAX_LISTED: usize = 100;

pub struct Vault(pub Arc<Toolbox>);

#[async_trait]
impl Namespace for Vault {
    fn name(&self) -> &'static str {
        "vault"
    }

    fn tools(&self, caller: &Caller) -> Vec<Tool> {
        offered(caller, [
            Tool::new("delete", Effect::Delete, "Delete a login, a card or an address.").needs("item", "string", "Its name, or its id"),
            on_page(Tool::new("fill", Effect::Write, "Fill the current page's form and submit it, without seeing the secret. Call it again on each further page. A card asks the user first."))
                .may("kind", "login|code|card|address", "The default is login. A code is a one-time code")
                .may("item", "string", "Its id or its name, if several fit")
                .may("from", "totp|mail|user", "Where a code comes from. The default is the first of these that the user has")
                .may("field", "string[]", "PURPOSE=REF, as in password=e7, if it does not find the fields itself")
                .may("submit", "string", "The reference of the button to click, in place of Enter")
                .may("no_submit", "boolean", "Only fill a card. An address is submitted only with `--submit`"),
            Tool::new("list", Effect::Read, "List the user's logins, cards and addresses, up to 100.")
                .may("search", "string", "A URL, a host or a part of a name")
                .may("kind", "login|card|address", "Only these"),
            Tool::new("request", Effect::Write, "Send the user a link at which to enter what the vault lacks. You get a message once they have.")
                .may("url", "string", "Of the page or the frame that asks for the login")
                .may("kind", "login|card|address", "The default is login")
                .may("item", "string", "One that is to be entered again, such as a login whose password is wrong")
                .may("reason", "string", "What it is for"),
            Tool::new("update", Effect::Write, "Rename an item, or ask the user to widen a login. For a new password, use `request --item`.")
                .needs("item", "string", "Its id or its name")
                .may("name", "string", "Its new name")
                .may("url", "string", "Another origin at which it may be filled")
                .may("mail_from", "string", "The address or the domain that mails its codes, if that is not the site's"),
        ])
    }

    async fn call(
        &self,
        caller: &Caller,
        id: &str,
        action: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let (vault, visitor) = (&self.0.browsers.vault, Visitor::new(&self.0, caller, id)?);
        let (item, kind) = (
            input.text("item"),
            serde_json::from_value::<Option<ItemKind>>(input.arguments["kind"].clone())?,
        );
        Ok(match action {
            "fill" => visitor.step(action, input).await?,
            "delete" => Output::new("Deleted.", json!(vault.delete(&visitor.whose, item).await?)),
            "update" => Output::json(json!(
                vault
                    .update(
                        &visitor,
                        item,
                        input.maybe("name"),
                        input.maybe("url"),
                        input.maybe("mail_from")
                    )
                    .await?
            )),
            "request" => {
                let (kind, url, reason) = (
                    kind.unwrap_or_default(),
                    input.maybe("url"),
                    input.maybe("reason"),
                );
                match vault
                    .request(&visitor, kind, url, input.maybe("item"), reason)
                    .await?
                {
                    Some(place) => {
                        let link = format!("{}/#/{place}", self.0.origin);
                        Output::new(
                            format!("This link works once, for 15 minutes: {link}"),
                            json!({"url": link}),
                        )
                    }
                    None => Output::new(
                        "The user has been sent a link, which lasts 15 minutes. End your turn: you get a message once they have used it.",
                        json!({"sent": true}),
                    ),
                }
            }
            _ => {
                let all = vault
                    .list(&visitor.whose, kind, input.maybe("search"))
                    .await?;
                let mut output = Output::list(
                    all.iter()
                        .take(MAX_LISTED)
                        .map(|item| json!(item))
                        .collect(),
                    "The vault has none; `tools vault request` asks the user for one.",
                );
                output.text.extend(
                    (all.len() > MAX_LISTED)
                        .then(|| format!("\n[There are {}. Use `--search`.]", all.len())),
                );
                output
            }
        })
    }
}
