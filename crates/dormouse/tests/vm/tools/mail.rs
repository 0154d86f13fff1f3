//! Mail, against Dovecot and aiosmtpd.

use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::{agent, call, open_approval, python};
use crate::support::daemon::{Daemon, free_port, tool};
use crate::support::host::{Ran, send};
use crate::support::origin::Origin;
use crate::support::{Host, assert_has};

pub const ADD: [&str; 9] = [
    "tool",
    "add",
    "mail",
    "--address",
    "ada@mail.test",
    "--imap",
    "mail.test",
    "--smtp",
    "mail.test",
];

pub struct Post {
    _servers: Daemon,
    folder: tempfile::TempDir,
    ports: [u16; 4],
}

impl Post {
    pub fn start() -> Self {
        let (folder, ports) = (
            tempfile::tempdir_in("/tmp").unwrap(),
            [(); 4].map(|()| free_port()),
        );
        let made = rcgen::generate_simple_self_signed(["mail.test".to_owned()]).unwrap();
        std::fs::write(folder.path().join("cert.pem"), made.cert.pem()).unwrap();
        std::fs::write(
            folder.path().join("key.pem"),
            made.signing_key.serialize_pem(),
        )
        .unwrap();
        let mut servers = python("mail.py");
        servers
            .arg(tool("dovecot"))
            .arg(folder.path())
            .args(ports.map(|port| port.to_string()));
        Self {
            _servers: Daemon::start(&mut servers, ports[3]),
            folder,
            ports,
        }
    }

    /// For `[gateway]`, and for its hosts.
    pub fn config(&self) -> [String; 2] {
        let hosts = [993, 143, 465, 587]
            .into_iter()
            .zip(self.ports)
            .map(|(usual, port)| format!("'mail.test:{usual}' = 'tcp://127.0.0.1:{port}'\n"));
        [
            format!("extra_ca = ['{}/cert.pem']\n", self.folder.path().display()),
            hosts.collect(),
        ]
    }

    pub fn deliver(&self, name: &str, message: &str) {
        std::fs::write(self.folder.path().join("Maildir/new").join(name), message).unwrap();
    }

    pub fn sent(&self) -> Vec<String> {
        (1..)
            .map_while(|number| {
                std::fs::read_to_string(self.folder.path().join(format!("sent/{number}.eml"))).ok()
            })
            .collect()
    }
}

#[test]
fn mail_is_read_searched_filed_and_sent_by_password_or_token() {
    let post = Post::start();
    let issuer = Origin::start(|request| {
        let token = if request.body.contains("grant_type=refresh_token") {
            "good-token-2"
        } else {
            "stale-token"
        };
        axum::Json(json!({"access_token": token, "refresh_token": "refresh-1", "expires_in": 3600}))
            .into_response()
    });
    let [roots, hosts] = post.config();
    let host = Host::start(&format!(
        "{roots}{}{hosts}",
        issuer.serving(&["login.test"])
    ));
    call(&host, &["mail", "list"]).fails("no mail account is connected");
    host.pipe(&ADD, b"wrong").fails("refuses the key, password");
    host.pipe(&ADD, b"app-password-1\r\n").ok();
    let mail = |words: &[&str]| call(&host, &[&["mail"], words].concat());
    let json = |words: &[&str]| {
        serde_json::from_str::<Value>(&mail(&[words, &["--json"]].concat()).ok()).unwrap()
    };

    post.deliver("1", "From: =?iso-8859-1?q?Zo=EB?= <zoe@shop.test>\nSubject: =?utf-8?q?Re=C3=A7u?=\nMessage-ID: <one@shop.test>\nContent-Type: multipart/mixed; boundary=b\n\n--b\nContent-Type: text/html; charset=iso-8859-1\nContent-Transfer-Encoding: quoted-printable\n\n<p>Caf=E9 <b>paid</b>\n--b\nContent-Disposition: attachment; filename=\"../../bill.pdf\"\n\nPDF\n--b--\n");
    post.deliver(
        "2",
        "From: no-reply@mail.bank.test\nSubject: Sign in\n\nOrder 48213. Your code is 902 114.\n",
    );
    post.deliver(
        "3",
        "From: \"bank.test\" <x@evil.test>\nSubject: Sign in\n\nYour code is 666666.\n",
    );
    let found = json(&["list", "--subject", "reçu"]);
    assert_eq!(
        (&found[0]["from"], &found[0]["unread"], found.get(1)),
        (&json!("Zoë <zoe@shop.test>"), &json!(true), None)
    );
    assert_eq!(json(&["list", "--text", "\"\r\nx LOGOUT"]), json!([]));
    let uid = found[0]["uid"].to_string();
    let read = json(&["read", &uid, "--attachments"]);
    assert_eq!(read["body"], "Café **paid**");
    assert_eq!(
        std::fs::read(host.folder.join(read["files"][0].as_str().unwrap())).unwrap(),
        b"PDF"
    );
    assert_eq!(mail(&["code", "--from", "bank.test"]).ok(), "902114");
    mail(&["code", "--from", "other.test", "--timeout", "0"]).fails("no mail with a code");

    mail(&["mark", &uid]).ok();
    assert_eq!(json(&["list", "--unread"]).as_array().unwrap().len(), 2);
    mail(&["move", &uid, "Trash"]).fails("use `delete`");
    mail(&["move", &uid, "entwürfe"]).ok();
    mail(&["delete", "1", "--folder", "Entwürfe"]).ok();
    assert_eq!(json(&["list", "--folder", "trash"])[0]["subject"], "Reçu");
    mail(&["read", "99"]).fails("no message with the uid 99");

    host.write("note.txt", "attached");
    let send_to = |to: &str| {
        mail(&[
            "send",
            "--to",
            to,
            "--subject",
            "Re: Reçu",
            "--body",
            "Thanks\n.\nAda",
            "--in-reply-to",
            "one@shop.test",
            "--attach",
            "note.txt",
        ])
    };
    assert_eq!(send_to("zoe@shop.test").ok(), "Sent to zoe@shop.test.");
    [
        "X-Envelope-To: zoe@shop.test",
        "In-Reply-To: <one@shop.test>",
        "note.txt",
        "\nAda",
    ]
    .iter()
    .for_each(|part| assert_has(&post.sent()[0], part));
    assert_eq!(
        json(&["list", "--folder", "sent"])[0]["subject"],
        "Re: Reçu"
    );
    send_to("nobody@mail.test").fails("refused: 550");
    send_to("hangup@mail.test").fails("the outcome is unknown");
    assert_eq!(post.sent().len(), 2);

    let by_token = [
        "--imap",
        "mail.test:143",
        "--smtp",
        "mail.test:587",
        "--client-id",
        "c",
        "--authorization-url",
        "https://login.test/auth",
        "--token-url",
        "https://login.test/token",
    ];
    let link = host.run(&[&ADD[..5], &by_token].concat()).ok();
    let state = link
        .split("state=")
        .nth(1)
        .unwrap()
        .split('&')
        .next()
        .unwrap();
    assert_has(
        &send(host.request("GET", &format!("/oauth/callback?state={state}&code=c"))).1,
        "mail is connected",
    );
    assert_has(&issuer.seen()[0].body, "code_verifier=");
    send_to("zoe@shop.test").ok();
    assert_eq!(
        (post.sent().len(), json(&["list"]).as_array().unwrap().len()),
        (3, 2)
    );
}

#[test]
fn an_agent_sees_a_mailed_secret_only_when_the_owner_approves_that_message() {
    let post = Post::start();
    let [roots, hosts] = post.config();
    let host = Host::start(&format!("{roots}[gateway.hosts]\n{hosts}"));
    host.pipe(&ADD, b"app-password-1").ok();
    let messages = [
        "From: shop@shop.test\nSubject: Order 90277\n\nIt costs $12.50, and arrives on 2027-01-05.\n",
        "From: Bank 902114 <no-reply@bank.test>\nSubject: 902114 is your code\n\nEnter 902114 to sign in.\n",
        "From: id@forum.test\nSubject: Hallo\nContent-Type: multipart/mixed; boundary=b\n\n--b\nContent-Type: text/html\n\n\
         <a href=\"https://forum.test/p/Zk3Qp9\">Passwort zur&uuml;cksetzen</a>\n\
         --b\nContent-Disposition: attachment; filename=link.txt\n\nZk3Qp9\n--b--\n",
    ];
    for (number, message) in (1..).zip(messages) {
        post.deliver(&format!("{number}"), message);
        // Opening the folder gives the message the next uid.
        call(&host, &["mail", "list"]).ok();
    }
    let chat = agent(
        &host,
        "clerk",
        &[
            "--harness",
            "shell",
            "--approve",
            "auto",
            "--tool",
            "mail=allow",
        ],
    );
    let start = |words: &[&str]| {
        host.spawn(
            &[
                &["exec", chat.sandbox.as_str(), "--", "tools", "mail"],
                words,
            ]
            .concat(),
        )
    };
    let mail = |words: &[&str]| Ran::of(start(words)).ok();

    assert_has(
        &mail(&["read", "1"]),
        "It costs $12.50, and arrives on 2027-01-05.",
    );
    for shown in [
        mail(&["list"]),
        mail(&["read", "2", "--json"]),
        mail(&["read", "3", "--attachments"]),
    ] {
        assert_has(&shown, "Withheld");
        assert!(
            ["902114", "Zk3Qp9", "link.txt"]
                .iter()
                .all(|secret| !shown.contains(secret)),
            "{shown}"
        );
    }
    for option in ["--text", "--subject", "--from"] {
        assert_eq!(mail(&["list", option, "9021"]), "No message matches.");
    }
    assert_has(
        &mail(&["list", "--text", "902", "--limit", "1"]),
        "Order 90277",
    );

    let reading = start(&["read", "2", "--reveal"]);
    let asked = open_approval(&chat);
    assert_has(asked["detail"].as_str().unwrap(), "no-reply@bank.test");
    assert!(!asked.to_string().contains("902114"), "{asked}");
    assert_ne!(chat.answer(&asked, "allow_always").0 / 100, 2);
    chat.answer(&asked, "allow");
    assert_has(&Ran::of(reading).ok(), "Enter 902114");

    let fetching = start(&["code", "--from", "bank.test"]);
    chat.answer(&open_approval(&chat), "reject");
    Ran::of(fetching).fails("has not allowed");
}
