// One conversation.

import type { VNode } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { UNHURRIED, chatPath, isFinal, request } from "../api/http";
import { backOff } from "../api/stream";
import type { Chat } from "../api/types";
import { online, titleOf } from "../state/inbox";
import { type Outgoing, delivered, discard, outbox, retry } from "../state/outbox";
import { redirect } from "../state/route";
import { visible } from "../state/session";
import { useAction, useUntilGone } from "../ui/hooks";
import { EndUser } from "../ui/EndUser";
import { Icon } from "../ui/Icon";
import {
  Bar,
  Confirm,
  Empty,
  Field,
  IconButton,
  IconLink,
  Problem,
  Sheet,
  Submit,
  Waiting,
} from "../ui/components";
import { Approvals } from "./Approvals";
import { Composer } from "./Composer";
import { fold } from "./transcript";
import { Bubble, FileChip, ItemView } from "./TranscriptItem";
import { Log } from "./eventLog";
import { useScroll } from "./useScroll";
import { Leases } from "../browser/Leases";
import { DesktopOf } from "../desktop/links";
import { Tasks } from "./Tasks";

const STATES: Record<string, string> = {
  starting: "Waking",
  awake: "Awake",
  asleep: "Asleep",
  cold: "Off",
  failed: "Failed",
};

export function BoxState({ chat }: { chat: Chat }): VNode {
  const state = chat.sandbox_state ?? "cold";
  return (
    <p class={`state state-${state}`}>
      <span class="clip">{chat.agent}</span>
      <span class="lamp" />
      {STATES[state] ?? state}
      <EndUser id={chat.end_user} />
    </p>
  );
}

function Earlier({ log }: { log: Log }): VNode {
  const [button, action] = [useRef<HTMLButtonElement>(null), useAction()];
  useEffect(() => {
    if (action.busy || action.error || !button.current) return;
    const options = { root: button.current.closest(".transcript"), rootMargin: "400px" };
    const watcher = new IntersectionObserver(
      (seen) => seen.at(-1)?.isIntersecting && button.current?.click(),
      options,
    );
    watcher.observe(button.current);
    return () => watcher.disconnect();
  }, [action.busy]);
  return (
    <>
      <button
        ref={button}
        type="button"
        class="aside"
        onClick={() => action.run(() => log.loadEarlier())}
      >
        Earlier messages
      </button>
      <Problem error={action.error} />
    </>
  );
}

function Unsent({ message: { key, text, files, failure } }: { message: Outgoing }): VNode {
  const failed = (
    <span class="unsent" role="alert">
      Not sent. {failure}{" "}
      <button type="button" onClick={() => void retry(key)}>
        Try again
      </button>{" "}
      <button type="button" onClick={() => void discard(key)}>
        Discard
      </button>
    </span>
  );
  const footer = failure ? failed : online.value ? "Sending…" : "Waiting for the network";
  return (
    <Bubble text={text} footer={footer}>
      {files.map(({ name, size }) => (
        <FileChip name={name} size={size} />
      ))}
    </Bubble>
  );
}

function Menu({ chat, onClose }: { chat: Chat; onClose: () => void }): VNode {
  const [action, [deleting, setDeleting]] = [useAction(), useState(false)];
  if (deleting) {
    const work = (): Promise<void> =>
      request("DELETE", chatPath(chat.id), undefined, UNHURRIED).then(() => redirect("#/"));
    return (
      <Confirm title="Delete this chat?" verb="Delete" work={work} onClose={onClose}>
        Its messages and task agents go for good, and so do its sandbox and the files there, unless
        another chat uses that.
      </Confirm>
    );
  }
  return (
    <Sheet title="Chat" onClose={onClose}>
      <form
        class="stack"
        onSubmit={action.submit((field) =>
          request("PATCH", chatPath(chat.id), { title: field("title") }).then(onClose),
        )}
      >
        <Field label="Title">
          <input name="title" required maxLength={100} defaultValue={chat.title ?? ""} />
        </Field>
        <Submit action={action}>Rename</Submit>
      </form>
      <a class="button" href={`#/chat/${chat.id}/automation`}>
        Schedules and webhooks
      </a>
      <a class="button" href={`#/new/${chat.id}`}>
        New chat in this sandbox
      </a>
      <button type="button" class="button danger-text" onClick={() => setDeleting(true)}>
        Delete chat
      </button>
    </Sheet>
  );
}

export function ChatScreen({ chat }: { chat: Chat }): VNode {
  const [[log, setLog], scroll, [menu, setMenu]] = [
    useState(() => new Log(chat)),
    useScroll(),
    useState(false),
  ];
  useUntilGone((gone) => log.follow(gone), [log]);
  const events = log.events.value;
  const { items, queued, settled } = useMemo(() => fold(events), [events]);
  useEffect(() => {
    if (log.isFarBehind(chat)) setLog(new Log(chat));
    else if (scroll.atEnd) log.trim();
  }, [chat.last_seq]);

  // Whether an end user's chat has been read is theirs to say.
  const isRead = chat.unread && !chat.end_user && visible.value && log.last >= chat.last_seq;
  useUntilGone(
    async (gone) => {
      const mark = (): Promise<boolean> =>
        request("PATCH", chatPath(chat.id), { read: log.last }).then(() => true, isFinal);
      for (let failures = 0; isRead && !gone.aborted && !(await mark()); failures++)
        await backOff(failures);
    },
    [isRead, chat.updated_at],
  );

  const sent = delivered.value.filter(
    ({ key, seq }) => seq > log.last && !outbox.value.some((other) => other.key === key),
  );
  const unsent = [...sent, ...outbox.value].filter(
    (message) => message.chat === chat.id && !settled.has(message.key),
  );
  const open = chat.approvals.filter(({ approval }) => !settled.has(approval));
  const isWorking = chat.waiting > 0 && online.value && !open.some(({ rule }) => !rule);
  return (
    <>
      <Bar
        title={titleOf(chat)}
        back={chat.parent ? `#/chat/${chat.parent}` : "#/"}
        below={<BoxState chat={chat} />}
      >
        {chat.repository && (
          <IconLink icon="branch" label="Changes" href={`#/chat/${chat.id}/changes`} />
        )}
        <IconLink icon="box" label="The box" href={`#/chat/${chat.id}/box`} />
        <IconButton icon="more" label="More" onClick={() => setMenu(true)} />
      </Bar>
      <Tasks chat={chat} />
      <Leases chat={chat} />
      <DesktopOf chat={chat} />
      <div class="transcript-frame">
        <div
          class="transcript"
          ref={scroll.view}
          role="log"
          aria-label="Messages"
          aria-live="off"
          tabIndex={0}
        >
          <div class="rows">
            {log.hasEarlier && <Earlier log={log} />}
            {events.length === 0 && chat.last_seq > 0 && (
              <Waiting>{online.value ? "Loading…" : "Waiting for the network…"}</Waiting>
            )}
            {!chat.latest && items.length + queued.length + unsent.length === 0 && (
              <Empty
                title={chat.harness === "shell" ? "Run a command" : `Give ${chat.agent} a job`}
              >
                <p>
                  {chat.repository
                    ? `It gets a computer of its own, with a clone of ${chat.repository.name} at ${chat.repository.base}.`
                    : "It has a computer of its own, which wakes for your message and sleeps when the work is done."}
                </p>
              </Empty>
            )}
            {[...items, ...queued].map((item, index) => (
              <div key={item.seq} class={`row row-${item.kind}`}>
                <ItemView
                  item={item}
                  chat={chat}
                  footer={index >= items.length && chat.waiting > 1 ? "Queued" : undefined}
                />
              </div>
            ))}
            {unsent.map((message) => (
              <div key={message.key} class="row row-user">
                <Unsent message={message} />
              </div>
            ))}
            {isWorking && (
              <Waiting>
                {chat.sandbox_state === "awake" ||
                (chat.harness === "builtin" && chat.sandbox_state !== "starting")
                  ? "Working…"
                  : "Waking its computer…"}
              </Waiting>
            )}
            {chat.repository &&
              chat.waiting === 0 &&
              ["finished", "notified"].includes(chat.latest?.kind ?? "") && (
                <a class="aside spread" href={`#/chat/${chat.id}/changes`}>
                  <Icon name="branch" /> Review the changes
                </a>
              )}
          </div>
        </div>
        {!scroll.atEnd && (
          <IconButton icon="down" label="Go to the latest" onClick={scroll.toEnd} />
        )}
      </div>
      {/* A screen reader gets each answer once, when it is whole. */}
      <p class="unseen" aria-live="polite">
        {chat.waiting === 0 && chat.latest && `${chat.latest.kind}: ${chat.latest.text}`}
      </p>
      <Approvals chat={chat.id} open={open} />
      <Composer chat={chat} onSend={scroll.toEnd} />
      {menu && <Menu chat={chat} onClose={() => setMenu(false)} />}
    </>
  );
}
