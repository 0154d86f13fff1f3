//! `mcp`: a Model Context Protocol server on stdin and stdout, whose tools are a client of the API.
//!
//! Its caller is a model. So it reaches only the sandboxes that it has made, and no local file,
//! unless its options say otherwise.

mod catalog;
mod command;
mod scope;
mod tools;

use std::path::PathBuf;

use anyhow::ensure;
use clap::Args;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use self::catalog::{TOOLS, ToolSpec};
use self::scope::Scope;
use crate::exit::{self, Exit};

const INSTRUCTIONS: &str = "Each sandbox is a Linux machine of its own. It sleeps when it is idle \
    and wakes at its next use, with its files as they were, until it is deleted.";

#[derive(Args)]
pub struct McpArgs {
    /// Let the client copy files from and to this local folder.
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Let the client use all your own sandboxes, and not only those that were made through MCP.
    #[arg(long)]
    all: bool,
}

pub async fn run(args: McpArgs, end_user: Option<String>) -> Exit {
    let shared_folder = args.dir.map(fs_err::canonicalize).transpose()?;
    if let Some(folder) = &shared_folder {
        ensure!(folder.is_dir(), "`--dir` must be a folder");
    }
    let scope = Scope {
        shared_folder,
        includes_all_sandboxes: args.all,
        end_user,
    };

    let service = Server { scope }.serve(rmcp::transport::stdio()).await?;
    service.waiting().await?;
    Ok(exit::SUCCESS)
}

struct Server {
    scope: Scope,
}

impl Server {
    /// The tools that the client is offered. Those that copy local files need a shared folder.
    fn offered_tools(&self) -> Vec<&'static ToolSpec> {
        let has_folder = self.scope.shared_folder.is_some();
        TOOLS
            .iter()
            .filter(|tool| has_folder || !tool.uses_local_files())
            .collect()
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let mut info = ServerConfig::new(ServerCapabilities::builder().enable_tools().build());
        info.server_info = Implementation::new("dormouse", env!("CARGO_PKG_VERSION"));
        info.with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.offered_tools().into_iter().map(ToolSpec::describe);
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let name: &str = &request.name;
        let offered = self.offered_tools();
        let Some(tool) = offered.into_iter().find(|tool| tool.name == name) else {
            let message = format!("there is no tool named `{name}`");
            return Err(ErrorData::invalid_params(message, None));
        };

        let arguments = request.arguments.unwrap_or_default();
        let result = match tools::call(&self.scope, tool, arguments, &context.ct).await {
            Ok(result) => result,
            // A tool's failure is a result and not a protocol error, so that the model reads it.
            Err(error) => CallToolResult::error(vec![ContentBlock::text(format!("{error:#}"))]),
        };
        Ok(result.into())
    }
}
