//! The ways in to a sandbox's ports.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Child;

use serde_json::{Value, json};

use crate::sleep::start_server;
use crate::support::host::send;
use crate::support::set_ups::default_server;
use crate::support::{Host, assert_has, parse_json, runs_in_vms, scenario, string, wait_until};

const FORBIDDEN: &str = "403 Forbidden";
/// What a request gets if it is let in, and nothing listens in the guest.
const NOT_OPEN: &str = "the port is not open";

/// Starts `fixtures/web.py`, which serves HTTP on port 3000 and plain TCP on 3001.
pub fn serve_in(host: &Host, sandbox: &str) {
    let server = include_str!("fixtures/web.py");
    let exec = ["exec", "-d", sandbox, "--", "python3", "-c", server];
    host.run(&exec).ok();
    host.sh_in(sandbox, "until curl -s localhost:3000; do sleep 0.2; done");
}

/// Splits a URL into its authority and its path, without the slash between them.
fn split_url(url: &str) -> (&str, &str) {
    url.trim_start_matches("http://").split_once('/').unwrap()
}

/// Sends a GET. Whatever the URL's host is, the request goes to that port on loopback.
fn open(url: &str, headers: &[&str]) -> TcpStream {
    let (authority, path) = split_url(url);
    let (_, port) = authority.rsplit_once(':').unwrap();
    let port: u16 = port.parse().unwrap();
    let mut head = format!("GET /{path} HTTP/1.1\r\nHost: {authority}\r\n");
    for header in headers {
        head += header;
        head += "\r\n";
    }
    head += "\r\n";

    let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.write_all(head.as_bytes()).unwrap();
    socket
}

/// Returns the whole response, with its head.
fn get(url: &str, headers: &[&str]) -> String {
    let mut headers = headers.to_vec();
    headers.push("Connection: close");
    io::read_to_string(open(url, &headers)).unwrap()
}

/// A preview link, and what a browser gets by following it.
struct Link {
    url: String,
    /// The URL up to its path.
    origin: String,
    /// The query, which holds the token.
    query: String,
    /// The browser's `Cookie` header, which is empty until the token has been exchanged.
    cookies: String,
    /// The guest's response to a request with every credential, which is empty until then.
    page: String,
}

impl Link {
    /// Makes a link to the sandbox `box` with these arguments of `dormouse preview`.
    fn new(host: &Host, arguments: &str) -> Self {
        let url = host.cli(&format!("preview box {arguments}")).ok();
        let (origin, query) = url.split_once("/?").unwrap();
        Self {
            origin: origin.to_owned(),
            query: query.to_owned(),
            url,
            cookies: String::new(),
            page: String::new(),
        }
    }

    fn get(&self, path: &str, headers: &[&str]) -> String {
        get(&format!("{}{path}", self.origin), headers)
    }

    fn wait_for_its_port_to_close(&self) {
        let (address, _) = split_url(&self.url);
        wait_until("a preview's port to close", || {
            TcpStream::connect(address).is_err()
        });
    }
}

/// Links to the web server in the sandbox `box`.
struct Previews {
    host: Host,
    access_token: String,
    by_name: Link,
    on_own_port: Link,
    /// A link that lasts a second.
    brief: Link,
}

impl Previews {
    fn open() -> Self {
        let host = Host::stopped("");
        // The system hands out none of these ports to others while the server is down.
        host.configure_server("preview_ports = '20000-29999'", "");
        host.up();
        host.cli("create box").ok();
        serve_in(&host, "box");
        let (_, access_token) = host.access("box");
        Self {
            access_token,
            brief: Link::new(&host, "3000 --for 1s"),
            by_name: Link::new(&host, "3000"),
            on_own_port: Link::new(&host, "3000 --own-port"),
            host,
        }
    }

    fn links(&self) -> [&Link; 2] {
        [&self.by_name, &self.on_own_port]
    }
}

/// Returns both headers in which the operator's key may be sent.
fn key_headers(host: &Host) -> [String; 2] {
    let key = host.key();
    [
        format!("Authorization: Bearer {key}"),
        format!("X-API-Key: {key}"),
    ]
}

scenario!(a_preview if runs_in_vms: Previews::open =>
    has_an_origin_of_its_own,
    wakes_nothing_without_its_own_token,
    exchanges_its_token_for_a_cookie,
    wakes_its_sandbox,
    passes_the_guests_own_cookies,
    is_closed_to_embedding,
    records_whose_cookie_it_is_on_a_port_of_its_own,
    shares_nothing_with_the_app,
    passes_the_guests_own_authorization,
    refuses_a_request_from_another_origin,
    carries_a_websocket,
    expires,
    says_when_nothing_listens,
    keeps_its_port_through_a_restart,
    gives_up_its_port_when_closed,
    gives_up_its_port_with_its_sandbox,
);

fn has_an_origin_of_its_own(previews: &Previews) {
    let (id, _) = previews.host.access("box");
    let named = format!("http://3000-{id}.localhost:");
    assert!(previews.by_name.origin.starts_with(&named));
    assert_ne!(previews.on_own_port.origin, previews.host.url());
}

fn wakes_nothing_without_its_own_token(previews: &Previews) {
    let host = &previews.host;
    let wrong_token = format!("/?{}", Link::new(host, "3001").query);
    let [bearer, api_key] = key_headers(host);
    host.cli("sleep box").ok();
    for link in previews.links() {
        assert_has(&link.get("/", &[]), FORBIDDEN);
        assert_has(&link.get("/api/v1/status", &[&bearer, &api_key]), FORBIDDEN);
        assert_has(&link.get(&wrong_token, &[]), FORBIDDEN);
    }
    assert_eq!(host.sandbox("box")["state"], "asleep");
}

fn exchanges_its_token_for_a_cookie(previews: &mut Previews) {
    for link in [&mut previews.by_name, &mut previews.on_own_port] {
        let path = format!("//page?a=1&{}", link.query);
        let redirect = link.get(&path, &["Accept: text/html"]);
        assert_has(&redirect, "303 See Other\r\nlocation: /page?a=1\r\n");
        assert_has(&redirect, "HttpOnly");

        let (_, rest) = redirect.split_once("set-cookie: ").unwrap();
        let (cookie, _) = rest.split_once(';').unwrap();
        // The browser also has cookies of the app's, and one of the guest's.
        link.cookies =
            format!("Cookie: dormouse_device=private; {cookie}; theirs=1; __Host-dormouse=private");
    }
}

fn wakes_its_sandbox(previews: &mut Previews) {
    let [bearer, api_key] = key_headers(&previews.host);
    let token = format!("X-Access-Token: {}", previews.access_token);
    for link in [&mut previews.by_name, &mut previews.on_own_port] {
        previews.host.cli("sleep box").ok();
        let page = link.get(
            "/api/v1/status",
            &[&link.cookies, &bearer, &api_key, &token],
        );
        assert_has(&page, "guest /api/v1/status");
        link.page = page;
    }
}

fn passes_the_guests_own_cookies(previews: &Previews) {
    for link in previews.links() {
        assert_has(&link.page, "cookie: theirs=1\n");
        assert_has(&link.page, "set-cookie: mine=1; Path=/\r\n");
    }
}

fn is_closed_to_embedding(previews: &Previews) {
    for link in previews.links() {
        assert_has(&link.page, "cross-origin-resource-policy: same-origin");
    }
}

/// The start of the cookie that records which preview a guest's cookie belongs to.
const COOKIE_RECORD: &str = "set-cookie: dormouse_g";

fn records_whose_cookie_it_is_on_a_port_of_its_own(previews: &Previews) {
    for (link, expected) in [(&previews.by_name, 0), (&previews.on_own_port, 1)] {
        let records = link.page.matches(COOKIE_RECORD).count();
        assert_eq!(records, expected, "{}", link.page);
    }
}

fn shares_nothing_with_the_app(previews: &Previews) {
    let key = previews.host.key();
    for link in previews.links() {
        let page = link.page.replace(COOKIE_RECORD, "");
        for ours in ["dormouse", "clear-site-data", &key, &previews.access_token] {
            assert!(!page.contains(ours), "{ours} is in {page}");
        }
    }
}

fn passes_the_guests_own_authorization(previews: &Previews) {
    for link in previews.links() {
        let page = get(&link.url, &["Authorization: Bearer theirs"]);
        assert_has(&page, "guest /\nhost: ");
        assert_has(&page, "Bearer theirs");
    }
}

fn refuses_a_request_from_another_origin(previews: &Previews) {
    let origin = format!("Origin: {}", previews.host.url());
    for link in previews.links() {
        assert_has(&link.get("/", &[&link.cookies, &origin]), "other origins");
    }
}

fn carries_a_websocket(previews: &Previews) {
    for link in previews.links() {
        let origin = format!("Origin: {}", link.origin);
        let headers = [
            "Connection: upgrade",
            "Upgrade: websocket",
            &link.cookies,
            &origin,
        ];
        let mut socket = BufReader::new(open(&format!("{}/", link.origin), &headers));
        let lines = socket.by_ref().lines().map(Result::unwrap);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        assert_has(&head, "101");

        socket.get_mut().write_all(b"both ways\n").unwrap();
        assert_eq!(io::read_to_string(socket).unwrap(), "BOTH WAYS\n");
    }
}

fn expires(previews: &Previews) {
    wait_until("a token to expire", || {
        get(&previews.brief.url, &[]).contains(FORBIDDEN)
    });
}

fn says_when_nothing_listens(previews: &Previews) {
    let link = Link::new(&previews.host, "3002");
    assert_has(&get(&link.url, &[]), NOT_OPEN);
}

fn keeps_its_port_through_a_restart(previews: &Previews) {
    previews.host.restart();
    assert_has(&get(&previews.on_own_port.url, &[]), "guest /");
}

fn gives_up_its_port_when_closed(previews: &Previews) {
    previews.host.cli("preview box 3000 --close").ok();
    previews.on_own_port.wait_for_its_port_to_close();
}

fn gives_up_its_port_with_its_sandbox(previews: &Previews) {
    let link = Link::new(&previews.host, "3000 --own-port");
    previews.host.cli("rm box").ok();
    link.wait_for_its_port_to_close();
}

scenario!(a_new_sandboxs_port: default_server =>
    is_public_for_an_e2b_sdk,
    is_private_for_an_e2b_sdk_that_asks,
    is_private_for_any_other_client,
);

fn create_sandbox(host: &Host, user_agent: &str, network: Value) -> Value {
    let request = host
        .request("POST", "/v2/sandboxes")
        .bearer_auth(host.key())
        .header("user-agent", user_agent)
        .json(&json!({"network": network}));
    parse_json(&send(request).1)
}

fn url_of_port(host: &Host, sandbox: &Value) -> String {
    let name = format!("3000-{}.previews.test", string(&sandbox["sandboxID"]));
    host.url().replace("127.0.0.1", &name) + "/"
}

fn assert_needs_its_token(host: &Host, sandbox: &Value) {
    let url = url_of_port(host, sandbox);
    assert_has(&get(&url, &[]), FORBIDDEN);
    let token = string(&sandbox["trafficAccessToken"]);
    let header = format!("E2B-Traffic-Access-Token: {token}");
    assert_has(&get(&url, &[&header]), NOT_OPEN);
}

fn is_public_for_an_e2b_sdk(host: &Host) {
    let sandbox = create_sandbox(host, "e2b-python-sdk/2.0", Value::Null);
    assert_has(&get(&url_of_port(host, &sandbox), &[]), NOT_OPEN);
    assert!(sandbox["trafficAccessToken"].is_null());
}

fn is_private_for_an_e2b_sdk_that_asks(host: &Host) {
    let network = json!({"allowPublicTraffic": false});
    assert_needs_its_token(host, &create_sandbox(host, "e2b-js-sdk/2.0", network));
}

fn is_private_for_any_other_client(host: &Host) {
    assert_needs_its_token(host, &create_sandbox(host, "curl/8", Value::Null));
}

/// A running `dormouse forward`, to two ports of a sleeping sandbox.
struct Forward {
    command: Child,
    /// The local address for the port on which the guest counts bytes.
    to_open_port: String,
    /// The local address for a port on which nothing listens.
    to_closed_port: String,
    host: Host,
}

impl Forward {
    fn start() -> Self {
        let host = Host::with_sandbox(&[]);
        serve_in(&host, "box");
        let mut command = host.spawn(&["forward", "box", "0:3001", "0:3002"]);
        let mut addresses = BufReader::new(command.stdout.take().unwrap()).lines();
        let forward = Self {
            command,
            to_open_port: addresses.next().unwrap().unwrap(),
            to_closed_port: addresses.next().unwrap().unwrap(),
            host,
        };
        forward.host.cli("sleep box").ok();
        forward
    }
}

impl Drop for Forward {
    fn drop(&mut self) {
        // The command may have ended already, if that is why a behaviour has failed.
        let _ = self.command.kill();
        let _ = self.command.wait();
    }
}

scenario!(a_forwarded_port if runs_in_vms: Forward::start =>
    carries_a_half_closed_stream_to_a_sleeping_sandbox,
    hangs_up_if_nothing_listens,
    cannot_be_taken_twice,
);

fn carries_a_half_closed_stream_to_a_sleeping_sandbox(forward: &Forward) {
    let mut socket = TcpStream::connect(&forward.to_open_port).unwrap();
    let mut greeting = [0; 6];
    socket.read_exact(&mut greeting).unwrap();
    assert_eq!(&greeting, b"hello\n");

    socket.write_all(&vec![7; 5_000_000]).unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(socket).unwrap(), "5000000");
}

fn hangs_up_if_nothing_listens(forward: &mut Forward) {
    let mut socket = TcpStream::connect(&forward.to_closed_port).unwrap();
    assert_eq!(socket.read(&mut [0; 6]).unwrap(), 0);
    let mut notes = BufReader::new(forward.command.stderr.as_mut().unwrap()).lines();
    assert_has(&notes.nth(1).unwrap().unwrap(), "nothing listens on 3002");
}

fn cannot_be_taken_twice(forward: &Forward) {
    let (_, port) = forward.to_open_port.split_once(':').unwrap();
    forward
        .host
        .cli(&format!("forward box {port}:1"))
        .fails("picks a free one");
}

scenario!(a_port_named_in_a_header: sandbox_with_a_server =>
    needs_the_access_token,
    says_when_it_is_not_open,
    must_be_a_port,
    may_be_e2bs_own,
    carries_an_upgrade_without_our_headers,
);

fn sandbox_with_a_server() -> Host {
    let host = Host::with_sandbox(&[]);
    start_server(&host, "box");
    host
}

fn get_health(host: &Host, port: &str) -> (u16, String) {
    let request = host.sandbox_request("box", "GET", "/health");
    send(request.header("e2b-sandbox-port", port))
}

fn needs_the_access_token(host: &Host) {
    let (id, _) = host.access("box");
    let request = host
        .request("GET", "/")
        .header("e2b-sandbox-id", id)
        .header("e2b-sandbox-port", 8000);
    assert_eq!(send(request).0, 401);
}

fn says_when_it_is_not_open(host: &Host) {
    let (status, refusal) = get_health(host, "8001");
    assert_eq!(status, 502);
    assert_has(&refusal, "port is not open");
}

fn must_be_a_port(host: &Host) {
    assert_eq!(get_health(host, "0").0, 400);
    assert_eq!(get_health(host, "web").0, 400);
}

fn may_be_e2bs_own(host: &Host) {
    assert_eq!(get_health(host, "49983").0, 200);
}

/// Reads the head of a response without reading ahead.
fn read_head(socket: &mut TcpStream) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        socket.read_exact(&mut byte).unwrap();
        head.extend(byte);
    }
    String::from_utf8(head).unwrap()
}

fn carries_an_upgrade_without_our_headers(host: &Host) {
    let key = host.key();
    let (id, token) = host.access("box");
    let request = format!(
        "GET / HTTP/1.1\r\nhost: box\r\nconnection: upgrade\r\nupgrade: shout\r\n\
         authorization: Bearer {key}\r\nx-access-token: {token}\r\n\
         e2b-sandbox-id: {id}\r\ne2b-sandbox-port: 8000\r\n\r\n"
    );
    let mut socket = host.connect();
    socket.write_all(request.as_bytes()).unwrap();
    // The guest names the headers that reached it.
    let head = read_head(&mut socket);
    assert_has(&head, "['connection', 'host', 'upgrade']");

    socket.write_all(b"hello\n").unwrap();
    assert_eq!(io::read_to_string(socket).unwrap(), "HELLO\n");
}
