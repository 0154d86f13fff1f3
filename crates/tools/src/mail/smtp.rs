//! Sends one message. Once its text is on its way, only the server's own refusal says that it was not sent.

use std::time::Duration;

use async_smtp::authentication::{Credentials, Mechanism};
use async_smtp::error::Error as SmtpError;
use async_smtp::{EmailAddress, Envelope, SendableEmail, SmtpClient, SmtpTransport};
use dormouse_gateway::{Host, Io};
use serde_json::json;
use tokio::io::BufStream;
use tokio::time::timeout;

use super::imap::{Mailbox, bounded};
use super::{Login, message};
use crate::mcp::Trouble;
use crate::{Input, Output, clip};

const TLS_PORT: u16 = 465;
const MAX_READ: u64 = 1 << 20;
const FILING_PATIENCE: Duration = Duration::from_secs(20);

fn explain(error: &SmtpError) -> String {
    match error {
        SmtpError::Permanent(reply) | SmtpError::Transient(reply) => {
            format!(
                "the mail server refused: {} {}",
                reply.code,
                clip(&reply.message.join(" "), 400)
            )
        }
        error => format!("SMTP failed: {error}"),
    }
}

pub async fn open(login: &Login<'_>) -> Result<SmtpTransport<BufStream<Box<dyn Io>>>, Trouble> {
    let (
        Login {
            account,
            gateway,
            secret,
            is_token,
        },
        (host, port),
    ) = (login, &login.account.smtp);
    let (host, failed) = (host.parse::<Host>().map_err(Trouble::failed)?, |error| {
        Trouble::Failed(explain(&error))
    });
    let (mut socket, mut client) = (
        bounded(
            gateway
                .dial(&host, *port)
                .await
                .map_err(|e| Trouble::Failed(e.to_string()))?,
            MAX_READ,
        ),
        SmtpClient::new().pipelining(false),
    );
    if *port != TLS_PORT {
        let clear = SmtpTransport::new(SmtpClient::new(), BufStream::new(socket))
            .await
            .map_err(failed)?;
        (socket, client) = (
            clear.starttls().await.map_err(failed)?.into_inner(),
            client.without_greeting(),
        );
    }
    let socket = gateway
        .secure(socket, &host)
        .await
        .map_err(|e| Trouble::Failed(e.to_string()))?;
    let mut transport = SmtpTransport::new(client, BufStream::new(socket))
        .await
        .map_err(failed)?;
    let credentials = Credentials::new(account.user.clone(), secret.clone());
    let signed_in = match is_token {
        true => transport
            .auth(Mechanism::Xoauth2, &credentials)
            .await
            .map(drop),
        false => {
            transport
                .try_login(&credentials, &[Mechanism::Plain, Mechanism::Login])
                .await
        }
    };
    // A refused token is a challenge, which the client does not expect.
    let refused = |error| {
        if matches!(error, SmtpError::Permanent(_) | SmtpError::Client(_)) {
            Trouble::SignIn(String::new())
        } else {
            failed(error)
        }
    };
    signed_in.map(|()| transport).map_err(refused)
}

pub async fn send(login: &Login<'_>, input: &Input, patience: Duration) -> Result<Output, Trouble> {
    let message::Written {
        id,
        recipients,
        bytes,
    } = message::write(&login.account.address, input).map_err(Trouble::Failed)?;
    let addresses: Result<Vec<_>, _> = recipients.iter().cloned().map(EmailAddress::new).collect();
    let sender = EmailAddress::new(login.account.address.clone()).map_err(Trouble::failed)?;
    let envelope = Envelope::new(Some(sender), addresses.map_err(Trouble::failed)?)
        .map_err(Trouble::failed)?;
    let silent = format!("the mail server gave no answer in {} s", patience.as_secs());
    let mut transport = timeout(patience, open(login))
        .await
        .map_err(|_| Trouble::failed(&silent))??;
    match timeout(
        patience,
        transport.send(SendableEmail::new(envelope, bytes.clone())),
    )
    .await
    {
        Ok(Ok(_)) => {}
        Ok(Err(error @ (SmtpError::Permanent(_) | SmtpError::Transient(_)))) => {
            return Err(Trouble::Failed(explain(&error)));
        }
        Ok(Err(error)) => return Err(Trouble::Unknown(explain(&error))),
        Err(_) => return Err(Trouble::Unknown(silent)),
    }
    let file = async {
        let _ = transport.quit().await; // It has the message.
        Mailbox::open(login).await?.file_as_sent(&id, &bytes).await
    };
    let is_filed = matches!(timeout(FILING_PATIENCE, file).await, Ok(Ok(())));
    let text = format!(
        "Sent to {}.{}",
        recipients.join(", "),
        if is_filed {
            ""
        } else {
            " No copy could be put among the sent mail."
        }
    );
    Ok(Output::new(
        text,
        json!({"message_id": id, "to": recipients}),
    ))
}
