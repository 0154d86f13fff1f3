// The list of chats.

import type { VNode } from "preact";
import type { Chat } from "../api/types";
import { below, chats, titleOf } from "../state/inbox";
import { outbox } from "../state/outbox";
import { obstacle, pushIsOn } from "../state/push";
import { when } from "../ui/format";
import { EndUser } from "../ui/EndUser";
import { Icon, Spinner } from "../ui/Icon";
import { Bar, CertificateProblem, Empty, IconLink, Waiting } from "../ui/components";

function stateOf(chat: Chat): [kind: string, word: string] | undefined {
  const unsent = outbox.value.filter((message) => message.chat === chat.id);
  if (chat.approvals.some(({ rule }) => !rule || chat.waiting === 0))
    return ["asking", "Needs you"];
  if (unsent.length > 0)
    return unsent.some(({ failure }) => failure) ? ["failed", "Not sent"] : ["working", "Sending"];
  if (chat.waiting > 0) return ["working", "Working"];
  return chat.latest?.kind === "failed" ? ["failed", "Failed"] : undefined;
}

function Row({ chat, depth, isOpen }: { chat: Chat; depth: number; isOpen: boolean }): VNode {
  const [kind, word] = stateOf(chat) ?? [];
  const isUnread = chat.unread && !chat.end_user;
  const text =
    chat.latest?.text.replace(/\*\*|`+|(^| )#+(?= )/g, "") ||
    (chat.latest ? "No answer" : "No messages yet");
  return (
    <li class={`depth-${depth}`} aria-level={depth + 1}>
      <a
        class={isUnread ? "chat unread" : "chat"}
        href={`#/chat/${chat.id}`}
        aria-current={isOpen && "page"}
      >
        <span class={`avatar state-${chat.sandbox_state ?? "cold"}`} aria-hidden="true">
          {(depth > 0 ? titleOf(chat) : chat.agent).slice(0, 2)}
          <span class="lamp" />
        </span>
        <span class="two-lines">
          <span class="spread">
            <strong class="clip">{titleOf(chat)}</strong>
            <small>{when(chat.updated_at)}</small>
          </span>
          <span class="spread">
            <EndUser id={chat.end_user} />
            {word && (
              <small class={`tag tag-${kind ?? ""}`}>
                {kind === "working" && <Spinner />}
                {word}
              </small>
            )}
            <small class="clip">
              {chat.latest?.kind === "sent" && !chat.end_user && "You: "}
              {text}
            </small>
            <span class="unseen">
              , {chat.agent}, {chat.sandbox_state}
            </span>
            {isUnread && <span class="dot" role="img" aria-label="Unread" />}
          </span>
        </span>
      </a>
    </li>
  );
}

function Rows({ roots, open }: { roots: Chat[]; open?: string }): VNode {
  const tree = roots.flatMap((chat): [Chat, number][] => [[chat, 0], ...below(chat)]);
  return (
    <ul>
      {tree.map(([chat, depth]) => (
        <Row key={chat.id} chat={chat} depth={depth} isOpen={chat.id === open} />
      ))}
    </ul>
  );
}

export function Inbox({ open }: { open?: string }): VNode {
  const all = chats.value;
  const roots = all?.filter(({ parent }) => !all.some(({ id }) => id === parent)) ?? [];
  const own = roots.filter((chat) => !chat.end_user);
  const ofEndUsers = roots.filter((chat) => chat.end_user);
  return (
    <>
      <Bar title="Chats">
        <IconLink icon="book" label="Memory" href="#/memory" />
        <IconLink icon="settings" label="Settings" href="#/settings" />
      </Bar>
      <div class="inbox-list">
        <CertificateProblem />
        {all &&
          all.length > 0 &&
          pushIsOn.value === false &&
          !obstacle() &&
          !localStorage.getItem("push-off") && (
            <a class="line hint" href="#/settings">
              <Icon name="bell" />
              <span>Get a notification when an agent needs you</span>
              <Icon name="next" />
            </a>
          )}
        {!all && <Waiting />}
        {all?.length === 0 && (
          <Empty title="No chats yet">
            <p>Start one, put the phone away, and hear back when it needs you.</p>
          </Empty>
        )}
        <Rows roots={own} open={open} />
        {ofEndUsers.length > 0 && (
          <>
            <h2>End users’ chats</h2>
            <Rows roots={ofEndUsers} open={open} />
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
