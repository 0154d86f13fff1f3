//! The calls that the loop makes in its sandbox, which read, write and edit files and run commands.

use serde_json::json;

use crate::support::chat::{Chat, ChatIds, Turn};
use crate::support::origin::Origin;
use crate::support::script::{commands, steps};
use crate::support::{Host, args, assert_has, between, kill, resting_state, scenario, wait_until};
use crate::tools::{agent, with_model};

scenario!(
    the_loops_sandbox: make_one_call_of_each_kind =>
    edits_a_file_in_its_own_line_endings,
    names_a_file_that_is_missing,
    keeps_the_skills_of_when_its_chat_began,
    has_no_way_to_a_model,
    reports_a_commands_exit_status,
    keeps_a_long_output_in_a_file,
    stops_a_command_at_its_timeout,
    shows_the_model_a_picture,
    records_a_diff_for_each_change,
    runs_a_command_once_through_a_crash_of_the_server,
    does_not_repeat_a_command_whose_machine_was_lost,
    cancels_a_running_command,
    stays_asleep_for_a_plain_reply,
);

const SKILL: &str =
    "\u{feff}---\r\nname: brew-tea\r\ndescription: Brews tea: any kind\r\n---\r\nBoil.";

/// Counts its own runs in the file `count`, and then waits for the file `go`.
const COUNT_THEN_WAIT: &str =
    "echo ran >>count; echo begun; until rm go; do sleep 0.2; done 2>/dev/null; wc -l <count";

struct Doer {
    host: Host,
    model: Origin,
    chat: ChatIds,
    /// The turn in which the calls were made.
    turn: Turn,
    results: CallResults,
}

/// What the model was told of the calls that the set-up has it make.
struct CallResults {
    read_edited_file: String,
    read_missing_file: String,
    look_around: String,
    long_output: String,
    slow_command: String,
}

impl Doer {
    fn chat(&self) -> Chat<'_> {
        self.chat.on(&self.host)
    }

    /// Has the model run [`COUNT_THEN_WAIT`], and returns the turn's number once that is waiting.
    fn begin_waiting_command(&self) -> u64 {
        let chat = self.chat();
        let turn = chat.send(&commands(&[COUNT_THEN_WAIT]));
        chat.wait_for(turn, "tool_output");
        turn
    }
}

fn make_one_call_of_each_kind() -> Doer {
    let (host, model) = with_model("", "");
    host.make_folder("skills");
    host.make_folder("skills/tea");
    host.write("skills/tea/SKILL.md", SKILL);
    assert_eq!(host.run(&["skill", "add", "skills"]).ok(), "brew-tea");
    let options = args("--harness builtin --approve auto --allow * --secret ANTHROPIC_API_KEY");
    let chat = agent(&host, "doer", &options);
    host.run(&["skill", "rm", "brew-tea"]).ok();

    let look_around = "tail -1 /mnt/skills/brew-tea/SKILL.md; \
                       env | grep -c -i -e placeholder -e _API_KEY; \
                       curl -s https://api.anthropic.com/v1/messages; \
                       exit 3";
    let turn = chat.say(&steps(json!([
        ["write", {"path": "new/a b.txt", "content": "one\r\ntwo\r\n"}],
        ["edit", {"path": "~/new/a b.txt", "old": "one\ntwo", "new": "uno\ndos"}],
        ["read", {"path": "new/a b.txt", "first_line": 2}],
        ["read", {"path": "missing"}],
        ["run", {"command": look_around}],
        ["run", {"command": "printf '\\x89PNG' >p.png; seq 100000"}],
        ["run", {"command": "sleep 60", "timeout_seconds": 1}],
        ["read", {"path": "p.png"}],
    ])));

    let outputs = turn.all("tool_result", "output");
    let results = CallResults {
        read_edited_file: outputs[2].to_owned(),
        read_missing_file: outputs[3].to_owned(),
        look_around: outputs[4].to_owned(),
        long_output: outputs[5].to_owned(),
        slow_command: outputs[6].to_owned(),
    };
    let chat = chat.ids();
    Doer {
        host,
        model,
        chat,
        turn,
        results,
    }
}

fn edits_a_file_in_its_own_line_endings(doer: &Doer) {
    assert_eq!(doer.results.read_edited_file, "dos\r\n");
}

fn names_a_file_that_is_missing(doer: &Doer) {
    assert_has(&doer.results.read_missing_file, "missing");
}

fn keeps_the_skills_of_when_its_chat_began(doer: &Doer) {
    assert_has(&doer.results.look_around, "Boil.");
    assert_has(&doer.model.last().body, "brew-tea: Brews tea: any kind");
}

fn has_no_way_to_a_model(doer: &Doer) {
    // The count of variables with a key follows the skill's last line, which has no line break.
    assert_has(&doer.results.look_around, "Boil.0\n");
    assert_has(&doer.results.look_around, "denies");
}

fn reports_a_commands_exit_status(doer: &Doer) {
    assert_has(&doer.results.look_around, "exit status 3");
}

fn keeps_a_long_output_in_a_file(doer: &Doer) {
    let shortened = &doer.results.long_output;
    assert!(shortened.starts_with("1\n2\n"));
    assert!(shortened.ends_with("\n100000"));
    assert!(shortened.len() < 40_000);

    let path = between(shortened, "are in ", "]");
    assert_eq!(doer.chat().sh(&format!("wc -l <{path}")), "100000");
}

fn stops_a_command_at_its_timeout(doer: &Doer) {
    assert_has(&doer.results.slow_command, "limit of 1 s");
}

fn shows_the_model_a_picture(doer: &Doer) {
    assert_has(&doer.model.last().body, "image/png");
}

fn records_a_diff_for_each_change(doer: &Doer) {
    assert_eq!(doer.turn.events_of("tool_diff").len(), 2);
}

fn runs_a_command_once_through_a_crash_of_the_server(doer: &Doer) {
    let chat = doer.chat();
    let turn = doer.begin_waiting_command();

    doer.host.crash_server();
    doer.host.up();
    chat.sh("touch go");

    assert_eq!(chat.finish(turn).answer(), "begun\n1");
}

fn does_not_repeat_a_command_whose_machine_was_lost(doer: &Doer) {
    let chat = doer.chat();
    let turn = doer.begin_waiting_command();
    chat.sh("sync");
    let vmm = doer.host.vmm_pid(&chat.sandbox);

    doer.host.crash_server();
    kill(vmm);
    doer.host.up();

    assert_has(&chat.finish(turn).answer(), "The outcome is unknown");
    assert_eq!(chat.sh("wc -l <count"), "2");
}

fn cancels_a_running_command(doer: &Doer) {
    let chat = doer.chat();
    let turn = doer.begin_waiting_command();

    chat.post("/cancel", json!({}));

    assert_eq!(chat.finish(turn).reason(), "cancelled");
}

fn stays_asleep_for_a_plain_reply(doer: &Doer) {
    let chat = doer.chat();
    wait_until("a sleep", || {
        doer.host.run(&["sleep", &chat.sandbox]).code == 0
    });

    assert_eq!(chat.say("Are you there?").answer(), "Heard: Are you there?");

    assert_eq!(doer.host.sandbox(&chat.sandbox)["state"], resting_state());
}
