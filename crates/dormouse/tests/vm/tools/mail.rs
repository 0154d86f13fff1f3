//! Mail, against Dovecot and aiosmtpd.

use std::fs;
use std::process::Child;

use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::{agent, call, open_approval, python, spawn_tools};
use crate::support::acme::self_signed;
use crate::support::chat::{Chat, ChatIds};
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::{Ran, send};
use crate::support::origin::{Origin, ReceivedRequest};
use crate::support::{Host, args, assert_has, assert_lacks, between, scenario};

/// The password of the one account, `ada@mail.test`.
pub const MAIL_PASSWORD: &str = "app-password-1";
/// The usual ports of IMAP and SMTP, each with TLS and with STARTTLS, in the order in which
/// fixtures/mail.py takes them.
const USUAL_PORTS: [u16; 4] = [993, 143, 465, 587];

/// Connects the account with a password.
pub fn connect_mail(host: &Host, password: &str) -> Ran {
    let add = args("tool add mail --address ada@mail.test --imap mail.test --smtp mail.test");
    host.pipe(&add, password.as_bytes())
}

/// The IMAP and SMTP servers of `mail.test`.
pub struct MailServers {
    _running: Daemon,
    folder: tempfile::TempDir,
    /// The ports of loopback that stand in for [`USUAL_PORTS`].
    ports: [u16; 4],
}

impl MailServers {
    pub fn start() -> Self {
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        let (certificate, key) = self_signed(&["mail.test"]);
        fs::write(folder.path().join("cert.pem"), certificate).unwrap();
        fs::write(folder.path().join("key.pem"), key).unwrap();

        let ports = USUAL_PORTS.map(|_| free_port());
        let mut command = python("mail.py");
        command
            .arg(tool("dovecot"))
            .arg(folder.path())
            .args(ports.map(|port| port.to_string()));
        Self {
            _running: Daemon::start(&mut command, ports[3]),
            folder,
            ports,
        }
    }

    /// The line of `[gateway]` that trusts the servers' certificate.
    pub fn ca_line(&self) -> String {
        format!("extra_ca = ['{}/cert.pem']\n", self.folder.path().display())
    }

    /// The lines of `[gateway.hosts]` that send `mail.test` here.
    pub fn host_lines(&self) -> String {
        let mut lines = String::new();
        for (usual, port) in USUAL_PORTS.into_iter().zip(self.ports) {
            lines += &format!("'mail.test:{usual}' = 'tcp://127.0.0.1:{port}'\n");
        }
        lines
    }

    /// Puts a message in the inbox, as the file `name`.
    pub fn deliver(&self, name: &str, message: &str) {
        fs::write(self.folder.path().join("Maildir/new").join(name), message).unwrap();
    }

    /// The messages that the SMTP server has accepted, oldest first.
    pub fn sent(&self) -> Vec<String> {
        let folder = self.folder.path().join("sent");
        (1..)
            .map_while(|number| fs::read_to_string(folder.join(format!("{number}.eml"))).ok())
            .collect()
    }
}

scenario!(
    the_owners_mail: start_mail =>
    needs_an_account,
    connects_only_with_the_right_password,
    is_searched_by_an_encoded_subject,
    takes_no_command_from_a_search,
    is_read_as_markdown_with_its_attachments,
    gives_a_code_only_from_the_real_sender,
    is_marked_as_read,
    is_moved_to_the_trash_only_by_deleting,
    names_a_message_that_is_missing,
    sends_a_reply_with_an_attachment,
    files_what_it_has_sent,
    tells_a_refusal_from_an_unknown_outcome,
    connects_by_oauth,
    works_with_a_refreshed_token,
);

/// A receipt in Latin-1 HTML, with an attachment whose name climbs out of its folder.
const RECEIPT: &str = "From: =?iso-8859-1?q?Zo=EB?= <zoe@shop.test>
Subject: =?utf-8?q?Re=C3=A7u?=
Message-ID: <one@shop.test>
Content-Type: multipart/mixed; boundary=b

--b
Content-Type: text/html; charset=iso-8859-1
Content-Transfer-Encoding: quoted-printable

<p>Caf=E9 <b>paid</b>
--b
Content-Disposition: attachment; filename=\"../../bill.pdf\"

PDF
--b--
";
const REAL_CODE: &str =
    "From: no-reply@mail.bank.test\nSubject: Sign in\n\nOrder 48213. Your code is 902 114.\n";
const FORGED_CODE: &str =
    "From: \"bank.test\" <x@evil.test>\nSubject: Sign in\n\nYour code is 666666.\n";

struct Mailbox {
    host: Host,
    servers: MailServers,
    /// The OAuth server, `login.test`.
    issuer: Origin,
    /// The uid of [`RECEIPT`], once it has been found.
    receipt_uid: String,
}

impl Mailbox {
    fn mail(&self, words: &[&str]) -> Ran {
        call(&self.host, &[&["mail"], words].concat())
    }

    fn json(&self, words: &[&str]) -> Value {
        let printed = self.mail(&[words, &["--json"]].concat()).ok();
        serde_json::from_str(&printed).unwrap()
    }

    /// Answers the receipt, with an attachment and a line that is only a dot.
    fn reply_to(&self, address: &str) -> Ran {
        let mut words = args("send --in-reply-to one@shop.test --attach note.txt");
        words.extend([
            "--to",
            address,
            "--subject",
            "Re: Reçu",
            "--body",
            "Thanks\n.\nAda",
        ]);
        self.mail(&words)
    }
}

/// Gives a token that the mail servers refuse, and a good one only when that is refreshed.
fn issue_token(request: &ReceivedRequest) -> Response {
    let is_refresh = request.body.contains("grant_type=refresh_token");
    let token = if is_refresh {
        "good-token-2"
    } else {
        "stale-token"
    };
    let body = json!({"access_token": token, "refresh_token": "refresh-1", "expires_in": 3600});
    axum::Json(body).into_response()
}

fn start_mail() -> Mailbox {
    let servers = MailServers::start();
    let issuer = Origin::start(issue_token);
    let config = [
        servers.ca_line(),
        issuer.serving(&["login.test"]),
        servers.host_lines(),
    ];
    let host = Host::start(&config.concat());
    host.write("note.txt", "attached");
    Mailbox {
        host,
        servers,
        issuer,
        receipt_uid: String::new(),
    }
}

fn needs_an_account(mailbox: &Mailbox) {
    mailbox
        .mail(&["list"])
        .fails("no mail account is connected");
}

fn connects_only_with_the_right_password(Mailbox { host, .. }: &Mailbox) {
    connect_mail(host, "wrong").fails("refuses the key, password");
    connect_mail(host, &format!("{MAIL_PASSWORD}\r\n")).ok();
}

fn is_searched_by_an_encoded_subject(mailbox: &mut Mailbox) {
    mailbox.servers.deliver("1", RECEIPT);
    mailbox.servers.deliver("2", REAL_CODE);
    mailbox.servers.deliver("3", FORGED_CODE);

    let found = mailbox.json(&["list", "--subject", "reçu"]);

    assert_eq!(found.as_array().unwrap().len(), 1, "{found}");
    assert_eq!(found[0]["from"], "Zoë <zoe@shop.test>");
    assert_eq!(found[0]["unread"], true);
    mailbox.receipt_uid = found[0]["uid"].to_string();
}

fn takes_no_command_from_a_search(mailbox: &Mailbox) {
    assert_eq!(
        mailbox.json(&["list", "--text", "\"\r\nx LOGOUT"]),
        json!([])
    );
}

fn is_read_as_markdown_with_its_attachments(mailbox: &Mailbox) {
    let message = mailbox.json(&["read", &mailbox.receipt_uid, "--attachments"]);

    assert_eq!(message["body"], "Café **paid**");
    let attachment = mailbox
        .host
        .folder
        .join(message["files"][0].as_str().unwrap());
    assert_eq!(fs::read(attachment).unwrap(), b"PDF");
}

fn gives_a_code_only_from_the_real_sender(mailbox: &Mailbox) {
    assert_eq!(mailbox.mail(&args("code --from bank.test")).ok(), "902114");
    mailbox
        .mail(&args("code --from other.test --timeout 0"))
        .fails("no mail with a code");
}

fn is_marked_as_read(mailbox: &Mailbox) {
    mailbox.mail(&["mark", &mailbox.receipt_uid]).ok();

    let unread = mailbox.json(&["list", "--unread"]);
    assert_eq!(unread.as_array().unwrap().len(), 2);
}

fn is_moved_to_the_trash_only_by_deleting(mailbox: &Mailbox) {
    let uid = mailbox.receipt_uid.as_str();
    mailbox.mail(&["move", uid, "Trash"]).fails("use `delete`");
    mailbox.mail(&["move", uid, "entwürfe"]).ok();

    mailbox.mail(&["delete", "1", "--folder", "Entwürfe"]).ok();

    let trash = mailbox.json(&["list", "--folder", "trash"]);
    assert_eq!(trash[0]["subject"], "Reçu");
}

fn names_a_message_that_is_missing(mailbox: &Mailbox) {
    mailbox
        .mail(&["read", "99"])
        .fails("no message with the uid 99");
}

fn sends_a_reply_with_an_attachment(mailbox: &Mailbox) {
    assert_eq!(
        mailbox.reply_to("zoe@shop.test").ok(),
        "Sent to zoe@shop.test."
    );

    let sent = mailbox.servers.sent();
    assert_has(&sent[0], "X-Envelope-To: zoe@shop.test");
    assert_has(&sent[0], "In-Reply-To: <one@shop.test>");
    assert_has(&sent[0], "note.txt");
    assert_has(&sent[0], "\nAda");
}

fn files_what_it_has_sent(mailbox: &Mailbox) {
    let sent = mailbox.json(&["list", "--folder", "sent"]);
    assert_eq!(sent[0]["subject"], "Re: Reçu");
}

fn tells_a_refusal_from_an_unknown_outcome(mailbox: &Mailbox) {
    mailbox.reply_to("nobody@mail.test").fails("refused: 550");
    // The server takes this message, and hangs up before it says so.
    mailbox
        .reply_to("hangup@mail.test")
        .fails("the outcome is unknown");
    assert_eq!(mailbox.servers.sent().len(), 2);
}

fn connects_by_oauth(Mailbox { host, issuer, .. }: &Mailbox) {
    let add = args(
        "tool add mail --address ada@mail.test --imap mail.test:143 --smtp mail.test:587 \
         --client-id c --authorization-url https://login.test/auth \
         --token-url https://login.test/token",
    );
    let link = host.run(&add).ok();

    let state = between(&link, "state=", "&");
    let (_, page) = send(host.request("GET", &format!("/oauth/callback?state={state}&code=c")));

    assert_has(&page, "mail is connected");
    assert_has(&issuer.requests()[0].body, "code_verifier=");
}

fn works_with_a_refreshed_token(mailbox: &Mailbox) {
    mailbox.reply_to("zoe@shop.test").ok();

    assert_eq!(mailbox.servers.sent().len(), 3);
    assert_eq!(mailbox.json(&["list"]).as_array().unwrap().len(), 2);
}

scenario!(
    an_agent_reading_mail: deliver_secrets =>
    sees_an_ordinary_message_whole,
    is_not_shown_a_code_or_a_reset_link,
    cannot_find_a_code_by_searching,
    sees_a_code_once_the_owner_approves_that_message,
    gets_no_code_when_the_owner_rejects,
);

const ORDER: &str =
    "From: shop@shop.test\nSubject: Order 90277\n\nIt costs $12.50, and arrives on 2027-01-05.\n";
const CODE_IN_EVERY_FIELD: &str = "From: Bank 902114 <no-reply@bank.test>
Subject: 902114 is your code

Enter 902114 to sign in.
";
const RESET_LINK: &str = "From: id@forum.test
Subject: Hallo
Content-Type: multipart/mixed; boundary=b

--b
Content-Type: text/html

<a href=\"https://forum.test/p/Zk3Qp9\">Passwort zur&uuml;cksetzen</a>
--b
Content-Disposition: attachment; filename=link.txt

Zk3Qp9
--b--
";

/// A chat whose agent may call every action of `mail`. The three messages above have the uids 1
/// to 3.
struct Reader {
    host: Host,
    _servers: MailServers,
    chat: ChatIds,
}

impl Reader {
    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    fn spawn_mail(&self, line: &str) -> Child {
        let line = format!("mail {line}");
        spawn_tools(&self.host, &self.chat.sandbox, &args(&line))
    }

    #[track_caller]
    fn mail(&self, line: &str) -> String {
        Ran::of(self.spawn_mail(line)).ok()
    }
}

fn deliver_secrets() -> Reader {
    let servers = MailServers::start();
    let config = format!(
        "{}[gateway.hosts]\n{}",
        servers.ca_line(),
        servers.host_lines()
    );
    let host = Host::start(&config);
    connect_mail(&host, MAIL_PASSWORD).ok();
    for (name, message) in [("1", ORDER), ("2", CODE_IN_EVERY_FIELD), ("3", RESET_LINK)] {
        servers.deliver(name, message);
        // Opening the folder gives the message the next uid.
        call(&host, &["mail", "list"]).ok();
    }

    let options = args("--harness shell --approve auto --tool mail=allow");
    let chat = agent(&host, "clerk", &options).ids();
    Reader {
        host,
        _servers: servers,
        chat,
    }
}

fn sees_an_ordinary_message_whole(reader: &Reader) {
    assert_has(
        &reader.mail("read 1"),
        "It costs $12.50, and arrives on 2027-01-05.",
    );
}

fn is_not_shown_a_code_or_a_reset_link(reader: &Reader) {
    for command in ["list", "read 2 --json", "read 3 --attachments"] {
        let shown = reader.mail(command);

        assert_has(&shown, "Withheld");
        for secret in ["902114", "Zk3Qp9", "link.txt"] {
            assert_lacks(&shown, secret);
        }
    }
}

fn cannot_find_a_code_by_searching(reader: &Reader) {
    for option in ["--text", "--subject", "--from"] {
        let found = reader.mail(&format!("list {option} 9021"));
        assert_eq!(found, "No message matches.");
    }
    // The newer message with the code does not use up the limit, which would give it away.
    assert_has(&reader.mail("list --text 902 --limit 1"), "Order 90277");
}

fn sees_a_code_once_the_owner_approves_that_message(reader: &Reader) {
    let chat = reader.chat();
    let reading = reader.spawn_mail("read 2 --reveal");
    let asked = open_approval(&chat);
    assert_has(asked["detail"].as_str().unwrap(), "no-reply@bank.test");
    assert_lacks(&asked.to_string(), "902114");

    let (status, _) = chat.answer(&asked, "allow_always");
    assert!(!(200..300).contains(&status), "it was allowed for always");
    chat.answer(&asked, "allow");

    assert_has(&Ran::of(reading).ok(), "Enter 902114");
}

fn gets_no_code_when_the_owner_rejects(reader: &Reader) {
    let chat = reader.chat();
    let fetching = reader.spawn_mail("code --from bank.test");

    chat.answer(&open_approval(&chat), "reject");

    Ran::of(fetching).fails("has not allowed");
}
