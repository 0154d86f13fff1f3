//! How a call of a tool waits for a person's approval.

use std::time::Duration;

use dormouse_agent::cancel::cancel;
use dormouse_agent::{Error, approvals};
use dormouse_base::ApprovalId;
use dormouse_chat::{ApprovalTopic, Chat, Choice, Event, Outcome, Question};
use tokio::task::JoinHandle;

use crate::world::World;

const THREE_DAYS: Duration = Duration::from_secs(3 * 24 * 3600);

/// A call that has asked for an approval with the options `go` and `stop`.
struct Call<'a> {
    world: &'a World,
    chat: Chat,
    approval: ApprovalId,
    asking: JoinHandle<Option<String>>,
}

impl<'a> Call<'a> {
    /// Asks in a new chat, and returns once the question is stored.
    async fn ask(world: &'a World) -> Self {
        let chat = world.new_chat().await;
        let approval = ApprovalId::from("deploy");
        let options = vec![
            Choice::allow_once("go", "Deploy"),
            Choice::reject_once("stop", "Do not deploy"),
        ];
        let question = Question::new("Deploy the site?", None, options);

        let asking = tokio::spawn({
            let approvals = world.context.approvals.clone();
            let chat = chat.id.clone();
            let approval = approval.clone();
            async move {
                let chosen = approvals.ask_for_call(&chat, &approval, question).await;
                chosen.unwrap()
            }
        });
        let call = Self {
            world,
            chat,
            approval,
            asking,
        };
        let is_asked = async || call.is_open().await;
        world.clock.wait_until("the call asks", is_asked).await;
        call
    }

    async fn is_open(&self) -> bool {
        let approvals = &self.world.context.approvals;
        let open = approvals
            .open(&self.chat.id, ApprovalTopic::Call)
            .await
            .unwrap();
        open.iter().any(|approval| approval.id == self.approval)
    }

    async fn answer(&self, option: &str) -> Result<(), Error> {
        approvals::answer(&self.world.context, &self.chat, &self.approval, option).await
    }

    /// Every outcome that the chat's log has.
    async fn logged_outcomes(&self) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        for entry in self.world.log(&self.chat).await {
            if let Event::ApprovalResolved { outcome, .. } = entry.body {
                outcomes.push(outcome);
            }
        }
        outcomes
    }

    /// Waits for the option that the call is given, while the clock stands still.
    async fn chosen_option(self) -> Option<String> {
        let has_returned = async || self.asking.is_finished();
        let clock = &self.world.clock;
        clock.wait_until("the call returns", has_returned).await;
        self.asking.await.unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_gets_the_chosen_option() {
    let world = World::start().await;
    let call = Call::ask(&world).await;

    call.answer("stop").await.unwrap();

    assert_eq!(call.chosen_option().await.as_deref(), Some("stop"));
}

#[tokio::test(start_paused = true)]
async fn only_the_first_answer_counts() {
    let world = World::start().await;
    let call = Call::ask(&world).await;

    call.answer("go").await.unwrap();
    let error = call.answer("stop").await.unwrap_err();

    assert_eq!(error.to_string(), "this approval has already been answered");
    let first = Outcome::Selected {
        option: "go".into(),
    };
    assert_eq!(call.logged_outcomes().await, [first]);
    assert_eq!(call.chosen_option().await.as_deref(), Some("go"));
}

#[tokio::test(start_paused = true)]
async fn an_unknown_option_is_refused_with_the_offered_ones() {
    let world = World::start().await;
    let call = Call::ask(&world).await;

    let error = call.answer("maybe").await.unwrap_err();

    assert_eq!(
        error.to_string(),
        "`maybe` is not an option of this approval; it offers `go`, `stop`"
    );
    assert!(call.is_open().await);
}

#[tokio::test(start_paused = true)]
async fn another_chat_cannot_answer_an_approval() {
    let world = World::start().await;
    let call = Call::ask(&world).await;
    let other = world.new_chat().await;

    let answered = approvals::answer(&world.context, &other, &call.approval, "go").await;

    let error = answered.unwrap_err();
    assert_eq!(error.to_string(), "there is no approval `deploy`");
    assert!(call.is_open().await);
}

#[tokio::test(start_paused = true)]
async fn an_approval_expires_after_three_days() {
    let world = World::start().await;
    let call = Call::ask(&world).await;

    let just_before = THREE_DAYS - Duration::from_secs(1);
    world.clock.jump_to(just_before).await;
    assert!(call.is_open().await);
    let is_closed = async || !call.is_open().await;
    world
        .clock
        .tick_until("the approval is closed", is_closed)
        .await;

    assert_eq!(call.logged_outcomes().await, [Outcome::Expired]);
    assert_eq!(call.chosen_option().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_withdraws_an_approval() {
    let world = World::start().await;
    let call = Call::ask(&world).await;

    cancel(&world.context, &call.chat).await.unwrap();

    assert_eq!(call.logged_outcomes().await, [Outcome::Cancelled]);
    assert_eq!(call.chosen_option().await, None);
}
