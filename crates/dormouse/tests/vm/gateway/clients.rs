//! Developers' tools in a guest whose TLS is all inspected, with no flag about certificates.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Child;

use rustix::process::Signal;

use super::outside::{Outside, World};
use super::tools::{copy_in, in_guest, install_program, on_host};
use crate::support::daemon::is_listening;
use crate::support::{Host, assert_has, scenario, signal, wait_until};

/// A sandbox that may only read from `index.test`, which has a package named `greeting` in the
/// format of each package manager.
fn with_package_index() -> World {
    let outside = Outside::start();
    let write_index = Path::new(include_str!("../fixtures/index.py"));
    on_host(r#"python3 -c "$1" "$2""#, &[write_index, outside.folder()]);

    outside
        .with_server("groups = { mirror = ['index.test'] }", "")
        .with_inspected_box(&["--allow", "GET mirror", "--ports", "443"])
}

/// Runs a script on this machine that prints one path.
fn find_on_host(script: &str) -> PathBuf {
    PathBuf::from(on_host(script, &[]))
}

scenario!(
    a_package_index: with_package_index =>
    serves_pip,
    serves_npm,
    serves_apt,
    satisfies_strict_clients_whose_clock_is_a_day_behind,
    has_its_downloads_in_the_audit_log,
);

fn serves_pip(World { host, .. }: &World) {
    let wheel = find_on_host("ls /usr/share/python-wheels/pip-*.whl | tail -n 1");
    copy_in(host, &[&wheel]);

    let script = format!(
        "sudo python3 {}/pip --quiet --disable-pip-version-check \
         install --target /code --index-url https://index.test/simple greeting && \
         cd /code && python3 -m greeting",
        in_guest(&wheel)
    );
    assert_eq!(host.sh(&script), "hello from pip");
}

fn serves_npm(World { host, .. }: &World) {
    let node = find_on_host("node -p process.execPath");
    let npm = find_on_host(r#"readlink -f "$(command -v npm)""#);
    let npm_package = npm.ancestors().nth(2).unwrap();
    // Debian keeps parts of both programs in a folder of its own.
    install_program(host, &node, &[npm_package, Path::new("/usr/share/nodejs")]);
    host.sh("sudo ln -s /opt/host/usr/share/nodejs /usr/share/");

    let script = format!(
        "node {} install --no-audit --no-update-notifier --registry https://index.test/npm \
         greeting >&2 && node -r greeting -e 0",
        in_guest(&npm)
    );
    assert_eq!(host.sh(&script), "hello from npm");
}

fn serves_apt(World { host, .. }: &World) {
    let use_index = "sudo rm -f /etc/apt/sources.list.d/*
        echo 'deb [trusted=yes] https://index.test /' | sudo tee /etc/apt/sources.list";
    host.sh(use_index);

    let install = "{ sudo apt-get -q update && sudo apt-get -qy install greeting; } >&2 && \
                   cat /etc/greeting";
    assert_eq!(host.sh(install), "hello from apt");
}

fn satisfies_strict_clients_whose_clock_is_a_day_behind(World { host, .. }: &World) {
    let python = "import ssl, urllib.request as u; \
                  c = ssl.create_default_context(); \
                  c.verify_flags |= ssl.VERIFY_X509_STRICT; \
                  u.urlopen(\"https://index.test/Packages\", context=c)";
    // Only a VM has a clock of its own. `env -i` leaves a client only the system's own roots.
    let script = format!(
        "set -e
        [ ! -e /dev/vda ] || sudo date -s '1 day ago'
        env -i python3 -c '{python}'
        env -i curl -fsS https://index.test/Packages
        openssl s_client -x509_strict -verify_return_error -verify_hostname index.test \
            index.test:443 </dev/null"
    );
    host.sh(&script);
}

fn has_its_downloads_in_the_audit_log(World { host, .. }: &World) {
    let log = host.run(&["egress", "box"]).ok();
    assert_has(&log, "GET      index.test:443/greeting.deb  200");
}

scenario!(
    #[ignore = "slow: run it with `make test-full`"]
    our_root_certificate: copy_in_compiled_clients =>
    is_accepted_by_cargo,
    is_accepted_by_go,
    is_accepted_by_java,
    is_unknown_to_java_without_our_variables,
    is_in_a_java_keystore,
);

const GO_CLIENT: &str = r#"package main

import ("fmt"; "net/http")

func main() {
    reply, err := http.Get("https://index.test/Packages")
    if err != nil { panic(err) }
    fmt.Print(reply.Proto, reply.StatusCode)
}"#;

const JAVA_CLIENT: &str = r#"import java.net.http.*;

class Get {
    public static void main(String[] words) throws Exception {
        var uri = java.net.URI.create("https://index.test/Packages");
        var request = HttpRequest.newBuilder(uri).build();
        var reply = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
        System.out.print(reply.version() + " " + reply.statusCode());
    }
}"#;

struct CompiledClients {
    world: World,
    /// The folder of the guest that has the Go and Java clients, and a Java runtime.
    folder: String,
}

impl CompiledClients {
    #[track_caller]
    fn sh(&self, command: &str) -> String {
        self.world
            .host
            .sh(&format!("cd {}; {command}", self.folder))
    }
}

fn copy_in_compiled_clients() -> CompiledClients {
    let world = with_package_index();
    let built = tempfile::tempdir().unwrap();
    std::fs::write(built.path().join("get.go"), GO_CLIENT).unwrap();
    std::fs::write(built.path().join("Get.java"), JAVA_CLIENT).unwrap();
    let compile = r#"cd "$1"
        CGO_ENABLED=0 go build get.go
        javac Get.java
        jlink --add-modules java.net.http,jdk.crypto.ec --output jre"#;
    on_host(compile, &[built.path()]);

    copy_in(&world.host, &[built.path()]);
    CompiledClients {
        world,
        folder: in_guest(built.path()),
    }
}

fn is_accepted_by_cargo(clients: &CompiledClients) {
    let host = &clients.world.host;
    install_program(host, Path::new(env!("CARGO")), &[]);

    let found = host.sh("cargo search --index sparse+https://index.test/cargo/ greeting");
    assert_has(&found, "hello from cargo");
}

fn is_accepted_by_go(clients: &CompiledClients) {
    assert_eq!(clients.sh("./get"), "HTTP/2.0200");
}

fn is_accepted_by_java(clients: &CompiledClients) {
    assert_eq!(clients.sh("jre/bin/java Get"), "HTTP_2 200");
}

fn is_unknown_to_java_without_our_variables(clients: &CompiledClients) {
    assert_has(&clients.sh("env -i jre/bin/java Get 2>&1 || true"), "PKIX");
}

fn is_in_a_java_keystore(clients: &CompiledClients) {
    let list = "jre/bin/keytool -list -storepass changeit -keystore /etc/ssl/dormouse-cacerts.jks";
    assert_has(&clients.sh(list), "trustedCertEntry");
}

scenario!(
    #[ignore = "slow: run it with `make test-full`"]
    a_port_that_is_not_for_http: start_ssh_and_postgresql =>
    carries_ssh_if_it_is_allowed,
    is_refused_to_ssh_otherwise,
    carries_postgresql_with_or_without_tls,
);

/// A server that the product's user runs, since PostgreSQL refuses to run as root.
struct Server(Child);

impl Server {
    /// Runs a script that ends by executing the server, and returns once that listens on `port`.
    fn start(host: &Host, script: &str, port: u16) -> Self {
        let path = format!("{}:/usr/bin:/usr/sbin", postgresql_programs().display());
        let mut shell = host.program("bash");
        shell.args(["-ec", script]).env("PATH", path);
        let server = Self(shell.spawn().unwrap());
        wait_until("a server to listen", || is_listening(port));
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        signal(self.0.id(), Signal::TERM);
        self.0.wait().unwrap();
    }
}

struct TcpServers {
    /// The servers work in the host's folder, so they are dropped first.
    _servers: [Server; 2],
    world: World,
}

impl TcpServers {
    /// Tries to log in with no key, and returns what ssh prints.
    fn ssh(&self, port: u16) -> String {
        let options = "-v -o StrictHostKeyChecking=no -o BatchMode=yes";
        self.world
            .host
            .sh(&format!("ssh {options} -p {port} ssh.test 2>&1 || true"))
    }
}

fn postgresql_programs() -> PathBuf {
    find_on_host("ls -d /usr/lib/postgresql/*/bin | tail -n 1")
}

fn start_ssh_and_postgresql() -> TcpServers {
    let ssh_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let sql_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let ssh_port = ssh_listener.local_addr().unwrap().port();
    let sql_port = sql_listener.local_addr().unwrap().port();
    // Frees the ports for the real servers.
    drop((ssh_listener, sql_listener));

    let hosts = format!(
        "'ssh.test' = 'tcp://127.0.0.1:{ssh_port}'\n'db.test' = 'tcp://127.0.0.1:{sql_port}'"
    );
    let world = Outside::start().with_server("", &hosts);

    let dropbear = format!(
        "dropbearkey -t ed25519 -f key
        exec dropbear -FEs -r key -P pid -p 127.0.0.1:{ssh_port}"
    );
    let postgresql = format!(
        "initdb --locale C -U me db
        cd db
        openssl req -x509 -nodes -subj /CN=db.test -out server.crt -keyout server.key
        exec postgres -D . -l -k '' -h 127.0.0.1 -p {sql_port}"
    );
    let servers = [
        Server::start(&world.host, &dropbear, ssh_port),
        Server::start(&world.host, &postgresql, sql_port),
    ];

    let policy = ["--allow", "ssh.test:22,db.test:5432", "--ports", "443"];
    TcpServers {
        world: world.with_inspected_box(&policy),
        _servers: servers,
    }
}

fn carries_ssh_if_it_is_allowed(servers: &TcpServers) {
    // The server says this only inside the encrypted channel.
    assert_has(&servers.ssh(22), "Permission denied (publickey)");
}

fn is_refused_to_ssh_otherwise(servers: &TcpServers) {
    assert_has(&servers.ssh(2222), "--allow ssh.test:2222");
}

fn carries_postgresql_with_or_without_tls(servers: &TcpServers) {
    let host = &servers.world.host;
    install_program(host, &postgresql_programs().join("psql"), &[]);
    for mode in ["disable", "require"] {
        let url = format!("postgres://me@db.test/postgres?sslmode={mode}");
        assert_eq!(host.sh(&format!("psql '{url}' -Atc 'select 6 * 7'")), "42");
    }
}
