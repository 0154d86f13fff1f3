//! Developers' tools in a guest whose TLS is all inspected, with no flag about certificates.

use std::path::{Path, PathBuf};
use std::process::Child;

use super::outside::{Outside, inspected_box};
use super::tools::{carry, carry_program, on_host};
use crate::support::{Host, assert_has, eventually};

fn with_index() -> (Outside, Host) {
    let outside = Outside::start();
    on_host(
        r#"python3 -c "$1" "$2""#,
        &[
            Path::new(include_str!("../fixtures/index.py")),
            outside.folder(),
        ],
    );
    let host = outside.host("groups = { mirror = ['index.test'] }", "");
    inspected_box(&host, &["--allow", "GET mirror", "--ports", "443"]);
    (outside, host)
}

#[test]
fn pip_and_apt_install_and_strict_clients_accept_our_certificates_a_day_early() {
    let (_outside, host) = with_index();
    let wheel = PathBuf::from(on_host(
        "ls /usr/share/python-wheels/pip-*.whl | tail -n 1",
        &[],
    ));
    carry(&host, &[&wheel]);
    let pip = format!(
        "python3 /opt/host{}/pip --quiet --disable-pip-version-check",
        wheel.display()
    );
    let install =
        format!("sudo {pip} install --target /code --index-url https://index.test/simple greeting");
    assert_eq!(
        host.sh(&format!("{install} && cd /code && python3 -m greeting")),
        "hello from pip"
    );

    host.sh("sudo rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] https://index.test /' | sudo tee /etc/apt/sources.list");
    assert_eq!(
        host.sh("{ sudo apt-get -q update && sudo apt-get -qy install greeting; } >&2 && cat /etc/greeting"),
        "hello from apt"
    );

    // With no variable, only the system's own trust is left.
    let strict = "import ssl, urllib.request as u; c = ssl.create_default_context(); c.verify_flags |= ssl.VERIFY_X509_STRICT";
    host.sh(&format!(
        r#"set -e; [ ! -e /dev/vda ] || sudo date -s '1 day ago'; env -i python3 -c '{strict}; u.urlopen("https://index.test/Packages", context=c)'
        env -i curl -fsS https://index.test/Packages
        openssl s_client -x509_strict -verify_return_error -verify_hostname index.test index.test:443 </dev/null"#
    ));
    assert_has(
        &host.run(&["egress", "box"]).ok(),
        "GET      index.test:443/greeting.deb  200",
    );
}

#[test]
fn npm_installs() {
    let (_outside, host) = with_index();
    let node = PathBuf::from(on_host("node -p process.execPath", &[]));
    let npm = PathBuf::from(on_host(r#"readlink -f "$(command -v npm)""#, &[]));
    // Debian keeps parts of both in a folder of its own.
    carry_program(
        &host,
        &node,
        &[
            npm.ancestors().nth(2).unwrap(),
            Path::new("/usr/share/nodejs"),
        ],
    );
    host.sh("sudo ln -s /opt/host/usr/share/nodejs /usr/share/");
    let install =
        "install --no-audit --no-update-notifier --registry https://index.test/npm greeting";
    let script = format!(
        "node /opt/host{} {install} >&2 && node -r greeting -e 0",
        npm.display()
    );
    assert_eq!(host.sh(&script), "hello from npm");
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn cargo_go_and_java_accept_our_certificates() {
    let (_outside, host) = with_index();
    carry_program(&host, Path::new(env!("CARGO")), &[]);
    assert_has(
        &host.sh("cargo search --index sparse+https://index.test/cargo/ greeting"),
        "hello from cargo",
    );

    let built = tempfile::tempdir().unwrap();
    let go = r#"package main; import ("fmt"; "net/http")
        func main() { reply, err := http.Get("https://index.test/Packages"); if err != nil { panic(err) }; fmt.Print(reply.Proto, reply.StatusCode) }"#;
    let java = r#"import java.net.http.*; class Get { public static void main(String[] words) throws Exception {
        var request = HttpRequest.newBuilder(java.net.URI.create("https://index.test/Packages")).build();
        var reply = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
        System.out.print(reply.version() + " " + reply.statusCode()); } }"#;
    std::fs::write(built.path().join("get.go"), go).unwrap();
    std::fs::write(built.path().join("Get.java"), java).unwrap();
    let build = r#"cd "$1"; CGO_ENABLED=0 go build get.go; javac Get.java
        jlink --add-modules java.net.http,jdk.crypto.ec --output jre"#;
    on_host(build, &[built.path()]);
    carry(&host, &[built.path()]);
    let run = |command: &str| {
        host.sh(&format!(
            "cd /opt/host{}; {command}",
            built.path().display()
        ))
    };
    assert_eq!(run("./get"), "HTTP/2.0200");
    assert_eq!(run("jre/bin/java Get"), "HTTP_2 200");
    assert_has(&run("env -i jre/bin/java Get 2>&1 || true"), "PKIX");
    assert_has(
        &run("jre/bin/keytool -list -storepass changeit -keystore /etc/ssl/dormouse-cacerts.jks"),
        "trustedCertEntry",
    );
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        crate::support::signal(self.0.id(), rustix::process::Signal::TERM);
        self.0.wait().unwrap();
    }
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn ssh_and_postgresql_pass_where_they_are_allowed() {
    let free = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let [ssh, sql] = free.map(|listener| listener.local_addr().unwrap().port());
    let outside = Outside::start();
    let host = outside.host(
        "",
        &format!("'ssh.test' = 'tcp://127.0.0.1:{ssh}'\n'db.test' = 'tcp://127.0.0.1:{sql}'"),
    );
    let programs = PathBuf::from(on_host("ls -d /usr/lib/postgresql/*/bin | tail -n 1", &[]));
    let start = |port: u16, script: String| {
        let mut server = host.program("bash");
        let server = Running(
            server
                .args(["-ec", &script])
                .env("PATH", format!("{}:/usr/bin:/usr/sbin", programs.display()))
                .spawn()
                .unwrap(),
        );
        eventually("a server to listen", || {
            std::net::TcpStream::connect(("127.0.0.1", port)).ok()
        });
        server
    };
    let _ssh = start(
        ssh,
        format!(
            "dropbearkey -t ed25519 -f key; exec dropbear -FEs -r key -P pid -p 127.0.0.1:{ssh}"
        ),
    );
    let _sql = start(sql, format!(
        "initdb --locale C -U me db; cd db; openssl req -x509 -nodes -subj /CN=db.test -out server.crt -keyout server.key
        exec postgres -D . -l -k '' -h 127.0.0.1 -p {sql}"
    ));
    inspected_box(
        &host,
        &["--allow", "ssh.test:22,db.test:5432", "--ports", "443"],
    );

    // The server says this only inside the encrypted channel.
    let login = |port| {
        host.sh(&format!(
            "ssh -v -o StrictHostKeyChecking=no -o BatchMode=yes -p {port} ssh.test 2>&1 || true"
        ))
    };
    assert_has(&login(22), "Permission denied (publickey)");
    assert_has(&login(2222), "--allow ssh.test:2222");
    carry_program(&host, &programs.join("psql"), &[]);
    for mode in ["disable", "require"] {
        assert_eq!(
            host.sh(&format!(
                "psql 'postgres://me@db.test/postgres?sslmode={mode}' -Atc 'select 6 * 7'"
            )),
            "42"
        );
    }
}
