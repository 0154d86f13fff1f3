// One conversation: its transcript, its pending approvals, and the box for the next message.

import type { VNode } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import { chatPath, isPermanent, request } from "../api/http";
import { backOff } from "../api/retry";
import type { Approval, Chat } from "../api/types";
import { Leases } from "../browser/Leases";
import { DesktopLink } from "../desktop/links";
import { isUnread, online, titleOf } from "../state/inbox";
import {
  delivered,
  outbox,
  type OutgoingMessage,
  removeMessage,
  retryMessage,
} from "../state/outbox";
import { visible } from "../state/session";
import { EmptyState, ErrorMessage, IconButton, IconLink, Loading, TopBar } from "../ui/components";
import { useAbortableEffect, useAction } from "../ui/hooks";
import { Icon } from "../ui/Icon";
import { Approvals } from "./Approvals";
import { ChatMenu } from "./ChatMenu";
import { Composer } from "./Composer";
import { EventLog } from "./eventLog";
import { SandboxStatus } from "./SandboxStatus";
import { Tasks } from "./Tasks";
import { buildTranscript, type Transcript } from "./transcript";
import { Bubble, FileChip, TranscriptItem } from "./TranscriptItem";
import { useScroll } from "./useScroll";

/** Follows a chat's log. It is trimmed only while the reader is at its end. */
function useEventLog(chat: Chat, isAtEnd: boolean): EventLog {
  const [log, setLog] = useState(() => new EventLog(chat));
  useAbortableEffect((stop) => log.follow(stop), [log]);
  useEffect(() => {
    if (log.isFarBehind(chat)) setLog(new EventLog(chat));
    else if (isAtEnd) log.trim();
  }, [chat.last_seq]);
  return log;
}

async function markRead(chat: Chat, log: EventLog, stop: AbortSignal): Promise<void> {
  for (let failures = 0; !stop.aborted; failures++) {
    try {
      await request("PATCH", chatPath(chat.id), { read: log.lastSeq });
      return;
    } catch (error) {
      if (isPermanent(error)) return;
    }
    await backOff(failures);
  }
}

/** Marks a chat as read once all of it has arrived while the app is visible. */
function useMarkRead(chat: Chat, log: EventLog): void {
  const hasBeenSeen = isUnread(chat) && visible.value && log.lastSeq >= chat.last_seq;
  useAbortableEffect(
    async (stop) => {
      if (hasBeenSeen) await markRead(chat, log, stop);
    },
    [hasBeenSeen, chat.updated_at],
  );
}

/** Returns the messages that this device has sent to a chat, and that its log does not show yet. */
function unloggedMessages(chat: Chat, log: EventLog, loggedKeys: Set<string>): OutgoingMessage[] {
  const outboxKeys = new Set(outbox.value.map(({ key }) => key));
  const accepted = delivered.value.filter(
    ({ key, seq }) => seq > log.lastSeq && !outboxKeys.has(key),
  );
  return [...accepted, ...outbox.value].filter(
    (message) => message.chat === chat.id && !loggedKeys.has(message.key),
  );
}

/** A button that loads earlier events. It clicks itself when the reader scrolls near it. */
function LoadEarlier({ log }: { log: EventLog }): VNode {
  const button = useRef<HTMLButtonElement>(null);
  const action = useAction();

  useEffect(() => {
    if (action.busy || action.error || !button.current) return;
    const clickIfNear = (entries: IntersectionObserverEntry[]): void => {
      if (entries.at(-1)?.isIntersecting) button.current?.click();
    };
    const root = button.current.closest(".transcript");
    const observer = new IntersectionObserver(clickIfNear, { root, rootMargin: "400px" });
    observer.observe(button.current);
    return () => observer.disconnect();
  }, [action.busy]);

  const load = (): void => action.run(() => log.loadEarlier());
  return (
    <>
      <button ref={button} type="button" class="aside" onClick={load}>
        Earlier messages
      </button>
      <ErrorMessage error={action.error} />
    </>
  );
}

function DeliveryStatus({ message: { key, failure } }: { message: OutgoingMessage }): VNode {
  if (!failure) return <>{online.value ? "Sending…" : "Waiting for the network"}</>;
  return (
    <span class="unsent" role="alert">
      Not sent. {failure}{" "}
      <button type="button" onClick={() => void retryMessage(key)}>
        Try again
      </button>{" "}
      <button type="button" onClick={() => void removeMessage(key)}>
        Discard
      </button>
    </span>
  );
}

function UnloggedMessage({ message }: { message: OutgoingMessage }): VNode {
  return (
    <div class="row row-user">
      <Bubble text={message.text} footer={<DeliveryStatus message={message} />}>
        {message.files.map(({ name, size }) => (
          <FileChip name={name} size={size} />
        ))}
      </Bubble>
    </div>
  );
}

function EmptyChat({ chat: { harness, agent, repository } }: { chat: Chat }): VNode {
  const title = harness === "shell" ? "Run a command" : `Give ${agent} a job`;
  const text = repository
    ? `It gets a computer of its own, with a clone of ${repository.name} at ${repository.base}.`
    : "It has a computer of its own, which wakes for your message and sleeps when the work is done.";
  return (
    <EmptyState title={title}>
      <p>{text}</p>
    </EmptyState>
  );
}

function workingLabel({ harness, sandbox_state: state }: Chat): string {
  // The built-in harness runs on the server, so it can work while its sandbox sleeps.
  const worksWithoutSandbox = harness === "builtin" && state !== "starting";
  return state === "awake" || worksWithoutSandbox ? "Working…" : "Waking its computer…";
}

function hasChangesToReview({ repository, waiting, latest }: Chat): boolean {
  const hasFinished = latest?.kind === "finished" || latest?.kind === "notified";
  return Boolean(repository) && waiting === 0 && hasFinished;
}

interface RowsProps {
  chat: Chat;
  log: EventLog;
  transcript: Transcript;
  pendingApprovals: Approval[];
}

function Rows({ chat, log, transcript, pendingApprovals }: RowsProps): VNode {
  const items = [...transcript.items, ...transcript.queued];
  const isQueued = (index: number): boolean => index >= transcript.items.length && chat.waiting > 1;
  const unlogged = unloggedMessages(chat, log, transcript.messageKeys);

  const isLoading = log.events.value.length === 0 && chat.last_seq > 0;
  const isEmpty = !chat.latest && items.length === 0 && unlogged.length === 0;
  // A network request, which has a rule, holds up no turn.
  const isBlocked = pendingApprovals.some(({ rule }) => !rule);
  const isWorking = chat.waiting > 0 && online.value && !isBlocked;

  return (
    <div class="rows">
      {log.hasEarlier && <LoadEarlier log={log} />}
      {isLoading && <Loading>{online.value ? "Loading…" : "Waiting for the network…"}</Loading>}
      {isEmpty && <EmptyChat chat={chat} />}
      {items.map((item, index) => (
        <div key={item.seq} class={`row row-${item.kind}`}>
          <TranscriptItem item={item} chat={chat} isQueued={isQueued(index)} />
        </div>
      ))}
      {unlogged.map((message) => (
        <UnloggedMessage key={message.key} message={message} />
      ))}
      {isWorking && <Loading>{workingLabel(chat)}</Loading>}
      {hasChangesToReview(chat) && (
        <a class="aside spread" href={`#/chat/${chat.id}/changes`}>
          <Icon name="branch" /> Review the changes
        </a>
      )}
    </div>
  );
}

export function ChatScreen({ chat }: { chat: Chat }): VNode {
  const [isMenuOpen, setMenuOpen] = useState(false);
  const scroll = useScroll();
  const log = useEventLog(chat, scroll.isAtEnd);
  useMarkRead(chat, log);

  const events = log.events.value;
  const transcript = useMemo(() => buildTranscript(events), [events]);
  const pendingApprovals = chat.approvals.filter(
    ({ approval }) => !transcript.resolvedApprovals.has(approval),
  );
  const back = chat.parent ? `#/chat/${chat.parent}` : "#/";

  return (
    <>
      <TopBar title={titleOf(chat)} back={back} subtitle={<SandboxStatus chat={chat} />}>
        {chat.repository && (
          <IconLink icon="branch" label="Changes" href={`#/chat/${chat.id}/changes`} />
        )}
        <IconLink icon="box" label="The box" href={`#/chat/${chat.id}/box`} />
        <IconButton icon="more" label="More" onClick={() => setMenuOpen(true)} />
      </TopBar>
      <Tasks chat={chat} />
      <Leases chat={chat} />
      <DesktopLink chat={chat} />
      <div class="transcript-frame">
        <div
          class="transcript"
          ref={scroll.viewport}
          role="log"
          aria-label="Messages"
          aria-live="off"
          tabIndex={0}
        >
          <Rows chat={chat} log={log} transcript={transcript} pendingApprovals={pendingApprovals} />
        </div>
        {!scroll.isAtEnd && (
          <IconButton icon="down" label="Go to the latest" onClick={scroll.scrollToEnd} />
        )}
      </div>
      {/* A screen reader gets each answer once, when it is complete. */}
      <p class="unseen" aria-live="polite">
        {chat.waiting === 0 && chat.latest && `${chat.latest.kind}: ${chat.latest.text}`}
      </p>
      <Approvals chatId={chat.id} pending={pendingApprovals} />
      <Composer chat={chat} onSend={scroll.scrollToEnd} />
      {isMenuOpen && <ChatMenu chat={chat} onClose={() => setMenuOpen(false)} />}
    </>
  );
}
