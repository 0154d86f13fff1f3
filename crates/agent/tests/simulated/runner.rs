//! How messages become turns, and how those end.

use std::time::Duration;

use dormouse_agent::cancel::cancel;
use dormouse_chat::{Chat, Event, Latest, LatestKind, StopReason};
use dormouse_sandbox::{KILL_GRACE, SIGKILL, SIGTERM, State};

use crate::world::{IDLE_TIME, World};

/// The starts, the answers and the ends of the chat's turns, as its log has them.
async fn transcript(world: &World, chat: &Chat) -> Vec<String> {
    let mut lines = Vec::new();
    for entry in world.log(chat).await {
        match entry.body {
            Event::TurnStarted { turn } => lines.push(format!("start {turn}")),
            Event::AgentText { text } => lines.push(text.trim_end().to_owned()),
            Event::TurnEnded { turn, .. } => lines.push(format!("end {turn}")),
            _ => {}
        }
    }
    lines
}

async fn send_with_key(world: &World, chat: &Chat, text: &str, key: &str) -> i64 {
    let queue = &world.context.queue;
    let sent = queue.send(&chat.id, text.into(), &[], Some(key)).await;
    sent.unwrap()
}

async fn tick_until_cold(world: &World, chat: &Chat) {
    let is_cold = async || world.sandbox_state(chat) == State::Cold;
    world.clock.tick_until("the sandbox is cold", is_cold).await;
}

#[tokio::test(start_paused = true)]
async fn turns_run_once_each_in_stored_order() {
    let world = World::start().await;
    let chat = world.new_chat().await;
    let commands = ["sleep 5; echo one", "echo two", "echo three"];
    let first = world.send(&chat, commands[0]).await;
    let second = world.send(&chat, commands[1]).await;
    let third = world.send(&chat, commands[2]).await;

    world.wait_for_command(commands[0]).await;
    world.clock.advance_to(Duration::from_secs(6)).await;
    world.wait_for_ending(&chat, third).await;

    assert_eq!(world.commands(), commands);
    let mut expected = Vec::new();
    for (turn, answer) in [(first, "one"), (second, "two"), (third, "three")] {
        expected.push(format!("start {turn}"));
        expected.push(answer.to_owned());
        expected.push(format!("end {turn}"));
    }
    assert_eq!(transcript(&world, &chat).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_repeated_idempotency_key_runs_once() {
    let world = World::start().await;
    let chat = world.new_chat().await;

    let turn = send_with_key(&world, &chat, "echo paid", "order-1").await;
    let early_retry = send_with_key(&world, &chat, "echo paid", "order-1").await;
    world.wait_for_ending(&chat, turn).await;
    let late_retry = send_with_key(&world, &chat, "echo paid", "order-1").await;
    // A retry that had been queued would run before this message.
    world.run(&chat, "echo last").await;

    assert_eq!([early_retry, late_retry], [turn, turn]);
    assert_eq!(world.commands(), ["echo paid", "echo last"]);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_ends_only_the_running_turn() {
    let world = World::start().await;
    let chat = world.new_chat().await;
    let running = world.send(&chat, "sleep 600").await;
    let next = world.send(&chat, "echo next").await;
    world.wait_for_command("sleep 600").await;

    assert_eq!(cancel(&world.context, &chat).await.unwrap(), Some(running));

    let ending = world.wait_for_ending(&chat, running).await;
    assert_eq!(ending.reason, StopReason::Cancelled);
    assert_eq!(ending.exit_code, Some(128 + SIGTERM));
    let next_ending = world.wait_for_ending(&chat, next).await;
    assert_eq!(next_ending.reason, StopReason::EndTurn);
    assert_eq!(world.commands(), ["sleep 600", "echo next"]);
}

#[tokio::test(start_paused = true)]
async fn a_command_that_ignores_sigterm_is_killed_after_the_grace() {
    let world = World::start().await;
    let chat = world.new_chat().await;
    let command = "trap '' TERM; sleep 600";
    let turn = world.send(&chat, command).await;
    world.wait_for_command(command).await;

    cancel(&world.context, &chat).await.unwrap();
    let signals = || world.driver.history().signals;
    let has_sigterm = async || !signals().is_empty();
    world.clock.wait_until("SIGTERM is sent", has_sigterm).await;
    let has_sigkill = async || signals().len() > 1;
    world.clock.tick_until("SIGKILL is sent", has_sigkill).await;

    let ending = world.wait_for_ending(&chat, turn).await;
    assert_eq!(ending.reason, StopReason::Cancelled);
    assert_eq!(ending.exit_code, Some(128 + SIGKILL));
    let sent = signals();
    let numbers: Vec<i32> = sent.iter().map(|signal| signal.number).collect();
    assert_eq!(numbers, [SIGTERM, SIGKILL]);
    assert!(sent[1].at - sent[0].at >= KILL_GRACE, "{sent:?}");
}

#[tokio::test(start_paused = true)]
async fn a_failing_exit_status_shows_in_the_list_of_chats() {
    let world = World::start().await;
    let chat = world.new_chat().await;

    let ending = world.run(&chat, "echo no such file; exit 3").await;

    assert_eq!(ending.exit_code, Some(3));
    let stored = world.context.chats.by_id(&chat.id).await.unwrap();
    let expected = Latest::new(LatestKind::Failed, "exit status 3 no such file");
    assert_eq!(Latest::of(&stored), Some(expected));
}

#[tokio::test(start_paused = true)]
async fn a_sandbox_goes_cold_after_the_idle_time() {
    let world = World::start().await;
    let chat = world.new_chat().await;
    world.run(&chat, "echo hello").await;

    let just_before = IDLE_TIME - Duration::from_secs(1);
    world.clock.advance_to(just_before).await;
    assert_eq!(world.sandbox_state(&chat), State::Awake);

    tick_until_cold(&world, &chat).await;
}

#[tokio::test(start_paused = true)]
async fn a_message_boots_a_sandbox_that_has_gone_cold() {
    let world = World::start().await;
    let chat = world.new_chat().await;
    world.run(&chat, "echo hello").await;
    world.clock.advance_to(IDLE_TIME).await;
    tick_until_cold(&world, &chat).await;
    let boots_before = world.driver.history().boots;

    let ending = world.run(&chat, "echo again").await;

    assert_eq!(ending.exit_code, Some(0));
    assert_eq!(world.driver.history().boots, boots_before + 1);
    assert_eq!(world.sandbox_state(&chat), State::Awake);
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_dies_ends_the_turn_with_an_error() {
    let world = World::start().await;
    let chat = world.new_chat().await;
    let turn = world.send(&chat, "sleep 600").await;
    world.wait_for_command("sleep 600").await;

    world.driver.crash_machines();

    let ending = world.wait_for_ending(&chat, turn).await;
    assert_eq!(ending.reason, StopReason::Error);
    let explanation = ending.explanation();
    assert!(explanation.contains("ended unexpectedly"), "{explanation}");
    assert_eq!(world.sandbox_state(&chat), State::Failed);
    assert_eq!(world.commands(), ["sleep 600"]);
}
