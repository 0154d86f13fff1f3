// A chat's triggers: the schedules and webhooks that send it messages.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { chatPath, getJson, request, requestJson } from "../api/http";
import type { Chat, Schedule, Webhook } from "../api/types";
import { titleOf } from "../state/inbox";
import { Code } from "../ui/Code";
import { Await, ErrorMessage, IconButton, TopBar } from "../ui/components";
import { Confirm, Sheet } from "../ui/dialogs";
import { EndUser } from "../ui/EndUser";
import { formatDateAndTime, localTimeZone } from "../ui/format";
import { Field, NO_AUTOCORRECT, Submit } from "../ui/forms";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";

type Trigger = Schedule | Webhook;

interface EditorProps {
  chat: Chat;
  onClose: () => void;
}

/** The last three fields of a cron pattern, by their label. */
const DAYS = {
  "Every day": "* * *",
  Weekdays: "* * MON-FRI",
  "Every Monday": "* * MON",
  "The first of each month": "1 * *",
};

function MessageField({ hint }: { hint?: string }): VNode {
  return (
    <Field label="Message" hint={hint}>
      <textarea name="text" required rows={2} />
    </Field>
  );
}

/** Returns the cron pattern for a time such as `09:30` on one of `DAYS`. */
function cronAt(time: string, days: string): string {
  const [hour = 0, minute = 0] = time.split(":").map(Number);
  return `${minute} ${hour} ${days}`;
}

function NewSchedule({ chat, onClose }: EditorProps): VNode {
  const action = useAction();
  // This is empty when the user writes the whole pattern.
  const [days, setDays] = useState(DAYS["Every day"]);
  const add = action.submit(async (field) => {
    const cron = days ? cronAt(field("time"), days) : field("cron");
    const schedule = { cron, time_zone: field("zone"), text: field("text") };
    await request("POST", `${chatPath(chat.id)}/schedules`, schedule);
    onClose();
  });
  return (
    <Sheet title="New schedule" onClose={onClose}>
      <form class="stack" onSubmit={add}>
        <MessageField />
        <div class="pair">
          <Field label="When">
            <select value={days} onChange={(event) => setDays(event.currentTarget.value)}>
              {Object.entries(DAYS).map(([label, fields]) => (
                <option value={fields}>{label}</option>
              ))}
              <option value="">By a cron pattern</option>
            </select>
          </Field>
          {days ? (
            <Field key="time" label="At">
              <input name="time" type="time" required defaultValue="09:00" />
            </Field>
          ) : (
            <Field key="cron" label="Pattern">
              <input name="cron" required placeholder="*/30 9-17 * * *" {...NO_AUTOCORRECT} />
            </Field>
          )}
        </div>
        <Field label="Time zone">
          <input name="zone" required defaultValue={localTimeZone()} {...NO_AUTOCORRECT} />
        </Field>
        <Submit action={action}>Add</Submit>
      </form>
    </Sheet>
  );
}

function NewWebhook({ chat, onClose }: EditorProps): VNode {
  const action = useAction();
  const [created, setCreated] = useState<Webhook>();
  const add = action.submit(async (field) => {
    const path = `${chatPath(chat.id)}/webhooks`;
    setCreated(await requestJson<Webhook>("POST", path, { text: field("text") }));
  });
  return (
    <Sheet title="New webhook" onClose={onClose}>
      {created ? (
        <>
          <p>Give the sender this address and this secret. The secret is not shown again.</p>
          <Code text={created.url} />
          <Code text={created.secret ?? ""} />
        </>
      ) : (
        <form class="stack" onSubmit={add}>
          <MessageField hint="Each request’s body goes with it as a file." />
          <Submit action={action}>Add</Submit>
        </form>
      )}
    </Sheet>
  );
}

function describeTrigger(trigger: Trigger): string {
  if ("url" in trigger) return trigger.url;
  if (trigger.paused) return `${trigger.description} Paused, because ${trigger.paused}.`;
  const next = trigger.next_at ? `Next: ${formatDateAndTime(trigger.next_at)}` : "";
  return `${trigger.description} ${next}`;
}

type TriggerKind = "schedule" | "webhook";

interface TriggerRowProps {
  trigger: Trigger;
  kind: TriggerKind;
  onResume: () => void;
  onDelete: () => void;
}

function TriggerRow({ trigger, kind, onResume, onDelete }: TriggerRowProps): VNode {
  const isPaused = "paused" in trigger && Boolean(trigger.paused);
  return (
    <div class="line tall">
      <span class="two-lines">
        <span class="clip">{trigger.text}</span>
        <small>{describeTrigger(trigger)}</small>
      </span>
      {isPaused && (
        <button type="button" class="button small" onClick={onResume}>
          Resume
        </button>
      )}
      <IconButton icon="close" label={`Delete this ${kind}`} onClick={onDelete} />
    </div>
  );
}

interface TriggerListProps {
  chat: Chat;
  kind: TriggerKind;
  Editor: (props: EditorProps) => VNode;
}

function TriggerList({ chat, kind, Editor }: TriggerListProps): VNode {
  const path = `/api/v1/${kind}s`;
  const triggers = useLoad(async () => {
    const all = await getJson<Trigger[]>(path);
    return all.filter((trigger) => trigger.chat === chat.id);
  }, []);
  const [isAdding, setAdding] = useState(false);
  const [deleting, setDeleting] = useState<Trigger>();
  const action = useAction();

  const close = (): void => {
    setAdding(false);
    setDeleting(undefined);
    triggers.reload();
  };
  const resume = ({ id }: Trigger): void =>
    action.run(() => request("POST", `${path}/${id}/resume`).then(triggers.reload));

  return (
    <Await on={triggers}>
      {(loaded) => (
        <div class="group">
          {loaded.map((trigger) => (
            <TriggerRow
              trigger={trigger}
              kind={kind}
              onResume={() => resume(trigger)}
              onDelete={() => setDeleting(trigger)}
            />
          ))}
          <ErrorMessage error={action.error} />
          <button type="button" class="line action" onClick={() => setAdding(true)}>
            <Icon name="plus" /> New {kind}
          </button>
          {isAdding && <Editor chat={chat} onClose={close} />}
          {deleting && (
            <Confirm
              title={`Delete this ${kind}?`}
              verb="Delete"
              onConfirm={() => request("DELETE", `${path}/${deleting.id}`)}
              onClose={close}
            >
              It sends no more messages.
            </Confirm>
          )}
        </div>
      )}
    </Await>
  );
}

export function Automation({ chat }: { chat: Chat }): VNode {
  const subtitle = (
    <p class="state">
      <span class="clip">{titleOf(chat)}</span>
      <EndUser id={chat.end_user} />
    </p>
  );
  return (
    <>
      <TopBar title="Schedules and webhooks" back={`#/chat/${chat.id}`} subtitle={subtitle} />
      <div class="page">
        <h2>Schedules</h2>
        <TriggerList chat={chat} kind="schedule" Editor={NewSchedule} />
        <h2>Webhooks</h2>
        <TriggerList chat={chat} kind="webhook" Editor={NewWebhook} />
      </div>
    </>
  );
}
