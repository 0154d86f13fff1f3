//! Has the operator's model write the summaries in memories' timelines.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_gateway::Gateway;
use dormouse_memory::Summariser;
use dormouse_model::Model;
use dormouse_secrets::Secrets;
use secrecy::ExposeSecret;

/// The setting that names the secret, which an error about that secret mentions.
const SECRET_SETTING: &str = "memory.model_secret";

pub struct ModelSummariser {
    pub model: Model,
    /// The name of the operator's secret that holds the API key, if the model needs one.
    pub secret: Option<String>,
    pub gateway: Arc<Gateway>,
    pub secrets: Secrets,
}

#[async_trait]
impl Summariser for ModelSummariser {
    fn name(&self) -> &str {
        &self.model.name
    }

    async fn summarise(&self, instructions: &str, text: &str) -> anyhow::Result<String> {
        let secret = match &self.secret {
            Some(name) => Some(self.secrets.operators_value(name, SECRET_SETTING).await?),
            None => None,
        };
        let key = secret.as_ref().map(ExposeSecret::expose_secret);
        let summary = self
            .model
            .complete(&*self.gateway, key, instructions, text)
            .await?;
        Ok(summary)
    }
}
