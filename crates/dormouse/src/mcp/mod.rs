//! `mcp`: a Model Context Protocol server on stdin and stdout, whose tools are a client of the API.
//!
//! Its caller is a model. So it reaches only the sandboxes that it has made, and no local file, unless it is told to.

mod command;
mod tools;

use std::path::PathBuf;

use anyhow::ensure;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

const INSTRUCTIONS: &str = "Each sandbox is a Linux machine of its own. It sleeps when it is idle and wakes at its next \
    use, with its files as they were, until it is deleted.";

struct Server {
    /// The local folder that files may be copied from and to.
    folder: Option<PathBuf>,
    /// Whether it may use sandboxes that it has not made.
    reaches_all: bool,
    /// The end user that it acts for. With none, it reaches no end user's sandbox.
    end_user: Option<String>,
}

pub async fn serve(
    folder: Option<PathBuf>,
    reaches_all: bool,
    end_user: Option<String>,
) -> anyhow::Result<()> {
    let folder = folder.map(fs_err::canonicalize).transpose()?;
    ensure!(
        folder.as_ref().is_none_or(|folder| folder.is_dir()),
        "`--dir` must be a folder"
    );
    Server {
        folder,
        reaches_all,
        end_user,
    }
    .serve(rmcp::transport::stdio())
    .await?
    .waiting()
    .await?;
    Ok(())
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
        Ok(ListToolsResult::with_all_items(self.tools()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if self.tools().iter().all(|tool| tool.name != request.name) {
            return Err(ErrorData::invalid_params(
                format!("there is no tool named `{}`", request.name),
                None,
            ));
        }
        // A tool's failure is a result, so that the model reads it.
        let result = self
            .call(
                &request.name,
                request.arguments.unwrap_or_default(),
                &context.ct,
            )
            .await;
        Ok(result
            .unwrap_or_else(|error| {
                CallToolResult::error(vec![ContentBlock::text(format!("{error:#}"))])
            })
            .into())
    }
}
