//! Work that a guest does by itself, with nobody attached.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use crate::support::set_ups::OneChat;
use crate::support::{Host, resting_state, scenario, wait_until};

fn chat_that_idles_quickly(config: &str) -> OneChat {
    let host = Host::start(config);
    let create = "agent create drowsy --harness shell --idle 3s --allow slow.test:80";
    host.cli(create).ok();
    OneChat::new(host, "drowsy")
}

fn wait_for_rest(fixture: &OneChat) {
    let sandbox = fixture.chat().sandbox;
    fixture.host.wait_for_state(&sandbox, resting_state());
}

scenario!(a_sandbox_that_computes: start_a_server_and_a_job =>
    sleeps_once_it_only_listens,
    has_stayed_awake_until_its_job_ended,
);

fn start_a_server_and_a_job() -> OneChat {
    let fixture = chat_that_idles_quickly("");
    let server = "python3 -m http.server >/dev/null 2>&1 &";
    let job = "(while [ $SECONDS -lt 8 ]; do :; done; date +%s >finished) >/dev/null 2>&1 &";
    fixture.chat().say(&format!("{server} {job}")).answer();
    fixture
}

fn sleeps_once_it_only_listens(fixture: &OneChat) {
    wait_for_rest(fixture);
}

fn has_stayed_awake_until_its_job_ended(fixture: &OneChat) {
    let chat = fixture.chat();
    // Without its RAM, the job cannot finish after the wake.
    chat.go_cold();
    chat.sh("test -s finished");
}

#[test]
fn a_sandbox_stays_awake_while_it_downloads() {
    const PIECES: usize = 40;
    const PIECE: [u8; 4096] = [b'x'; 4096];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let config = format!("[gateway.hosts]\n'slow.test' = 'tcp://{address}'");
    let fixture = chat_that_idles_quickly(&config);
    let chat = fixture.chat();
    let download = "curl -s -o download http://slow.test/ >/dev/null 2>&1 &";
    chat.say(download).answer();

    let (mut connection, _) = listener.accept().unwrap();
    assert_ne!(connection.read(&mut [0; 4096]).unwrap(), 0);
    let length = PIECES * PIECE.len();
    let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {length}\r\n\r\n");
    connection.write_all(head.as_bytes()).unwrap();
    for _ in 0..PIECES {
        connection.write_all(&PIECE).unwrap();
        std::thread::sleep(Duration::from_millis(200));
    }

    wait_for_rest(&fixture);
    assert_eq!(chat.sh("stat -c %s download"), length.to_string());
}

scenario!(endless_work: start_endless_work =>
    ends_at_the_limit,
    is_reported_to_the_chat,
);

fn start_endless_work() -> OneChat {
    let fixture = chat_that_idles_quickly("[sandbox]\nbackground = '4s'");
    fixture.chat().say("yes >/dev/null 2>&1 &").answer();
    fixture
}

fn ends_at_the_limit(fixture: &OneChat) {
    wait_for_rest(fixture);
}

fn is_reported_to_the_chat(fixture: &OneChat) {
    let notice = "put to sleep with work running";
    wait_until("the chat to be told", || {
        let events = fixture.chat().events();
        events
            .iter()
            .any(|event| event.to_string().contains(notice))
    });
}
