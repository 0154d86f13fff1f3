//! Work that a guest does by itself, with nobody attached.

use std::io::{Read, Write};
use std::time::Duration;

use crate::support::chat::Chat;
use crate::support::{Host, at_rest, eventually};

fn chat_that_idles_quickly(host: &Host) -> Chat<'_> {
    host.run(&[
        "agent",
        "create",
        "drowsy",
        "--harness",
        "shell",
        "--idle",
        "3s",
        "--allow",
        "slow.test:80",
    ])
    .ok();
    Chat::new(host, "drowsy")
}

#[test]
fn a_sandbox_stays_awake_while_it_computes_and_sleeps_once_it_only_listens() {
    let host = Host::start("");
    let chat = chat_that_idles_quickly(&host);
    let job = "(while [ $SECONDS -lt 8 ]; do :; done; date +%s >finished) >/dev/null 2>&1 &";
    chat.say(&format!("python3 -m http.server >/dev/null 2>&1 & {job}"))
        .answer();
    host.wait_for_state(&chat.sandbox, at_rest());
    // Without its RAM, the job cannot finish after the wake.
    chat.go_cold();
    chat.sh("test -s finished");
}

#[test]
fn a_sandbox_stays_awake_while_it_downloads() {
    const PIECES: usize = 40;
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let host = Host::start(&format!(
        "[gateway.hosts]\n'slow.test' = 'tcp://{}'",
        listener.local_addr().unwrap()
    ));
    let chat = chat_that_idles_quickly(&host);
    chat.say("curl -s -o download http://slow.test/ >/dev/null 2>&1 &")
        .answer();

    let (mut connection, _) = listener.accept().unwrap();
    assert_ne!(connection.read(&mut [0; 4096]).unwrap(), 0);
    write!(
        connection,
        "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n",
        PIECES * 4096
    )
    .unwrap();
    for _ in 0..PIECES {
        connection.write_all(&[b'x'; 4096]).unwrap();
        std::thread::sleep(Duration::from_millis(200));
    }
    host.wait_for_state(&chat.sandbox, at_rest());
    assert_eq!(chat.sh("stat -c %s download"), (PIECES * 4096).to_string());
}

#[test]
fn endless_work_ends_at_the_limit_and_the_chat_is_told() {
    let host = Host::start("[sandbox]\nbackground = '4s'");
    let chat = chat_that_idles_quickly(&host);
    chat.say("yes >/dev/null 2>&1 &").answer();
    host.wait_for_state(&chat.sandbox, at_rest());
    eventually("the chat to be told", || {
        chat.events()
            .into_iter()
            .find(|event| event.to_string().contains("put to sleep with work running"))
    });
}
