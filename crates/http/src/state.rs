//! The state of our own routes: the node, and the parts of the server that only HTTP needs.
//!
//! The parts know nothing of [`App`]. Each holds the node, or is given it.

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use axum::extract::FromRef;
use dormouse_api::host::ServerStatus;
use dormouse_http_common::NodeState;
use dormouse_node::Node;
use dormouse_node::config::{self, PreviewDomain};

use crate::embedded::{Asset, Assets};
use crate::graphql::Graphql;
use crate::https::Https;
use crate::pairings::Pairings;
use crate::previews::{Links, Listeners, Proxy};

/// What every route can reach. An `App` is cheap to clone, and dereferences to the [`Node`].
#[derive(Clone)]
pub struct App(Arc<Inner>);

struct Inner {
    node: Arc<Node>,
    https: Option<Arc<Https>>,
    preview_proxy: Proxy,
    preview_listeners: Listeners,
    preview_domain: Option<PreviewDomain>,
    pairings: Pairings,
    graphql: Graphql,
    assets: Assets,
}

impl App {
    /// `previews_ip` is the address on which previews get ports of their own, and `assets` are the
    /// files of the web app.
    pub fn new(
        node: Arc<Node>,
        https: Option<Arc<Https>>,
        previews_ip: IpAddr,
        config: &config::Server,
        assets: Vec<Asset>,
    ) -> Self {
        let preview_proxy = Proxy::new(node.clone());
        let preview_listeners = Listeners::new(
            preview_proxy.clone(),
            https.clone(),
            previews_ip,
            config.preview_ports,
        );
        let graphql = Graphql::new(node.tools.clone());
        Self(Arc::new(Inner {
            node,
            https,
            preview_proxy,
            preview_listeners,
            preview_domain: config.preview_domain.clone(),
            pairings: Pairings::default(),
            graphql,
            assets: Assets::new(assets),
        }))
    }

    /// Restores the preview links and the previews' ports that an earlier server had.
    pub async fn reopen_previews(&self) -> anyhow::Result<()> {
        self.preview_links().load().await?;
        self.previews().reopen().await?;
        Ok(())
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.0.node
    }

    /// The server's own TLS. There is none if it speaks only plain HTTP.
    pub fn https(&self) -> Option<&Arc<Https>> {
        self.0.https.as_ref()
    }

    /// The previews that have a port of their own on the host.
    pub fn previews(&self) -> &Listeners {
        &self.0.preview_listeners
    }

    pub fn preview_links(&self) -> &Links {
        self.0.preview_proxy.links()
    }

    /// The domain under which previews get host names, if the operator has set one.
    pub fn preview_domain(&self) -> Option<&PreviewDomain> {
        self.0.preview_domain.as_ref()
    }

    pub(crate) fn pairings(&self) -> &Pairings {
        &self.0.pairings
    }

    pub(crate) fn graphql(&self) -> &Graphql {
        &self.0.graphql
    }

    pub(crate) fn assets(&self) -> &Assets {
        &self.0.assets
    }
}

impl Deref for App {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0.node
    }
}

impl NodeState for App {
    fn node(&self) -> &Arc<Node> {
        &self.0.node
    }
}

/// Lets the previews' middleware run with an [`App`] as its state.
impl FromRef<App> for Proxy {
    fn from_ref(app: &App) -> Self {
        app.0.preview_proxy.clone()
    }
}

/// The node's status, together with that of the server's own TLS.
pub fn status(app: &App) -> ServerStatus {
    let https = app.https().map(|https| https.status());
    dormouse_node::status::status_with_https(app, https)
}
