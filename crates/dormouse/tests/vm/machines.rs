//! The layers beneath the server, with real VMs: the link through cuts, and the choice of driver.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dormouse_image::Cache;
use dormouse_link::message::{self, ByteBuf, Output, Process, Reply, Request, Selector, Spawn};
use dormouse_link::{Link, Stream};
use dormouse_sandbox::{Candidate, Platform};
use dormouse_vmm::{Acceleration, MachineSpec, Port, Qemu};
use tokio::io::AsyncWriteExt;

use crate::support::host::is_slow;
use crate::support::{Host, RUNTIME, assert_has, only_in_vms, skip};

fn qemu() -> Qemu {
    Qemu::find(Path::new(Qemu::program())).unwrap()
}

async fn open(link: &Link, request: Request) -> Stream {
    let mut stream = link.open();
    message::send(&mut stream, &request).await.unwrap();
    stream
}

/// Sends `data` through `cat` in the guest.
async fn echo(link: &Link, data: &[u8]) -> Vec<u8> {
    let cat = || Selector::Id("cat".into());
    let spawn = Spawn {
        id: "cat".into(),
        argv: vec![ByteBuf::from("cat")],
        user: "user".into(),
        stdin: true,
        ..Spawn::default()
    };
    message::receive::<Reply<Process>>(&mut open(link, Request::Spawn(spawn)).await)
        .await
        .unwrap()
        .unwrap();
    let mut input = open(
        link,
        Request::Input {
            process: cat(),
            offset: None,
            close: true,
        },
    )
    .await;
    let mut output = open(
        link,
        Request::Attach {
            process: cat(),
            offset: Some(0),
        },
    )
    .await;
    let feed = async {
        input.write_all(data).await.unwrap();
        input.shutdown().await.unwrap();
    };
    let gather = async {
        message::receive::<Reply<Process>>(&mut output)
            .await
            .unwrap()
            .unwrap();
        let mut back = Vec::new();
        while let Output::Data { bytes, .. } = message::receive(&mut output).await.unwrap() {
            back.extend_from_slice(&bytes);
            message::send(&mut output, &(back.len() as u64))
                .await
                .unwrap();
        }
        back
    };
    tokio::join!(feed, gather).1
}

#[test]
fn streams_survive_the_link_being_cut_again_and_again() {
    let host = Host::with_sandbox(&[]);
    let folder = host.folder_of("box");
    host.crash_server();
    let mut data = vec![0; 12 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut data);

    let mut cuts = 0;
    let back = RUNTIME.block_on(async {
        let (machine, link) = (dormouse_vmm::adopt(&folder).await.unwrap().unwrap(), Link::host(1));
        let cutting = async {
            for millis in [3, 41, 7, 90, 17, 150].into_iter().cycle() {
                let ran = tokio::time::timeout(
                    Duration::from_millis(millis),
                    link.run(machine.connect(Port::Link).await.unwrap()),
                )
                .await;
                assert!(ran.is_err(), "{ran:?}");
                cuts += 1;
            }
        };
        tokio::select! {
            () = cutting => unreachable!(),
            back = tokio::time::timeout(crate::support::PATIENCE, echo(&link, &data)) => back.unwrap(),
        }
    });
    assert!(back == data && cuts > 0);
    host.up();
    assert_eq!(host.sh("echo fine"), "fine");
}

#[test]
fn a_driver_is_used_only_if_a_guest_boots_and_is_saved_whole_on_it_and_a_pass_is_remembered() {
    only_in_vms!("trial");
    if is_slow() {
        return skip(
            "this test's own guests are emulated, which is too slow in an emulated machine",
        );
    }
    let host = Host::start("");
    host.run(&["template", "build", "base"]).ok();
    let folder = host.make_folder("boot");
    std::os::unix::fs::symlink(host.home.join("boot/kernel"), folder.join("kernel")).unwrap();
    let with_vmm = |name: &str, script: &str| {
        let program = host.write_program(
            name,
            &format!("#!/bin/bash\n[ \"$1\" = --version ] && exit\n{script}\n"),
        );
        Arc::new(Qemu::find(&program).unwrap().with(Acceleration::Kvm))
    };
    let broken = with_vmm("broken", "echo 'KVM internal error' >&2; exit 1");
    // This one works on any machine, since it quietly emulates.
    let working = with_vmm("working", &emulating_script());
    let choose = |driver: Arc<Qemu>, version: &str| {
        // A guest that wakes without its changed pages may hang, and the trial then waits all of this.
        let candidate = Candidate {
            driver,
            version: version.into(),
            patience: Duration::from_secs(60),
        };
        let platform = Platform::new(
            folder.clone(),
            Cache::new(&host.folder.join("trials")),
            vec![candidate],
            Arc::new(qemu()),
        );
        RUNTIME.block_on(platform.prepare()).unwrap();
        (
            platform.driver().accelerated(),
            platform.rejected().concat(),
        )
    };
    let (accelerated, why) = choose(broken.clone(), "1");
    assert!(!accelerated);
    assert_has(&why, "KVM internal error");
    assert_eq!(
        choose(working, "1"),
        (true, String::new()),
        "a failure is not remembered"
    );
    assert_eq!(choose(broken, "1"), (true, String::new()), "a pass is");

    // This one's guests get a shared mapping, so that the pages that they change go unseen.
    let forgetful =
        emulating_script().replace("exec ", r#"set -- "${@/share=off*/share=on}"; exec "#);
    fs::remove_dir_all(host.folder.join("trials")).unwrap();
    let (accelerated, why) = choose(with_vmm("forgetful", &forgetful), "1");
    assert!(accelerated, "it serves with the portable way of saving RAM");
    assert_has(&why, "failed its trial of saving only changed RAM");
}

/// Swaps the arguments that choose KVM for those that choose emulation.
fn emulating_script() -> String {
    let emulated = qemu().machine_arguments(&MachineSpec::default());
    let value = |option: &str| {
        emulated
            .iter()
            .skip_while(|word| *word != option)
            .nth(1)
            .unwrap()
            .display()
            .to_string()
    };
    format!(
        r#"[[ "$*" = *-kernel* ]] && set -- "$@" -append '{2}'; exec qemu-system-x86_64 "${{@/#kvm/{0}}}" -cpu '{1}'"#,
        value("-accel"),
        value("-cpu"),
        value("-append")
    )
}
