//! The `speak` namespace, from the operator's endpoint for OpenAI's `audio/speech`.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dormouse_base::CallId;
use dormouse_gateway::Gateway;

use secrecy::ExposeSecret;
use serde_json::json;

use crate::{Caller, Effect, Failure, File, Input, Namespace, Output, Tool, read_body};

const MAX_TEXT: usize = 4096;
const MAX_SOUND: usize = 24 << 20;
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Speech {
    /// Up to and with its `/v1`.
    pub url: Option<String>,
    pub model: String,
    pub voice: String,
    /// One of the operator's.
    pub secret: Option<String>,
    pub secrets: dormouse_secrets::Secrets,
    pub gateway: Arc<Gateway>,
}

impl Speech {
    async fn say(&self, input: &Input) -> Result<Vec<u8>, Failure> {
        let body = json!({"model": self.model, "voice": input.maybe("voice").unwrap_or(&self.voice), "input": input.text("text"), "response_format": "wav"});
        let url = format!(
            "{}/audio/speech",
            self.url
                .as_deref()
                .unwrap_or_default()
                .trim_end_matches('/')
        );
        let (request, body) = (
            http::Request::post(url).header("content-type", "application/json"),
            body.to_string().into(),
        );
        let reply = match &self.secret {
            None => self.gateway.open_allowing_http(request.body(body)?).await,
            Some(name) => {
                let key = self.secrets.operators_value(name, "speech.secret").await?;
                self.gateway
                    .open(
                        request
                            .header("authorization", format!("Bearer {}", key.expose_secret()))
                            .body(body)?,
                    )
                    .await
            }
        };
        let (head, body) = reply
            .map_err(|why| format!("the speech endpoint cannot be reached: {why}"))?
            .into_parts();
        // Its own words may repeat the key.
        match read_body(body, MAX_SOUND).await? {
            _ if !head.status.is_success() => {
                Err(format!("the speech endpoint answered {}", head.status).into())
            }
            sound if sound.starts_with(b"RIFF") && sound.get(8..12) == Some(b"WAVE") => Ok(sound),
            _ => Err("the speech endpoint's answer is not a WAV file".into()),
        }
    }
}

#[async_trait]
impl Namespace for Speech {
    fn name(&self) -> &'static str {
        "speak"
    }

    fn tools(&self, _: &Caller) -> Vec<Tool> {
        let mut say = Tool::new(
            "say",
            Effect::Write,
            "Turn a text into a WAV file. `tools notify send --file` gives that to the user.",
        )
        .needs("text", "string", "What to say")
        .may("voice", "string", "One of the endpoint's voices");
        (say.schema["properties"]["text"]["maxLength"], say.personal) = (MAX_TEXT.into(), true);
        vec![
            say.lacking(
                self.url
                    .is_none()
                    .then_some("the server has no `speech.url`"),
            ),
        ]
    }

    async fn call(
        &self,
        _: &Caller,
        _: &CallId,
        _: &str,
        input: &Input,
    ) -> Result<Output, Failure> {
        let sound = tokio::time::timeout(PATIENCE, self.say(input))
            .await
            .map_err(|_| "the speech endpoint gave no answer in time")??;
        Ok(Output {
            value: json!({"bytes": sound.len()}),
            text: String::new(),
            files: vec![File::new("speech.wav", sound)],
        })
    }
}
