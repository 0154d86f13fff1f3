// The list of chats.

import type { VNode } from "preact";
import type { Chat } from "../api/types";
import { chats, chatTree, isUnread, type NestedChat, titleOf } from "../state/inbox";
import { outbox } from "../state/outbox";
import { mayUsePush, pushIsOn } from "../state/push";
import { CertificateProblem, EmptyState, IconLink, Loading, TopBar } from "../ui/components";
import { EndUser } from "../ui/EndUser";
import { formatTime } from "../ui/format";
import { Icon, Spinner } from "../ui/Icon";

interface Status {
  kind: "asking" | "working" | "failed";
  label: string;
}

function statusOf(chat: Chat): Status | undefined {
  // A network request, which has a rule, holds up no turn. It shows once the agent is idle.
  const needsUser = chat.approvals.some(({ rule }) => !rule || chat.waiting === 0);
  if (needsUser) return { kind: "asking", label: "Needs you" };

  const unsent = outbox.value.filter((message) => message.chat === chat.id);
  if (unsent.some(({ failure }) => failure)) return { kind: "failed", label: "Not sent" };
  if (unsent.length > 0) return { kind: "working", label: "Sending" };

  if (chat.waiting > 0) return { kind: "working", label: "Working" };
  if (chat.latest?.kind === "failed") return { kind: "failed", label: "Failed" };
  return undefined;
}

function StatusTag({ status: { kind, label } }: { status: Status }): VNode {
  return (
    <small class={`tag tag-${kind}`}>
      {kind === "working" && <Spinner />}
      {label}
    </small>
  );
}

function previewOf({ latest, end_user }: Chat): string {
  if (!latest) return "No messages yet";
  const prefix = latest.kind === "sent" && !end_user ? "You: " : "";
  const withoutMarkdown = latest.text.replace(/\*\*|`+|(^| )#+(?= )/g, "");
  return prefix + (withoutMarkdown || "No answer");
}

function ChatRow({ chat, depth, isOpen }: NestedChat & { isOpen: boolean }): VNode {
  const status = statusOf(chat);
  const avatarName = depth > 0 ? titleOf(chat) : chat.agent;
  return (
    <li class={`depth-${depth}`} aria-level={depth + 1}>
      <a
        class={isUnread(chat) ? "chat unread" : "chat"}
        href={`#/chat/${chat.id}`}
        aria-current={isOpen && "page"}
      >
        <span class={`avatar state-${chat.sandbox_state ?? "cold"}`} aria-hidden="true">
          {avatarName.slice(0, 2)}
          <span class="lamp" />
        </span>
        <span class="two-lines">
          <span class="spread">
            <strong class="clip">{titleOf(chat)}</strong>
            <small>{formatTime(chat.updated_at)}</small>
          </span>
          <span class="spread">
            <EndUser id={chat.end_user} />
            {status && <StatusTag status={status} />}
            <small class="clip">{previewOf(chat)}</small>
            <span class="unseen">
              , {chat.agent}, {chat.sandbox_state}
            </span>
            {isUnread(chat) && <span class="dot" role="img" aria-label="Unread" />}
          </span>
        </span>
      </a>
    </li>
  );
}

function ChatList({ roots, openChatId }: { roots: Chat[]; openChatId?: string }): VNode {
  const rows = roots.flatMap((root) => chatTree(root));
  return (
    <ul>
      {rows.map(({ chat, depth }) => (
        <ChatRow key={chat.id} chat={chat} depth={depth} isOpen={chat.id === openChatId} />
      ))}
    </ul>
  );
}

function PushHint(): VNode {
  return (
    <a class="line hint" href="#/settings">
      <Icon name="bell" />
      <span>Get a notification when an agent needs you</span>
      <Icon name="next" />
    </a>
  );
}

export function Inbox({ openChatId }: { openChatId?: string }): VNode {
  const isLoaded = chats.value !== undefined;
  const all = chats.value ?? [];
  const roots = all.filter(({ parent }) => !all.some(({ id }) => id === parent));
  const ownChats = roots.filter((chat) => !chat.end_user);
  const endUsersChats = roots.filter((chat) => chat.end_user);
  const suggestsPush = all.length > 0 && pushIsOn.value === false && mayUsePush();

  return (
    <>
      <TopBar title="Chats">
        <IconLink icon="book" label="Memory" href="#/memory" />
        <IconLink icon="settings" label="Settings" href="#/settings" />
      </TopBar>
      <div class="inbox-list">
        <CertificateProblem />
        {suggestsPush && <PushHint />}
        {!isLoaded && <Loading />}
        {isLoaded && all.length === 0 && (
          <EmptyState title="No chats yet">
            <p>Start one, put the phone away, and hear back when it needs you.</p>
          </EmptyState>
        )}
        <ChatList roots={ownChats} openChatId={openChatId} />
        {endUsersChats.length > 0 && (
          <>
            <h2>End users’ chats</h2>
            <ChatList roots={endUsersChats} openChatId={openChatId} />
          </>
        )}
      </div>
      <a class="button primary new-chat" href="#/new">
        <Icon name="plus" />
        New chat
      </a>
    </>
  );
}
