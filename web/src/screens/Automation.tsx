// A chat's schedules and webhooks.

import type { VNode } from "preact";
import { useState } from "preact/hooks";
import { call, chatPath, get, request } from "../api/http";
import type { Chat } from "../api/types";
import { Code } from "../ui/Code";
import { titleOf } from "../state/inbox";
import { EndUser } from "../ui/EndUser";
import { useAction, useLoad } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import {
  Await,
  Bar,
  Confirm,
  Field,
  IconButton,
  Problem,
  Sheet,
  Submit,
  VERBATIM,
} from "../ui/components";

interface Trigger {
  id: string;
  chat: string;
  text: string;
  description?: string;
  next_at?: string | null;
  /** Why a schedule is paused, if it is. */
  paused?: string;
  url?: string;
  secret?: string;
}

interface EditorProps {
  chat: Chat;
  onClose: () => void;
}

/** Each gives the last three fields of a pattern. */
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

function NewSchedule({ chat, onClose }: EditorProps): VNode {
  const [action, [days, setDays]] = [useAction(), useState(DAYS["Every day"])];
  const submit = action.submit(async (field) => {
    const [hour, minute] = field("time").split(":").map(Number);
    const cron = days ? `${minute ?? 0} ${hour ?? 0} ${days}` : field("cron");
    await request("POST", `${chatPath(chat.id)}/schedules`, {
      cron,
      time_zone: field("zone"),
      text: field("text"),
    });
    onClose();
  });
  return (
    <Sheet title="New schedule" onClose={onClose}>
      <form class="stack" onSubmit={submit}>
        <MessageField />
        <div class="pair">
          <Field label="When">
            <select value={days} onChange={(event) => setDays(event.currentTarget.value)}>
              {Object.entries(DAYS).map(([name, fields]) => (
                <option value={fields}>{name}</option>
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
              <input name="cron" required placeholder="*/30 9-17 * * *" {...VERBATIM} />
            </Field>
          )}
        </div>
        <Field label="Time zone">
          <input
            name="zone"
            required
            defaultValue={Intl.DateTimeFormat().resolvedOptions().timeZone}
            {...VERBATIM}
          />
        </Field>
        <Submit action={action}>Add</Submit>
      </form>
    </Sheet>
  );
}

function NewWebhook({ chat, onClose }: EditorProps): VNode {
  const [action, [made, setMade]] = [useAction(), useState<Trigger>()];
  const submit = action.submit((field) =>
    call<Trigger>("POST", `${chatPath(chat.id)}/webhooks`, { text: field("text") }).then(setMade),
  );
  return (
    <Sheet title="New webhook" onClose={onClose}>
      {made ? (
        <>
          <p>Give the sender this address and this secret. The secret is not shown again.</p>
          <Code text={made.url ?? ""} />
          <Code text={made.secret ?? ""} />
        </>
      ) : (
        <form class="stack" onSubmit={submit}>
          <MessageField hint="Each request’s body goes with it as a file." />
          <Submit action={action}>Add</Submit>
        </form>
      )}
    </Sheet>
  );
}

function about({ description, next_at: next, paused, url }: Trigger): string {
  if (paused) return `${description ?? ""} Paused, because ${paused}.`;
  const time =
    next && new Date(next).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return url ?? [description, time && `Next: ${time}`].join(" ");
}

function Triggers({
  chat,
  kind,
  Editor,
}: {
  chat: Chat;
  kind: string;
  Editor: (props: EditorProps) => VNode;
}): VNode {
  const [all, [open, setOpen]] = [
    useLoad(() => get<Trigger[]>(`/api/v1/${kind}s`), []),
    useState<Trigger | "new">(),
  ];
  const close = (): void => {
    setOpen(undefined);
    all.reload();
  };
  const action = useAction();
  const resume = (id: string): void =>
    action.run(() => request("POST", `/api/v1/schedules/${id}/resume`).then(all.reload));
  return (
    <Await on={all}>
      {(triggers) => (
        <div class="group">
          {triggers
            .filter((one) => one.chat === chat.id)
            .map((one) => (
              <div class="line tall">
                <span class="two-lines">
                  <span class="clip">{one.text}</span>
                  <small>{about(one)}</small>
                </span>
                {one.paused && (
                  <button type="button" class="button small" onClick={() => resume(one.id)}>
                    Resume
                  </button>
                )}
                <IconButton
                  icon="close"
                  label={`Delete this ${kind}`}
                  onClick={() => setOpen(one)}
                />
              </div>
            ))}
          <Problem error={action.error} />
          <button type="button" class="line action" onClick={() => setOpen("new")}>
            <Icon name="plus" /> New {kind}
          </button>
          {open === "new" && <Editor chat={chat} onClose={close} />}
          {typeof open === "object" && (
            <Confirm
              title={`Delete this ${kind}?`}
              verb="Delete"
              work={() => request("DELETE", `/api/v1/${kind}s/${open.id}`)}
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
  const below = (
    <p class="state">
      <span class="clip">{titleOf(chat)}</span>
      <EndUser id={chat.end_user} />
    </p>
  );
  return (
    <>
      <Bar title="Schedules and webhooks" back={`#/chat/${chat.id}`} below={below} />
      <div class="page">
        <h2>Schedules</h2>
        <Triggers chat={chat} kind="schedule" Editor={NewSchedule} />
        <h2>Webhooks</h2>
        <Triggers chat={chat} kind="webhook" Editor={NewWebhook} />
      </div>
    </>
  );
}
