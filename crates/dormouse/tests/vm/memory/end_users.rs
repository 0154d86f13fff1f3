//! A builder's end users, each kept apart from the others.

use serde_json::{Value, json};

use super::{as_person, end_user_status, is_anywhere, memory, search};
use crate::support::chat::{Chat, ChatIds};
use crate::support::host::send;
use crate::support::sdk::{NEWEST, client, in_repository, run_to_success};
use crate::support::{Host, args, assert_has, column, scenario};

const SEARCH_FOR_CANARY: &str = "/api/v1/memory/search?q=canary";

/// Gets a path as the operator, acting for an end user.
fn get_for(host: &Host, end_user: &str, path: &str) -> (u16, Value) {
    host.api_for(end_user, "GET", path, Value::Null)
}

/// Declares a scenario that checks all the ways in which end users are kept apart.
macro_rules! crowd_scenario {
    ($(#[$attribute:meta])* $name:ident: $set_up:ident) => {
        scenario!(
            $(#[$attribute])*
            $name: $set_up =>
            each_finds_only_their_own_note,
            none_can_read_anothers_commit,
            none_is_in_the_operators_memory,
            all_are_listed,
            a_clone_has_only_its_own_history,
            another_user_has_different_ones_of_the_same_ids,
            none_can_list_the_operators_secrets,
            an_empty_id_is_refused,
        );
    };
}

crowd_scenario!(among_end_users_with_awkward_ids: twelve_end_users);
crowd_scenario!(
    #[ignore = "slow: run it with `make test-full`"]
    in_a_crowd_of_500: five_hundred_end_users
);

/// End users who each have one note, whose text holds their position in `ids`.
struct Crowd {
    host: Host,
    ids: Vec<String>,
}

impl Crowd {
    fn new(size: usize) -> Self {
        let awkward = [
            "../operator",
            "operator",
            "Ada",
            "ada",
            "a b/c?%00",
            "東京",
            "user-1/",
        ];
        let mut ids = Vec::from(awkward.map(String::from));
        ids.extend((0..size - awkward.len()).map(|number| format!("user-{number}")));

        let crowd = Self {
            host: Host::start(""),
            ids,
        };
        crowd.for_each_in_parallel(|position, id| {
            let note = json!({"text": canary(position)});
            let (status, _) =
                crowd
                    .host
                    .api_for(id, "PUT", "/api/v1/memory/note?path=own.md", note);
            assert_eq!(status, 200);
        });
        crowd
    }

    /// Calls `work` with the position and the id of each end user.
    fn for_each_in_parallel(&self, work: impl Fn(usize, &str) + Sync) {
        const THREADS: usize = 4;
        let work = &work;
        std::thread::scope(|scope| {
            for first in 0..THREADS {
                scope.spawn(move || {
                    for position in (first..self.ids.len()).step_by(THREADS) {
                        work(position, &self.ids[position]);
                    }
                });
            }
        });
    }
}

fn canary(position: usize) -> String {
    format!("canary x{position}x")
}

fn twelve_end_users() -> Crowd {
    Crowd::new(12)
}

fn five_hundred_end_users() -> Crowd {
    Crowd::new(500)
}

fn each_finds_only_their_own_note(crowd: &Crowd) {
    crowd.for_each_in_parallel(|position, id| {
        let (_, hits) = get_for(&crowd.host, id, SEARCH_FOR_CANARY);
        assert_eq!(column(&hits, "snippet"), [canary(position)]);
    });
}

fn none_can_read_anothers_commit(crowd: &Crowd) {
    crowd.for_each_in_parallel(|position, id| {
        let neighbour = &crowd.ids[(position + 1) % crowd.ids.len()];
        let (_, theirs) = get_for(&crowd.host, neighbour, "/api/v1/memory");
        let commit = format!(
            "/api/v1/memory/commits/{}",
            theirs["head"].as_str().unwrap()
        );

        assert_eq!(get_for(&crowd.host, id, &commit).0, 404);
    });
}

fn none_is_in_the_operators_memory(crowd: &Crowd) {
    assert!(search(&crowd.host, "canary").is_empty());
}

fn all_are_listed(crowd: &Crowd) {
    let listed = crowd.host.json(&["end-user", "ls"]);
    assert_eq!(listed.as_array().unwrap().len(), crowd.ids.len());
}

fn a_clone_has_only_its_own_history(crowd: &Crowd) {
    let script = "./dormouse memory --end-user 東京 clone theirs
        git -C theirs log -p | grep canary";
    assert_eq!(as_person(&crowd.host, script).ok(), "+canary x5x");
}

fn another_user_has_different_ones_of_the_same_ids(Crowd { host, .. }: &Crowd) {
    let key = host.run(&["user", "add", "rival"]).ok();
    let request = host
        .request("GET", SEARCH_FOR_CANARY)
        .bearer_auth(key)
        .header("dormouse-user", "Ada");

    let (_, hits) = send(request);

    assert_eq!(hits, "[]");
}

fn none_can_list_the_operators_secrets(crowd: &Crowd) {
    assert_eq!(get_for(&crowd.host, "Ada", "/secrets").0, 400);
}

fn an_empty_id_is_refused(crowd: &Crowd) {
    assert_eq!(get_for(&crowd.host, "", "/api/v1/memory").0, 400);
}

scenario!(
    an_end_user_of_the_example: start_for_example =>
    is_served_through_e2bs_sdk,
    has_their_memory_in_their_chat,
    has_a_chat_that_another_cannot_see,
    has_a_sandbox_that_another_cannot_move_into,
    has_a_snapshot_that_another_cannot_use,
    is_exported_with_everything_that_they_said,
    is_erased_without_a_trace,
);

/// The end users `ada` and `bo`, whom `examples/python/end_users.py` makes.
struct Example {
    host: Host,
    bos_chat: Option<ChatIds>,
}

impl Example {
    fn bos_chat(&self) -> &ChatIds {
        self.bos_chat.as_ref().unwrap()
    }

    /// Posts to a path on behalf of `ada`, and returns the status.
    fn post_as_ada(&self, path: &str, body: Value) -> u16 {
        self.host.api_for("ada", "POST", path, body).0
    }
}

fn start_for_example() -> Example {
    let host = Host::start("");
    // The template is built now, and not during one of the SDK's requests.
    host.run(&["run", "--", "true"]).ok();
    Example {
        host,
        bos_chat: None,
    }
}

fn is_served_through_e2bs_sdk(example: &Example) {
    let script = in_repository("examples/python/end_users.py");
    let printed = run_to_success(client(&example.host, NEWEST).arg(script));

    let expected = "ada: Likes tea.\n\
                    bo: Likes coffee.\n\
                    Exported: end-user.json, memory.bundle\n\
                    ada, once erased: nothing\n";
    assert_eq!(printed, expected);
}

fn has_their_memory_in_their_chat(example: &mut Example) {
    let host = &example.host;
    host.run(&args("agent create helper --harness shell --memory"))
        .ok();
    let chat = Chat::of_end_user(host, "helper", "bo");

    // The export and the erasure are checked by looking for the wombat.
    let turn = chat.say("cat /memory/knowledge/preferences/drink.md # a wombat");

    assert_has(&turn.answer(), "coffee");
    example.bos_chat = Some(chat.ids());
}

fn has_a_chat_that_another_cannot_see(example: &Example) {
    let host = &example.host;
    let ChatIds { id, sandbox } = example.bos_chat();
    for path in [
        format!("/api/v1/chats/{id}"),
        format!("/sandboxes/{sandbox}"),
    ] {
        assert_eq!(get_for(host, "bo", &path).0, 200);
        assert_eq!(get_for(host, "ada", &path).0, 404);
    }
    for list in ["/api/v1/chats", "/v2/sandboxes"] {
        assert_eq!(get_for(host, "ada", list).1, json!([]));
    }
}

fn has_a_sandbox_that_another_cannot_move_into(example: &Example) {
    let new_chat = json!({"sandbox": example.bos_chat().sandbox});
    assert_eq!(
        example.post_as_ada("/api/v1/agents/shell/chats", new_chat),
        404
    );
}

fn has_a_snapshot_that_another_cannot_use(example: &Example) {
    let sandbox = &example.bos_chat().sandbox;
    let id = example
        .host
        .run(&["snapshot", "create", "--cold", sandbox, "bos"])
        .ok();

    let by_name = json!({"templateID": "bos"});
    assert_eq!(example.post_as_ada("/v2/sandboxes", by_name), 404);
    let by_id = json!({"templateID": id});
    assert_eq!(example.post_as_ada("/v2/sandboxes", by_id), 400);
}

fn is_exported_with_everything_that_they_said(Example { host, .. }: &Example) {
    memory(host, &["--end-user", "bo", "mirror"]).ok();

    let script = "./dormouse end-user export bo bo.tar
        mkdir bo
        tar -xf bo.tar -C bo
        git clone -q -b main bo/memory.bundle bo/notes
        grep -rl wombat bo | cut -d/ -f2 | sort -u";
    assert_eq!(as_person(host, script).ok(), "chats\nnotes\nobservations");
}

fn is_erased_without_a_trace(Example { host, .. }: &Example) {
    let memory_id = end_user_status(host, "bo", "id");

    host.run(&["end-user", "erase", "bo"]).ok();

    for list in ["ls", "chats ls", "snapshot ls"] {
        assert_eq!(host.json(&args(list)), json!([]), "{list}");
    }
    let named_after_it = as_person(host, &format!("find home -path '*{memory_id}*'"));
    assert_eq!(named_after_it.ok(), "");
    assert!(!is_anywhere(&host.home, "wombat"));
}
