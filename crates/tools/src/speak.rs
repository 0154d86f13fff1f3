//! The `speak` namespace, which uses the operator's endpoint for OpenAI's `audio/speech`.

use std::sync::Arc;
use std::time::Duration;

use dormouse_base::CallId;
use dormouse_gateway::Gateway;
use dormouse_secrets::Secrets;
use hyper::body::Incoming;
use secrecy::ExposeSecret;
use serde_json::json;

use crate::body::read_body;
use crate::tool::{Effect, FailureMessage, File, Input, Namespace, Output, Tool, ToolCaller};

const MAX_TEXT: usize = 4096;
const MAX_SOUND_BYTES: usize = 24 << 20;
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct Speech {
    /// The endpoint's URL, up to and including its `/v1`. Without one the tool is unavailable.
    pub url: Option<String>,
    pub model: String,
    /// The voice for a call that names none.
    pub voice: String,
    /// The name of the operator's secret that holds the endpoint's key.
    pub secret: Option<String>,
    pub secrets: Secrets,
    pub gateway: Arc<Gateway>,
}

impl Speech {
    /// Returns the content of a WAV file.
    async fn synthesize(&self, text: &str, voice: &str) -> Result<Vec<u8>, FailureMessage> {
        let (head, body) = self.request(text, voice).await?.into_parts();
        let sound = read_body(body, MAX_SOUND_BYTES).await?;

        // The body of an error is not shown, since it may repeat the key.
        if !head.status.is_success() {
            return Err(format!("the speech endpoint answered {}", head.status).into());
        }
        let is_wav = sound.starts_with(b"RIFF") && sound.get(8..12) == Some(b"WAVE");
        if !is_wav {
            return Err("the speech endpoint's answer is not a WAV file".into());
        }
        Ok(sound)
    }

    async fn request(
        &self,
        text: &str,
        voice: &str,
    ) -> Result<http::Response<Incoming>, FailureMessage> {
        let base = self.url.as_deref().unwrap_or_default();
        let url = format!("{}/audio/speech", base.trim_end_matches('/'));
        let request = http::Request::post(url).header("content-type", "application/json");
        let fields = json!({
            "input": text,
            "model": self.model,
            "response_format": "wav",
            "voice": voice,
        });
        let body = fields.to_string().into_bytes();

        let sent = match &self.secret {
            Some(name) => {
                let key = self.secrets.operators_value(name, "speech.secret").await?;
                let bearer = format!("Bearer {}", key.expose_secret());
                let request = request.header("authorization", bearer).body(body)?;
                self.gateway.open(request).await
            }
            None => self.gateway.open_allowing_http(request.body(body)?).await,
        };
        sent.map_err(|error| format!("the speech endpoint cannot be reached: {error}").into())
    }
}

impl Namespace for Speech {
    fn name(&self) -> &'static str {
        "speak"
    }

    fn tools(&self, _caller: &ToolCaller) -> Vec<Tool> {
        let mut say = Tool::new(
            "say",
            Effect::Write,
            "Turn a text into a WAV file. `tools notify send --file` gives that to the user.",
        )
        .required("text", "string", "What to say")
        .optional("voice", "string", "One of the endpoint's voices");
        say.schema["properties"]["text"]["maxLength"] = json!(MAX_TEXT);
        say.uses_owner_accounts = true;
        if self.url.is_none() {
            say = say.unavailable_if(Some("the server has no `speech.url`"));
        }
        vec![say]
    }

    async fn call(
        &self,
        _caller: &ToolCaller,
        _id: &CallId,
        _action: &str,
        input: &Input,
    ) -> Result<Output, FailureMessage> {
        let voice = input.maybe("voice").unwrap_or(&self.voice);
        let synthesis = self.synthesize(input.text("text"), voice);
        let Ok(result) = tokio::time::timeout(TIMEOUT, synthesis).await else {
            return Err("the speech endpoint gave no answer in time".into());
        };
        let sound = result?;

        let mut output = Output::new("", json!({"bytes": sound.len()}));
        output.files.push(File::new("speech.wav", sound));
        Ok(output)
    }
}
