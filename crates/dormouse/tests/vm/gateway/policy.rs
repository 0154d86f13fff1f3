//! Policies that change, the audit log, and what the host's resolver hears.

use std::io::{BufRead, BufReader, Lines};
use std::net::{Ipv4Addr, UdpSocket};
use std::process::{Child, ChildStdout};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, ResourceRecord};

use super::outside::{Outside, World};
use crate::support::host::Ran;
use crate::support::{Host, args, assert_has, assert_lacks, column, resting_state, scenario};

/// A name server for which every name is on loopback.
struct NameServer {
    address: String,
    queries: Arc<Mutex<Vec<String>>>,
}

impl NameServer {
    fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let queries = Arc::<Mutex<Vec<String>>>::default();
        let record = queries.clone();
        std::thread::spawn(move || Self::serve(&socket, &record));
        Self { address, queries }
    }

    fn serve(socket: &UdpSocket, queries: &Mutex<Vec<String>>) {
        let mut bytes = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut bytes) {
            let query = Packet::parse(&bytes[..length]).unwrap();
            let name = query.questions[0].qname.clone();
            queries.lock().push(name.to_string());

            let loopback = RData::A(Ipv4Addr::LOCALHOST.into());
            let mut reply = Packet::new_reply(query.id());
            reply
                .answers
                .push(ResourceRecord::new(name, CLASS::IN, 0, loopback));
            socket
                .send_to(&reply.build_bytes_vec().unwrap(), client)
                .unwrap();
        }
    }

    /// The names that have been looked up so far.
    fn queries(&self) -> Vec<String> {
        self.queries.lock().clone()
    }
}

scenario!(
    a_policy_with_deny_rules: create_box_with_deny_rules =>
    names_the_rule_that_refuses_a_host,
    names_the_rule_that_refuses_a_request,
    lets_no_refused_name_reach_the_resolver,
    admits_a_host_as_soon_as_its_rule_is_removed,
    cuts_an_open_connection_that_it_stops_allowing,
    holds_after_a_crash,
    holds_in_a_copy,
    is_unchanged_by_a_bad_rule,
    is_replaced_through_e2bs_api,
);

struct Policed {
    world: World,
    name_server: NameServer,
}

impl Policed {
    fn host(&self) -> &Host {
        &self.world.host
    }

    fn change_policy(&self, options: &[&str]) -> Ran {
        self.host().run(&[&["policy", "box"], options].concat())
    }

    /// The first line from `data.denied.test`: the server's greeting, or the gateway's refusal.
    #[track_caller]
    fn greeting_in(&self, sandbox: &str) -> String {
        self.host()
            .sh_in(sandbox, "head -n 1 </dev/tcp/data.denied.test/2525")
    }
}

fn create_box_with_deny_rules() -> Policed {
    let outside = Outside::start();
    let name_server = NameServer::start();
    let settings = format!("name_servers = ['{}']", name_server.address);
    // The name is mapped to itself, so that the gateway has to look it up.
    let port = outside.greeter_port;
    let hosts = format!("'data.denied.test' = 'tcp://data.denied.test:{port}'");

    let policy = [
        "--allow",
        "*.test",
        "--deny",
        "*.denied.test,POST api.test/echo",
    ];
    let world = outside
        .with_server(&settings, &hosts)
        .with_inspected_box(&policy);
    Policed { world, name_server }
}

fn names_the_rule_that_refuses_a_host(policed: &Policed) {
    assert_has(
        &policed.greeting_in("box"),
        "the rule `*.denied.test` denies",
    );
}

fn names_the_rule_that_refuses_a_request(policed: &Policed) {
    let reply = policed.host().sh("curl -sS -d x https://api.test/echo");
    assert_has(&reply, "the rule `POST api.test/echo` denies");
}

fn lets_no_refused_name_reach_the_resolver(policed: &Policed) {
    let look_up = "getent hosts data.denied.test 736563726574.denied.test
        ! echo >/dev/udp/192.0.2.53/123";
    policed.host().sh(look_up);

    let queries = policed.name_server.queries();
    assert!(queries.is_empty(), "{queries:?}");
}

fn admits_a_host_as_soon_as_its_rule_is_removed(policed: &Policed) {
    policed.change_policy(&["--remove", "*.denied.test"]).ok();

    assert_eq!(policed.greeting_in("box"), "hello");
    assert_has(&policed.name_server.queries().concat(), "data.denied.test");
}

fn cuts_an_open_connection_that_it_stops_allowing(policed: &Policed) {
    let listen = "cat </dev/tcp/data.denied.test/2525";
    let mut connected = policed
        .host()
        .spawn(&["exec", "box", "--", "bash", "-c", listen]);
    let mut greeting = String::new();
    BufReader::new(connected.stdout.as_mut().unwrap())
        .read_line(&mut greeting)
        .unwrap();

    policed.change_policy(&["--ports", "443"]).ok();

    Ran::of(connected).fails("reset by peer");
}

fn holds_after_a_crash(policed: &Policed) {
    policed.host().crash_server();
    policed.host().up();
    assert_has(&policed.greeting_in("box"), "--allow data.denied.test:2525");
}

fn holds_in_a_copy(policed: &Policed) {
    let copy = policed.host().copy_of("box");
    assert_has(&policed.greeting_in(&copy), "--allow data.denied.test:2525");
}

fn is_unchanged_by_a_bad_rule(policed: &Policed) {
    let before = policed.host().json(&["policy", "box"]);
    let hosts: Vec<String> = (0..1000).map(|number| format!("h{number}")).collect();
    let too_many = hosts.join(",");

    for (options, cause) in [
        (["--allow", "https://a.test"], "no scheme"),
        (["--allow", "@nothing"], "there is no group `nothing`"),
        (["--exempt", "a.test/path"], "only hosts"),
        (["--ports", "http"], "not a port"),
        (["--remove", "other.test"], "has no rule"),
        (["--deny", too_many.as_str()], "up to 1000 rules"),
    ] {
        policed.change_policy(&options).fails(cause);
    }

    assert_eq!(policed.host().json(&["policy", "box"]), before);
}

fn is_replaced_through_e2bs_api(policed: &Policed) {
    let host = policed.host();
    let path = "/sandboxes/box/network";
    let fetch_both = "curl -sS https://api.test/ https://other.test/";

    let only_api = json!({"denyOut": ["*.test"], "allowOut": ["api.test"]});
    assert_eq!(host.api("PUT", path, only_api).0, 204);
    assert_has(
        &host.sh(fetch_both),
        "hellodormouse: the rule `*.test` denies",
    );

    assert_eq!(host.api("PUT", path, json!({})).0, 204);
    assert_eq!(host.sh(fetch_both), "hellohello");
}

scenario!(
    the_audit_log: follow_audit_log =>
    describes_a_request,
    is_still_followed_after_a_restart,
    counts_the_bytes_of_a_plain_connection,
    shows_a_path_without_its_query,
    can_show_only_refusals,
    is_read_without_waking_its_sandbox,
    ends_its_follower_when_its_sandbox_is_deleted,
    is_deleted_with_its_sandbox,
);

struct AuditLog {
    world: World,
    /// `dormouse egress --follow`, until it has ended.
    follower: Option<Child>,
    followed: Lines<BufReader<ChildStdout>>,
}

impl AuditLog {
    /// Reads from the follower up to the next entry whose `field` has this value.
    fn next_entry_with(&mut self, field: &str, value: &str) -> Value {
        loop {
            let line = self.followed.next().expect("the follower goes on").unwrap();
            let entry: Value = serde_json::from_str(&line).unwrap();
            if entry[field] == value {
                return entry;
            }
        }
    }
}

fn follow_audit_log() -> AuditLog {
    let world = World::start().with_inspected_box(&["--allow", "api.test,raw.test"]);
    let mut follower = world.host.spawn(&["egress", "box", "--follow", "--json"]);
    let followed = BufReader::new(follower.stdout.take().unwrap()).lines();
    AuditLog {
        world,
        follower: Some(follower),
        followed,
    }
}

fn describes_a_request(log: &mut AuditLog) {
    log.world
        .host
        .sh("curl -sS -d 12345 -H \"X: $KEY\" 'https://api.test/digest?private=1'");

    let entry = log.next_entry_with("kind", "request");
    let expected = json!({
        "host": "api.test",
        "port": 443,
        "method": "POST",
        "path": "/digest",
        "status": 200,
        "verdict": "allowed",
        "sent": 5,
        "received": 10,
        "secrets": ["KEY"],
        "protocol": "h2",
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(&entry[field], value, "{field}");
    }
}

fn is_still_followed_after_a_restart(log: &mut AuditLog) {
    log.world.host.restart();
    log.world.host.sh("curl -sS https://denied.test/");

    let entry = log.next_entry_with("host", "denied.test");
    assert_has(entry["reason"].as_str().unwrap(), "--allow denied.test");
}

fn counts_the_bytes_of_a_plain_connection(log: &mut AuditLog) {
    log.world.host.sh("head -n 1 </dev/tcp/raw.test/25");

    let entry = log.next_entry_with("protocol", "tcp");
    assert!(entry["received"].as_u64().unwrap() >= 6, "{entry}");
}

fn shows_a_path_without_its_query(log: &AuditLog) {
    let host = &log.world.host;
    host.run(&["sleep", "box"]).ok();

    let shown = host.run(&["egress", "box"]).ok();

    assert_has(&shown, "api.test:443/digest  200");
    assert_lacks(&shown, "private");
}

fn can_show_only_refusals(log: &AuditLog) {
    let refusals = log.world.host.json(&["egress", "box", "--refused"]);
    for refused in column(&refusals, "host") {
        assert_eq!(refused, "denied.test");
    }
}

fn is_read_without_waking_its_sandbox(log: &AuditLog) {
    assert_eq!(log.world.host.sandbox("box")["state"], resting_state());
}

fn ends_its_follower_when_its_sandbox_is_deleted(log: &mut AuditLog) {
    log.world.host.run(&["rm", "box"]).ok();
    Ran::of(log.follower.take().unwrap()).ok();
}

fn is_deleted_with_its_sandbox(log: &AuditLog) {
    let logs = std::fs::read_dir(log.world.host.home.join("audit")).unwrap();
    assert_eq!(logs.count(), 0);
}

scenario!(
    the_packages_group: start_with_mirrors =>
    has_the_hosts_own_mirrors_without_their_passwords,
    is_stored_by_name_in_an_agents_rules,
);

/// A `pip.conf` as an editor on Windows saves it, with a password in one URL.
const PIP_CONF: &str = "\u{FEFF}[global]\r\n\
    # index-url = https://old.test\r\n\
    index_url = https://me:hunter2@pip.test/simple\r\n\
    extra-index-url =\r\n    https://more.test/simple\r\n    http://most.test:8080\r\n\
    timeout = 5\r\n";

/// Writes sources for apt, one of them a list of mirrors. Returns an `apt.conf` that names them.
fn apt_conf(host: &Host) -> String {
    let mirrors = "# http://old.test\nhttp://a-mirror.test/debian\tpriority:1\n";
    let mirrors = host.write("mirrors", mirrors);
    let mirrors_url = format!("mirror+file:{}", mirrors.display()).replace(' ', "%20");
    let sources =
        format!("deb http://apt.test:3142/debian bookworm main\ndeb {mirrors_url} bookworm main\n");
    let sources = host.write("sources.list", sources);
    format!(
        "Dir::Etc::SourceList \"{}\";\nDir::Etc::SourceParts \"/dev/null\";\n",
        sources.display()
    )
}

/// Starts a server on a machine whose apt, pip, Cargo and npm all use mirrors.
fn start_with_mirrors() -> Host {
    let host = Host::stopped("[gateway.groups]\npackages = ['extra.test']");
    let cargo_home = host.make_folder("cargo");
    let cargo_config = "[source.mirror]\nregistry = 'sparse+https://cargo.test/index/'\n";
    host.write("cargo/config.toml", cargo_config);

    let mut up = host.command(&["up"]);
    up.env("APT_CONFIG", host.write("apt.conf", apt_conf(&host)))
        .env("PIP_CONFIG_FILE", host.write("pip.conf", PIP_CONF))
        .env("CARGO_HOME", cargo_home)
        .env("npm_config_registry", "https://npm.test:4873/")
        .env_remove("PIP_INDEX_URL")
        .env_remove("PIP_EXTRA_INDEX_URL")
        .env_remove("NPM_CONFIG_REGISTRY");
    Ran::of_command(&mut up).ok();
    host
}

fn has_the_hosts_own_mirrors_without_their_passwords(host: &Host) {
    let groups = host.json(&["groups"]);
    let members = groups[0]["hosts"].as_array().unwrap();
    let mirrors: Vec<&str> = members
        .iter()
        .filter_map(Value::as_str)
        .filter(|member| member.contains(".test"))
        .collect();

    let expected = [
        "a-mirror.test:80",
        "apt.test:3142",
        "cargo.test:443",
        "more.test:443",
        "most.test:8080",
        "npm.test:4873",
        "pip.test:443",
        "extra.test",
    ];
    assert_eq!(mirrors, expected);
}

fn is_stored_by_name_in_an_agents_rules(host: &Host) {
    host.run(&args(
        "agent create builder --harness shell --allow packages",
    ))
    .ok();

    let agent = host.get("/api/v1/agents/builder");
    assert_eq!(agent["allow"], json!(["@packages"]));
}
