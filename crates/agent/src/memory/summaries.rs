//! Has the operator's model write the summaries in memories' timelines.

use std::sync::Arc;

use async_trait::async_trait;
use dormouse_gateway::Gateway;
use dormouse_memory::Summariser;
use dormouse_model::Model;
use dormouse_secrets::Secrets;
use secrecy::ExposeSecret;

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

    async fn summarise(&self, instructions: &str, text: &str) -> Result<String, String> {
        let mut key = None;
        if let Some(name) = &self.secret {
            let value = self
                .secrets
                .operators_value(name, "memory.model_secret")
                .await;
            key = Some(value.map_err(|error| error.to_string())?);
        }
        let key = key.as_ref().map(ExposeSecret::expose_secret);
        self.model
            .complete(&*self.gateway, key, instructions, text)
            .await
            .map_err(|error| error.to_string())
    }
}
