//! The `vault` namespace: the user's logins, cards and addresses.
//!
//! No argument and no result is ever a secret.

use std::sync::Arc;

use dormouse_api::vault::ItemKind;
use dormouse_base::CallId;
use dormouse_browser::Client;
use dormouse_tools::{Effect, FailureMessage, Input, Namespace, Output, Tool, ToolCaller};
use serde_json::json;

use super::browser_client::{BrowserClient, on_page, personal_for_sandboxes};
use super::{Toolbox, unknown_action};

const MAX_LISTED: usize = 100;

pub struct Vault(pub Arc<Toolbox>);

impl Namespace for Vault {
    fn name(&self) -> &'static str {
        "vault"
    }

    fn tools(&self, caller: &ToolCaller) -> Vec<Tool> {
        let tools = [
            delete_tool(),
            fill_tool(),
            list_tool(),
            request_tool(),
            update_tool(),
        ];
        personal_for_sandboxes(caller, tools)
    }

    async fn call(
        &self,
        caller: &ToolCaller,
        call: &CallId,
        action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let toolbox = &self.0;
        let client = BrowserClient::new(toolbox, caller, call)?;
        match action {
            "delete" => delete(toolbox, &client, input).await,
            "fill" => client.step("fill", input).await,
            "list" => list(toolbox, &client, input).await,
            "request" => request(toolbox, &client, input).await,
            "update" => update(toolbox, &client, input).await,
            _ => Err(unknown_action(action)),
        }
    }
}

fn delete_tool() -> Tool {
    Tool::new(
        "delete",
        Effect::Delete,
        "Delete a login, a card or an address.",
    )
    .required("item", "string", "Its name, or its id")
}

async fn delete(
    toolbox: &Toolbox,
    client: &BrowserClient<'_>,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let vault = &toolbox.browsers.vault;
    let deleted = vault.delete(client.principal(), input.text("item")).await?;
    Ok(Output::new("Deleted.", json!(deleted)))
}

fn fill_tool() -> Tool {
    on_page(Tool::new(
        "fill",
        Effect::Write,
        "Fill the current page's form and submit it, without seeing the secret. \
         Call it again on each further page. A card asks the user first.",
    ))
    .optional(
        "kind",
        "login|code|card|address",
        "The default is login. A code is a one-time code",
    )
    .optional("item", "string", "Its id or its name, if several fit")
    .optional(
        "from",
        "totp|mail|user",
        "Where a code comes from. The default is the first of these that the user has",
    )
    .optional(
        "field",
        "string[]",
        "PURPOSE=REF, as in password=e7, if it does not find the fields itself",
    )
    .optional(
        "submit",
        "string",
        "The reference of the button to click, in place of Enter",
    )
    .optional(
        "no_submit",
        "boolean",
        "Only fill a card. An address is submitted only with `--submit`",
    )
}

fn list_tool() -> Tool {
    Tool::new(
        "list",
        Effect::Read,
        "List the user's logins, cards and addresses, up to 100.",
    )
    .optional("search", "string", "A URL, a host or a part of a name")
    .optional("kind", "login|card|address", "Only these")
}

async fn list(
    toolbox: &Toolbox,
    client: &BrowserClient<'_>,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let vault = &toolbox.browsers.vault;
    let kind = kind_argument(input)?;
    let search = input.maybe("search");
    let items = vault.list(client.principal(), kind, search).await?;

    let listed = items.iter().take(MAX_LISTED).map(|item| json!(item));
    let mut output = Output::list(
        listed.collect(),
        "The vault has none; `tools vault request` asks the user for one.",
    );
    if items.len() > MAX_LISTED {
        output.text += &format!("\n[There are {}. Use `--search`.]", items.len());
    }
    Ok(output)
}

fn request_tool() -> Tool {
    Tool::new(
        "request",
        Effect::Write,
        "Send the user a link at which to enter what the vault lacks. \
         You get a message once they have.",
    )
    .optional(
        "url",
        "string",
        "Of the page or the frame that asks for the login",
    )
    .optional("kind", "login|card|address", "The default is login")
    .optional(
        "item",
        "string",
        "One that is to be entered again, such as a login whose password is wrong",
    )
    .optional("reason", "string", "What it is for")
}

async fn request(
    toolbox: &Toolbox,
    client: &BrowserClient<'_>,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let vault = &toolbox.browsers.vault;
    let kind = kind_argument(input)?.unwrap_or_default();
    let url = input.maybe("url");
    let item = input.maybe("item");
    let reason = input.maybe("reason");

    // The vault returns the link only if it has not sent it to the user.
    let Some(app_path) = vault.request(client, kind, url, item, reason).await? else {
        let text = "The user has been sent a link, which lasts 15 minutes. \
                    End your turn: you get a message once they have used it.";
        return Ok(Output::new(text, json!({"sent": true})));
    };
    let link = toolbox.link_to(&app_path);
    let text = format!("This link works once, for 15 minutes: {link}");
    Ok(Output::new(text, json!({"url": link})))
}

fn update_tool() -> Tool {
    Tool::new(
        "update",
        Effect::Write,
        "Rename an item, or ask the user to widen a login. \
         For a new password, use `request --item`.",
    )
    .required("item", "string", "Its id or its name")
    .optional("name", "string", "Its new name")
    .optional("url", "string", "Another origin at which it may be filled")
    .optional(
        "mail_from",
        "string",
        "The address or the domain that mails its codes, if that is not the site's",
    )
}

async fn update(
    toolbox: &Toolbox,
    client: &BrowserClient<'_>,
    input: &Input,
) -> Result<Output, FailureMessage> {
    let vault = &toolbox.browsers.vault;
    let item = input.text("item");
    let name = input.maybe("name");
    let url = input.maybe("url");
    let mail_from = input.maybe("mail_from");
    let updated = vault.update(client, item, name, url, mail_from).await?;
    Ok(Output::json(json!(updated)))
}

fn kind_argument(input: &Input) -> serde_json::Result<Option<ItemKind>> {
    serde_json::from_value(input.arguments["kind"].clone())
}
