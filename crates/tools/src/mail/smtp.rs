//! Sends one message. Once its text is on its way, only the server's own refusal says that it was
//! not sent.

use std::time::Duration;

use async_smtp::authentication::{Credentials, Mechanism};
use async_smtp::error::Error as SmtpError;
use async_smtp::{EmailAddress, Envelope, SendableEmail, SmtpClient, SmtpTransport};
use dormouse_base::clip;
use dormouse_gateway::{Host, Io};
use serde_json::json;
use tokio::io::BufStream;

use super::account::{Login, SMTP_TLS_PORT, Secret};
use super::draft::{self, Draft};
use super::imap::Mailbox;
use super::no_answer;
use super::stream::limit_reads;
use crate::reply::ConnectionError;
use crate::tool::{Input, Output};

/// The most bytes that the server may send in one session.
const MAX_SESSION_BYTES: u64 = 1 << 20;
/// How long it may take to put a copy among the sent mail.
const FILING_TIMEOUT: Duration = Duration::from_secs(20);

type Transport = SmtpTransport<BufStream<Box<dyn Io>>>;

/// Connects to the account's SMTP server, and logs in.
pub async fn open(login: &Login<'_>) -> Result<Transport, ConnectionError> {
    let mut transport = connect(login).await?;
    match log_in(&mut transport, login).await {
        Ok(()) => Ok(transport),
        // A refused token comes as a challenge, which the client reports as an error of its own.
        Err(SmtpError::Permanent(_) | SmtpError::Client(_)) => Err(ConnectionError::unauthorized()),
        Err(error) => Err(failed(error)),
    }
}

async fn connect(login: &Login<'_>) -> Result<Transport, ConnectionError> {
    let (host, port) = &login.account.smtp;
    let host: Host = host.parse().map_err(ConnectionError::failed)?;
    let dialed = login.gateway.dial(&host, *port).await;
    let mut socket = limit_reads(dialed.map_err(ConnectionError::failed)?, MAX_SESSION_BYTES);

    let mut client = SmtpClient::new().pipelining(false);
    if *port != SMTP_TLS_PORT {
        let plain = handshake(SmtpClient::new(), socket).await?;
        socket = plain.starttls().await.map_err(failed)?.into_inner();
        client = client.without_greeting();
    }
    let secured = login.gateway.secure(socket, &host).await;
    handshake(client, secured.map_err(ConnectionError::failed)?).await
}

async fn handshake(client: SmtpClient, socket: Box<dyn Io>) -> Result<Transport, ConnectionError> {
    let stream = BufStream::new(socket);
    SmtpTransport::new(client, stream).await.map_err(failed)
}

async fn log_in(transport: &mut Transport, login: &Login<'_>) -> Result<(), SmtpError> {
    let user = login.account.user.clone();
    match &login.secret {
        Secret::Token(token) => {
            let credentials = Credentials::new(user, token.clone());
            transport.auth(Mechanism::Xoauth2, &credentials).await?;
            Ok(())
        }
        Secret::Password(password) => {
            let credentials = Credentials::new(user, password.clone());
            let mechanisms = [Mechanism::Plain, Mechanism::Login];
            transport.try_login(&credentials, &mechanisms).await
        }
    }
}

/// Carries out the `send` tool. Logging in and sending may each take `timeout`.
pub async fn send(
    login: &Login<'_>,
    input: &Input,
    timeout: Duration,
) -> Result<Output, ConnectionError> {
    let from = &login.account.address;
    let draft = draft::compose(from, input).map_err(ConnectionError::failed)?;
    let email = SendableEmail::new(envelope(from, &draft.recipients)?, draft.bytes.clone());

    let Ok(opened) = tokio::time::timeout(timeout, open(login)).await else {
        return Err(ConnectionError::Failed(no_answer(timeout)));
    };
    let mut transport = opened?;
    match tokio::time::timeout(timeout, transport.send(email)).await {
        Ok(Ok(_)) => {}
        Ok(Err(refusal @ (SmtpError::Permanent(_) | SmtpError::Transient(_)))) => {
            return Err(failed(refusal));
        }
        Ok(Err(error)) => return Err(ConnectionError::Unknown(explain(&error))),
        Err(_) => return Err(ConnectionError::Unknown(no_answer(timeout))),
    }

    let mut text = format!("Sent to {}.", draft.recipients.join(", "));
    let filing = quit_then_file(&mut transport, login, &draft);
    let filed = tokio::time::timeout(FILING_TIMEOUT, filing).await;
    if !matches!(filed, Ok(Ok(()))) {
        tracing::warn!("cannot put a copy among the sent mail");
        text += " No copy could be put among the sent mail.";
    }
    let value = json!({"message_id": draft.message_id, "to": draft.recipients});
    Ok(Output::new(text, value))
}

fn envelope(from: &str, recipients: &[String]) -> Result<Envelope, ConnectionError> {
    let parse =
        |address: &str| EmailAddress::new(address.to_owned()).map_err(ConnectionError::failed);
    let sender = parse(from)?;
    let mut addresses = Vec::new();
    for recipient in recipients {
        addresses.push(parse(recipient)?);
    }
    Envelope::new(Some(sender), addresses).map_err(ConnectionError::failed)
}

async fn quit_then_file(
    transport: &mut Transport,
    login: &Login<'_>,
    draft: &Draft,
) -> Result<(), ConnectionError> {
    // The server has accepted the message, so a failure here changes nothing.
    let _ = transport.quit().await;
    let mut mailbox = Mailbox::open(login).await?;
    mailbox.file_as_sent(&draft.message_id, &draft.bytes).await
}

fn failed(error: SmtpError) -> ConnectionError {
    ConnectionError::Failed(explain(&error))
}

fn explain(error: &SmtpError) -> String {
    match error {
        SmtpError::Permanent(reply) | SmtpError::Transient(reply) => {
            let message = clip(&reply.message.join(" "), 400);
            format!("the mail server refused: {} {message}", reply.code)
        }
        error => format!("SMTP failed: {error}"),
    }
}
