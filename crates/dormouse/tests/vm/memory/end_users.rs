//! A builder's end users, each kept apart.

use serde_json::{Value, json};

use super::{column, found, is_anywhere, memory, person};
use crate::support::host::send;
use crate::support::sdk::{NEWEST, client, in_repository, passes};
use crate::support::{Host, assert_has};

fn acting(host: &Host, id: &str, method: &str, path: &str, body: Value) -> (u16, Value) {
    let (status, text) = send(
        host.request(method, path)
            .bearer_auth(host.key())
            .header("dormouse-user", id.as_bytes())
            .json(&body),
    );
    (status, serde_json::from_str(&text).unwrap_or_default())
}

fn none_sees_anothers(count: usize) {
    let host = Host::start("");
    let odd = [
        "../operator",
        "operator",
        "Ada",
        "ada",
        "a b/c?%00",
        "東京",
        "user-1/",
    ]
    .map(String::from);
    let ids: Vec<_> = odd
        .into_iter()
        .chain((0..).map(|number| format!("user-{number}")))
        .take(count)
        .collect();
    let each = |work: &(dyn Fn(usize, &str) + Sync)| {
        std::thread::scope(|scope| {
            for start in 0..4 {
                let ids = &ids;
                scope.spawn(move || {
                    ids.iter()
                        .enumerate()
                        .skip(start)
                        .step_by(4)
                        .for_each(|(number, id)| work(number, id))
                });
            }
        })
    };
    each(&|number, id| {
        assert_eq!(
            acting(
                &host,
                id,
                "PUT",
                "/api/v1/memory/note?path=own.md",
                json!({"text": format!("canary x{number}x")})
            )
            .0,
            200
        )
    });
    each(&|number, id| {
        let hits = acting(
            &host,
            id,
            "GET",
            "/api/v1/memory/search?q=canary",
            json!(null),
        )
        .1;
        assert_eq!(column(&hits, "snippet"), [format!("canary x{number}x")]);
        let next = acting(
            &host,
            &ids[(number + 1) % count],
            "GET",
            "/api/v1/memory",
            json!(null),
        )
        .1;
        assert_eq!(
            acting(
                &host,
                id,
                "GET",
                &format!("/api/v1/memory/commits/{}", next["head"].as_str().unwrap()),
                json!(null)
            )
            .0,
            404
        );
    });
    assert!(found(&host, "canary").is_empty());
    assert_eq!(
        host.json(&["end-user", "ls"]).as_array().unwrap().len(),
        count
    );
    assert_eq!(
        person(
            &host,
            "./dormouse memory --end-user 東京 clone theirs; git -C theirs log -p | grep canary"
        )
        .ok(),
        "+canary x5x"
    );

    let key = host.run(&["user", "add", "rival"]).ok();
    assert_eq!(
        send(
            host.request("GET", "/api/v1/memory/search?q=canary")
                .bearer_auth(key)
                .header("dormouse-user", "Ada")
        )
        .1,
        "[]"
    );
    assert_eq!(
        [
            acting(&host, "Ada", "GET", "/secrets", json!(null)).0,
            acting(&host, "", "GET", "/api/v1/memory", json!(null)).0
        ],
        [400, 400]
    );
}

#[test]
fn end_users_with_awkward_ids_see_only_their_own() {
    none_sees_anothers(12);
}

#[test]
#[ignore = "slow: run it with `make test-full`"]
fn none_of_500_end_users_sees_anothers() {
    none_sees_anothers(500);
}

#[test]
fn the_example_works_through_e2bs_sdk_and_an_end_user_is_exported_and_erased() {
    let host = Host::start("");
    host.run(&["run", "--", "true"]).ok();
    let printed = passes(client(&host, NEWEST).arg(in_repository("examples/python/end_users.py")));
    assert_eq!(
        printed,
        "ada: Likes tea.\nbo: Likes coffee.\nExported: end-user.json, memory.bundle\nada, once erased: nothing\n"
    );

    host.run(&[
        "agent",
        "create",
        "helper",
        "--harness",
        "shell",
        "--memory",
    ])
    .ok();
    let chat = acting(
        &host,
        "bo",
        "POST",
        "/api/v1/agents/helper/chats",
        json!({}),
    )
    .1;
    let (id, sandbox) = (
        chat["id"].as_str().unwrap(),
        chat["sandbox"].as_str().unwrap(),
    );
    assert_has(
        &crate::support::chat::Chat::find(&host, id)
            .say("cat /memory/knowledge/preferences/drink.md # a wombat")
            .answer(),
        "coffee",
    );
    for path in [
        format!("/api/v1/chats/{id}"),
        format!("/sandboxes/{sandbox}"),
    ] {
        assert_eq!(
            ["bo", "ada"].map(|who| acting(&host, who, "GET", &path, json!(null)).0),
            [200, 404]
        );
    }
    for path in ["/api/v1/chats", "/v2/sandboxes"] {
        assert_eq!(acting(&host, "ada", "GET", path, json!(null)).1, json!([]));
    }
    assert_eq!(
        acting(
            &host,
            "ada",
            "POST",
            "/api/v1/agents/shell/chats",
            json!({"sandbox": sandbox})
        )
        .0,
        404
    );
    let snapshot = host
        .run(&["snapshot", "create", "--cold", sandbox, "bos"])
        .ok();
    let create_from = |template: &str| {
        acting(
            &host,
            "ada",
            "POST",
            "/v2/sandboxes",
            json!({"templateID": template}),
        )
        .0
    };
    assert_eq!([create_from("bos"), create_from(&snapshot)], [404, 400]);

    memory(&host, &["--end-user", "bo", "mirror"]).ok();
    let unpacked = person(
        &host,
        "./dormouse end-user export bo bo.tar; mkdir bo; tar -xf bo.tar -C bo; git clone -q -b main bo/memory.bundle bo/notes; grep -rl wombat bo | cut -d/ -f2 | sort -u",
    );
    assert_eq!(unpacked.ok(), "chats\nnotes\nobservations");
    let own = host.json(&["memory", "--end-user", "bo", "status"])["id"]
        .as_str()
        .unwrap()
        .to_owned();
    host.run(&["end-user", "erase", "bo"]).ok();
    assert_eq!(
        ["ls", "chats ls", "snapshot ls"]
            .map(|words| host.json(&words.split(' ').collect::<Vec<_>>())),
        [json!([]), json!([]), json!([])]
    );
    assert_eq!(
        person(&host, &format!("find home -path '*{own}*'")).ok(),
        ""
    );
    assert!(!is_anywhere(&host.home, "wombat"));
}
