//! Lists the tools that there are for a caller, each with its permission.
//!
//! Help and the check of a call both ask here. This module makes no call.

use std::sync::Arc;

use dormouse_api::tools::ToolRules;
use dormouse_base::{UserId, clip};

use crate::connections::Connections;
use crate::error::Error;
use crate::grants::Grants;
use crate::permission::{Permission, ToolWithPermission};
use crate::tool::{ASYNC, DynNamespace, Effect, Role, Tool, ToolCaller, ToolGroup};
use crate::{mail, names};

const MAX_CONNECTION_NAME: usize = 40;
/// The names that no connection may have: the words that the `tools` command itself understands,
/// and built-in namespaces that have never been free.
///
/// Do not add a new namespace here, since a user may already have a connection with its name. Such
/// a connection takes the namespace's place.
const RESERVED_NAMES: &[&str] = &[
    ASYNC,
    "help",
    "account",
    "agent_message",
    "browser_guidance",
    "cloud_browser",
    "cloud_browser_scheduler",
    "memory",
    "notify",
    "observations",
    "schedule",
    "speak",
    "vault",
    "web",
];

pub struct Catalog {
    builtin: Vec<Box<dyn DynNamespace>>,
    connections: Arc<Connections>,
    grants: Arc<Grants>,
}

impl Catalog {
    pub fn new(
        builtin: Vec<Box<dyn DynNamespace>>,
        connections: Arc<Connections>,
        grants: Arc<Grants>,
    ) -> Self {
        Self {
            builtin,
            connections,
            grants,
        }
    }

    /// The built-in namespace of this name, even if a connection has taken its place.
    pub fn builtin(&self, name: &str) -> Option<&dyn DynNamespace> {
        let found = self.builtin.iter().find(|builtin| builtin.name() == name)?;
        Some(&**found)
    }

    pub fn check_connection_name(&self, name: &str) -> Result<(), Error> {
        let is_allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-');
        let is_well_formed = name.len() <= MAX_CONNECTION_NAME
            && name.starts_with(|first: char| first.is_ascii_lowercase())
            && name.bytes().all(is_allowed);
        if !is_well_formed {
            return Err(Error::invalid(
                "a connection's name is up to 40 small letters, digits, `-` and `_`, \
                 starting with a letter",
            ));
        }

        if RESERVED_NAMES.contains(&name) {
            return Err(Error::Invalid(format!(
                "`{name}` is built in; choose another name"
            )));
        }
        Ok(())
    }

    pub async fn find(
        &self,
        caller: &ToolCaller,
        namespace: &str,
        action: &str,
    ) -> Result<ToolWithPermission, Error> {
        let missing = |hint: &str| {
            Error::Missing(format!(
                "`{namespace}` has no action `{}`{hint} (`tools help {namespace}` lists them)",
                clip(action, 80)
            ))
        };

        let mut tools = self.list(caller, Some(namespace)).await?;
        let exact_name = match names::find(action, &tools, |listed| listed.tool.action.as_str()) {
            Ok(found) => found.tool.action.clone(),
            Err(error) => return Err(missing(&error.hint())),
        };
        tools.retain(|listed| listed.tool.action == exact_name);
        tools.pop().ok_or_else(|| missing(""))
    }

    /// The tools of one namespace, or of all.
    pub async fn list(
        &self,
        caller: &ToolCaller,
        namespace: Option<&str>,
    ) -> Result<Vec<ToolWithPermission>, Error> {
        // The usual call is of a built-in tool, and need not read the connections.
        let builtin = match namespace {
            Some(name) => self.builtin_unless_replaced(&caller.owner, name).await?,
            None => None,
        };
        let connected = match builtin {
            Some(_) => Vec::new(),
            None => self.connections.tools(&caller.owner).await?,
        };
        // The rules are read last, so that a new connection is never judged by the rules of the
        // one that it replaced.
        let rules = self.grants.rules(caller).await?;
        let neighbours = self.grants.neighbours(caller).await?;

        let mut groups = match builtin {
            Some(builtin) => vec![builtin_group(builtin, caller)],
            None => self.all_groups(caller, connected, &rules),
        };
        if let Some(wanted) = namespace {
            keep_only(&mut groups, wanted)?;
        }

        let mut tools = Vec::new();
        for group in groups {
            for mut tool in group.tools {
                // Help shows a schema's options in the order of its keys.
                tool.schema.sort_all_objects();
                let listed = ToolWithPermission::new(&group.namespace, tool, caller, &rules);
                tools.push(listed.limited_by(caller, &neighbours));
            }
        }
        Ok(tools)
    }

    async fn builtin_unless_replaced(
        &self,
        owner: &UserId,
        name: &str,
    ) -> Result<Option<&dyn DynNamespace>, Error> {
        let Some(builtin) = self.builtin(name) else {
            return Ok(None);
        };
        if !RESERVED_NAMES.contains(&name) {
            let connected = self.connections.tools(owner).await?;
            if has_namespace(&connected, name) {
                return Ok(None);
            }
        }
        Ok(Some(builtin))
    }

    /// Every namespace that the caller may know of, sorted by name.
    fn all_groups(
        &self,
        caller: &ToolCaller,
        connected: Vec<ToolGroup>,
        rules: &ToolRules,
    ) -> Vec<ToolGroup> {
        let mut groups = Vec::new();
        for builtin in &self.builtin {
            groups.push(builtin_group(&**builtin, caller));
        }
        groups.push(async_group());
        groups.retain(|group| !has_namespace(&connected, &group.namespace));

        for connection in connected {
            if may_know_of(&connection, caller, rules) {
                groups.push(connection);
            }
        }
        if !has_namespace(&groups, mail::NAME) {
            groups.push(unconnected_mail_group());
        }
        groups.sort_by(|a, b| a.namespace.cmp(&b.namespace));
        groups
    }
}

fn has_namespace(groups: &[ToolGroup], name: &str) -> bool {
    groups.iter().any(|group| group.namespace == name)
}

fn keep_only(groups: &mut Vec<ToolGroup>, wanted: &str) -> Result<(), Error> {
    let found = names::find(wanted, groups.as_slice(), |group| group.namespace.as_str());
    let exact_name = match found {
        Ok(group) => group.namespace.clone(),
        Err(error) => {
            return Err(Error::Missing(format!(
                "there is no namespace `{}`{} (`tools --help` lists them)",
                clip(wanted, 80),
                error.hint()
            )));
        }
    };
    groups.retain(|group| group.namespace == exact_name);
    Ok(())
}

/// An end user or a sandbox with no chat learns of a connection only if it has a tool for them.
fn may_know_of(connection: &ToolGroup, caller: &ToolCaller, rules: &ToolRules) -> bool {
    if caller.end_user.is_none() && caller.role != Role::Sandbox {
        return true;
    }
    connection.tools.iter().any(|tool| {
        let listed = ToolWithPermission::new(&connection.namespace, tool.clone(), caller, rules);
        !matches!(listed.permission, Permission::Unavailable(_))
    })
}

fn builtin_group(builtin: &dyn DynNamespace, caller: &ToolCaller) -> ToolGroup {
    ToolGroup {
        namespace: builtin.name().to_owned(),
        tools: builtin.tools(caller),
    }
}

/// The tools that look at a caller's earlier calls. `command` carries them out.
fn async_group() -> ToolGroup {
    let list = Tool::new(
        "list",
        Effect::Read,
        "List your latest calls, with their handles and how they stand.",
    );
    let wait = Tool::new(
        "wait",
        Effect::Read,
        "Wait for a call that has given you a handle, and print its result.",
    )
    .required("handle", "string", "As the call printed it")
    .optional(
        "timeout",
        "integer",
        "In seconds: 100 unless you say, and 3600 at most",
    );
    ToolGroup {
        namespace: ASYNC.to_owned(),
        tools: vec![list, wait],
    }
}

/// The mail tools are listed even without an account, so that an agent can say how to get them.
fn unconnected_mail_group() -> ToolGroup {
    let reason = "no mail account is connected for you; \
                  the owner can do that in the app's settings";
    let tools = mail::tools()
        .into_iter()
        .map(|tool| tool.unavailable_if(Some(reason)))
        .collect();
    ToolGroup {
        namespace: mail::NAME.to_owned(),
        tools,
    }
}
