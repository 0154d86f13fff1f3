//! When schedules send their messages. Each test starts at 09:00 UTC.

use std::time::Duration;

use dormouse_agent::triggers::{add_schedule, run_schedules};
use dormouse_chat::{Chat, Entry, Event, Schedule, Sender};
use dormouse_store::Trigger;

use crate::clock::{MAX_TICKING, time_at};
use crate::world::World;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);

fn every_minute(command: &str) -> Schedule {
    Schedule::new("* * * * *", "UTC", command.into(), false)
}

async fn chat_with(world: &World, schedule: Schedule) -> Chat {
    let chat = world.new_chat().await;
    add_schedule(&world.context, &chat, schedule).await.unwrap();
    chat
}

fn start_polling(world: &World) {
    tokio::spawn(run_schedules(world.context.clone()));
}

async fn stored_schedules(world: &World, chat: &Chat) -> Vec<Trigger<Schedule>> {
    world.context.triggers.list(&chat.owner).await.unwrap()
}

/// Waits until the schedule has fired or been skipped, and is next due `elapsed` after the start.
async fn tick_until_next_due(world: &World, chat: &Chat, elapsed: Duration) {
    let due_at = Some(time_at(elapsed));
    let has_moved_on = async || stored_schedules(world, chat).await[0].due_at == due_at;
    world
        .clock
        .tick_until("the schedule has its next time", has_moved_on)
        .await;
}

/// The messages that schedules have sent to the chat.
async fn messages(world: &World, chat: &Chat) -> Vec<Entry> {
    let mut entries = world.log(chat).await;
    entries.retain(|entry| match entry.body {
        Event::UserMessage { from, .. } => from == Some(Sender::Schedule),
        _ => false,
    });
    entries
}

#[tokio::test(start_paused = true)]
async fn a_schedule_fires_only_once_its_time_has_come() {
    let world = World::start().await;
    let chat = chat_with(&world, every_minute("echo tick")).await;
    start_polling(&world);

    world.clock.advance_to(MINUTE - SECOND).await;
    assert!(messages(&world, &chat).await.is_empty());
    tick_until_next_due(&world, &chat, 2 * MINUTE).await;

    let sent = messages(&world, &chat).await;
    assert_eq!(sent.len(), 1);
    let on_time = time_at(MINUTE)..=time_at(MINUTE + MAX_TICKING);
    assert!(on_time.contains(&sent[0].time), "sent at {}", sent[0].time);
    world.wait_for_ending(&chat, sent[0].seq).await;
    assert_eq!(world.commands(), ["echo tick"]);
}

#[tokio::test(start_paused = true)]
async fn missed_times_give_one_message() {
    let world = World::start().await;
    let chat = chat_with(&world, every_minute("echo tick")).await;

    // Nothing polls the schedules for an hour, as when the server is down.
    world.clock.jump_to(60 * MINUTE).await;
    start_polling(&world);
    tick_until_next_due(&world, &chat, 61 * MINUTE).await;
    let turn = messages(&world, &chat).await[0].seq;
    world.wait_for_ending(&chat, turn).await;
    world.clock.advance_to(61 * MINUTE - SECOND).await;

    assert_eq!(messages(&world, &chat).await.len(), 1);
    assert_eq!(world.commands(), ["echo tick"]);
}

#[tokio::test(start_paused = true)]
async fn a_one_time_schedule_is_removed_when_it_has_fired() {
    let world = World::start().await;
    let mut schedule = every_minute("echo once");
    schedule.once = true;
    let chat = chat_with(&world, schedule).await;
    start_polling(&world);

    world.clock.advance_to(MINUTE).await;
    let is_removed = async || stored_schedules(&world, &chat).await.is_empty();
    world
        .clock
        .tick_until("the schedule is removed", is_removed)
        .await;

    let sent = messages(&world, &chat).await;
    assert_eq!(sent.len(), 1);
    world.wait_for_ending(&chat, sent[0].seq).await;
    assert_eq!(world.commands(), ["echo once"]);
}

#[tokio::test(start_paused = true)]
async fn a_schedule_does_not_pile_up_behind_its_running_turn() {
    let world = World::start().await;
    let chat = chat_with(&world, every_minute("sleep 600")).await;
    start_polling(&world);
    world.clock.advance_to(MINUTE).await;
    tick_until_next_due(&world, &chat, 2 * MINUTE).await;
    world.wait_for_command("sleep 600").await;

    for minutes in [2, 3] {
        world.clock.advance_to(MINUTE * minutes).await;
        tick_until_next_due(&world, &chat, MINUTE * (minutes + 1)).await;
    }

    let sent = messages(&world, &chat).await;
    assert_eq!(sent.len(), 1);
    assert_eq!(world.ending(&chat, sent[0].seq).await, None);
}
